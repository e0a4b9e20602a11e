//! Finding the samples that would mislead calibration.

use std::collections::HashSet;

use super::agreement::cast;
use super::samples::Batch;
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor};

/// Drops copies, which would be judged as if unseen.
pub(super) fn distinct(mut batches: Vec<Batch>) -> Vec<Batch> {
    let mut seen = HashSet::new();
    let is_new = batches.iter().map(|batch| {
        seen.insert(Vec::from_iter(
            batch.inputs.iter().map(|(_, input)| (input.shape(), input.as_bytes())),
        ))
    });
    let mut is_new = Vec::from_iter(is_new).into_iter();
    batches.retain(|_| is_new.next() == Some(true));
    batches
}

/// Says why the batches are placeholders, if they are. Their ranges and means would ruin the model on real
/// inputs. They are refused if they are zeros, or the job `needs_ranges`.
pub(super) fn placeholders(batches: &[Batch], needs_ranges: bool) -> Result<Option<String>> {
    let inputs = || batches.iter().flat_map(|batch| &batch.inputs);
    let Some((name, largest)) =
        inputs().max_by_key(|(_, input)| input.len()).filter(|(_, input)| input.len() > 1)
    else {
        return Ok(None);
    };
    let values = cast(largest.view(), DType::F64)?;
    let values = values.as_slice::<f64>()?;
    let is_like_largest =
        |input: &Tensor| input.as_bytes().iter().zip(largest.as_bytes()).all(|(a, b)| a == b);
    let is_constant = inputs()
        .all(|(own, input)| changes(input, 1) == 0 && (own != name || is_like_largest(input)));
    // Each of an image's three colours may have its own value, whether they come first or last.
    let is_flat = |input: &Tensor| changes(input, 1).min(changes(input, 3)) <= 4;
    let reason = match () {
        // A NaN is reported where it does harm.
        _ if !values.iter().all(|value| value.is_finite()) => return Ok(None),
        _ if is_constant => format!("every value of input {name:?} is {}", values[0]),
        _ if batches.len() <= 2
            && values.len() >= 64
            && inputs().all(|(_, input)| is_flat(input)) =>
        {
            format!("input {name:?} is all but flat")
        }
        _ => return Ok(None),
    };
    let are_zeros = values.iter().all(|&value| value == 0.0);
    ensure!(
        !needs_ranges && !are_zeros,
        Value,
        "{reason}, but samples must be like the real inputs, and vary"
    );
    Ok(Some(reason))
}

/// How many values differ from the one so many places before.
fn changes(input: &Tensor, distance: usize) -> usize {
    let values = input.as_bytes().chunks(input.dtype().size());
    values.clone().zip(values.skip(distance)).filter(|(a, b)| a != b).count()
}

/// Moves the batches with far larger values than most to the end, and gives the number of the others.
/// Such a batch would outweigh the others in any sum.
pub(super) fn put_outliers_last(batches: &mut Vec<Batch>) -> Result<usize> {
    const FAR: f32 = 8.0;

    let peak = |input: &Tensor| -> Result<f32> {
        if !input.dtype().is_float() {
            return Ok(0.0);
        }
        let values = cast(input.view(), DType::F32)?;
        let sizes = values.as_slice::<f32>()?.iter().map(|value| value.abs());
        Ok(sizes.filter(|size| size.is_finite()).fold(0.0, f32::max))
    };
    let mut is_outlier = vec![false; batches.len()];
    for (name, _) in batches.first().map_or(&[][..], |batch| &batch.inputs) {
        let own = |batch: &Batch| {
            batch
                .inputs
                .iter()
                .find(|input| input.0 == *name)
                .map_or(Ok(0.0), |input| peak(&input.1))
        };
        let peaks = batches.iter().map(own).collect::<Result<Vec<_>>>()?;
        let mut sorted = peaks.clone();
        sorted.sort_by(f32::total_cmp);
        let median = sorted[(sorted.len() - 1) / 2];
        is_outlier
            .iter_mut()
            .zip(peaks)
            .for_each(|(is_outlier, peak)| *is_outlier |= median > 0.0 && peak > FAR * median);
    }
    let mut flags = is_outlier.iter();
    let outliers = Vec::from_iter(batches.extract_if(.., |_| flags.next() == Some(&true)));
    let usual = batches.len();
    batches.extend(outliers);
    // With several inputs, every batch may be the outlier of one.
    Ok(if usual == 0 { batches.len() } else { usual })
}
