//! Gives layers their inputs as levels.
//!
//! Working back from each layer with quantized weights, the pass finds the quantizer that feeds it.
//! That quantizer becomes [`ToLevels`](crate::ops::levels::ToLevels) followed by its
//! [`Grid`], which gives the same floats as before. Layers, pools, moves and
//! functions then reach past the grid for the levels, and the floats are computed only if something
//! else still reads them.

mod demand;
mod joins;
mod layers;
mod levels;
mod lossless;
mod moves;
mod staircase;
mod tables;
mod thresholds;

use std::collections::HashMap;

use self::demand::{Demand, Demands};
use self::levels::Levels;
use self::staircase::Staircase;
use self::tables::Tables;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::levels::{ExactLevels, Grid};
use crate::ops::{Kind, List};

pub(super) fn lower(cx: Context, graph: &mut Graph) -> Result<()> {
    let Demands { demands, staircases } = Demands::find(cx, graph);
    let mut whole_inputs = std::mem::take(&mut graph.whole_inputs);
    whole_inputs.retain(|input, _| demands.get(input) == Some(&Demand::Needed));
    let reads =
        graph.nodes().iter().flat_map(|node| node.inputs.iter().map(move |input| (input, node)));
    let checked: Vec<_> = reads
        .filter_map(|(&input, node)| {
            Some((input, whole_inputs.remove(&input)?, node.origin.clone()))
        })
        .collect();
    let check_inputs = |graph: &mut Graph| {
        let check = |(input, grid, origin): (_, Grid, _)| {
            let value = graph.add(&origin, ExactLevels(grid.clone()), &[input])?;
            Ok((input, Levels { value, grid }.floats(graph, &origin)?))
        };
        checked.into_iter().map(check).collect()
    };
    let mut lowering =
        Lowering { cx, demands, staircases, tables: Tables::default(), lowered: HashMap::new() };
    graph.rewrite_from(check_inputs, |graph, node| {
        let replacements = lowering.visit(graph, node)?;
        lowering.lowered.extend(node.outputs.iter().copied().zip(replacements.iter().copied()));
        Ok(replacements)
    })
}

struct Lowering<'a> {
    cx: Context<'a>,
    demands: HashMap<Value, Demand>,
    staircases: HashMap<Value, Staircase>,
    tables: Tables,
    /// What stands for each value that has been replaced.
    lowered: HashMap<Value, Value>,
}

impl Lowering<'_> {
    fn visit(&mut self, graph: &mut Graph, node: &Node) -> Result<List<Value>> {
        if let Kind::Layer(layer) = node.op.kind() {
            return layers::lower(graph, node, layer).map(List::from_iter);
        }
        let demand =
            node.outputs.iter().filter_map(|output| self.demands.get(output)).max().copied();
        self.tables.follow(self.cx, graph, node)?;
        let moved = moves::on_levels(self.cx, graph, node, demand)?;
        let (&[output], true) = (&node.outputs[..], moved.is_empty()) else { return Ok(moved) };
        let levels = demand.map(|demand| self.as_levels(graph, node, demand)).transpose()?;
        let Some(levels) = levels.flatten() else {
            return lossless::sum_levels(graph, node).map(List::from_iter);
        };
        let floats = levels.floats(graph, &node.origin)?;
        self.tables.rename(output, floats);
        Ok(smallvec::smallvec![floats])
    }

    /// The levels of a node's only output, by the cheapest way that there is.
    fn as_levels(
        &mut self,
        graph: &mut Graph,
        node: &Node,
        demand: Demand,
    ) -> Result<Option<Levels>> {
        let (cx, output) = (self.cx, node.outputs[0]);
        let staircase = self.staircases.remove(&output).map(|staircase| Staircase {
            source: self.lowered.get(&staircase.source).copied().unwrap_or(staircase.source),
            ..staircase
        });
        // The bytes of a file's own quantizer have a table too, but thresholds can go into a layer.
        let spares_bytes = |staircase: &Staircase| {
            !self.tables.starts_from_levels(output) && !self.tables.has(graph, staircase.source)
        };
        if !staircase.as_ref().is_some_and(spares_bytes)
            && let Some(levels) = self.tables.look_up(cx, graph, node)?
        {
            return Ok(Some(levels));
        }
        match staircase {
            Some(staircase) => {
                self.tables.forget(output);
                match joins::quantized(graph, &node.origin, &staircase)? {
                    None => staircase.levels(graph, &node.origin).map(Some),
                    joined => Ok(joined),
                }
            }
            None if demand == Demand::Needed && matches!(node.op.kind(), Kind::Resize(_)) => {
                joins::enlarged(graph, node)
            }
            None if demand == Demand::Needed => lossless::requantize(cx, graph, node),
            None => Ok(None),
        }
    }
}
