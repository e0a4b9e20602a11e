//! Keeps compressed weights as codes, where folding would decode them once and for all.
//!
//! The subgraph that decodes a tensor collapses into one [`Coded`] node, which layers and lookups
//! then take in. Any that something else reads is left for folding.

use std::collections::HashSet;
use std::sync::Arc;

use super::have_one_shape;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::codebook::{Coded, CodedLayer, CodedRows};
use crate::ops::elementwise::{Cast, Mul};
use crate::ops::layers::{Conv, MatMul};
use crate::ops::shape::{Gather, Slice, Transpose};
use crate::ops::{Role, evaluate_one};
use crate::tensor::{DType, Tensor};

pub(crate) fn keep_codes(cx: Context, graph: &mut Graph) -> Result<()> {
    let mut decoded = HashSet::new();
    graph.rewrite(|graph, node| {
        let looked_up = look_up(cx, graph, node).inspect(|_| decoded.extend([node.inputs[1]]));
        let Some(coded) = looked_up.or_else(|| rearrange(graph, node)) else {
            return take_in(graph, node);
        };
        let value = graph.add(&node.origin, coded, &[])?;
        decoded.insert(value);
        Ok(Some(value))
    })?;
    // A value with a name would be computed, so that it could be fetched.
    graph.names.retain(|_, value| !decoded.contains(value));
    graph.prune();
    Ok(())
}

fn coded(graph: &Graph, value: Value) -> Option<&Coded> {
    graph.produced_by(value).map(|(coded, _)| coded)
}

fn gathers_rows(node: &Node) -> bool {
    matches!(node.op.downcast(), Some(Gather { axis: 0 })) && node.inputs.len() == 2
}

/// `Gather(table, Cast(codes))`, where the table may itself be gathered from a codebook.
fn look_up(cx: Context, graph: &Graph, node: &Node) -> Option<Coded> {
    let (&table, &indices) =
        node.inputs.first().zip(node.inputs.get(1)).filter(|_| gathers_rows(node))?;
    let (Cast(DType::I32 | DType::I64), cast) = graph.produced_by(indices)? else { return None };
    let codes = graph.constant(cast.inputs[0])?;
    let table = graph.constant(table).cloned().or_else(|| {
        let gather = graph.producer(table).filter(|gather| gathers_rows(gather))?;
        let [book, unpack] =
            [0, 1].map(|index| graph.constant(gather.inputs[index]).map(Tensor::view));
        evaluate_one(cx.with_memory(graph.memory), &*gather.op, &[book?, unpack?]).ok()
    })?;
    Coded::new(&table, codes)
}

/// The node's output, if it only reshapes, trims, scales or transposes a coded tensor.
fn rearrange(graph: &Graph, node: &Node) -> Option<Coded> {
    let (input, &[output]) = (*node.inputs.first()?, node.outputs.as_slice()) else { return None };
    let (coded, shape) = (coded(graph, input)?, &graph.type_of(output)?.shape);
    let holds_only = |index: usize, number: i64| {
        let numbers =
            graph.constant(node.inputs[index]).and_then(|list| list.view().to_integers("").ok());
        numbers.is_some_and(|numbers| numbers.iter().all(|&each| each == number))
    };
    let trims = node.op.downcast::<Slice>().is_some()
        && shape.len() == 1
        && holds_only(1, 0)
        && holds_only(4, 1);
    if trims || matches!(node.op.role(), Role::Reshape) {
        coded.prefix(shape)
    } else if node.op.downcast::<Mul>().is_some() && have_one_shape(graph, input, output) {
        coded.scaled(graph.constant(node.inputs[1])?)
    } else {
        Some(coded.transposed(&node.op.downcast::<Transpose>()?.axes(shape.len()).ok()?))
    }
}

/// A lookup or a layer that decodes its own weights.
fn take_in(graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
    let &[first, second] = node.inputs.as_slice() else { return Ok(None) };
    if let Some(table) = coded(graph, first).filter(|_| gathers_rows(node)).cloned() {
        return graph.add(&node.origin, CodedRows(table), &[second]).map(Some);
    }
    let Some(weights) = coded(graph, second).cloned() else { return Ok(None) };
    let filter_axis = match (node.op.downcast::<Conv>(), node.op.downcast::<MatMul>()) {
        (Some(conv), _) => (conv.groups == 1).then_some(0),
        (_, Some(MatMul)) => (weights.shape().len() == 2).then_some(1),
        _ => return Ok(None),
    };
    let layer = CodedLayer { layer: Arc::clone(&node.op), weights, filter_axis };
    graph.add(&node.origin, layer, &[first]).map(Some)
}
