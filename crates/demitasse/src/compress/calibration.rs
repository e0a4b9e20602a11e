//! What one pass over the samples tells about the inputs of a model's layers.

use std::collections::BTreeMap;

use super::feedback::Gram;
use super::progress::Progress;
use super::samples::{self, Batch};
use crate::context::Context;
use crate::error::Result;
use crate::formats::rewrite::{Document, Product};
use crate::runtime::Model;
use crate::tensor::{DType, Shape, Tensor};

/// By the name of each input, and whether dense layers read it.
pub(super) struct Calibration<'a> {
    document: &'a Document,
    inputs: BTreeMap<(&'a str, bool), Statistics>,
}

pub(super) struct Statistics {
    /// The sum of a dense layer's rows, or of a convolution's images of the first one's shape.
    total: Option<Tensor>,
    count: usize,
    /// The sum of the squares of all that is in the total.
    squares: f64,
    is_dense: bool,
    pub gram: Option<Gram>,
}

impl<'a> Calibration<'a> {
    /// `products` has the columns of each one whose errors are to be fed back. The statistics count
    /// against the memory of `cx` before the model is loaded.
    pub(super) fn new(
        cx: &mut Context,
        document: &'a Document,
        products: impl Iterator<Item = (Product, Option<usize>)>,
    ) -> Result<Self> {
        let mut inputs = BTreeMap::new();
        for (product, columns) in products {
            let new = || Statistics {
                total: None,
                count: 0,
                squares: 0.0,
                is_dense: product.is_dense(),
                gram: None,
            };
            let statistics =
                inputs.entry((document.input_of(product), product.is_dense())).or_insert_with(new);
            if let (None, Some(columns)) = (&statistics.gram, columns) {
                statistics.gram = Some(Gram::new(cx, columns)?);
            }
        }
        Ok(Self { document, inputs })
    }

    pub(super) fn observe(
        &mut self,
        cx: &mut Context,
        model: &Model,
        batches: &[Batch],
        progress: &Progress,
    ) -> Result<()> {
        // A constant input, such as learned queries, is gone once the model is loaded.
        self.inputs.retain(|(name, _), _| model.can_fetch(name));
        let (names, mut all): (Vec<_>, Vec<_>) =
            self.inputs.iter_mut().map(|(key, statistics)| (key.0, statistics)).unzip();
        samples::observe(model, batches, &names, progress, |at, value| all[at].add(cx, value))?;
        self.inputs
            .values_mut()
            .filter_map(|statistics| statistics.gram.as_mut())
            .try_for_each(|gram| gram.flush(*cx))
    }

    /// Refuses the batches that [`Self::observe`] would.
    pub(super) fn check(
        &self,
        model: &Model,
        batches: &[Batch],
        progress: &Progress,
    ) -> Result<()> {
        let names = Vec::from_iter(self.inputs.keys().map(|key| key.0));
        samples::observe(model, batches, &names, progress, |_, _| Ok(()))
    }

    /// `None` if the input is a constant, which leaves the product uncalibrated.
    pub(super) fn input_of(&self, product: Product) -> Option<&Statistics> {
        self.inputs.get(&(self.document.input_of(product), product.is_dense()))
    }
}

impl Statistics {
    /// Whether a dense layer saw fewer rows than it has columns. Its codes can then fit those rows
    /// far better than any others.
    pub(super) fn is_undersampled(&self) -> bool {
        self.is_dense && self.total.as_ref().is_some_and(|total| self.count < total.len())
    }

    /// A layer is linear, so its mean output is its output for this. `None` if there was no input, or if
    /// a dense layer saw so few rows that their mean is mostly sampling error.
    pub(super) fn mean(&self) -> Option<Tensor> {
        let total = self.total.as_ref()?;
        let (count, sums) = (self.count as f64, total.view().values::<f64>());
        let square = sums.iter().map(|sum| (sum / count).powi(2)).sum::<f64>();
        let sampling_error = (self.squares / count - square) / (count - 1.0);
        if self.is_dense && (self.count < 2 || square < 2.0 * sampling_error) {
            return None;
        }
        let means = total.view().values::<f64>().iter().map(|sum| (sum / self.count as f64) as f32);
        Tensor::new(total.shape(), means.collect()).ok()
    }

    fn add(&mut self, cx: &mut Context, input: &Tensor) -> Result<()> {
        let (values, rank) = (input.as_slice::<f32>()?, input.shape().len());
        if values.is_empty() || rank == 0 {
            return Ok(());
        }
        let shape = Shape::from_slice(&input.shape()[if self.is_dense { rank - 1 } else { 0 }..]);
        let total = match &mut self.total {
            Some(total) => total,
            none => none.insert(cx.zeros(DType::F64, &shape)?),
        };
        if *total.shape() == *shape {
            let mut total = total.view_mut();
            for part in values.chunks(shape.iter().product()) {
                total
                    .values::<f64>()
                    .iter_mut()
                    .zip(part)
                    .for_each(|(sum, &value)| *sum += f64::from(value));
                self.squares += part.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
                self.count += 1;
            }
        }
        self.gram.as_mut().map_or(Ok(()), |gram| gram.add(*cx, values))
    }
}
