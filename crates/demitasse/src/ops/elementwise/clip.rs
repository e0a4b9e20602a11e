//! Functions that bound one operand by others, or bend it. All of them pass NaN on.

use demitasse_kernels::{Isa, map2};

use super::formula::formula;
use super::{Class, Function, Number, Tile, TileMut};
use crate::error::Result;
use crate::ops::Kind;
use crate::tensor::{DType, match_dtype};

/// Unlike the standard library's, this takes bounds that cross, and then gives `max`.
#[inline(always)]
pub(crate) fn clamp<T: PartialOrd>(x: T, min: T, max: T) -> T {
    let raised = if x < min { min } else { x };
    if raised > max { max } else { raised }
}

formula!(Clip, numbers, |x, min, max| clamp(x, min, max), kind: Clip, monotone: |_, _| true);
formula!(Min, numbers, |a, b| a.smaller(b), monotone: |_, _| true);
formula!(Max, numbers, |a, b| a.larger(b), monotone: |_, _| true);

/// Multiplies the negative elements of `x` by `slope`. Operands: `x`, `slope`.
#[derive(Debug)]
pub(crate) struct PRelu {
    /// Whether every slope is known to be 0 or more.
    pub never_falls: bool,
}

impl Function for PRelu {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        Class::Numbers.common_type(2, operands)
    }

    #[allow(clippy::absurd_extreme_comparisons, reason = "only some of the types are unsigned")]
    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let (x, slope) = (operands[0], operands[1]);
        match_dtype!(x.dtype, T in numbers => {
            let bend = |x: T, slope: T| if x < T::ZERO { x.times(slope) } else { x };
            map2(isa, x.values(), slope.values(), out.values(), bend)
        });
    }

    fn is_monotone_in(&self, operand: usize, dtype: DType) -> bool {
        operand == 0 && self.never_falls && dtype.is_float()
    }

    fn kind(&self) -> Kind<'_> {
        Kind::PRelu
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::testing::{apply, assert_floats};
    use crate::tensor::Tensor;

    const NAN: f32 = f32::NAN;

    #[test]
    fn nan_passes_through() {
        let (a, b): (&[f32], &[f32]) = (&[-3.0, 5.0, NAN, -1.0], &[2.0, 2.0, 2.0, NAN]);
        assert_floats(&Min, &[a, b], &[-3.0, 2.0, NAN, NAN]);
        assert_floats(&Max, &[a, b], &[2.0, 5.0, NAN, NAN]);
        assert_floats(&Clip, &[a, &[-2.0], &[2.0]], &[-2.0, 2.0, NAN, -1.0]);
        assert_floats(&PRelu { never_falls: false }, &[a, b], &[-6.0, 5.0, NAN, NAN]);
    }

    #[test]
    fn crossed_bounds_give_the_upper_one() {
        let operands = [Tensor::vector(vec![0u8, 9]), Tensor::scalar(5u8), Tensor::scalar(3u8)];
        assert_eq!(apply::<u8>(&Clip, &operands).unwrap(), [3, 3]);
    }
}
