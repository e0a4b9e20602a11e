//! A loaded model.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::batch::Batch;
use super::defaults::Defaults;
use super::execute::{AfterStep, Inputs, execute};
use super::net::InitializedNet;
use super::parts::Parts;
use super::plan::Plan;
use super::program::Program;
use super::resources::Runtime;
use super::steps::{self, Profile};
use super::{Port, RunOptions, Step, pairing};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::formats::{Description, FileMetadata};
use crate::graph::passes::PassOptions;
use crate::graph::{Graph, Terminal};
use crate::ops::elementwise::StoreAs;
use crate::ops::evaluate_one;
use crate::stop::Stop;
use crate::tensor::{Tensor, TensorType, TensorView};

/// A network that is ready to run. Several threads may run it at once.
pub struct Model {
    network: Network,
    optimize: bool,
    outputs: Vec<Port>,
    pub(super) runtime: Runtime,
}

enum Network {
    /// A graph whose file says which values are inputs and which are constants.
    Fixed {
        program: Arc<Program>,
        metadata: FileMetadata,
        inputs: Vec<Port>,
        defaults: Option<Box<Defaults>>,
    },
    Net(Box<InitializedNet>),
}

impl Model {
    pub(super) fn from_graph(
        runtime: Runtime,
        stop: Option<&Stop>,
        graph: Graph,
        metadata: FileMetadata,
        defaults: Option<Box<Defaults>>,
        options: PassOptions,
    ) -> Result<Self> {
        let (cx, optimize) = (runtime.context(stop), options.optimize);
        let mut program = Program::new(cx, graph, options)?;
        let kept = defaults.as_ref().map_or(0, |defaults| defaults.bytes());
        program
            .graph
            .memory
            .take(kept, "keeping the file, for inputs that replace initializers,")?;
        let program = Arc::new(program);
        let mut outputs = program.graph.outputs.clone();
        // Planning now reports a bad model at load, and corrects the declared outputs, which exporters get wrong.
        if let Some(inputs) =
            program.graph.inputs.iter().map(fixed_type).collect::<Option<Vec<_>>>()
        {
            let graph = &program.plan(cx, &inputs, None, optimize)?.graph;
            for (port, output) in outputs.iter_mut().zip(&graph.outputs) {
                if let Some(inferred) = graph.type_of(output.value) {
                    port.dtype = Some(inferred.dtype);
                    port.shape = Some(inferred.shape.iter().copied().map(Some).collect());
                    port.size_names.clear();
                }
            }
        }
        let inputs = program.graph.inputs.iter().map(Port::new).collect();
        Ok(Self::new(
            runtime,
            Network::Fixed { program, metadata, inputs, defaults },
            &outputs,
            optimize,
        ))
    }

    pub(super) fn from_net(runtime: Runtime, net: InitializedNet, optimize: bool) -> Self {
        let outputs = net.net.graph.outputs.clone();
        Self::new(runtime, Network::Net(Box::new(net)), &outputs, optimize)
    }

    fn new(runtime: Runtime, network: Network, outputs: &[Terminal], optimize: bool) -> Self {
        let outputs = outputs.iter().map(Port::new).collect();
        Self { network, optimize, outputs, runtime }
    }

    /// The inputs that a run needs. For a Caffe2 net, those are the blobs that its init net does not
    /// fill, or seems to fill only with a placeholder.
    pub fn inputs(&self) -> &[Port] {
        match &self.network {
            Network::Fixed { inputs, .. } => inputs,
            Network::Net(net) => &net.inputs,
        }
    }

    /// The inputs that a run may give or leave out. For an ONNX model, those are the inputs that have
    /// an initializer. For a Caffe2 net, they are all the blobs of its init net, and any declared
    /// input that it does not read.
    pub fn optional_inputs(&self) -> &[Port] {
        match &self.network {
            Network::Fixed { defaults, .. } => {
                defaults.as_ref().map_or(&[], |defaults| &defaults.ports)
            }
            Network::Net(net) => &net.optional_inputs,
        }
    }

    /// The outputs that a run gives, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// Things in the file that are legal, but probably not what its author meant.
    pub fn warnings(&self) -> &[String] {
        &self.graph().warnings
    }

    /// The files of external data that an ONNX model names.
    pub fn data_files(&self) -> &[PathBuf] {
        match &self.network {
            Network::Fixed { metadata, .. } => &metadata.data_files,
            Network::Net(_) => &[],
        }
    }

