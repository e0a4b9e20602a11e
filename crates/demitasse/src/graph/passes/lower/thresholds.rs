//! Finds the thresholds of a chain of monotone operators, such as batch norm, Relu and a quantizer.
//!
//! Nothing here knows a quantizer's formula. The real operators are run on probes, and every
//! interval of floats whose two ends give different results is halved until its ends are
//! neighbours. That gets each threshold's direction and its tie right, to the last bit, for any
//! exporter's pattern. A chain that turns out to take too many values is not a quantizer.

use crate::context::Context;
use crate::graph::passes::{have_one_shape, per_channel, sole_variable};
use crate::graph::{Graph, Node, Value};
use crate::ops::levels::{Grid, Thresholds};
use crate::ops::{Kind, Role, evaluate_one};
use crate::tensor::{DType, Tensor, match_dtype};

/// The search stays within this magnitude, so that no operator overflows on the way to the quantizer.
const REACH: f32 = 1e30;

/// A monotone function of one value, whose other operands are constant within a channel.
pub(super) struct Link<'a> {
    pub node: &'a Node,
    variable: usize,
    /// 1 if all channels are treated alike.
    pub channels: usize,
}

impl<'a> Link<'a> {
    pub(super) fn producing(graph: &'a Graph, value: Value) -> Option<Self> {
        let node = graph.producer(value)?;
        let variable = sole_variable(graph, node)
            .filter(|&index| have_one_shape(graph, node.inputs[index], value))?;
        let channels = match node.op.role() {
            Role::Pointwise(function)
                if function
                    .is_monotone_in(variable, graph.type_of(node.inputs[variable])?.dtype) =>
            {
                let mut constants =
                    node.inputs.iter().enumerate().filter(|&(index, _)| index != variable);
                constants.try_fold(1, |most, (_, &constant)| {
                    Some(per_channel(graph, constant)?.len().max(most))
                })?
            }
            _ if matches!(node.op.kind(), Kind::MultiThreshold) => {
                graph.constant(node.inputs[1])?.shape()[0]
            }
            _ => return None,
        };
        Some(Self { node, variable, channels })
    }

    pub(super) fn input(&self) -> Value {
        self.node.inputs[self.variable]
    }
}

pub(super) struct Chain<'a> {
    pub cx: Context<'a>,
    pub graph: &'a Graph,
    /// From the last to run.
    pub links: &'a [Link<'a>],
    /// The least and the greatest input, if they are known. It is then never NaN.
    pub bounds: Option<[f32; 2]>,
}

/// An input, by its rank among all floats, and the chain's result for it.
#[derive(Clone, Copy)]
struct Point {
    rank: i64,
    result: f32,
}

/// The ends of an interval of inputs.
type Span = [Point; 2];

