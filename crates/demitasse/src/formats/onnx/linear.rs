//! Convolutions and matrix products. A bias or a scale becomes a node of its own, which the passes
//! fold back in with whatever else follows the layer.

use super::builder::Builder;
use super::volume;
use crate::error::{Result, bail};
use crate::graph::Value;
use crate::ops::elementwise::{Add, Mul, Sub};
use crate::ops::layers::{Conv, Im2Col, MatMul, OverlapAdd, Padding, Window};
use crate::ops::reduce::{Reduce, Reduction};
use crate::ops::shape::{AlongAxis, ShapeOf, Transpose};
use crate::tensor::{Shape, Tensor};

pub(super) fn conv(node: &mut Builder) -> Result<Value> {
    let weights = node.add(Transpose::CHANNELS_LAST, &[node.input(1)?])?;
    node.with_channels_last(|node| convolve(node, weights))
}

pub(super) fn channels_last_conv(node: &mut Builder) -> Result<Value> {
    convolve(node, node.input(1)?)
}

fn convolve(node: &mut Builder, weights: Value) -> Result<Value> {
    // The weights' own shape is what counts.
    node.ignore(&["kernel_shape"]);
    let conv = Conv { window: node.window()?, groups: node.size("group")?.unwrap_or(1) };
    let layer = |node: &mut Builder, conv, operands: [Value; 2]| {
        let sums = node.add(conv, &operands)?;
        add_bias(node, sums)
    };
    if volume::is_3d(node)? {
        let zero = node.absent();
        return volume::convolve(node, conv, [weights, zero], layer);
    }
    layer(node, conv, [node.input(0)?, weights])
}

pub(super) fn conv_transpose(node: &mut Builder) -> Result<Value> {
    node.ignore(&["kernel_shape"]);
    let groups = node.size("group")?.unwrap_or(1);
    let overlap_add = OverlapAdd {
        window: node.window()?,
        groups,
        output_padding: node.sizes("output_padding")?.unwrap_or_default(),
        output_sizes: node.sizes("output_shape")?.unwrap_or_default(),
    };
    let is_3d = volume::is_3d(node)?;
    let filters = node.filter_for_each_tap(node.input(1)?, groups, is_3d)?;
    let kernel = node.add(ShapeOf { start: 2, ..ShapeOf::WHOLE }, &[node.input(1)?])?;
    node.with_channels_last(|node| {
        let pointwise = Conv { window: Window::default(), groups };
        let x = node.input(0)?;
        let patches = if is_3d {
            // Each pixel is taken alone, so the planes can be one tall image.
            let image = volume::merge_axes(node, x, 1)?;
            let patches = node.add(pointwise, &[image, filters])?;
            volume::split_axis(node, patches, 1, x)
        } else {
            node.add(pointwise, &[x, filters])
        }?;
        let sums = node.add(overlap_add, &[patches, kernel])?;
        add_bias(node, sums)
    })
}

/// Adds a convolution's bias, if it has one, to `sums`, which have their channels last.
fn add_bias(node: &mut Builder, sums: Value) -> Result<Value> {
    let Some(bias) = node.optional_input(2) else { return Ok(sums) };
    let bias = node.add(AlongAxis { axis: -1 }, &[bias, sums])?;
    node.add(Add, &[sums, bias])
}

pub(super) fn gemm(node: &mut Builder) -> Result<Value> {
    let a = if node.opset < 29 {
        matrix(node, node.input(0)?, "transA")
    } else {
        left_of_any_rank(node)
    }?;
    let b = matrix(node, node.input(1)?, "transB")?;
    let product = node.add(MatMul, &[a, b])?;
    let product = scaled(node, product, "alpha")?;
    let beta = node.float("beta")?;
    let Some(bias) = node.optional_input(2).filter(|_| beta != Some(0.0)) else {
        return Ok(product);
    };
    let bias = scaled(node, bias, "beta")?;
    node.add(Add, &[product, bias])
}

/// An input of Gemm. Even where it is not transposed, naming two axes checks its rank.
pub(super) fn matrix(node: &mut Builder, input: Value, transposed: &str) -> Result<Value> {
    let axes = if node.int(transposed)?.unwrap_or(0) == 0 { [0, 1] } else { [1, 0] };
    node.add(Transpose::Axes(axes[..].into()), &[input])
}

fn left_of_any_rank(node: &mut Builder) -> Result<Value> {
    match node.int("transA")?.unwrap_or(0) {
        0 => node.input(0),
        _ => node.add(Transpose::MoveExceptAtRank { rank: 1, from: -1, to: -2 }, &[node.input(0)?]),
    }
}

pub(super) fn scaled(node: &mut Builder, value: Value, factor: &str) -> Result<Value> {
    match node.float(factor)? {
        None | Some(1.0) => Ok(value),
        Some(factor) => {
            let factor = node.constant(Tensor::scalar(factor));
            node.add(Mul, &[value, factor])
        }
    }
}

/// The agreements of two vectors of 0s and 1s: `a·b + (1 - a)·(1 - b) = a·(2b - 1) + Σ(1 - b)`.
pub(super) fn xnor_popcount_matmul(node: &mut Builder) -> Result<Value> {
    let (a, b, one) = (node.input(0)?, node.input(1)?, node.constant(Tensor::scalar(1f32)));
    let zeros = node.add(Sub, &[one, b])?;
    let signs = node.add(Sub, &[b, zeros])?;
    let product = node.add(MatMul, &[a, signs])?;
    let first_axis = node.constant(Tensor::vector(vec![0i64]));
    let sum = Reduce { reduction: Reduction::Sum, keeps_axes: false, defaults_to_all: false };
    let counts = node.add(sum, &[zeros, first_axis])?;
    node.add(Add, &[product, counts])
}

pub(super) fn im2col(node: &mut Builder) -> Result<Value> {
    // Hints for FINN's hardware generator.
    node.ignore(&["input_shape", "depthwise"]);
    let kernel = node.required("kernel_size", Builder::sizes)?;
    let Ok(kernel) = kernel.as_slice().try_into() else {
        bail!(Value, "kernel_size is {kernel:?}, but must have 2 numbers");
    };
    let window = Window {
        strides: node.sizes("stride")?.unwrap_or_default(),
        dilations: node.sizes("dilations")?.unwrap_or_default(),
        padding: Padding::Explicit(node.sizes("pad_amount")?.unwrap_or_else(Shape::new)),
        ..Window::default()
    };
    node.apply(Im2Col { window, kernel, pad: node.float("pad_value")?.unwrap_or(0.0) })
}
