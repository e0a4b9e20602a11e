//! Which constants are weights, judged by the nodes that read them.

use std::collections::HashSet;

use prost::Message;

use super::super::domain::Domain;
use super::super::proto::{
    GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto,
};
use super::super::tensor;
use super::coded::ChannelScales;
use super::document::Document;
use super::messages::{attribute, constant_of, initializer, standard_type};
use crate::error::Result;
use crate::ops::resolve_axis;
use crate::tensor::{DType, Tensor};

/// How many transposes may lie between weights and their layer.
const MAX_DETOUR: usize = 4;

/// A float32 constant with two axes or more.
pub(crate) struct Weight {
    pub name: String,
    pub usage: Usage,
}

impl Weight {
    pub(crate) fn is_direct(&self) -> bool {
        matches!(self.usage, Usage::Direct { .. })
    }
}

pub(crate) enum Usage {
    /// A layer computes with the values. Each position along `axis` is a filter or a table's row.
    Direct { axis: usize, products: Vec<Product> },
    /// Nothing reads the values but one quantizer.
    Latent(Quantizer),
}

/// A `Conv`, `Gemm` or `MatMul` node whose second input is the weights.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub(super) node: usize,
    /// How many axes of its output come after the channels.
    pub inner_axes: usize,
}

impl Product {
    pub(crate) fn is_dense(self) -> bool {
        self.inner_axes == 0
    }
}

pub(crate) struct Quantizer {
    /// A model that quantizes its one input in the same way, to float32.
    pub model: Vec<u8>,
    pub scales: ChannelScales,
}

impl Document {
    pub(crate) fn values(&self, weight: &Weight) -> Result<Tensor> {
        tensor::read(&self.constants[&weight.name], None, self.memory)
    }

    /// The weights of the main graph, in the order of their first use.
    pub(crate) fn weights(&self) -> Vec<Weight> {
        let mut seen = HashSet::new();
        let inputs = self.graph.node.iter().flat_map(|node| &node.input);
        let weight = |name: &String| {
            let tensor = self.constants.get(name).filter(|tensor| could_be_weights(tensor))?;
            Some(Weight { name: name.clone(), usage: self.usage(name, &tensor.dims)? })
        };
        inputs.filter(|&name| seen.insert(name)).filter_map(weight).collect()
    }

    /// The names of the weights that are constants in the body of a function, which is never edited.
    pub(crate) fn weights_in_functions(&self) -> Vec<&str> {
        let is_weights = |(name, tensor): &(&String, &TensorProto)| {
            !self.constants.contains_key(*name)
                && could_be_weights(tensor)
                && self.channel_axis(name, tensor.dims.len(), MAX_DETOUR).is_some()
        };
        let constants = self.expanded.iter().flat_map(|(nodes, _)| nodes).filter_map(constant_of);
        constants.filter(is_weights).map(|(name, _)| name.as_str()).collect()
    }

    /// The nodes that read a value, in the main graph or in a function that it is passed to, each with
    /// the position of the input.
    fn uses(&self, name: &str) -> impl Iterator<Item = (&NodeProto, usize)> {
        let (nodes, readers) = match &self.expanded {
            Some((nodes, readers)) => (nodes, readers),
            None => (&self.graph.node, &self.readers),
        };
        readers.get(name).into_iter().flatten().map(|&(node, position)| (&nodes[node], position))
    }

    fn usage(&self, name: &str, dims: &[i64]) -> Option<Usage> {
        if let [(node, 0)] = Vec::from_iter(self.uses(name))[..]
            && self.is_read_once(name)
            && !(self.survey.has_graph_in_function && self.is_passed_on(name, node))
            && let Some(quantizer) = self.quantizer(node, dims)
        {
            return Some(Usage::Latent(quantizer));
        }
        let (axis, mut products) = (self.channel_axis(name, dims.len(), MAX_DETOUR)?, Vec::new());
        self.find_products(name, [axis, dims.len()], MAX_DETOUR, &mut products);
        Some(Usage::Direct { axis, products })
    }

    /// Whether `user` gets a value that is read once through a call of a function.
    fn is_passed_on(&self, name: &str, user: &NodeProto) -> bool {
        let reader = &self.graph.node[self.readers[name][0].0];
        (&reader.domain, &reader.op_type) != (&user.domain, &user.op_type)
    }

    /// Lists the layers of the main graph whose filters lie along `axis` of a value of some `rank`.
    fn find_products(
        &self,
        name: &str,
        [axis, rank]: [usize; 2],
        detour: usize,
        found: &mut Vec<Product>,
    ) {
        for &(index, position) in self.readers.get(name).into_iter().flatten() {
            let node = &self.graph.node[index];
            let is_set = |name| attribute(node, name).is_some_and(|attribute| attribute.i != 0);
            let [output] = &node.output[..] else { continue };
            let filters = match (standard_type(node), position, rank) {
                ("Conv", 1, 3..) => 0,
                ("Gemm", 1, 2) if !is_set("transA") => usize::from(!is_set("transB")),
                ("MatMul", 1, 2) => 1,
                (operator @ ("Identity" | "Transpose"), 0, 2) if detour > 0 => {
                    let swaps = operator == "Transpose"
                        && attribute(node, "perm").is_none_or(|order| order.ints == [1, 0]);
                    self.find_products(
                        output,
                        [axis ^ usize::from(swaps), rank],
                        detour - 1,
                        found,
                    );
                    continue;
                }
                _ => continue,
            };
            found
                .extend((filters == axis).then_some(Product { node: index, inner_axes: rank - 2 }));
        }
    }

