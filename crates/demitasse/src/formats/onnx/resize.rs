//! Imports Resize, and Upsample, which it replaced.

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::resize::{Alignment, Aspect, Filter, Method, Nearest, Resize};
use crate::ops::shape::Transpose;
use crate::tensor::Tensor;

const ALIGNMENTS: &[(&str, Alignment)] = &[
    ("half_pixel", Alignment::HalfPixel),
    ("half_pixel_symmetric", Alignment::HalfPixelSymmetric),
    ("pytorch_half_pixel", Alignment::PytorchHalfPixel),
    ("tf_half_pixel_for_nn", Alignment::OutputHalfPixel),
    ("align_corners", Alignment::Corners),
    ("asymmetric", Alignment::Asymmetric),
    ("tf_crop_and_resize", Alignment::Crop),
];

const NEAREST: &[(&str, Nearest)] = &[
    ("round_prefer_floor", Nearest::HalfDown),
    ("round_prefer_ceil", Nearest::HalfUp),
    ("floor", Nearest::Floor),
    ("ceil", Nearest::Ceil),
];

const ASPECTS: &[(&str, Aspect)] =
    &[("stretch", Aspect::Stretch), ("not_larger", Aspect::Fit), ("not_smaller", Aspect::Cover)];

/// For an image with its channels last.
pub(super) fn resize(node: &mut Builder) -> Result<Value> {
    // The older form takes only scales, and has no say in coordinates or rounding.
    let (alignment, nearest, [region, scales, sizes]) = if node.opset < 11 {
        let none = node.absent();
        let scales = match node.floats("scales")? {
            Some(scales) => node.constant(Tensor::vector(scales.to_vec())),
            None => node.input(1)?,
        };
        (Alignment::Asymmetric, Nearest::ByDirection, [none, scales, none])
    } else {
        let alignment = node.choice("coordinate_transformation_mode", ALIGNMENTS)?;
        let nearest = node.choice("nearest_mode", NEAREST)?;
        (alignment, nearest, [1, 2, 3].map(|index| node.input_or_absent(index)))
    };
    let op = Resize {
        order: Transpose::CHANNELS_FIRST,
        method: method(node, nearest)?,
        alignment,
        aspect: node.choice("keep_aspect_ratio_policy", ASPECTS)?,
        axes: node.ints("axes")?.unwrap_or_default().to_vec(),
        outside: node.float("extrapolation_value")?.unwrap_or(0.0),
    };
    node.add(op, &[node.input(0)?, region, scales, sizes])
}

fn method(node: &Builder, nearest: Nearest) -> Result<Method> {
    let linear = Filter {
        cubic: None,
        antialiases: node.flag("antialias")?.unwrap_or(false),
        drops_outside: node.flag("exclude_outside")?.unwrap_or(false),
    };
    let coefficient = node.float("cubic_coeff_a")?.unwrap_or(-0.75);
    let cubic = Filter { cubic: Some(coefficient.into()), ..linear };
    let modes = [("nearest", None), ("linear", Some(linear)), ("cubic", Some(cubic))];
    let filter = node.choice("mode", &modes)?;
    ensure!(
        filter.is_some() || !linear.antialiases,
        Value,
        "antialias is 1, but the mode is nearest, which has no filter"
    );
    Ok(filter.map_or(Method::Nearest(nearest), Method::Blend))
}
