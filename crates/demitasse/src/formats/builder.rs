//! What the importers share: one node of a file, as the function that imports it sees it.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

use super::size::check_terminals;
use crate::error::{Result, abridged, bail, ensure};
use crate::graph::{Graph, Origin, Value};
use crate::ops::shape::Transpose;
use crate::ops::{Kind, List, Operator, exactly};
use crate::tensor::Tensor;

/// A node may become any number of steps, and the report on each has a copy of its name.
const MAX_NAME_BYTES: usize = 256;

/// Appends to a graph the operators that a node stands for. `S` is the node as its format has it,
/// and each format adds the getters for its attributes.
pub(super) struct NodeBuilder<'a, S> {
    pub graph: &'a mut Graph,
    pub origin: Arc<Origin>,
    source: S,
    inputs: List<Option<Value>>,
    inputs_read: Cell<usize>,
    later_outputs: List<Value>,
    /// Whether the graph refused an operator, in which case the error already names the node.
    graph_refused: bool,
}

impl<S> Deref for NodeBuilder<'_, S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.source
    }
}

impl<'a, S> NodeBuilder<'a, S> {
    /// An input whose name the graph does not know counts as left out.
    pub(super) fn with_source(
        graph: &'a mut Graph,
        origin: Origin,
        inputs: &[String],
        source: S,
    ) -> Self {
        Self {
            inputs: inputs.iter().map(|name| graph.names.get(name).copied()).collect(),
            graph,
            origin: Arc::new(Origin { name: abridged(origin.name, MAX_NAME_BYTES), ..origin }),
            source,
            inputs_read: Cell::new(0),
            later_outputs: List::new(),
            graph_refused: false,
        }
    }

    /// Calls `build`, which gives the first output, and gives the outputs their `names` in the
    /// graph. An input that `build` does not ask for might change the result, so it is refused.
    pub(super) fn build_as(
        mut self,
        names: &[String],
        build: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<()> {
        let built = check_terminals("outputs", names.len())
            .and_then(|()| build(&mut self))
            .and_then(|first| self.finish(first, names));
        built.map_err(|error| if self.graph_refused { error } else { error.within(&self.origin) })
    }

    fn finish(&mut self, first: Value, names: &[String]) -> Result<()> {
        let (given, read) = (self.input_count(), self.inputs_read.get());
        ensure!(
            given <= read,
            Value,
            "the number of inputs is {given}, but must be at most {read}"
        );
        self.later_outputs.insert(0, first);
        for (index, name) in names.iter().enumerate() {
            match self.later_outputs.get(index) {
                _ if name.is_empty() => {}
                Some(&value) => drop(self.graph.names.insert(name.clone(), value)),
                None => bail!(Unsupported, "output {index}, {name:?}, is not supported"),
            }
        }
        Ok(())
    }

    /// The number of inputs, up to the last one that is not left out.
    pub(super) fn input_count(&self) -> usize {
        self.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1)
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

    pub(super) fn input_or_absent(&mut self, index: usize) -> Value {
        self.optional_input(index).unwrap_or_else(|| self.absent())
    }

    /// What [stands for](crate::ops::Operand::is_absent) an optional input that is left out.
    pub(super) fn absent(&mut self) -> Value {
        self.constant(Tensor::vector(Vec::<u8>::new()))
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
        let inputs = self.inputs()?;
        // An operator counts its inputs once they have types. The passes at load read these sooner.
        if let Kind::MatMul | Kind::Gather { .. } | Kind::Add | Kind::Sub | Kind::Mul | Kind::Div =
            op.kind()
        {
            exactly::<_, 2>(&inputs)?;
        }
        self.add(op, &inputs)
    }

    /// The result of a `build` that has several outputs.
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

    /// Imports the node with a `build` that sees these `inputs` in place of the node's own.
    pub(super) fn with_inputs(
        &mut self,
        inputs: &[Value],
        build: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<Value> {
        let (own, read) = (
            std::mem::replace(&mut self.inputs, inputs.iter().copied().map(Some).collect()),
            self.inputs_read.get(),
        );
        let result = build(self);
        self.inputs = own;
        self.inputs_read.set(read);
        result
    }

    /// Has the rest of the import see `value` in place of an input that the node has.
    pub(super) fn replace_input(&mut self, index: usize, value: Value) {
        self.inputs[index] = Some(value);
    }

    /// The value that `get` finds for an attribute that has no default.
    pub(super) fn required<T>(
        &self,
        name: &str,
        get: impl FnOnce(&Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        match get(self, name)? {
            Some(value) => Ok(value),
            None => bail!(Value, "attribute {name:?} is missing"),
        }
    }
}

pub(super) fn to_size(name: &str, number: i64) -> Result<usize> {
    match usize::try_from(number) {
        Ok(size) => Ok(size),
        Err(_) => bail!(Value, "attribute {name:?} holds {number}, but cannot be negative"),
    }
}
