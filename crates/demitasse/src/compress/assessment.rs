//! Running a compressed model beside the original, to tell the user what they got.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::progress::Progress;
use super::samples::{self, Batch};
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

    /// Without `batches`, the inputs are made up.
    pub(super) fn new(
        (document, contents): (&Document, Bytes),
        batches: Vec<Batch>,
        mut warnings: Vec<String>,
        progress: &Progress,
    ) -> Result<Self> {
        let (sizes, is_calibrated) =
            ([document.bytes().len(), contents.len()], !batches.is_empty());
        let (cosine, times, remark) = match compare(document, contents, batches, progress) {
            Ok((cosine, times)) if is_calibrated => {
                (cosine, Some(times), "on some of the samples".into())
            }
            Ok((cosine, times)) => (
                cosine,
                Some(times),
                "on made-up inputs, which may flatter or wrong the model".into(),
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
    mut batches: Vec<Batch>,
    progress: &Progress,
) -> Result<(Option<f64>, [Duration; 2])> {
    const BATCHES: usize = 8;

    // Each model gets half of the room.
    let mut memory = document.memory();
    memory.add(contents.len());
    memory.add(memory.room() / 2);
    let models = [samples::load(document.bytes(), memory)?, samples::load(contents, memory)?];
    if batches.is_empty() {
        let Some(made_up) = samples::made_up(&models[0], memory) else {
            bail!(Value, "it takes samples, since no made-up inputs suit the model");
        };
        batches = made_up;
    }
    let (mut totals, mut times) = (vec![[0.0; 2]; models[0].outputs().len()], [Duration::MAX; 2]);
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
            cosines(expected, actual)
                .for_each(|cosine| *total = [total[0] + cosine, total[1] + 1.0]);
        }
    }
    let means = totals.iter().filter(|[_, count]| *count > 0.0).map(|[sum, count]| sum / count);
    Ok((means.min_by(f64::total_cmp), times))
}

/// For each row of `expected` that has a direction. A row of one or two values keeps its mean.
fn cosines<'a>(expected: &'a Tensor, actual: &'a Tensor) -> impl Iterator<Item = f64> + 'a {
    let len = expected.shape().last().map_or(1, |&len| len.max(1));
    let rows = |tensor: &'a Tensor| tensor.as_slice::<f32>().unwrap_or_default().chunks_exact(len);
    rows(expected).zip(rows(actual)).filter_map(move |(a, b)| {
        let mean = |row: &[f32]| {
            if len > 2 { row.iter().copied().map(f64::from).sum::<f64>() / len as f64 } else { 0.0 }
        };
        let (a_mean, b_mean, mut sums) = (mean(a), mean(b), [0.0; 3]);
        for (&a, &b) in a.iter().zip(b) {
            let (a, b) = (f64::from(a) - a_mean, f64::from(b) - b_mean);
            sums = [sums[0] + a * b, sums[1] + a * a, sums[2] + b * b];
        }
        let cosine = sums[0] / (sums[1] * sums[2]).sqrt();
        sums[1].is_normal().then_some(if cosine.is_nan() { 0.0 } else { cosine })
    })
}
