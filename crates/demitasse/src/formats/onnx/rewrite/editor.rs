//! Changes to the main graph of a [`Document`], and the copy that has them.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use prost::Message;

use super::super::builder::origin;
use super::super::proto::{
    AnnotationEntry, AttributeProto, DimensionProto, NodeProto, StringStringEntryProto,
    TensorProto, TensorShapeProto, TensorTypeProto, TypeProto, ValueInfoProto,
};
use super::super::{annotation, tensor};
use super::messages::{constant_of, float_tensor, initializer, with_data};
use super::wire::{self, tag};
use super::{Document, Product};
use crate::error::Result;
use crate::tensor::{Shape, Tensor};

pub(crate) struct Editor<'a> {
    pub(super) document: &'a Document,
    /// By the width of a part of the codes, and its place in them.
    pub(super) unpacking_tables: HashMap<[usize; 2], String>,
    new_names: HashSet<String>,
    initializers: Vec<TensorProto>,
    first_nodes: Vec<NodeProto>,
    /// By the index of a node: an `Add` that takes over its output.
    additions: HashMap<usize, NodeProto>,
    /// By the index of a node: what goes before it.
    pub(super) insertions: HashMap<usize, Vec<NodeProto>>,
    /// By the index of a node and the position of an input: the value that it reads instead.
    pub(super) redirections: HashMap<(usize, usize), String>,
    pub(super) metadata: Vec<StringStringEntryProto>,
    /// The nodes that must not round their inputs, though others may.
    pub(super) exact_nodes: Vec<usize>,
    /// The nodes whose input has a factor for each channel.
    pub(super) scaled_nodes: HashSet<usize>,
    pub(super) removed_constants: HashSet<String>,
    pub(super) removed_nodes: HashSet<usize>,
    changed_initializers: HashMap<&'a str, Tensor>,
}

impl<'a> Editor<'a> {
    pub(crate) fn new(document: &'a Document) -> Self {
        Self {
            document,
            unpacking_tables: HashMap::new(),
            new_names: HashSet::new(),
            initializers: Vec::new(),
            first_nodes: Vec::new(),
            additions: HashMap::new(),
            insertions: HashMap::new(),
            redirections: HashMap::new(),
            metadata: Vec::new(),
            exact_nodes: Vec::new(),
            scaled_nodes: HashSet::new(),
            removed_constants: HashSet::new(),
            removed_nodes: HashSet::new(),
            changed_initializers: HashMap::new(),
        }
    }

    /// Adds `shifts` to the sums of `product`, within its bias if possible. A fused node has no other way.
    pub(crate) fn shift(&mut self, product: Product, shifts: &[f32]) -> Result<()> {
        let document = self.document;
        if let Some(name) = document.own_bias(product)
            && let Ok(bias) = tensor::read_wide(&document.constants[name], None, document.memory)
            && bias.shape() == [shifts.len()]
        {
            let sums = Vec::from_iter(
                bias.as_slice::<f32>()?.iter().zip(shifts).map(|(bias, shift)| bias + shift),
            );
            self.changed_initializers
                .insert(name, float_tensor(&[sums.len()], sums, product.dtype)?);
            return Ok(());
        }
        if product.is_fused {
            return Ok(());
        }
        let output = &document.graph.node[product.node].output[0];
        let mut shape = Shape::from_elem(1, 1 + product.inner_axes);
        shape[0] = shifts.len();
        let shifts = self.constant(
            output,
            "correction",
            &float_tensor(&shape, shifts.to_vec(), product.dtype)?,
        );
        let input = vec![self.new_name(output, "uncorrected"), shifts];
        let (op_type, output) = ("Add".into(), vec![output.clone()]);
        self.additions.insert(product.node, NodeProto { input, output, op_type, ..<_>::default() });
        Ok(())
    }

    /// Adds an initializer, and gives its name.
    pub(super) fn constant(&mut self, owner: &str, part: &str, values: &Tensor) -> String {
        let name = self.new_name(owner, part);
        self.initializers.push(initializer(&name, values));
        name
    }

    /// Adds an initializer with the name of a value whose node is removed.
    pub(super) fn define(&mut self, name: &str, values: &Tensor) {
        self.initializers.push(initializer(name, values));
    }

    /// Adds a node in front of the file's own, and gives the name of its output.
    pub(super) fn prepend(
        &mut self,
        owner: &str,
        part: &str,
        operator: &str,
        inputs: impl Into<Vec<String>>,
        attributes: impl Into<Vec<AttributeProto>>,
    ) -> String {
        let name = self.new_name(owner, part);
        self.first_nodes.push(NodeProto {
            input: inputs.into(),
            output: vec![name.clone()],
            op_type: operator.into(),
            attribute: attributes.into(),
            ..NodeProto::default()
        });
        name
    }

    /// Removes the constant `name`, and gives its name to `value`, an output of [`Self::prepend`].
    pub(super) fn substitute(&mut self, name: &str, value: &str) {
        let mut outputs = self.first_nodes.iter_mut().rev().flat_map(|node| &mut node.output);
        *outputs.find(|output| *output == value).expect("the value was prepended") = name.into();
        self.removed_constants.insert(name.into());
    }

