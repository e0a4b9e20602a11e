//! Settings for loading and for running.

use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;

use super::Model;
use crate::error::{Error, Result, ensure};
use crate::formats::read_model;

/// How to load a model.
///
/// ```no_run
/// let plain = demitasse::Options::new().optimize(false).load("model.onnx")?;
/// # Ok::<(), demitasse::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) optimize: bool,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self { optimize: true }
    }

    /// Whether to rewrite the graph for speed, as by default. If not, each operator runs in float,
    /// as the file has it.
    pub fn optimize(mut self, optimize: bool) -> Self {
        self.optimize = optimize;
        self
    }

    /// Loads a model from a file, with any external data beside it.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(|cause| Error::io("read", path, cause))?;
        let model =
            read_model(bytes.into(), path.parent()).and_then(|model| Model::new(model, self));
        model.map_err(|error| error.within(format_args!("{path:?}")))
    }

    /// Loads a model from the contents of a file that has no external data.
    pub fn load_bytes(&self, bytes: impl Into<Vec<u8>>) -> Result<Model> {
        Model::new(read_model(bytes.into().into(), None)?, self)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

type Progress<'a> = &'a (dyn Fn(usize, usize) -> ControlFlow<()> + Sync);

/// How to do one run.
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct RunOptions<'a> {
    pub(super) fetch: Option<&'a [&'a str]>,
    progress: Option<Progress<'a>>,
}

impl<'a> RunOptions<'a> {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the values with these names in the graph, in place of the model's outputs.
    pub fn fetch(mut self, names: &'a [&'a str]) -> Self {
        self.fetch = Some(names);
        self
    }

    /// Calls `progress(done, total)` as the run advances, from the calling thread and from others.
    /// The unit is a sample where samples run one by one, and otherwise a step. A `Break` ends the
    /// run with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn progress(
        mut self,
        progress: &'a (dyn Fn(usize, usize) -> ControlFlow<()> + Sync),
    ) -> Self {
        self.progress = Some(progress);
        self
    }

    pub(super) fn report(&self, done: usize, total: usize) -> Result<()> {
        let goes_on = self.progress.is_none_or(|progress| progress(done, total).is_continue());
        ensure!(goes_on, Interrupted, "the run was interrupted");
        Ok(())
    }
}

impl fmt::Debug for RunOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOptions").field("fetch", &self.fetch).finish_non_exhaustive()
    }
}
