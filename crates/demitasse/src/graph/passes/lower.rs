//! Gives layers their inputs as levels.
//!
//! Working back from each layer with quantized weights, the pass finds the quantizer that feeds it.
//! That quantizer becomes [`ToLevels`] followed by its [`Grid`], which gives the same floats as
//! before. Layers, pools and moves then reach past the grid for the levels, and the floats are
//! computed only if something else still reads them.

use std::collections::HashMap;
use std::sync::Arc;

use super::staircase::Staircase;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::layers::{Layer, MaxPool};
use crate::ops::levels::{Grid, Thresholds, ToLevels, whole_multiple};
use crate::ops::shape::{Concat, Pad};
use crate::ops::{List, Role, evaluate_one};
use crate::tensor::{DType, Tensor};

pub(super) fn lower(cx: Context, graph: &mut Graph) -> Result<()> {
    let (demands, mut staircases) = find_quantizers(cx, graph);
    let mut lowered = HashMap::new();
    graph.rewrite(|graph, node| {
        let &[output] = node.outputs.as_slice() else { return Ok(None) };
        let replacement = if let Some(layer) = node.op.downcast::<Layer>() {
            lower_layer(graph, node, layer)?
        } else if let Some(Staircase { source, thresholds, grid }) = staircases.remove(&output) {
            let source = lowered.get(&source).copied().unwrap_or(source);
            Some(quantize(graph, node, source, thresholds, grid)?)
        } else if let Some(&demand) = demands.get(&output) {
            match move_levels(graph, node)? {
                None if demand == Demand::Needed => requantize(cx, graph, node)?,
                moved => moved,
            }
        } else {
            None
        };
        lowered.extend(replacement.map(|replacement| (output, replacement)));
        Ok(replacement)
    })
}

/// How much good it does to have a value as levels.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Demand {
    /// Only a later quantizer reads it, but a staircase that ends here can fuse into its layer.
    Welcome,
    /// A layer can use the levels, which is worth a step of its own.
    Needed,
}

/// The values that would do good as levels, and the staircases that end at some of them.
fn find_quantizers(
    cx: Context,
    graph: &mut Graph,
) -> (HashMap<Value, Demand>, HashMap<Value, Staircase>) {
    fn raise(demands: &mut HashMap<Value, Demand>, values: &[Value], demand: Demand) {
        for &value in values {
            demands.entry(value).and_modify(|known| *known = demand.max(*known)).or_insert(demand);
        }
    }

    graph.count_readers();
    let (mut demands, mut staircases) = (HashMap::new(), HashMap::new());
    for node in graph.nodes().iter().rev() {
        let &[output] = node.outputs.as_slice() else { continue };
        let is_float = graph.type_of(output).is_some_and(|known| known.dtype == DType::F32);
        if node.op.downcast::<Layer>().is_some_and(Layer::has_quantized_weights) {
            raise(&mut demands, &node.inputs, Demand::Needed);
        } else if !is_float {
            demands.remove(&output);
        } else if let Some(&demand) = demands.get(&output) {
            if let Some(staircase) = Staircase::ending_at(cx, graph, output) {
                raise(&mut demands, &[staircase.source], Demand::Welcome);
                staircases.insert(output, staircase);
            } else if keeps_to_a_grid(node) {
                raise(&mut demands, &node.inputs, demand);
            }
        }
    }
    (demands, staircases)
}

/// Whether few distinct values in the inputs mean few in the output.
fn keeps_to_a_grid(node: &Node) -> bool {
    matches!(node.op.role(), Role::Select | Role::Reshape | Role::Pointwise(_))
        || mixes_inputs(node)
}

/// Whether each output element is an element of some float input.
fn mixes_inputs(node: &Node) -> bool {
    node.op.downcast::<Concat>().is_some() || node.op.downcast::<Pad>().is_some()
}

/// The levels behind `value`, if it has been lowered.
fn levels_of(graph: &Graph, value: Value) -> Option<(Value, Grid)> {
    graph.produced_by::<Grid>(value).map(|(grid, node)| (node.inputs[0], grid.clone()))
}

fn quantize(
    graph: &mut Graph,
    node: &Node,
    source: Value,
    thresholds: Thresholds,
    grid: Grid,
) -> Result<Value> {
    let levels = graph.add(&node.origin, ToLevels::new(thresholds), &[source])?;
    graph.add(&node.origin, grid, &[levels])
}

fn lower_layer(graph: &mut Graph, node: &Node, layer: &Layer) -> Result<Option<Value>> {
    let Some((levels, grid)) = levels_of(graph, node.inputs[0]) else {
        return Ok(None);
    };
    let input = graph.type_of(node.inputs[0]).map(|known| &known.shape[..]);
    match layer.on_levels(&grid, input) {
        Ok(layer) => graph.add(&node.origin, layer, &[levels]),
        Err(reason) => graph.add(&node.origin, layer.in_float_because(reason), &node.inputs),
    }
    .map(Some)
}

