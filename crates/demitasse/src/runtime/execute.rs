//! The loop that runs a plan.

use super::bodies::{Argument, Call};
use super::buffers::Buffers;
use super::journal::{Entry, Journal};
use super::plan::Plan;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::limits::Memory;
use crate::ops::control::Control;
use crate::ops::state::NodeStates;
use crate::ops::{Kind, List, Operand, Role};
use crate::tensor::{Tensor, TensorType, TensorView, reserve};

/// The inputs of a run, in the plan's order and of its types.
pub(super) enum Inputs<'a> {
    Borrowed(&'a [TensorView<'a>]),
    /// Tensors that outputs of the same names will replace, and which may therefore be updated in
    /// place. A run that fails leaves them as they were.
    Replaceable(Journal<'a>),
}

/// What one run needs for itself. It is kept for the next run, which then need not allocate.
#[derive(Default)]
pub(super) struct Scratch {
    /// One for each value.
    slots: Vec<Slot>,
    buffers: Buffers,
}

impl Scratch {
    pub(super) fn bytes(&self) -> usize {
        self.buffers.spare_bytes()
    }
}

#[derive(Default)]
enum Slot {
    /// A constant, or a value that is not live.
    #[default]
    Empty,
    Computed(Tensor),
    /// The value is in the memory of this input.
    Input(usize),
}

/// Is called after each step with its plan, which may be a body's, and how many of that plan's steps are done.
pub(super) type AfterStep<'a> = &'a mut dyn FnMut(&Plan, usize) -> Result<()>;

/// Gives the plan's outputs. A run that fails leaves any `states` as they were.
pub(super) fn execute(
    cx: Context,
    plan: &Plan,
    inputs: &mut Inputs,
    mut states: Option<&mut NodeStates>,
    Scratch { slots, buffers }: &mut Scratch,
    after_step: AfterStep,
) -> Result<Vec<Tensor>> {
    let graph = &plan.graph;
    buffers.memory = graph.memory;
    buffers.memory.add(states.as_ref().map_or(0, |states| states.bytes()));
    slots.resize_with(graph.value_count(), Slot::default);
    for (position, input) in graph.inputs.iter().enumerate() {
        slots[input.value.index()] = Slot::Input(position);
    }
    let outputs =
        Run { cx, graph, inputs, slots }.finish(plan, buffers, states.as_deref_mut(), after_step);
    slots.clear();
    buffers.end_run();
    if let (Err(_), Inputs::Replaceable(journal)) = (&outputs, inputs) {
        journal.undo();
    }
    if let (Err(_), Some(states)) = (&outputs, states) {
        states.rewind(states.len);
    }
    outputs
}

/// The same for a body, within the run that `buffers` belongs to.
fn execute_body(
    cx: Context,
    plan: &Plan,
    arguments: Vec<Argument>,
    buffers: &mut Buffers,
    after_step: AfterStep,
) -> Result<Vec<Tensor>> {
    let (graph, mut views) = (&plan.graph, List::new());
    let mut slots = Vec::from_iter((0..graph.value_count()).map(|_| Slot::Empty));
    for (input, argument) in graph.inputs.iter().zip(arguments) {
        slots[input.value.index()] = match argument {
            Argument::Owned(tensor) => Slot::Computed(tensor),
            Argument::Borrowed(view) => {
                views.push(view);
                Slot::Input(views.len() - 1)
            }
        };
    }
    let inputs = &mut Inputs::Borrowed(&views);
    let mut run = Run { cx, graph, inputs, slots: &mut slots };
    let outputs = run.finish(plan, buffers, None, after_step);
    // No step has freed the inputs that none reads.
    graph
        .inputs
        .iter()
        .filter_map(|input| run.release(input.value))
        .for_each(|dead| buffers.give(dead));
    outputs
}

struct Run<'a, 'inputs> {
    cx: Context<'a>,
    graph: &'a Graph,
    inputs: &'a mut Inputs<'inputs>,
    slots: &'a mut [Slot],
}

