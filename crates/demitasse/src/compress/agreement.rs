//! The measure of how alike two models' outputs are.

use crate::context::Context;
use crate::error::Result;
use crate::ops::elementwise::Cast;
use crate::ops::evaluate_one;
use crate::tensor::{DType, Tensor, TensorView};

/// How closely `actual` follows `expected`, from -1 to 1. This is the measure of
/// [`Compressor::min_cosine`](super::Compressor::min_cosine).
///
/// It is the mean cosine between their rows along the last axis, after each row's own mean is taken
/// away. Integers of 32 or 64 bits may be classes, so they get the share of them that are equal, if that
/// is more. Tensors of different shapes get 0. `None` if `expected` does not vary, and so tells nothing.
pub fn output_cosine(expected: TensorView, actual: TensorView) -> Result<Option<f64>> {
    let mut agreement = Agreement::default();
    agreement.add(expected, actual)?;
    Ok(agreement.cosine())
}

/// How often the largest value of a row stays in its place.
#[derive(Clone, Default)]
pub(super) struct TopClasses(Mean);

impl TopClasses {
    pub(super) fn add(&mut self, expected: TensorView, actual: TensorView) -> Result<()> {
        let Some(&len) =
            expected.shape().last().filter(|&&len| len > 1 && expected.shape() == actual.shape())
        else {
            return Ok(());
        };
        let (a, b) = (cast(expected, DType::F32)?, cast(actual, DType::F32)?);
        for (a, b) in a.as_slice::<f32>()?.chunks(len).zip(b.as_slice::<f32>()?.chunks(len)) {
            let top =
                |row: &[f32]| (0..len).max_by(|&i, &j| row[i].total_cmp(&row[j])).unwrap_or(0);
            // Of classes that tie, any will do.
            self.0.add(f64::from(a[top(b)] == a[top(a)]));
        }
        Ok(())
    }

    pub(super) fn rows(&self) -> usize {
        self.0.count
    }

    /// The share of rows that keep their top class, if it is under `least` by more than sampling error.
    pub(super) fn share_under(&self, least: f64) -> Option<f64> {
        self.0
            .get()
            .filter(|share| share + 0.7 / (self.0.count as f64).sqrt() < least && self.0.count >= 8)
    }
}

/// The same values in another type.
pub(super) fn cast(tensor: TensorView, dtype: DType) -> Result<Tensor> {
    evaluate_one(Context::current()?, &Cast(dtype), &[tensor])
}

/// How one output of two models compares, over the runs so far.
#[derive(Clone, Default)]
pub(super) struct Agreement {
    cosines: Mean,
    /// A row of one or two values has no direction, so each of its columns is compared down the rows.
    columns: [Vec<[f64; 2]>; 2],
    /// For values that may be classes, 1 for each that is equal and 0 for each that is not.
    matches: Mean,
}

impl Agreement {
    pub(super) fn add(&mut self, expected: TensorView, actual: TensorView) -> Result<()> {
        if expected.shape() != actual.shape() {
            self.cosines.add(0.0);
            return Ok(());
        }
        let may_be_classes = !expected.dtype().is_float() && expected.dtype().size() >= 4;
        let len = expected.shape().iter().copied().rfind(|&size| size > 1).unwrap_or(1);
        let (a, b) = (cast(expected, DType::F64)?, cast(actual, DType::F64)?);
        for (a, b) in a.as_slice::<f64>()?.chunks(len).zip(b.as_slice::<f64>()?.chunks(len)) {
            let pairs = a.iter().zip(b).map(|(&a, &b)| [a, b]);
            if may_be_classes {
                pairs.clone().for_each(|[a, b]| self.matches.add(f64::from(a == b)));
            }
            if len <= self.columns.len() {
                self.columns.iter_mut().zip(pairs).for_each(|(column, pair)| column.push(pair));
            } else if let Some(cosine) = centred_cosine(pairs) {
                self.cosines.add(cosine);
            }
        }
        Ok(())
    }

    /// See [`output_cosine`].
    pub(super) fn cosine(&self) -> Option<f64> {
        let columns =
            self.columns.iter().filter_map(|column| centred_cosine(column.iter().copied()));
        let cosine = columns.chain(self.cosines.get()).min_by(f64::total_cmp);
        // The share of equal classes is the cosine between their one-hot forms.
        let share = self.matches.get().filter(|&share| share < 1.0);
        cosine.into_iter().chain(share).max_by(f64::total_cmp)
    }
}

#[derive(Clone, Default)]
struct Mean {
    sum: f64,
    count: usize,
}

impl Mean {
    fn add(&mut self, value: f64) {
        (self.sum, self.count) = (self.sum + value, self.count + 1);
    }

    fn get(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

/// The correlation of `[expected, actual]` pairs. A pair is skipped if its expected value is not finite,
/// as a masked score is. If the other expected values are all equal, there is none, unless an actual
/// value is far from them.
fn centred_cosine(pairs: impl Iterator<Item = [f64; 2]> + Clone) -> Option<f64> {
    let mut pairs = pairs.filter(|[a, _]| a.is_finite());
    let [some, _] = pairs.clone().next()?;
    if pairs.clone().all(|[a, _]| a == some) {
        return (!pairs.all(|[a, b]| (a - b).abs() < a.abs().max(1.0) / 2.0)).then_some(0.0);
    }
    let [a_sum, b_sum, count] =
        pairs.clone().fold([0.0; 3], |sums, [a, b]| [sums[0] + a, sums[1] + b, sums[2] + 1.0]);
    let [both, first, second] = pairs.fold([0.0; 3], |sums, [a, b]| {
        let (a, b) = (a - a_sum / count, b - b_sum / count);
        [sums[0] + a * b, sums[1] + a * a, sums[2] + b * b]
    });
    let cosine = both / (first * second).sqrt();
    Some(if cosine.is_nan() { 0.0 } else { cosine })
}
