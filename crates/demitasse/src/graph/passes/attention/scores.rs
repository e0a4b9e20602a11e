//! Following attention's weights back to the product of its queries and keys.

use std::sync::Arc;

use crate::graph::passes::{before_casts, either_way, have_one_shape, scalar};
use crate::graph::{Graph, Node, Value};
use crate::ops::elementwise::Fused;
use crate::ops::{Kind, List, Role};
use crate::tensor::DType;

/// The values between the two products.
pub(super) struct Scores<'a> {
    pub graph: &'a Graph,
    pub weights: Value,
}

impl<'a> Scores<'a> {
    /// The node that makes some weights, if `value` is those with 0 for each NaN.
    pub(super) fn before_guard(&self, value: Value) -> Option<&'a Node> {
        let (Kind::Where, &[is_nan, zero, weights]) = self.source(value) else { return None };
        let is_guard = matches!(self.source(is_nan), (Kind::IsNan, &[tested]) if tested == weights)
            && self.graph.facts[weights.0].readers == 2
            && scalar(self.graph, zero) == Some(0.0);
        self.graph.producer(weights).filter(|_| is_guard)
    }

    /// Like [`Self::before_quantizer`], for a cast to a small float.
    pub(super) fn before_rounding(&self, value: Value) -> (Value, Option<Fused>) {
        match self.producer(value).filter(|node| matches!(node.op.kind(), Kind::RoundTo { .. })) {
            Some(node) => {
                let operation = (Arc::clone(&node.op), List::from_slice(&[0]), DType::F32);
                (node.inputs[0], Some(Fused::new(1, [operation])))
            }
            None => (value, None),
        }
    }

    /// `None` if something else reads the value, or a later step enlarges it. It must then exist whole.
    pub(super) fn producer(&self, value: Value) -> Option<&'a Node> {
        let value = before_casts(self.graph, value);
        let is_passing =
            self.graph.has_one_reader(value) && have_one_shape(self.graph, value, self.weights);
        self.graph.producer(value).filter(|_| is_passing)
    }

    pub(super) fn source(&self, value: Value) -> (Kind<'a>, &'a [Value]) {
        self.producer(value).map_or((Kind::Other, &[]), |node| (node.op.kind(), &node.inputs))
    }

    pub(super) fn before_scale(&self, value: Value) -> Option<(Value, f32)> {
        let number = |value| scalar(self.graph, value);
        match self.source(value) {
            (Kind::Div, &[source, divisor]) => Some((source, number(divisor)?.recip())),
            (Kind::Mul, factors) => either_way(factors)
                .into_iter()
                .find_map(|[source, factor]| Some((source, number(factor)?))),
            _ => Some((value, 1.0)),
        }
    }

    pub(super) fn before_quantizer(&self, value: Value) -> (Value, Option<Fused>) {
        let found = || {
            let floats = self.producer(value).filter(|node| {
                matches!(node.op.kind(), Kind::FromLevels(_)) && node.inputs.len() == 1
            })?;
            let levels = self.producer(floats.inputs[0])?;
            let (Kind::ToLevels(_), Role::Pointwise(_)) = (levels.op.kind(), levels.op.role())
            else {
                return None;
            };
            let operation = |node: &Node, read: usize, dtype| {
                (Arc::clone(&node.op), List::from_slice(&[read]), dtype)
            };
            Some((
                levels.inputs[0],
                Some(Fused::new(
                    1,
                    [operation(levels, 0, DType::U8), operation(floats, 1, DType::F32)],
                )),
            ))
        };
        found().unwrap_or((value, None))
    }
}
