//! Rewriting an ONNX model with codebooks for weights.

mod agreement;
mod assessment;
mod block_coding;
mod calibration;
mod channel_coding;
mod codebook;
mod feedback;
mod job;
mod kmeans;
mod progress;
mod random_inputs;
mod report;
mod samples;
mod trials;
mod twins;
mod weight_tensor;
mod widths;

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};

use bytes::Bytes;

pub use self::agreement::output_cosine;
pub use self::assessment::Assessment;
use self::assessment::Trial;
pub use self::block_coding::encode_blocks;
use self::codebook::check_width;
pub use self::codebook::encode;
use self::job::{Job, Outcome};
use self::progress::Progress;
pub use self::report::CompressedLayer;
use self::samples::Samples;
use crate::destination::Destination;
use crate::error::{Error, Result, ensure};
use crate::formats::read_file;
use crate::formats::rewrite::Document;
use crate::limits::Memory;
use crate::progress::Callback;
use crate::runtime::{Options, check_activations};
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

    /// Lets the layers round their inputs to so many `bits`, which must be 8, so that they run on integer
    /// kernels. The file records that. Convolutions are fastest if it is also [calibrated](Self::calibrate).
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
        self.samples = Some(samples);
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
        self.write(&document, Destination::new(output.as_ref())?.protect("the model", files)?)
    }

    /// Like [`compress`](Self::compress), from the contents of a file that has no external data.
    pub fn compress_bytes(
        &self,
        model: impl Into<Vec<u8>>,
        output: impl AsRef<Path>,
    ) -> Result<Vec<CompressedLayer>> {
        self.check()?;
        let document = Document::new(model.into().into(), None, Memory::new(self.max_memory))?;
        self.write(&document, Destination::new(output.as_ref())?)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.bits.is_some() || self.samples.is_none(),
            Value,
            "samples to calibrate on are given, so a number of bits must be too"
        );
        if let Some(name) = self.per_sample.iter().chain(self.shared).next() {
            ensure!(
                self.samples.is_some(),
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
        check_activations(self.activations)?;
        self.bits.map_or(Ok(()), check_width)
    }

    fn write(&self, document: &Document, to: Destination) -> Result<Vec<CompressedLayer>> {
        let to = to.protect("the samples", self.sample_files)?;
        let progress = Progress::new(self.progress);
        let options = self.per_sample.iter().fold(Options::new(), Options::per_sample);
        let options = self.shared.iter().fold(options, Options::shared);
        let samples = self.samples.map(|inputs| Samples { inputs, options });
        let job = || Job::new(document, &progress, self.activations.is_some());
        let Outcome { contents, layers, batches, is_overfitted, warnings } =
            job()?.run(self.bits, samples.as_ref())?;
        ensure!(
            contents.len() <= MAX_FILE_BYTES,
            Unsupported,
            "the result has {} bytes, but an ONNX file holds at most {MAX_FILE_BYTES}",
            contents.len()
        );
        let contents = Bytes::from(contents);
        let min_cosine = self.min_cosine.unwrap_or(Self::MIN_COSINE);
        let is_lossy = self.activations.is_some() || layers.iter().any(|layer| layer.error > 0.0);
        let assess = || {
            let trial = if is_overfitted {
                drop(batches);
                let second = job()?.holding_out().run(self.bits, samples.as_ref())?;
                Trial { model: second.contents.into(), batches: second.batches, is_held_out: true }
            } else {
                Trial { model: contents.clone(), batches, is_held_out: false }
            };
            Assessment::new(document, contents.len(), trial, min_cosine, &progress)
                .map(|assessment| assessment.with_warnings(warnings, is_lossy))
        };
        let assessment = (min_cosine > 0.0 || self.assess.is_some()).then(assess).transpose()?;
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
