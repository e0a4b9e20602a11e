//! Loading a model, and the settings for it.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use demitasse_kernels::trim_heap;

use super::defaults::Defaults;
use super::net::{self, Blobs, InitializedNet};
use super::resources::Runtime;
use super::{Model, pairing};
use crate::context::Context;
use crate::error::{Error, Result, bail, ensure};
use crate::formats::{Imported, Net, OnnxModel, read_file, read_model};
use crate::graph::Pairing;
use crate::graph::passes::PassOptions;
use crate::limits::Memory;
use crate::ops::layers::InputRounding;
use crate::stop::{Condition, Stop};

/// How to load a model.
///
/// ```
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/caffe2/mnist_qconv")).unwrap();
/// let plain = demitasse::Options::new().optimize(false).load("../../digits/qcdq.onnx")?;
/// let net = demitasse::Options::new().init("init_net.pb").load("predict_net.pb")?;
/// # Ok::<(), demitasse::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    optimize: bool,
    activations: Option<u32>,
    context: Option<usize>,
    memory: Option<Memory>,
    init: Option<File>,
    pairings: Vec<(String, Pairing)>,
    threads: Option<usize>,
    timeout: Option<Duration>,
    stop_if: Option<OwnedCondition>,
}

/// The assertion keeps [`Options`] unwind-safe.
#[derive(Clone)]
struct OwnedCondition(Arc<AssertUnwindSafe<Box<dyn Fn() -> bool + Send + Sync>>>);

#[derive(Clone)]
enum File {
    At(PathBuf),
    Contents(Bytes),
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            optimize: true,
            activations: None,
            context: None,
            memory: None,
            init: None,
            pairings: Vec::new(),
            threads: None,
            timeout: None,
            stop_if: None,
        }
    }

    /// Whether to rewrite the graph for speed, as by default. If not, each operator runs in float,
    /// as the file has it.
    pub fn optimize(mut self, optimize: bool) -> Self {
        self.optimize = optimize;
        self
    }

    /// Lets the layers of an ONNX model that have quantized weights round a float input to so many
    /// `bits`, with a scale for each 32 values. That is faster, and changes the results a little. Any
    /// number but 8 fails the load.
    pub fn activations(mut self, bits: u32) -> Self {
        self.activations = Some(bits);
        self
    }

    /// The most tokens that a session of a [`LanguageModel`](crate::LanguageModel) holds. By default it
    /// is the file's context. A cache grows with use, so a large one costs nothing until it is filled.
    pub fn context(mut self, tokens: usize) -> Self {
        self.context = Some(tokens);
        self
    }

    /// The most bytes that the model's weights and the buffers of one run may take together. What
    /// would exceed it is refused with [`ErrorKind::Memory`](crate::ErrorKind::Memory) before it is
    /// allocated. The inputs of a run are the caller's, and do not count.
    ///
    /// On Linux, the default is half of the memory that the process may have. Elsewhere it is 16 GiB.
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.memory = Some(Memory::new(Some(bytes)));
        self
    }

    /// Gives the model threads of its own, so many with the caller's, which end when it is dropped.
    /// By default it shares those of the process, whose number [`set_num_threads`](crate::set_num_threads)
    /// sets. Results do not depend on it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Ends a load that takes longer with [`ErrorKind::TimedOut`](crate::ErrorKind::TimedOut). Each
    /// run has its own [`RunOptions::timeout`](crate::RunOptions::timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Like [`RunOptions::stop_if`](crate::RunOptions::stop_if), for the load.
    pub fn stop_if(mut self, condition: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.stop_if = Some(OwnedCondition(Arc::new(AssertUnwindSafe(Box::new(condition)))));
        self
    }

    /// Declares that the open first axis of this input is a batch, as that of a mask is. Where the
    /// model fixes another input's batch size at 1, and so runs samples one by one, each then gets
    /// its own row. That is the default if the file calls the axis a batch.
    ///
    /// It also says that an input's rows are unrelated, where a recurrent layer might take them for
    /// time steps.
    pub fn per_sample(mut self, input: impl Into<String>) -> Self {
        self.pairings.push((input.into(), Pairing::PerSample));
        self
    }

    /// The opposite of [`per_sample`](Self::per_sample): each sample gets the whole of this input,
    /// as it would a gallery to compare with.
    pub fn shared(mut self, input: impl Into<String>) -> Self {
        self.pairings.push((input.into(), Pairing::Shared));
        self
    }

    /// The Caffe2 init net that fills the model's weights. It is run once, at load.
    pub fn init(mut self, path: impl AsRef<Path>) -> Self {
        self.init = Some(File::At(path.as_ref().into()));
        self
    }

    /// Like [`init`](Self::init), with the contents of the file.
    pub fn init_bytes(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.init = Some(File::Contents(bytes.into().into()));
        self
    }

    /// Loads a model from a file, with any external data beside it.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        self.load_file(&File::At(path.as_ref().into()))
    }

    /// Loads a model from the contents of a file that has no external data.
    pub fn load_bytes(&self, bytes: impl Into<Vec<u8>>) -> Result<Model> {
        self.load_file(&File::Contents(bytes.into().into()))
    }

    /// Loads a model that shares an account of `memory` with whatever made its `bytes`.
    pub(crate) fn load_within(self, bytes: Bytes, memory: Memory) -> Result<Model> {
        Self { memory: Some(memory), ..self }.load_file(&File::Contents(bytes))
    }

    /// Calls `load` with what these options give any model: threads, a way to stop, and memory.
    pub(crate) fn load_with<T>(
        &self,
        load: impl FnOnce(Runtime, Option<&Stop>, Memory) -> Result<T>,
    ) -> Result<T> {
        check_activations(self.activations)?;
        let condition = self.stop_if.as_ref().map(|condition| &*condition.0.0 as Condition);
        let (stop, memory) = (Stop::new(self.timeout, condition), self.memory);
        let memory = memory.unwrap_or_else(|| Memory::new(None));
        let loaded = load(Runtime::new(self.threads)?, stop.as_ref(), memory)?;
        trim_heap();
        Ok(loaded)
    }

    /// The [`context`](Self::context), if no option is set that a language model has no use for.
    pub(crate) fn language_context(&self) -> Result<Option<usize>> {
        ensure!(
            self.optimize && self.init.is_none() && self.pairings.is_empty(),
            Value,
            "a language model is always optimized, and has no init net and no inputs to declare"
        );
        Ok(self.context)
    }

    fn load_file(&self, file: &File) -> Result<Model> {
        ensure!(
            self.context.is_none(),
            Value,
            "a context is given, but only a language model has one"
        );
        self.load_with(|runtime, stop, memory| {
            let model = self.prepare(file, runtime, stop, memory)?;
            // A pass may take a stop for a reason to leave the graph as it is.
            model.runtime.context(stop).check_stop().map_err(|error| file.blame(error))?;
            Ok(model)
        })
    }

    fn prepare(
        &self,
        file: &File,
        runtime: Runtime,
        stop: Option<&Stop>,
        memory: Memory,
    ) -> Result<Model> {
        let (cx, optimize) = (runtime.context(stop), self.optimize);
        match (file.import(memory)?, &self.init) {
            (Imported::Onnx(OnnxModel { mut graph, replaceable, metadata, rounding }), None) => {
                let rounding = rounding.or(self.activations.map(|_| InputRounding::default()));
                let options = PassOptions { optimize, keeps_weights: false, rounding };
                let defaults =
                    replaceable.map(|inputs| Box::new(Defaults::new(inputs, &self.pairings)));
                let optional = defaults.as_ref().map_or(&[][..], |defaults| &defaults.ports);
                pairing::declare(&mut graph.inputs, optional, &self.pairings)?;
                Model::from_graph(runtime, stop, graph, metadata, defaults, options)
                    .map_err(|error| file.blame(error))
            }
            (Imported::Onnx(..), Some(_)) => {
                bail!(Value, "an init net is given, but the model is ONNX, not a Caffe2 net")
            }
            (Imported::Caffe2(mut net), init) => {
                if let Some((name, _)) = self.pairings.first() {
                    bail!(
                        Value,
                        "input {name:?} is declared per-sample or shared, but a Caffe2 net never \
                         runs samples one by one"
                    );
                }
                let blobs = init.as_ref().map(|init| init.initialize(cx, &mut net)).transpose()?;
                Ok(Model::from_net(
                    runtime,
                    InitializedNet::new(net, blobs.unwrap_or_default(), optimize),
                    optimize,
                ))
            }
        }
    }
}

