//! Running a compressed model beside the original, to tell the user what they got.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::agreement::Agreement;
use super::progress::Progress;
use super::random_inputs;
use super::samples::{self, Feeds};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::formats::rewrite::Document;
use crate::runtime::{Model, Port};

/// What is run beside the original.
pub(super) struct Trial {
    pub model: Bytes,
    /// Without any, the inputs are random.
    pub batches: Vec<Feeds>,
    /// Whether the model stands in for the result, and was calibrated without these batches.
    pub is_held_out: bool,
}

/// How a model that a [`Compressor`](super::Compressor) wrote compares with the original.
#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    sizes: [usize; 2],
    data_files: Vec<PathBuf>,
    cosine: Option<f64>,
    times: Option<[Duration; 2]>,
    remark: String,
    warnings: Vec<String>,
}

impl Assessment {
    /// The bytes of the original, with any external data, and those of the new file.
    pub fn sizes(&self) -> [usize; 2] {
        self.sizes
    }

    /// The files of external data from which tensors were copied into the new file.
    pub fn data_files(&self) -> &[PathBuf] {
        &self.data_files
    }

    /// The [`output_cosine`](super::output_cosine) of the output that has changed most. `None` if the
    /// result is unchecked: the models could not be run, or no output varies.
    pub fn cosine(&self) -> Option<f64> {
        self.cosine
    }

    /// How long one run of the original takes, and one of the new model, if they could be run.
    pub fn times(&self) -> Option<[Duration; 2]> {
        self.times
    }

    /// Which inputs the models were run on, or why the result is unchecked.
    pub fn remark(&self) -> &str {
        &self.remark
    }

    /// What the caller should know about the result, such as that it is lossy and unchecked.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Refuses a result whose cosine is below `min_cosine`, unless that is 0. Its file has `size` bytes.
    pub(super) fn new(
        document: &Document,
        size: usize,
        Trial { model, batches, is_held_out }: Trial,
        min_cosine: f64,
        progress: &Progress,
    ) -> Result<Self> {
        let sizes = [document.bytes().len(), size];
        let (inputs, remedy) = match batches.is_empty() {
            true => (
                "random inputs",
                "Those can understate a good result, so calibrate on real samples, or use more bits",
            ),
            false => (
                if is_held_out { "held-out samples" } else { "some of the samples" },
                "Use more bits, more samples, or fine-tuning",
            ),
        };
        let unchecked = |reason: &str| format!("the result is unchecked: {reason}");
        let (cosine, times, remark) = match compare(document, model, batches, progress) {
            Ok((Some((name, cosine)), times)) => {
                ensure!(
                    min_cosine == 0.0 || cosine >= min_cosine,
                    Value,
                    "the result is too poor to write: on {inputs}, output {name:?} has a cosine of \
                     {cosine:.4} with the original's, but needs {min_cosine}. {remedy}. \
                     To accept less, lower --min-cosine (min_cosine)"
                );
                (Some(cosine), Some(times), format!("on {inputs}"))
            }
            Ok((None, times)) => {
                (None, Some(times), unchecked(&format!("no output varies on {inputs}")))
            }
            Err(Failure::Original(error) | Failure::New(error))
                if error.kind() == ErrorKind::Interrupted =>
            {
                return Err(error);
            }
            Err(Failure::New(error)) if error.kind() != ErrorKind::Memory && min_cosine > 0.0 => {
                return Err(error.within("the result fails where the original does not"));
            }
            Err(Failure::Original(error) | Failure::New(error)) => {
                (None, None, unchecked(&format!("the models could not be compared: {error}")))
            }
        };
        let data_files = document.data_files().map(PathBuf::from).collect();
        Ok(Self { sizes, data_files, cosine, times, remark, warnings: Vec::new() })
    }

    /// A result that has lost nothing needs no check.
    pub(super) fn with_warnings(mut self, warnings: Vec<String>, is_lossy: bool) -> Self {
        self.warnings = warnings;
        self.warnings.extend((is_lossy && self.cosine.is_none()).then(|| self.remark.clone()));
        self
    }
}

/// Which model could not be loaded or run.
enum Failure {
    Original(Error),
    New(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Original(error)
    }
}

/// The name and the cosine of the output that has changed most, and the time of each model.
type Comparison = (Option<(String, f64)>, [Duration; 2]);

fn compare(
    document: &Document,
    contents: Bytes,
    mut batches: Vec<Feeds>,
    progress: &Progress,
) -> Result<Comparison, Failure> {
    const BATCHES: usize = 8;
    /// A class is one value for each sample, and among eight, one close call would fail the result.
    const BATCHES_FOR_CLASSES: usize = 64;

    // Each model gets half of the room.
    let mut memory = document.memory();
    memory.add(contents.len());
    memory.add(memory.room() / 2);
    let original = samples::load(document.bytes(), memory)?;
    let new = samples::load(contents, memory).map_err(Failure::New)?;
    let ports = original.outputs();
    let are_floats = ports.iter().filter_map(Port::dtype).all(|dtype| dtype.is_float());
    let count = if are_floats { BATCHES } else { BATCHES_FOR_CLASSES };
    if batches.is_empty() {
        batches = random_inputs::batches(&original, count, memory).ok_or_else(|| {
            Error::new(ErrorKind::Value, "the model refused random inputs, so samples are needed")
        })?;
    }
    let (mut totals, mut times) = (vec![Agreement::default(); ports.len()], [Duration::MAX; 2]);
    // The first run makes a plan, so a lone batch goes twice.
    for batch in
        samples::some_of(&batches, count).chain(batches.first().filter(|_| batches.len() == 1))
    {
        progress.report()?;
        let mut run = |which: usize, model: &Model| {
            let (start, outputs) = (Instant::now(), samples::run(model, batch, None));
            times[which] = times[which].min(start.elapsed());
            outputs
        };
        let (expected, actual) = (run(0, &original)?, run(1, &new).map_err(Failure::New)?);
        for (total, (expected, actual)) in totals.iter_mut().zip(expected.iter().zip(&actual)) {
            total.add(expected.view(), actual.view())?;
        }
    }
    let cosines = ports.iter().zip(&totals);
    let cosines = cosines.filter_map(|(port, total)| Some((port.name().into(), total.cosine()?)));
    Ok((cosines.min_by(|a, b| a.1.total_cmp(&b.1)), times))
}
