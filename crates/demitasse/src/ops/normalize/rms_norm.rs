//! Normalization by the root of the mean square.

use super::layer_norm::average;
use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, Operator, exactly, resolve_axis, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Divides each slice over `axis` and the later axes by `sqrt(mean of squares + epsilon)`.
#[derive(Debug)]
pub(crate) struct RmsNorm {
    pub axis: i64,
    pub epsilon: f32,
}

impl Operator for RmsNorm {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        x.require_dtype("the input", &[DType::F32])?;
        resolve_axis(self.axis, x.rank())?;
        single(x.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (shape, x) = (inputs[0].shape(), inputs[0].values::<f32>());
        let len = shape[resolve_axis(self.axis, shape.len())?..].iter().product();
        cx.sized_for(x.len() / 2).for_each_share(outputs[0].values::<f32>(), len, |first, out| {
            cx.isa.vectorize_narrow(
                #[inline(always)]
                || {
                    for (out, x) in out.chunks_mut(len).zip(x[first * len..].chunks(len)) {
                        let square = average(x, |value| value * value) + f64::from(self.epsilon);
                        let factor = square.sqrt().recip() as f32;
                        out.iter_mut().zip(x).for_each(|(out, x)| *out = x * factor);
                    }
                },
            );
        });
        Ok(())
    }
}
