//! Named tensors that outlive a run.

use std::collections::{BTreeMap, HashMap};

use super::batch::Batch;
use super::execute::Inputs;
use super::journal::Journal;
use super::net::{Blobs, InitializedNet};
use super::{Model, RunOptions};
use crate::error::{Result, bail};
use crate::tensor::{Tensor, TensorView};

/// Named tensors that nets read and write, as in Caffe2.
///
/// A net that scatters into a table under the table's own name does not copy it, unless a clone of
/// that [`Tensor`] is alive. So a step costs what its updates cost, however large the table is.
///
/// ```
/// use demitasse::{Options, Tensor, Workspace};
///
/// let double = Options::new().load_bytes(r#"op { type: "Sum" input: ["x", "x"] output: "x" }"#)?;
/// let mut workspace = Workspace::new();
/// workspace.insert("x", Tensor::new(&[2], vec![1, 5])?);
/// workspace.run(&double)?;
/// workspace.run(&double)?;
/// assert_eq!(workspace.get("x").unwrap().as_slice::<i32>()?, [4, 20]);
/// # Ok::<(), demitasse::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Workspace {
    tensors: BTreeMap<String, Tensor>,
}

impl Workspace {
    /// An empty workspace.
    pub fn new() -> Self {
        Self::default()
    }