    /// The name of the value that `product` multiplies.
    pub(crate) fn input_of(&self, product: Product) -> &str {
        &self.graph.node[product.node].input[0]
    }

    /// What a dense `product` multiplies its sums by.
    pub(crate) fn factor_of(&self, product: Product) -> f32 {
        attribute(&self.graph.node[product.node], "alpha").map_or(1.0, |alpha| alpha.f)
    }

    /// A model of only `product`, with these weights and no bias.
    pub(crate) fn probe(&self, product: Product, weights: &Tensor) -> Vec<u8> {
        let (input, output) = (vec!["0".into(), "1".into()], vec!["sums".into()]);
        let node = vec![NodeProto { input, output, ..self.graph.node[product.node].clone() }];
        self.small_model(GraphProto {
            node,
            initializer: vec![initializer("1", weights)],
            ..GraphProto::default()
        })
    }

    /// Takes a graph whose nodes start from the value "0", and end in its output.
    fn small_model(&self, mut graph: GraphProto) -> Vec<u8> {
        let name = graph.node[graph.node.len() - 1].output[0].clone();
        graph.input.push(ValueInfoProto { name: "0".into(), declared: None });
        graph.output.push(ValueInfoProto { name, declared: None });
        let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: self.opset }];
        ModelProto {
            ir_version: Some(4),
            graph: Some(graph),
            opset_import,
            ..ModelProto::default()
        }
        .encode_to_vec()
    }

    /// The axis of the channels, according to the first layer that reads the value.
    fn channel_axis(&self, name: &str, rank: usize, detour: usize) -> Option<usize> {
        self.uses(name).find_map(|(node, position)| {
            let int = |name| attribute(node, name).map_or(0, |attribute| attribute.i);
            let onward = || self.channel_axis(node.output.first()?, rank, detour.checked_sub(1)?);
            match (standard_type(node), position) {
                ("Conv", 1) => Some(0),
                ("ConvTranspose", 1) | ("RNN" | "GRU" | "LSTM", 1 | 2) => Some(1),
                ("Gemm", 0) => Some(usize::from(int("transA") != 0)),
                ("Gemm", 1) => Some(usize::from(int("transB") == 0)),
                ("MatMul", 0 | 1) => Some(rank - 2 + position),
                ("Gather", 0) => resolve_axis(int("axis"), rank).ok(),
                ("Identity", 0) => onward(),
                ("Transpose", 0) => match attribute(node, "perm") {
                    Some(order) => resolve_axis(*order.ints.get(onward()?)?, rank).ok(),
                    None => Some(rank - 1 - onward()?),
                },
                _ => None,
            }
        })
    }

    /// `node` as a quantizer of weights of shape `dims`, if it is one with constant parameters.
    fn quantizer(&self, node: &NodeProto, dims: &[i64]) -> Option<Quantizer> {
        let mut node = node.clone();
        let is_linear = match (Domain::new(&node.domain)?, node.op_type.as_str()) {
            (Domain::Qonnx, "Quant" | "IntQuant" | "BipolarQuant" | "FloatQuant") => false,
            (Domain::Standard, "QuantizeLinear") => true,
            _ => return None,
        };
        let scale = self.constant(node.input.get(1)?)?;
        let axis = match scale.shape() {
            _ if scale.len() == 1 => 0,
            _ if is_linear => {
                resolve_axis(attribute(&node, "axis").map_or(1, |a| a.i), dims.len()).ok()?
            }
            shape => {
                let axis = shape.iter().position(|&size| size == scale.len())?;
                (dims.len() + axis).checked_sub(shape.len())?
            }
        };
        let values = match scale.dtype() {
            DType::F64 => scale.as_slice::<f64>().ok()?.iter().map(|&v| v as f32).collect(),
            _ => scale.as_slice::<f32>().ok()?.to_vec(),
        };
        if values.len() != 1 && values.len() as i64 != dims[axis] {
            return None;
        }

        // Names of its own keep the small model free of clashes.
        let mut graph = GraphProto::default();
        for (position, input) in node.input.iter_mut().enumerate().filter(|(_, n)| !n.is_empty()) {
            let name = position.to_string();
            if position > 0 {
                let parameter = self.constants.get(input)?.clone();
                graph.initializer.push(TensorProto { name: name.clone(), ..parameter });
            }
            *input = name;
        }
        node.output = vec!["quantized".into()];
        graph.node.push(node.clone());
        if is_linear {
            node.op_type = "DequantizeLinear".into();
            node.attribute.retain(|attribute| attribute.name == "axis");
            node.input[0] = std::mem::replace(&mut node.output[0], "dequantized".into());
            graph.node.push(node.clone());
        }
        Some(Quantizer { model: self.small_model(graph), scales: ChannelScales { axis, values } })
    }

    /// The name of the bias of `product`, if it is an initializer that can be changed in place.
    pub(super) fn own_bias(&self, product: Product) -> Option<&str> {
        let node = &self.graph.node[product.node];
        let name = node.input.get(2).filter(|name| self.is_read_once(name))?;
        let is_node = self.constant_nodes.contains(name);
        let is_unscaled = attribute(node, "beta").is_none_or(|beta| beta.f == 1.0);
        (is_unscaled && !is_node).then_some(name)
    }
}

fn could_be_weights(tensor: &TensorProto) -> bool {
    let is_float = tensor::dtype(tensor.data_type.into()).ok() == Some(DType::F32);
    is_float && tensor.dims.len() >= 2 && !tensor.dims.contains(&0)
}
