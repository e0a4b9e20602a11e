//! Finds the thresholds of a chain of monotone operators, such as batch norm, Relu and a quantizer.
//!
//! Nothing here knows a quantizer's formula. The real operators are run on probes, and every
//! interval of floats whose two ends give different results is halved until its ends are
//! neighbours. That gets each threshold's direction and its tie right, to the last bit, for any
//! exporter's pattern. A chain that turns out to take too many values is not a quantizer.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{have_one_shape, per_channel, sole_variable};
use crate::context::{Context, lock};
use crate::error::{ErrorKind, Result};
use crate::graph::{Graph, Node, Value};
use crate::ops::levels::{Grid, Thresholds};
use crate::ops::quantize::MultiThreshold;
use crate::ops::{Operator, Role, evaluate_one};
use crate::tensor::{DType, Tensor, match_dtype};

/// The search stays within this magnitude, so that no operator overflows on the way to the quantizer.
const REACH: f32 = 1e30;
/// Exporters' chains are a fraction of this long.
const MAX_CHAIN: usize = 24;

/// A value that is `grid` applied to the levels that `thresholds` give `source`.
pub(super) struct Staircase {
    pub source: Value,
    pub thresholds: Thresholds,
    pub grid: Grid,
}

impl Staircase {
    /// The staircase that ends at `value`, if there is one.
    pub(super) fn ending_at(cx: Context, graph: &Graph, value: Value) -> Option<Self> {
        let mut links = Vec::new();
        let mut end = value;
        while let Some(link) = Link::producing(graph, end).filter(|_| links.len() < MAX_CHAIN) {
            end = link.input();
            links.push(link);
        }
        // A value that others read is computed anyway, so the nearest such one is the best source.
        let is_float = |link: &Link| {
            graph.type_of(link.input()).is_some_and(|known| known.dtype == DType::F32)
        };
        let longest = links.iter().rposition(is_float)?;
        let is_start = |&index: &usize| {
            index == longest
                || is_float(&links[index]) && !graph.has_one_reader(links[index].input())
        };
        (0..=longest).filter(is_start).find_map(|start| {
            let chain =
                Chain { cx, graph, links: &links[..=start], lacked_memory: Cell::default() };
            let (thresholds, grid) = graph.staircases.search(chain)?;
            Some(Self { source: links[start].input(), thresholds, grid })
        })
    }
}

/// The outcome of each search so far.
#[derive(Debug, Default)]
pub(in crate::graph) struct Staircases(Mutex<HashMap<Vec<u8>, Outcome>>);

#[derive(Debug)]
struct Outcome {
    found: Option<(Thresholds, Grid)>,
    /// Keeps the addresses in the key from being reused.
    _operators: Vec<Arc<dyn Operator>>,
}

impl Staircases {
    /// Constants that depend on shapes could add outcomes without end.
    const MAX_OUTCOMES: usize = 4096;

    fn search(&self, chain: Chain) -> Option<(Thresholds, Grid)> {
        // A chain is its operators, and the values of their constants.
        let mut key = Vec::new();
        for link in chain.links {
            key.extend(Arc::as_ptr(&link.node.op).addr().to_ne_bytes());
            for &input in &link.node.inputs {
                let constant = chain.graph.constant(input).map_or(&[][..], Tensor::as_bytes);
                key.extend(constant.len().to_ne_bytes());
                key.extend(constant);
            }
        }
        let mut outcomes = lock(&self.0);
        if outcomes.len() >= Self::MAX_OUTCOMES {
            outcomes.clear();
        }
        if let Some(outcome) = outcomes.get(&key) {
            return outcome.found.clone();
        }
        let found = chain.staircase();
        // A plan for other shapes may have more room.
        if !chain.lacked_memory.get() {
            let _operators = chain.links.iter().map(|link| Arc::clone(&link.node.op)).collect();
            outcomes.insert(key, Outcome { found: found.clone(), _operators });
        }
        found
    }
}

/// A monotone function of one value, whose other operands are constant within a channel.
struct Link<'a> {
    node: &'a Node,
    variable: usize,
    /// 1 if all channels are treated alike.
    channels: usize,
}

impl<'a> Link<'a> {
    fn producing(graph: &'a Graph, value: Value) -> Option<Self> {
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
            _ if node.op.downcast::<MultiThreshold>().is_some() => {
                graph.constant(node.inputs[1])?.shape()[0]
            }
            _ => return None,
        };
        Some(Self { node, variable, channels })
    }

    fn input(&self) -> Value {
        self.node.inputs[self.variable]
    }
}

struct Chain<'a> {
    cx: Context<'a>,
    graph: &'a Graph,
    /// From the last to run.
    links: &'a [Link<'a>],
    lacked_memory: Cell<bool>,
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
        self.succeeded(evaluate_one(self.cx, &*link.node.op, &inputs))
    }

    fn succeeded(&self, outcome: Result<Tensor>) -> Option<Tensor> {
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Memory) {
            self.lacked_memory.set(true);
        }
        outcome.ok()
    }

    /// For each channel, the ends of the whole range, and each pair of neighbours whose results differ.
    fn bisect(&self, channels: usize) -> Option<Vec<(Span, Vec<Span>)>> {
        let fits = |rows: usize| {
            // The spans, in a vector that doubles, and the probes, results and thresholds.
            let bytes = (rows + 4).saturating_mul(3 * size_of::<Span>()).saturating_mul(channels);
            self.lacked_memory.set(bytes > self.cx.memory.room());
            (!self.lacked_memory.get()).then_some(rows)
        };
        fits(1)?;
        // Even a NaN that a later link turns into a number breaks the order of the results.
        let probe = |probes| self.evaluate(channels, probes, |value| !has_nan(value));
        let ends = probe([vec![-REACH; channels], vec![REACH; channels]].concat())?;
        let end = |x, at: usize| Point { rank: rank(x), result: ends.view().values()[at] };
        let differs = |[low, high]: &Span| low.result != high.result;
        let ranges =
            (0..channels).map(|channel| [end(-REACH, channel), end(REACH, channels + channel)]);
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

    fn staircase(&self) -> Option<(Thresholds, Grid)> {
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
            let zeros = self.succeeded({ self.cx }.zeros(dtype, &[1, channels]))?;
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