impl Model {
    /// Loads an ONNX or QONNX file, or a Caffe2 net, with the default [`Options`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().load(path)
    }
}

fn check_activations(bits: Option<u32>) -> Result<()> {
    match bits {
        None | Some(8) => Ok(()),
        Some(bits) => bail!(Value, "activations is {bits}, but they can be rounded only to 8 bits"),
    }
}

impl File {
    fn import(&self, memory: Memory) -> Result<Imported> {
        match self {
            Self::At(path) => read_model(read_file(path, memory)?, Some(path), memory)
                .map_err(|error| self.blame(error)),
            Self::Contents(bytes) => read_model(bytes.clone(), None, memory),
        }
    }

    /// Runs the file as the init net of `net`.
    fn initialize(&self, cx: Context, net: &mut Net) -> Result<Blobs> {
        match self.import(net.graph.memory).map_err(|error| error.within("the init net"))? {
            Imported::Caffe2(init) => {
                net::initialize(cx, init, net).map_err(|error| self.blame(error))
            }
            Imported::Onnx(..) => bail!(Value, "the init net is an ONNX model, not a Caffe2 net"),
        }
    }

    fn blame(&self, error: Error) -> Error {
        match self {
            Self::At(path) => error.within(format_args!("{path:?}")),
            Self::Contents(_) => error,
        }
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(path) => path.fmt(f),
            Self::Contents(bytes) => write!(f, "{} bytes", bytes.len()),
        }
    }
}

impl fmt::Debug for OwnedCondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a condition")
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
