//! Turns each convolution and matrix product with constant weights into a [`Layer`].

use std::collections::HashSet;
use std::sync::Arc;

use demitasse_kernels::{BlockShape, FilterShape};

use super::blocks::Matrices;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::limits::Memory;
use crate::ops::layers::{Conv, Geometry, Im2Col, IntegerProduct, Layer, Weights};
use crate::ops::lowbit::QConvOperator;
use crate::ops::matrix::{QuantizedMatrix, StoredTensor};
use crate::ops::shape::Transpose;
use crate::ops::{Kind, evaluate_one};
use crate::tensor::{DType, Tensor, TensorType};

/// Which weights to take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Take {
    Codes,
    Floats,
}

pub(super) fn pack(cx: Context, graph: &mut Graph, take: Take) -> Result<()> {
    let releases = take == Take::Floats && !graph.keeps_weights;
    let mut matrices = Matrices::default();
    graph.rewrite(|graph, node| {
        cx.check_stop()?;
        let packed = match (node.op.kind(), take) {
            (Kind::QConv(op), Take::Floats) => return pack_qconv(graph, node, op),
            (Kind::MatMulBlocks(op), Take::Floats) => matrices.product(cx.isa, graph, node, op)?,
            (Kind::GatherBlocks(op), Take::Floats) => matrices.lookup(graph, node, op)?,
            (Kind::IntegerProduct(op), Take::Floats) => pack_integers(cx, graph, node, op)?,
            _ => pack_layer(cx, graph, node, take)?,
        };
        if let Some(packed) = packed.filter(|_| releases) {
            graph.release_inputs_except(node, packed);
        }
        Ok(packed)
    })?;
    if releases {
        forget_unused(graph);
    }
    Ok(())
}

/// Latent weights are most of a file. Keeping them fetchable would keep them in memory.
pub(super) fn forget_unused(graph: &mut Graph) {
    let in_nodes = graph.nodes.iter().flat_map(|node| node.inputs.iter().chain(&node.outputs));
    let terminals = graph.inputs.iter().chain(&graph.outputs).map(|terminal| &terminal.value);
    let in_use: HashSet<Value> = in_nodes.chain(terminals).copied().collect();
    graph.names.retain(|_, value| in_use.contains(value));
}

fn pack_layer(cx: Context, graph: &mut Graph, node: &Node, take: Take) -> Result<Option<Value>> {
    let mut memory = graph.memory;
    let made = layer(cx.with_memory(memory), &mut memory, graph, node, take);
    let Some((layer, input)) = made.map_err(|error| error.within(&node.origin))? else {
        return Ok(None);
    };
    graph.memory = memory;
    graph.add(&node.origin, layer, &[input]).map(Some)
}

fn pack_integers(
    cx: Context,
    graph: &mut Graph,
    node: &Node,
    op: &IntegerProduct,
) -> Result<Option<Value>> {
    let (Some(weights), Some(zero_points)) =
        (graph.constant(node.inputs[2]), graph.constant(node.inputs[3]))
    else {
        return Ok(None);
    };
    let mut memory = graph.memory;
    let packed = op.pack(cx.isa, &mut memory, weights.view(), zero_points.view());
    let Some(layer) = packed.map_err(|error| error.within(&node.origin))? else { return Ok(None) };
    graph.memory = memory;
    graph.add(&node.origin, layer, &node.inputs[..2]).map(Some)
}

fn pack_qconv(graph: &mut Graph, node: &Node, op: &QConvOperator) -> Result<Option<Value>> {
    let parameters = node.inputs[1..].iter().map(|&input| graph.constant(input).map(Tensor::view));
    let Some(parameters) = parameters.collect::<Option<Vec<_>>>() else { return Ok(None) };
    let packed =
        op.pack(&mut { graph.memory }, &parameters).map_err(|error| error.within(&node.origin))?;
    let (quantizer, layer) = packed.into_parts();
    let levels = graph.add(&node.origin, quantizer, &node.inputs[..1])?;
    graph.add(&node.origin, layer, &[levels]).map(Some)
}

/// Weights with the filters along their first axis.
enum Source {
    Floats(Tensor),
    Codes(StoredTensor),
}

impl Source {
    fn find(graph: &Graph, value: Value, take: Take) -> Option<Self> {
        match (graph.source(value), take) {
            ((Kind::Stored(stored), _), Take::Codes) => Some(Self::Codes(stored.clone())),
            (_, Take::Codes) => None,
            _ => graph
                .constant(value)
                .filter(|weights| !weights.is_empty())
                .cloned()
                .map(Self::Floats),
        }
    }

    fn transposed(&self, cx: Context) -> Result<Option<Self>> {
        Ok(match self {
            Self::Floats(matrix) => {
                Some(Self::Floats(evaluate_one(cx, &Transpose::Reverse, &[matrix.view()])?))
            }
            Self::Codes(matrix) => matrix.transposed(&[1, 0]).map(Self::Codes),
        })
    }

    fn row(&self, filter: usize, out: &mut [f32]) {
        match self {
            Self::Floats(weights) => {
                out.copy_from_slice(&weights.view().values()[filter * out.len()..][..out.len()])
            }
            Self::Codes(weights) => weights.decode(filter * out.len(), out),
        }
    }
}

