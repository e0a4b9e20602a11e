//! Imports the operators that summarize a window or an axis.

use super::builder::Builder;
use super::shape::input_and_list;
use super::volume;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::Operator;
use crate::ops::elementwise::{Abs, Add, Exp, FiniteOrZero, Log, Mul, Sqrt, Square, Sub};
use crate::ops::layers::{AveragePool, MaxPool, Window};
use crate::ops::normalize::{LayerNorm, Lrn, Softmax};
use crate::ops::reduce::{ArgExtreme, CumSum, GlobalPool, Reduce, Reduction, TopK};
use crate::tensor::{DType, Shape, Tensor};

/// For an image with its channels last.
pub(super) fn max_pool(node: &mut Builder) -> Result<Value> {
    // It bears only on the second output, the indices, which is refused.
    node.ignore(&["storage_order"]);
    pool(node, |kernel, window| MaxPool { kernel, window })
}

/// For an image with its channels last.
pub(super) fn average_pool(node: &mut Builder) -> Result<Value> {
    let counts_padding = node.flag("count_include_pad")?.unwrap_or(false);
    // ONNX counts it. But a pool without dilation is usually PyTorch's, which does not.
    let counts_overhang = counts_padding && node.window()?.dilations.iter().any(|&gap| gap > 1);
    pool(node, |kernel, window| AveragePool { kernel, window, counts_padding, counts_overhang })
}

fn pool<T: Operator>(node: &mut Builder, make: impl Fn(Shape, Window) -> T) -> Result<Value> {
    let (kernel, window) = (node.required("kernel_shape", Builder::sizes)?, node.window()?);
    match *kernel {
        [depth, height, width] => volume::pool(node, [depth, height, width], window, make),
        _ => node.apply(make(kernel, window)),
    }
}

/// For an image with its channels last.
pub(super) fn lrn(node: &mut Builder) -> Result<Value> {
    node.apply(Lrn {
        size: node.required("size", Builder::size)?,
        alpha: node.float("alpha")?.unwrap_or(1e-4),
        beta: node.float("beta")?.unwrap_or(0.75),
        bias: node.float("bias")?.unwrap_or(1.0),
        gives_scale: false,
    })
}

pub(super) fn global_pool(node: &mut Builder, reduction: Reduction) -> Result<Value> {
    node.with_channels_last(|node| node.apply(GlobalPool(reduction)))
}

pub(super) fn reduce(node: &mut Builder, reduction: Reduction) -> Result<Value> {
    over_axes(node, stated(node, reduction)?, node.input(0)?)
}

pub(super) fn l1_norm(node: &mut Builder) -> Result<Value> {
    sum_of(node, Abs, node.input(0)?)
}

pub(super) fn l2_norm(node: &mut Builder) -> Result<Value> {
    let sum = sum_of_squares(node)?;
    node.add(Sqrt, &[sum])
}

pub(super) fn sum_of_squares(node: &mut Builder) -> Result<Value> {
    sum_of(node, Square, node.input(0)?)
}

pub(super) fn log_sum(node: &mut Builder) -> Result<Value> {
    let sum = reduce(node, Reduction::Sum)?;
    node.add(Log, &[sum])
}

/// The maximum is taken out first and put back last, so that no power overflows.
pub(super) fn log_sum_exp(node: &mut Builder) -> Result<Value> {
    let (x, max) = (node.input(0)?, stated(node, Reduction::Max)?);
    let largest = over_axes(node, Reduce { keeps_axes: true, ..max }, x)?;
    // An infinity less itself would be NaN.
    let shift = node.add(FiniteOrZero, &[largest])?;
    let shifted = node.add(Sub, &[x, shift])?;
    let sum = sum_of(node, Exp, shifted)?;
    let logarithm = node.add(Log, &[sum])?;
    // The axes have size 1 by now, so this only drops them if the node says to.
    let shift = over_axes(node, max, shift)?;
    node.add(Add, &[logarithm, shift])
}

fn sum_of(node: &mut Builder, function: impl Operator, x: Value) -> Result<Value> {
    let terms = node.add(function, &[x])?;
    over_axes(node, stated(node, Reduction::Sum)?, terms)
}

