//! Checking an optimized model against plain float execution, one layer at a time.

use std::collections::HashMap;

use super::execute::Inputs;
use super::program::Program;
use super::{Model, RunOptions};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Value};
use crate::ops::Operator;
use crate::ops::layers::{Conv, Im2Col, Layer, MatMul};
use crate::ops::shape::Transpose;
use crate::tensor::{Tensor, TensorView};

impl Model {
    /// Runs this model beside `plain`, the same file loaded without optimizing. For each sample, and
    /// for each layer's input and each output in order, it calls `visit(name, own, plain)` with
    /// the value's name in the file and both models' results.
    ///
    /// `plain` computes each of those values from this model's earlier ones. So a difference shows
    /// where it arises, and does not spread to the layers after it.
    pub fn compare_layers(
        &self,
        plain: &Model,
        inputs: &[(&str, TensorView)],
        mut visit: impl FnMut(&str, &Tensor, &Tensor),
    ) -> Result<()> {
        let cx = Context::current()?;
        let (program, batch) = plain.bind(cx, inputs)?;
        let mut graph = program.graph.clone();
        let checkpoints = checkpoints(&graph);
        graph.cut(&checkpoints);
        let cut = Program::new(cx, graph, false)?;
        let names: Vec<&str> = checkpoints.iter().map(|(name, _)| name.as_str()).collect();

        for index in 0..batch.samples {
            let sample = batch.sample(index)?;
            let input_names = program.graph.inputs.iter().map(|input| input.name.as_str());
            let named: Vec<_> = input_names.zip(sample.iter().copied()).collect();
            let own = self.run_with(&named, RunOptions::new().fetch(&names))?;

            let given: Vec<TensorView> =
                sample.iter().copied().chain(own.iter().map(|(_, value)| value.view())).collect();
            let types: Vec<_> = given.iter().map(TensorView::tensor_type).collect();
            let plan = cut.plan(cx, &types, None, false)?;
            let expected = plain.run_plan(
                cx,
                &cut,
                &plan,
                &mut Inputs::Borrowed(&given),
                RunOptions::new(),
            )?;
            own.iter()
                .zip(&expected)
                .for_each(|((name, own), expected)| visit(name, own, expected));
        }
        Ok(())
    }
}

/// The computed values that layers read, and the outputs, with their names. Fetching these leaves
/// every layer fused as it would be.
fn checkpoints(graph: &Graph) -> Vec<(String, Value)> {
    let mut names: HashMap<Value, &String> = HashMap::new();
    for (name, &value) in &graph.names {
        names.entry(value).and_modify(|known| *known = name.min(known)).or_insert(name);
    }
    let mut found: Vec<(String, Value)> = Vec::new();
    for node in graph.nodes().iter().filter(|node| is_layer(&*node.op)) {
        // Importers transpose a layer's input, and an optimized model never gathers windows.
        let mut value = node.inputs[0];
        while let Some(step) = graph.producer(value)
            && (step.op.downcast::<Im2Col>().is_some()
                || step.op.downcast::<Transpose>().is_some() && !names.contains_key(&value))
        {
            value = step.inputs[0];
        }
        let is_new = graph.producer(value).is_some() && found.iter().all(|known| known.1 != value);
        found.extend(names.get(&value).filter(|_| is_new).map(|&name| (name.clone(), value)));
    }
    found.retain(|(_, value)| graph.outputs.iter().all(|output| output.value != *value));
    found.extend(graph.outputs.iter().map(|output| (output.name.clone(), output.value)));
    found
}

fn is_layer(op: &dyn Operator) -> bool {
    op.downcast::<Conv>().is_some()
        || op.downcast::<MatMul>().is_some()
        || op.downcast::<Layer>().is_some()
}
