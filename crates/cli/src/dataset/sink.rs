//! Where the samples go as they are read.

use std::path::Path;

use anyhow::Result;
use demitasse::Tensor;

use super::class_order::ClassOrder;

/// One sample, fitted to the model.
pub(crate) struct Sample<'a> {
    /// Each tensor with the position of its input among the model's ports.
    pub inputs: Vec<(usize, Tensor)>,
    pub label: usize,
    pub file: &'a Path,
}

/// Takes the samples.
pub(crate) trait Sink {
    /// Says, before the first sample, that each label is the place of a folder in `order`.
    fn label_by_folder(&mut self, order: ClassOrder);

    fn take(&mut self, sample: Sample) -> Result<()>;

    fn progress(&self, done: usize, total: usize);
}
