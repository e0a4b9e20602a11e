//! Which constants are weights, judged by the nodes that read them.

use std::collections::HashSet;

use prost::Message;

use super::super::domain::Domain;
use super::super::proto::{
    GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto,
};
use super::super::{bodies, tensor};
use super::coded::ChannelScales;
use super::document::Document;
use super::messages::{
    attribute, constant_of, could_be_weights, float_type, initializer, runtime_type, standard_type,
};
use crate::error::Result;
use crate::ops::resolve_axis;
use crate::tensor::{DType, Tensor};

/// How many transposes may lie between weights and their layer.
const MAX_DETOUR: usize = 4;

/// A constant of floats with two axes or more.
pub(crate) struct Weight {
    pub name: String,
    /// Float32, float16 or bfloat16.
    pub dtype: DType,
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

/// A node of the main graph that multiplies its first input by the weights, its second.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Product {
    pub(super) node: usize,
    /// How many axes of its output come after the channels.
    pub inner_axes: usize,
    /// The type of its weights.
    pub(super) dtype: DType,
    /// Whether it does more with its sums than add a bias.
    pub(super) is_fused: bool,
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
    /// As float32.
    pub(crate) fn values(&self, weight: &Weight) -> Result<Tensor> {
        tensor::read_wide(&self.constants[&weight.name], None, self.memory)
    }

    /// The weights among the main graph's constants, in the order of their first use.
    pub(crate) fn weights(&self) -> Vec<Weight> {
        let mut seen = HashSet::new();
        let weight = |name: &String| {
            let tensor = self.constants.get(name).filter(|tensor| could_be_weights(tensor))?;
            let dtype = float_type(tensor)?;
            Some(Weight {
                name: name.clone(),
                dtype,
                usage: self.usage(name, dtype, &tensor.dims)?,
            })
        };
        self.all_nodes()
            .iter()
            .flat_map(|node| &node.input)
            .filter(|&name| seen.insert(name))
            .filter_map(weight)
            .collect()
    }

    /// The names of the weights that are constants in the body of a function, which is never edited.
    pub(crate) fn weights_in_functions(&self) -> Vec<&str> {
        let is_weights = |(name, tensor): &(&String, &TensorProto)| {
            !self.constants.contains_key(*name)
                && !name.contains(bodies::MARK)
                && could_be_weights(tensor)
                && self.channel_axis(name, tensor.dims.len(), MAX_DETOUR).is_some()
        };
        let constants = self.expanded.iter().flat_map(|(nodes, _)| nodes).filter_map(constant_of);
        constants.filter(is_weights).map(|(name, _)| name.as_str()).collect()
    }

    /// The nodes that read a value, in the main graph, a body or a function that it is passed to, each with
    /// the position of the input.
    pub(super) fn uses(&self, name: &str) -> impl Iterator<Item = (&NodeProto, usize)> {
        let (nodes, readers) = match &self.expanded {
            Some((nodes, readers)) => (nodes, readers),
            None => (&self.graph.node, &self.readers),
        };
        readers.get(name).into_iter().flatten().map(|&(node, position)| (&nodes[node], position))
    }

