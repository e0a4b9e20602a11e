//! Layer normalization.

use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::{Kind, List, Operand, Operator, SampleRule, resolve_axis};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut, match_dtype};

/// The running sums of a row: enough to hide the latency of an addition.
const LANES: usize = 16;

/// Gives each slice over `axis` and the later axes a mean of 0 and a variance of 1.
///
/// Inputs: `x`, then optionally a scale, then optionally a bias, both in the shape of a slice.
/// Outputs: the result, and as float32 each slice's mean and `1 / sqrt(variance + epsilon)`.
#[derive(Debug)]
pub(crate) struct LayerNorm {
    pub axis: i64,
    pub epsilon: f32,
}

impl Operator for LayerNorm {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let Some((x, parameters @ ([] | [_] | [_, _]))) = inputs.split_first() else {
            bail!(Value, "the number of inputs is {}, but must be from 1 to 3", inputs.len());
        };
        x.require_dtype("the input", &[DType::F32, DType::F64])?;
        let axis = resolve_axis(self.axis, x.rank())?;
        for (parameter, name) in parameters.iter().zip(["the scale", "the bias"]) {
            parameter.require_dtype(name, &[x.dtype])?;
            let (given, wanted) = (parameter.shape, &x.shape[axis..]);
            ensure!(given == wanted, Value, "{name} has shape {given:?}, but must have {wanted:?}");
        }
        let mut shape = Shape::from_slice(x.shape);
        shape[axis..].fill(1);
        let statistic = TensorType { dtype: DType::F32, shape };
        Ok(smallvec::smallvec![x.with_shape(x.shape), statistic.clone(), statistic])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, [y, means, factors]) = (inputs[0], outputs) else {
            unreachable!("there are three outputs");
        };
        let (means, factors) = (means.values::<f32>(), factors.values::<f32>());
        if x.is_empty() {
            means.fill(f32::NAN);
            factors.fill(f32::NAN);
            return Ok(());
        }
        let (cx, len) = (cx.sized_for(x.len()), x.len() / means.len());
        let rows = means.len().div_ceil(cx.threads);
        let statistics = means.chunks_mut(rows).zip(factors.chunks_mut(rows));
        match_dtype!(x.dtype(), T in floats => {
            let [scale, bias] = [1, 2].map(|at| inputs.get(at).map(TensorView::values::<T>));
            let shares = x.values::<T>().chunks(rows * len).zip(y.values::<T>().chunks_mut(rows * len));
            cx.for_each(shares.zip(statistics), |((x, y), (means, factors))| cx.isa.vectorize_narrow(
                #[inline(always)]
                || for (row, (x, y)) in x.chunks(len).zip(y.chunks_mut(len)).enumerate() {
                    // Two passes, since the mean of the squares cancels badly against a large mean.
                    let mean = average(x, |value| value);
                    let variance = average(x, |value| (value - mean) * (value - mean));
                    let factor = (variance + f64::from(self.epsilon)).sqrt().recip();
                    (means[row], factors[row]) = (mean as f32, factor as f32);
                    let (mean, factor) = (mean as T, factor as T);
                    y.iter_mut().zip(x).for_each(|(y, x)| *y = (x - mean) * factor);
                    y.iter_mut().zip(scale.unwrap_or(&[])).for_each(|(y, scale)| *y *= scale);
                    y.iter_mut().zip(bias.unwrap_or(&[])).for_each(|(y, bias)| *y += bias);
                },
            ));
        });
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::LayerNorm { axis: self.axis }
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        SampleRule::First.beyond_first(self.axis, inputs[0])
    }
}

/// The mean of `term` over `values`, summed in an order that no instruction set changes.
#[inline(always)]
pub(super) fn average<T: Copy + Into<f64>>(values: &[T], term: impl Fn(f64) -> f64) -> f64 {
    let (blocks, tail) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for block in blocks {
        for (sum, &value) in sums.iter_mut().zip(block) {
            *sum += term(value.into());
        }
    }
    let tail = tail.iter().map(|&value| term(value.into()));
    sums.into_iter().chain(tail).sum::<f64>() / values.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::evaluate_one;
    use crate::tensor::Tensor;

    #[test]
    fn a_large_mean_does_not_hide_the_variance() {
        let values = (0..2000 * 38).map(|i| 1e6 + (i % 2 * 4) as f32);
        let x = Tensor::new(&[2000, 38], values.collect()).unwrap();
        for cx in Context::all() {
            let y = evaluate_one(cx, &LayerNorm { axis: -1, epsilon: 0.0 }, &[x.view()]).unwrap();
            assert!(y.as_slice::<f32>().unwrap().chunks(2).all(|pair| pair == [-1.0, 1.0]));
        }
    }
}
