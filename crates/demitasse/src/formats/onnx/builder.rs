//! One ONNX node, as the function that imports it sees it.
//!
//! The builder notes which attributes and inputs that function asks for. Any other one might change
//! the result, so the node is then refused.

use std::cell::Cell;
use std::path::Path;

use super::narrow::Narrow;
use super::proto::{AttributeProto, GraphProto, NodeProto};
use super::small_floats::{self, SmallFloats};
use super::tensor;
use crate::error::{Result, bail, ensure};
use crate::formats::builder::{NodeBuilder, to_size};
use crate::graph::{Graph, Origin, Value};
use crate::ops::elementwise::SmallFloat;
use crate::ops::layers::{Padding, Window};
use crate::tensor::{DType, Shape, Tensor};

/// Adds the operators that a node stands for, and gives its first output.
pub(super) type Build = fn(&mut Builder) -> Result<Value>;

pub(super) type Builder<'a> = NodeBuilder<'a, OnnxNode<'a>>;

pub(super) struct OnnxNode<'a> {
    /// The version of the standard operators that the model imports.
    pub opset: i64,
    /// The type of the output, if the node is a quantizer to fewer bits than a byte, or of a lookup's
    /// table of such codes.
    pub narrow: Option<Narrow>,
    /// The model's file, beside which its external data may be.
    path: Option<&'a Path>,
    small_floats: &'a SmallFloats,
    proto: &'a NodeProto,
    attributes_read: Vec<Cell<bool>>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(
        graph: &'a mut Graph,
        proto: &'a NodeProto,
        opset: i64,
        path: Option<&'a Path>,
        narrow: Option<Narrow>,
        small_floats: &'a SmallFloats,
    ) -> Self {
        let attributes_read = vec![Cell::new(false); proto.attribute.len()];
        let source = OnnxNode { opset, narrow, path, small_floats, proto, attributes_read };
        Self::with_source(graph, origin(proto), &proto.input, source)
    }

    /// Imports the node, and names its outputs in the graph.
    pub(super) fn import(self, build: Build) -> Result<()> {
        let proto = self.proto;
        self.build_as(&proto.output, |node| {
            let first = build(node)?;
            let mut attributes = proto.attribute.iter().zip(&node.attributes_read);
            if let Some((unread, _)) = attributes.find(|(_, is_read)| !is_read.get()) {
                bail!(Unsupported, "attribute {:?} is not supported", unread.name);
            }
            Ok(first)
        })
    }
}

/// Inputs and outputs.
impl Builder<'_> {
    pub(super) fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    /// The number of inputs, with those that are left out.
    pub(super) fn listed_inputs(&self) -> usize {
        self.proto.input.len()
    }

    /// The rank of a constant, or of an input of the graph that declares it.
    pub(super) fn known_rank(&self, value: Value) -> Option<usize> {
        let declared =
            || self.graph.inputs.iter().find(|input| input.value == value)?.shape.as_ref();
        let known = self.graph.type_of(value).map(|known| known.shape.len());
        known.or_else(|| declared().map(Vec::len))
    }

    /// Fails if the node has any of these inputs, which are listed with their names.
    pub(super) fn refuse_inputs(&self, inputs: &[(usize, &str)]) -> Result<()> {
        match inputs.iter().find(|(index, _)| self.optional_input(*index).is_some()) {
            Some((index, name)) => bail!(Unsupported, "input {index}, {name}, is not supported"),
            None => Ok(()),
        }
    }

    /// Fails if the node names any of these outputs.
    pub(super) fn refuse_outputs(&self, indices: std::ops::Range<usize>) -> Result<()> {
        let mut outputs = self.proto.output.iter().enumerate();
        match outputs.find(|(index, name)| indices.contains(index) && !name.is_empty()) {
            Some((index, name)) => bail!(Unsupported, "output {index}, {name:?}, is not supported"),
            None => Ok(()),
        }
    }

    /// The type that an input has in the file, if that is a float of 16 or 8 bits.
    pub(super) fn small_input(&self, index: usize) -> Option<SmallFloat> {
        self.small_floats.get(self.proto.input.get(index)?)
    }

    /// The same for the first output.
    pub(super) fn small_output(&self) -> Option<SmallFloat> {
        self.small_floats.get(self.proto.output.first()?)
    }

    /// A list of integers that older opsets hold in the attribute `name`, and newer ones in an input.
    pub(super) fn ints_or_input(&mut self, name: &str, index: usize) -> Result<Option<Value>> {
        match self.optional_input(index) {
            Some(input) => Ok(Some(input)),
            None => Ok(self.ints(name)?.map(|ints| self.constant(Tensor::vector(ints.to_vec())))),
        }
    }
}

