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
mod patterns;
mod pooled;
mod recognize;
mod reshapes;

use self::patterns::{either_way, have_one_shape, per_channel, scalar, sole_variable};
use super::Graph;
use crate::context::Context;
use crate::error::Result;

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
