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

/// Some levels, and the channels of a layer's input to which they add.
type Branch = (Levels, Range<usize>);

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

    let (mut branches, mut memory) = (Vec::new(), graph.memory);
    let part = |(levels, channels): Branch| {
        Some((
            layer.for_channels(&mut memory, channels)?.on_levels(&levels.grid).ok()?,
            levels.value,
        ))
    };
    let found = find_branches(graph, node.inputs[0], 0, 0, &mut branches);
    let parts = found.and_then(|()| branches.into_iter().map(part).collect::<Option<Vec<_>>>());
    let is_quicker = |parts: &Vec<(Layer, Value)>| {
        parts.iter().map(|(part, _)| part.cycles()).sum::<f32>() <= ALLOWANCE * layer.cycles()
    };
    let Some(parts) = parts.filter(is_quicker) else { return Ok(None) };
    graph.memory = memory;
    let mut total = None;
    for (part, levels) in parts {
        let sums = graph.add(&node.origin, part, &[levels])?;
        total = Some(total.map_or(Ok(sums), |total| graph.add(&node.origin, Add, &[sums, total]))?);
    }
    Ok(total)
}

/// Lists the branches of `value`, whose channels start at `first`, if all of them are levels.
fn find_branches(
    graph: &Graph,
    value: Value,
    mut first: usize,
    depth: usize,
    branches: &mut Vec<Branch>,
) -> Option<()> {
    let channels =
        |value| graph.shape_of(value)?.last().copied().filter(|&size| graph.is_fixed(size));
    if depth.max(branches.len()) >= MAX_BRANCHES {
        return None;
    }
    if let Some(levels) = Levels::behind(graph, value) {
        branches.push((levels, first..first + channels(value)?));
        return Some(());
    }
    let (rank, (kind, inputs)) = (graph.shape_of(value)?.len(), graph.source(value));
    let are_side_by_side = match kind {
        Kind::Add if have_one_shape(graph, inputs[0], inputs[1]) => false,
        Kind::Concat { axis } if resolve_axis(axis, rank).ok()? == rank - 1 => true,
        _ => return None,
    };
    for &input in inputs {
        find_branches(graph, input, first, depth + 1, branches)?;
        first += if are_side_by_side { channels(input)? } else { 0 };
    }
    Some(())
}
