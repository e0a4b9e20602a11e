//! Cutting samples into batches, and running a model on them.

use bytes::Bytes;

use super::agreement::cast;
use super::progress::Progress;
use crate::error::{Result, ensure};
use crate::limits::Memory;
use crate::runtime::{Model, Options, RunOptions};
use crate::tensor::{DType, Shape, Tensor, TensorView};

/// The inputs of one run of a model, and what to call them in an error, such as their file's name.
pub type SampleRun<'a> = (&'a str, &'a [(&'a str, TensorView<'a>)]);

/// What the caller gave to calibrate on, with the options that say how inputs pair.
pub(super) struct Samples<'a> {
    pub runs: &'a [SampleRun<'a>],
    pub options: Options,
}

/// The least that a model can run on at once.
#[derive(Clone)]
pub(super) struct Batch {
    /// Where it is among the samples.
    pub place: String,
    pub inputs: Vec<(String, Tensor)>,
}

impl Samples<'_> {
    pub(super) fn bytes(&self) -> usize {
        self.runs.iter().flat_map(|run| run.1).map(|(_, input)| input.as_bytes().len()).sum()
    }

    /// Cuts them into the smallest batches that the model takes, which bounds the memory of a run.
    pub(super) fn batches(&self, model: &Model) -> Result<Vec<Batch>> {
        ensure!(!self.runs.is_empty(), Value, "there are no samples, but must be at least one");
        let mut batches = Vec::new();
        for &(name, inputs) in self.runs {
            let parts = split(model, inputs, self.runs.len() > 1);
            let parts =
                parts.map_err(|error| if name.is_empty() { error } else { error.within(name) })?;
            let (count, fixed) =
                (parts.len(), inputs.iter().find_map(|(name, _)| fixed_batch(model, name)));
            for (index, inputs) in parts.into_iter().enumerate() {
                let rows = match fixed {
                    Some(step) => {
                        format!("the samples from {} to {}", index * step, (index + 1) * step - 1)
                    }
                    None => format!("sample {index}"),
                };
                let place = match (name, count) {
                    ("", 1) => "the samples".into(),
                    ("", _) => rows,
                    (_, 1) => name.into(),
                    _ => format!("{rows} of {name}"),
                };
                batches.push(Batch { place, inputs });
            }
        }
        Ok(batches)
    }
}

/// Loads a model into the room that `memory` has left.
pub(super) fn load(bytes: impl Into<Bytes>, memory: Memory) -> Result<Model> {
    Options::new().load_within(bytes.into(), memory)
}

/// The outputs, or else the values that `fetch` names.
pub(super) fn run(model: &Model, batch: &Batch, fetch: Option<&[&str]>) -> Result<Vec<Tensor>> {
    let inputs =
        Vec::from_iter(batch.inputs.iter().map(|(name, input)| (name.as_str(), input.view())));
    let outputs =
        model.run_with(&inputs, fetch.into_iter().fold(RunOptions::new(), RunOptions::fetch))?;
    Ok(outputs.into_iter().map(|(_, output)| output).collect())
}

/// Runs the batches, and calls `visit` with the place of each of the `names` and its value, in finite float32.
pub(super) fn observe(
    model: &Model,
    batches: &[Batch],
    names: &[&str],
    progress: &Progress,
    mut visit: impl FnMut(usize, &Tensor) -> Result<()>,
) -> Result<()> {
    let mut distinct = names.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    progress.expect(batches.len());
    for batch in batches {
        let values = run(model, batch, Some(&distinct[..]).filter(|names| !names.is_empty()));
        let values = values
            .map_err(|error| if batches.len() > 1 { error.within(&batch.place) } else { error })?;
        for (at, name) in names.iter().enumerate() {
            let value = &values[distinct.partition_point(|other| other < name)];
            let wide = (value.dtype() != DType::F32)
                .then(|| cast(value.view(), DType::F32))
                .transpose()?;
            let value = wide.as_ref().unwrap_or(value);
            let is_finite =
                value.as_slice::<f32>()?.iter().fold(true, |all, value| all & value.is_finite());
            ensure!(
                is_finite,
                Value,
                "the samples lead to NaN or infinity in {name:?}, but must not; {}",
                cause(batch)?
            );
            visit(at, value)?;
        }
        progress.advance()?;
    }
    Ok(())
}

