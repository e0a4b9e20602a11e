//! Levels of an input that a file declares to hold whole numbers.

use demitasse_kernels::map1;

use super::Grid;
use crate::context::Context;
use crate::error::{Error, Result, Signal};
use crate::ops::{List, Operand, Operator, SampleRule, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Takes floats that are on a grid with a step of 1. It gives up on levels if one is not.
#[derive(Debug)]
pub(crate) struct ExactLevels(pub Grid);

impl Operator for ExactLevels {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        x.require_dtype("the input", &[DType::F32])?;
        single(TensorType::new(DType::U8, x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        /// Adding this rounds a small float to a whole number, which it leaves in the low bits.
        const TO_LOW_BITS: f32 = (3 << 22) as f32;

        let (x, levels) = (inputs[0].values::<f32>(), outputs[0].as_bytes_mut());
        let (first, gap, top) = (self.0.first as f32, self.0.gap as f32, (self.0.levels - 1) as u8);
        let per_gap = gap.recip();
        map1(cx.isa, x, levels, move |x| {
            (((x - first) * per_gap + TO_LOW_BITS).to_bits() as u8).min(top)
        });
        let is_exact = |all, (&x, &level): (&f32, &u8)| all & (f32::from(level) * gap + first == x);
        let are_exact = cx.isa.vectorize(
            #[inline(always)]
            || x.iter().zip(&*levels).fold(true, is_exact),
        );
        if are_exact { Ok(()) } else { Err(Error::from_signal(Signal::HasNoLevel)) }
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}
