//! A format-neutral graph of operators, and the passes that make it fast.
//!
//! Each value is assigned once, and nodes are kept in an order in which they can run.

mod bodies;
pub(crate) mod passes;
mod samples;
mod sizes;
mod template;
mod time_axis;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

pub(crate) use self::sizes::Sizes;
pub(crate) use self::template::Template;
use crate::error::{Result, Signal, ensure};
use crate::limits::Memory;
use crate::ops::levels::Grid;
use crate::ops::{Kind, List, Operand, Operator};
use crate::tensor::{DType, Tensor, TensorType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value(usize);

impl Value {
    /// A number below [`Graph::value_count`].
    pub(crate) fn index(self) -> usize {
        self.0
    }
}

/// The node in the user's file from which a node descends.
#[derive(Debug)]
pub(crate) struct Origin {
    pub name: String,
    pub operator: String,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {:?} ({})", self.name, self.operator.escape_debug())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub origin: Arc<Origin>,
    pub op: Arc<dyn Operator>,
    pub inputs: List<Value>,
    pub outputs: List<Value>,
    /// The graphs that a [`Control`](crate::ops::control::Control) runs.
    pub bodies: Option<Arc<[Graph]>>,
}

/// An input or output of the graph, with whatever the file declares about it.
#[derive(Clone, Debug)]
pub(crate) struct Terminal {
    pub name: String,
    pub value: Value,
    pub dtype: Option<DType>,
    /// `None` for a size that is left open.
    pub shape: Option<Vec<Option<usize>>>,
    /// What the file calls each open size. There is one for each axis of `shape`, or none at all.
    pub size_names: Vec<Option<String>>,
    /// What an input's open first axis is, if the file or the caller says.
    pub pairing: Option<Pairing>,
    /// Whether it is an input of bfloat16 in the file, which takes float32 and rounds it.
    pub rounds_to_bfloat16: bool,
}

/// What an input with an open first axis gives to samples that run one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pairing {
    /// Each sample gets its own row, since the file calls the axis a batch.
    NamedBatch,
    /// Each sample gets its own row, since the caller says so.
    PerSample,
    /// Each sample gets all of it.
    Shared,
}

impl Terminal {
    pub(crate) fn untyped(name: &str, value: Value) -> Self {
        let name = name.to_owned();
        Self {
            name,
            value,
            dtype: None,
            shape: None,
            size_names: Vec::new(),
            pairing: None,
            rounds_to_bfloat16: false,
        }
    }

    pub(crate) fn has_batch_of_one(&self) -> bool {
        self.shape.as_ref().is_some_and(|shape| shape.first() == Some(&Some(1)))
    }

    pub(crate) fn has_open_first_axis(&self) -> bool {
        self.shape.as_ref().is_none_or(|shape| shape.first() == Some(&None))
    }
}

#[derive(Clone, Debug, Default)]
struct Facts {
    constant: Option<Tensor>,
    /// For a value that follows from the open sizes, what it is in the example that the passes work on.
    example: Option<Tensor>,
    known_type: Option<TensorType>,
    /// An index into `Graph::nodes`.
    producer: Option<usize>,
    /// How many node inputs and graph outputs read the value, as of the start of a rewrite.
    readers: usize,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    pub inputs: Vec<Terminal>,
    pub outputs: Vec<Terminal>,
    /// The values that a caller may fetch, by their names in the file.
    pub names: HashMap<String, Value>,
    /// The float inputs that the file declares to hold whole numbers, and which ones. A run may differ.
    pub whole_inputs: HashMap<Value, Grid>,
    /// Things that are legal but probably not what the author meant.
    pub warnings: Vec<String>,
    /// What the constants and the operators take. A constant counts from when the graph is its first
    /// owner until the graph is its last, so one that a reshape or a clone shares counts once.
    pub memory: Memory,
    /// Whether the nodes whose sizes depend on values may be [planned later](Self::staged). They then
    /// cannot update an input in place.
    pub plans_in_stages: bool,
    nodes: Vec<Node>,
    facts: Vec<Facts>,
    /// The sizes of the example that stand for other sizes too. No pass may build them in.
    open_sizes: HashSet<usize>,
}

impl Graph {
    pub(crate) fn new(memory: Memory) -> Self {
        Self { memory, ..Self::default() }
    }

    /// A value about which nothing is known yet.
    pub(crate) fn add_value(&mut self) -> Value {
        self.facts.push(Facts::default());
        Value(self.facts.len() - 1)
    }

    /// An input of any type and shape. Its name stands for it, unless it already stands for a value.
    pub(crate) fn add_input(&mut self, name: &str) -> Value {
        let value = self.add_value();
        self.names.entry(name.to_owned()).or_insert(value);
        self.inputs.push(Terminal::untyped(name, value));
        value
    }

    pub(crate) fn add_constant(&mut self, tensor: Tensor) -> Value {
        let value = self.add_value();
        self.set_constant(value, tensor);
        value
    }

