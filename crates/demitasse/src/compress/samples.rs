//! The inputs that a model is tried on.

use bytes::Bytes;

use crate::error::{Result, ensure};
use crate::limits::Memory;
use crate::runtime::{Model, Options, Port, RunOptions};
use crate::tensor::{DType, Shape, Tensor, TensorView};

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

/// Seeded random inputs that the model takes, if any of a few guesses at its open sizes and its range
/// of integers do.
pub(super) fn made_up(model: &Model, mut memory: Memory) -> Option<Vec<Feeds>> {
    const BATCHES: u64 = 8;

    let mut make = |guess, seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let input = |port: &Port| {
            Some((port.name().to_owned(), made_up_input(port, guess, &mut random, &mut memory)?))
        };
        model.inputs().iter().map(input).collect::<Option<Feeds>>()
    };
    let guesses = [(32, 1000), (32, 2), (224, 1000), (4, 1)];
    let guess = guesses
        .into_iter()
        .find(|&guess| make(guess, 0).is_some_and(|batch| run(model, &batch, None).is_ok()))?;
    (0..BATCHES).map(|seed| make(guess, seed)).collect()
}

/// Open axes after the first have `size`, and integers are below `bound`.
fn made_up_input(
    port: &Port,
    (size, bound): (usize, u16),
    random: &mut fastrand::Rng,
    memory: &mut Memory,
) -> Option<Tensor> {
    let sizes = port.shape()?.iter().enumerate();
    let shape: Shape =
        sizes.map(|(axis, own)| own.unwrap_or(if axis == 0 { 1 } else { size })).collect();
    let (dtype, len) =
        (port.dtype()?, Tensor::zeros_within(memory, port.dtype()?, &shape).ok()?.len());
    let mut integer = || match port.name() {
        name if name.contains("mask") => 1,
        name if name.contains("type") => 0,
        _ => random.u16(..bound),
    };
    match dtype {
        DType::I64 => Tensor::new(&shape, (0..len).map(|_| i64::from(integer())).collect()),
        DType::I32 => Tensor::new(&shape, (0..len).map(|_| i32::from(integer())).collect()),
        DType::Bool => Tensor::new(&shape, vec![true; len]),
        DType::U8 => Tensor::new(&shape, (0..len).map(|_| random.u8(..)).collect()),
        DType::F32 => {
            Tensor::new(&shape, (0..len).map(|_| 2.0 * (random.f32() - random.f32())).collect())
        }
        _ => return None,
    }
    .ok()
}
