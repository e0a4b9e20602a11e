//! Normalization by the root of the mean square.

use super::layer_norm::average;
use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, Operator, SampleRule, exactly, resolve_axis, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Divides each slice over `axis` and the later axes by `sqrt(mean of squares + epsilon)`. A
/// second input, if there is one, is a vector that each slice is then multiplied by.
#[derive(Debug)]
pub(crate) struct RmsNorm {
    pub axis: i64,
    pub epsilon: f32,
}

impl Operator for RmsNorm {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (x, gain) = match *inputs {
            [x, gain] => (x, Some(gain)),
            _ => (exactly::<_, 1>(inputs)?[0], None),
        };
        x.require_dtype("the input", &[DType::F32])?;
        let len = x.shape[resolve_axis(self.axis, x.rank())?..].iter().product();
        gain.map(|gain| gain.require("the gain", DType::F32, &[len])).transpose()?;
        single(x.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (shape, x) = (inputs[0].shape(), inputs[0].values::<f32>());
        let len = shape[resolve_axis(self.axis, shape.len())?..].iter().product();
        let gain = inputs.get(1).map(|gain| gain.values());
        cx.sized_for(x.len() / 2).for_each_share(outputs[0].values::<f32>(), len, |first, out| {
            cx.isa.vectorize_narrow(
                #[inline(always)]
                || {
                    for (out, x) in out.chunks_mut(len).zip(x[first * len..].chunks(len)) {
                        rms_norm(x, self.epsilon, gain, out);
                    }
                },
            );
        });
        Ok(())
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        SampleRule::First.beyond_first(self.axis, inputs[0])
    }
}

/// Normalizes one slice, with whatever instructions its caller was compiled for.
#[inline(always)]
pub(crate) fn rms_norm(x: &[f32], epsilon: f32, gain: Option<&[f32]>, out: &mut [f32]) {
    let factor = (average(x, |value| value * value) + f64::from(epsilon)).sqrt().recip() as f32;
    let pairs = out.iter_mut().zip(x);
    match gain {
        Some(gain) => pairs.zip(gain).for_each(|((out, x), gain)| *out = x * factor * gain),
        None => pairs.for_each(|(out, x)| *out = x * factor),
    }
}
