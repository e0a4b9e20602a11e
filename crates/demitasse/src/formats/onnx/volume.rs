//! Reduces 3-D convolutions and pools to 2-D ones.
//!
//! A volume is `[batch, depth, height, width, channels]`, and its planes are a batch of images.

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::layers::{Conv, DepthPads, StackDepth, Window};
use crate::ops::shape::{Pad, PadMode, ReshapeBy, ShapeOf, Transpose};
use crate::ops::{Operand, Operator};
use crate::tensor::{Shape, Tensor};

/// Whether a convolution is 3-D, by its weights' rank if that is known yet, or else by its attributes.
pub(super) fn is_3d(node: &Builder) -> Result<bool> {
    if let Some(rank) = node.known_rank(node.input(1)?) {
        return Ok(rank == 5);
    }
    let has = |name, len| Ok(node.ints(name)?.is_some_and(|list| list.len() == len));
    let lists = [has("kernel_shape", 3), has("strides", 3), has("dilations", 3), has("pads", 6)];
    lists.into_iter().try_fold(false, |any, has: Result<bool>| Ok(any | has?))
}

/// Convolves the node's input with `weights` of shape `[filters, kernel.., channels / groups]`.
/// The depth is padded with `zero`. `in_planes` adds the 2-D layer, from its images and filters.
pub(super) fn convolve(
    node: &mut Builder,
    conv: Conv,
    [weights, zero]: [Value; 2],
    in_planes: impl FnOnce(&mut Builder, Conv, [Value; 2]) -> Result<Value>,
) -> Result<Value> {
    let (window, groups) = (&conv.window, conv.groups);
    window.check(&[1; 3])?;
    ensure!(!window.rounds_up, Unsupported, "ceil_mode is 1, but only a pool takes that");
    let in_depth = window.along([Some(0), None]);
    let stack = StackDepth { stride: in_depth.strides[0], dilation: in_depth.dilations[0], groups };

    // The steps that follow would name their own axes and channels in an error, not the file's.
    let pads = DepthPads(conv.clone());
    let fits = ReshapeBy::check(move |inputs| pads.find(inputs[0].shape, inputs[1]).map(drop));

    let weight_sizes = node.add(ShapeOf::WHOLE, &[weights])?;
    let x = node.add(fits, &[node.input(0)?, weight_sizes])?;
    let padded = pad_depth(node, &conv, [x, weight_sizes, zero])?;
    let stacked = node.add(stack, &[padded, weight_sizes])?;
    let images = merge_axes(node, stacked, 0)?;
    let by_pixel = node.add(Transpose::Move { from: 1, to: -2 }, &[weights])?;
    let filters = merge_axes(node, by_pixel, 3)?;
    let conv = Conv { window: window.along([Some(1), Some(2)]), groups };
    let planes = in_planes(node, conv, [images, filters])?;
    split_axis(node, planes, 0, stacked)
}

/// Pads the depth of `x` with the zeros that `conv` needs. This is a separate `Pad` so that the passes
/// can apply it to quantized levels, and keep the convolution on integers.
fn pad_depth(
    node: &mut Builder,
    conv: &Conv,
    [x, weight_sizes, zero]: [Value; 3],
) -> Result<Value> {
    if !conv.window.along([Some(0), None]).may_pad() {
        return Ok(x);
    }
    let sizes = node.add(ShapeOf::WHOLE, &[x])?;
    let pads = node.add(DepthPads(conv.clone()), &[sizes, weight_sizes])?;
    let axes = node.constant(Tensor::vector(vec![1i64]));
    node.add(Pad { mode: PadMode::Constant }, &[x, pads, zero, axes])
}

/// A pool over each plane, and then one along the depth. That gives a window's maximum, and its
/// average too, since its size is the product of its sizes along the axes.
pub(super) fn pool<T: Operator>(
    node: &mut Builder,
    kernel @ [depth, height, width]: [usize; 3],
    window: Window,
    make: impl Fn(Shape, Window) -> T,
) -> Result<Value> {
    window.check(&kernel)?;
    let in_planes = make([height, width][..].into(), window.along([Some(1), Some(2)]));
    let in_depth = make([depth, 1][..].into(), window.along([Some(0), None]));
    let fits = ReshapeBy::check(move |x| window.place_up_to::<3>(x[0].shape, &kernel).map(drop));

    let x = node.add(fits, &[node.input(0)?])?;
    let images = merge_axes(node, x, 0)?;
    let planes = node.add(in_planes, &[images])?;
    let partial = split_axis(node, planes, 0, x)?;
    let columns = merge_axes(node, partial, 2)?;
    let pooled = node.add(in_depth, &[columns])?;
    split_axis(node, pooled, 2, partial)
}

/// Makes one axis of `axis` and the next, in a tensor of rank 5.
pub(super) fn merge_axes(node: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let merge = ReshapeBy::new(move |inputs: &[Operand]| {
        let mut shape = Shape::from_slice(&inputs[0].dims::<5>("an operand of a 3-D layer")?);
        let inner = shape.remove(axis + 1);
        shape[axis] *= inner;
        Ok(shape)
    });
    node.add(merge, &[x])
}

/// Gives `x` back the two axes of `original` that [`merge_axes`] made one of.
pub(super) fn split_axis(
    node: &mut Builder,
    x: Value,
    axis: usize,
    original: Value,
) -> Result<Value> {
    let split = ReshapeBy::new(move |inputs| {
        let (own, original) = (inputs[0].shape, inputs[1].shape);
        Ok([&own[..axis], &original[axis..axis + 2], &own[axis + 1..]].concat().into())
    });
    node.add(split, &[x, original])
}
