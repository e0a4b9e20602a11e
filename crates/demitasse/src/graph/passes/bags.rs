//! Replaces the loop over the bags that PyTorch writes for `nn.EmbeddingBag` by one sum of slices.
//!
//! It runs while the bodies are still in line. The TorchScript exporter looks up each bag's keys in its turn.
//! The default one looks up all keys first, and has branches for an empty bag and for the last mean.

use std::sync::Arc;

use super::either_way;
use crate::error::Result;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::control::{Control, Loop};
use crate::ops::elementwise::{Cast, CastLike, Comparison, Div, Max, Mul, Sub, Where};
use crate::ops::embedding::SumSlices;
use crate::ops::reduce::Reduction;
use crate::ops::shape::{AlongAxis, Gather, MeasureBy, Range, Slice, Unsqueeze};
use crate::ops::{Kind, List, Role};
use crate::tensor::{DType, Tensor};

pub(super) fn bags(graph: &mut Graph) -> Result<()> {
    if !graph.nodes().iter().any(|node| matches!(node.op.kind(), Kind::Control(Control::Loop(_)))) {
        return Ok(());
    }
    graph.rewrite(|graph, node| {
        let Kind::Control(Control::Loop(op)) = node.op.kind() else { return Ok(List::new()) };
        let Some(bags) =
            counted(graph, op, &node.inputs).or_else(|| carried(graph, op, &node.inputs))
        else {
            return Ok(List::new());
        };
        let last_counter = (op.carried == 1).then_some(bags.count);
        Ok(last_counter.into_iter().chain([bags.add(graph, &node.origin)?]).collect())
    })
}

/// In each turn, the element of an outer `list` at the turn's number plus `shift`.
#[derive(Clone, Copy, PartialEq)]
struct Entry {
    list: Value,
    shift: i64,
}

/// Where a turn's slice starts and ends.
type Bounds = [Entry; 2];

struct Bags {
    /// The rows of all bags, or else their keys.
    source: Value,
    /// The node that looks keys up, which are its last input, and their weights.
    lookup: Option<(Node, Option<Value>)>,
    bounds: Bounds,
    count: Value,
    pooling: Pooling,
}

enum Pooling {
    Sum,
    Mean,
    /// A mean, but the bag numbered `last` is divided by the number of keys from its start to `total`.
    /// Those are computed in the body whose first node is at `start`.
    MeanToEnd {
        last: Value,
        total: Value,
        start: usize,
    },
}

/// The TorchScript exporter's loop, which has a trip count.
fn counted(graph: &Graph, op: &Loop, inputs: &[Value]) -> Option<Bags> {
    let (0, &[count, starts, marker, goes_on, pooled]) = (op.carried, inputs) else { return None };
    let body = Body::new(graph, marker, 1)?;
    let (reduction, rows) = body.reduced(pooled, false)?;
    let pooling = match reduction {
        Reduction::Sum => Pooling::Sum,
        Reduction::Mean => Pooling::Mean,
        _ => return None,
    };
    let (rows, weights) = match body.source(rows) {
        (Kind::Mul, &[rows, column]) => match body.source(column) {
            (Kind::Unsqueeze, &[weights, axes]) if body.number(axes) == Some(1) => {
                (rows, Some(body.sliced(weights)?))
            }
            _ => return None,
        },
        _ => (rows, None),
    };
    let keys = match body.source(rows) {
        (Kind::Gather { axis: 0 }, &[table, keys])
            if body.is_outer(table) && may_be_floats(graph, table) =>
        {
            keys
        }
        (Kind::DecodeRows(_), &[keys]) => keys,
        _ => return None,
    };
    let (source, bounds) = body.sliced(keys)?;
    let fits = body.is_true(starts) && body.is_true(goes_on) && !op.scans[0].concatenates;
    let lookup = Some((graph.producer(rows)?.clone(), weights.map(|weights| weights.0)));
    (fits && weights.is_none_or(|weights| weights.1 == bounds)).then_some(Bags {
        source,
        lookup,
        bounds,
        count,
        pooling,
    })
}

