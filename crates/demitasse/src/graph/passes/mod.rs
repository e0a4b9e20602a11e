//! Rewrites that keep a graph's results and make it faster.

mod attention;
mod bags;
mod broadcasts;
mod chain;
mod enlarge;
mod fold;
mod fuse;
mod layout;
mod lower;
mod patterns;
mod pooled;
mod products;
mod recognize;
mod reshapes;
mod straight_through;
mod weights;

use self::patterns::{
    before_casts, either_way, have_one_shape, per_channel, scalar, sole_variable, uncast,
};
use super::Graph;
use crate::context::Context;
use crate::error::Result;
use crate::ops::layers::InputRounding;

/// How a graph is [prepared](prepare).
#[derive(Clone, Debug, Default)]
pub(crate) struct PassOptions {
    /// Without it, constants are only folded.
    pub optimize: bool,
    /// Whether weights keep their names, and so their memory, after they have been packed.
    pub keeps_weights: bool,
    /// With it, layers with quantized weights may round a float input to 8 bits.
    pub rounding: Option<InputRounding>,
}

/// The work that is done at load, because it needs to know nothing of the inputs.
pub(crate) fn prepare(cx: Context, graph: &mut Graph, options: &PassOptions) -> Result<()> {
    if options.optimize {
        let tables = weights::pack(cx, graph, options.keeps_weights, options.rounding.as_ref())?;
        bags::bags(graph)?;
        reshapes::read_sizes(graph)?;
        weights::restore_names(graph, tables)?;
    } else {
        fold::fold_except(cx, graph, false, |_, _| false)?;
    }
    graph.prune();
    graph.nest()?;
    cx.check_stop()
}

/// The work that is done for each [`Template`](super::Template), once the values have their types.
pub(super) fn optimize(cx: Context, graph: &mut Graph, optimize: bool) -> Result<()> {
    type Pass = fn(Context, &mut Graph) -> Result<()>;
    const PASSES: &[Pass] = &[
        fold::fold,
        pooled::pooled,
        broadcasts::broadcasts,
        straight_through::straight_through,
        recognize::recognize,
        layout::layout,
        enlarge::enlarge,
        lower::lower,
        attention::attention,
        products::products,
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
