//! A graph made ready for one set of input types.

use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Value, passes};
use crate::tensor::{Tensor, TensorType};

pub(super) struct Plan {
    pub graph: Graph,
    pub inputs: Vec<TensorType>,
    pub is_optimized: bool,
    /// For each node, the values that nothing reads after it.
    pub last_uses: Vec<Vec<Value>>,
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
        Ok(Self { graph, inputs: inputs.to_vec(), is_optimized: optimize, last_uses })
    }

    /// Pairs the results of a run with their names.
    pub(super) fn name(&self, outputs: Vec<Tensor>) -> Vec<(String, Tensor)> {
        self.graph.outputs.iter().map(|output| output.name.clone()).zip(outputs).collect()
    }
}
