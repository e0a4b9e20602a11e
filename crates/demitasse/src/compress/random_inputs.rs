//! Inputs to run a model on when there are no samples.

use super::agreement::cast;
use super::samples::{Batch, run};
use crate::limits::Memory;
use crate::runtime::{Model, Port};
use crate::tensor::{DType, Shape, Tensor};

/// `count` batches of seeded random inputs, or as many as fit.
/// It tries a few guesses at the model's open sizes and its range of integers, and
/// gives `None` if the model refuses them all.
pub(super) fn batches(model: &Model, count: usize, mut memory: Memory) -> Option<Vec<Batch>> {
    let mut make = |guess, seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let input = |port: &Port| {
            Some((port.name().to_owned(), random_input(port, guess, &mut random, &mut memory)?))
        };
        Some(Batch {
            place: String::new(),
            inputs: model.inputs().iter().map(input).collect::<Option<_>>()?,
        })
    };
    let guesses = [(32, 1000), (32, 2), (224, 1000), (4, 1)];
    let guess = guesses
        .into_iter()
        .find(|&guess| make(guess, 0).is_some_and(|batch| run(model, &batch, None).is_ok()))?;
    Some(Vec::from_iter((0..count as u64).map_while(|seed| make(guess, seed))))
        .filter(|batches| !batches.is_empty())
}

/// Open axes after the first have `size`, and integers are below `bound`.
fn random_input(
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
    let values = match dtype {
        DType::Bool => Tensor::new(&shape, vec![true; len]),
        DType::U8 | DType::I8 => Tensor::new(&shape, (0..len).map(|_| random.u8(..)).collect()),
        _ if dtype.is_float() => {
            Tensor::new(&shape, (0..len).map(|_| 2.0 * (random.f32() - random.f32())).collect())
        }
        _ => Tensor::new(&shape, (0..len).map(|_| integer()).collect()),
    };
    cast(values.ok()?.view(), dtype).ok()
}
