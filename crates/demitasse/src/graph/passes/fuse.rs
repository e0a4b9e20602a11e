//! Joins neighbours that one kernel can do together.
//!
//! A layer's epilogue takes scales and biases, one residual, and then a clamp or a quantizer. Any other
//! quantizer takes a sum or a product of levels before it, or an image's transpose after it. A matrix
//! product takes its right operand's transpose.

use std::sync::Arc;

use super::{either_way, have_one_shape, per_channel, scalar};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::layers::{Finish, Fusion, IntegerLayer, Layer, MatMulTransposed};
use crate::ops::levels::{CombineLevels, ImageToLevels, Thresholds};
use crate::ops::shape::Transpose;
use crate::ops::{Kind, List};
use crate::tensor::DType;

pub(super) fn fuse(_: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        for (position, &input) in node.inputs.iter().enumerate() {
            if let Some(layer_node) = graph.producer(input)
                && let Kind::Layer(layer) = layer_node.op.kind()
                && graph.has_one_reader(input)
                && node.outputs.first().is_some_and(|&output| have_one_shape(graph, input, output))
                && let Some((fused, residual)) = absorb(graph, layer, node, position)
            {
                let (origin, mut inputs) = (layer_node.origin.clone(), layer_node.inputs.clone());
                inputs.extend(residual);
                return graph.add(&origin, fused, &inputs).map(Some);
            }
        }
        if let Some((layer, origin, inputs)) =
            (0..node.inputs.len()).find_map(|position| fuse_into_integers(graph, node, position))
        {
            return graph.add(&origin, layer, &inputs).map(Some);
        }
        match node.op.kind() {
            Kind::Transpose(Transpose::Axes(axes)) => quantize_image(graph, node, axes),
            Kind::ToLevels(thresholds) => combine_levels(graph, node, thresholds),
            Kind::MatMul => absorb_transpose(graph, node),
            _ => Ok(None),
        }
    })
}

/// The integer layer that also does `node`, whose input at `position` it is, with its origin and inputs.
fn fuse_into_integers(
    graph: &Graph,
    node: &Node,
    position: usize,
) -> Option<(IntegerLayer, Arc<Origin>, List<Value>)> {
    let (sums, &[output]) = (node.inputs[position], &node.outputs[..]) else { return None };
    let source = graph
        .producer(sums)
        .filter(|_| graph.has_one_reader(sums) && have_one_shape(graph, sums, output))?;
    let Kind::IntegerLayer(layer) = source.op.kind() else { return None };
    let other = node.inputs.get(usize::from(position == 0)).copied();
    let varies_by_filter = |value| {
        graph.shape_of(value).is_some_and(|shape| shape.iter().rev().skip(1).all(|&size| size == 1))
    };
    let has_one_zero_point = graph.shape_of(source.inputs[1])?.iter().product::<usize>() <= 1;
    let fusion = match (layer.fusion, node.op.kind()) {
        (Fusion::Integers, Kind::Cast)
            if has_one_zero_point && graph.has_dtype(output, DType::F32) =>
        {
            Fusion::Floats
        }
        (Fusion::Floats, Kind::Mul) if varies_by_filter(other?) => Fusion::Scaled,
        (Fusion::Scaled, Kind::Add) if varies_by_filter(other?) => Fusion::Biased,
        (Fusion::Biased, Kind::Add) if have_one_shape(graph, other?, output) => Fusion::Added,
        _ => return None,
    };
    Some((
        layer.at(fusion),
        Arc::clone(&source.origin),
        source.inputs.iter().copied().chain(other).collect(),
    ))
}

