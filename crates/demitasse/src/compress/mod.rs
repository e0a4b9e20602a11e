//! Rewriting an ONNX model with codebooks for weights.

mod assessment;
mod calibration;
mod coding;
mod destination;
mod job;
mod progress;
mod random_inputs;
mod report;
mod samples;
mod trials;
mod twins;
mod weight_tensor;
mod widths;

use std::fmt;
use std::path::Path;

use bytes::Bytes;

pub use self::assessment::Assessment;
use self::destination::Destination;
use self::job::{Job, Outcome};
use self::progress::Progress;
pub use self::report::CompressedLayer;
use crate::error::{Result, ensure};
use crate::formats::read_file;
use crate::formats::rewrite::Document;
use crate::limits::Memory;
use crate::ops::codebook::check_width;
use crate::progress::Callback;
use crate::runtime::check_activations;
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
    activations: Option<u32>,
    max_memory: Option<usize>,
    assess: Option<&'a (dyn Fn(Assessment) + Sync)>,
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
    /// wider codes. Those and the scales add about an eighth to the total.
    pub fn bits(mut self, bits: u32) -> Self {
        self.bits = Some(bits);
        self
    }

    /// Lets the layers round their inputs to so many `bits`, which must be 8, so that they run on integer
    /// kernels. The file records that. Convolutions are fastest if it is also [calibrated](Self::calibrate).
    pub fn activations(mut self, bits: u32) -> Self {
        self.activations = Some(bits);
        self
    }

    /// Runs the new model beside the original, and calls `assess` with the outcome once it is written.
    pub fn assess(mut self, assess: &'a (dyn Fn(Assessment) + Sync)) -> Self {
        self.assess = Some(assess);
        self
    }

    /// Runs the model on these inputs, whose first axis counts the samples, to choose the codes that
    /// change its layers' outputs least. It needs [`bits`](Self::bits).
    pub fn calibrate(mut self, samples: &'a [(&'a str, TensorView<'a>)]) -> Self {
        self.samples = Some(samples);
        self
    }

    /// Limits the memory of the whole work, as [`Options::max_memory`](crate::Options::max_memory) does
    /// that of a model.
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
        check_activations(self.activations)?;
        self.bits.map_or(Ok(()), check_width)
    }

    fn write(&self, document: &Document, to: &Destination) -> Result<Vec<CompressedLayer>> {
        let progress = Progress::new(self.progress);
        let Outcome { contents, layers, batches, warnings } =
            Job::new(document, &progress, self.activations.is_some())?
                .run(self.bits, self.samples)?;
        let contents = Bytes::from(contents);
        // This comes first, so that an interrupted call has written nothing.
        let assess =
            |_| Assessment::new((document, contents.clone()), batches, warnings, &progress);
        let assessment = self.assess.map(assess).transpose()?;
        progress.report()?;
        to.write(&contents)?;
        self.assess.zip(assessment).into_iter().for_each(|(assess, assessment)| assess(assessment));
        Ok(layers)
    }
}

impl fmt::Debug for Compressor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compressor").field("bits", &self.bits).finish_non_exhaustive()
    }
}
