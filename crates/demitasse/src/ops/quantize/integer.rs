//! Quantizers that give floats on an evenly spaced grid.

use demitasse_kernels::{Isa, map2, map3};

use super::grid::{
    CodeRange, Rounding, check_bits, for_each_format, match_rounding, quantizer_type,
};
use super::wide::{are_float32, map_promoted};
use crate::context::Context;
use crate::error::Result;
use crate::ops::Kind;
use crate::ops::elementwise::{Function, Tile, TileMut, clamp};
use crate::tensor::{DType, TensorView};

/// `(round(clamp(x / scale + zero_point)) - zero_point) * scale`. With one signed bit the codes are
/// -1 and +1, by the sign alone. Operands: `x`, `scale`, `zero_point`, `bits`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quant {
    pub range: CodeRange,
    pub rounding: Rounding,
}

impl Function for Quant {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        quantizer_type(3, 4, operands)
    }

    fn is_partial(&self, _result: DType) -> bool {
        true
    }

    fn check(&self, _cx: Context, operands: &[TensorView]) -> Result<()> {
        check_bits("the bit width", operands[3])
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        for_each_format(operands, out, |[bits], operands, out| {
            let (is_bipolar, (lo, hi)) =
                (self.range.is_signed && bits == 1.0, self.range.bounds(bits));
            if !are_float32(operands) {
                let code = |t| match is_bipolar {
                    true => wide_sign(t),
                    false => self.rounding.round(clamp(t, lo.into(), hi.into())),
                };
                return map_promoted(operands, out, |[x, scale, zero_point]| {
                    ((x / scale + zero_point).map(code) - zero_point) * scale
                });
            }
            if is_bipolar {
                return quantize(isa, operands, out, sign);
            }
            match_rounding!(self.rounding, round => quantize(isa, operands, out, move |t| round(clamp(t, lo, hi))));
        });
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        operand == 0
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Rounding
    }
}

fn quantize(isa: Isa, operands: &[Tile], out: TileMut, code: impl Fn(f32) -> f32) {
    let [x, scale, zero_point] = [0, 1, 2].map(|at| operands[at].values::<f32>());
    map3(isa, x, scale, zero_point, out.values(), move |x, scale, zero_point| {
        (code(x / scale + zero_point) - zero_point) * scale
    });
}

/// Both zeros give +1, and NaN gives -1.
#[inline(always)]
fn sign(x: f32) -> f32 {
    if x >= 0.0 { 1.0 } else { -1.0 }
}

fn wide_sign(x: f64) -> f64 {
    if x >= 0.0 { 1.0 } else { -1.0 }
}

/// `scale` where `x >= 0`, and `-scale` elsewhere. Operands: `x`, `scale`.
#[derive(Debug)]
pub(crate) struct BipolarQuant;

impl Function for BipolarQuant {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        quantizer_type(2, 2, operands)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        if !are_float32(operands) {
            return map_promoted(operands, out, |[x, scale]| x.map(wide_sign) * scale);
        }
        let (x, scale) = (operands[0].values(), operands[1].values::<f32>());
        map2(isa, x, scale, out.values(), |x, scale| sign(x) * scale);
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        operand == 0
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Rounding
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::testing::{apply, assert_floats, vectors};

    const NAN: f32 = f32::NAN;

    fn quant(is_signed: bool) -> Quant {
        Quant { range: CodeRange { is_signed, is_narrow: false }, rounding: Rounding::HalfEven }
    }

    #[test]
    fn the_zero_point_is_added_before_rounding() {
        let x: &[f32] = &[-9.0, 1.0, 3.0, 9.0, NAN];
        assert_floats(&quant(false), &[x, &[2.0], &[1.0], &[2.0]], &[-2.0, 2.0, 2.0, 4.0, NAN]);
    }

    #[test]
    fn one_signed_bit_is_bipolar() {
        let (x, expected): (&[f32], _) =
            (&[-0.1, -0.0, 0.0, 7.0, NAN], [-2.0, 2.0, 2.0, 2.0, -2.0]);
        assert_floats(&BipolarQuant, &[x, &[2.0]], &expected);
        assert_floats(&quant(true), &[x, &[2.0], &[0.0], &[1.0]], &expected);
        assert_floats(&quant(false), &[x, &[2.0], &[0.0], &[1.0]], &[0.0, 0.0, 0.0, 2.0, NAN]);
    }

    #[test]
    fn senseless_widths_are_refused() {
        for bits in [&[0.0][..], &[-1.0], &[2.5], &[65.0], &[NAN], &[], &[2.0, 0.0]] {
            let error = apply::<f32>(&quant(true), &vectors(&[&[1.0], &[1.0], &[0.0], bits]));
            assert!(error.unwrap_err().to_string().starts_with("the bit width "), "{bits:?}");
        }
    }
}
