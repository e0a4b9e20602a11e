//! Levels of an enlargement or a concatenation of levels, with no floats in between.

use std::sync::Arc;

use super::levels::Levels;
use super::staircase::Staircase;
use crate::error::Result;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::levels::{Grid, Table, Thresholds, ToLevels};
use crate::ops::resize::{Resize, ResizeLevels};
use crate::ops::{Kind, List};

/// The levels of a linear enlargement of levels, on the finer grid that holds it exactly.
pub(super) fn enlarged(graph: &mut Graph, node: &Node) -> Result<Option<Levels>> {
    let Some(enlargement) = Enlargement::of(graph, node)
        .filter(|enlargement| enlargement.grid.levels <= Grid::MAX_LEVELS)
    else {
        return Ok(None);
    };
    let (table, grid) =
        ((0..=u8::MAX).take(enlargement.grid.levels).collect(), enlargement.grid.clone());
    Ok(Some(Levels { value: enlargement.add(graph, node, table)?, grid }))
}

/// The levels that a staircase gives, straight from those behind its source.
pub(super) fn quantized(
    graph: &mut Graph,
    origin: &Arc<Origin>,
    staircase: &Staircase,
) -> Result<Option<Levels>> {
    let Staircase { source, thresholds, grid } = staircase;
    let Some(node) = graph.producer(*source).filter(|_| thresholds.rows.len() == 1).cloned() else {
        return Ok(None);
    };
    let has_levels = |&input: &Value| Levels::behind(graph, input).is_some();
    let value = if let Some(enlargement) = Enlargement::of(graph, &node) {
        let Some(table) = table(thresholds, &enlargement.grid) else { return Ok(None) };
        enlargement.add(graph, &node, table)?
    } else if matches!(node.op.kind(), Kind::Concat { .. }) && node.inputs.iter().any(has_levels) {
        let parts = node.inputs.iter().map(|&floats| quantize(graph, origin, floats, thresholds));
        let parts = parts.collect::<Result<List<_>>>()?;
        graph.repeat(&node, &parts)?[0]
    } else {
        return Ok(None);
    };
    Ok(Some(Levels { value, grid: grid.clone() }))
}

fn quantize(
    graph: &mut Graph,
    origin: &Arc<Origin>,
    floats: Value,
    thresholds: &Thresholds,
) -> Result<Value> {
    let known = Levels::behind(graph, floats)
        .and_then(|levels| Some((levels.value, table(thresholds, &levels.grid)?)));
    match known {
        Some((bytes, table))
            if table.iter().map(|&level| usize::from(level)).eq(0..table.len()) =>
        {
            Ok(bytes)
        }
        Some((bytes, table)) => graph.add(
            origin,
            Table(std::array::from_fn(|at| *table.get(at).unwrap_or(&0))),
            &[bytes],
        ),
        None => graph.add(origin, ToLevels::new(thresholds.clone()), &[floats]),
    }
}

/// The level that one row of `thresholds` gives each value of a `grid`.
fn table(thresholds: &Thresholds, grid: &Grid) -> Option<Vec<u8>> {
    let level = |value: f32| {
        let reached = thresholds.rows[0]
            .partition_point(|&threshold| value * thresholds.sign(0) >= threshold);
        (value.abs() <= thresholds.reach).then_some(reached as u8)
    };
    grid.shared_values()?.into_iter().map(level).collect()
}

/// A resize of levels whose results are whole numbers of parts.
struct Enlargement {
    resize: Resize,
    levels: Value,
    /// What each number of parts stands for. It may have more levels than a byte holds.
    grid: Grid,
}

impl Enlargement {
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let Kind::Resize(resize) = node.op.kind() else { return None };
        let Levels { value: levels, grid } =
            Levels::behind(graph, node.inputs[0]).filter(|levels| levels.grid.steps.len() == 1)?;
        let parts = resize.parts(&graph.operands(node)?)?;
        let most = (grid.levels - 1)
            .max(1)
            .checked_mul(parts)
            .filter(|&most| most <= ResizeLevels::MAX_PARTS)?;
        // The factors must hold for inputs of every size.
        let [before, after] = [node.inputs[0], node.outputs[0]].map(|image| graph.shape_of(image));
        let is_fixed = |(&before, &after): (&usize, &usize)| {
            before == after || graph.is_fixed(before) && graph.is_fixed(after)
        };
        let has_scales = graph.constant(node.inputs[2]).is_some_and(|scales| !scales.is_empty());
        let step = grid.step(0) / parts as f32;
        let grid = Grid {
            levels: most + 1,
            first: grid.first.checked_mul(parts as i32)?,
            gap: grid.gap,
            steps: vec![step],
        };
        (step.is_normal() && (has_scales || before?.iter().zip(after?).all(is_fixed)))
            .then(|| Self { resize: resize.clone(), levels, grid })
    }

    fn add(self, graph: &mut Graph, node: &Node, table: Vec<u8>) -> Result<Value> {
        let mut inputs = node.inputs.clone();
        inputs[0] = self.levels;
        graph.add(&node.origin, ResizeLevels::new(&self.resize, table), &inputs)
    }
}