/// The default exporter's loop, which carries its own counter.
fn carried(graph: &Graph, op: &Loop, inputs: &[Value]) -> Option<Bags> {
    let (1, &[most, starts, first, marker, goes_on, next, pooled]) = (op.carried, inputs) else {
        return None;
    };
    let body = Body::new(graph, marker, 3)?;
    let (reached, count) = body.compared(goes_on, Comparison::Less)?;
    let starts_if_any = match body.compared(starts, Comparison::Less) {
        Some((zero, limit)) => body.number(zero) == Some(0) && limit == count,
        None => body.is_true(starts) && body.number(count) > Some(0),
    };
    let counts = [body.number(most), body.number(first), body.shift(next), body.shift(reached)]
        == [i64::MAX, 0, 1, 1].map(Some);
    let [is_empty, zeros, pooled] = body.branches(pooled)?;
    let (start, end) = body.compared(is_empty, Comparison::Equal)?;
    let (bounds, zeros) = ([body.entry(start)?, body.entry(end)?], graph.constant(zeros)?);
    let rows_of = |value, wanted| {
        let (_, slice) = body.reduced(value, true).filter(|found| found.0 == wanted)?;
        body.sliced(slice).filter(|found| found.1 == bounds).map(|found| found.0)
    };
    let mean = || {
        let [is_last, of_last, of_others] = body.branches(pooled)?;
        let ((counter, last), [has_keys, quotient, sum]) =
            (body.compared(is_last, Comparison::Equal)?, body.branches(of_last)?);
        let (length, zero) = body.compared(has_keys, Comparison::Greater)?;
        let ((Kind::Sub, &[total, own_start]), (Kind::Div, &[dividend, divisor])) =
            (body.source(length), body.source(quotient))
        else {
            return None;
        };
        let source = rows_of(of_others, Reduction::Mean)?;
        let fits = rows_of(sum, Reduction::Sum) == Some(source)
            && (dividend, own_start) == (sum, start)
            && matches!(body.source(divisor), (Kind::Cast | Kind::CastLike, &[cast, ..]) if cast == length)
            && [body.shift(counter), body.number(zero)] == [Some(0); 2]
            && body.is_invariant(total)
            && body.is_invariant(last);
        fits.then_some((source, Pooling::MeanToEnd { last, total, start: body.start }))
    };
    let (source, pooling) =
        rows_of(pooled, Reduction::Sum).map(|rows| (rows, Pooling::Sum)).or_else(mean)?;
    let is_zero_row = zeros.dtype().is_float()
        && zeros.shape().first() == Some(&1)
        && zeros.as_bytes().iter().all(|&byte| byte == 0);
    (counts && starts_if_any && is_zero_row && op.scans[0].concatenates && body.is_outer(count))
        .then_some(Bags { source, lookup: None, bounds, count, pooling })
}

/// Only floats can be pooled. At load, few values but the constants and the inputs have a known type.
fn may_be_floats(graph: &Graph, table: Value) -> bool {
    let declared = || graph.inputs.iter().find(|input| input.value == table)?.dtype;
    let dtype = graph.type_of(table).map(|known| known.dtype).or_else(declared);
    dtype.is_none_or(|dtype| dtype.is_float())
}

/// Questions about the values in a loop's body.
struct Body<'a> {
    graph: &'a Graph,
    /// The index of its first node.
    start: usize,
    /// Its input that counts the turns from 0.
    counter: Value,
}

impl<'a> Body<'a> {
    /// `counter` is the counter's position among the outputs of the node that makes the `marker`.
    fn new(graph: &'a Graph, marker: Value, counter: usize) -> Option<Self> {
        let start = graph.facts[marker.0].producer?;
        Some(Self { graph, start, counter: graph.nodes()[start].outputs[counter] })
    }

