//! Nodes that must run in float, but whose results are known to be few.

use super::levels::Levels;
use super::staircase::Staircase;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::levels::{Grid, SumLevels, Thresholds, lattice, whole_multiple};
use crate::ops::reduce::{Reduce, Reduction};
use crate::ops::{Kind, List, Role, evaluate_one};
use crate::tensor::{DType, Tensor};

/// Runs a node and quantizes its output without loss, if its possible values fit a grid: as those of a
/// padded image do, or of a small average, or of the sum of two quantizers with one scale.
pub(super) fn requantize(cx: Context, graph: &mut Graph, node: &Node) -> Result<Option<Levels>> {
    let grid = possible_values(cx, graph, node).and_then(|values| Grid::fit(cx.isa, &[values]));
    let source = match sum_levels(graph, node)? {
        Some(sums) => sums,
        None => graph.repeat(node, &node.inputs)?[0],
    };
    let staircase = match grid {
        Some(grid) => Some(Staircase { source, thresholds: Thresholds::between(&grid), grid }),
        // A quantizer that does not clamp still has few results for an input that is bounded.
        None => Staircase::within(cx, graph, source, |value| bounds(graph, value)),
    };
    staircase.map(|staircase| staircase.levels(graph, &node.origin)).transpose()
}

/// A sum or a mean over axes, straight from its input's levels.
pub(super) fn sum_levels(graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
    let levels = node.inputs.first().and_then(|&input| Levels::behind(graph, input));
    let Some(Levels { value, grid }) = levels.filter(|levels| levels.grid.steps.len() == 1) else {
        return Ok(None);
    };
    // The mean of nothing is NaN, which levels do not give.
    if graph.shape_of(value).is_none_or(|shape| shape.contains(&0)) {
        return Ok(None);
    }
    let mut inputs = node.inputs.clone();
    inputs[0] = value;
    let reduce = match (node.op.kind(), graph.shape_of(value)) {
        (Kind::Reduce(&reduce), _) if reduce.reduction.adds() => reduce,
        (Kind::GlobalPool(reduction), Some(shape)) if reduction.adds() => {
            let axes = Tensor::vector((1..shape.len() as i64 - 1).collect());
            inputs.push(graph.add_constant(axes));
            Reduce { reduction, keeps_axes: true, defaults_to_all: false }
        }
        _ => return Ok(None),
    };
    graph.add(&node.origin, SumLevels { reduce, grid }, &inputs).map(Some)
}

/// The least and the greatest that a value can be, if it is levels or an average of them.
fn bounds(graph: &Graph, value: Value) -> Option<[f32; 2]> {
    /// Far more than the roundings of a window's sum can add.
    const MARGIN: f32 = 1.001;

    let grid = match graph.source(value) {
        (Kind::AveragePool(pool), &[x])
            if pool.divisor().is_some_and(|divisor| divisor <= 1 << 12) =>
        {
            Levels::behind(graph, x)?.grid
        }
        (Kind::SumLevels(sum), _) if sum.reduce.reduction == Reduction::Mean => sum.grid.clone(),
        _ => Levels::behind(graph, value)?.grid,
    };
    let ends = (0..grid.steps.len())
        .flat_map(|channel| [0, grid.levels - 1].map(|level| grid.value(channel, level)));
    Some(ends.fold([0.0; 2], |[low, high]: [f32; 2], end| {
        [low.min(end * MARGIN), high.max(end * MARGIN)]
    }))
}

fn possible_values(cx: Context, graph: &Graph, node: &Node) -> Option<Vec<f32>> {
    let fixed_count = |sizes: &[usize]| {
        sizes.iter().all(|&size| graph.is_fixed(size)).then(|| sizes.iter().product())
    };
    let input = *node.inputs.first()?;
    match (node.op.kind(), node.op.role()) {
        (Kind::Concat { .. } | Kind::Pad(_), _) => {
            let floats = node.inputs.iter().filter(|&&input| graph.has_dtype(input, DType::F32));
            // A pad without a value pads with zero.
            let zero = matches!(node.op.kind(), Kind::Pad(_)).then(|| Some(vec![0.0]));
            Some(
                floats
                    .map(|&input| values_of(graph, input))
                    .chain(zero)
                    .collect::<Option<Vec<_>>>()?
                    .concat(),
            )
        }
        (Kind::AveragePool(pool), _) => {
            sums(graph, input, pool.divisor()?, Reduction::Mean, pool.window.may_pad())
        }
        (Kind::GlobalPool(reduction), _) => {
            let [_, spatial @ .., _] = graph.shape_of(input)? else { return None };
            sums(graph, input, fixed_count(spatial)?, reduction, false)
        }
        (Kind::Reduce(reduce), _) => {
            node.inputs[1..].iter().try_for_each(|&axes| graph.constant(axes).map(drop))?;
            let sizes = reduce.reduced_sizes(&graph.operands(node)?).ok()?;
            sums(graph, input, fixed_count(&sizes)?, reduce.reduction, false)
        }
        (_, Role::Pointwise(_)) => combinations(cx, graph, node),
        _ => None,
    }
}

fn values_of(graph: &Graph, value: Value) -> Option<Vec<f32>> {
    match graph.constant(value) {
        Some(constant) => constant
            .as_slice()
            .ok()
            .filter(|values| values.len() <= Grid::MAX_LEVELS)
            .map(<[f32]>::to_vec),
        None => Levels::behind(graph, value)?.grid.shared_values(),
    }
}

/// Every sum or mean of so many `terms`, each of which is an element of `input`, or zero if `pads`.
fn sums(
    graph: &Graph,
    input: Value,
    terms: usize,
    reduction: Reduction,
    pads: bool,
) -> Option<Vec<f32>> {
    let grid = Levels::behind(graph, input)?.grid;
    let codes = (0..grid.levels as i32).map(|level| grid.first + level * grid.gap);
    let (least, gap, count) = lattice(codes.chain(pads.then_some(0)))?;
    let is_few = (1..Grid::MAX_LEVELS).contains(&terms) && terms * (count - 1) < Grid::MAX_LEVELS;
    let divisor = match reduction {
        Reduction::Sum => 1.0,
        Reduction::Mean => terms as f32,
        Reduction::Max | Reduction::Min | Reduction::Product => return None,
    };
    let value = |above: usize| {
        (least * terms as i32 + gap * above as i32) as f32 * (grid.step(0) / divisor)
    };
    (is_few && grid.steps.len() == 1).then(|| (0..=terms * (count - 1)).map(value).collect())
}

/// The results of a pointwise node for every combination of its operands' values.
fn combinations(cx: Context, graph: &Graph, node: &Node) -> Option<Vec<f32>> {
    /// Enough for any function of two quantizers.
    const MAX_COMBINATIONS: usize = Grid::MAX_LEVELS * Grid::MAX_LEVELS;

    let sets =
        node.inputs.iter().map(|&input| values_of(graph, input)).collect::<Option<List<_>>>()?;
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
    let step = node.inputs.iter().find_map(|&input| Levels::behind(graph, input))?.grid.step(0);
    let snapped: Vec<f32> =
        results.iter().map(|&result| whole_multiple(result, step) * step).collect();
    let largest = results.iter().fold(0.0, |largest: f32, result| largest.max(result.abs()));
    let is_close =
        |(snapped, result): (&f32, &f32)| (snapped - result).abs() <= 2.0 * f32::EPSILON * largest;
    Some(if snapped.iter().zip(results).all(is_close) { snapped } else { results.to_vec() })
}