/// Runs a node that only picks and moves elements on their levels instead.
fn move_levels(graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
    let moved = match node.op.role() {
        Role::Select | Role::Reshape => 1,
        _ if node.op.downcast::<Concat>().is_some() => node.inputs.len(),
        _ => return Ok(None),
    };
    let Some(found) = node.inputs[..moved]
        .iter()
        .map(|&input| levels_of(graph, input))
        .collect::<Option<Vec<_>>>()
    else {
        return Ok(None);
    };
    let grid = found[0].1.clone();
    let keeps_steps = grid.steps.len() == 1 || node.op.downcast::<MaxPool>().is_some();
    if !keeps_steps || found.iter().any(|(_, other)| *other != grid) {
        return Ok(None);
    }
    let mut inputs: List<Value> = found
        .iter()
        .map(|&(levels, _)| levels)
        .chain(node.inputs[moved..].iter().copied())
        .collect();
    if node.op.downcast::<Pad>().is_some() {
        // This mode does not use the constant, which must still be of the input's type.
        inputs[2] = graph.add_constant(Tensor::scalar(0u8));
    }
    let levels = graph.add_node(&node.origin, Arc::clone(&node.op), &inputs, 1)?[0];
    graph.add(&node.origin, grid, &[levels]).map(Some)
}

/// Runs a node in float and quantizes its output without loss, if its few possible values fit a
/// grid: as those of a padded image do, or of the sum of two quantizers with one scale.
fn requantize(cx: Context, graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
    let Some(grid) =
        possible_values(cx, graph, node).and_then(|values| Grid::fit(cx.isa, &[values]))
    else {
        return Ok(None);
    };
    let midpoints =
        (1..grid.levels).map(|level| grid.value(0, level - 1).midpoint(grid.value(0, level)));
    let thresholds = Thresholds {
        rows: vec![midpoints.collect()],
        signs: vec![1.0],
        takes_nan: false,
        reach: f32::INFINITY,
    };
    let floats = graph.add_node(&node.origin, Arc::clone(&node.op), &node.inputs, 1)?[0];
    quantize(graph, node, floats, thresholds, grid).map(Some)
}

fn possible_values(cx: Context, graph: &Graph, node: &Node) -> Option<Vec<f32>> {
    /// Enough for any function of two quantizers.
    const MAX_COMBINATIONS: usize = Grid::MAX_LEVELS * Grid::MAX_LEVELS;

    let values = |&input: &Value| match graph.constant(input) {
        Some(constant) => constant
            .as_slice::<f32>()
            .ok()
            .filter(|values| values.len() <= Grid::MAX_LEVELS)
            .map(<[f32]>::to_vec),
        None => levels_of(graph, input)?.1.shared_values(),
    };
    if mixes_inputs(node) {
        let floats = node
            .inputs
            .iter()
            .filter(|&&input| graph.type_of(input).is_some_and(|known| known.dtype == DType::F32));
        // A pad without a value pads with zero.
        let zero = node.op.downcast::<Pad>().map(|_| vec![0.0]);
        return floats
            .map(values)
            .chain(zero.map(Some))
            .collect::<Option<Vec<_>>>()
            .map(|sets| sets.concat());
    }
    let Role::Pointwise(_) = node.op.role() else { return None };
    let sets = node.inputs.iter().map(values).collect::<Option<List<_>>>()?;
    sets.iter()
        .try_fold(1usize, |count, set| count.checked_mul(set.len()))
        .filter(|&count| count <= MAX_COMBINATIONS)?;
    // With each operand along an axis of its own, broadcasting tries every combination.
    let along_own_axis = |(axis, set): (usize, Vec<f32>)| {
        let shape: Vec<usize> =
            [set.len()].into_iter().chain(std::iter::repeat_n(1, axis)).collect();
        Tensor::new(&shape, set).ok()
    };
    let operands = sets.into_iter().enumerate().map(along_own_axis).collect::<Option<List<_>>>()?;
    let results =
        evaluate_one(cx, &*node.op, &operands.iter().map(Tensor::view).collect::<List<_>>())
            .ok()?;
    let results = results.as_slice::<f32>().ok()?;

    // Where operands cancel, their roundings do not, and leave a result just off their own grid.
    let step = node.inputs.iter().find_map(|&input| levels_of(graph, input))?.1.step(0);
    let snapped: Vec<f32> =
        results.iter().map(|&result| whole_multiple(result, step) * step).collect();
    let largest = results.iter().fold(0.0, |largest: f32, result| largest.max(result.abs()));
    let is_close =
        |(snapped, result): (&f32, &f32)| (snapped - result).abs() <= 2.0 * f32::EPSILON * largest;
    Some(if snapped.iter().zip(results).all(is_close) { snapped } else { results.to_vec() })
}
