//! Rewriting an ONNX model with codebooks for weights.

mod agreement;
mod assessment;
mod block_coding;
mod calibration;
mod channel_coding;
mod codebook;
mod feedback;
mod folding;
mod job;
mod judging;
mod kmeans;
mod leftovers;
mod noise;
mod progress;
mod random_inputs;
mod report;
mod rounding;
mod samples;
mod screening;
mod trials;
mod twins;
mod weight_tensor;
mod widths;
mod winograd;

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};

pub use self::agreement::output_cosine;
pub use self::assessment::Assessment;
pub use self::block_coding::encode_blocks;
use self::codebook::check_width;
pub use self::codebook::encode;
use self::job::Request;
use self::judging::Judged;
use self::progress::Progress;
pub use self::report::CompressedLayer;
pub use self::samples::SampleRun;
use self::samples::Samples;
use crate::destination::Destination;
use crate::error::{Error, Result, ensure};
use crate::formats::read_file;
use crate::formats::rewrite::Document;
use crate::limits::Memory;
use crate::progress::Callback;
use crate::runtime::Options;
use crate::tensor::TensorView;

/// Protobuf's parsers refuse a longer message.
const MAX_FILE_BYTES: usize = i32::MAX as usize;

/// Writes a smaller copy of an ONNX or QONNX model, whose weights are codes that standard operators
/// decode. All else in the model is kept. The result is run beside the original, and is written only
/// if it is [close enough](Self::min_cosine).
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
    min_cosine: Option<f64>,
    max_memory: Option<usize>,
    assess: Option<&'a (dyn Fn(Assessment) + Sync)>,
    samples: Option<&'a [(&'a str, TensorView<'a>)]>,
    runs: Option<&'a [SampleRun<'a>]>,
    sample_files: &'a [PathBuf],
    per_sample: &'a [String],
    shared: &'a [String],
    progress: Option<Callback<'a>>,
}

impl<'a> Compressor<'a> {
    /// The default of [`min_cosine`](Self::min_cosine). Below it, a classifier's answers often change.
    pub const MIN_COSINE: f64 = 0.9;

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

    /// Lets the layers round their inputs to so many `bits`, from 2 to 8, so that they run on integer
    /// kernels. The file records that. Convolutions are fastest if it is also [calibrated](Self::calibrate),
    /// which fewer than 8 bits need. Dense layers always take 8.
    pub fn activations(mut self, bits: u32) -> Self {
        self.activations = Some(bits);
        self
    }

    /// Fails with [`ErrorKind::Value`](crate::ErrorKind::Value), and writes nothing, if any output's
    /// [`output_cosine`] with the original's is below this. It is from 0 to 1, and 0 accepts any result.
    ///
    /// If the models cannot be compared, the result is written unchecked, and its
    /// [`Assessment::cosine`] is `None`.
    pub fn min_cosine(mut self, cosine: f64) -> Self {
        self.min_cosine = Some(cosine);
        self
    }

    /// Calls `assess` with how the new model compares with the original, once it is written.
    pub fn assess(mut self, assess: &'a (dyn Fn(Assessment) + Sync)) -> Self {
        self.assess = Some(assess);
        self
    }

    /// Runs the model on these inputs, whose first axis counts the samples, to choose the codes that
    /// change its layers' outputs least. It needs [`bits`](Self::bits).
    pub fn calibrate(mut self, samples: &'a [(&'a str, TensorView<'a>)]) -> Self {
        (self.samples, self.runs) = (Some(samples), None);
        self
    }