/// Attributes. Each getter gives `None` if the node lacks the attribute.
impl<'a> Builder<'a> {
    pub(super) fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.typed(name, AttributeProto::INT, "an integer")?.map(|found| found.i))
    }

    /// An integer that is 0 or 1.
    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>> {
        match self.int(name)? {
            Some(other @ (..0 | 2..)) => {
                bail!(Value, "attribute {name:?} is {other}, but must be 0 or 1")
            }
            flag => Ok(flag.map(|flag| flag == 1)),
        }
    }

    /// An integer that is not negative.
    pub(super) fn size(&self, name: &str) -> Result<Option<usize>> {
        self.int(name)?.map(|size| to_size(name, size)).transpose()
    }

    /// A float. Python writers turn a whole number into an integer attribute, so that serves too.
    pub(super) fn float(&self, name: &str) -> Result<Option<f32>> {
        match self.attribute(name) {
            Some(found) if found.kind == AttributeProto::INT => Ok(Some(found.i as f32)),
            _ => Ok(self.typed(name, AttributeProto::FLOAT, "a float")?.map(|found| found.f)),
        }
    }

    pub(super) fn string(&self, name: &str) -> Result<Option<&'a str>> {
        let found = self.typed(name, AttributeProto::STRING, "a string")?;
        match found.map(|found| str::from_utf8(&found.s)).transpose() {
            Ok(text) => Ok(text),
            Err(_) => bail!(Format, "attribute {name:?} is not UTF-8"),
        }
    }

    pub(super) fn strings(&self, name: &str) -> Result<Option<Vec<&'a str>>> {
        let found = self.typed(name, AttributeProto::STRINGS, "a list of strings")?;
        let texts = found.map(|found| found.strings.iter().map(|s| str::from_utf8(s)).collect());
        match texts.transpose() {
            Ok(texts) => Ok(texts),
            Err(_) => bail!(Format, "attribute {name:?} is not UTF-8"),
        }
    }

    /// A string that names one of `choices`. The first is the default.
    pub(super) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.string(name)?.unwrap_or(choices[0].0);
        match choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(given)) {
            Some(&(_, choice)) => Ok(choice),
            None => {
                let names: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
                bail!(Unsupported, "attribute {name:?} is {given:?}, but must be one of {names:?}")
            }
        }
    }

    pub(super) fn ints(&self, name: &str) -> Result<Option<&'a [i64]>> {
        let found = self.typed(name, AttributeProto::INTS, "a list of integers")?;
        Ok(found.map(|found| found.ints.as_slice()))
    }

    /// A list of integers that are not negative.
    pub(super) fn sizes(&self, name: &str) -> Result<Option<Shape>> {
        let sizes = |ints: &[i64]| ints.iter().map(|&size| to_size(name, size)).collect();
        self.ints(name)?.map(sizes).transpose()
    }

    pub(super) fn floats(&self, name: &str) -> Result<Option<&'a [f32]>> {
        let found = self.typed(name, AttributeProto::FLOATS, "a list of floats")?;
        Ok(found.map(|found| found.floats.as_slice()))
    }

    /// An integer that stands for an element type. A float of 16 or 8 bits is float32 here.
    pub(super) fn dtype(&self, name: &str) -> Result<Option<DType>> {
        let computed = |code| {
            small_floats::format(code).map_or_else(|| tensor::dtype(code), |_| Ok(DType::F32))
        };
        self.int(name)?.map(computed).transpose()
    }

    pub(super) fn body(&self, name: &str) -> Result<Option<&'a GraphProto>> {
        Ok(self.typed(name, AttributeProto::GRAPH, "a graph")?.and_then(|found| found.g.as_deref()))
    }

    /// A dense or a sparse tensor.
    pub(super) fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let read = |found: &AttributeProto| match (found.kind, &found.t, &found.sparse_tensor) {
            (AttributeProto::TENSOR, Some(dense), _) => {
                tensor::read_wide(dense, self.path, self.graph.memory)
            }
            (AttributeProto::SPARSE_TENSOR, _, Some(sparse)) => {
                tensor::read_sparse(sparse, self.path, self.graph.memory)
            }
            _ => bail!(Format, "attribute {name:?} must be a tensor"),
        };
        self.attribute(name).map(read).transpose()
    }

    /// Accepts an integer only at its default.
    pub(super) fn require_default(&self, name: &str, default: i64) -> Result<()> {
        let given = self.int(name)?.unwrap_or(default);
        ensure!(
            given == default,
            Unsupported,
            "attribute {name:?} is {given}, but must be {default}"
        );
        Ok(())
    }

    /// Accepts attributes that cannot change the result.
    pub(super) fn ignore(&self, names: &[&str]) {
        for name in names {
            self.attribute(name);
        }
    }

    /// The window that `strides`, `dilations`, `pads`, `auto_pad` and `ceil_mode` describe.
    pub(super) fn window(&self) -> Result<Window> {
        let pads = self.sizes("pads")?.unwrap_or_default();
        let auto_pad = self.string("auto_pad")?.filter(|&mode| !matches!(mode, "" | "NOTSET"));
        let padding = match auto_pad {
            None => Padding::Explicit(pads),
            Some(mode) if pads.iter().any(|&pad| pad != 0) => {
                bail!(Value, "pads is {pads:?} and auto_pad is {mode:?}, but only one may be set")
            }
            Some("VALID") => Padding::default(),
            Some("SAME_UPPER") => Padding::Same { odd_goes_first: false },
            Some("SAME_LOWER") => Padding::Same { odd_goes_first: true },
            Some(mode) => bail!(
                Unsupported,
                "auto_pad is {mode:?}, but must be NOTSET, VALID, SAME_UPPER or SAME_LOWER"
            ),
        };
        Ok(Window {
            strides: self.sizes("strides")?.unwrap_or_default(),
            dilations: self.sizes("dilations")?.unwrap_or_default(),
            padding,
            rounds_up: self.flag("ceil_mode")?.unwrap_or(false),
            serves_1d: false,
        })
    }

    fn typed(&self, name: &str, kind: i32, rule: &str) -> Result<Option<&'a AttributeProto>> {
        let found = self.attribute(name);
        let is_of_kind = found.is_none_or(|found| found.kind == kind);
        ensure!(is_of_kind, Format, "attribute {name:?} must be {rule}");
        Ok(found)
    }

    fn attribute(&self, name: &str) -> Option<&'a AttributeProto> {
        let index = self.proto.attribute.iter().position(|attribute| attribute.name == name)?;
        self.attributes_read[index].set(true);
        Some(&self.proto.attribute[index])
    }
}

/// An unnamed node takes the name of its first output.
pub(super) fn origin(node: &NodeProto) -> Origin {
    let name = std::iter::once(&node.name).chain(&node.output).find(|name| !name.is_empty());
    Origin { name: name.cloned().unwrap_or_default(), operator: node.op_type.clone() }
}

/// An operator's name, with its domain unless that is the default.
pub(super) fn label(node: &NodeProto) -> String {
    match node.domain.as_str() {
        "" => node.op_type.escape_debug().to_string(),
        domain => format!("{}.{}", domain.escape_debug(), node.op_type.escape_debug()),
    }
}