/// Replaces a quantizer of a sum or a product of levels by a step that reads those.
fn combine_levels(
    graph: &mut Graph,
    node: &Node,
    thresholds: &Thresholds,
) -> Result<Option<Value>> {
    let result = node.inputs[0];
    let (kind @ (Kind::Add | Kind::Mul), operands) = graph.source(result) else { return Ok(None) };
    // A small operand is better turned into floats once than for each element that it meets.
    let levels = |floats| match graph.source(floats) {
        (Kind::FromLevels(grid), &[levels])
            if CombineLevels::takes(grid) && have_one_shape(graph, floats, result) =>
        {
            Some((grid, levels))
        }
        _ => None,
    };
    let combined = either_way(operands).into_iter().find_map(|[left, right]| {
        let ((grid, left), other) = (levels(left)?, levels(right));
        let op = CombineLevels::new(
            matches!(kind, Kind::Mul),
            grid,
            other.map(|other| other.0),
            thresholds,
        )?;
        Some((op, [left, other.map_or(right, |other| other.1)]))
    });
    let combined = combined.filter(|_| graph.has_one_reader(result));
    combined.map(|(op, inputs)| graph.add(&node.origin, op, &inputs)).transpose()
}

/// Has a product transpose its right operand while it packs it.
fn absorb_transpose(graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
    let (Kind::Transpose(Transpose::Axes(axes)), &[right]) = graph.source(node.inputs[1]) else {
        return Ok(None);
    };
    graph.add(&node.origin, MatMulTransposed(axes.clone()), &[node.inputs[0], right]).map(Some)
}

/// Replaces a transpose of an image's levels by a step that makes them in their new order.
fn quantize_image(graph: &mut Graph, node: &Node, axes: &[usize]) -> Result<Option<Value>> {
    if let Some(source) = graph.producer(node.inputs[0])
        && let Kind::ToLevels(thresholds) = source.op.kind()
        && graph.has_one_reader(node.inputs[0])
        && let Some(image) = graph.type_of(node.inputs[0])
        && let Some(joined) = ImageToLevels::new(thresholds, &image.shape, axes)
    {
        let (origin, inputs) = (source.origin.clone(), source.inputs.clone());
        return graph.add(&origin, joined, &inputs).map(Some);
    }
    Ok(None)
}

/// The layer that also does `node`, whose input at `position` it is, and any input that it gains.
fn absorb(
    graph: &Graph,
    layer: &Layer,
    node: &Node,
    position: usize,
) -> Option<(Layer, Option<Value>)> {
    if let Some(finish) = as_finish(graph, node).filter(|_| position == 0) {
        // A layer has thresholds for each filter, where a step of their own may share one row.
        let fits = layer.bytes_for(&finish) <= graph.memory.room() / 2;
        return Some((fits.then(|| layer.then_finish(finish))??, None));
    }
    let &[left, right] = node.inputs.as_slice() else { return None };
    let other = if position == 0 { right } else { left };
    if let Some(constant) = per_channel(graph, other) {
        let (affine, constants) = (as_affine(node, position)?, constant.as_slice::<f32>().ok()?);
        return Some((
            layer.then_affine(|filter| affine(constants[filter % constants.len()].into()))?,
            None,
        ));
    }
    if !matches!(node.op.kind(), Kind::Add) || !have_one_shape(graph, left, right) {
        return None;
    }
    match graph.source(other) {
        (Kind::FromLevels(grid), inputs) => Some((layer.then_add(Some(grid))?, Some(inputs[0]))),
        _ => Some((layer.then_add(None)?, Some(other))),
    }
}

fn as_finish(graph: &Graph, node: &Node) -> Option<Finish> {
    let bound = |index: usize| scalar(graph, node.inputs[index]).filter(|bound| !bound.is_nan());
    match node.op.kind() {
        Kind::ToLevels(thresholds) => Some(Finish::Quantize(thresholds.clone())),
        Kind::Relu => Some(Finish::Clamp(0.0, f32::INFINITY)),
        Kind::Clip => Some(Finish::Clamp(bound(1)?, bound(2)?)),
        _ => None,
    }
}

/// From a binary node's constant, the scale and the bias that it applies to its input at `position`.
fn as_affine(node: &Node, position: usize) -> Option<fn(f64) -> (f64, f64)> {
    Some(match (node.op.kind(), position) {
        (Kind::Add, _) => |constant| (1.0, constant),
        (Kind::Mul, _) => |constant| (constant, 0.0),
        (Kind::Sub, 0) => |constant| (1.0, -constant),
        (Kind::Sub, _) => |constant| (-1.0, constant),
        (Kind::Div, 0) => |constant| (1.0 / constant, 0.0),
        _ => return None,
    })
}
