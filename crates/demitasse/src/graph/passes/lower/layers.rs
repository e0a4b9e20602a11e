//! Running a layer on levels.
//!
//! Branches with different scales have no common grid. But a layer is linear, so its result on their
//! sum or their concatenation is the sum of its results on each.

use std::ops::Range;

use super::levels::Levels;
use crate::error::Result;
use crate::graph::passes::have_one_shape;
use crate::graph::{Graph, Node, Value};
use crate::ops::elementwise::Add;
use crate::ops::layers::Layer;
use crate::ops::{Kind, resolve_axis};

/// Each branch costs a pass over the output.
const MAX_BRANCHES: usize = 8;

/// Levels that add to some channels of a layer's input, once they have been moved.
struct Branch {
    levels: Levels,
    channels: Range<usize>,
    /// From the last to run.
    moves: Vec<Node>,
}

pub(super) fn lower(graph: &mut Graph, node: &Node, layer: &Layer) -> Result<Option<Value>> {
    if !layer.wants_levels() {
        return Ok(None);
    }
    let Some(Levels { value, grid }) = Levels::behind(graph, node.inputs[0]) else {
        return split(graph, node, layer);
    };
    match layer.on_levels(&grid) {
        Ok(layer) => graph.add(&node.origin, layer, &[value]),
        Err(reason) => graph.add(&node.origin, layer.in_float_because(reason), &node.inputs),
    }
    .map(Some)
}

/// The layer as a sum of one for each branch of its input, unless that is slower.
fn split(graph: &mut Graph, node: &Node, layer: &Layer) -> Result<Option<Value>> {
    /// The estimate for floats leaves out making and joining them.
    const ALLOWANCE: f32 = 1.25;

    let Some(rank) = graph.shape_of(node.inputs[0]).map(<[usize]>::len) else { return Ok(None) };
    let (mut search, mut memory) =
        (Search { graph, moves: Vec::new(), branches: Vec::new() }, graph.memory);
    let found = search.visit(node.inputs[0], rank - 1, 0, 0).map(|()| search.branches);
    let part = |Branch { levels, channels, moves }| {
        Some((
            layer.for_channels(&mut memory, channels)?.on_levels(&levels.grid).ok()?,
            levels.value,
            moves,
        ))
    };
    let parts =
        found.and_then(|branches| branches.into_iter().map(part).collect::<Option<Vec<_>>>());
    let is_quicker = |parts: &Vec<(Layer, _, _)>| {
        parts.iter().map(|part| part.0.cycles()).sum::<f32>() <= ALLOWANCE * layer.cycles()
    };
    let Some(parts) = parts.filter(is_quicker) else { return Ok(None) };
    graph.memory = memory;
    let mut total = None;
    for (part, mut levels, moves) in parts {
        for step in moves.iter().rev() {
            levels = graph.repeat(step, &[levels])?[0];
        }
        let sums = graph.add(&node.origin, part, &[levels])?;
        total = Some(total.map_or(Ok(sums), |total| graph.add(&node.origin, Add, &[sums, total]))?);
    }
    Ok(total)
}

struct Search<'a> {
    graph: &'a Graph,
    /// The transposes and pools between the value that is being visited and the layer.
    moves: Vec<Node>,
    branches: Vec<Branch>,
}

impl Search<'_> {
    /// Lists the branches of `value`, if all of them are levels. Its `axis` has the layer's channels
    /// from `first` on.
    fn visit(&mut self, value: Value, axis: usize, mut first: usize, depth: usize) -> Option<()> {
        let graph = self.graph;
        let channels =
            |value| Some(graph.shape_of(value)?[axis]).filter(|&size| graph.is_fixed(size));
        let (rank, node) = (graph.shape_of(value)?.len(), graph.producer(value)?);
        if depth.max(self.branches.len()) >= MAX_BRANCHES {
            return None;
        }
        let is_pooled = self.moves.iter().any(|step| matches!(step.op.kind(), Kind::MaxPool));
        let mut visit_before = |axis| {
            self.moves.push(node.clone());
            self.visit(node.inputs[0], axis, first, depth + 1)?;
            self.moves.pop().map(drop)
        };
        let are_side_by_side = match node.op.kind() {
            Kind::Transpose(transpose) => return visit_before(transpose.axes(rank).ok()?[axis]),
            Kind::MaxPool if axis == rank - 1 => return visit_before(axis),
            Kind::Add if !is_pooled && have_one_shape(graph, node.inputs[0], node.inputs[1]) => {
                false
            }
            Kind::Concat { axis: joined } if resolve_axis(joined, rank).ok()? == axis => true,
            _ => {
                let levels =
                    Levels::behind(graph, value).filter(|levels| levels.grid.steps.len() == 1)?;
                let (channels, moves) = (first..first + channels(value)?, self.moves.clone());
                self.branches.push(Branch { levels, channels, moves });
                return Some(());
            }
        };
        for &input in &node.inputs {
            self.visit(input, axis, first, depth + 1)?;
            first += if are_side_by_side { channels(input)? } else { 0 };
        }
        Some(())
    }
}
