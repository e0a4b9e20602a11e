//! Reading the parts of a tensor that an index names, which is also the gradient of a scatter.

use demitasse_kernels::gather_rows;

use super::addressing::{Addressing, Rows};
use super::stripes::for_each_stripe;
use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, Operator, Role, exactly, single};
use crate::tensor::{TensorType, TensorView, TensorViewMut, match_width};

/// Inputs: `x`, and the index.
#[derive(Debug)]
pub(crate) struct GatherAt(pub Addressing);

impl Operator for GatherAt {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, index] = exactly(inputs)?;
        single(x.with_shape(&self.0.named_shape(x.shape, index)?))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [x, index] = exactly(inputs)?;
        gather(cx, x, &self.0.rows(cx, x.shape(), index)?, &mut outputs[0]);
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }
}

/// Inputs: the index, and the gradient of the result. Outputs: those of `x` and of the updates.
///
/// An update that a later one overwrote still gets its row's gradient, as in Paddle.
#[derive(Debug)]
pub(crate) struct ScatterGradient {
    addressing: Addressing,
    /// Whether the scatter dropped the old values of the parts that it named.
    drops_old_values: bool,
}

impl ScatterGradient {
    pub(crate) const ROWS: Self = Self { addressing: Addressing::Rows, drops_old_values: true };
    pub(crate) const ND_ADD: Self =
        Self { addressing: Addressing::TUPLES, drops_old_values: false };
}

impl Operator for ScatterGradient {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [index, grad] = exactly(inputs)?;
        let updates = self.addressing.named_shape(grad.shape, index)?;
        Ok(smallvec::smallvec![grad.with_shape(grad.shape), grad.with_shape(&updates)])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [index, grad] = exactly(inputs)?;
        let rows = self.addressing.rows(cx, grad.shape(), index)?;
        outputs[0].as_bytes_mut().copy_from_slice(grad.as_bytes());
        if self.drops_old_values {
            match_width!(grad.dtype(), T => {
                for_each_stripe(cx, outputs[0].values::<T>(), &rows, &|mut stripe| stripe.clear(rows.numbers()));
            });
        }
        gather(cx, grad, &rows, &mut outputs[1]);
        Ok(())
    }
}

fn gather(cx: Context, x: TensorView, rows: &Rows, out: &mut TensorViewMut) {
    let cx = cx.sized_for(out.as_bytes_mut().len() / 8);
    match_width!(x.dtype(), T => cx.for_each_share(out.values::<T>(), rows.width, |first, share| {
        gather_rows(x.values(), rows.width, &rows.numbers()[first..], share);
    }));
}
