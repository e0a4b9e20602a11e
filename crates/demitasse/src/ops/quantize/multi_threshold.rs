//! Quantizing by counting thresholds.

use std::borrow::Cow;

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{Kind, List, Operand, Operator, SampleRule, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// `out_scale * (how many of the channel's thresholds are <= x) + out_bias`.
///
/// Inputs: `x`, whose last axis is the channel, and `thresholds`, with a row for each channel or
/// one for all. A row may be in any order, and a NaN in it never counts.
#[derive(Debug)]
pub(crate) struct MultiThreshold {
    pub out_scale: f32,
    pub out_bias: f32,
}

impl Operator for MultiThreshold {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, thresholds] = exactly(inputs)?;
        x.require_dtype("the input", &[DType::F32])?;
        thresholds.require_dtype("the table of thresholds", &[DType::F32])?;
        let [rows, _] = thresholds.dims("the table of thresholds")?;
        let channels = x.shape.last().copied().unwrap_or(1);
        ensure!(
            rows == 1 || rows == channels,
            Value,
            "the table of thresholds has {rows} rows, but must have 1, or one for each of {channels} channels"
        );
        single(x.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, table) = (inputs[0].values::<f32>(), inputs[1]);
        if x.is_empty() {
            return Ok(());
        }
        let (channels, len) = (table.shape()[0], table.shape()[1]);
        let row = |channel: usize| sorted(&table.values()[channel * len..][..len]);
        let rows: Vec<Cow<[f32]>> = (0..channels).map(row).collect();
        let cx = cx.sized_for(x.len().saturating_mul(4));
        cx.for_each_share(outputs[0].values::<f32>(), channels, |first, out| {
            for ((out, &x), row) in
                out.iter_mut().zip(&x[first * channels..]).zip(rows.iter().cycle())
            {
                let count = row.partition_point(|&threshold| threshold <= x);
                *out = self.out_scale * count as f32 + self.out_bias;
            }
        });
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::MultiThreshold
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        SampleRule::First.when(inputs[0].rank() > 1)
    }
}

/// The row, ready for bisection.
fn sorted(row: &[f32]) -> Cow<'_, [f32]> {
    if row.is_sorted() {
        return row.into();
    }
    let mut numbers: Vec<f32> = row.iter().copied().filter(|value| !value.is_nan()).collect();
    numbers.sort_unstable_by(f32::total_cmp);
    numbers.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::elementwise::testing::apply;
    use crate::tensor::Tensor;

    const COUNT: MultiThreshold = MultiThreshold { out_scale: 2.0, out_bias: -1.0 };

    fn values(len: usize) -> impl Strategy<Value = Vec<f32>> {
        let choices = vec![f32::NEG_INFINITY, -1.0, -0.0, 0.0, 0.5, 2.0, f32::INFINITY, f32::NAN];
        prop::collection::vec(prop::sample::select(choices), len)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn bisection_equals_counting(
            x in values(12),
            table in values(24),
            rows in prop::sample::select(vec![1, 3]),
            len in 0..=8usize,
        ) {
            let thresholds = Tensor::new(&[rows, len], table[..rows * len].to_vec()).unwrap();
            let y = apply::<f32>(&COUNT, &[Tensor::new(&[4, 3], x.clone()).unwrap(), thresholds]).unwrap();
            for (at, (x, y)) in x.into_iter().zip(y).enumerate() {
                let count = table[at % rows * len..][..len].iter().filter(|&&t| t <= x).count();
                prop_assert_eq!(y, 2.0 * count as f32 - 1.0);
            }
        }
    }

    #[test]
    fn the_rows_must_match_the_channels() {
        let inputs = [[2, 3], [2, 1]].map(|shape| Tensor::zeros(DType::F32, &shape).unwrap());
        let error = apply::<f32>(&COUNT, &inputs).unwrap_err().to_string();
        assert!(error.starts_with("the table of thresholds has 2 rows"), "{error}");
    }
}
