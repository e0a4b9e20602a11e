//! Keeping the elements on one side of a diagonal.

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Keeps a diagonal of each matrix and what is above or below it, and makes the rest zero.
///
/// Inputs: `x`, and how far that diagonal is above the main one.
#[derive(Debug)]
pub(crate) struct Triangle {
    pub is_upper: bool,
}

impl Operator for Triangle {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, k] = exactly(inputs)?;
        ensure!(x.rank() >= 2, Value, "the input has shape {:?}, but needs two axes", x.shape);
        k.require_dtype("k", &[DType::I64])?;
        ensure!(k.len() == 1, Value, "k has shape {:?}, but must be one number", k.shape);
        single(x.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, k) = (inputs[0], inputs[1].values::<i64>()[0]);
        let &[.., rows, columns] = x.shape() else { unreachable!("the rank was checked") };
        let size = x.dtype().size();
        let row_bytes = columns * size;
        let cx = cx.sized_for(x.len() / 4);
        cx.for_each_share(outputs[0].as_bytes_mut(), row_bytes, |first, share| {
            for (row, out) in (first..).zip(share.chunks_mut(row_bytes)) {
                let edge = k.saturating_add((row % rows + usize::from(!self.is_upper)) as i64);
                let edge = edge.clamp(0, columns as i64) as usize * size;
                let kept = if self.is_upper { edge..row_bytes } else { 0..edge };
                out.fill(0);
                out[kept.clone()].copy_from_slice(&x.as_bytes()[row * row_bytes..][kept]);
            }
        });
        Ok(())
    }
}