impl Run<'_, '_> {
    fn finish(
        &mut self,
        plan: &Plan,
        buffers: &mut Buffers,
        mut states: Option<&mut NodeStates>,
        after_step: AfterStep,
    ) -> Result<Vec<Tensor>> {
        for (index, (node, last_uses)) in plan.graph.nodes().iter().zip(&plan.last_uses).enumerate()
        {
            match node.bodies {
                None => self.step(node, last_uses, buffers, states.as_deref_mut())?,
                Some(_) => self.call(plan, index, buffers, after_step)?,
            }
            last_uses
                .iter()
                .filter_map(|&value| self.release(value))
                .for_each(|dead| buffers.give(dead));
            after_step(plan, index + 1)?;
        }
        plan.graph
            .outputs
            .iter()
            .map(|output| self.owned(output.value, &mut buffers.memory))
            .collect()
    }

    /// Runs the node at `index`, which has bodies.
    fn call(
        &mut self,
        plan: &Plan,
        index: usize,
        buffers: &mut Buffers,
        after_step: AfterStep,
    ) -> Result<()> {
        let (cx, node) = (self.cx, &plan.graph.nodes()[index]);
        let (Kind::Control(op), Some(bodies)) = (node.op.kind(), &node.bodies) else {
            unreachable!("only those operators have bodies")
        };
        let argument = |&input: &Value| match (&self.slots[input.index()], &*self.inputs) {
            (&Slot::Input(position), &Inputs::Borrowed(views)) => {
                Argument::Borrowed(views[position])
            }
            _ => Argument::Owned(self.tensor(input).expect("it is computed or constant").clone()),
        };
        let arguments = node.inputs.iter().map(argument).collect();
        // The body becomes the only holder of what nothing reads later.
        plan.last_uses[index].iter().for_each(|&value| drop(self.release(value)));
        let execute = &mut |plan: &Plan, arguments: Vec<Argument>, buffers: &mut Buffers| {
            execute_body(cx, plan, arguments, buffers, after_step)
        };
        let outputs =
            Call { cx, planners: plan.planners.of(bodies), buffers, execute }.run(op, arguments);
        let outputs = outputs.map_err(|error| match op {
            Control::Rest => error,
            _ => error.within(&node.origin),
        })?;
        for (value, tensor) in node.outputs.iter().zip(outputs) {
            self.slots[value.index()] = Slot::Computed(tensor);
        }
        Ok(())
    }

    fn step(
        &mut self,
        node: &Node,
        last_uses: &[Value],
        buffers: &mut Buffers,
        states: Option<&mut NodeStates>,
    ) -> Result<()> {
        let planned = node.outputs.iter().map(|&output| self.graph.type_of(output).cloned());
        let types = match planned.collect() {
            Some(planned) => planned,
            None => {
                let operands = node.inputs.iter().map(|&input| self.view(input).into());
                node.infer(&operands.collect::<List<Operand>>())?
            }
        };
        let outcome = match node.op.role() {
            Role::Update if self.may_overwrite(node, last_uses) => {
                self.update(self.cx.with_memory(buffers.memory), node, &types[0])
            }
            _ => self.compute(node, &types, buffers, states).map(|outputs| {
                for (value, tensor) in node.outputs.iter().zip(outputs) {
                    self.slots[value.index()] = Slot::Computed(tensor);
                }
            }),
        };
        // A stop comes first, since stale values may be what the operator refused.
        self.cx.check_stop().and(outcome).map_err(|error| error.within(&node.origin))
    }

    fn compute(
        &self,
        node: &Node,
        types: &[TensorType],
        buffers: &mut Buffers,
        states: Option<&mut NodeStates>,
    ) -> Result<List<Tensor>> {
        if let Role::Reshape = node.op.role()
            && let Some(tensor) = self.tensor(node.inputs[0])
        {
            return types.iter().map(|output| tensor.reshape(&output.shape)).collect();
        }
        let inputs = self.views(&node.inputs);
        let mut outputs =
            types.iter().map(|output| buffers.take(output)).collect::<Result<List<_>>>()?;
        if let Role::Update = node.op.role() {
            outputs[0].view_mut().as_bytes_mut().copy_from_slice(inputs[0].as_bytes());
        }
        let cx = self.cx.with_memory(buffers.memory);
        let mut views: List<_> = outputs.iter_mut().map(Tensor::view_mut).collect();
        if let (Role::Stateful(op), Some(states)) = (node.op.role(), states) {
            let before = states.bytes();
            op.advance(cx, states, &inputs, &mut views)?;
            buffers.memory.add(states.bytes().saturating_sub(before));
        } else {
            node.op.run(cx, &inputs, &mut views)?;
        }
        drop(views);
        Ok(outputs)
    }

