//! What sample inputs tell about the effect of coded weights.

use super::Progress;
use super::coding::{fold_channels, relative_squared_error};
use crate::error::{Result, ensure};
use crate::formats::rewrite::{CodedWeights, Document, Editor, Product, Usage, Weight};
use crate::runtime::{Model, Options};
use crate::tensor::{Shape, Tensor, TensorView};

/// Each tensor's harm takes a run of its own, so only this many batches, evenly spread, are used.
const MAX_TRIAL_BATCHES: usize = 32;

/// What to add to each output channel of a node.
pub(super) type Correction = (Product, Vec<f32>);

type Batch<'a> = Vec<(&'a str, Tensor)>;

pub(super) struct Calibration<'a> {
    document: &'a Document,
    progress: &'a Progress<'a>,
    batches: Vec<Batch<'a>>,
    /// The original model's outputs for the trial batches.
    reference: Vec<Vec<f32>>,
}

impl<'a> Calibration<'a> {
    pub(super) fn new(
        document: &'a Document,
        samples: &[(&'a str, TensorView)],
        progress: &'a Progress<'a>,
    ) -> Result<Self> {
        let model = load(document, document.bytes())?;
        let batches = batches(&model, samples)?;
        let mut calibration = Self { document, progress, batches, reference: Vec::new() };
        calibration.reference = calibration.trial(&model)?;
        Ok(calibration)
    }

    /// For each tensor, the corrections that bring the mean outputs of its layers back to those of
    /// the original. Each layer is judged on the original model's activations.
    pub(super) fn corrections(
        &self,
        coded: &[(&Weight, &CodedWeights)],
    ) -> Result<Vec<Vec<Correction>>> {
        let (mut editor, mut means) = (Editor::new(self.document), Vec::new());
        for (owner, &(weight, coded)) in coded.iter().enumerate() {
            let Usage::Direct { products, .. } = &weight.usage else { continue };
            let mut lost = self.document.values(weight)?;
            let decoded = coded.decode()?;
            for (lost, kept) in
                lost.view_mut().values::<f32>().iter_mut().zip(decoded.as_slice::<f32>()?)
            {
                *lost -= kept;
            }
            for &product in products {
                editor.probe(product, &lost);
                means.push(ChannelMeans { owner, product, sums: Vec::new(), count: 0 });
            }
        }
        let model = load(self.document, editor.finish()?)?;
        for batch in &self.batches {
            let outputs = self.run(&model, batch)?;
            let probes = &outputs[outputs.len() - means.len()..];
            means.iter_mut().zip(probes).for_each(|(means, (_, probe))| means.add(probe));
        }
        let mut corrections = vec![Vec::new(); coded.len()];
        for ChannelMeans { owner, product, sums, count } in
            means.into_iter().filter(|m| m.count > 0)
        {
            let shifts = Vec::from_iter(sums.iter().map(|sum| (sum / count as f64) as f32));
            ensure!(
                shifts.iter().all(|shift| shift.is_finite()),
                Value,
                "the samples lead to NaN or infinity in the layer of {:?}, but must not",
                coded[owner].0.name
            );
            corrections[owner].push((product, shifts));
        }
        Ok(corrections)
    }

    /// The relative squared error of the model's float outputs when only this tensor is coded.
    pub(super) fn harm(
        &self,
        weight: &Weight,
        coded: &CodedWeights,
        corrections: &[Correction],
    ) -> Result<f64> {
        let mut editor = Editor::new(self.document);
        editor.store(weight, coded)?;
        corrections.iter().try_for_each(|(product, shifts)| editor.shift(*product, shifts))?;
        let outputs = self.trial(&load(self.document, editor.finish()?)?)?;
        let error = |(reference, output): (&Vec<f32>, &Vec<f32>)| {
            let error = relative_squared_error(reference, output);
            if reference.len() == output.len() && error.is_finite() { error } else { 1.0 }
        };
        Ok(self.reference.iter().zip(&outputs).map(error).sum())
    }

    /// The values of each float output, over all the trial batches.
    fn trial(&self, model: &Model) -> Result<Vec<Vec<f32>>> {
        let mut joined = vec![Vec::new(); model.outputs().len()];
        for batch in self.batches.iter().step_by(self.batches.len().div_ceil(MAX_TRIAL_BATCHES)) {
            for (joined, (_, output)) in joined.iter_mut().zip(self.run(model, batch)?) {
                joined.extend_from_slice(output.as_slice::<f32>().unwrap_or_default());
            }
        }
        Ok(joined)
    }

    fn run(&self, model: &Model, batch: &Batch) -> Result<Vec<(String, Tensor)>> {
        self.progress.report()?;
        model.run(&Vec::from_iter(batch.iter().map(|(name, input)| (*name, input.view()))))
    }
}

/// Loads a form of `document`.
fn load(document: &Document, bytes: impl Into<Vec<u8>>) -> Result<Model> {
    Options::new().max_memory(document.max_memory()).load_bytes(bytes)
}

/// Cuts the samples along their first axis into the smallest batches that the model takes, which
/// bounds the memory of a run. An input with only one batch serves every run.
fn batches<'a>(model: &Model, samples: &[(&'a str, TensorView)]) -> Result<Vec<Batch<'a>>> {
    let mut parts = Vec::new();
    for &(name, input) in samples {
        ensure!(!input.is_empty(), Value, "input {name:?} has no samples, but needs at least one");
        let port = model.inputs().iter().find(|port| port.name() == name);
        let step = port.and_then(|port| *port.shape()?.first()?).unwrap_or(1);
        let (mut shape, mut count) = (Shape::from_slice(input.shape()), 1);
        if let Some(first) = shape.first_mut().filter(|first| first.is_multiple_of(step)) {
            count = std::mem::replace(first, step) / step;
        }
        let chunks = input.as_bytes().chunks(input.as_bytes().len() / count);
        let chunks = chunks.map(|bytes| Tensor::from_bytes(input.dtype(), &shape, bytes));
        parts.push((name, chunks.collect::<Result<Vec<_>>>()?));
    }
    let count = parts.iter().map(|(_, chunks)| chunks.len()).max().unwrap_or(1);
    for (name, chunks) in &parts {
        let own = chunks.len();
        ensure!(
            own == 1 || own == count,
            Value,
            "input {name:?} has {own} batches of samples, but another has {count}"
        );
    }
    let batch = |index: usize| {
        parts.iter().map(|(name, chunks)| (*name, chunks[index % chunks.len()].clone())).collect()
    };
    Ok((0..count).map(batch).collect())
}

/// The running mean of each channel of a probe's output.
struct ChannelMeans {
    /// The position of the weights among those that are corrected.
    owner: usize,
    product: Product,
    sums: Vec<f64>,
    count: usize,
}

impl ChannelMeans {
    fn add(&mut self, output: &Tensor) {
        if output.is_empty() {
            return;
        }
        let shape = output.shape();
        let axis = shape.len() - 1 - self.product.inner_axes;
        self.sums.resize(shape[axis], 0.0);
        let sums = fold_channels(output, axis, |sum, value| sum + value);
        self.sums.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        self.count += output.len() / shape[axis];
    }
}
