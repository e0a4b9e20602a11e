//! The sparse step of gradient descent: decay some rows, then add scaled slices to them.

use super::Addressing;
use super::stripes::for_each_stripe;
use super::update::check_updates;
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::{List, Operand, Operator, Role, UpdatedRows, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, match_dtype};

/// Inputs: `x`, its weight, an index of rows, then pairs of updates and their weight. A row is
/// multiplied by the weight of `x` as often as it is named, before anything is added.
#[derive(Debug)]
pub(crate) struct ScatterWeightedSum;

impl Operator for ScatterWeightedSum {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let ([x, decay, index], terms) = split(inputs)?;
        x.require_dtype("x", &[DType::F32, DType::F64])?;
        check_weight(decay)?;
        for &[updates, weight] in terms {
            check_updates(Addressing::FlatRows, x, index, updates)?;
            check_weight(weight)?;
        }
        single(x.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let ([x, decay, index], terms) = split(inputs)?;
        let rows = Addressing::FlatRows.rows(cx, x.shape(), index)?;
        match_dtype!(x.dtype(), T in floats => {
            let widen: fn(f32) -> T = T::from;
            let read = |weight: TensorView| widen(weight.values()[0]);
            let (table, decay) = (outputs[0].values::<T>(), read(decay));
            if decay != 1.0 {
                for_each_stripe(cx, table, &rows, &|mut stripe| {
                    stripe.for_each_row(rows.numbers(), |row| row.iter_mut().for_each(|value| *value *= decay));
                });
            }
            for &[updates, weight] in terms {
                let (updates, weight) = ((rows.numbers(), updates.values::<T>()), read(weight));
                for_each_stripe(cx, table, &rows, &|stripe| {
                    stripe.accumulate(cx.isa, updates, false, move |old, update| old + weight * update);
                });
            }
        });
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Update
    }

    fn updated_rows(&self, cx: Context, inputs: &[TensorView]) -> Result<UpdatedRows> {
        Ok(Addressing::FlatRows.rows(cx, inputs[0].shape(), inputs[2])?.into())
    }
}

fn split<T: Copy>(inputs: &[T]) -> Result<([T; 3], &[[T; 2]])> {
    match inputs.split_first_chunk().map(|(&first, rest)| (first, rest.as_chunks())) {
        Some((first, (terms @ [_, ..], []))) => Ok((first, terms)),
        _ => {
            bail!(Value, "the number of inputs is {}, but must be odd and at least 5", inputs.len())
        }
    }
}

fn check_weight(weight: Operand) -> Result<()> {
    weight.require_dtype("a weight", &[DType::F32])?;
    ensure!(
        weight.len() == 1,
        Value,
        "a weight has shape {:?}, but must have one element",
        weight.shape
    );
    Ok(())
}