    pub(super) fn new_name(&mut self, owner: &str, part: &str) -> String {
        let mut name = format!("{owner}.{part}");
        while self.document.survey.reads.contains_key(&name) || self.new_names.contains(&name) {
            name.push('_');
        }
        self.new_names.insert(name.clone());
        name
    }

    /// The contents of the edited file.
    pub(crate) fn finish(mut self) -> Result<Vec<u8>> {
        // A node with no name is known by its output, which a correction may have changed.
        let name_of =
            |&index: &usize| match (&self.document.graph.node[index], self.additions.get(&index)) {
                (node, Some(addition)) if node.name.is_empty() => addition.input[0].clone(),
                (node, _) => origin(node).name,
            };
        let exceptions = Vec::from_iter(self.exact_nodes.iter().map(name_of));
        self.metadata.extend(annotation::exceptions(&exceptions));
        let fields = wire::fields(&self.document.bytes)?;
        let mut graph = Some(self.graph(wire::merged(&fields, tag::MODEL_GRAPH)?)?);
        let mut model = Vec::new();
        for field in &fields {
            if let (tag::MODEL_METADATA, Some(entry)) = (field.tag, field.body)
                && let old = AnnotationEntry::decode(entry).map_err(wire::damaged)?
                && let Some(new) = self.metadata.iter_mut().find(|new| old.key == new.key)
            {
                annotation::merge(new, &old.value);
            } else if field.tag != tag::MODEL_GRAPH {
                model.extend_from_slice(field.whole);
            } else if let Some(graph) = graph.take() {
                wire::put(&mut model, field.tag, &graph);
            }
        }
        wire::put_all(&mut model, tag::MODEL_METADATA, &self.metadata);
        Ok(model)
    }

    fn graph(&self, fields: Vec<wire::Field>) -> Result<Vec<u8>> {
        let parsed = &self.document.graph;
        let (mut nodes, mut inputs) = (parsed.node.iter().enumerate(), parsed.input.iter());
        let mut initializers = parsed.initializer.iter();
        let is_removed = |name: &String| self.removed_constants.contains(name);

        let mut graph = Vec::new();
        wire::put_all(&mut graph, tag::GRAPH_NODE, &self.first_nodes);
        for field in fields {
            const PARSED: &str = "the same fields were parsed";
            let body = field.body.unwrap_or_default();
            match field.tag {
                tag::GRAPH_NODE => {
                    let (index, node) = nodes.next().expect(PARSED);
                    if !constant_of(node).is_some_and(|(name, _)| is_removed(name))
                        && !self.removed_nodes.contains(&index)
                    {
                        self.put_node(&mut graph, (index, node), body)?;
                    }
                }
                tag::GRAPH_INITIALIZER => {
                    let name = &initializers.next().expect(PARSED).name;
                    if let Some(values) = self.changed_initializers.get(name.as_str()) {
                        wire::put(&mut graph, field.tag, &with_data(body, values)?);
                    } else if !is_removed(name) {
                        graph.extend_from_slice(field.whole);
                    }
                }
                tag::GRAPH_INPUT if is_removed(&inputs.next().expect(PARSED).name) => {}
                _ => graph.extend_from_slice(field.whole),
            }
        }
        wire::put_all(&mut graph, tag::GRAPH_INITIALIZER, &self.initializers);
        if self.document.lists_initializers {
            let inputs = Vec::from_iter(self.initializers.iter().map(declaration));
            wire::put_all(&mut graph, tag::GRAPH_INPUT, &inputs);
        }
        Ok(graph)
    }

    /// Writes one of the file's nodes, whose bytes are `body`, with the new nodes around it.
    fn put_node(
        &self,
        graph: &mut Vec<u8>,
        (index, node): (usize, &NodeProto),
        body: &[u8],
    ) -> Result<()> {
        let (mut body, addition) = (Cow::Borrowed(body), self.additions.get(&index));
        let redirection = |position: usize| self.redirections.get(&(index, position));
        if (0..node.input.len()).any(|position| redirection(position).is_some()) {
            let inputs = node.input.iter().enumerate();
            let inputs = inputs.map(|(position, name)| redirection(position).unwrap_or(name));
            body = wire::replace(&body, &[], tag::NODE_INPUT, inputs)?.into();
        }
        if let Some(add) = addition {
            body = wire::replace(&body, &[], tag::NODE_OUTPUT, &add.input[..1])?.into();
        }
        wire::put_all(graph, tag::GRAPH_NODE, self.insertions.get(&index).into_iter().flatten());
        wire::put(graph, tag::GRAPH_NODE, &body);
        wire::put_all(graph, tag::GRAPH_NODE, addition);
        Ok(())
    }
}

fn declaration(tensor: &TensorProto) -> ValueInfoProto {
    let dim = tensor
        .dims
        .iter()
        .map(|&dim_value| DimensionProto { dim_value, ..Default::default() })
        .collect();
    let shape = Some(TensorShapeProto { dim });
    let tensor_type = Some(TensorTypeProto { elem_type: tensor.data_type, shape });
    ValueInfoProto { name: tensor.name.clone(), declared: Some(TypeProto { tensor_type }) }
}