    /// Like [`Graph::source`], through the branches that constants choose.
    fn source(&self, mut value: Value) -> (Kind<'a>, &'a [Value]) {
        while let (Kind::Control(Control::If), &[condition, _, a, _, b]) = self.graph.source(value)
            && self.graph.constant(condition).is_some()
        {
            value = if self.is_true(condition) { a } else { b };
        }
        self.graph.source(value)
    }

    fn is_outer(&self, value: Value) -> bool {
        self.graph.facts[value.0].producer.is_none_or(|index| index < self.start)
    }

    /// Whether [`hoisted`] can compute it ahead of the loop, in a few steps.
    fn is_invariant(&self, value: Value) -> bool {
        self.is_invariant_within(value, 4)
    }

    fn is_invariant_within(&self, value: Value, steps: usize) -> bool {
        let is_plain = |node: &&Node| {
            steps > 0
                && node.outputs.len() == 1
                && node.inputs.len() <= 2
                && matches!(node.op.role(), Role::Measure | Role::Pointwise(_))
        };
        let node = self.graph.producer(value).filter(is_plain);
        self.is_outer(value)
            || node.is_some_and(|node| {
                node.inputs.iter().all(|&input| self.is_invariant_within(input, steps - 1))
            })
    }

    fn is_true(&self, value: Value) -> bool {
        self.graph
            .constant(value)
            .is_some_and(|known| Control::is_true(known.view()).unwrap_or(false))
    }

    /// The only integer in a constant, which may be cast to the type of an index.
    fn number(&self, value: Value) -> Option<i64> {
        let value = match self.source(value) {
            (Kind::CastLike, &[number, _]) => number,
            _ => value,
        };
        let known = self.graph.constant(value).filter(|known| known.len() == 1)?;
        Some(known.view().to_integers("").ok()?[0])
    }

    /// The constant that `value` adds to the turn's number.
    fn shift(&self, mut value: Value) -> Option<i64> {
        let mut shift = 0i64;
        while value != self.counter {
            let node = self.graph.producer(value)?;
            value = match (node.op.kind(), node.op.role()) {
                (_, Role::Reshape) => node.inputs[0],
                (Kind::Add, _) if node.inputs.len() == 2 => {
                    let mut terms = either_way(&node.inputs).into_iter();
                    let (earlier, number) = terms.find_map(|[a, b]| Some((a, self.number(b)?)))?;
                    shift = shift.checked_add(number)?;
                    earlier
                }
                _ => return None,
            };
        }
        Some(shift)
    }

    /// An outer tensor, and the start and the end of the slice along its first axis that `value` is.
    fn slice(&self, value: Value) -> Option<[Value; 3]> {
        let (Kind::Slice, &[whole, start, end, axes, steps]) = self.source(value) else {
            return None;
        };
        let is = |list, default| {
            self.graph.shape_of(list) == Some(&[0]) || self.number(list) == Some(default)
        };
        (self.is_outer(whole) && is(axes, 0) && is(steps, 1)).then_some([whole, start, end])
    }

    fn entry(&self, value: Value) -> Option<Entry> {
        let (list, shift) = match self.source(value) {
            (Kind::Unsqueeze, &[number, _]) => match self.source(number) {
                (Kind::Gather { axis: 0 }, &[list, index]) if self.is_outer(list) => {
                    (list, self.shift(index)?)
                }
                _ => return None,
            },
            _ => {
                let [list, start, end] = self.slice(value)?;
                (list, self.shift(start).filter(|shift| shift.checked_add(1) == self.shift(end))?)
            }
        };
        (shift >= 0).then_some(Entry { list, shift })
    }

    /// The outer tensor of which `value` is one bag.
    fn sliced(&self, value: Value) -> Option<(Value, Bounds)> {
        let [whole, start, end] = self.slice(value)?;
        Some((whole, [self.entry(start)?, self.entry(end)?]))
    }