/// The operator that the node's attributes describe.
fn stated(node: &Builder, reduction: Reduction) -> Result<Reduce> {
    let keeps_axes = node.flag("keepdims")?.unwrap_or(true);
    let defaults_to_all = !node.flag("noop_with_empty_axes")?.unwrap_or(false);
    Ok(Reduce { reduction, keeps_axes, defaults_to_all })
}

/// Reduces `x` over the node's axes.
fn over_axes(node: &mut Builder, op: Reduce, x: Value) -> Result<Value> {
    let mut inputs = input_and_list(node, "axes")?;
    inputs[0] = x;
    node.add(op, &inputs)
}

pub(super) fn cumulative_sum(node: &mut Builder) -> Result<Value> {
    node.apply(CumSum {
        is_exclusive: node.flag("exclusive")?.unwrap_or(false),
        is_reversed: node.flag("reverse")?.unwrap_or(false),
    })
}

pub(super) fn arg_max(node: &mut Builder) -> Result<Value> {
    node.apply(ArgExtreme { largest: true, ..arg_min_of(node)? })
}

pub(super) fn arg_min(node: &mut Builder) -> Result<Value> {
    node.apply(arg_min_of(node)?)
}

fn arg_min_of(node: &Builder) -> Result<ArgExtreme> {
    Ok(ArgExtreme {
        largest: false,
        axis: node.int("axis")?.unwrap_or(0),
        keeps_axis: node.flag("keepdims")?.unwrap_or(true),
        last_tie_wins: node.flag("select_last_index")?.unwrap_or(false),
    })
}

pub(super) fn top_k(node: &mut Builder) -> Result<Value> {
    // Where any order will do, a sorted one does too.
    node.ignore(&["sorted"]);
    let op = TopK {
        axis: node.int("axis")?.unwrap_or(-1),
        largest: node.flag("largest")?.unwrap_or(true),
    };
    let k = match node.int("k")? {
        Some(k) => node.constant(Tensor::scalar(k)),
        None => node.input(1)?,
    };
    let outputs = node.add_several(op, &[node.input(0)?, k], 2)?;
    node.outputs(&outputs)
}

pub(super) fn layer_normalization(node: &mut Builder) -> Result<Value> {
    let stash = node.dtype("stash_type")?.unwrap_or(DType::F32);
    ensure!(stash == DType::F32, Unsupported, "stash_type is {stash}, but must be float32");
    let (axis, epsilon) = (node.int("axis")?.unwrap_or(-1), node.float("epsilon")?.unwrap_or(1e-5));
    let (x, scale, bias) = (node.input(0)?, node.input(1)?, node.optional_input(2));
    // The operator takes parameters that span the normalized axes. Others have to be broadcast.
    let spans_last_axis = |parameter| {
        node.graph.type_of(parameter).is_some_and(|known| matches!(*known.shape, [len] if len != 1))
    };
    let is_fused = axis == -1 && spans_last_axis(scale) && bias.is_none_or(spans_last_axis);
    let inputs = if is_fused { node.inputs()? } else { [x][..].into() };
    let mut outputs = node.add_several(LayerNorm { axis, epsilon }, &inputs, 3)?;
    if !is_fused {
        outputs[0] = node.add(Mul, &[outputs[0], scale])?;
        if let Some(bias) = bias {
            outputs[0] = node.add(Add, &[outputs[0], bias])?;
        }
    }
    node.outputs(&outputs)
}

pub(super) fn softmax(node: &mut Builder) -> Result<Value> {
    node.apply(plain_softmax(node)?)
}

pub(super) fn log_softmax(node: &mut Builder) -> Result<Value> {
    node.apply(Softmax { gives_logarithm: true, ..plain_softmax(node)? })
}

fn plain_softmax(node: &Builder) -> Result<Softmax> {
    let spans_later_axes = node.opset < 13;
    let axis = node.int("axis")?.unwrap_or(if spans_later_axes { 1 } else { -1 });
    Ok(Softmax { axis, spans_later_axes, gives_logarithm: false })
}