    /// Whether nothing could tell if the node wrote over its first input.
    fn may_overwrite(&self, node: &Node, last_uses: &[Value]) -> bool {
        let (table, others) = (node.inputs[0], &node.inputs[1..]);
        let is_ours = match self.slots[table.index()] {
            Slot::Empty => false,
            Slot::Computed(_) => true,
            Slot::Input(position) => {
                let name = &self.graph.inputs[position].name;
                self.graph.outputs.iter().any(|output| output.name == *name)
            }
        };
        is_ours
            && last_uses.contains(&table)
            && !others.contains(&table)
            && self.tensor(table).is_some_and(|tensor| !tensor.is_shared())
    }

    /// Runs a node whose first input's memory becomes its output.
    fn update(&mut self, cx: Context, node: &Node, of: &TensorType) -> Result<()> {
        let apply = |run: &Self, table: &mut Tensor| {
            let mut inputs = run.views(&node.inputs[1..]);
            inputs.insert(0, TensorView::hollow(of));
            node.op.run(cx, &inputs, &mut [table.view_mut()])
        };
        let first = node.inputs[0];
        self.slots[node.outputs[0].index()] = if let Slot::Input(position) =
            self.slots[first.index()]
        {
            let entry = Entry::before(cx, &*node.op, &self.views(&node.inputs), position)?;
            let mut table = self.journal().take(entry);
            let outcome = apply(self, &mut table);
            self.journal().put_back(position, table);
            outcome.map(|()| Slot::Input(position))?
        } else {
            let mut table = self.release(first).expect("only an input or a computed value is ours");
            apply(self, &mut table)?;
            Slot::Computed(table)
        };
        Ok(())
    }

    /// Ends the life of a value, and gives its tensor if it was computed.
    fn release(&mut self, value: Value) -> Option<Tensor> {
        match std::mem::take(&mut self.slots[value.index()]) {
            Slot::Computed(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// `None` for a borrowed input.
    fn tensor(&self, value: Value) -> Option<&Tensor> {
        match (&self.slots[value.index()], &*self.inputs) {
            (Slot::Empty, _) => self.graph.constant(value),
            (Slot::Computed(tensor), _) => Some(tensor),
            (&Slot::Input(position), Inputs::Replaceable(journal)) => {
                Some(journal.tensor(position))
            }
            (Slot::Input(_), Inputs::Borrowed(_)) => None,
        }
    }

    fn view(&self, value: Value) -> TensorView<'_> {
        match (&self.slots[value.index()], &*self.inputs) {
            (&Slot::Input(position), Inputs::Borrowed(views)) => views[position],
            _ => self.tensor(value).expect("a value is computed, constant or an input").view(),
        }
    }

    fn views(&self, values: &[Value]) -> List<TensorView<'_>> {
        values.iter().map(|&value| self.view(value)).collect()
    }

    fn owned(&self, value: Value, memory: &mut Memory) -> Result<Tensor> {
        if let Some(tensor) = self.tensor(value) {
            return Ok(tensor.clone());
        }
        let input = self.view(value);
        reserve(memory, input.dtype(), input.shape())?;
        input.to_tensor()
    }
}

impl<'inputs> Run<'_, 'inputs> {
    fn journal(&mut self) -> &mut Journal<'inputs> {
        match self.inputs {
            Inputs::Replaceable(journal) => journal,
            Inputs::Borrowed(_) => unreachable!("a borrowed input is never overwritten"),
        }
    }
}
