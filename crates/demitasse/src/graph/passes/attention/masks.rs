//! The biases and the fills between attention's scores and its softmax, as one bias and the keys whose
//! scores it replaces.

use std::sync::Arc;

use super::scores::Scores;
use crate::error::Result;
use crate::graph::passes::{either_way, scalar};
use crate::graph::{Graph, Origin, Value};
use crate::ops::Kind;
use crate::ops::elementwise::{Add, Where};
use crate::tensor::Tensor;

/// Real models have no more, and each sum doubles the search.
const MAX_MASKS: usize = 4;

enum Mask {
    Bias(Value),
    /// The scores become the constant `fill` where `condition` is `when`.
    Fill {
        condition: Value,
        when: bool,
        fill: Value,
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
                    scalar(scores.graph, fill)?;
                    before(earlier, Mask::Fill { condition, when, fill })
                })
            }
            _ => Some((product(value)?, Self(Vec::new()))),
        }
    }

    /// Whether the results of [`Self::add`] have a number for each key, among scores of this `shape`.
    pub(super) fn fit(&self, graph: &Graph, shape: &[usize]) -> bool {
        let has_each_key = |mask: &Mask| {
            let (&Mask::Bias(own) | &Mask::Fill { condition: own, .. }) = mask;
            graph.shape_of(own).is_some_and(|own| own.last() == shape.last())
        };
        self.0.is_empty() || self.0.iter().any(has_each_key)
    }

    /// Adds the nodes that make any bias, and any mask that is 1 where that replaces the score.
    pub(super) fn add(
        &self,
        graph: &mut Graph,
        origin: &Arc<Origin>,
        keys: usize,
    ) -> Result<[Option<Value>; 2]> {
        let [zero, one] = [0f32, 1.0].map(|number| graph.add_constant(Tensor::scalar(number)));
        let (mut bias, mut filled) = (None, None);
        for mask in &self.0 {
            match (mask, bias) {
                (&Mask::Bias(first), None) => bias = Some(first),
                (&Mask::Bias(next), Some(earlier)) => {
                    bias = Some(graph.add(origin, Add, &[earlier, next])?)
                }
                (&Mask::Fill { condition, when, fill }, _) => {
                    // A condition may be on the queries alone, and the mask still needs each key.
                    filled = filled
                        .or_else(|| Some(graph.add_constant(Tensor::vector(vec![0f32; keys]))));
                    for (so_far, fill) in [(&mut bias, fill), (&mut filled, one)] {
                        let kept = so_far.unwrap_or(zero);
                        let [a, b] = if when { [fill, kept] } else { [kept, fill] };
                        *so_far = Some(graph.add(origin, Where, &[condition, a, b])?);
                    }
                }
            }
        }
        Ok([bias, filled])
    }
}
