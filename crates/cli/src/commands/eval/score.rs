//! Counting the samples whose class is among a model's best.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use demitasse::Tensor;

use crate::dataset::{ClassOrder, Numbering};
use crate::numbers::{Number, numbers};

#[derive(Default)]
pub(super) struct Tally {
    pub samples: usize,
    /// `None` for a model that gives a class, and no scores.
    pub classes: Option<usize>,
    /// The samples with a NaN among their scores.
    pub unordered: usize,
    /// Set if each label is the position of a folder. The first output shows how many classes there
    /// are, which turns this into `numbering`.
    pub order: Option<ClassOrder>,
    pub numbering: Option<Numbering>,
    first: usize,
    in_first_five: usize,
}

impl Tally {
    /// Counts an output for a batch of `size`. `labels` has each sample's class and file.
    pub(super) fn add<'a>(
        &mut self,
        name: &str,
        output: &Tensor,
        size: usize,
        labels: impl Iterator<Item = (usize, &'a Path)>,
    ) -> Result<()> {
        let (dtype, shape) = (output.dtype(), output.shape());
        let sample_shape = shape.strip_prefix(&[size]).or((size == 1).then_some(shape));
        let sizes = sample_shape
            .map(|shape| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1)));
        self.classes = match sizes.as_deref() {
            Some(&[classes]) if classes > 0 => Some(classes),
            Some([]) if !dtype.is_float() => None,
            _ => bail!(
                "output {name:?} is {dtype} {shape:?} for {size} samples, but must be a row of \
                 scores or an integer class for each; --fetch chooses another value"
            ),
        };
        // Quantized scores have 8 or 16 bits. Wider integers are usually indices, which would be
        // scored as nonsense.
        ensure!(
            self.classes.is_none() || dtype.is_float() || dtype.size() <= 2,
            "output {name:?} is {dtype} {shape:?}, which may list classes, as TopK does; scores must \
             be floats or integers of at most 16 bits, and --fetch chooses another value"
        );
        if let Some(order) = self.order.take() {
            self.numbering = Some(order.resolve(self.classes)?);
        }
        let numbering = self.numbering.as_ref();
        let values = Vec::from_iter(numbers(output).map(Number::to_f64));
        for (scores, (label, file)) in values.chunks(self.classes.unwrap_or(1)).zip(labels) {
            self.samples += 1;
            let label = numbering.map_or(label, |numbering| numbering.classes[label]);
            let Some(classes) = self.classes else {
                if let Some(count) = numbering.and_then(|numbering| numbering.count) {
                    ensure!(
                        scores[0] < count as f64,
                        "the model gives class {} for {file:?}, but only {count} classes are known, so \
                         their numbers are in doubt; give --labels a text file with a line for each class",
                        scores[0]
                    );
                }
                self.first += usize::from(scores[0] == label as f64);
                continue;
            };
            ensure!(
                label < classes,
                "a sample in {file:?} is of class {label}, but the model's classes are 0 to {}",
                classes - 1
            );
            if scores.iter().any(|score| score.is_nan()) {
                self.unordered += 1;
                continue;
            }
            // The earlier class wins a tie, as with `argmax`.
            let beats = |&(class, &score): &(usize, &f64)| {
                score > scores[label] || score == scores[label] && class < label
            };
            let place = scores.iter().enumerate().filter(beats).count();
            self.first += usize::from(place == 0);
            self.in_first_five += usize::from(place < 5);
        }
        Ok(())
    }

    pub(super) fn top1(&self) -> f64 {
        self.first as f64 / self.samples as f64
    }

    pub(super) fn top5(&self) -> Option<f64> {
        self.classes.map(|_| self.in_first_five as f64 / self.samples as f64)
    }
}
