//! Folds what follows a layer into its epilogue: scales and biases, one residual, and then a
//! clamp or a quantizer. Also joins an image's quantizer with the transpose after it.

use super::{have_one_shape, per_channel};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::elementwise::{Add, Clip, Div, Mul, Relu, Sub};
use crate::ops::layers::{Finish, Layer};
use crate::ops::levels::{Grid, ImageToLevels, ToLevels};
use crate::ops::shape::Transpose;

pub(super) fn fuse(_: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        for (position, &input) in node.inputs.iter().enumerate() {
            if let Some((layer, layer_node)) = graph.produced_by::<Layer>(input)
                && graph.has_one_reader(input)
                && node.outputs.first().is_some_and(|&output| have_one_shape(graph, input, output))
                && let Some((fused, residual)) = absorb(graph, layer, node, position)
            {
                let (origin, mut inputs) = (layer_node.origin.clone(), layer_node.inputs.clone());
                inputs.extend(residual);
                return graph.add(&origin, fused, &inputs).map(Some);
            }
        }
        quantize_image(graph, node)
    })
}

/// Replaces a transpose of an image's levels by a step that makes them in their new order.
fn quantize_image(graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
    if let Some(Transpose::Axes(axes)) = node.op.downcast()
        && let Some((quantizer, source)) = graph.produced_by::<ToLevels>(node.inputs[0])
        && graph.has_one_reader(node.inputs[0])
        && let Some(image) = graph.type_of(node.inputs[0])
        && let Some(joined) = ImageToLevels::new(&quantizer.thresholds, &image.shape, axes)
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
    if node.op.downcast::<Add>().is_none() || !have_one_shape(graph, left, right) {
        return None;
    }
    match graph.produced_by::<Grid>(other) {
        Some((grid, from_levels)) => {
            Some((layer.then_add(Some(grid))?, Some(from_levels.inputs[0])))
        }
        None => Some((layer.then_add(None)?, Some(other))),
    }
}

fn as_finish(graph: &Graph, node: &Node) -> Option<Finish> {
    if let Some(quantizer) = node.op.downcast::<ToLevels>() {
        return Some(Finish::Quantize(quantizer.thresholds.clone()));
    }
    if node.op.downcast::<Relu>().is_some() {
        return Some(Finish::Clamp(0.0, f32::INFINITY));
    }
    node.op.downcast::<Clip>()?;
    let bound = |index: usize| match *graph.constant(node.inputs[index])?.as_slice::<f32>().ok()? {
        [bound] if !bound.is_nan() => Some(bound),
        _ => None,
    };
    Some(Finish::Clamp(bound(1)?, bound(2)?))
}

/// From a binary node's constant, the scale and the bias that it applies to its input at `position`.
fn as_affine(node: &Node, position: usize) -> Option<fn(f64) -> (f64, f64)> {
    let op = &node.op;
    Some(match position {
        _ if op.downcast::<Add>().is_some() => |constant| (1.0, constant),
        _ if op.downcast::<Mul>().is_some() => |constant| (constant, 0.0),
        0 if op.downcast::<Sub>().is_some() => |constant| (1.0, -constant),
        1 if op.downcast::<Sub>().is_some() => |constant| (-1.0, constant),
        0 if op.downcast::<Div>().is_some() => |constant| (1.0 / constant, 0.0),
        _ => return None,
    })
}
