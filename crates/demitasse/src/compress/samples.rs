//! Cutting samples into batches, and running a model on them.

use bytes::Bytes;

use crate::error::{Result, ensure};
use crate::limits::Memory;
use crate::runtime::{Model, Options, RunOptions};
use crate::tensor::{Shape, Tensor, TensorView};

/// The inputs of one run.
pub(super) type Feeds = Vec<(String, Tensor)>;

/// Inputs whose first axis counts the samples, with the options that say how they pair.
pub(super) struct Samples<'a> {
    pub inputs: &'a [(&'a str, TensorView<'a>)],
    pub options: Options,
}

/// Loads a model into the room that `memory` has left.
pub(super) fn load(bytes: impl Into<Bytes>, memory: Memory) -> Result<Model> {
    Options::new().load_within(bytes.into(), memory)
}

/// The outputs, or else the values that `fetch` names.
pub(super) fn run(model: &Model, batch: &Feeds, fetch: Option<&[&str]>) -> Result<Vec<Tensor>> {
    let inputs = Vec::from_iter(batch.iter().map(|(name, input)| (name.as_str(), input.view())));
    let outputs =
        model.run_with(&inputs, fetch.into_iter().fold(RunOptions::new(), RunOptions::fetch))?;
    Ok(outputs.into_iter().map(|(_, output)| output).collect())
}

/// At most `count` of the batches, evenly spread.
pub(super) fn some_of(batches: &[Feeds], count: usize) -> impl Iterator<Item = &Feeds> {
    batches.iter().step_by(batches.len().div_ceil(count).max(1))
}

/// Takes out some of the batches, evenly spread: half of a few, and a quarter of many.
pub(super) fn hold_out(batches: &mut Vec<Feeds>) -> Vec<Feeds> {
    const FEW: usize = 16;

    let mut is_held = (0..if batches.len() <= FEW { 2 } else { 4 }).map(|at| at == 0).cycle();
    batches.extract_if(.., |_| is_held.next() == Some(true)).collect()
}

/// Cuts the samples into the smallest batches that the model takes, which bounds the memory of a run.
/// The model pairs the inputs, as it does in a run. Only one whose first size is fixed above 1 is cut
/// here, and if it has only one batch, that serves every run.
pub(super) fn batches(model: &Model, samples: &[(&str, TensorView)]) -> Result<Vec<Feeds>> {
    let mut fixed = Vec::new();
    for &(name, input) in samples {
        let rows = input.shape().first().copied().unwrap_or(1);
        ensure!(rows > 0, Value, "input {name:?} has no samples, but needs at least one");
        let port = model.inputs().iter().find(|port| port.name() == name);
        let step = port.and_then(|port| *port.shape()?.first()?);
        if let Some(step) = step.filter(|&step| 1 < step && step < rows && rows % step == 0) {
            let (mut shape, count) = (Shape::from_slice(input.shape()), rows / step);
            shape[0] = step;
            let len = input.as_bytes().len() / count;
            let chunks = (0..count).map(|index| {
                Tensor::from_bytes(input.dtype(), &shape, &input.as_bytes()[index * len..][..len])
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
