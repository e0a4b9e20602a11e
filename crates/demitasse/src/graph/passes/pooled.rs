//! Joins a `Gather` from a table, any weights of its rows, and their sum or mean into one step.

use std::sync::Arc;

use demitasse_kernels::Numbers;

use super::{before_casts, either_way, have_one_shape, scalar};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::embedding::{Bagging, PooledGather, RowSource};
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
    let mean = match node.op.kind() {
        Kind::Reduce(reduce) if reduce.reduction.adds() && node.inputs.len() == 2 => {
            reduce.reduction == Reduction::Mean
        }
        Kind::SumSlices { mean } => mean,
        _ => return None,
    };
    let (gathered, weighted) =
        (node.inputs[0], weighted_lookup(graph, node.inputs[0]).filter(|_| !mean));
    let is_weighted = weighted.is_some();
    let (gather, rows, mut inputs) = weighted.or_else(|| lookup(graph, gathered))?;
    let rank = graph.shape_of(inputs[0])?.len();
    let bagging = match node.op.kind() {
        // A plain sum of floats is kept, since it is in double precision.
        Kind::Reduce(_) if matches!(rows, RowSource::Floats) && !is_weighted => return None,
        Kind::Reduce(reduce) => {
            let axes = graph.constant(node.inputs[1])?.view().to_integers("axes").ok()?;
            let is_reduced = marked_axes(&axes, graph.shape_of(gathered)?.len()).ok()?;
            // A bag must be a run of the indices, so its axes must be their last.
            let is_run = !axes.is_empty()
                && !is_reduced[rank.checked_sub(axes.len())?..rank].contains(&false);
            is_run.then_some(Bagging::Axes { count: axes.len(), are_kept: reduce.keeps_axes })?
        }
        _ => {
            inputs.extend_from_slice(&node.inputs[1..]);
            (rank == 1).then_some(Bagging::Slices)?
        }
    };
    Some((Arc::clone(&gather.origin), PooledGather { rows, bagging, mean, is_weighted }, inputs))
}

/// Like [`lookup`], for rows that are each multiplied by a weight, such as that of a mask.
fn weighted_lookup(graph: &Graph, value: Value) -> Option<(&Node, RowSource, List<Value>)> {
    let value = before_casts(graph, value);
    let (Kind::Mul, factors) = graph.source(value) else { return None };
    either_way(factors).into_iter().find_map(|[gathered, weights]| {
        let (gather, rows, mut inputs) = lookup(graph, gathered)?;
        let (indices, rank) = (graph.shape_of(inputs[0])?, graph.shape_of(gathered)?.len());
        let one_each = indices.iter().chain(std::iter::repeat(&1)).take(rank);
        let own = graph.shape_of(weights)?;
        let fits = std::iter::repeat_n(&1, rank.checked_sub(own.len())?).chain(own).eq(one_each);
        inputs.push(weights);
        (fits && graph.has_one_reader(value)).then_some((gather, rows, inputs))
    })
}

/// The node that looks `value` up, its rows, and the inputs of a [`PooledGather`] from them.
fn lookup(graph: &Graph, value: Value) -> Option<(&Node, RowSource, List<Value>)> {
    let passing = |value| graph.producer(value).filter(|_| graph.has_one_reader(value));
    let value = before_casts(graph, value);
    let node = passing(value).filter(|_| graph.has_dtype(value, DType::F32))?;
    match node.op.kind() {
        Kind::DecodeRows(lookup) => {
            return Some((node, RowSource::Codes(lookup.clone()), node.inputs.clone()));
        }
        Kind::Gather { axis: 0 } => {
            return Some((
                node,
                RowSource::Floats,
                List::from_slice(&[node.inputs[1], node.inputs[0]]),
            ));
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
        (DType::F16, [_]) => RowSource::Halves,
        (DType::I8 | DType::U8, &[_, scale, zero_point]) => {
            let zero_point = graph.constant(zero_point).filter(|given| given.len() == 1)?;
            let zero_point = match zero_point.dtype() {
                DType::I8 => f32::from(zero_point.as_bytes()[0] as i8),
                DType::U8 => f32::from(zero_point.as_bytes()[0]),
                _ => *zero_point.as_slice::<i32>().ok()?.first()? as f32,
            };
            RowSource::Bytes { scale: Numbers::new(&[scalar(graph, scale)?]), zero_point }
        }
        _ => return None,
    };
    Some((gather, rows, List::from_slice(&[indices, table])))
}
