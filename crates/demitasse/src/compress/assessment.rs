//! Running a compressed model beside the original, to tell the user what they got.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::progress::Progress;
use super::random_inputs;
use super::samples::{self, Feeds};
use crate::error::{ErrorKind, Result, bail};
use crate::formats::rewrite::Document;
use crate::runtime::Model;
use crate::tensor::Tensor;

/// Below this cosine, a classifier's answers often change.
const POOR: f64 = 0.9;

/// How a model that a [`Compressor`](super::Compressor) wrote compares with the original.
#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    sizes: [usize; 2],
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

    /// The mean cosine between the two models' outputs, row by row along the last axis, after each row's
    /// own mean is taken away. Of several float outputs, it is the worst one's. `None` if there is none,
    /// or if the models could not be run.
    pub fn cosine(&self) -> Option<f64> {
        self.cosine
    }

    /// How long one run of the original takes, and one of the new model, if they could be run.
    pub fn times(&self) -> Option<[Duration; 2]> {
        self.times
    }

    /// Which inputs the models were run on, or why they were not run.
    pub fn remark(&self) -> &str {
        &self.remark
    }

    /// What is poor about the result, and what to try.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Without `batches`, the inputs are random.
    pub(super) fn new(
        (document, contents): (&Document, Bytes),
        batches: Vec<Feeds>,
        mut warnings: Vec<String>,
        progress: &Progress,
    ) -> Result<Self> {
        let (sizes, is_calibrated) =
            ([document.bytes().len(), contents.len()], !batches.is_empty());
        let (cosine, times, remark) = match compare(document, contents, batches, progress) {
            Ok((None, times)) => (
                None,
                Some(times),
                "for speed only, since the model has no float output that varies".into(),
            ),
            Ok((cosine, times)) if is_calibrated => {
                (cosine, Some(times), "on some of the samples".into())
            }
            Ok((cosine, times)) => (
                cosine,
                Some(times),
                "on random inputs, so real results may be better or worse".into(),
            ),
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(error) => (None, None, format!("the models could not be compared: {error}")),
        };
        if let Some(cosine) = cosine.filter(|&cosine| cosine < POOR) {
            let remedy = if is_calibrated {
                "more bits, more varied samples, or fine-tuning"
            } else {
                "calibrating on samples, or more bits"
            };
            warnings.push(format!("the result is poor: its outputs have a cosine of only {cosine:.2} with the original's. Try {remedy}"));
        }
        Ok(Self { sizes, cosine, times, remark, warnings })
    }
}

fn compare(
    document: &Document,
    contents: Bytes,
    mut batches: Vec<Feeds>,
    progress: &Progress,
) -> Result<(Option<f64>, [Duration; 2])> {
    const BATCHES: usize = 8;

    // Each model gets half of the room.
    let mut memory = document.memory();
    memory.add(contents.len());
    memory.add(memory.room() / 2);
    let models = [samples::load(document.bytes(), memory)?, samples::load(contents, memory)?];
    if batches.is_empty() {
        let Some(random) = random_inputs::batches(&models[0], memory) else {
            bail!(Value, "the model refused random inputs, so samples are needed");
        };
        batches = random;
    }
    let (mut totals, mut times) =
        (vec![Agreement::default(); models[0].outputs().len()], [Duration::MAX; 2]);
    // The first run makes a plan, so a lone batch goes twice.
    for batch in
        samples::some_of(&batches, BATCHES).chain(batches.first().filter(|_| batches.len() == 1))
    {
        progress.report()?;
        let mut run = |which: usize, model: &Model| {
            let (start, outputs) = (Instant::now(), samples::run(model, batch, None));
            times[which] = times[which].min(start.elapsed());
            outputs
        };
        let (expected, actual) = (run(0, &models[0])?, run(1, &models[1])?);
        for (total, (expected, actual)) in totals.iter_mut().zip(expected.iter().zip(&actual)) {
            total.add(expected, actual);
        }
    }
    Ok((totals.iter().filter_map(Agreement::cosine).min_by(f64::total_cmp), times))
}

/// How one output of the two models compares, over the runs so far.
#[derive(Clone, Default)]
struct Agreement {
    sum: f64,
    rows: usize,
    /// A row of one or two values has no direction, so each of its columns is compared down the rows.
    columns: [Vec<[f32; 2]>; 2],
}

impl Agreement {
    fn add(&mut self, expected: &Tensor, actual: &Tensor) {
        let (Ok(a), Ok(b)) = (expected.as_slice::<f32>(), actual.as_slice::<f32>()) else { return };
        let len = expected.shape().iter().copied().rfind(|&size| size > 1).unwrap_or(1);
        for (a, b) in a.chunks(len).zip(b.chunks(len)) {
            let pairs = a.iter().zip(b).map(|(&a, &b)| [a, b]);
            if len <= self.columns.len() {
                self.columns.iter_mut().zip(pairs).for_each(|(column, pair)| column.push(pair));
            } else if let Some(cosine) = centred_cosine(pairs) {
                (self.sum, self.rows) = (self.sum + cosine, self.rows + 1);
            }
        }
    }

    fn cosine(&self) -> Option<f64> {
        let columns =
            self.columns.iter().filter_map(|column| centred_cosine(column.iter().copied()));
        columns.chain((self.rows > 0).then(|| self.sum / self.rows as f64)).min_by(f64::total_cmp)
    }
}

/// The correlation of `[expected, actual]` pairs. A pair is skipped if its expected value is not finite,
/// as a masked score is. `None` if the remaining expected values are all equal.
fn centred_cosine(pairs: impl Iterator<Item = [f32; 2]> + Clone) -> Option<f64> {
    let pairs = pairs.filter(|[a, _]| a.is_finite()).map(|pair| pair.map(f64::from));
    let [a_sum, b_sum, count] =
        pairs.clone().fold([0.0; 3], |sums, [a, b]| [sums[0] + a, sums[1] + b, sums[2] + 1.0]);
    let [both, first, second] = pairs.fold([0.0; 3], |sums, [a, b]| {
        let (a, b) = (a - a_sum / count, b - b_sum / count);
        [sums[0] + a * b, sums[1] + a * a, sums[2] + b * b]
    });
    let cosine = both / (first * second).sqrt();
    first.is_normal().then_some(if cosine.is_nan() { 0.0 } else { cosine })
}