/// The layer that does the node's work, and its input.
fn layer(
    cx: Context,
    memory: &mut Memory,
    graph: &Graph,
    node: &Node,
    take: Take,
) -> Result<Option<(Layer, Value)>> {
    let &[mut input, weights] = node.inputs.as_slice() else { return Ok(None) };
    let Some((source, known)) = Source::find(graph, weights, take).zip(graph.type_of(weights))
    else {
        return Ok(None);
    };
    let (source, (geometry, shape)) = match (node.op.kind(), known.dtype, &known.shape[..]) {
        (Kind::Conv(conv), ..) => (source, conv.layout(known.into())?),
        (Kind::MatMul, DType::F32, &[rows, filters]) => {
            let Some(source) = source.transposed(cx)? else { return Ok(None) };
            match graph.source(input) {
                (Kind::Im2Col(gather), &[image, ..])
                    if gather.taps().is_some_and(|taps| rows.is_multiple_of(taps)) =>
                {
                    input = image;
                    as_convolution(gather, source, [filters, rows])?
                }
                _ => (source, (Geometry::Dense, FilterShape::dense(filters, rows))),
            }
        }
        _ => return Ok(None),
    };
    let weights = weights_of(cx, memory, &source, shape, geometry.pad().unwrap_or(0.0), graph)?;
    Ok(Some((Layer::new(geometry, weights), input)))
}

fn weights_of(
    cx: Context,
    memory: &mut Memory,
    source: &Source,
    shape: FilterShape,
    pad: f32,
    graph: &Graph,
) -> Result<Weights> {
    const PACKING: &str = "packing the weights";

    let (isa, may_round) = (cx.isa, graph.rounds_activations);
    let stored = match source {
        Source::Codes(stored) => stored.to_matrix(shape.filters),
        Source::Floats(_) => None,
    };
    // A layer with blocks is usually large, and its codes are then much of a model's memory.
    let stored = stored.map(|matrix| if matrix.blocks() > 1 { matrix.narrowed() } else { matrix });
    let whole = stored.clone().and_then(|matrix| matrix.into_whole(isa, shape.channels));
    let row = |filter, out: &mut [f32]| source.row(filter, out);
    let search =
        || QuantizedMatrix::search(isa, [shape.filters, shape.filter_len()], shape.channels, &row);
    let mut keep_codes = |matrix: &QuantizedMatrix, blocks: BlockShape| {
        memory.check(blocks.bytes(), PACKING)?;
        let packed = Arc::new(matrix.to_blocks(blocks));
        memory.add(packed.bytes());
        Ok(Weights::blocks(isa, (shape, pad), (packed, matrix.bound()), may_round))
    };
    let block_shape = |matrix: &QuantizedMatrix| matrix.block_shape().filter(|_| shape.groups == 1);
    // The compressor gives such layers no quantizer, so no other packing will be needed.
    if let Some(matrix) =
        whole.as_ref().filter(|matrix| matrix.blocks() > 1 && matrix.has_codebook())
        && let Some(blocks) = block_shape(matrix)
    {
        return keep_codes(matrix, blocks);
    }
    match (whole.or_else(search), stored.and_then(|matrix| Some((block_shape(&matrix)?, matrix)))) {
        (Some(matrix), _) => {
            memory.take(matrix.bytes(), PACKING)?;
            Ok(Weights::whole(isa, shape, pad, matrix).rounding(may_round))
        }
        (None, Some((blocks, matrix))) => keep_codes(&matrix, blocks),
        (None, None) => Weights::floats(isa, memory, shape, pad, &row),
    }
}

/// A product with gathered windows, as the convolution that it is.
fn as_convolution(
    gather: &Im2Col,
    source: Source,
    [filters, len]: [usize; 2],
) -> Result<(Source, (Geometry, FilterShape))> {
    let Im2Col { window, kernel: [height, width], pad } = gather;
    let channels = len / (height * width);
    let (source, channels, groups) = match diagonal(&source, [filters, len], channels) {
        Some(diagonal) => (Source::Floats(Tensor::vector(diagonal)), 1, filters),
        None => (source, channels, 1),
    };
    let weights = TensorType::new(DType::F32, &[filters, *height, *width, channels]);
    let (_, shape) = Conv { window: window.clone(), groups }.layout((&weights).into())?;
    Ok((source, (Geometry::Sliding { window: window.clone(), rank: 2, pad: *pad }, shape)))
}

/// Each filter's weights for its own channel, if it has no others: FINN's form of a depthwise layer.
fn diagonal(source: &Source, [filters, len]: [usize; 2], channels: usize) -> Option<Vec<f32>> {
    let (mut row, mut diagonal) = ((filters == channels).then(|| vec![0.0; len])?, Vec::new());
    for own in 0..filters {
        source.row(own, &mut row);
        for weights in row.chunks(channels) {
            let is_alone = weights
                .iter()
                .enumerate()
                .all(|(channel, &weight)| channel == own || weight == 0.0);
            diagonal.push(is_alone.then(|| weights[own])?);
        }
    }
    Some(diagonal)
}
