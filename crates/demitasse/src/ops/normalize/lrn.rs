//! Local response normalization.

use demitasse_kernels::Poll;

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::limits::MAX_OVERLAP;
use crate::ops::{List, Operand, Operator, SampleRule, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// `x / scale^beta`, where `scale = bias + alpha / size * Σ x²` over a window of `size` channels.
/// An even window reaches one channel further forward than back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lrn {
    pub size: usize,
    pub alpha: f32,
    pub beta: f32,
    pub bias: f32,
    /// Whether the result is `scale` itself.
    pub gives_scale: bool,
}

impl Lrn {
    #[inline(always)]
    fn normalize(&self, x: &[f32], out: &mut [f32], poll: &Poll) {
        let add_squares = |sums: &mut [f32], x: &[f32]| {
            // One pixel may have any number of channels.
            if !poll.stops(x.len() / 4) {
                sums.iter_mut().zip(x).for_each(|(sum, x)| *sum += x * x);
            }
        };
        out.fill(0.0);
        for back in (1..=((self.size - 1) / 2).min(x.len())).rev() {
            add_squares(&mut out[back..], x);
        }
        for forward in 0..=(self.size / 2).min(x.len()) {
            add_squares(out, &x[forward..]);
        }
        let weight = self.alpha / self.size as f32;
        out.iter_mut().for_each(|sum| *sum = self.bias + weight * *sum);

        let scales = out.iter_mut().zip(x);
        match self.beta {
            _ if self.gives_scale => {}
            // Nearly every model has this exponent, and square roots are vector instructions.
            0.75 => scales.for_each(|(scale, x)| *scale = x / (scale.sqrt() * scale.sqrt().sqrt())),
            beta => scales.for_each(|(scale, x)| *scale = x * scale.powf(-beta)),
        }
    }
}

impl Operator for Lrn {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        x.require_dtype("the image", &[DType::F32])?;
        ensure!(x.rank() >= 2, Value, "the image has shape {:?}, which has no channels", x.shape);
        ensure!(self.size > 0, Value, "size is 0, but must be at least 1");
        let overlap = self.size.min(x.shape[x.rank() - 1]);
        ensure!(
            overlap <= MAX_OVERLAP,
            Value,
            "a window covers {overlap} channels, but the limit is {MAX_OVERLAP}"
        );
        single(x.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let x = inputs[0];
        let channels = x.shape()[x.shape().len() - 1];
        let cx = cx.sized_for(x.len().saturating_mul(1 + self.size.min(channels) / 4));
        cx.for_each_share(outputs[0].values(), channels, |first, share| {
            let pixels = x.values()[first * channels..].chunks(channels);
            cx.polling(|poll| {
                cx.isa.vectorize_narrow(
                    #[inline(always)]
                    || {
                        for (x, out) in pixels.zip(share.chunks_mut(channels)) {
                            self.normalize(x, out, poll);
                        }
                    },
                )
            });
        });
        Ok(())
    }

    fn name(&self) -> &'static str {
        "LRN"
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}