/// Names the batch, and the first value in it that is not finite.
fn cause(Batch { place, inputs }: &Batch) -> Result<String> {
    for (name, input) in inputs.iter().filter(|(_, input)| input.dtype().is_float()) {
        let values = cast(input.view(), DType::F32)?;
        let Some((mut at, value)) =
            values.as_slice::<f32>()?.iter().enumerate().find(|(_, value)| !value.is_finite())
        else {
            continue;
        };
        let mut index = input.shape().to_vec();
        index.iter_mut().rev().for_each(|size| (*size, at) = (at % *size, at / *size));
        return Ok(format!("in {place}, input {name:?} has {value} at {index:?}"));
    }
    Ok(format!("that happens in {place}"))
}

/// At most `count` of the batches, evenly spread.
pub(super) fn some_of(batches: &[Batch], count: usize) -> impl Iterator<Item = &Batch> {
    batches.iter().step_by(batches.len().div_ceil(count).max(1))
}

/// Takes out one batch in every so many.
pub(super) fn hold_out(batches: &mut Vec<Batch>, every: usize) -> Vec<Batch> {
    let mut is_held = (0..every).map(|at| at == 0).cycle();
    batches.extract_if(.., |_| is_held.next() == Some(true)).collect()
}

/// The first size of an input, if that is fixed above 1.
fn fixed_batch(model: &Model, name: &str) -> Option<usize> {
    let port = model.inputs().iter().find(|port| port.name() == name)?;
    port.shape()?.first()?.filter(|&step| step > 1)
}

/// The model pairs the inputs, as it does in a run. Only one whose first size is fixed above 1 is cut
/// here, and if it has only one batch, that serves every run. A last batch is filled up from the start, and
/// so is the only one if it `may_be_short`.
fn split(
    model: &Model,
    samples: &[(&str, TensorView)],
    may_be_short: bool,
) -> Result<Vec<Vec<(String, Tensor)>>> {
    let mut fixed = Vec::new();
    for &(name, input) in samples {
        let Some(&rows) = input.shape().first() else { continue };
        // A cache may be empty, if something else is not.
        ensure!(
            rows > 0
                || may_be_short && samples.iter().any(|(_, other)| !other.as_bytes().is_empty()),
            Value,
            "input {name:?} has no samples, but needs at least one"
        );
        if let Some(step) = fixed_batch(model, name)
            .filter(|&step| step < rows || may_be_short && 0 < rows && rows < step)
        {
            let (mut shape, bytes) = (Shape::from_slice(input.shape()), input.as_bytes());
            let len = bytes.len() / rows;
            shape[0] = step;
            let chunks = (0..rows).step_by(step).map(|first| {
                let rows = (first..first + step).map(|row| &bytes[row % rows * len..][..len]);
                Tensor::from_bytes(input.dtype(), &shape, &Vec::from_iter(rows).concat())
            });
            fixed.push((name, chunks.collect::<Result<Vec<_>>>()?));
        }
    }
    let chunks_of = |name: &str| fixed.iter().find(|own| own.0 == name).map(|own| &own.1);
    let first = samples
        .iter()
        .map(|&(name, input)| (name, chunks_of(name).map_or(input, |chunks| chunks[0].view())));
    let mut batches = model.split(&Vec::from_iter(first))?;
    for (name, chunks) in &fixed {
        if let [only] = &batches[..] {
            batches = vec![only.clone(); chunks.len()];
        }
        let (own, count) = (chunks.len(), batches.len());
        ensure!(
            own == count,
            Value,
            "input {name:?} has {own} batches of samples, but another has {count}"
        );
        let inputs = batches.iter_mut().flatten().filter(|input| input.0 == *name);
        inputs.zip(chunks).for_each(|(input, chunk)| input.1 = chunk.clone());
    }
    Ok(batches)
}
