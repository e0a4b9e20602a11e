//! Gathering samples into batches, and running the model on each.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use demitasse::{Model, RunOptions, Tensor};

use super::score::Tally;
use crate::budget::Budget;
use crate::dataset::{ClassOrder, Sample, Sink};
use crate::display::Progress;
use crate::inputs::{Ports, array};

/// A share ends at so many samples, or sooner at so many bytes.
const SAMPLES_PER_SHARE: usize = 16;
const BYTES_PER_SHARE: usize = 2 << 20;
/// The shares in a batch that the model sees whole. Its samples may affect each other, so this must
/// not depend on the threads. The model holds all their activations at once.
const SHARES_PER_OPEN_BATCH: usize = 4;

pub(super) struct Batcher<'a> {
    model: &'a Model,
    ports: Ports<'a>,
    fetch: Option<&'a str>,
    /// Whether the samples of a batch would affect each other, once that is known.
    mixes_samples: Option<bool>,
    pending: Vec<Pending>,
    tally: Tally,
    progress: Progress,
}

struct Pending {
    inputs: Vec<(usize, Tensor)>,
    label: usize,
    file: PathBuf,
}

impl<'a> Batcher<'a> {
    pub(super) fn new(model: &'a Model, fetch: Option<&'a str>) -> Result<Self> {
        let (ports, progress) = (Ports::new(model), Progress::new()?);
        Ok(Self {
            model,
            ports,
            fetch,
            mixes_samples: None,
            pending: Vec::new(),
            tally: Tally::default(),
            progress,
        })
    }

    /// The tally of all the samples.
    pub(super) fn finish(mut self) -> Result<Tally> {
        self.run()?;
        Ok(self.tally)
    }

    /// The size that a batch of such samples must have, if the model leaves no choice.
    fn fixed_size(&self, inputs: &[(usize, Tensor)]) -> Option<usize> {
        if inputs.iter().any(|(_, tensor)| tensor.shape().first() != Some(&1)) {
            // There is no batch axis.
            return Some(1);
        }
        inputs.iter().filter_map(|&(input, _)| self.first_size(input)).find(|&size| size > 1)
    }

    fn first_size(&self, input: usize) -> Option<usize> {
        *self.ports.all[input].shape()?.first()?
    }

    /// The size for a batch of such samples, where the model leaves a choice.
    fn chosen_size(&mut self, inputs: &[(usize, Tensor)]) -> Result<usize> {
        let bytes: usize = inputs.iter().map(|(_, tensor)| tensor.as_bytes().len()).sum();
        let share = (BYTES_PER_SHARE / bytes.max(1)).clamp(1, SAMPLES_PER_SHARE);
        if inputs.iter().all(|&(input, _)| self.first_size(input) == Some(1)) {
            // The model runs these one by one.
            return Ok(share * demitasse::get_num_threads());
        }
        let mixes = self.mixes_samples.map_or_else(|| self.would_mix(inputs), Ok)?;
        self.mixes_samples = Some(mixes);
        Ok(if mixes { 1 } else { share * SHARES_PER_OPEN_BATCH })
    }

    /// Whether the model takes a batch of such samples for time steps, or one quantization scale from it.
    fn would_mix(&self, inputs: &[(usize, Tensor)]) -> Result<bool> {
        let views = inputs.iter().map(|(at, tensor)| (self.ports.all[*at].name(), tensor.view()));
        let views = Vec::from_iter(views);
        // Any error is left for the run to report. A step's name is not a stable interface, so
        // `test_samples_do_not_share_a_dynamic_scale` fails if this one changes.
        let steps = self.model.steps(&views).unwrap_or_default();
        let mut operators = steps.iter().flat_map(|step| step.operator().split('+'));
        Ok(!self.model.can_join(&views)? || operators.any(|name| name == "DynamicRange"))
    }

    fn run(&mut self) -> Result<()> {
        let pending = std::mem::take(&mut self.pending);
        let Some(first) = pending.first() else { return Ok(()) };
        // A last batch that is too short is filled up with repeats, whose scores are ignored.
        let size = self.fixed_size(&first.inputs).unwrap_or(pending.len());
        let mut batch = Vec::new();
        for (at, (input, tensor)) in first.inputs.iter().enumerate() {
            let shape = [&[size], tensor.shape()].concat();
            Budget::new(self.model.max_memory()).check_tensor(tensor.dtype(), &shape)?;
            let samples = pending.iter().cycle().take(size);
            let parts = Vec::from_iter(
                samples.map(|sample| (sample.file.as_path(), sample.inputs[at].1.clone())),
            );
            batch
                .extend(array::join(&parts)?.map(|joined| (self.ports.all[*input].name(), joined)));
        }
        let views = Vec::from_iter(batch.iter().map(|(name, tensor)| (*name, tensor.view())));

        let names = self.fetch.as_slice();
        let options =
            if names.is_empty() { RunOptions::new() } else { RunOptions::new().fetch(names) };
        let outputs = self
            .model
            .run_with(&views, options)
            .with_context(|| format!("the batch that starts in {:?}", first.file))?;
        let Some((name, scores)) = outputs.first() else { bail!("the model has no output") };
        let labels = pending.iter().map(|sample| (sample.label, sample.file.as_path()));
        self.tally.add(name, scores, size, labels)
    }
}

impl Sink for Batcher<'_> {
    fn label_by_folder(&mut self, order: ClassOrder) {
        self.tally.order = Some(order);
    }

    fn take(&mut self, Sample { inputs, label, file }: Sample) -> Result<()> {
        let is_alike = |a: &(usize, Tensor), b: &(usize, Tensor)| {
            a.0 == b.0 && a.1.dtype() == b.1.dtype() && a.1.shape() == b.1.shape()
        };
        let joins = |first: &Pending| {
            first.inputs.len() == inputs.len()
                && first.inputs.iter().zip(&inputs).all(|(a, b)| is_alike(a, b))
        };
        if !self.pending.first().is_none_or(joins) {
            self.run()?;
        }
        let size = self
            .fixed_size(&inputs)
            .map_or_else(|| self.chosen_size(&inputs), Ok)
            .with_context(|| format!("{file:?}"))?;
        self.pending.push(Pending { inputs, label, file: file.into() });
        if self.pending.len() >= size { self.run() } else { Ok(()) }
    }

    fn progress(&self, done: usize, total: usize) {
        let _ = self.progress.report(done, total);
    }
}
