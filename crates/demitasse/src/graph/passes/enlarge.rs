//! Moves work above the operators that enlarge an image, where there is less of it or a layer can take it.

use super::{have_one_shape, per_channel, sole_variable};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::shape::{DepthToSpace, Gather, Transpose};
use crate::ops::{Kind, List, Role, evaluate_one};
use crate::tensor::Tensor;

/// The most pointwise nodes between a resize and a transpose.
const MAX_BETWEEN: usize = 8;

pub(super) fn enlarge(cx: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| match (node.op.kind(), node.op.role()) {
        (Kind::Transpose(Transpose::Axes(axes)), _) => above_resize(graph, node, axes),
        (Kind::OverlapAdd(op), _) => {
            let blocks = graph.operands(node).and_then(|operands| op.as_blocks(&operands));
            blocks
                .map(|blocks| graph.add(&node.origin, DepthToSpace(blocks), &node.inputs[..1]))
                .transpose()
        }
        (_, Role::Pointwise(_)) => above_blocks(cx, graph, node),
        _ => Ok(None),
    })
}

/// Transposes an image before it is resized, if it is no larger then. That may undo an earlier transpose.
fn above_resize(graph: &mut Graph, node: &Node, axes: &[usize]) -> Result<Option<Value>> {
    let (mut value, mut between) = (node.inputs[0], Vec::new());
    let resize = loop {
        let Some(source) = graph.producer(value).filter(|_| graph.has_one_reader(value)) else {
            return Ok(None);
        };
        let is_scalar =
            |input: &Value| graph.constant(*input).is_none_or(|constant| constant.len() <= 1);
        match (source.op.kind(), source.op.role(), sole_variable(graph, source)) {
            (Kind::Resize(op), ..) => break (op.after_transpose(axes)?, source.clone()),
            (_, Role::Pointwise(_), Some(at))
                if between.len() < MAX_BETWEEN
                    && source.inputs.iter().all(is_scalar)
                    && have_one_shape(graph, source.inputs[at], value) =>
            {
                value = source.inputs[at];
                between.push((source.clone(), at));
            }
            _ => return Ok(None),
        }
    };
    let (op, Node { origin, mut inputs, .. }) = resize;
    let len = |value| graph.shape_of(value).map(|shape| shape.iter().product::<usize>());
    inputs[0] = match graph.source(inputs[0]) {
        (Kind::Transpose(Transpose::Axes(earlier)), &[image])
            if axes.iter().map(|&axis| earlier[axis]).is_sorted() =>
        {
            image
        }
        _ if len(inputs[0]) < len(value) => {
            graph.add(&node.origin, Transpose::Axes(axes.into()), &inputs[..1])?
        }
        _ => return Ok(None),
    };
    value = graph.add(&origin, op, &inputs)?;
    for (mut step, at) in between.into_iter().rev() {
        step.inputs[at] = value;
        value = graph.repeat(&step, &step.inputs)?[0];
    }
    Ok(Some(value))
}

/// Runs a function of each channel before the channels are spread over blocks of pixels.
fn above_blocks(cx: Context, graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
    let Some((at, image)) = sole_variable(graph, node).map(|at| (at, node.inputs[at])) else {
        return Ok(None);
    };
    let (Kind::DepthToSpace(blocks), &[deep]) = graph.source(image) else { return Ok(None) };
    let is_fit = |&input: &Value| {
        input == image || per_channel(graph, input).is_some() || graph.shape_of(input) == Some(&[0])
    };
    if !graph.has_one_reader(image)
        || !have_one_shape(graph, image, node.outputs[0])
        || !node.inputs.iter().all(is_fit)
    {
        return Ok(None);
    }
    let mut inputs = List::new();
    for &input in &node.inputs {
        inputs.push(match graph.constant(input).filter(|constant| constant.len() > 1) {
            Some(constant) => {
                let channels = Tensor::vector(
                    blocks.spread(constant.len()).map(|channel| channel as i64).collect(),
                );
                let spread =
                    evaluate_one(cx, &Gather { axis: -1 }, &[constant.view(), channels.view()])?;
                graph.add_constant(spread)
            }
            None => input,
        });
    }
    inputs[at] = deep;
    let (origin, deep) = (
        graph.producer(image).expect("it has a source").origin.clone(),
        graph.repeat(node, &inputs)?[0],
    );
    graph.add(&origin, DepthToSpace(blocks), &[deep]).map(Some)
}
