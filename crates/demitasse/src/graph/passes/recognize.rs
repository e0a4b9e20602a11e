//! Finds the functions that exporters spell out, and puts one operator in the place of each.

use std::f32::consts::{FRAC_1_SQRT_2, SQRT_2};
use std::sync::Arc;

use super::{either_way, have_one_shape, scalar};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::elementwise::{Comparison, Fused, GeluByErf};
use crate::ops::normalize::LayerNorm;
use crate::ops::reduce::{Reduce, Reduction};
use crate::ops::{Kind, List, Operator};
use crate::tensor::DType;

/// An operator whose first output is the node's, its inputs, and how many outputs it has.
type Found = (Arc<dyn Operator>, List<Value>, usize);

pub(super) fn recognize(_: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        let found = match node.op.kind() {
            Kind::Where => clamp(graph, node),
            Kind::Mul => gelu(graph, node).or_else(|| norm_parameter(graph, node, 1)),
            Kind::Add => norm_parameter(graph, node, 2),
            Kind::Div => layer_norm(graph, node),
            _ => None,
        };
        // A constant with more axes than the others would add them to the result.
        let keeps_shape =
            |(_, inputs, _): &Found| have_one_shape(graph, inputs[0], node.outputs[0]);
        let Some((op, inputs, outputs)) = found.filter(keeps_shape) else { return Ok(None) };
        Ok(Some(graph.add_node(&node.origin, op, &inputs, outputs)?[0]))
    })
}

/// `Where(x > bound, bound, x)` and its kin, as one function that is known to be monotone.
fn clamp(graph: &Graph, node: &Node) -> Option<Found> {
    let compare = graph.producer(node.inputs[0])?;
    let Kind::Compare(comparison) = compare.op.kind() else { return None };
    let (x, bound) = either_way(&compare.inputs)
        .into_iter()
        .find_map(|[x, bound]| Some((x, scalar(graph, bound).map(|_| bound)?)))?;
    let place = |&value: &Value| match value {
        _ if value == x => Some(0),
        _ if value == node.inputs[0] => Some(2),
        _ => (scalar(graph, value)?.to_bits() == scalar(graph, bound)?.to_bits()).then_some(1),
    };
    let operation = |node: &Node, dtype| {
        Some((Arc::clone(&node.op), node.inputs.iter().map(place).collect::<Option<_>>()?, dtype))
    };
    let fused =
        Fused::new(2, [operation(compare, DType::Bool)?, operation(node, DType::F32)?]).monotone();
    let is_order = !matches!(comparison, Comparison::Equal | Comparison::NotEqual);
    let keeps_shape = graph.shape_of(bound)?.len() <= graph.shape_of(x)?.len();
    (is_order && keeps_shape).then(|| (Arc::new(fused) as _, [x, bound][..].into(), 1))
}

/// The product of `x`, a half and `1 + erf(x / √2)`, in any order.
fn gelu(graph: &Graph, node: &Node) -> Option<Found> {
    let is_near = |value, number: f32| {
        scalar(graph, value).is_some_and(|own| (own - number).abs() <= f32::EPSILON * number)
    };
    let beside = |inputs: &[Value], number| {
        either_way(inputs).into_iter().find(|pair| is_near(pair[1], number)).map(|pair| pair[0])
    };
    let argument = |gate: Value| {
        let (Kind::Add, terms) = graph.source(gate) else { return None };
        let (Kind::Erf, &[scaled]) = graph.source(beside(terms, 1.0)?) else { return None };
        match graph.source(scaled) {
            (Kind::Div, &[x, divisor]) if is_near(divisor, SQRT_2) => Some(x),
            (Kind::Mul, factors) => beside(factors, FRAC_1_SQRT_2),
            _ => None,
        }
    };
    either_way(&node.inputs).into_iter().find_map(|[product, third]| {
        let (Kind::Mul, &[first, second]) = graph.source(product) else { return None };
        let factors = [first, second, third];
        let x = factors.into_iter().find_map(argument)?;
        let has_half = factors.into_iter().any(|factor| is_near(factor, 0.5));
        (has_half && factors.contains(&x)).then(|| (Arc::new(GeluByErf) as _, [x][..].into(), 1))
    })
}

/// `(x - mean) / sqrt(mean((x - mean)²) + epsilon)`, over the last axis.
fn layer_norm(graph: &Graph, node: &Node) -> Option<Found> {
    let (Kind::Sqrt, &[sum]) = graph.source(node.inputs[1]) else { return None };
    let (Kind::Add, terms) = graph.source(sum) else { return None };
    let (variance, epsilon) = either_way(terms)
        .into_iter()
        .find_map(|[variance, epsilon]| Some((variance, scalar(graph, epsilon)?)))?;
    let deviation = match graph.source(averaged(graph, variance)?) {
        (Kind::Pow, &[base, exponent]) if scalar(graph, exponent) == Some(2.0) => base,
        (Kind::Mul, &[left, right]) if left == right => left,
        _ => return None,
    };
    let centred = |value| match graph.source(value) {
        (Kind::Sub, &[x, mean]) if averaged(graph, mean) == Some(x) => Some(x),
        _ => None,
    };
    let x = centred(node.inputs[0]).filter(|&x| centred(deviation) == Some(x))?;
    Some((Arc::new(LayerNorm { axis: -1, epsilon }), [x][..].into(), 3))
}

/// Gives a layer norm the scale that follows it as its input 1, or then the bias as its input 2.
fn norm_parameter(graph: &Graph, node: &Node, position: usize) -> Option<Found> {
    either_way(&node.inputs).into_iter().find_map(|[normalized, parameter]| {
        let norm = graph.producer(normalized).filter(|norm| norm.outputs[0] == normalized)?;
        let (Kind::LayerNorm { axis: -1 }, &[.., channels]) =
            (norm.op.kind(), graph.shape_of(normalized)?)
        else {
            return None;
        };
        let fits =
            graph.constant(parameter)?.shape() == [channels] && norm.inputs.len() == position;
        let inputs = norm.inputs.iter().copied().chain([parameter]).collect();
        (fits && graph.has_one_reader(normalized)).then(|| (Arc::clone(&norm.op), inputs, 3))
    })
}

/// The tensor of which `value` is the mean over the last axis, with that axis kept.
fn averaged(graph: &Graph, value: Value) -> Option<Value> {
    let (Kind::Reduce(Reduce { reduction: Reduction::Mean, keeps_axes: true, .. }), &[x, axes]) =
        graph.source(value)
    else {
        return None;
    };
    let last = graph.shape_of(x)?.len() as i64 - 1;
    let axes = graph.constant(axes)?.view().to_integers("axes").ok()?;
    (axes == [-1] || axes == [last]).then_some(x)
}
