//! A graph made ready for one set of input types, and the loop that runs it.

use super::buffers::Buffers;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Value, passes};
use crate::ops::{List, Operand, Role};
use crate::tensor::{Tensor, TensorType, TensorView};

pub(super) struct Plan {
    pub graph: Graph,
    /// For each node, the values that nothing reads after it.
    last_uses: Vec<Vec<Value>>,
}

/// What one run needs for itself. It is kept for the next run, which then need not allocate.
#[derive(Default)]
pub(super) struct Scratch {
    computed: Vec<Option<Tensor>>,
    buffers: Buffers,
}

impl Plan {
    pub(super) fn new(
        cx: Context,
        mut graph: Graph,
        inputs: &[TensorType],
        optimize: bool,
    ) -> Result<Self> {
        for (index, input) in inputs.iter().enumerate() {
            graph.set_type(graph.inputs[index].value, input.clone());
        }
        passes::specialize(cx, &mut graph, optimize)?;

        let mut is_read_later = vec![false; graph.value_count()];
        graph.outputs.iter().for_each(|output| is_read_later[output.value.index()] = true);
        let mut last_uses = vec![Vec::new(); graph.nodes().len()];
        for (node, last_uses) in graph.nodes().iter().zip(&mut last_uses).rev() {
            let touched = node.inputs.iter().chain(&node.outputs);
            last_uses.extend(
                touched.filter(|value| !std::mem::replace(&mut is_read_later[value.index()], true)),
            );
        }
        Ok(Self { graph, last_uses })
    }

    /// Runs the plan on inputs of its types. `after_step` is told how many steps are done.
    pub(super) fn run(
        &self,
        cx: Context,
        inputs: &[TensorView],
        scratch: &mut Scratch,
        after_step: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let Scratch { computed, buffers } = scratch;
        computed.resize(self.graph.value_count(), None);
        let run = Run { graph: &self.graph, inputs, computed };
        let mut steps = self.graph.nodes().iter().zip(&self.last_uses).enumerate();
        let finished = steps.try_for_each(|(index, (node, last_uses))| {
            for (value, tensor) in node.outputs.iter().zip(run.step(cx, node, buffers)?) {
                run.computed[value.index()] = Some(tensor);
            }
            for tensor in last_uses.iter().filter_map(|value| run.computed[value.index()].take()) {
                buffers.give(tensor);
            }
            after_step(index + 1)
        });
        let outputs = finished.and_then(|()| {
            self.graph.outputs.iter().map(|output| run.owned(output.value)).collect()
        });
        computed.clear();
        buffers.end_run();
        outputs
    }
}

struct Run<'a> {
    graph: &'a Graph,
    inputs: &'a [TensorView<'a>],
    computed: &'a mut [Option<Tensor>],
}

impl Run<'_> {
    fn step(&self, cx: Context, node: &Node, buffers: &mut Buffers) -> Result<List<Tensor>> {
        let inputs: List<TensorView> = node.inputs.iter().map(|&input| self.view(input)).collect();
        let types = match node
            .outputs
            .iter()
            .map(|&output| self.graph.type_of(output).cloned())
            .collect()
        {
            Some(planned) => planned,
            None => {
                node.infer(&inputs.iter().map(|&input| input.into()).collect::<List<Operand>>())?
            }
        };
        let mut compute = || {
            if let Role::Reshape = node.op.role()
                && let Some(tensor) = self.tensor(node.inputs[0])
            {
                return types.iter().map(|output| tensor.reshape(&output.shape)).collect();
            }
            let mut outputs =
                types.iter().map(|output| buffers.take(output)).collect::<Result<List<_>>>()?;
            if let Role::Update = node.op.role() {
                outputs[0].view_mut().as_bytes_mut().copy_from_slice(inputs[0].as_bytes());
            }
            node.op.run(
                cx,
                &inputs,
                &mut outputs.iter_mut().map(Tensor::view_mut).collect::<List<_>>(),
            )?;
            Ok(outputs)
        };
        let outputs: Result<List<Tensor>> = compute();
        outputs.map_err(|error| error.within(&node.origin))
    }

    /// `None` for an input of the graph, which is borrowed.
    fn tensor(&self, value: Value) -> Option<&Tensor> {
        self.computed[value.index()].as_ref().or_else(|| self.graph.constant(value))
    }

    fn view(&self, value: Value) -> TensorView<'_> {
        self.tensor(value).map(Tensor::view).unwrap_or_else(|| {
            let position = self.graph.inputs.iter().position(|input| input.value == value);
            self.inputs[position.expect("a value is computed, constant or an input")]
        })
    }

    fn owned(&self, value: Value) -> Result<Tensor> {
        self.tensor(value).map_or_else(|| self.view(value).to_tensor(), |tensor| Ok(tensor.clone()))
    }
}