    /// What an ONNX file says about itself.
    pub fn description(&self) -> Option<&Description> {
        match &self.network {
            Network::Fixed { metadata, .. } => Some(&metadata.description),
            Network::Net(_) => None,
        }
    }

    /// The limit on the model's memory, in bytes. See [`Options::max_memory`](crate::Options::max_memory).
    pub fn max_memory(&self) -> usize {
        self.graph().memory.limit()
    }

    /// Runs the model, and returns each output with its name.
    ///
    /// A model that fixes its batch size at 1 takes any number of samples along the first axis. It
    /// refuses them where they may be time steps, or where another input could be
    /// [per-sample](crate::Options::per_sample) or [shared](crate::Options::shared), until that is declared.
    pub fn run(&self, inputs: &[(&str, TensorView)]) -> Result<Vec<(String, Tensor)>> {
        self.run_with(inputs, RunOptions::new())
    }

    /// Like [`run`](Self::run), with a choice of outputs, a timeout or callbacks.
    pub fn run_with(
        &self,
        inputs: &[(&str, TensorView)],
        options: RunOptions,
    ) -> Result<Vec<(String, Tensor)>> {
        let mut outputs = self.run_wide(inputs, options)?;
        if options.fetch.is_some() {
            self.restore_types(&mut outputs)?;
        }
        Ok(outputs)
    }

    /// Whether samples like this one may be joined along their first axes, and run as one batch.
    ///
    /// Where a recurrent layer may take that axis for time, this is an error. If the input is declared
    /// [per-sample](crate::Options::per_sample) it is `false`, and each sample needs a run of its own.
    pub fn can_join(&self, sample: &[(&str, TensorView)]) -> Result<bool> {
        let cx = self.runtime.context(None);
        let (program, batch) = self.bind(cx, sample)?;
        pairing::can_join(cx, &program.graph, &batch)
    }

    /// The inputs of a run for each sample, or of a single run if the samples cannot be told apart.
    pub(crate) fn split(
        &self,
        inputs: &[(&str, TensorView)],
    ) -> Result<Vec<Vec<(String, Tensor)>>> {
        let cx = self.runtime.context(None);
        let (program, batch) = self.bind(cx, inputs)?;
        let batch = pairing::narrow(cx, &program.graph, batch)?;
        let run = |index| {
            let named = program.graph.inputs.iter().zip(batch.sample(index)?);
            named.map(|(input, view)| Ok((input.name.clone(), view.to_tensor()?))).collect()
        };
        (0..batch.samples).map(run).collect()
    }

    /// Whether a run of an ONNX model can fetch this value. Loading drops the constants that it has
    /// folded or packed.
    pub(crate) fn can_fetch(&self, name: &str) -> bool {
        matches!(&self.network, Network::Fixed { program, .. } if program.can_fetch(name))
    }

    /// Like [`run_with`](Self::run_with), but fetches floats of 16 bits as they are computed, in float32.
    pub(super) fn run_wide(
        &self,
        inputs: &[(&str, TensorView)],
        options: RunOptions,
    ) -> Result<Vec<(String, Tensor)>> {
        if inputs.is_empty()
            && let Some(weights) = self.fetch_weights(options)
        {
            return Ok(weights);
        }
        let stop = options.stop();
        let cx = self.runtime.context(stop.as_ref());
        let (program, batch) = self.bind(cx, inputs)?;
        let plan = program.plan(cx, &batch.types, options.fetch, self.optimize)?;
        let run_part = |cx: Context, plan: &Plan, inputs: &[TensorView]| {
            self.execute(cx, plan, &mut Inputs::Borrowed(inputs), &mut |_, _| Ok(()))
        };
        if let Some(parts) = Parts::new(cx, &plan, &batch)
            && let Some(outputs) = parts.run(cx, &options, run_part)?
        {
            return Ok(plan.name(outputs));
        }
        let run = |cx: Context, inputs: &[TensorView], options: RunOptions| {
            self.run_plan(cx, &program, &plan, &mut Inputs::Borrowed(inputs), options)
        };
        let outputs = match batch.samples {
            1 => run(cx, &batch.sample(0)?, options)?,
            _ => batch
                .run_each(cx, &plan, &options, |cx, inputs| run(cx, inputs, options.silent()))?,
        };
        Ok(plan.name(outputs))
    }

