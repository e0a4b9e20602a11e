//! Turns each convolution and matrix product with constant weights into a [`Layer`].

use std::collections::{HashMap, HashSet};

use demitasse_kernels::{FilterShape, Order, QuantMatrix};

use super::codes::Views;
use super::matrices::{SharedMatrices, unpack};
use super::view::CodeView;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::limits::Memory;
use crate::ops::layers::{Conv, Geometry, Im2Col, IntegerProduct, Layer, Linear, Weights};
use crate::ops::lowbit::QConvOperator;
use crate::ops::quant::{Unpacked, has_integer_scheme, search, to_integer_weights};
use crate::ops::shape::{Gather, ReshapeBy, Transpose};
use crate::ops::{Kind, List, evaluate_one};
use crate::tensor::{DType, Tensor, TensorType};

pub(super) struct Packer<'a> {
    pub cx: Context<'a>,
    /// The most channels that share a scale, if layers may round their floats.
    pub span: Option<usize>,
    /// The names of the nodes that may not.
    pub exact_nodes: HashSet<&'a str>,
    pub matrices: SharedMatrices,
    /// The layers that hold floats or bytes. Another node with the same key, as in the other branch of a
    /// merged decoder, shares the packed weights.
    pub layers: HashMap<Key, Layer>,
}

/// All that a layer is made from: any convolution's settings, and the node's constants. Each node has an
/// empty constant of its own for one that is left out, so that is `None` here.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key(Option<Conv>, List<Option<Value>>);

impl Packer<'_> {
    /// Adds the layer that does the node's work, if its weights are one of the `views`.
    pub(super) fn of_view(
        &mut self,
        graph: &mut Graph,
        node: &Node,
        views: &Views,
    ) -> Result<Option<Value>> {
        match node.inputs.get(1).and_then(|&weights| views.get(weights)) {
            Some(view) => self.add_layer(graph, node, Stored::Codes(view.clone())),
            None => Ok(None),
        }
    }

    /// The same, if its weights are constant tensors.
    pub(super) fn of_constants(&mut self, graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
        let is_plain = |input| !matches!(graph.source(input).0, Kind::Im2Col(_));
        let is_pair = || node.inputs.len() == 2 && is_plain(node.inputs[0]);
        let (conv, (variables, constants)) = match node.op.kind() {
            Kind::Conv(conv) if is_pair() => (Some(conv.clone()), node.inputs.split_at(1)),
            Kind::MatMul if is_pair() => (None, node.inputs.split_at(1)),
            Kind::IntegerProduct(IntegerProduct(conv)) => (conv.clone(), node.inputs.split_at(2)),
            _ => return self.pack_constants(graph, node),
        };
        if self.span_of(node) != self.span {
            return self.pack_constants(graph, node);
        }
        let given = |&value: &Value| (graph.shape_of(value) != Some(&[0])).then_some(value);
        let key = Key(conv, constants.iter().map(given).collect());
        if let Some(layer) = self.layers.get(&key) {
            return graph.add(&node.origin, layer.clone(), variables).map(Some);
        }
        let packed = self.pack_constants(graph, node)?;
        if let Some((Kind::Layer(layer), _)) = packed.map(|packed| graph.source(packed))
            && !layer.wants_levels()
        {
            self.layers.insert(key, layer.clone());
        }
        Ok(packed)
    }

    /// The [`span`](Self::span), unless the node may not round.
    pub(super) fn span_of(&self, node: &Node) -> Option<usize> {
        self.span.filter(|_| !self.exact_nodes.contains(&*node.origin.name))
    }

    fn pack_constants(&mut self, graph: &mut Graph, node: &Node) -> Result<Option<Value>> {
        let weights = node.inputs.get(1).and_then(|&weights| graph.constant(weights));
        match (node.op.kind(), weights.filter(|weights| !weights.is_empty()).cloned()) {
            (Kind::QConv(op), _) => pack_qconv(graph, node, op),
            (Kind::IntegerProduct(op), _) => pack_integers(self.cx, graph, node, op),
            (Kind::Linear(op), None) => self.add_linear(graph, node, op),
            (_, Some(weights)) => self.add_layer(graph, node, Stored::Floats(weights)),
            (_, None) => Ok(None),
        }
    }

    fn add_linear(&mut self, graph: &mut Graph, node: &Node, op: &Linear) -> Result<Option<Value>> {
        let Some((_, Unpacked { matrix, columns })) = unpack(graph, node.inputs[1], Order::Strips)?
        else {
            return Ok(None);
        };
        let ([filters, channels], mut input) = (matrix.shape(), node.inputs[0]);
        let shape = FilterShape::dense(filters, channels);
        let matrix = self.matrices.for_layer(&mut graph.memory, matrix);
        if let Some(columns) = columns {
            // The gather would let rows of any greater length pass.
            let check = ReshapeBy::check(move |inputs| {
                Geometry::Dense.place(inputs[0].shape, shape).map(drop)
            });
            let columns = graph
                .add_constant(Tensor::vector(columns.into_iter().map(|at| at as i64).collect()));
            input = graph.add(&node.origin, check, &[input])?;
            input = graph.add(&node.origin, Gather { axis: -1 }, &[input, columns])?;
        }
        let layer = Layer::new(Geometry::Dense, Weights::codes(self.cx.isa, shape, 0.0, matrix));
        graph.add(&node.origin, layer.rounding(op.span.or(self.span_of(node))), &[input]).map(Some)
    }

    fn add_layer(
        &mut self,
        graph: &mut Graph,
        node: &Node,
        stored: Stored,
    ) -> Result<Option<Value>> {
        let mut memory = graph.memory;
        let made = self.layer(&mut memory, graph, node, stored);
        let Some((layer, input)) = made.map_err(|error| error.within(&node.origin))? else {
            return Ok(None);
        };
        graph.memory = memory;
        graph.add(&node.origin, layer, &[input]).map(Some)
    }

    /// The layer that does the node's work, and its input.
    fn layer(
        &mut self,
        memory: &mut Memory,
        graph: &Graph,
        node: &Node,
        stored: Stored,
    ) -> Result<Option<(Layer, Value)>> {
        let &[mut input, weights] = node.inputs.as_slice() else { return Ok(None) };
        let Some(known) = graph.type_of(weights) else { return Ok(None) };
        let (stored, (geometry, shape)) = match (node.op.kind(), known.dtype, &known.shape[..]) {
            (Kind::Conv(conv), ..) => (stored, conv.layout(known.into())?),
            (Kind::Linear(_), DType::F32, &[filters, channels]) => {
                (stored, (Geometry::Dense, FilterShape::dense(filters, channels)))
            }
            (Kind::MatMul, DType::F32, &[rows, filters]) => {
                let Some(stored) = stored.transposed(self.cx.with_memory(*memory))? else {
                    return Ok(None);
                };
                match graph.source(input) {
                    (Kind::Im2Col(gather), &[image, ..])
                        if gather.taps().is_some_and(|taps| rows.is_multiple_of(taps)) =>
                    {
                        input = image;
                        as_convolution(gather, stored, [filters, rows])?
                    }
                    _ => (stored, (Geometry::Dense, FilterShape::dense(filters, rows))),
                }
            }
            _ => return Ok(None),
        };
        let own_span = if let Kind::Linear(op) = node.op.kind() { op.span } else { None };
        let span = own_span.or(self.span_of(node));
        Ok(Some((self.layer_of(memory, &stored, (geometry, shape), span)?, input)))
    }

    /// With a `span`, the layer may round its input.
    pub(super) fn layer_of(
        &mut self,
        memory: &mut Memory,
        stored: &Stored,
        (geometry, shape): (Geometry, FilterShape),
        span: Option<usize>,
    ) -> Result<Layer> {
        let (isa, pad) = (self.cx.isa, geometry.pad().unwrap_or(0.0));
        let weights = match self.matrix(*memory, stored, shape)? {
            Some(matrix) => {
                Weights::codes(isa, shape, pad, self.matrices.for_layer(memory, matrix))
            }
            None => {
                Weights::floats(isa, memory, shape, pad, &|filter, out| stored.row(filter, out))?
            }
        };
        Ok(Layer::new(geometry, weights).rounding(span))
    }

    /// The file's own codes if they are integer weights, or else integer weights with the same values, or
    /// else its own codes if a kernel can decode those.
    fn matrix(
        &self,
        memory: Memory,
        stored: &Stored,
        shape: FilterShape,
    ) -> Result<Option<QuantMatrix>> {
        let (isa, order) =
            (self.cx.isa, if shape.groups == 1 { Order::Strips } else { Order::Rows });
        let own = match stored {
            Stored::Codes(view) if !view.is_float() || Weights::is_worth_decoding(shape) => view
                .to_matrix(memory, shape.filters, order)?
                .map(|matrix| to_integer_weights(isa, matrix)),
            _ => None,
        };
        if own.as_ref().is_some_and(|matrix| has_integer_scheme(matrix, shape.channels)) {
            return Ok(own);
        }
        let sizes = [shape.filters, shape.filter_len()];
        let found =
            search(isa, sizes, shape.channels, order, &|filter, out| stored.row(filter, out));
        found.iter().try_for_each(|matrix| memory.check(matrix.bytes(), "packing the weights"))?;
        Ok(found.or(own.filter(QuantMatrix::suits_kernels)))
    }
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
pub(super) enum Stored {
    Floats(Tensor),
    Codes(CodeView),
}

