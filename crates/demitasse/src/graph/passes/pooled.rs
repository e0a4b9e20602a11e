//! Joins a `Gather` from a compressed table and the sum or mean of its rows into one step.

use std::sync::Arc;

use demitasse_kernels::Numbers;

use super::{have_one_shape, scalar};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::embedding::{CompressedRows, PooledGather};
use crate::ops::reduce::Reduction;
use crate::ops::shape::marked_axes;
use crate::ops::{Kind, List};
use crate::tensor::DType;

pub(super) fn pooled(_: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        find(graph, node).map(|(origin, op, inputs)| graph.add(&origin, op, &inputs)).transpose()
    })
}

/// The step keeps the origin of the gather, which is what can fail.
fn find(graph: &Graph, node: &Node) -> Option<(Arc<Origin>, PooledGather, List<Value>)> {
    let (Kind::Reduce(reduce), &[gathered, axes]) = (node.op.kind(), &node.inputs[..]) else {
        return None;
    };
    let mean = match reduce.reduction {
        Reduction::Sum => false,
        Reduction::Mean => true,
        Reduction::Max | Reduction::Min | Reduction::Product => return None,
    };
    let (gather, rows, inputs) = lookup(graph, gathered)?;
    let axes = graph.constant(axes)?.view().to_integers("axes").ok()?;
    let is_reduced = marked_axes(&axes, graph.shape_of(gathered)?.len()).ok()?;
    // A bag must be a run of the indices, so its axes must be their last.
    let rank = graph.shape_of(inputs[0])?.len();
    let bag_axes = rank.checked_sub(axes.len()).map(|first| first..rank)?;
    let op = PooledGather { rows, bag_axes: axes.len(), keeps_axes: reduce.keeps_axes, mean };
    (!axes.is_empty() && !is_reduced[bag_axes].contains(&false))
        .then(|| (Arc::clone(&gather.origin), op, inputs))
}

/// The node that looks `value` up, its rows, and the inputs of a [`PooledGather`] from them.
fn lookup(graph: &Graph, mut value: Value) -> Option<(&Node, CompressedRows, List<Value>)> {
    let passing = |value| graph.producer(value).filter(|_| graph.has_one_reader(value));
    // Float16 is widened at its source, which leaves a file's own cast with nothing to do.
    while let Some(cast) = passing(value).filter(|node| matches!(node.op.kind(), Kind::Cast))
        && [value, cast.inputs[0]].iter().all(|&value| graph.has_dtype(value, DType::F32))
    {
        value = cast.inputs[0];
    }
    let node = passing(value).filter(|_| graph.has_dtype(value, DType::F32))?;
    match node.op.kind() {
        Kind::DecodeRows(lookup) => {
            return Some((node, CompressedRows::Codes(lookup.clone()), node.inputs.clone()));
        }
        Kind::Cast | Kind::DequantizeLinear => {}
        _ => return None,
    }
    // The rows are decoded after they are gathered.
    let gather =
        passing(node.inputs[0]).filter(|_| have_one_shape(graph, node.inputs[0], value))?;
    let (Kind::Gather { axis: 0 }, &[table, indices]) = (gather.op.kind(), &gather.inputs[..])
    else {
        return None;
    };
    let rows = match (graph.type_of(table)?.dtype, &node.inputs[..]) {
        (DType::F16, [_]) => CompressedRows::Halves,
        (DType::I8 | DType::U8, &[_, scale, zero_point]) => {
            let zero_point = graph.constant(zero_point).filter(|given| given.len() == 1)?;
            let zero_point = match zero_point.dtype() {
                DType::I8 => f32::from(zero_point.as_bytes()[0] as i8),
                DType::U8 => f32::from(zero_point.as_bytes()[0]),
                _ => *zero_point.as_slice::<i32>().ok()?.first()? as f32,
            };
            CompressedRows::Bytes { scale: Numbers::new(&[scalar(graph, scale)?]), zero_point }
        }
        _ => return None,
    };
    Some((gather, rows, List::from_slice(&[indices, table])))
}
