//! Infers types, and computes whatever does not depend on the inputs' values.

use std::sync::Arc;

use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node};
use crate::ops::shape::ReshapeTo;
use crate::ops::{Kind, List, Role, evaluate_as};
use crate::tensor::{Tensor, TensorType, TensorView};

/// With open sizes, types are only the example's, so nothing may follow from them. Nor may a type become
/// known here, since no new shape would be checked against it.
pub(super) fn fold(cx: Context, graph: &mut Graph) -> Result<()> {
    let may_vary = |graph: &Graph, node: &Node| {
        let sizes = node.outputs.iter().filter_map(|&output| graph.shape_of(output)).flatten();
        matches!(node.op.role(), Role::Measure) || !sizes.copied().all(|size| graph.is_fixed(size))
    };
    let plain = graph.nodes().iter().filter(|node| node.bodies.is_none());
    let mut outputs = plain.flat_map(|node| &node.outputs);
    let is_typed = outputs.all(|&output| graph.type_of(output).is_some());
    match graph.open_sizes.is_empty() {
        true => fold_except(cx, graph, false, |_, _| false),
        false if is_typed => fold_except(cx, graph, false, may_vary),
        false => Ok(()),
    }
}

/// Leaves the nodes that `waits` picks. With `releases`, it frees the constants that are no longer
/// read, even if they have names.
pub(super) fn fold_except(
    cx: Context,
    graph: &mut Graph,
    releases: bool,
    waits: impl Fn(&Graph, &Node) -> bool,
) -> Result<()> {
    graph.count_readers();
    for mut node in graph.take_nodes() {
        graph.infer(&node)?;
        let types = node.outputs.iter().map(|&output| graph.type_of(output).cloned());
        let Some(types) =
            types.collect::<Option<List<TensorType>>>().filter(|_| !waits(graph, &node))
        else {
            graph.push(node);
            continue;
        };
        if let Role::Reshape = node.op.role() {
            node.op = Arc::new(ReshapeTo(types[0].shape.clone()));
            node.inputs.truncate(1);
        }
        match compute(cx, graph, &node, &types) {
            Some(outputs) => {
                let outputs = outputs.map_err(|error| error.within(&node.origin))?;
                node.outputs
                    .iter()
                    .zip(outputs)
                    .for_each(|(&value, tensor)| graph.set_constant(value, tensor));
                if releases {
                    graph.release_inputs(&node);
                }
            }
            None => graph.push(node),
        }
    }
    Ok(())
}

/// The node's outputs, if it reads only constants. Packed weights stay packed.
fn compute(
    cx: Context,
    graph: &Graph,
    node: &Node,
    types: &[TensorType],
) -> Option<Result<List<Tensor>>> {
    if matches!(node.op.kind(), Kind::Unpack(_) | Kind::Control(_))
        || matches!(node.op.role(), Role::Stateful(_))
    {
        return None;
    }
    if let Role::Reshape = node.op.role() {
        let constant = graph.constant(node.inputs[0])?;
        return Some(types.iter().map(|output| constant.reshape(&output.shape)).collect());
    }
    let view = |&input| match node.op.role() {
        Role::Measure => graph.type_of(input).map(TensorView::hollow),
        _ => graph.constant(input).map(Tensor::view),
    };
    let inputs = node.inputs.iter().map(view).collect::<Option<List<_>>>()?;
    Some(evaluate_as(cx.with_memory(graph.memory), &*node.op, &inputs, types))
}
