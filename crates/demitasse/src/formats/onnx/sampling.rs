//! Imports the operators that pick from an image, a signal or a list of boxes.

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::detection::NonMaxSuppression;
use crate::ops::resize::{GridSample, Interpolation, Outside};
use crate::ops::roi_align::RoiAlign;
use crate::ops::shape::Slice;
use crate::ops::stft::Stft;
use crate::tensor::Tensor;

/// For an image with its channels last.
pub(super) fn grid_sample(node: &mut Builder) -> Result<Value> {
    use Interpolation::*;
    let modes = [
        ("linear", Linear),
        ("bilinear", Linear),
        ("nearest", Nearest),
        ("cubic", Cubic),
        ("bicubic", Cubic),
    ];
    let paddings = [
        ("zeros", Outside::Zeros),
        ("border", Outside::Border),
        ("reflection", Outside::Reflection),
    ];
    node.apply(GridSample {
        interpolation: node.choice("mode", &modes)?,
        outside: node.choice("padding_mode", &paddings)?,
        aligns_corners: node.flag("align_corners")?.unwrap_or(false),
    })
}

pub(super) fn non_max_suppression(node: &mut Builder) -> Result<Value> {
    let op = NonMaxSuppression { has_centres: node.flag("center_point_box")?.unwrap_or(false) };
    let (most, overlap) =
        (node.input_or(2, Tensor::scalar(0i64)), node.input_or(3, Tensor::scalar(0f32)));
    let inputs = [node.input(0)?, node.input(1)?, most, overlap, node.input_or_absent(4)];
    let found = node.add_several(op, &inputs, 2)?;
    let (start, none) = (node.constant(Tensor::vector(vec![0i64])), node.absent());
    node.add(Slice, &[found[0], start, found[1], none, none])
}

/// For an image with its channels last.
pub(super) fn roi_align(node: &mut Builder) -> Result<Value> {
    let cells = |name| {
        let count = node.size(name)?.unwrap_or(1);
        ensure!(count > 0, Value, "attribute {name:?} is 0, but must be positive");
        Ok(count)
    };
    // The default changed when the attribute came.
    let mut origins = [("output_half_pixel", false), ("half_pixel", true)];
    origins.rotate_left(usize::from(node.opset >= 16));
    node.apply(RoiAlign {
        cells: [cells("output_height")?, cells("output_width")?],
        points: node.size("sampling_ratio")?.unwrap_or(0),
        scale: node.float("spatial_scale")?.unwrap_or(1.0),
        has_half_pixels: node.choice("coordinate_transformation_mode", &origins)?,
        takes_max: node.choice("mode", &[("avg", false), ("max", true)])?,
    })
}

pub(super) fn stft(node: &mut Builder) -> Result<Value> {
    let inputs = [node.input(0)?, node.input(1)?, node.input_or_absent(2), node.input_or_absent(3)];
    node.add(Stft { is_one_sided: node.flag("onesided")?.unwrap_or(true) }, &inputs)
}
