//! Writing updates to the parts of a tensor that an index names.

use demitasse_kernels::Stripe;

use super::addressing::{Addressing, Rows};
use super::reductions;
use super::stripes::for_each_stripe;
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::elementwise::Number;
use crate::ops::{List, Operand, Operator, Role, UpdatedRows, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, match_dtype, match_width};

/// From this many updates for each element on, a copy of the table costs less than a pass of its
/// own over the index.
const MIN_UPDATES_TO_BACK_UP: usize = 2;

/// What becomes of an element and of its updates, which are taken in the order of the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Combine {
    /// The last update.
    Assign,
    /// The sum of the updates alone.
    ZeroThenAdd,
    Add,
    Multiply,
    Max,
    Min,
    /// The mean of the element and its updates. Integers round down.
    Mean,
}

/// Inputs: `x`, the index, and one update for each part of `x` that it names.
#[derive(Debug)]
pub(crate) struct Scatter {
    pub addressing: Addressing,
    pub combine: Combine,
}

impl Scatter {
    pub(crate) const ND_ADD: Self = Self { addressing: Addressing::TUPLES, combine: Combine::Add };

    pub(crate) fn rows(overwrite: bool) -> Self {
        let combine = if overwrite { Combine::Assign } else { Combine::ZeroThenAdd };
        Self { addressing: Addressing::Rows, combine }
    }
}

impl Operator for Scatter {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, index, updates] = exactly(inputs)?;
        ensure!(
            self.combine == Combine::Assign
                || !matches!(x.dtype, DType::Bool | DType::F16 | DType::BF16),
            Type,
            "x is {}, but must be float32, float64 or of an integer type, unless updates are assigned",
            x.dtype
        );
        check_updates(self.addressing, x, index, updates)?;
        single(x.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let ([x, index, updates], table) = (exactly(inputs)?, &mut outputs[0]);
        if self.combine == Combine::Add
            && let Some((numbers, len)) = self.addressing.unchecked_rows(x.shape(), index)
            && len == x.len()
            && (1..=updates.len() / MIN_UPDATES_TO_BACK_UP).contains(&len)
            && match_dtype!(x.dtype(), T in floats => try_add::<T>(table.values(), numbers, updates.values()),
                _ => match_width!(x.dtype(), T => try_add::<T>(table.values(), numbers, updates.values())))
        {
            return Ok(());
        }
        let rows = self.addressing.rows(cx, x.shape(), index)?;
        if updates.is_empty() {
            return Ok(());
        }
        let (dtype, clears) = (x.dtype(), self.combine == Combine::ZeroThenAdd);
        match self.combine {
            Combine::Assign => match_width!(dtype, T => {
                for_each_stripe(cx, table.values::<T>(), &rows, &|stripe| stripe.assign(rows.numbers(), updates.values()));
            }),
            Combine::Add | Combine::ZeroThenAdd => {
                match_dtype!(dtype, T in floats => add::<T>(cx, table, &rows, updates, clears),
                    // A sum that wraps has the same bits with and without a sign.
                    _ => match_width!(dtype, T => add::<T>(cx, table, &rows, updates, clears)));
            }
            Combine::Multiply => reductions::multiply(table, &rows, updates),
            Combine::Max => reductions::max(table, &rows, updates),
            Combine::Min => reductions::min(table, &rows, updates),
            Combine::Mean => reductions::mean(table, &rows, updates),
        }
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Update
    }

    fn updated_rows(&self, cx: Context, inputs: &[TensorView]) -> Result<UpdatedRows> {
        Ok(self.addressing.rows(cx, inputs[0].shape(), inputs[1])?.into())
    }
}

pub(super) fn check_updates(
    addressing: Addressing,
    x: Operand,
    index: Operand,
    updates: Operand,
) -> Result<()> {
    let shape = addressing.named_shape(x.shape, index)?;
    ensure!(updates.dtype == x.dtype, Type, "updates is {}, but x is {}", updates.dtype, x.dtype);
    let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size));
    let (fits, rule) = match addressing {
        Addressing::FlatRows => (len == Some(updates.len()), "as many elements as shape"),
        _ => (*shape == *updates.shape, "shape"),
    };
    ensure!(
        fits,
        Value,
        "updates has shape {:?}, but must have {rule} {shape:?}, since x has shape {:?} and index {:?}",
        updates.shape,
        x.shape,
        index.shape
    );
    Ok(())
}

/// Adds to single elements in the same pass that checks their numbers. If one is not in the table,
/// puts the table back as it was and gives `false`.
fn try_add<T: Number + Default>(table: &mut [T], numbers: &[u64], updates: &[T]) -> bool {
    let backup = table.to_vec();
    let stripe = Stripe { values: table, first: 0, width: 1 };
    let is_done = stripe.combine_elements(numbers, updates, T::plus);
    if !is_done {
        table.copy_from_slice(&backup);
    }
    is_done
}

fn add<T: Number + Default>(
    cx: Context,
    table: &mut TensorViewMut,
    rows: &Rows,
    updates: TensorView,
    clears: bool,
) {
    for_each_stripe(cx, table.values::<T>(), rows, &|stripe| {
        stripe.accumulate(cx.isa, (rows.numbers(), updates.values()), clears, T::plus);
    });
}
