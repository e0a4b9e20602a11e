//! Running a node that only picks and moves elements on their levels instead.

use super::demand::Demand;
use super::levels::Levels;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::levels::Grid;
use crate::ops::{Kind, List, Role};
use crate::tensor::Tensor;

/// The floats that stand for the node's outputs, if it can run on levels.
pub(super) fn on_levels(
    cx: Context,
    graph: &mut Graph,
    node: &Node,
    demand: Option<Demand>,
) -> Result<List<Value>> {
    let moved = match (node.op.role(), node.op.kind(), demand) {
        (_, _, None) => return Ok(List::new()),
        (Role::Select | Role::Reshape, ..) => 1,
        (_, Kind::Concat { .. }, _) => node.inputs.len(),
        _ => return Ok(List::new()),
    };
    let takes_constants = demand == Some(Demand::Needed);
    let Some((mut inputs, grid)) =
        common_levels(cx, graph, node, &node.inputs[..moved], takes_constants)?
    else {
        return Ok(List::new());
    };
    // The largest of no floats has no level.
    let is_empty = graph.shape_of(node.inputs[0]).is_none_or(|shape| shape.contains(&0));
    if (grid.steps.len() > 1 && !keeps_channels(graph, node)) || (is_empty && moved == 1) {
        return Ok(List::new());
    }
    inputs.extend_from_slice(&node.inputs[moved..]);
    if let Kind::Pad(_) = node.op.kind() {
        // This mode does not use the constant, which must still be of the input's type.
        inputs[2] = graph.add_constant(Tensor::scalar(0u8));
    }
    let outputs = graph.repeat(node, &inputs)?.into_iter();
    outputs.map(|value| Levels { value, grid: grid.clone() }.floats(graph, &node.origin)).collect()
}

/// Whether each element stays in its channel.
fn keeps_channels(graph: &Graph, node: &Node) -> bool {
    let channels = |value| graph.shape_of(value).and_then(<[usize]>::last);
    match (node.op.kind(), node.op.role()) {
        (Kind::MaxPool | Kind::GlobalPool(_), _) => true,
        (_, Role::Reshape) => channels(node.inputs[0]) == channels(node.outputs[0]),
        _ => false,
    }
}

/// The levels of some floats on one grid, if there is such a grid.
fn common_levels(
    cx: Context,
    graph: &mut Graph,
    node: &Node,
    floats: &[Value],
    takes_constants: bool,
) -> Result<Option<(List<Value>, Grid)>> {
    let found: Vec<Option<Levels>> =
        floats.iter().map(|&floats| Levels::behind(graph, floats)).collect();
    if let Some(Some(Levels { grid, .. })) = found.first()
        && found.iter().all(|other| other.as_ref().is_some_and(|other| other.grid == *grid))
    {
        return Ok(Some((
            found.iter().flatten().map(|levels| levels.value).collect(),
            grid.clone(),
        )));
    }
    let values_of = |(levels, &floats): (&Option<Levels>, &Value)| match levels {
        Some(levels) => levels.grid.shared_values(),
        None => distinct(graph.constant(floats).filter(|_| takes_constants)?.as_slice().ok()?),
    };
    let Some(values) = found.iter().zip(floats).map(values_of).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    let Some(grid) = Grid::fit(cx.isa, &[values.concat()]) else { return Ok(None) };
    let mut inputs = List::new();
    for ((levels, &floats), values) in found.into_iter().zip(floats).zip(&values) {
        inputs.push(match (levels, graph.constant(floats)) {
            (Some(levels), _) => {
                Levels::translated(graph, &node.origin, levels.value, values, grid.clone())?.value
            }
            (None, constant) => {
                let constant = constant.expect("it has values");
                let levels =
                    constant.view().values().iter().map(|&value| grid.level(0, value) as u8);
                let levels = Tensor::new(constant.shape(), levels.collect())?;
                graph.add_constant(levels)
            }
        });
    }
    Ok(Some((inputs, grid)))
}

/// The values that occur, if they are few enough for a grid.
fn distinct(values: &[f32]) -> Option<Vec<f32>> {
    let mut found: Vec<f32> = Vec::new();
    for value in values {
        if let Err(place) = found.binary_search_by(|known| known.total_cmp(&(value + 0.0))) {
            (found.len() < Grid::MAX_LEVELS).then(|| found.insert(place, value + 0.0))?;
        }
    }
    Some(found)
}
