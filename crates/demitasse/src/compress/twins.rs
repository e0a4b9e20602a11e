//! Finding tensors that have the same values, as tied weights do, so that they are stored once.

use std::collections::HashMap;

use super::weight_tensor::WeightTensor;
use crate::error::Result;
use crate::formats::rewrite::{Document, Weight};
use crate::tensor::Tensor;

/// By a tensor's length and checksum, the index of the first one that had them.
#[derive(Default)]
pub(super) struct TwinFinder(HashMap<(usize, u64), usize>);

impl TwinFinder {
    /// The one of the `earlier` tensors that has these `values`, and whether they are its transpose.
    /// If there is none, the caller adds this tensor to the end of `earlier`.
    pub(super) fn find<'a>(
        &mut self,
        document: &Document,
        earlier: &'a mut [WeightTensor],
        weight: &Weight,
        values: &Tensor,
    ) -> Result<Option<(&'a mut WeightTensor, bool)>> {
        // The sum is the same in any order of the axes.
        let checksum = values.view().values::<u32>().iter().map(|&bits| u64::from(bits)).sum();
        let index = *self.0.entry((values.len(), checksum)).or_insert(earlier.len());
        match earlier.get_mut(index) {
            Some(first)
                if first.weight.is_direct()
                    && weight.is_direct()
                    && first.weight.dtype == weight.dtype =>
            {
                let is_transposed = likeness(&document.values(&first.weight)?, values);
                Ok(Some(first).zip(is_transposed))
            }
            _ => Ok(None),
        }
    }
}

/// `Some(false)` if `b` equals `a`, and `Some(true)` if it is the transpose of `a`.
fn likeness(a: &Tensor, b: &Tensor) -> Option<bool> {
    let (left, right) = (a.view().values::<u32>(), b.view().values::<u32>());
    match (a.shape(), b.shape()) {
        (own, other) if own == other && left == right => Some(false),
        (&[rows, columns], other) if other == [columns, rows] => (0..left.len())
            .all(|at| left[at] == right[at % columns * rows + at / columns])
            .then_some(true),
        _ => None,
    }
}
