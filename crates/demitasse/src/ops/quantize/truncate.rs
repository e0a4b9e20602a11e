//! Dropping the low bits of values that are already on a grid.
//!
//! Both forms first recover the code, `n = round_ties_even(x / scale + zero_point)`.

use demitasse_kernels::{Isa, map3, map4};

use super::grid::{
    CodeRange, Rounding, check_bits, for_each_format, match_rounding, power_of_two, quantizer_type,
};
use super::wide::{are_float32, map_promoted};
use crate::context::Context;
use crate::error::Result;
use crate::ops::Kind;
use crate::ops::elementwise::{Function, Tile, TileMut, clamp};
use crate::tensor::{DType, TensorView};

/// `(round(n / 2^(in_bits - out_bits)) - zero_point) * scale`.
/// Operands: `x`, `scale`, `zero_point`, `in_bits`, `out_bits`.
#[derive(Debug)]
pub(crate) struct Trunc {
    pub rounding: Rounding,
}

impl Function for Trunc {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        quantizer_type(3, 5, operands)
    }

    fn is_partial(&self, _result: DType) -> bool {
        true
    }

    fn check(&self, _cx: Context, operands: &[TensorView]) -> Result<()> {
        check_bits("the input bit width", operands[3])?;
        check_bits("the output bit width", operands[4])
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        for_each_format(operands, out, |[in_bits, out_bits], operands, out| {
            let shrink = power_of_two(out_bits - in_bits);
            if !are_float32(operands) {
                let shorten = |t: f64| self.rounding.round(t.round_ties_even() * f64::from(shrink));
                return map_promoted(operands, out, |[x, scale, zero_point]| {
                    ((x / scale + zero_point).map(shorten) - zero_point) * scale
                });
            }
            let [x, scale, zero_point] = [0, 1, 2].map(|at| operands[at].values::<f32>());
            match_rounding!(self.rounding, round => {
                map3(isa, x, scale, zero_point, out.values(), move |x, scale, zero_point| {
                    (round(code(x, scale, zero_point) * shrink) - zero_point) * scale
                })
            });
        });
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        operand == 0
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Rounding
    }
}

/// `(round(clamp(n / k)) - zero_point / k) * out_scale`, where `k` is the power of two nearest to
/// `out_scale / scale`. Operands: `x`, `scale`, `zero_point`, `out_scale`, `out_bits`.
#[derive(Debug)]
pub(crate) struct TruncToScale {
    pub range: CodeRange,
    pub rounding: Rounding,
}

impl Function for TruncToScale {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        quantizer_type(4, 5, operands)
    }

    fn is_partial(&self, _result: DType) -> bool {
        true
    }

    fn check(&self, _cx: Context, operands: &[TensorView]) -> Result<()> {
        check_bits("the output bit width", operands[4])
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        for_each_format(operands, out, |[out_bits], operands, out| {
            let (lo, hi) = self.range.bounds(out_bits);
            if !are_float32(operands) {
                let shorten = |t| self.rounding.round(clamp(t, lo.into(), hi.into()));
                return map_promoted(operands, out, |[x, scale, zero_point, out_scale]| {
                    let k = (out_scale / scale).map(|ratio| ratio.log2().round_ties_even().exp2());
                    let code = (x / scale + zero_point).map(f64::round_ties_even);
                    ((code / k).map(shorten) - zero_point / k) * out_scale
                });
            }
            let inputs = [0, 1, 2, 3].map(|at| operands[at].values::<f32>());
            match_rounding!(self.rounding, round => {
                map4(isa, inputs, out.values(), move |x, scale, zero_point, out_scale| {
                    let k = nearest_power_of_two(out_scale / scale);
                    (round(clamp(code(x, scale, zero_point) / k, lo, hi)) - zero_point / k) * out_scale
                })
            });
        });
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        operand == 0
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Rounding
    }
}

#[inline(always)]
fn code(x: f32, scale: f32, zero_point: f32) -> f32 {
    (x / scale + zero_point).round_ties_even()
}

/// `2^round(log2(x))` for a normal `x`: a mantissa above √2 is made to carry into the exponent.
#[inline(always)]
fn nearest_power_of_two(x: f32) -> f32 {
    const CARRY: u32 = 2f32.to_bits() - std::f32::consts::SQRT_2.to_bits() - 1;
    let exponent = x.to_bits().wrapping_add(CARRY) & f32::INFINITY.to_bits();
    if x >= 0.0 { f32::from_bits(exponent) } else { f32::NAN }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::testing::assert_floats;

    const X: &[f32] = &[-2.5, 1.5, 1.9, 50.0];

    #[test]
    fn the_first_form_keeps_the_scale_and_does_not_clamp() {
        let trunc = Trunc { rounding: Rounding::Floor };
        assert_floats(&trunc, &[X, &[0.5], &[0.0], &[4.0], &[2.0]], &[-1.0, 0.0, 0.5, 12.5]);
    }

    #[test]
    fn the_second_form_rescales_and_clamps() {
        let range = CodeRange { is_signed: true, is_narrow: false };
        let trunc = TruncToScale { range, rounding: Rounding::Floor };
        assert_floats(&trunc, &[X, &[0.5], &[0.0], &[2.5], &[3.0]], &[-5.0, 0.0, 2.5, 7.5]);
    }

    #[test]
    fn the_nearest_power_is_nearest_in_the_logarithm() {
        for x in [1e-30, 0.7, 0.71, 1.0, std::f32::consts::SQRT_2, 1.4142137, 3.0, 49.0, 1e30] {
            assert_eq!(nearest_power_of_two(x), f64::from(x).log2().round().exp2() as f32, "{x}");
        }
    }
}