    /// Like [`calibrate`](Self::calibrate), with the inputs of several runs, whose sizes may differ.
    pub fn calibrate_runs(mut self, runs: &'a [SampleRun<'a>]) -> Self {
        (self.samples, self.runs) = (None, Some(runs));
        self
    }

    /// Declares these inputs of the samples [per-sample](Options::per_sample).
    pub fn per_sample(mut self, inputs: &'a [String]) -> Self {
        self.per_sample = inputs;
        self
    }

    /// Declares these inputs of the samples [shared](Options::shared).
    pub fn shared(mut self, inputs: &'a [String]) -> Self {
        self.shared = inputs;
        self
    }

    /// Names the files that the samples came from, so that the output cannot replace one.
    pub fn sample_files(mut self, files: &'a [PathBuf]) -> Self {
        self.sample_files = files;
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
        let unused = document.unused_locations().map(|location| path.with_file_name(location));
        let files = document.data_files().chain([path]).map(PathBuf::from).chain(unused);
        let to = Destination::new(output.as_ref())?.protect("the model", files)?;
        self.write(document, to)
    }

    /// Like [`compress`](Self::compress), from the contents of a file that has no external data.
    pub fn compress_bytes(
        &self,
        model: impl Into<Vec<u8>>,
        output: impl AsRef<Path>,
    ) -> Result<Vec<CompressedLayer>> {
        self.check()?;
        let document = Document::new(model.into().into(), None, Memory::new(self.max_memory))?;
        self.write(document, Destination::new(output.as_ref())?)
    }

    fn check(&self) -> Result<()> {
        let has_samples = self.samples.is_some() || self.runs.is_some();
        ensure!(
            self.bits.is_some() || !has_samples,
            Value,
            "samples to calibrate on are given, so a number of bits must be too"
        );
        if let Some(name) = self.per_sample.iter().chain(self.shared).next() {
            ensure!(
                has_samples,
                Value,
                "input {name:?} is declared per-sample or shared, so samples to calibrate on must be given"
            );
        }
        if let Some(cosine) = self.min_cosine {
            ensure!(
                (0.0..=1.0).contains(&cosine),
                Value,
                "min_cosine is {cosine}, but must be from 0 to 1"
            );
        }
        if let Some(bits) = self.activations {
            ensure!(
                (2..=8).contains(&bits),
                Value,
                "activations is {bits}, but must be from 2 to 8"
            );
            ensure!(
                bits == 8 || has_samples,
                Value,
                "activations is {bits}, but fewer than 8 bits need samples to calibrate on, which give their ranges"
            );
        }
        self.bits.map_or(Ok(()), check_width)
    }

    fn write(&self, document: Document, to: Destination) -> Result<Vec<CompressedLayer>> {
        let to = to.protect("the samples", self.sample_files)?;
        let progress = Progress::new(self.progress);
        let options = self.per_sample.iter().fold(Options::new(), Options::per_sample);
        let options = self.shared.iter().fold(options, Options::shared);
        let lone = self.samples.map(|inputs| [("", inputs)]);
        let samples =
            self.runs.or(lone.as_ref().map(|runs| &runs[..])).map(|runs| Samples { runs, options });
        let (bits, activations, samples) = (self.bits, self.activations, samples.as_ref());
        let (document, removed_inputs) =
            folding::fold(document, activations.and(samples).is_some())?;
        let (document, progress) = (&document, &progress);
        let request = Request {
            document,
            removed_inputs: &removed_inputs,
            bits,
            activations,
            samples,
            progress,
        };
        let min_cosine = self.min_cosine.unwrap_or(Self::MIN_COSINE);
        let is_assessed = min_cosine > 0.0 || self.assess.is_some();
        let Judged { contents, layers, warnings, evaluation } =
            judging::compress(request, is_assessed)?;
        ensure!(
            contents.len() <= MAX_FILE_BYTES,
            Unsupported,
            "the result has {} bytes, but an ONNX file holds at most {MAX_FILE_BYTES}",
            contents.len()
        );
        let is_lossy = self.activations.is_some() || layers.iter().any(|layer| layer.error > 0.0);
        let assess = || {
            Assessment::new(document, contents.len(), evaluation, min_cosine, progress)
                .map(|assessment| assessment.with_warnings(warnings, is_lossy))
        };
        let assessment = is_assessed.then(assess).transpose()?;
        progress.report()?;
        to.write(|file| file.write_all(&contents))
            .map_err(|cause| Error::io("write", to.path(), cause))?;
        self.assess.zip(assessment).into_iter().for_each(|(assess, assessment)| assess(assessment));
        Ok(layers)
    }
}

impl fmt::Debug for Compressor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compressor").field("bits", &self.bits).finish_non_exhaustive()
    }
}
