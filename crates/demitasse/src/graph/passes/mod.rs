//! Rewrites that keep a graph's results and make it faster.

mod chain;
mod codes;
mod fold;
mod fuse;
mod layout;
mod lower;
mod pack;
mod staircase;

pub(crate) use self::codes::keep_codes;
pub(super) use self::staircase::Staircases;
use super::{Graph, Node, Value};
use crate::context::Context;
use crate::error::Result;
use crate::tensor::Tensor;

/// The work that is done once, at load, because it does not depend on the inputs' shapes.
pub(crate) fn prepare(cx: Context, graph: &mut Graph, optimize: bool) -> Result<()> {
    let releases = optimize && !graph.keeps_weights;
    if releases { fold::fold_and_release(cx, graph) } else { fold::fold(cx, graph) }?;
    if optimize {
        pack::pack(cx, graph)?;
    }
    graph.prune();
    Ok(())
}

/// The work that is done for each set of input shapes, once the inputs have their types.
pub(crate) fn specialize(cx: Context, graph: &mut Graph, optimize: bool) -> Result<()> {
    type Pass = fn(Context, &mut Graph) -> Result<()>;
    const PASSES: [Pass; 5] = [fold::fold, layout::layout, lower::lower, fuse::fuse, chain::chain];

    graph.names.clear();
    for pass in &PASSES[..if optimize { PASSES.len() } else { 1 }] {
        graph.prune();
        pass(cx.with_memory(graph.memory), graph)?;
    }
    graph.prune();
    Ok(())
}

/// The position of a node's only input that is not constant.
fn sole_variable(graph: &Graph, node: &Node) -> Option<usize> {
    let mut variables =
        (0..node.inputs.len()).filter(|&index| graph.constant(node.inputs[index]).is_none());
    variables.next().filter(|_| variables.next().is_none())
}

/// A constant that varies along the last axis, if at all.
fn per_channel(graph: &Graph, value: Value) -> Option<&Tensor> {
    graph
        .constant(value)
        .filter(|constant| constant.shape().last().is_none_or(|&last| last == constant.len()))
}

/// Whether both values have one known shape.
fn have_one_shape(graph: &Graph, a: Value, b: Value) -> bool {
    graph.type_of(a).zip(graph.type_of(b)).is_some_and(|(a, b)| a.shape == b.shape)
}
