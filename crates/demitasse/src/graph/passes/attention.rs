//! Joins two products with a softmax between them into one step.
//!
//! The scores may be quantized, scaled and masked, in that order, and the weights may be quantized.

use std::sync::Arc;

use super::{either_way, have_one_shape, scalar};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::attention::{Attention, Form, Scoring};
use crate::ops::elementwise::Fused;
use crate::ops::shape::Transpose;
use crate::ops::{Kind, List, Role, resolve_axis};
use crate::tensor::{DType, Shape};

pub(super) fn attention(_: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        find(graph, node).map(|(op, inputs)| graph.add(&node.origin, op, &inputs)).transpose()
    })
}

fn find(graph: &Graph, node: &Node) -> Option<(Attention, List<Value>)> {
    let (Kind::MatMul, &[weights, values]) = (node.op.kind(), &node.inputs[..]) else {
        return None;
    };
    let (shape, scores) =
        (graph.shape_of(weights).filter(|shape| shape.len() >= 2)?, Scores { graph, weights });
    let (exact_weights, weights_quantizer) = scores.before_quantizer(weights);
    let (Kind::Softmax(softmax), &[masked]) = scores.source(exact_weights) else { return None };
    let product = |scaled| {
        let (product, scale) =
            scores.before_scale(scaled).filter(|(_, scale)| scale.is_normal())?;
        let (product, quantizer) = scores.before_quantizer(product);
        let (Kind::MatMul, &[queries, keys]) = scores.source(product) else { return None };
        Some((queries, keys, quantizer, scale))
    };
    let ((queries, keys, scores_quantizer, scale), mask) = match scores.source(masked) {
        (Kind::Add, terms) => either_way(terms)
            .into_iter()
            .find_map(|[scaled, mask]| Some((product(scaled)?, Some(mask))))?,
        _ => (product(masked)?, None),
    };
    let is_matrix =
        |value| graph.shape_of(value).is_some_and(|shape| shape.len() >= 2 && !shape.contains(&0));
    let fits = [queries, keys, values].into_iter().all(is_matrix)
        && mask
            .is_none_or(|mask| graph.shape_of(mask).is_some_and(|own| own.last() == shape.last()))
        && resolve_axis(softmax.axis, shape.len()).ok()? == shape.len() - 1
        && !softmax.gives_logarithm;
    let [(keys, key_axes), (values, value_axes)] =
        [keys, values].map(|value| before_transpose(graph, value));
    let op = Attention {
        form: Form::Matrices { axes: [key_axes, value_axes] },
        scoring: Scoring {
            scale: Some(scale),
            softcap: None,
            quantizers: [scores_quantizer, weights_quantizer],
        },
    };
    fits.then(|| (op, [queries, keys, values].into_iter().chain(mask).collect()))
}

fn before_transpose(graph: &Graph, value: Value) -> (Value, Option<Shape>) {
    match graph.source(value) {
        (Kind::Transpose(Transpose::Axes(axes)), &[source]) => (source, Some(axes.clone())),
        _ => (value, None),
    }
}

/// The values between the two products.
struct Scores<'a> {
    graph: &'a Graph,
    weights: Value,
}

impl<'a> Scores<'a> {
    /// `None` if something else reads the value, or a later step enlarges it. It must then exist whole.
    fn producer(&self, value: Value) -> Option<&'a Node> {
        let is_passing =
            self.graph.has_one_reader(value) && have_one_shape(self.graph, value, self.weights);
        self.graph.producer(value).filter(|_| is_passing)
    }

    fn source(&self, value: Value) -> (Kind<'a>, &'a [Value]) {
        self.producer(value).map_or((Kind::Other, &[]), |node| (node.op.kind(), &node.inputs))
    }

    fn before_scale(&self, value: Value) -> Option<(Value, f32)> {
        let number = |value| scalar(self.graph, value);
        match self.source(value) {
            (Kind::Div, &[source, divisor]) => Some((source, number(divisor)?.recip())),
            (Kind::Mul, factors) => either_way(factors)
                .into_iter()
                .find_map(|[source, factor]| Some((source, number(factor)?))),
            _ => Some((value, 1.0)),
        }
    }

    fn before_quantizer(&self, value: Value) -> (Value, Option<Fused>) {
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
