//! Measuring which tensors matter most, by running the model with only some of them coded.

use super::agreement::cast;
use super::progress::Progress;
use super::samples::{self, Batch};
use crate::error::Result;
use crate::runtime::Model;
use crate::tensor::DType;

/// The most trials. Each loads the model anew, so tensors are tried in groups.
const MAX_TRIALS: usize = 12;
/// The most batches that one trial runs.
const MAX_BATCHES: usize = 8;

/// The indices of the tensors for each trial, given their lengths. A group's tensors have similar
/// sizes. Those that the `spare` bits could not widen are left out.
pub(super) fn groups(lens: &[usize], spare: u64) -> Vec<Vec<usize>> {
    let mut tried = Vec::from_iter((0..lens.len()).filter(|&at| lens[at] as u64 <= spare));
    tried.sort_by_key(|&at| lens[at]);
    let count = tried.len().min(MAX_TRIALS);
    let start = |group: usize| group * tried.len() / count;
    (0..count).map(|group| tried[start(group)..start(group + 1)].to_vec()).collect()
}

/// The first values of each of a model's outputs, over a few batches.
pub(super) struct Outputs(Vec<Vec<f32>>);

impl Outputs {
    pub(super) fn of(model: &Model, batches: &[Batch], progress: &Progress) -> Result<Self> {
        const MAX_VALUES: usize = 1 << 18;

        let mut joined = vec![Vec::new(); model.outputs().len()];
        for batch in samples::some_of(batches, MAX_BATCHES) {
            progress.report()?;
            for (joined, output) in joined.iter_mut().zip(samples::run(model, batch, None)?) {
                // Wider integers may be classes, between which a distance means nothing.
                if output.dtype().is_float() || output.dtype().size() < 4 {
                    let floats = cast(output.view(), DType::F32)?;
                    joined.extend(floats.as_slice::<f32>()?.iter().take(MAX_VALUES));
                }
            }
        }
        Ok(Self(joined))
    }

    /// The sum of the outputs' squared errors, each as a share of its variance. One that cannot be compared counts as 1.
    pub(super) fn error_from(&self, reference: &Self) -> f64 {
        let error = |(reference, output): (&Vec<f32>, &Vec<f32>)| {
            // A masked score is infinite in both.
            let pairs = reference.iter().zip(output).filter(|(a, b)| a.is_finite() || a != b);
            let pairs = pairs.map(|(&a, &b)| [a, b].map(f64::from));
            let mean = pairs.clone().map(|[a, _]| a).sum::<f64>() / pairs.clone().count() as f64;
            let spread: f64 = pairs.clone().map(|[a, _]| (a - mean).powi(2)).sum();
            let error: f64 = pairs.map(|[a, b]| (a - b).powi(2)).sum();
            let error = if spread > 0.0 { error / spread } else { error.min(1.0) };
            if reference.len() == output.len() && error.is_finite() { error } else { 1.0 }
        };
        reference.0.iter().zip(&self.0).map(error).sum()
    }
}
