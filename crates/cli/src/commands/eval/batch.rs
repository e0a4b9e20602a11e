//! Gathering samples into batches, and running the model on each.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use demitasse::{Model, RunOptions, Tensor};

use super::score::Tally;
use crate::budget::Budget;
use crate::dataset::{Sample, Sink};
use crate::display::Progress;
use crate::inputs::{Ports, array};

/// A batch ends at so many samples for each thread, or sooner at so many bytes. Larger ones run no
/// faster, and a model with an open batch size holds every sample's activations at once.
const SAMPLES_PER_THREAD: usize = 16;
const BYTES_PER_THREAD: usize = 2 << 20;

pub(super) struct Batcher<'a> {
    model: &'a Model,
    ports: Ports<'a>,
    fetch: Option<&'a str>,
    pending: Vec<Pending>,
    tally: Tally,
    warnings: Vec<String>,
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
            pending: Vec::new(),
            tally: Tally::default(),
            warnings: Vec::new(),
            progress,
        })
    }

    /// The tally of all the samples, and any warnings about their inputs.
    pub(super) fn finish(mut self) -> Result<(Tally, Vec<String>)> {
        self.run()?;
        Ok((self.tally, self.warnings))
    }

    /// The size that a batch of such samples must have, if the model leaves no choice.
    fn fixed_size(&self, inputs: &[(usize, Tensor)]) -> Option<usize> {
        if inputs.iter().any(|(_, tensor)| tensor.shape().first() != Some(&1)) {
            // There is no batch axis.
            return Some(1);
        }
        let first_size = |(input, _): &(usize, Tensor)| *self.ports.all[*input].shape()?.first()?;
        inputs.iter().filter_map(first_size).find(|&size| size > 1)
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
        if self.warnings.is_empty() {
            self.warnings = self.model.input_warnings(&views);
        }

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
        let size = self.fixed_size(&inputs).unwrap_or_else(|| {
            let bytes: usize = inputs.iter().map(|(_, tensor)| tensor.as_bytes().len()).sum();
            demitasse::get_num_threads()
                * (BYTES_PER_THREAD / bytes.max(1)).clamp(1, SAMPLES_PER_THREAD)
        });
        self.pending.push(Pending { inputs, label, file: file.into() });
        if self.pending.len() >= size { self.run() } else { Ok(()) }
    }

    fn progress(&self, done: usize, total: usize) {
        let _ = self.progress.report(done, total);
    }
}
