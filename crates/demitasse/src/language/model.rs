//! A loaded language model.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[cfg(feature = "text")]
use once_cell::race::OnceBox;

use super::architectures;
use super::builder::Builder;
use super::settings::{Settings, Sizes};
#[cfg(feature = "text")]
use super::text::Tokenizer;
use crate::error::{Result, ensure};
use crate::formats::gguf::{self, Metadata, TensorGroup};
use crate::graph::passes::PassOptions;
use crate::limits::Memory;
use crate::runtime::{Options, Program, Runtime};
use crate::stop::Stop;

/// A language model from a GGUF file. Its [sessions](Self::session) run it, from any number of threads.
/// A clone shares the weights.
#[derive(Clone)]
pub struct LanguageModel(pub(super) Arc<Loaded>);

pub(super) struct Loaded {
    pub program: Program,
    pub runtime: Runtime,
    path: PathBuf,
    metadata: Metadata,
    architecture: String,
    sizes: Sizes,
    context: usize,
    tensor_types: Vec<TensorGroup>,
    #[cfg(feature = "text")]
    tokenizer: OnceBox<Tokenizer>,
}

impl Options {
    /// Loads a language model from a GGUF file. If it is in parts, `path` is the first.
    pub fn load_language_model(&self, path: impl AsRef<Path>) -> Result<LanguageModel> {
        let (path, context) = (path.as_ref(), self.language_context()?);
        let loaded = self.load_with(|runtime, stop, memory| {
            Loaded::new(path, context, runtime, stop, memory)
                .map_err(|error| error.within(format_args!("{path:?}")))
        })?;
        Ok(LanguageModel(Arc::new(loaded)))
    }
}

impl Loaded {
    fn new(
        path: &Path,
        context: Option<usize>,
        runtime: Runtime,
        stop: Option<&Stop>,
        mut memory: Memory,
    ) -> Result<Self> {
        let (metadata, tensors) = gguf::open(path, &mut memory)?;
        let (cx, settings) = (runtime.context(stop).with_memory(memory), Settings::new(&metadata)?);
        let build = architectures::find(settings.architecture)?;
        settings.check_supported()?;
        let tensor_types = tensors.groups();
        let weights = tensor_types.iter().map(|group| group.bytes).sum();
        memory.check(weights, "holding the weights")?;

        let mut builder = Builder::new(cx, settings, tensors)?;
        let sizes = builder.sizes;
        let context = context.unwrap_or(sizes.trained_context);
        ensure!(context > 0, Value, "context is 0, but must be at least 1");
        let logits = build(&mut builder)?;
        let options = PassOptions { optimize: true, ..PassOptions::default() };
        let program = Program::new(cx, builder.finish(logits)?, options)?;
        let (path, architecture) = (path.into(), settings.architecture.into());
        Ok(Self {
            program,
            runtime,
            path,
            metadata,
            architecture,
            sizes,
            context,
            tensor_types,
            #[cfg(feature = "text")]
            tokenizer: OnceBox::new(),
        })
    }
}

impl LanguageModel {
    /// Loads a GGUF file with the default [`Options`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().load_language_model(path)
    }

    /// The file that it came from.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The kind of network, such as `llama`.
    pub fn architecture(&self) -> &str {
        &self.0.architecture
    }

    /// What the file calls the model.
    pub fn name(&self) -> Option<&str> {
        self.metadata().get("general.name").ok().flatten()
    }

    /// How many tokens there are, and so how many logits each position has.
    pub fn vocabulary_size(&self) -> usize {
        self.0.sizes.vocabulary
    }

    /// The most tokens that a session holds.
    pub fn context(&self) -> usize {
        self.0.context
    }

    /// The context that the file states.
    pub fn trained_context(&self) -> usize {
        self.0.sizes.trained_context
    }

    /// How many layers a token passes through.
    pub fn layers(&self) -> usize {
        self.0.sizes.layers
    }

    /// The channels of a token between layers.
    pub fn width(&self) -> usize {
        self.0.sizes.width
    }

    /// The types of the file's tensors, from the one that takes most bytes down.
    pub fn tensor_types(&self) -> &[TensorGroup] {
        &self.0.tensor_types
    }

    /// The file's tokenizer, which the first call builds. If it is not implemented, sessions still
    /// give logits.
    #[cfg(feature = "text")]
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        let read = || Tokenizer::read(self.metadata(), self.memory()).map(Box::new);
        let tokenizer = self.0.tokenizer.get_or_try_init(read);
        tokenizer.map_err(|error| error.within(format_args!("{:?}", self.0.path)))
    }

    pub(crate) fn metadata(&self) -> &Metadata {
        &self.0.metadata
    }

    /// The account of memory, with the weights in it.
    pub(crate) fn memory(&self) -> Memory {
        self.0.program.graph.memory
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanguageModel")
            .field("path", &self.0.path)
            .field("architecture", &self.0.architecture)
            .finish_non_exhaustive()
    }
}
