//! Rewriting an ONNX model with codebooks for weights.

mod calibration;
mod coding;
mod destination;
mod job;
mod report;
mod widths;

use std::cell::Cell;
use std::fmt;
use std::path::Path;

use self::destination::Destination;
use self::job::Job;
pub use self::report::CompressedLayer;
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::formats::read_file;
use crate::formats::rewrite::Document;
use crate::limits::Memory;
use crate::ops::codebook::check_width;
use crate::progress::{self, Callback};
use crate::tensor::TensorView;

/// Writes a smaller copy of an ONNX or QONNX model, whose weights are codes that standard operators
/// decode. All else in the model is kept.
///
/// ```no_run
/// for layer in demitasse::Compressor::new().bits(4).compress("model.onnx", "small.onnx")? {
///     println!("{}: {} bytes, error {:.3}", layer.name(), layer.bytes(), layer.error());
/// }
/// # Ok::<(), demitasse::Error>(())
/// ```
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct Compressor<'a> {
    bits: Option<u32>,
    max_memory: Option<usize>,
    samples: Option<&'a [(&'a str, TensorView<'a>)]>,
    progress: Option<Callback<'a>>,
}

impl<'a> Compressor<'a> {
    /// A compressor that packs only what it can without loss: weights that go through a quantizer,
    /// and those with few distinct values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives all other weights codes of this width, from 1 to 16. Below 8, the smallest tensors get
    /// wider codes, which add at most an eighth to the total.
    pub fn bits(mut self, bits: u32) -> Self {
        self.bits = Some(bits);
        self
    }

    /// Runs the model on these inputs, whose first axis counts the samples, to correct its biases
    /// and to give the wider codes to the tensors that need them most. It needs [`bits`](Self::bits).
    pub fn calibrate(mut self, samples: &'a [(&'a str, TensorView<'a>)]) -> Self {
        self.samples = Some(samples);
        self
    }

    /// Limits the model and its external data, and each run that calibrates, as
    /// [`Options::max_memory`](crate::Options::max_memory) does.
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.max_memory = Some(bytes);
        self
    }

    /// Calls `progress(done, total)` as the work advances. `total` may grow. A `Break` ends the work
    /// with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn progress(mut self, progress: Callback<'a>) -> Self {
        self.progress = Some(progress);
        self
    }

    /// Compresses the file `model`, with any external data beside it, into the single file `output`.
    /// That appears whole or not at all, and must not be a file of the model.
    pub fn compress(
        &self,
        model: impl AsRef<Path>,
        output: impl AsRef<Path>,
    ) -> Result<Vec<CompressedLayer>> {
        self.check()?;
        let path = model.as_ref();
        let memory = Memory::new(self.max_memory);
        let document = Document::new(read_file(path, memory)?, Some(path), memory)
            .map_err(|error| error.within(format_args!("{path:?}")))?;
        let destination = Destination::new(output.as_ref(), document.data_files().chain([path]))?;
        self.write(&document, &destination)
    }

    /// Like [`compress`](Self::compress), from the contents of a file that has no external data.
    pub fn compress_bytes(
        &self,
        model: impl Into<Vec<u8>>,
        output: impl AsRef<Path>,
    ) -> Result<Vec<CompressedLayer>> {
        self.check()?;
        let document = Document::new(model.into().into(), None, Memory::new(self.max_memory))?;
        self.write(&document, &Destination::new(output.as_ref(), std::iter::empty())?)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.bits.is_some() || self.samples.is_none(),
            Value,
            "samples to calibrate on are given, so a number of bits must be too"
        );
        self.bits.map_or(Ok(()), check_width)
    }

    fn write(&self, document: &Document, to: &Destination) -> Result<Vec<CompressedLayer>> {
        let progress = Progress { callback: self.progress, done: 0.into(), total: 0.into() };
        let job = Job { cx: Context::current()?, document, progress: &progress };
        let (contents, report) = job.run(self.bits, self.samples)?;
        progress.report()?;
        to.write(&contents)?;
        Ok(report)
    }
}

impl fmt::Debug for Compressor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compressor").field("bits", &self.bits).finish_non_exhaustive()
    }
}

/// A count of steps, each of which deals with one tensor.
struct Progress<'a> {
    callback: Option<Callback<'a>>,
    done: Cell<usize>,
    total: Cell<usize>,
}

impl Progress<'_> {
    fn expect(&self, steps: usize) {
        self.total.update(|total| total + steps);
    }

    fn advance(&self) -> Result<()> {
        self.done.update(|done| done + 1);
        self.report()
    }

    fn report(&self) -> Result<()> {
        progress::report(self.callback, self.done.get(), self.total.get())
    }
}
