//! Sums and means of levels.

use demitasse_kernels::reduce;

use super::Grid;
use crate::context::Context;
use crate::error::Result;
use crate::ops::reduce::{Reduce, Reduction};
use crate::ops::{Kind, List, Operand, Operator, SampleRule, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// A sum or a mean of the floats that levels stand for, on a grid with one step. It adds the levels
/// themselves, and rounds once.
#[derive(Debug)]
pub(crate) struct SumLevels {
    pub reduce: Reduce,
    pub grid: Grid,
}

impl Operator for SumLevels {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        single(TensorType::new(DType::F32, &self.reduce.infer(inputs)?[0].shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [first, gap, step] =
            [self.grid.first.into(), self.grid.gap.into(), f64::from(self.grid.step(0))];
        self.reduce.arrange(cx, inputs, |x, len, inner| {
            let divisor = if self.reduce.reduction == Reduction::Mean { len as f64 } else { 1.0 };
            let finish = |sum: f64| ((sum * gap + first * len as f64) * step / divisor) as f32;
            let levels = (x.as_bytes(), len, inner);
            cx.sized_for(x.len() / 16).for_each_share(outputs[0].values(), 1, |start, out| {
                if len <= (u32::MAX / u32::from(u8::MAX)) as usize {
                    reduce(
                        cx.isa,
                        levels,
                        (start, out),
                        0,
                        u32::from,
                        |a, b| a + b,
                        |sum| finish(sum.into()),
                    );
                } else {
                    reduce(cx.isa, levels, (start, out), 0.0, f64::from, |a, b| a + b, finish);
                }
            });
        })
    }

    fn kind(&self) -> Kind<'_> {
        Kind::SumLevels(self)
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        self.reduce.sample_rule(inputs)
    }
}
