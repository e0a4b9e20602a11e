//! Infers types, and computes whatever does not depend on the inputs' values.

use std::sync::Arc;

use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node};
use crate::ops::shape::ReshapeTo;
use crate::ops::{List, Role, evaluate_as};
use crate::tensor::{Tensor, TensorType, TensorView};

/// With open sizes, types are only the example's, and all that they decide is already known.
pub(super) fn fold(cx: Context, graph: &mut Graph) -> Result<()> {
    let is_example = !graph.open_sizes.is_empty();
    if is_example { Ok(()) } else { fold_except(cx, graph, false, |_, _| false) }
}

/// Leaves the nodes that `waits` picks. With `releases`, it frees the constants that are no longer
/// read, even if they have names.
pub(super) fn fold_except(
    cx: Context,
    graph: &mut Graph,
    releases: bool,
    waits: fn(&Graph, &Node) -> bool,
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

/// The node's outputs, if it reads only constants.
fn compute(
    cx: Context,
    graph: &Graph,
    node: &Node,
    types: &[TensorType],
) -> Option<Result<List<Tensor>>> {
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
