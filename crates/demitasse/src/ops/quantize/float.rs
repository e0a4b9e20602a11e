//! Rounding to a narrow floating-point format.

use demitasse_kernels::{Isa, map2};

use super::grid::{
    Rounding, check_numbers, check_whole, for_each_format, match_rounding, power_of_two,
    quantizer_type,
};
use super::wide::{are_float32, map_promoted};
use crate::context::Context;
use crate::error::Result;
use crate::ops::Kind;
use crate::ops::elementwise::{Function, Tile, TileMut};
use crate::tensor::{DType, TensorView};

/// Rounds `x / scale` to a signed format with subnormals, and multiplies by `scale` again.
/// Operands: `x`, `scale`, `exponent_bits`, `mantissa_bits`, `exponent_bias`, `max_value`.
#[derive(Debug)]
pub(crate) struct FloatQuant {
    pub rounding: Rounding,
    pub overflow: Overflow,
}

/// What becomes of a value beyond the format's largest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Overflow {
    Saturate,
    Infinity,
    Nan,
}

impl Function for FloatQuant {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        quantizer_type(2, 6, operands)
    }

    fn is_partial(&self, _result: DType) -> bool {
        true
    }

    fn check(&self, _cx: Context, operands: &[TensorView]) -> Result<()> {
        check_whole("the exponent's bit width", operands[2], 0.0..=64.0)?;
        check_whole("the mantissa's bit width", operands[3], 0.0..=64.0)?;
        check_numbers("the exponent's bias", operands[4])?;
        check_numbers("the largest value", operands[5])
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        for_each_format(operands, out, |format, operands, out| {
            let [exponent_bits, mantissa_bits, bias, max_value] = format;
            let epsilon = power_of_two(-mantissa_bits);
            let least_step = power_of_two(1.0 - bias - mantissa_bits);
            let top_binade = power_of_two(power_of_two(exponent_bits) - 1.0 - bias);
            let limit = max_value.min((2.0 - epsilon) * top_binade);
            let beyond = match self.overflow {
                Overflow::Saturate => limit,
                Overflow::Infinity => f32::INFINITY,
                Overflow::Nan => f32::NAN,
            };
            if !are_float32(operands) {
                let [epsilon, least_step, limit, beyond] =
                    [epsilon, least_step, limit, beyond].map(f64::from);
                let round = |t: f64| {
                    let binade = f64::from_bits(
                        (t.abs() + f64::MIN_POSITIVE).to_bits() & f64::INFINITY.to_bits(),
                    );
                    let step = (binade * epsilon).max(least_step);
                    let rounded = step * self.rounding.round(t / step);
                    if rounded.abs() > limit { beyond.copysign(t) } else { rounded }
                };
                return map_promoted(operands, out, |[x, scale]| (x / scale).map(round) * scale);
            }
            let [x, scale] = [0, 1].map(|at| operands[at].values::<f32>());
            match_rounding!(self.rounding, round => {
                map2(isa, x, scale, out.values(), move |x, scale| {
                    let t = x / scale;
                    let step = (binade(t.abs() + f32::MIN_POSITIVE) * epsilon).max(least_step);
                    let rounded = step * round(t / step);
                    scale * if rounded.abs() > limit { beyond.copysign(t) } else { rounded }
                })
            });
        });
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        operand == 0 && self.overflow != Overflow::Nan
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Rounding
    }
}

/// `2^floor(log2(x))` for a normal `x`.
#[inline(always)]
fn binade(x: f32) -> f32 {
    f32::from_bits(x.to_bits() & f32::INFINITY.to_bits())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::testing::assert_floats;

    /// The format holds 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    fn assert_e2m1(overflow: Overflow, x: &[f32], expected: &[f32]) {
        let quant = FloatQuant { rounding: Rounding::HalfEven, overflow };
        assert_floats(&quant, &[x, &[1.0], &[2.0], &[1.0], &[1.0], &[100.0]], expected);
    }

    #[test]
    fn the_step_grows_with_the_value() {
        let x = [0.0, 0.25, 0.3, -1.3, 2.5, 2.6, 5.1];
        assert_e2m1(Overflow::Saturate, &x, &[0.0, 0.0, 0.5, -1.5, 2.0, 3.0, 6.0]);
    }

    #[test]
    fn overflow_is_judged_after_rounding() {
        assert_e2m1(Overflow::Saturate, &[6.9, -7.0], &[6.0, -6.0]);
        assert_e2m1(Overflow::Infinity, &[6.9, -7.0], &[6.0, f32::NEG_INFINITY]);
        assert_e2m1(Overflow::Nan, &[6.9, -7.0], &[6.0, f32::NAN]);
    }
}
