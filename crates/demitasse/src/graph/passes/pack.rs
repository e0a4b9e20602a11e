//! Turns each convolution and matrix product with constant weights into a [`Layer`].

use std::collections::HashSet;

use demitasse_kernels::{FilterShape, Filters};

use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::evaluate_one;
use crate::ops::layers::{Conv, Geometry, Im2Col, Layer, MatMul, Weights};
use crate::ops::lowbit::QConvOperator;
use crate::ops::shape::Transpose;
use crate::tensor::{DType, Tensor};

pub(super) fn pack(cx: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        if let Some(op) = node.op.downcast::<QConvOperator>() {
            return pack_qconv(graph, node, op);
        }
        let found = find(cx, graph, node).map_err(|error| error.within(&node.origin))?;
        let Some((input, geometry, shape, values)) = found else {
            return Ok(None);
        };
        reserve(cx, graph, node, shape)?;
        let weights =
            Weights::new(cx.isa, shape, geometry.pad().unwrap_or(0.0), values.view().values());
        drop(values);
        if !graph.keeps_weights {
            graph.release_inputs(node);
        }
        graph.add(&node.origin, Layer::new(geometry, weights), &[input]).map(Some)
    })?;
    if !graph.keeps_weights {
        forget_packed_weights(graph);
    }
    Ok(())
}

fn reserve(cx: Context, graph: &mut Graph, node: &Node, shape: FilterShape) -> Result<()> {
    let taken = graph.memory.take(Filters::packed_bytes(cx.isa, shape), "packing the weights");
    taken.map_err(|error| error.within(&node.origin))
}

/// Latent weights are most of a file. Keeping them fetchable would keep them in memory.
fn forget_packed_weights(graph: &mut Graph) {
    let in_nodes = graph.nodes.iter().flat_map(|node| node.inputs.iter().chain(&node.outputs));
    let terminals = graph.inputs.iter().chain(&graph.outputs).map(|terminal| &terminal.value);
    let in_use: HashSet<Value> = in_nodes.chain(terminals).copied().collect();
    graph.names.retain(|_, value| in_use.contains(value));
}

fn pack_qconv(graph: &mut Graph, node: &Node, op: &QConvOperator) -> Result<Option<Value>> {
    let parameters = node.inputs[1..].iter().map(|&input| graph.constant(input).map(Tensor::view));
    let Some(parameters) = parameters.collect::<Option<Vec<_>>>() else { return Ok(None) };
    let mut memory = graph.memory;
    let packed = op.pack(&mut memory, &parameters).map_err(|error| error.within(&node.origin))?;
    graph.memory = memory;
    let (quantizer, layer) = packed.into_parts();
    let levels = graph.add(&node.origin, quantizer, &node.inputs[..1])?;
    graph.add(&node.origin, layer, &[levels]).map(Some)
}

/// A layer's input and its weights, with the filters along the first axis.
fn find(
    cx: Context,
    graph: &Graph,
    node: &Node,
) -> Result<Option<(Value, Geometry, FilterShape, Tensor)>> {
    let &[input, weights] = node.inputs.as_slice() else { return Ok(None) };
    let Some(weights) = graph.constant(weights).filter(|weights| !weights.is_empty()) else {
        return Ok(None);
    };
    if let Some(conv) = node.op.downcast::<Conv>() {
        let (geometry, shape) = conv.layout(weights.view().into())?;
        return Ok(Some((input, geometry, shape, weights.clone())));
    }
    let (Some(MatMul), DType::F32, &[rows, filters]) =
        (node.op.downcast(), weights.dtype(), weights.shape())
    else {
        return Ok(None);
    };
    let weights =
        evaluate_one(cx.with_memory(graph.memory), &Transpose::Reverse, &[weights.view()])?;
    if let Some((Im2Col { window, kernel, pad }, gather)) = graph.produced_by(input)
        && let Some(taps) =
            kernel[0].checked_mul(kernel[1]).filter(|&taps| rows.is_multiple_of(taps))
    {
        let weights = weights.reshape(&[filters, kernel[0], kernel[1], rows / taps])?;
        let (weights, groups) = match diagonal(&weights) {
            Some(diagonal) => {
                (Tensor::new(&[filters, kernel[0], kernel[1], 1], diagonal)?, filters)
            }
            None => (weights, 1),
        };
        let (_, shape) = Conv { window: window.clone(), groups }.layout(weights.view().into())?;
        let geometry = Geometry::Sliding { window: window.clone(), rank: 2, pad: *pad };
        return Ok(Some((gather.inputs[0], geometry, shape, weights)));
    }
    Ok(Some((input, Geometry::Dense, FilterShape::dense(filters, rows), weights)))
}

/// Each filter's weights for its own channel, if it has no others: FINN's form of a depthwise layer.
fn diagonal(weights: &Tensor) -> Option<Vec<f32>> {
    let &[filters, height, width, channels] = weights.shape() else { return None };
    let taps = weights.view().values::<f32>().chunks(channels).enumerate();
    let own_weight = |(tap, weights): (usize, &[f32])| {
        let own = tap / (height * width);
        let is_alone =
            weights.iter().enumerate().all(|(channel, &weight)| channel == own || weight == 0.0);
        is_alone.then(|| weights[own])
    };
    (filters == channels).then(|| taps.map(own_weight).collect())?
}