impl Stored {
    fn transposed(&self, cx: Context) -> Result<Option<Self>> {
        Ok(match self {
            Self::Floats(matrix) => {
                Some(Self::Floats(evaluate_one(cx, &Transpose::Reverse, &[matrix.view()])?))
            }
            Self::Codes(matrix) => matrix.transposed(&[1, 0]).map(Self::Codes),
        })
    }

    pub(super) fn row(&self, filter: usize, out: &mut [f32]) {
        match self {
            Self::Floats(weights) => {
                out.copy_from_slice(&weights.view().values()[filter * out.len()..][..out.len()])
            }
            Self::Codes(weights) => weights.decode(filter * out.len(), out),
        }
    }
}

/// A product with gathered windows, as the convolution that it is.
fn as_convolution(
    gather: &Im2Col,
    stored: Stored,
    [filters, len]: [usize; 2],
) -> Result<(Stored, (Geometry, FilterShape))> {
    let Im2Col { window, kernel: [height, width], pad } = gather;
    let channels = len / (height * width);
    let (stored, channels, groups) = match diagonal(&stored, [filters, len], channels) {
        Some(diagonal) => (Stored::Floats(Tensor::vector(diagonal)), 1, filters),
        None => (stored, channels, 1),
    };
    let weights = TensorType::new(DType::F32, &[filters, *height, *width, channels]);
    let (_, shape) = Conv { window: window.clone(), groups }.layout((&weights).into())?;
    Ok((stored, (Geometry::Sliding { window: window.clone(), rank: 2, pad: *pad }, shape)))
}

/// Each filter's weights for its own channel, if it has no others: FINN's form of a depthwise layer.
fn diagonal(stored: &Stored, [filters, len]: [usize; 2], channels: usize) -> Option<Vec<f32>> {
    let (mut row, mut diagonal) = ((filters == channels).then(|| vec![0.0; len])?, Vec::new());
    for own in 0..filters {
        stored.row(own, &mut row);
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
