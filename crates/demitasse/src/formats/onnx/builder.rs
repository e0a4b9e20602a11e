//! One ONNX node, as the function that imports it sees it.
//!
//! The builder notes which attributes and inputs that function asks for. Any other one might change
//! the result, so the node is then refused.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;

use super::proto::{AttributeProto, NodeProto};
use super::tensor;
use crate::error::{Error, Result, bail, ensure};
use crate::graph::{Graph, Origin, Value};
use crate::ops::layers::{Padding, Window};
use crate::ops::shape::Transpose;
use crate::ops::{List, Operator};
use crate::tensor::{DType, Shape, Tensor};

/// Adds the operators that a node stands for, and gives its first output.
pub(super) type Build = fn(&mut Builder) -> Result<Value>;

pub(super) struct Builder<'a> {
    pub graph: &'a mut Graph,
    pub origin: Arc<Origin>,
    /// The version of the standard operators that the model imports.
    pub opset: i64,
    folder: Option<&'a Path>,
    proto: &'a NodeProto,
    inputs: List<Option<Value>>,
    inputs_read: Cell<usize>,
    attributes_read: Vec<Cell<bool>>,
    later_outputs: List<Value>,
    /// Whether the graph refused an operator, in which case the error already names the node.
    graph_refused: bool,
}

impl<'a> Builder<'a> {
    pub(super) fn new(
        graph: &'a mut Graph,
        proto: &'a NodeProto,
        opset: i64,
        folder: Option<&'a Path>,
    ) -> Self {
        Self {
            inputs: proto.input.iter().map(|name| graph.names.get(name).copied()).collect(),
            graph,
            origin: Arc::new(origin(proto)),
            opset,
            folder,
            proto,
            inputs_read: Cell::new(0),
            attributes_read: vec![Cell::new(false); proto.attribute.len()],
            later_outputs: List::new(),
            graph_refused: false,
        }
    }

    /// Imports the node, and names its outputs in the graph.
    pub(super) fn import(mut self, build: Build) -> Result<()> {
        let imported = build(&mut self).and_then(|first| self.finish(first));
        imported
            .map_err(|error| if self.graph_refused { error } else { error.within(&self.origin) })
    }

    fn finish(&mut self, first: Value) -> Result<()> {
        let mut attributes = self.proto.attribute.iter().zip(&self.attributes_read);
        if let Some((unread, _)) = attributes.find(|(_, is_read)| !is_read.get()) {
            bail!(Unsupported, "attribute {:?} is not supported", unread.name);
        }
        let (given, read) = (self.input_count(), self.inputs_read.get());
        ensure!(
            given <= read,
            Value,
            "the number of inputs is {given}, but must be at most {read}"
        );
        self.later_outputs.insert(0, first);
        for (index, name) in self.proto.output.iter().enumerate() {
            match self.later_outputs.get(index) {
                _ if name.is_empty() => {}
                Some(&value) => drop(self.graph.names.insert(name.clone(), value)),
                None => bail!(Unsupported, "output {index}, {name:?}, is not supported"),
            }
        }
        Ok(())
    }
}

/// Inputs and outputs.
impl Builder<'_> {
    /// The number of inputs, up to the last one that is not left out.
    pub(super) fn input_count(&self) -> usize {
        self.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1)
    }

    pub(super) fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    pub(super) fn optional_input(&self, index: usize) -> Option<Value> {
        self.inputs_read.set(self.inputs_read.get().max(index + 1));
        self.inputs.get(index).copied().flatten()
    }

    pub(super) fn input(&self, index: usize) -> Result<Value> {
        match self.optional_input(index) {
            Some(value) => Ok(value),
            None => bail!(Value, "input {index} is missing"),
        }
    }

    /// Every input. None may be left out but at the end.
    pub(super) fn inputs(&self) -> Result<List<Value>> {
        (0..self.input_count()).map(|index| self.input(index)).collect()
    }

    /// An optional input, with a constant in its place if it is left out.
    pub(super) fn input_or(&mut self, index: usize, default: Tensor) -> Value {
        self.optional_input(index).unwrap_or_else(|| self.constant(default))
    }

    /// A list of integers that older opsets hold in the attribute `name`, and newer ones in an input.
    pub(super) fn ints_or_input(&mut self, name: &str, index: usize) -> Result<Option<Value>> {
        match self.optional_input(index) {
            Some(input) => Ok(Some(input)),
            None => Ok(self.ints(name)?.map(|ints| self.constant(Tensor::vector(ints.to_vec())))),
        }
    }

    pub(super) fn constant(&mut self, tensor: Tensor) -> Value {
        self.graph.add_constant(tensor)
    }

    /// Appends an operator with one output.
    pub(super) fn add(&mut self, op: impl Operator, inputs: &[Value]) -> Result<Value> {
        Ok(self.add_several(op, inputs, 1)?[0])
    }

    /// Appends an operator with `count` outputs.
    pub(super) fn add_several(
        &mut self,
        op: impl Operator,
        inputs: &[Value],
        count: usize,
    ) -> Result<List<Value>> {
        let outputs = self.graph.add_node(&self.origin, Arc::new(op), inputs, count);
        self.graph_refused = outputs.is_err();
        outputs
    }

    /// Appends an operator that takes the node's inputs as they are.
    pub(super) fn apply(&mut self, op: impl Operator) -> Result<Value> {
        self.add(op, &self.inputs()?)
    }

    /// The result of a [`Build`] that has several outputs.
    pub(super) fn outputs(&mut self, outputs: &[Value]) -> Result<Value> {
        self.later_outputs = outputs[1..].into();
        Ok(outputs[0])
    }

    /// Imports a node whose first input and output have their channels first, with a `build` that
    /// takes and gives them last. The layout pass cancels the transposes between such nodes.
    pub(super) fn with_channels_last(
        &mut self,
        build: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<Value> {
        let image = self.add(Transpose::CHANNELS_LAST, &[self.input(0)?])?;
        self.inputs[0] = Some(image);
        let result = build(self)?;
        self.add(Transpose::CHANNELS_FIRST, &[result])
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

    /// An integer that stands for an element type.
    pub(super) fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.int(name)?.map(tensor::dtype).transpose()
    }

    /// A dense or a sparse tensor.
    pub(super) fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let read = |found: &AttributeProto| match (found.kind, &found.t, &found.sparse_tensor) {
            (AttributeProto::TENSOR, Some(dense), _) => tensor::read(dense, self.folder),
            (AttributeProto::SPARSE_TENSOR, _, Some(sparse)) => {
                tensor::read_sparse(sparse, self.folder)
            }
            _ => bail!(Format, "attribute {name:?} must be a tensor"),
        };
        self.attribute(name).map(read).transpose()
    }

    /// The value that `get` finds for an attribute that has no default.
    pub(super) fn required<T>(
        &self,
        name: &str,
        get: impl FnOnce(&Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        let missing =
            || Error::new(crate::ErrorKind::Value, format!("attribute {name:?} is missing"));
        get(self, name)?.ok_or_else(missing)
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

fn to_size(name: &str, number: i64) -> Result<usize> {
    match usize::try_from(number) {
        Ok(size) => Ok(size),
        Err(_) => bail!(Value, "attribute {name:?} holds {number}, but cannot be negative"),
    }
}