    /// Appends a node, and gives its `output_count` outputs.
    pub(crate) fn add_node(
        &mut self,
        origin: &Arc<Origin>,
        op: Arc<dyn Operator>,
        inputs: &[Value],
        output_count: usize,
    ) -> Result<List<Value>> {
        let outputs: List<Value> = (0..output_count).map(|_| self.add_value()).collect();
        let node = Node {
            origin: Arc::clone(origin),
            op,
            inputs: inputs.into(),
            outputs: outputs.clone(),
            bodies: None,
        };
        self.infer(&node)?;
        self.push(node);
        self.memory.check_total().map_err(|error| error.within(origin))?;
        Ok(outputs)
    }

    /// Appends a node like `node`, with other inputs.
    fn repeat(&mut self, node: &Node, inputs: &[Value]) -> Result<List<Value>> {
        self.add_node(&node.origin, Arc::clone(&node.op), inputs, node.outputs.len())
    }

    /// Appends a node with one output.
    pub(crate) fn add(
        &mut self,
        origin: &Arc<Origin>,
        op: impl Operator,
        inputs: &[Value],
    ) -> Result<Value> {
        Ok(self.add_node(origin, Arc::new(op), inputs, 1)?[0])
    }

    pub(crate) fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub(crate) fn value_count(&self) -> usize {
        self.facts.len()
    }

    pub(crate) fn constant(&self, value: Value) -> Option<&Tensor> {
        self.facts[value.0].constant.as_ref()
    }

    pub(crate) fn type_of(&self, value: Value) -> Option<&TensorType> {
        self.facts[value.0].known_type.as_ref()
    }

    pub(crate) fn producer(&self, value: Value) -> Option<&Node> {
        self.facts[value.0].producer.map(|index| &self.nodes[index])
    }

    /// What computes `value`, and from which inputs.
    pub(crate) fn source(&self, value: Value) -> (Kind<'_>, &[Value]) {
        self.producer(value).map_or((Kind::Other, &[]), |node| (node.op.kind(), &node.inputs))
    }

    /// Whether an axis of this size has it for inputs of every shape.
    fn is_fixed(&self, size: usize) -> bool {
        !self.open_sizes.contains(&size)
    }

    fn shape_of(&self, value: Value) -> Option<&[usize]> {
        self.type_of(value).map(|known| &known.shape[..])
    }

    fn has_dtype(&self, value: Value, dtype: DType) -> bool {
        self.type_of(value).is_some_and(|known| known.dtype == dtype)
    }

    pub(crate) fn set_type(&mut self, value: Value, known: TensorType) {
        self.facts[value.0].known_type = Some(known);
    }

    pub(crate) fn set_constant(&mut self, value: Value, tensor: Tensor) {
        self.set_type(value, tensor.view().tensor_type());
        self.memory.add(unshared_bytes(&tensor));
        self.facts[value.0].constant = Some(tensor);
    }

    fn free_constant(&mut self, value: Value) {
        let freed = self.facts[value.0].constant.take();
        self.memory.give_back(freed.as_ref().map_or(0, unshared_bytes));
    }

    /// Whether only one node input or graph output reads `value`. Valid during a rewrite.
    fn has_one_reader(&self, value: Value) -> bool {
        self.facts[value.0].readers == 1
    }

    /// Notes that `node` is gone, and frees each constant that it was the last to read. Weights pass
    /// through several forms at load, and freeing each at once lets the next reuse its memory.
    fn release_inputs(&mut self, node: &Node) {
        for &input in &node.inputs {
            self.facts[input.0].readers -= 1;
            if self.facts[input.0].readers == 0 {
                self.free_constant(input);
            }
        }
    }

    /// The same, for a node whose work is now done by the producer of `replacement`.
    fn release_inputs_except(&mut self, node: &Node, replacement: Value) {
        let kept = List::from_slice(self.source(replacement).1);
        kept.iter().for_each(|input| self.facts[input.0].readers += 1);
        self.release_inputs(node);
    }

    fn push(&mut self, node: Node) {
        for output in &node.outputs {
            self.facts[output.0].producer = Some(self.nodes.len());
        }
        self.memory.add(node.op.own_bytes());
        self.nodes.push(node);
    }

