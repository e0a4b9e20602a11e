//! Cutting samples into batches, and running a model on them.

use bytes::Bytes;

use crate::error::{Result, ensure};
use crate::limits::Memory;
use crate::runtime::{Model, Options, RunOptions};
use crate::tensor::{Shape, Tensor, TensorView};

/// The inputs of one run.
pub(super) type Feeds = Vec<(String, Tensor)>;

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

/// Cuts the samples along their first axis into the smallest batches that the model takes, which
/// bounds the memory of a run. An input with only one batch serves every run.
pub(super) fn batches(model: &Model, samples: &[(&str, TensorView)]) -> Result<Vec<Feeds>> {
    let mut parts = Vec::new();
    for &(name, input) in samples {
        ensure!(
            input.shape().first() != Some(&0),
            Value,
            "input {name:?} has no samples, but needs at least one"
        );
        let port = model.inputs().iter().find(|port| port.name() == name);
        let step = port.and_then(|port| *port.shape()?.first()?).unwrap_or(1);
        let (mut shape, mut count) = (Shape::from_slice(input.shape()), 1);
        if let Some(first) = shape.first_mut().filter(|first| first.is_multiple_of(step)) {
            count = std::mem::replace(first, step) / step;
        }
        let len = input.as_bytes().len() / count;
        let chunks = (0..count).map(|index| {
            Tensor::from_bytes(input.dtype(), &shape, &input.as_bytes()[index * len..][..len])
        });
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
        parts
            .iter()
            .map(|(name, chunks)| (name.to_string(), chunks[index % chunks.len()].clone()))
            .collect()
    };
    Ok((0..count).map(batch).collect())
}