    /// The tensor with that name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// Stores a tensor, and returns the one that had its name.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) -> Option<Tensor> {
        self.tensors.insert(name.into(), tensor)
    }

    /// Takes out the tensor with that name.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.tensors.remove(name)
    }

    /// Every tensor, in the order of the names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Runs a model on the tensors that have the names of its inputs, and stores every blob that a
    /// Caffe2 net writes, or the outputs of an ONNX model. A blob that the workspace lacks comes
    /// from the model's init net. After an error, the workspace is as it was. The run uses the
    /// model's threads.
    pub fn run(&mut self, model: &Model) -> Result<()> {
        self.run_with(model, RunOptions::new())
    }

    /// Like [`run`](Self::run), with a timeout or callbacks, or storing only the values to fetch.
    pub fn run_with(&mut self, model: &Model, options: RunOptions) -> Result<()> {
        if let Some(port) = (model.inputs().iter())
            .find(|port| port.default_value().is_none() && self.get(port.name()).is_none())
        {
            bail!(Value, "the model reads {:?}, which is not in the workspace", port.name());
        }
        let written = match model.net() {
            Some(net) => self.run_net(model, net, options)?,
            None => {
                let ports = model.inputs().iter().chain(model.optional_inputs());
                model.run_with(&self.views(ports.map(|port| port.name())), options)?
            }
        };
        self.tensors.extend(written);
        Ok(())
    }

    fn run_net(
        &mut self,
        model: &Model,
        net: &InitializedNet,
        options: RunOptions,
    ) -> Result<Blobs> {
        let stop = options.stop();
        let cx = model.runtime.context(stop.as_ref());
        let given = self.views(net.net.graph.inputs.iter().map(|input| input.name.as_str()));
        let program = net.program(cx, given.iter().map(|given| given.0))?;
        let types = Batch::new(&program.graph.inputs, &given)?.types;

        let written: Vec<&str> = net.net.written.iter().map(String::as_str).collect();
        let options = options.fetch(options.fetch.unwrap_or(&written));
        let mut tensors: HashMap<&String, &mut Tensor> = self.tensors.iter_mut().collect();
        let tensors = program.graph.inputs.iter().filter_map(|input| tensors.remove(&input.name));
        let mut inputs = Inputs::Replaceable(Journal::new(tensors.collect()));
        let plan = program.plan(cx, &types, options.fetch, model.is_optimized())?;
        let outputs = model.run_plan(cx, &program, &plan, &mut inputs, options)?;
        Ok(plan.name(outputs))
    }

    /// Those of the named tensors that the workspace has.
    fn views<'a>(&'a self, names: impl Iterator<Item = &'a str>) -> Vec<(&'a str, TensorView<'a>)> {
        names.filter_map(|name| Some((name, self.get(name)?.view()))).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::{ErrorKind, Options};

    /// Two updates of the table, and then a lookup.
    const STEP: &str = r#"
        op { type: "ScatterWeightedSum" input: ["table", "one", "ids", "rows", "one"] output: "table" }
        op { type: "ScatterRows" input: ["table", "ids", "rows"] output: "scratch" }
        op { type: "ScatterWeightedSum" input: ["table", "one", "ids", "rows", "one"] output: "table" }
        op { type: "Gather" input: ["table", "wanted"] output: "found" }
    "#;

    fn workspace(wanted: i32) -> Workspace {
        let mut workspace = Workspace::new();
        workspace.insert("table", Tensor::vector(vec![1f32, 2.0, 3.0]));
        workspace.insert("one", Tensor::scalar(1f32));
        workspace.insert("ids", Tensor::vector(vec![2, 2]));
        workspace.insert("rows", Tensor::vector(vec![10f32, 20.0]));
        workspace.insert("wanted", Tensor::vector(vec![wanted]));
        workspace
    }

    fn floats<'a>(workspace: &'a Workspace, name: &str) -> &'a [f32] {
        workspace.get(name).unwrap().as_slice().unwrap()
    }

    #[test]
    fn a_table_stays_in_its_memory_step_after_step() {
        let (step, mut workspace) = (Options::new().load_bytes(STEP).unwrap(), workspace(2));
        let memory = floats(&workspace, "table").as_ptr();
        for total in [63.0, 123.0, 183.0] {
            workspace.run(&step).unwrap();
            assert_eq!(floats(&workspace, "table"), [1.0, 2.0, total]);
            assert_eq!(floats(&workspace, "scratch"), [1.0, 2.0, 20.0]);
            assert_eq!(floats(&workspace, "table").as_ptr(), memory);
        }
    }

    #[test]
    fn a_clone_of_a_table_keeps_its_values() {
        let (step, mut workspace) = (Options::new().load_bytes(STEP).unwrap(), workspace(2));
        let earlier = workspace.clone();
        workspace.run(&step).unwrap();
        assert_eq!(floats(&earlier, "table"), [1.0, 2.0, 3.0]);
        assert_eq!(floats(&workspace, "found"), [63.0]);
    }

    #[test]
    fn a_stop_at_any_poll_leaves_the_workspace_as_it_was() {
        let (step, mut workspace) = (Options::new().load_bytes(STEP).unwrap(), workspace(2));
        for allowed in 0.. {
            let polls = AtomicUsize::new(0);
            let condition = || polls.fetch_add(1, Ordering::Relaxed) == allowed;
            let Err(error) = workspace.run_with(&step, RunOptions::new().stop_if(&condition))
            else {
                assert!(allowed >= 4);
                break;
            };
            assert_eq!(error.kind(), ErrorKind::Interrupted);
            assert_eq!(floats(&workspace, "table"), [1.0, 2.0, 3.0]);
        }
        assert_eq!(floats(&workspace, "table"), [1.0, 2.0, 63.0]);
    }

    #[test]
    fn updates_are_undone_when_a_run_is_refused_or_interrupted() {
        let step = Options::new().load_bytes(STEP).unwrap();
        for (last_step, kind) in
            (1..4).map(|at| (at, ErrorKind::Interrupted)).chain([(9, ErrorKind::Index)])
        {
            let mut workspace = workspace(3);
            let stop = |done, _| {
                if done == last_step { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            let error = workspace.run_with(&step, RunOptions::new().progress(&stop)).unwrap_err();
            assert_eq!(error.kind(), kind);
            assert_eq!(floats(&workspace, "table"), [1.0, 2.0, 3.0]);
            assert_eq!(workspace.iter().len(), 5);
        }
    }
}
