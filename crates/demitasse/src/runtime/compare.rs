//! Checking an optimized model against plain float execution, one layer at a time.

use super::checkpoints::checkpoints;
use super::execute::Inputs;
use super::program::Program;
use super::{Model, RunOptions};
use crate::error::Result;
use crate::graph::passes::PassOptions;
use crate::tensor::{Tensor, TensorView};

impl Model {
    /// Runs this model beside `plain`, the same file loaded without optimizing. For each sample, and
    /// for each layer's input and each output in order, it calls `visit(name, own, plain)` with
    /// the value's name in the file and both models' results. So it does for a quantizer's output
    /// whose levels do not reach the next of those as they are.
    ///
    /// `plain` computes each of those values from this model's earlier ones. So a difference shows
    /// where it arises, and does not spread to the layers after it.
    pub fn compare_layers(
        &self,
        plain: &Model,
        inputs: &[(&str, TensorView)],
        mut visit: impl FnMut(&str, &Tensor, &Tensor),
    ) -> Result<()> {
        let cx = plain.runtime.context(None);
        let (program, batch) = plain.bind(cx, inputs)?;
        let mut graph = program.graph.clone();
        let checkpoints = checkpoints(&graph);
        graph.cut(&checkpoints);
        let cut = Program::new(cx, graph, PassOptions::default())?;
        let names: Vec<&str> = checkpoints.iter().map(|(name, _)| name.as_str()).collect();

        for index in 0..batch.samples {
            let sample = batch.sample(index)?;
            let input_names = program.graph.inputs.iter().map(|input| input.name.as_str());
            let named: Vec<_> = input_names.zip(sample.iter().copied()).collect();
            let own = self.run_wide(&named, RunOptions::new().fetch(&names))?;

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
