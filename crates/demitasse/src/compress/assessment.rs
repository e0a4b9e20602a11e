//! Running a compressed model beside the original, to tell the user what they got.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::agreement::{Agreement, TopClasses};
use super::progress::Progress;
use super::random_inputs;
use super::samples::{self, Batch};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::formats::rewrite::Document;
use crate::runtime::{Model, Port};

/// The share of rows that must keep their top class, as a multiple of the least cosine. Close calls change
/// even in a good result.
const CLASSES_FOR_COSINE: f64 = 2.0 / 3.0;

/// A model to run beside the original, and the samples to run it on.
pub(super) struct Evaluation {
    pub model: Bytes,
    /// The samples that it was calibrated on. Without any samples, the inputs are random.
    pub batches: Vec<Batch>,
    /// Those that it has not seen. If there are any, the cosine is theirs.
    pub held_out: Vec<Batch>,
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
        evaluation: Evaluation,
        min_cosine: f64,
        progress: &Progress,
    ) -> Result<Self> {
        let sizes = [document.original_len(), size];
        let (inputs, remedy) = match evaluation.batches.is_empty() && evaluation.held_out.is_empty()
        {
            true => (
                "random inputs",
                "Those can understate a good result, so calibrate on real samples, or use more bits",
            ),
            false => (
                if evaluation.held_out.is_empty() {
                    "some of the samples"
                } else {
                    "held-out samples"
                },
                "Use more bits, more samples, or fine-tuning",
            ),
        };
        let unchecked = |reason: &str| format!("the result is unchecked: {reason}");
        let (cosine, times, remark) = match compare(document, evaluation, progress) {
            Ok(Comparison { worst: Some((name, cosine)), classes, times }) => {
                ensure!(
                    min_cosine == 0.0 || cosine >= min_cosine,
                    Value,
                    "the result is too poor to write: on {inputs}, output {name:?} has a cosine of \
                     {cosine:.4} with the original's, but needs {min_cosine}. {remedy}. \
                     To accept less, lower --min-cosine (min_cosine)"
                );
                let least = min_cosine * CLASSES_FOR_COSINE;
                if let Some((name, share)) =
                    classes.iter().find_map(|(name, top)| Some((name, top.share_under(least)?)))
                {
                    bail!(
                        Value,
                        "the result is too poor to write: on the samples, output {name:?} keeps its top class in \
                         {share:.2} of its rows, but needs {least:.2}. {remedy}. \
                         To accept less, lower --min-cosine (min_cosine)"
                    );
                }
                (Some(cosine), Some(times), format!("on {inputs}"))
            }
            Ok(Comparison { times, .. }) => {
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

struct Comparison {
    /// The name and the cosine of the output that has changed most.
    worst: Option<(String, f64)>,
    /// For each output that may be scores of classes.
    classes: Vec<(String, TopClasses)>,
    times: [Duration; 2],
}

fn compare(
    document: &Document,
    Evaluation { model: contents, batches, held_out }: Evaluation,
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
    let (mut judged, fitted) =
        if held_out.is_empty() { (batches, Vec::new()) } else { (held_out, batches) };
    // Random inputs are all close calls.
    let has_classes = |port: &Port| {
        let is_rows = matches!(port.shape(), Some([_, Some(2..)] | [_, _, Some(2..)]));
        is_rows && !judged.is_empty() && port.dtype().is_some_and(|dtype| dtype.is_float())
    };
    let mut classes =
        Vec::from_iter(ports.iter().map(|port| has_classes(port).then(TopClasses::default)));
    if judged.is_empty() {
        judged = random_inputs::batches(&original, count, memory).ok_or_else(|| {
            Error::new(ErrorKind::Value, "the model refused random inputs, so samples are needed")
        })?;
    }
    let (mut totals, mut times) = (vec![Agreement::default(); ports.len()], [Duration::MAX; 2]);
    // The first run makes a plan, so a lone batch goes twice.
    let first = Vec::from_iter(
        samples::some_of(&judged, count).chain(judged.first().filter(|_| judged.len() == 1)),
    );
    let others = judged.iter().filter(|&batch| !first.iter().any(|&own| std::ptr::eq(own, batch)));
    for (index, batch) in
        first.iter().copied().chain(others).chain(&fitted).take(BATCHES_FOR_CLASSES).enumerate()
    {
        let is_judged = index < first.len();
        if !is_judged && classes.iter().flatten().all(|top| top.rows() >= BATCHES_FOR_CLASSES) {
            break;
        }
        progress.report()?;
        let mut run = |which: usize, model: &Model| {
            let (start, outputs) = (Instant::now(), samples::run(model, batch, None));
            times[which] = times[which].min(start.elapsed());
            outputs
        };
        let (expected, actual) = (run(0, &original)?, run(1, &new).map_err(Failure::New)?);
        for ((total, top), (expected, actual)) in
            totals.iter_mut().zip(&mut classes).zip(expected.iter().zip(&actual))
        {
            if is_judged {
                total.add(expected.view(), actual.view())?;
            }
            top.iter_mut().try_for_each(|top| top.add(expected.view(), actual.view()))?;
        }
    }
    let names = || ports.iter().map(|port| port.name().to_owned());
    let cosines = names().zip(&totals).filter_map(|(name, total)| Some((name, total.cosine()?)));
    let classes = names().zip(classes).filter_map(|(name, top)| Some((name, top?))).collect();
    Ok(Comparison { worst: cosines.min_by(|a, b| a.1.total_cmp(&b.1)), classes, times })
}

impl Evaluation {
    /// The cosine of the output that has changed most, if the models can be compared.
    pub(super) fn cosine(self, document: &Document, progress: &Progress) -> Result<Option<f64>> {
        match compare(document, self, progress) {
            Ok(comparison) => Ok(comparison.worst.map(|worst| worst.1)),
            Err(Failure::Original(error) | Failure::New(error))
                if error.kind() == ErrorKind::Interrupted =>
            {
                Err(error)
            }
            Err(_) => Ok(None),
        }
    }
}
