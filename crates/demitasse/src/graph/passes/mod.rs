//! Rewrites that keep a graph's results and make it faster.

mod fold;

use super::Graph;
use crate::context::Context;
use crate::error::Result;

/// The work that is done once, at load, because it does not depend on the inputs' shapes.
pub(crate) fn prepare(cx: Context, graph: &mut Graph, _optimize: bool) -> Result<()> {
    fold::fold(cx, graph)?;
    graph.prune();
    Ok(())
}

/// The work that is done for each set of input shapes, once the inputs have their types.
pub(crate) fn specialize(cx: Context, graph: &mut Graph, _optimize: bool) -> Result<()> {
    graph.names.clear();
    graph.prune();
    fold::fold(cx, graph)?;
    graph.prune();
    Ok(())
}
