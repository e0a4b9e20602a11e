//! Running sums along an axis.

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::elementwise::Number;
use crate::ops::shape::around_axis;
use crate::ops::{List, Operand, Operator, exactly, resolve_axis, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, match_dtype};

/// Inputs: `x`, and the axis.
#[derive(Debug)]
pub(crate) struct CumSum {
    /// Whether a sum leaves out the element at its own position.
    pub is_exclusive: bool,
    pub is_reversed: bool,
}

impl Operator for CumSum {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        use DType::*;

        let [x, axis] = exactly(inputs)?;
        ensure!(
            axis.len() == 1,
            Value,
            "the axis has shape {:?}, but must be a scalar",
            axis.shape
        );
        x.require_dtype("the input", &[F32, F64, I32, I64, U32, U64])?;
        single(x.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [x, axis] = exactly(inputs)?;
        let position = axis.to_integers("the axis")?[0];
        let [_, len, inner] = around_axis(x.shape(), resolve_axis(position, x.shape().len())?);
        let (cx, slab) = (cx.sized_for(x.len()), len * inner);
        match_dtype!(x.dtype(), T in [F32 f32, F64 f64, I32 u32, U32 u32, I64 u64, U64 u64] => {
            cx.for_each_share(outputs[0].values::<T>(), slab, |first, share| {
                for (values, sums) in x.values()[first * slab..].chunks(slab).zip(share.chunks_mut(slab)) {
                    self.sum_rows(values, inner, sums);
                }
            });
        });
        Ok(())
    }
}

impl CumSum {
    fn sum_rows<T: Number>(&self, values: &[T], width: usize, sums: &mut [T]) {
        let len = values.len() / width;
        let start = |step: usize| width * if self.is_reversed { len - 1 - step } else { step };
        for at in start(0)..start(0) + width {
            sums[at] = if self.is_exclusive { T::ZERO } else { values[at] };
        }
        for step in 1..len {
            let (before, here) = (start(step - 1), start(step));
            let term = if self.is_exclusive { before } else { here };
            for column in 0..width {
                sums[here + column] = sums[before + column].plus(values[term + column]);
            }
        }
    }
}