    /// How `value` is reduced along the first axis, and from what.
    fn reduced(&self, value: Value, keeps_axis: bool) -> Option<(Reduction, Value)> {
        let (Kind::Reduce(op), &[rows, axes]) = self.source(value) else { return None };
        (op.keeps_axes == keeps_axis && self.number(axes) == Some(0))
            .then_some((op.reduction, rows))
    }

    fn compared(&self, value: Value, wanted: Comparison) -> Option<(Value, Value)> {
        let (Kind::Compare(comparison), &[left, right]) = self.source(value) else { return None };
        (comparison == wanted).then_some((left, right))
    }

    /// The condition and the two results of an `If` with one output.
    fn branches(&self, value: Value) -> Option<[Value; 3]> {
        let (Kind::Control(Control::If), &[condition, _, a, _, b]) = self.source(value) else {
            return None;
        };
        Some([condition, a, b])
    }
}

/// A value that is the same in every turn, computed outside the body whose first node is at `start`.
fn hoisted(graph: &mut Graph, value: Value, start: usize) -> Result<Value> {
    let Some(index) = graph.facts[value.0].producer.filter(|&index| index >= start) else {
        return Ok(value);
    };
    let node = graph.nodes()[index].clone();
    let inputs = node
        .inputs
        .iter()
        .map(|&input| hoisted(graph, input, start))
        .collect::<Result<List<_>>>()?;
    Ok(graph.repeat(&node, &inputs)?[0])
}

impl Bags {
    /// Adds the nodes that pool all the bags.
    fn add(self, graph: &mut Graph, origin: &Arc<Origin>) -> Result<Value> {
        let [zero, one, end] =
            [0, 1, i64::MAX].map(|number| graph.add_constant(Tensor::vector(vec![number])));
        let mut rows = self.source;
        if let Some((mut lookup, weights)) = self.lookup {
            lookup.inputs.pop();
            lookup.inputs.push(rows);
            rows = graph.repeat(&lookup, &lookup.inputs)?[0];
            if let Some(weights) = weights {
                let column = graph.add(origin, Unsqueeze, &[weights, one])?;
                rows = graph.add(origin, Mul, &[rows, column])?;
            }
        }
        let [starts, ends] = self.bounds.map(|Entry { list, shift }| match shift {
            0 => Ok(list),
            _ => {
                let first = graph.add_constant(Tensor::vector(vec![shift]));
                graph.add(origin, Slice, &[list, first, end, zero, one])
            }
        });
        let (starts, ends, mean) = (starts?, ends?, matches!(self.pooling, Pooling::Mean));
        let sums = graph.add(origin, SumSlices { mean }, &[rows, starts, ends, self.count])?;
        let Pooling::MeanToEnd { last, total, start } = self.pooling else { return Ok(sums) };
        let (last, total) = (hoisted(graph, last, start)?, hoisted(graph, total, start)?);
        let numbers = graph.add(origin, Range, &[zero, self.count, one])?;
        let [starts, ends] = [starts, ends].map(|list| {
            let own = graph.add(origin, Gather { axis: 0 }, &[list, numbers])?;
            graph.add(origin, Cast(DType::I64), &[own])
        });
        let is_last = graph.add(origin, Comparison::Equal, &[numbers, last])?;
        let ends = graph.add(origin, Where, &[is_last, total, ends?])?;
        let lengths = graph.add(origin, Sub, &[ends, starts?])?;
        let lengths = graph.add(origin, Max, &[lengths, one])?;
        let like =
            graph.add(origin, MeasureBy::new(|sums| Tensor::zeros(sums[0].dtype, &[])), &[sums])?;
        let lengths = graph.add(origin, CastLike, &[lengths, like])?;
        let lengths = graph.add(origin, AlongAxis { axis: 0 }, &[lengths, sums])?;
        graph.add(origin, Div, &[sums, lengths])
    }
}
