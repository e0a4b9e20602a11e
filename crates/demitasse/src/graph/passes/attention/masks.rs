//! The biases and the fills between attention's scores and its softmax, as one bias.
//!
//! Adding a fill differs from replacing the score by it if that score is NaN, infinite, or as large as the fill.

use std::sync::Arc;

use super::scores::Scores;
use crate::error::Result;
use crate::graph::passes::{either_way, scalar};
use crate::graph::{Graph, Origin, Value};
use crate::ops::Kind;
use crate::ops::elementwise::{Add, Comparison, Where};
use crate::ops::reduce::{Reduce, Reduction};
use crate::tensor::Tensor;

/// Real models have no more, and each sum doubles the search.
const MAX_MASKS: usize = 4;

/// Adding an ordinary score to this gives the same float, so filling and adding are the same.
const ABSORBING: f32 = -1e30;

/// A key that is filled with this has no weight beside one that is not.
const HIDING: f32 = -1e4;

enum Mask {
    Bias(Value),
    /// The scores become `number`, which is the constant `fill`, where `condition` is `when`.
    Fill {
        condition: Value,
        when: bool,
        fill: Value,
        number: f32,
    },
}

/// In the order in which they apply.
pub(super) struct Masks(Vec<Mask>);

impl Masks {
    /// The masks that lead to `value`, and what `product` finds before them.
    pub(super) fn find<T>(
        scores: &Scores,
        value: Value,
        product: &impl Fn(Value) -> Option<T>,
    ) -> Option<(T, Self)> {
        Self::find_within(scores, value, product, MAX_MASKS)
    }

    fn find_within<T>(
        scores: &Scores,
        value: Value,
        product: &impl Fn(Value) -> Option<T>,
        most: usize,
    ) -> Option<(T, Self)> {
        let before = |earlier, mask| {
            let (found, mut masks) =
                Self::find_within(scores, earlier, product, most.checked_sub(1)?)?;
            masks.0.push(mask);
            Some((found, masks))
        };
        match scores.source(value) {
            (Kind::Add, terms) => either_way(terms)
                .into_iter()
                .find_map(|[earlier, bias]| before(earlier, Mask::Bias(bias))),
            (Kind::Where, &[condition, a, b]) => {
                [(true, a, b), (false, b, a)].into_iter().find_map(|(when, fill, earlier)| {
                    let number = scalar(scores.graph, fill).filter(|&number| number <= HIDING)?;
                    before(earlier, Mask::Fill { condition, when, fill, number })
                })
            }
            _ => Some((product(value)?, Self(Vec::new()))),
        }
    }

    /// Whether a bias for scores of this `shape` has their effect.
    pub(super) fn fit(&self, graph: &Graph, shape: &[usize], is_quantized: bool) -> bool {
        let has_each_key = |mask: &Mask| {
            let (&Mask::Bias(own) | &Mask::Fill { condition: own, .. }) = mask;
            graph.shape_of(own).is_some_and(|own| own.last() == shape.last())
        };
        self.0.is_empty()
            || (self.0.iter().any(has_each_key)
                && (!self.has_weak_fill() || (self.0.len() == 1 && !is_quantized)))
    }

    fn has_weak_fill(&self) -> bool {
        self.0.iter().any(|mask| matches!(mask, Mask::Fill { number, .. } if *number > ABSORBING))
    }

    /// Adds the nodes that make the bias. Gives the queries that go with it, and the bias.
    pub(super) fn add(
        &self,
        graph: &mut Graph,
        origin: &Arc<Origin>,
        queries: Value,
    ) -> Result<(Value, Option<Value>)> {
        let (mut bias, zero) = (None, graph.add_constant(Tensor::scalar(0f32)));
        for mask in &self.0 {
            bias = Some(match (mask, bias) {
                (&Mask::Bias(first), None) => first,
                (&Mask::Bias(next), Some(earlier)) => graph.add(origin, Add, &[earlier, next])?,
                (&Mask::Fill { condition, when, fill, .. }, earlier) => {
                    let kept = earlier.unwrap_or(zero);
                    let [a, b] = if when { [fill, kept] } else { [kept, fill] };
                    graph.add(origin, Where, &[condition, a, b])?
                }
            });
        }
        let Some(filled) = bias.filter(|_| self.has_weak_fill()) else {
            return Ok((queries, bias));
        };
        // A query whose keys are all filled weighs them equally, as a query of zeros does.
        let last_axis = graph.add_constant(Tensor::vector(vec![-1i64]));
        let largest =
            Reduce { reduction: Reduction::Max, keeps_axes: true, defaults_to_all: false };
        let largest = graph.add(origin, largest, &[filled, last_axis])?;
        let sees_none = graph.add(origin, Comparison::Less, &[largest, zero])?;
        Ok((graph.add(origin, Where, &[sees_none, zero, queries])?, bias))
    }
}