impl Chain<'_> {
    /// The chain's results for rows of one probe for each channel, if `accepts` those of each link.
    fn evaluate(
        &self,
        channels: usize,
        probes: Vec<f32>,
        accepts: fn(&Tensor) -> bool,
    ) -> Option<Tensor> {
        let mut value = Tensor::new(&[probes.len() / channels, channels], probes).ok()?;
        for link in self.links.iter().rev() {
            value = self.apply(link, &value).filter(accepts)?;
        }
        (value.dtype() == DType::F32).then_some(value)
    }

    fn apply(&self, link: &Link, value: &Tensor) -> Option<Tensor> {
        let input = |(index, &input): (usize, &Value)| match index == link.variable {
            true => Some(value.view()),
            false => self.graph.constant(input).map(Tensor::view),
        };
        let inputs = link.node.inputs.iter().enumerate().map(input).collect::<Option<Vec<_>>>()?;
        evaluate_one(self.cx, &*link.node.op, &inputs).ok()
    }

    /// For each channel, the ends of the whole range, and each pair of neighbours whose results differ.
    fn bisect(&self, channels: usize) -> Option<Vec<(Span, Vec<Span>)>> {
        let fits = |rows: usize| {
            // The spans, in a vector that doubles, and the probes, results and thresholds.
            let bytes = (rows + 4).saturating_mul(3 * size_of::<Span>()).saturating_mul(channels);
            (bytes <= self.cx.memory.room()).then_some(rows)
        };
        fits(1)?;
        // Even a NaN that a later link turns into a number breaks the order of the results.
        let probe = |probes| self.evaluate(channels, probes, |value| !has_nan(value));
        let [low, high] = self.bounds.unwrap_or([-REACH, REACH]);
        let ends = probe([vec![low; channels], vec![high; channels]].concat())?;
        let end = |x, at: usize| Point { rank: rank(x), result: ends.view().values()[at] };
        let differs = |[low, high]: &Span| low.result != high.result;
        let ranges =
            (0..channels).map(|channel| [end(low, channel), end(high, channels + channel)]);
        let mut found: Vec<_> =
            ranges.map(|range| (range, Vec::from_iter(Some(range).filter(differs)))).collect();

        let middle = |[low, high]: &Span| (low.rank + high.rank).div_euclid(2);
        let mut halves = Vec::new();
        while found.iter().flat_map(|(_, steps)| steps).any(|[low, high]| high.rank - low.rank > 1)
        {
            let rows = found.iter().map(|(_, steps)| steps.len()).max().and_then(fits)?;
            let mut probes = vec![0.0; rows * channels];
            for (channel, (_, steps)) in found.iter().enumerate() {
                steps
                    .iter()
                    .enumerate()
                    .for_each(|(row, step)| probes[row * channels + channel] = float(middle(step)));
            }
            let results = probe(probes)?;
            let results = results.view().values::<f32>();
            for (channel, (_, steps)) in found.iter_mut().enumerate() {
                for (row, step) in steps.drain(..).enumerate() {
                    let point =
                        Point { rank: middle(&step), result: results[row * channels + channel] };
                    halves.extend([[step[0], point], [point, step[1]]].into_iter().filter(differs));
                }
                if halves.len() >= Grid::MAX_LEVELS {
                    return None;
                }
                std::mem::swap(steps, &mut halves);
            }
        }
        Some(found)
    }

    /// The thresholds on the chain's input, and the grid of its results.
    pub(super) fn search(&self) -> Option<(Thresholds, Grid)> {
        let channels =
            self.links.iter().map(|link| link.channels).max().filter(|&channels| channels > 0)?;
        if !self.takes_zeros(channels)? {
            return None;
        }
        let mut signs = Vec::new();
        // For each channel, its results from the lowest, and the threshold at which each begins.
        let (mut values, mut starts) = (Vec::new(), Vec::new());
        for ([first, last], mut steps) in self.bisect(channels)? {
            let falls = first.result > last.result;
            if falls {
                steps.reverse();
            }
            let sign = if falls { -1.0 } else { 1.0 };
            let tops = steps.iter().map(|step| step[usize::from(!falls)]);
            let lowest = first.result.min(last.result);
            values.push(
                [lowest].into_iter().chain(tops.clone().map(|top| top.result)).collect::<Vec<_>>(),
            );
            starts.push(
                [f32::NEG_INFINITY]
                    .into_iter()
                    .chain(tops.map(|top| float(top.rank) * sign))
                    .collect::<Vec<_>>(),
            );
            signs.push(sign);
        }

        let grid = Grid::fit(self.cx.isa, &values)?;
        let mut rows = Vec::new();
        for (channel, (values, starts)) in values.iter().zip(starts).enumerate() {
            let mut row = Vec::new();
            // A level that the channel skips shares the threshold of the next one that it takes.
            values
                .iter()
                .zip(starts)
                .for_each(|(&value, start)| row.resize(grid.level(channel, value), start));
            row.resize(grid.levels - 1, f32::NAN);
            rows.push(row);
        }
        if self.bounds.is_some() {
            return Some((Thresholds { rows, signs, takes_nan: true, reach: f32::INFINITY }, grid));
        }
        let for_nan = self.evaluate(channels, vec![f32::NAN; channels], |_| true)?;
        let takes_nan = for_nan
            .view()
            .values::<f32>()
            .iter()
            .enumerate()
            .all(|(channel, &result)| result == grid.value(channel, 0));
        Some((Thresholds { rows, signs, takes_nan, reach: self.reach(channels) }, grid))
    }

    /// Whether no link makes NaN of a zero, as one with a scale of zero does. Bisection would pass
    /// over that one point if the results on both sides of it are equal.
    fn takes_zeros(&self, channels: usize) -> Option<bool> {
        self.links.iter().try_fold(true, |all, link| {
            let dtype = self.graph.type_of(link.input())?.dtype;
            let zeros = { self.cx }.zeros(dtype, &[1, channels]).ok()?;
            Some(all && !has_nan(&self.apply(link, &zeros)?))
        })
    }

    /// Infinity if the results stay as they are beyond the range that was searched.
    fn reach(&self, channels: usize) -> f32 {
        let at = |x: f32| {
            let probes = [vec![-x; channels], vec![x; channels]].concat();
            self.evaluate(channels, probes, |value| !has_nan(value))
        };
        match (at(REACH), at(f32::INFINITY)) {
            (Some(near), Some(far))
                if near.view().values::<f32>() == far.view().values::<f32>() =>
            {
                f32::INFINITY
            }
            _ => REACH,
        }
    }
}

fn has_nan(tensor: &Tensor) -> bool {
    match_dtype!(tensor.dtype(), T in floats => tensor.view().values::<T>().iter().any(|x| x.is_nan()), _ => false)
}

/// Consecutive floats have consecutive ranks, and both zeros have rank 0.
fn rank(x: f32) -> i64 {
    let magnitude = i64::from(x.abs().to_bits());
    if x < 0.0 { -magnitude } else { magnitude }
}

fn float(rank: i64) -> f32 {
    f32::from_bits(rank.unsigned_abs() as u32).copysign(rank as f32)
}