    /// The steps that would run for inputs of these types and shapes.
    pub fn steps(&self, inputs: &[(&str, TensorView)]) -> Result<Vec<Step>> {
        let cx = self.runtime.context(None);
        let (program, batch) = self.bind(cx, inputs)?;
        let mut listed = Vec::new();
        steps::list(cx, &*program.plan(cx, &batch.types, None, self.optimize)?, &mut listed);
        Ok(listed)
    }

    /// Runs the model once, and returns its steps with the time that each took. Where samples run
    /// one by one, only the first does. If a NaN makes the run fall back on float, so do the steps.
    pub fn profile(&self, inputs: &[(&str, TensorView)]) -> Result<Vec<Step>> {
        let cx = self.runtime.context(None);
        let (program, batch) = self.bind(cx, inputs)?;
        ensure!(batch.samples > 0, Value, "the batch is empty, so there is nothing to time");
        let (plan, sample) =
            (program.plan(cx, &batch.types, None, self.optimize)?, batch.sample(0)?);
        program.with_float_fallback(cx, &plan, None, |plan| {
            let mut profile = Profile::start();
            self.execute(cx, plan, &mut Inputs::Borrowed(&sample), &mut |own, done| {
                profile.note(own, done - 1);
                Ok(())
            })?;
            Ok(profile.steps)
        })
    }

    fn graph(&self) -> &Graph {
        match &self.network {
            Network::Fixed { program, .. } => &program.graph,
            Network::Net(net) => &net.net.graph,
        }
    }

    pub(super) fn net(&self) -> Option<&InitializedNet> {
        match &self.network {
            Network::Fixed { .. } => None,
            Network::Net(net) => Some(net),
        }
    }

    pub(super) fn is_optimized(&self) -> bool {
        self.optimize
    }

    /// Runs `plan`, which `program` made for `options`.
    pub(super) fn run_plan(
        &self,
        cx: Context,
        program: &Program,
        plan: &Plan,
        inputs: &mut Inputs,
        options: RunOptions,
    ) -> Result<Vec<Tensor>> {
        program.with_float_fallback(cx, plan, options.fetch, |plan| {
            self.execute(cx, plan, inputs, &mut |own, done| {
                // A body counts as one step.
                if std::ptr::eq(own, plan) {
                    options.report(done, plan.graph.nodes().len())
                } else {
                    Ok(())
                }
            })
        })
    }

    /// The program that takes these inputs, and the inputs in its order.
    pub(super) fn bind<'a>(
        &self,
        cx: Context,
        inputs: &[(&str, TensorView<'a>)],
    ) -> Result<(Arc<Program>, Batch<'a>)> {
        let names = inputs.iter().map(|input| input.0);
        let program = match &self.network {
            Network::Fixed { program, defaults: Some(defaults), .. } => {
                defaults.program(cx, program, names)?
            }
            Network::Fixed { program, .. } => Arc::clone(program),
            Network::Net(net) => net.program(cx, names)?,
        };
        let batch = Batch::new(&program.graph.inputs, inputs)?;
        pairing::check(cx, &program.graph, &batch)?;
        Ok((program, batch))
    }

    /// Gives fetched values the 16-bit types that they have in the file.
    fn restore_types(&self, fetched: &mut [(String, Tensor)]) -> Result<()> {
        let Network::Fixed { program, metadata, .. } = &self.network else { return Ok(()) };
        let cx = self.runtime.context(None).with_memory(program.graph.memory);
        for (name, tensor) in fetched {
            if let Some(dtype) = metadata.small_floats.get(name).and_then(|format| format.dtype) {
                *tensor = evaluate_one(cx, &StoreAs(dtype), &[tensor.view()])?;
            }
        }
        Ok(())
    }

    /// The values to fetch, if an init net has them all. Reading them takes no input.
    fn fetch_weights(&self, options: RunOptions) -> Option<Vec<(String, Tensor)>> {
        let net = self.net()?;
        let blob = |&name: &&str| Some((name.to_owned(), net.untouched_blob(name)?.clone()));
        options.fetch?.iter().map(blob).collect()
    }

    fn execute(
        &self,
        cx: Context,
        plan: &Plan,
        inputs: &mut Inputs,
        after_step: AfterStep,
    ) -> Result<Vec<Tensor>> {
        let mut scratch = self.runtime.idle.take();
        let outputs = execute(cx, plan, inputs, None, &mut scratch, after_step);
        self.runtime.idle.give(scratch);
        outputs
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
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
