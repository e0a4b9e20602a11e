//! Runs the product of two quantized activations in integers, with its scale and any quantizer after it.

use std::sync::Arc;

use super::{either_way, have_one_shape, scalar};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::layers::{IntegerProduct, ScaledProduct};
use crate::ops::levels::Thresholds;
use crate::ops::shape::Transpose;
use crate::ops::{Kind, List};
use crate::tensor::{DType, Shape, Tensor};

pub(super) fn products(_: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        let found = match node.op.kind() {
            Kind::MatMul => return of_levels(graph, node),
            Kind::Mul => scaled(graph, node),
            Kind::ToLevels(thresholds) => quantized(graph, node.inputs[0], thresholds),
            _ => None,
        };
        found.map(|(origin, product, inputs)| graph.add(&origin, product, &inputs)).transpose()
    })
}

/// The file's product, what now does its work, and that operator's inputs.
type Found = (Arc<Origin>, ScaledProduct, List<Value>);

/// Bytes that stand for `(byte - zero_point) * step`, and a transpose that they have yet to go through.
struct Side {
    bytes: Value,
    zero_point: u8,
    step: f32,
    axes: Option<Shape>,
}

impl Side {
    fn behind(graph: &Graph, floats: Value) -> Option<Self> {
        let (floats, axes) = before_transpose(graph, floats);
        let (Kind::FromLevels(grid), &[bytes]) = graph.source(floats) else { return None };
        let zero_point = u8::try_from(-grid.first).ok().filter(|_| grid.gap == 1)?;
        Some(Self { bytes, zero_point, step: grid.step(0), axes })
    }
}

fn before_transpose(graph: &Graph, value: Value) -> (Value, Option<Shape>) {
    match graph.source(value) {
        (Kind::Transpose(Transpose::Axes(axes)), &[source]) => (source, Some(axes.clone())),
        _ => (value, None),
    }
}

/// Whether the operands are matrices that a [`ScaledProduct`] takes.
fn are_usual(graph: &Graph, left: Value, right: Value) -> bool {
    let (Some(left @ [.., _, channels]), Some(right @ [_, _, ..])) =
        (graph.shape_of(left), graph.shape_of(right))
    else {
        return false;
    };
    let is_short = *channels <= ScaledProduct::MAX_CHANNELS || !graph.is_fixed(*channels);
    is_short && !left.contains(&0) && !right.contains(&0)
}

/// Replaces a float product of levels.
fn of_levels(graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
    let [Some(mut left), Some(mut right)] =
        [0, 1].map(|side| Side::behind(graph, node.inputs[side]))
    else {
        return Ok(None);
    };
    let scale = left.step * right.step;
    if !scale.is_normal() || !are_usual(graph, node.inputs[0], node.inputs[1]) {
        return Ok(None);
    }
    if let Some(axes) = left.axes {
        left.bytes = graph.add(&node.origin, Transpose::Axes(axes), &[left.bytes])?;
    }
    if right.axes.is_none() {
        (right.bytes, right.axes) = before_transpose(graph, right.bytes);
    }
    let [left_zero, right_zero, scale] =
        [Tensor::scalar(left.zero_point), Tensor::scalar(right.zero_point), Tensor::scalar(scale)]
            .map(|constant| graph.add_constant(constant));
    let inputs = [left.bytes, left_zero, right.bytes, right_zero, scale];
    graph.add(&node.origin, ScaledProduct::new(right.axes), &inputs).map(Some)
}

/// The product that gives `floats`, with the quantizer that reads them.
fn quantized(graph: &Graph, floats: Value, thresholds: &Thresholds) -> Option<Found> {
    let node = graph.producer(floats).filter(|_| graph.has_one_reader(floats))?;
    let Kind::ScaledProduct(product) = node.op.kind() else { return None };
    let product = product.then_quantize(thresholds, scalar(graph, node.inputs[4])?)?;
    Some((Arc::clone(&node.origin), product, node.inputs.clone()))
}

/// `Mul(Cast(IntegerProduct), scale)` as one operator.
fn scaled(graph: &Graph, node: &Node) -> Option<Found> {
    let len = |value| Some(graph.shape_of(value)?.iter().product::<usize>());
    either_way(&node.inputs).into_iter().find_map(|[floats, scale]| {
        let (Kind::Cast, &[sums]) = graph.source(floats) else { return None };
        let (Kind::IntegerProduct(IntegerProduct(None)), &[left, left_zero, right, right_zero]) =
            graph.source(sums)
        else {
            return None;
        };
        let fits = graph.has_dtype(floats, DType::F32)
            && [floats, sums].iter().all(|&value| graph.has_one_reader(value))
            && have_one_shape(graph, floats, node.outputs[0])
            && len(scale)? == 1
            && len(left_zero)? <= 1
            && are_usual(graph, left, right);
        let (right, axes) = before_transpose(graph, right);
        let (origin, inputs) =
            (&graph.producer(sums)?.origin, [left, left_zero, right, right_zero, scale]);
        fits.then(|| (Arc::clone(origin), ScaledProduct::new(axes), inputs[..].into()))
    })
}
