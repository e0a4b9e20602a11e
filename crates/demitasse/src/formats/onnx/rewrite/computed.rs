//! Weights that the file computes from constants, as a binary network takes the signs of its own.

use std::collections::{BTreeSet, HashMap};

use super::super::proto::{GraphProto, NodeProto, TensorProto};
use super::messages::standard_type;
use super::{Document, Editor};
use crate::error::Result;
use crate::tensor::Tensor;

/// The most nodes that are followed back from one layer.
const MAX_NODES: usize = 64;

pub(crate) struct Computed {
    /// That of the value which the layer reads.
    name: String,
    /// A model with no inputs, which gives that value.
    pub model: Vec<u8>,
    nodes: BTreeSet<usize>,
}

impl Document {
    /// The weights that come from a `Sign`, and with `decoded` those of convolutions that come from
    /// codes without scales, as fine-tuning leaves them.
    pub(crate) fn computed_weights(&self, decoded: bool) -> Vec<Computed> {
        let outputs = self
            .graph
            .node
            .iter()
            .enumerate()
            .flat_map(|(index, node)| node.output.iter().map(move |name| (&**name, index)));
        let producers: HashMap<&str, usize> = outputs.collect();
        let mut seen = BTreeSet::new();
        let of_layer = |layer: &NodeProto| {
            let (kind @ ("Conv" | "ConvTranspose" | "Gemm" | "MatMul"), Some(name)) =
                (standard_type(layer), layer.input.get(1))
            else {
                return None;
            };
            let nodes = self.ancestors(name, &producers)?;
            let has =
                |wanted: &str| nodes.iter().any(|&node| self.graph.node[node].op_type == wanted);
            let is_wanted =
                has("Sign") || decoded && kind == "Conv" && has("Gather") && !has("Mul");
            (is_wanted && seen.insert(name.clone())).then(|| Computed {
                name: name.clone(),
                model: self.model_of(&nodes, name),
                nodes,
            })
        };
        self.graph.node.iter().filter_map(of_layer).collect()
    }

    /// The nodes that compute a value, if those start from fixed constants and are plain arithmetic.
    fn ancestors(&self, name: &str, producers: &HashMap<&str, usize>) -> Option<BTreeSet<usize>> {
        let (mut pending, mut nodes) = (vec![name], BTreeSet::new());
        while let Some(name) = pending.pop() {
            if name.is_empty() || self.constants.contains_key(name) {
                continue;
            }
            let node = &self.graph.node[*producers.get(name)?];
            let kind = standard_type(node);
            let is_plain = !kind.is_empty()
                && !["Quantize", "Random", "Bernoulli", "Multinomial", "Dropout"]
                    .iter()
                    .any(|part| kind.contains(part))
                && node.attribute.iter().all(|attribute| attribute.g.is_none());
            if !is_plain || node.output.len() > 1 || nodes.len() >= MAX_NODES {
                return None;
            }
            if nodes.insert(producers[name]) {
                pending.extend(node.input.iter().map(String::as_str));
            }
        }
        Some(nodes)
    }

    fn model_of(&self, nodes: &BTreeSet<usize>, output: &str) -> Vec<u8> {
        let node = Vec::from_iter(nodes.iter().map(|&node| self.graph.node[node].clone()));
        let names: BTreeSet<&String> = node.iter().flat_map(|node| &node.input).collect();
        let constant = |name: &String| {
            Some(TensorProto { name: name.clone(), ..self.constants.get(name)?.clone() })
        };
        let initializer = names.into_iter().filter_map(constant).collect();
        self.small_model(GraphProto { node, initializer, ..GraphProto::default() }, None, output)
    }

    /// The document with these values as constants, and without whatever only they were computed from. Also
    /// gives the names of the inputs that this removes.
    pub(crate) fn with_constants(
        self,
        values: &[(Computed, Tensor)],
    ) -> Result<(Self, Vec<String>)> {
        let (mut editor, mut reads) = (Editor::new(&self), self.survey.reads.clone());
        let candidates: BTreeSet<usize> =
            values.iter().flat_map(|(computed, _)| &computed.nodes).copied().collect();
        for (computed, tensor) in values {
            editor.define(&computed.name, tensor);
            reads.insert(computed.name.clone(), 0);
        }
        let mut gone = Vec::new();
        while let unread @ [_, ..] = &Vec::from_iter(candidates.iter().copied().filter(|node| {
            !editor.removed_nodes.contains(node) && reads[&self.graph.node[*node].output[0]] == 0
        }))[..]
        {
            for name in unread.iter().flat_map(|&node| &self.graph.node[node].input) {
                let count = reads.entry(name.clone()).or_default();
                *count = count.saturating_sub(1);
                if *count == 0
                    && self.constants.contains_key(name)
                    && editor.removed_constants.insert(name.clone())
                {
                    gone.extend(self.is_replaceable(name).then(|| name.clone()));
                }
            }
            editor.removed_nodes.extend(unread);
        }
        let bytes = editor.finish()?;
        Ok((self.with_bytes(bytes)?, gone))
    }
}