    fn usage(&self, name: &str, dtype: DType, dims: &[i64]) -> Option<Usage> {
        if let [(node, 0)] = Vec::from_iter(self.uses(name))[..]
            && dtype == DType::F32
            && self.is_read_once(name)
            && self.readers.contains_key(name)
            && !(self.survey.has_graph_in_function && self.is_passed_on(name, node))
            && let Some(quantizer) = self.quantizer(node, dims)
        {
            return Some(Usage::Latent(quantizer));
        }
        let (axis, mut products) = (self.channel_axis(name, dims.len(), MAX_DETOUR)?, Vec::new());
        self.find_products((name, dtype), [axis, dims.len()], MAX_DETOUR, &mut products);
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
        (name, dtype): (&str, DType),
        [axis, rank]: [usize; 2],
        detour: usize,
        found: &mut Vec<Product>,
    ) {
        for &(index, position) in self.readers.get(name).into_iter().flatten() {
            let node = &self.graph.node[index];
            let is_set = |name| attribute(node, name).is_some_and(|attribute| attribute.i != 0);
            let [output, ..] = &node.output[..] else { continue };
            let is_fused = runtime_type(node) == "Attention";
            let filters = match (standard_type(node), position, rank) {
                ("Conv", 1, 3..) => 0,
                ("Gemm", 1, 2) if !is_set("transA") => usize::from(!is_set("transB")),
                ("MatMul", 1, 2) => 1,
                (_, 1, 2) if is_fused => 1,
                (operator @ ("Identity" | "Transpose"), 0, 2) if detour > 0 => {
                    let swaps = operator == "Transpose"
                        && attribute(node, "perm").is_none_or(|order| order.ints == [1, 0]);
                    self.find_products(
                        (output, dtype),
                        [axis ^ usize::from(swaps), rank],
                        detour - 1,
                        found,
                    );
                    continue;
                }
                _ => continue,
            };
            found.extend((filters == axis).then_some(Product {
                node: index,
                inner_axes: rank - 2,
                dtype,
                is_fused,
            }));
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

    /// Into how many groups a convolution's channels are split.
    pub(crate) fn groups_of(&self, product: Product) -> usize {
        attribute(&self.graph.node[product.node], "group")
            .map_or(1, |group| group.i.max(1) as usize)
    }

    /// Whether a convolution's windows are neighbours, and have no gaps.
    pub(crate) fn has_dense_windows(&self, product: Product) -> bool {
        let are_ones = |name| {
            attribute(&self.graph.node[product.node], name)
                .is_none_or(|list| list.ints.iter().all(|&each| each == 1))
        };
        are_ones("strides") && are_ones("dilations")
    }

    /// A model of only `product`, with these weights and no bias.
    pub(crate) fn probe(&self, product: Product, weights: &Tensor) -> Vec<u8> {
        let (input, output) = (vec!["0".into(), "1".into()], vec!["sums".into()]);
        let node = vec![NodeProto { input, output, ..self.graph.node[product.node].clone() }];
        let graph = GraphProto {
            node,
            initializer: vec![initializer("1", weights)],
            ..GraphProto::default()
        };
        self.small_model(graph, Some("0"), "sums")
    }

    /// A model of a graph's nodes and constants, with any `input` and one `output`.
    pub(super) fn small_model(
        &self,
        mut graph: GraphProto,
        input: Option<&str>,
        output: &str,
    ) -> Vec<u8> {
        let terminal = |name: &str| ValueInfoProto { name: name.into(), declared: None };
        (graph.input, graph.output) =
            (input.map(terminal).into_iter().collect(), vec![terminal(output)]);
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
            let kind = match runtime_type(node) {
                "Attention" if position == 1 => "MatMul",
                "EmbedLayerNormalization" => return (2..=4).contains(&position).then_some(0),
                "FusedConv" => "Conv",
                "FusedGemm" => "Gemm",
                "FusedMatMul" if position == 1 => {
                    return Some(rank - 1 - usize::from(int("transB") != 0));
                }
                _ => standard_type(node),
            };
            match (kind, position) {
                ("Conv", 1) => Some(0),
                ("ConvTranspose", 1) | ("RNN" | "GRU" | "LSTM", 1 | 2) => Some(1),
                ("Gemm", 0) => Some(usize::from(int("transA") != 0)),
                ("Gemm", 1) => Some(usize::from(int("transB") == 0)),
                ("MatMul", 0 | 1) => Some(rank - 2 + position),
                ("Gather", 0) => resolve_axis(int("axis"), rank).ok(),
                ("Cast" | "Identity", 0) => onward(),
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
        Some(Quantizer {
            model: self.small_model(graph, Some("0"), &node.output[0]),
            scales: ChannelScales { axis, values },
        })
    }

    /// The name of the bias of `product`, if it is an initializer that can be changed in place.
    pub(super) fn own_bias(&self, product: Product) -> Option<&str> {
        let node = &self.graph.node[product.node];
        let name = node.input.get(2).filter(|name| self.is_read_once(name))?;
        let is_node = self.constant_nodes.contains(name);
        let is_unscaled = attribute(node, "beta").is_none_or(|beta| beta.f == 1.0);
        (is_unscaled && !is_node && self.constants.contains_key(name) && !self.is_replaceable(name))
            .then_some(name)
    }
}
