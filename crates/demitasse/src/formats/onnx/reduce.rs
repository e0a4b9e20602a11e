//! Imports the operators that summarize a window or an axis.

use super::builder::Builder;
use super::shape::input_and_list;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::ops::Kind;
use crate::ops::elementwise::{Add, Cast, Mul};
use crate::ops::layers::{AveragePool, MaxPool};
use crate::ops::normalize::{LayerNorm, Lrn, Softmax};
use crate::ops::reduce::{ArgMax, CumSum, GlobalPool, Reduce, Reduction, TopK};
use crate::tensor::{DType, Tensor};

/// For an image with its channels last.
pub(super) fn max_pool(node: &mut Builder) -> Result<Value> {
    // It bears only on the second output, the indices, which is refused.
    node.ignore(&["storage_order"]);
    node.apply(MaxPool {
        kernel: node.required("kernel_shape", Builder::sizes)?,
        window: node.window()?,
    })
}

/// For an image with its channels last.
pub(super) fn average_pool(node: &mut Builder) -> Result<Value> {
    node.apply(AveragePool {
        kernel: node.required("kernel_shape", Builder::sizes)?,
        window: node.window()?,
        counts_padding: node.flag("count_include_pad")?.unwrap_or(false),
    })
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
    let keeps_axes = node.flag("keepdims")?.unwrap_or(true);
    let defaults_to_all = !node.flag("noop_with_empty_axes")?.unwrap_or(false);
    let op = Reduce { reduction, keeps_axes, defaults_to_all };
    let mut inputs = input_and_list(node, "axes")?;
    let is_half = |table| node.graph.type_of(table).is_some_and(|known| known.dtype == DType::F16);
    if !matches!(node.graph.source(inputs[0]), (Kind::Gather { .. }, &[table, _]) if is_half(table))
    {
        return node.add(op, &inputs);
    }
    // Nothing computes in float16, but the rows of such a table can be pooled in float32.
    inputs[0] = node.add(Cast(DType::F32), &inputs[..1])?;
    let pooled = node.add(op, &inputs)?;
    node.add(Cast(DType::F16), &[pooled])
}

pub(super) fn cumulative_sum(node: &mut Builder) -> Result<Value> {
    node.apply(CumSum {
        is_exclusive: node.flag("exclusive")?.unwrap_or(false),
        is_reversed: node.flag("reverse")?.unwrap_or(false),
    })
}

pub(super) fn arg_max(node: &mut Builder) -> Result<Value> {
    node.apply(ArgMax {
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
