//! Scores to probabilities, or to their logarithms.

use crate::context::Context;
use crate::error::Result;
use crate::ops::shape::around_axis;
use crate::ops::{Kind, List, Operand, Operator, SampleRule, exactly, resolve_axis, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

#[derive(Debug)]
pub(crate) struct Softmax {
    pub axis: i64,
    /// Whether one distribution spans the axes after `axis` too.
    pub spans_later_axes: bool,
    pub gives_logarithm: bool,
}

impl Operator for Softmax {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        x.require_dtype("the input", &[DType::F32, DType::F64])?;
        resolve_axis(self.axis, x.rank())?;
        single(x.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let x = inputs[0];
        let [_, len, inner] = around_axis(x.shape(), resolve_axis(self.axis, x.shape().len())?);
        let (len, inner) = if self.spans_later_axes { (len * inner, 1) } else { (len, inner) };
        let (slab, gives_logarithm) = (len * inner, self.gives_logarithm);
        if x.dtype() == DType::F32 {
            let kernel = demitasse_kernels::Softmax { len, inner, gives_logarithm };
            cx.sized_for(x.len()).for_each_share(outputs[0].values(), slab, |first, out| {
                kernel.run(cx.isa, &x.values()[first * slab..][..out.len()], out);
            });
            return Ok(());
        }
        let cx = cx.sized_for(x.len().saturating_mul(4));
        cx.for_each_share(outputs[0].values(), slab, |first, share| {
            let slabs = x.values()[first * slab..].chunks(slab);
            for (scores, out) in slabs.zip(share.chunks_mut(slab)) {
                for column in 0..inner {
                    self.normalize(&scores[column..], inner, &mut out[column..]);
                }
            }
        });
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Softmax(self)
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        SampleRule::First.beyond_first(self.axis, inputs[0])
    }
}

impl Softmax {
    /// One distribution in float64, whose elements are `stride` apart.
    fn normalize(&self, scores: &[f64], stride: usize, out: &mut [f64]) {
        let scores = scores.iter().step_by(stride);
        // With the largest score at 0, no exponential overflows.
        let max = scores.clone().copied().fold(f64::NEG_INFINITY, f64::max);
        let mut sum = 0.0;
        for (out, score) in out.iter_mut().step_by(stride).zip(scores.clone()) {
            *out = (score - max).exp();
            sum += *out;
        }
        let out = out.iter_mut().step_by(stride);
        if self.gives_logarithm {
            let log_sum = sum.ln();
            out.zip(scores).for_each(|(out, score)| *out = score - max - log_sum);
        } else {
            out.for_each(|out| *out /= sum);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::evaluate_one;
    use crate::tensor::Tensor;

    #[test]
    fn huge_scores_do_not_overflow() {
        let x = Tensor::new(&[2, 2], vec![1e30f32, 1e30, 1e30, 0.0]).unwrap();
        let softmax = |spans_later_axes, gives_logarithm| {
            let op = Softmax { axis: 0, spans_later_axes, gives_logarithm };
            let y = evaluate_one(Context::current().unwrap(), &op, &[x.view()]).unwrap();
            y.as_slice::<f32>().unwrap().to_vec()
        };
        assert_eq!(softmax(false, false), [0.5, 1.0, 0.5, 0.0]);
        assert_eq!(softmax(true, false), [1.0 / 3.0, 1.0 / 3.0, 1.0 / 3.0, 0.0]);
        assert_eq!(softmax(false, true)[3], -1e30);
    }
}
