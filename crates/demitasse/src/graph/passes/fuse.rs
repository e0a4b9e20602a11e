//! Joins neighbours that one kernel can do together.
//!
//! A layer's epilogue takes scales and biases, one residual, and a clamp, a quantizer or a PReLU. Any other
//! quantizer takes a sum or a product of levels before it, or an image's transpose after it. A matrix
//! product takes its right operand's transpose.

use super::{either_way, have_one_shape, per_channel, scalar, sole_variable};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::layers::{Finish, Layer, MatMulTransposed};
use crate::ops::levels::{CombineLevels, ImageToLevels, Thresholds};
use crate::ops::shape::Transpose;
use crate::ops::{Kind, resolve_axis};
use crate::tensor::DType;

pub(super) fn fuse(_: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        for (position, &input) in node.inputs.iter().enumerate() {
            if let Some(layer_node) = graph.producer(input)
                && let Kind::Layer(layer) = layer_node.op.kind()
                && graph.has_one_reader(input)
                && node.outputs.first().is_some_and(|&output| have_one_shape(graph, input, output))
                && let Some((fused, gained)) =
                    absorb(graph, (layer, &layer_node.inputs), node, position)
            {
                let (origin, mut inputs) = (layer_node.origin.clone(), layer_node.inputs.clone());
                inputs.extend(gained);
                return graph.add(&origin, fused, &inputs).map(Some);
            }
        }
        if let joined @ Some(_) = absorb_in_parts(graph, node)? {
            return Ok(joined);
        }
        match node.op.kind() {
            Kind::Transpose(Transpose::Axes(axes)) => quantize_image(graph, node, axes),
            Kind::ToLevels(thresholds) => combine_levels(graph, node, thresholds),
            Kind::MatMul => absorb_transpose(graph, node),
            _ => Ok(None),
        }
    })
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
    (layer, inputs): (&Layer, &[Value]),
    node: &Node,
    position: usize,
) -> Option<(Layer, Option<Value>)> {
    if let Some(finish) = as_finish(graph, node).filter(|_| position == 0) {
        // A layer has thresholds for each filter, where a step of their own may share one row.
        let fits = layer.bytes_for(&finish) <= graph.memory.room() / 2;
        return Some((fits.then(|| layer.then_finish(finish))??, None));
    }
    if matches!(node.op.kind(), Kind::Cast) && graph.has_dtype(node.outputs[0], DType::F32) {
        // Zero points that differ by row are corrected after the epilogue, so the sums must stay integers.
        let zero_points: usize = graph.shape_of(*inputs.get(1)?)?.iter().product();
        return Some((layer.then_cast().filter(|_| zero_points <= 1)?, None));
    }
    if let Some(layer) = absorb_by_channel(graph, layer, (node, position), 0) {
        return Some((layer, None));
    }
    let &[left, right] = node.inputs.as_slice() else { return None };
    let other = if position == 0 { right } else { left };
    if per_channel(graph, other).is_some() {
        return None;
    }
    if matches!(node.op.kind(), Kind::Mul) {
        let varies_by_filter = graph.shape_of(other)?.iter().rev().skip(1).all(|&size| size == 1);
        return Some((layer.then_scale().filter(|_| varies_by_filter)?, Some(other)));
    }
    if !matches!(node.op.kind(), Kind::Add) || !have_one_shape(graph, left, right) {
        return None;
    }
    match graph.source(other) {
        (Kind::FromLevels(grid), inputs) => Some((layer.then_add(Some(grid))?, Some(inputs[0]))),
        _ => Some((layer.then_add(None)?, Some(other))),
    }
}

/// The layer that also does a node with a constant for each channel. Its filters are the node's channels from
/// `first` on.
fn absorb_by_channel(
    graph: &Graph,
    layer: &Layer,
    (node, position): (&Node, usize),
    first: usize,
) -> Option<Layer> {
    let other = match (node.op.kind(), &node.inputs[..]) {
        (Kind::LeakyRelu(slope), _) => return layer.then_bend(|_| slope),
        (_, &[left, right]) => [right, left][position],
        _ => return None,
    };
    let constants = per_channel(graph, other)?.as_slice::<f32>().ok()?;
    let constant = |filter: usize| constants[(first + filter) % constants.len()];
    if let (Kind::PRelu, 0) = (node.op.kind(), position) {
        return layer.then_bend(constant);
    }
    let affine = as_affine(node, position)?;
    layer.then_affine(|filter| affine(constant(filter).into()))
}

/// Where a node with a constant for each channel reads several layers side by side, has each do its part.
fn absorb_in_parts(graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
    let find = || {
        let position = sole_variable(graph, node)?;
        let (whole, mut first) = (node.inputs[position], 0);
        let join = graph.producer(whole).filter(|_| graph.has_one_reader(whole))?;
        let (Kind::Concat { axis }, rank) = (join.op.kind(), graph.shape_of(whole)?.len()) else {
            return None;
        };
        let fits = resolve_axis(axis, rank).ok()? + 1 == rank
            && have_one_shape(graph, whole, *node.outputs.first()?);
        let part = |&part: &Value| {
            let source = graph.producer(part).filter(|_| fits && graph.has_one_reader(part))?;
            let Kind::Layer(layer) = source.op.kind() else { return None };
            let layer = absorb_by_channel(graph, layer, (node, position), first)?;
            first += graph.shape_of(part)?.last()?;
            Some((source.clone(), layer))
        };
        Some((join.clone(), join.inputs.iter().map(part).collect::<Option<Vec<_>>>()?))
    };
    let Some((join, layers)) = find() else { return Ok(None) };
    let mut parts = Vec::new();
    for (source, layer) in layers {
        let part = graph.add(&source.origin, layer, &source.inputs)?;
        // A later node can be absorbed too only if each part is known to have one reader.
        graph.facts[part.0].readers = 1;
        parts.push(part);
    }
    Ok(Some(graph.repeat(&join, &parts)?[0]))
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