    /// A node's inputs as its operator sees them, if all of their types are known.
    fn operands(&self, node: &Node) -> Option<Vec<Operand<'_>>> {
        let operand =
            |&input: &Value| match self.constant(input).or(self.facts[input.0].example.as_ref()) {
                Some(constant) => Some(Operand::from(constant.view())),
                None => self.type_of(input).map(Operand::from),
            };
        node.inputs.iter().map(operand).collect()
    }

    /// Records the types of a node's outputs, if enough is known about its inputs.
    fn infer(&mut self, node: &Node) -> Result<()> {
        let Some(operands) = self.operands(node) else {
            return Ok(());
        };
        match node.infer(&operands) {
            Ok(types) => node
                .outputs
                .iter()
                .zip(types)
                .for_each(|(&output, known)| self.set_type(output, known)),
            Err(error) if error.is(Signal::NeedsValues) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Visits the nodes in order, with the graph rebuilt up to that node. `visit` may append nodes,
    /// and may return values to stand for the node's outputs. What it orphans stays until
    /// [`Self::prune`].
    fn rewrite<R: IntoIterator<Item = Value>>(
        &mut self,
        visit: impl FnMut(&mut Self, &Node) -> Result<R>,
    ) -> Result<()> {
        self.rewrite_from(|_| Ok(HashMap::new()), visit)
    }

    /// Like [`Self::rewrite`], where `start` first adds nodes, and tells which inputs they stand for.
    fn rewrite_from<R: IntoIterator<Item = Value>>(
        &mut self,
        start: impl FnOnce(&mut Self) -> Result<HashMap<Value, Value>>,
        mut visit: impl FnMut(&mut Self, &Node) -> Result<R>,
    ) -> Result<()> {
        self.count_readers();
        let nodes = self.take_nodes();
        let mut replaced = start(self)?;
        let current = |replaced: &HashMap<Value, Value>, value: &mut Value| {
            *value = replaced.get(value).copied().unwrap_or(*value);
        };
        for mut node in nodes {
            node.inputs.iter_mut().for_each(|input| current(&replaced, input));
            let replacements = List::from_iter(visit(self, &node)?);
            for (&output, &replacement) in node.outputs.iter().zip(&replacements) {
                self.facts[replacement.0].readers += self.facts[output.0].readers;
                replaced.insert(output, replacement);
            }
            if replacements.is_empty() {
                self.push(node);
            }
        }
        self.outputs.iter_mut().for_each(|output| current(&replaced, &mut output.value));
        self.names.values_mut().for_each(|value| current(&replaced, value));
        Ok(())
    }

    /// Makes `values` the outputs, and has the nodes that read them read new inputs instead.
    pub(crate) fn cut(&mut self, values: &[(String, Value)]) {
        self.outputs = values.iter().map(|(name, value)| Terminal::untyped(name, *value)).collect();
        let inputs: HashMap<Value, Value> =
            values.iter().map(|(name, value)| (*value, self.add_input(name))).collect();
        for input in self.nodes.iter_mut().flat_map(|node| &mut node.inputs) {
            *input = inputs.get(input).copied().unwrap_or(*input);
        }
    }

    /// Drops the nodes and constants that no output and no named value needs.
    pub(crate) fn prune(&mut self) {
        let mut is_needed = vec![false; self.facts.len()];
        for value in self.outputs.iter().map(|output| &output.value).chain(self.names.values()) {
            is_needed[value.0] = true;
        }
        let mut kept = Vec::new();
        for node in self.take_nodes().into_iter().rev() {
            if node.outputs.iter().any(|output| is_needed[output.0]) {
                node.inputs.iter().for_each(|input| is_needed[input.0] = true);
                kept.push(node);
            }
        }
        kept.into_iter().rev().for_each(|node| self.push(node));
        for index in (0..is_needed.len()).filter(|&index| !is_needed[index]) {
            self.free_constant(Value(index));
            self.facts[index].example = None;
        }
    }

    /// Forgets the values that nothing uses, which makes the graph quick to copy. Gives the number that
    /// each of the others had.
    pub(crate) fn renumber(&mut self) -> Vec<Value> {
        let (mut numbers, mut old) = (HashMap::new(), Vec::new());
        let terminals =
            self.inputs.iter_mut().chain(&mut self.outputs).map(|terminal| &mut terminal.value);
        let in_nodes =
            self.nodes.iter_mut().flat_map(|node| node.inputs.iter_mut().chain(&mut node.outputs));
        for value in terminals.chain(in_nodes).chain(self.names.values_mut()) {
            *value = *numbers.entry(*value).or_insert_with(|| {
                old.push(*value);
                Value(old.len() - 1)
            });
        }
        let renumbered = |(value, grid)| Some((*numbers.get(&value)?, grid));
        self.whole_inputs = self.whole_inputs.drain().filter_map(renumbered).collect();
        self.facts = old.iter().map(|value| std::mem::take(&mut self.facts[value.0])).collect();
        old
    }

    fn take_nodes(&mut self) -> Vec<Node> {
        self.facts.iter_mut().for_each(|facts| facts.producer = None);
        self.memory.give_back(self.nodes.iter().map(|node| node.op.own_bytes()).sum());
        std::mem::take(&mut self.nodes)
    }

    fn count_readers(&mut self) {
        self.facts.iter_mut().for_each(|facts| facts.readers = 0);
        let read = self.nodes.iter().flat_map(|node| &node.inputs);
        for value in read.chain(self.outputs.iter().map(|output| &output.value)) {
            self.facts[value.0].readers += 1;
        }
    }
}

fn unshared_bytes(tensor: &Tensor) -> usize {
    if tensor.is_shared() { 0 } else { tensor.as_bytes().len() }
}

impl Node {
    /// The checked types of the outputs. An error names the node.
    pub(crate) fn infer(&self, operands: &[Operand]) -> Result<List<TensorType>> {
        let checked = self.op.infer(operands).and_then(|types| {
            let (named, made) = (self.outputs.len(), types.len());
            ensure!(
                named == made,
                Value,
                "the node has {named} outputs, but the operator gives {made}"
            );
            types.iter().try_for_each(TensorType::check)?;
            Ok(types)
        });
        checked.map_err(|error| error.within(&self.origin))
    }
}
