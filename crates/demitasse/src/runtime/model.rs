//! A loaded model, with its cache of plans.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::batch::Batch;
use super::plan::{Plan, Scratch};
use super::{Options, Port, RunOptions, Step};
use crate::context::{Context, lock};
use crate::error::{Result, Signal, bail, ensure};
use crate::formats::{Imported, Net};
use crate::graph::{Graph, Terminal, passes};
use crate::tensor::{Tensor, TensorType, TensorView, byte_count};

/// How many plans a model keeps. They share their weights.
const CACHED_PLANS: usize = 16;

/// A network that is ready to run. Several threads may run it at once.
pub struct Model {
    graph: Graph,
    optimize: bool,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// From the least recently used.
    plans: Mutex<Vec<CachedPlan>>,
    idle_scratch: Mutex<Vec<Scratch>>,
}

struct CachedPlan {
    inputs: Vec<TensorType>,
    optimize: bool,
    plan: Arc<Plan>,
}

impl Model {
    /// Loads an ONNX or QONNX file with the default [`Options`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().load(path)
    }

    pub(crate) fn new(imported: Imported, options: &Options) -> Result<Self> {
        let (Imported::Onnx(mut graph) | Imported::Caffe2(Net { mut graph, .. })) = imported;
        let cx = Context::current()?;
        passes::prepare(cx, &mut graph, options.optimize)?;
        let ports = |terminals: &[Terminal]| terminals.iter().cloned().map(Port).collect();
        let mut model = Self {
            optimize: options.optimize,
            inputs: ports(&graph.inputs),
            outputs: ports(&graph.outputs),
            graph,
            plans: Mutex::default(),
            idle_scratch: Mutex::default(),
        };
        // Planning now reports a bad model at load, and corrects the declared outputs, which exporters get wrong.
        if let Some(inputs) = model.graph.inputs.iter().map(fixed_type).collect::<Option<Vec<_>>>()
        {
            inputs.iter().try_for_each(|input| byte_count(input.dtype, &input.shape).map(drop))?;
            let graph = &model.plan(cx, &inputs, None, model.optimize)?.graph;
            for (Port(port), output) in model.outputs.iter_mut().zip(&graph.outputs) {
                if let Some(inferred) = graph.type_of(output.value) {
                    port.dtype = Some(inferred.dtype);
                    port.shape = Some(inferred.shape.iter().copied().map(Some).collect());
                }
            }
        }
        Ok(model)
    }

    /// The inputs that a run needs.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs that a run gives, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// Things in the file that are legal, but probably not what its author meant.
    pub fn warnings(&self) -> &[String] {
        &self.graph.warnings
    }

    /// Runs the model, and returns each output with its name.
    ///
    /// A model that fixes its batch size at 1 takes any number of samples along the first axis.
    pub fn run(&self, inputs: &[(&str, TensorView)]) -> Result<Vec<(String, Tensor)>> {
        self.run_with(inputs, RunOptions::new())
    }

    /// Like [`run`](Self::run), with a choice of outputs or a progress callback.
    pub fn run_with(
        &self,
        inputs: &[(&str, TensorView)],
        options: RunOptions,
    ) -> Result<Vec<(String, Tensor)>> {
        let (cx, batch) = (Context::current()?, Batch::new(&self.graph.inputs, inputs)?);
        let plan = self.plan(cx, &batch.types, options.fetch, self.optimize)?;
        let run = |cx, inputs: &[TensorView], progress: RunOptions| {
            let execute = |plan: &Plan| {
                self.execute(cx, plan, inputs, &mut |done| {
                    progress.report(done, plan.graph.nodes().len())
                })
            };
            match execute(&plan) {
                // Levels cannot carry a NaN to the outputs, as the file's floats would.
                Err(error) if error.is(Signal::NanHasNoLevel) => {
                    execute(&*self.plan(cx, &batch.types, options.fetch, false)?)
                }
                outcome => outcome,
            }
        };
        let outputs = match batch.samples {
            1 => run(cx, &batch.sample(0)?, options)?,
            _ => batch.run_each(cx, &options, |cx, inputs| run(cx, inputs, RunOptions::new()))?,
        };
        Ok(plan.graph.outputs.iter().map(|output| output.name.clone()).zip(outputs).collect())
    }

    /// The steps that would run for inputs of these types and shapes.
    pub fn steps(&self, inputs: &[(&str, TensorView)]) -> Result<Vec<Step>> {
        let batch = Batch::new(&self.graph.inputs, inputs)?;
        let graph = &self.plan(Context::current()?, &batch.types, None, self.optimize)?.graph;
        Ok(graph.nodes().iter().map(|node| Step::new(graph, node)).collect())
    }

    /// Runs the model once, and returns its steps with the time that each took. Where samples run
    /// one by one, only the first does.
    pub fn profile(&self, inputs: &[(&str, TensorView)]) -> Result<Vec<Step>> {
        let (cx, batch) = (Context::current()?, Batch::new(&self.graph.inputs, inputs)?);
        ensure!(batch.samples > 0, Value, "the batch is empty, so there is nothing to time");
        let plan = self.plan(cx, &batch.types, None, self.optimize)?;
        let mut steps = self.steps(inputs)?;
        let mut start = Instant::now();
        self.execute(cx, &plan, &batch.sample(0)?, &mut |done| {
            let end = Instant::now();
            steps[done - 1].time = Some(end - std::mem::replace(&mut start, end));
            Ok(())
        })?;
        Ok(steps)
    }

    fn execute(
        &self,
        cx: Context,
        plan: &Plan,
        inputs: &[TensorView],
        after_step: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let mut scratch = lock(&self.idle_scratch).pop().unwrap_or_default();
        let outputs = plan.run(cx, inputs, &mut scratch, after_step);
        lock(&self.idle_scratch).push(scratch);
        outputs
    }

    fn plan(
        &self,
        cx: Context,
        inputs: &[TensorType],
        fetch: Option<&[&str]>,
        optimize: bool,
    ) -> Result<Arc<Plan>> {
        let serves = |cached: &CachedPlan| {
            let names = cached.plan.graph.outputs.iter().map(|output| output.name.as_str());
            let gives_outputs = match fetch {
                Some(fetch) => names.eq(fetch.iter().copied()),
                None => names.eq(self.outputs.iter().map(Port::name)),
            };
            cached.inputs == inputs && cached.optimize == optimize && gives_outputs
        };
        let mut plans = lock(&self.plans);
        if let Some(index) = plans.iter().rposition(serves) {
            let plan = Arc::clone(&plans[index].plan);
            plans[index..].rotate_left(1);
            return Ok(plan);
        }
        drop(plans);

        let mut graph = self.graph.clone();
        if let Some(names) = fetch {
            graph.outputs = names.iter().map(|name| self.fetched(name)).collect::<Result<_>>()?;
        }
        let plan = Arc::new(Plan::new(cx, graph, inputs, optimize)?);
        let mut plans = lock(&self.plans);
        if plans.len() == CACHED_PLANS {
            plans.remove(0);
        }
        plans.push(CachedPlan { inputs: inputs.to_vec(), optimize, plan: Arc::clone(&plan) });
        Ok(plan)
    }

    fn fetched(&self, name: &str) -> Result<Terminal> {
        match self.graph.names.get(name) {
            Some(&value) => Ok(Terminal { name: name.to_owned(), value, dtype: None, shape: None }),
            None => bail!(
                Value,
                "cannot fetch {name:?}: no value has that name, or it was packed into a layer's weights"
            ),
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .finish_non_exhaustive()
    }
}

/// An input's type, if the model leaves nothing about it open.
fn fixed_type(input: &Terminal) -> Option<TensorType> {
    Some(TensorType {
        dtype: input.dtype?,
        shape: input.shape.as_ref()?.iter().copied().collect::<Option<_>>()?,
    })
}
