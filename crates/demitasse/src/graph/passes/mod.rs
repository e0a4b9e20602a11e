//! Rewrites that keep a graph's results and make it faster.

mod attention;
mod blocks;
mod chain;
mod codes;
mod fold;
mod fuse;
mod halves;
mod layout;
mod lower;
mod pack;
mod pooled;
mod recognize;
mod reshapes;

use super::{Graph, Node, Value};
use crate::context::Context;
use crate::error::Result;
use crate::tensor::Tensor;

/// The work that is done at load, because it needs to know nothing of the inputs.
pub(crate) fn prepare(cx: Context, graph: &mut Graph, optimize: bool) -> Result<()> {
    let releases = optimize && !graph.keeps_weights;
    let casts = if releases { halves::gather_first(graph)? } else { Vec::new() };
    let tables = if releases { codes::take_codes(cx, graph)? } else { Vec::new() };
    fold::fold_except(cx, graph, releases, |_, _| false)?;
    if optimize {
        pack::pack(cx, graph, pack::Take::Floats)?;
        reshapes::read_sizes(graph)?;
    }
    codes::restore_names(graph, tables)?;
    halves::restore_names(graph, casts)?;
    graph.prune();
    cx.check_stop()
}

/// The work that is done for each [`Template`](super::Template), once the values have their types.
pub(super) fn optimize(cx: Context, graph: &mut Graph, optimize: bool) -> Result<()> {
    type Pass = fn(Context, &mut Graph) -> Result<()>;
    const PASSES: [Pass; 8] = [
        fold::fold,
        pooled::pooled,
        recognize::recognize,
        layout::layout,
        lower::lower,
        attention::attention,
        fuse::fuse,
        chain::chain,
    ];

    for pass in &PASSES[..if optimize { PASSES.len() } else { 1 }] {
        graph.prune();
        pass(cx.with_memory(graph.memory), graph)?;
        // A pass skips a rewrite if running an operator for it fails, even because of a stop. The slower
        // graph that results must not be kept.
        cx.check_stop()?;
    }
    graph.prune();
    Ok(())
}

/// The number in a float32 constant with one element.
fn scalar(graph: &Graph, value: Value) -> Option<f32> {
    match *graph.constant(value)?.as_slice().ok()? {
        [number] => Some(number),
        _ => None,
    }
}

/// The position of a node's only input that is not constant.
fn sole_variable(graph: &Graph, node: &Node) -> Option<usize> {
    let mut variables =
        (0..node.inputs.len()).filter(|&index| graph.constant(node.inputs[index]).is_none());
    variables.next().filter(|_| variables.next().is_none())
}

/// A constant that varies along the last axis, if at all, and is not empty.
fn per_channel(graph: &Graph, value: Value) -> Option<&Tensor> {
    graph
        .constant(value)
        .filter(|constant| !constant.is_empty())
        .filter(|constant| constant.shape().last().is_none_or(|&last| last == constant.len()))
}

/// Whether both values have one known shape.
fn have_one_shape(graph: &Graph, a: Value, b: Value) -> bool {
    graph.type_of(a).zip(graph.type_of(b)).is_some_and(|(a, b)| a.shape == b.shape)
}

/// Two operands, in both orders.
fn either_way(inputs: &[Value]) -> [[Value; 2]; 2] {
    [[inputs[0], inputs[1]], [inputs[1], inputs[0]]]
}
