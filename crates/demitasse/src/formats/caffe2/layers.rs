//! Imports pools, normalizations, and the other layers that have no filters.

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::elementwise::{Add, Clip, PRelu};
use crate::ops::exactly;
use crate::ops::layers::{AveragePool, MaxPool};
use crate::ops::normalize::{Lrn, Softmax};
use crate::ops::reduce::{GlobalPool, Reduction};
use crate::ops::shape::{AlongAxis, Expand, ReshapeBy, ShapeOf, Transpose};
use crate::tensor::Tensor;

pub(super) fn pool(node: &mut Builder, reduction: Reduction) -> Result<Value> {
    node.ignore(&["group", "count_include_pad"]);
    if node.flag("global_pooling")?.unwrap_or(false) {
        node.ignore_window();
        return node.in_either_order(|node| node.apply(GlobalPool(reduction)));
    }
    let (kernel, window) = (node.kernel()?, node.window()?);
    ensure!(!kernel.is_empty(), Value, "attribute \"kernel\" is missing");
    let counts_padding = node.flag("count_include_pad")?.unwrap_or(false);
    node.in_either_order(|node| {
        let x = node.cropped_image(&window, None)?;
        match reduction {
            Reduction::Max => node.add(MaxPool { kernel, window }, &[x]),
            _ => node
                .add(AveragePool { kernel, window, counts_padding, counts_overhang: false }, &[x]),
        }
    })
}

pub(super) fn spatial_bn(node: &mut Builder) -> Result<Value> {
    require_inference(node)?;
    node.ignore(&["momentum", "num_batches"]);
    node.batch_normalization(node.float("epsilon")?.unwrap_or(1e-5), channel_axis(node)?)
}

pub(super) fn lrn(node: &mut Builder) -> Result<Value> {
    let lrn = Lrn {
        size: node.required("size", Builder::size)?,
        alpha: node.required("alpha", Builder::float)?,
        beta: node.required("beta", Builder::float)?,
        bias: node.float("bias")?.unwrap_or(1.0),
        gives_scale: false,
    };
    ensure!(lrn.size % 2 == 1, Value, "size is {}, but must be odd", lrn.size);
    let channels = channel_axis(node)?;
    let x = node.add(Transpose::Move { from: channels, to: -1 }, &[node.input(0)?])?;
    // The scale is a node of its own, so that it costs nothing unless something reads it.
    let mut output = |gives_scale| {
        let result = node.add(Lrn { gives_scale, ..lrn }, &[x])?;
        node.add(Transpose::Move { from: -1, to: channels }, &[result])
    };
    let outputs = [output(false)?, output(true)?];
    node.outputs(&outputs)
}

pub(super) fn prelu(node: &mut Builder) -> Result<Value> {
    let x = node.input(0)?;
    let slopes = node.add(AlongAxis { axis: channel_axis(node)? }, &[node.input(1)?, x])?;
    node.add(PRelu { never_falls: false }, &[x, slopes])
}

pub(super) fn softmax(node: &mut Builder) -> Result<Value> {
    let axis = node.int("axis")?.unwrap_or(1);
    node.apply(Softmax { axis, spans_later_axes: true, gives_logarithm: false })
}

pub(super) fn clip(node: &mut Builder) -> Result<Value> {
    let min = node.constant(Tensor::scalar(node.float("min")?.unwrap_or(f32::MIN)));
    let max = node.constant(Tensor::scalar(node.float("max")?.unwrap_or(f32::MAX)));
    node.add(Clip, &[node.input(0)?, min, max])
}

pub(super) fn sum(node: &mut Builder) -> Result<Value> {
    let first = node.input(0)?;
    (1..node.input_count()).try_fold(first, |sum, index| {
        let has_one_shape = ReshapeBy::check(move |inputs| {
            let [own, first] = exactly(inputs)?.map(|input| input.shape);
            ensure!(
                own == first,
                Value,
                "input {index} has shape {own:?}, but input 0 has {first:?}"
            );
            Ok(())
        });
        let term = node.add(has_one_shape, &[node.input(index)?, first])?;
        node.add(Add, &[sum, term])
    })
}

/// Outside training, a dropout keeps every element.
pub(super) fn dropout(node: &mut Builder) -> Result<Value> {
    require_inference(node)?;
    node.ignore(&["ratio"]);
    let (x, kept) = (node.input(0)?, node.constant(Tensor::scalar(true)));
    let shape = node.add(ShapeOf::WHOLE, &[x])?;
    let mask = node.add(Expand, &[kept, shape])?;
    node.outputs(&[x, mask])
}

fn require_inference(node: &Builder) -> Result<()> {
    let is_test = node.flag("is_test")?.unwrap_or(false);
    ensure!(is_test, Unsupported, "training mode is not supported, so is_test must be 1");
    Ok(())
}

fn channel_axis(node: &Builder) -> Result<i64> {
    Ok(if node.has_channels_last()? { -1 } else { 1 })
}
