//! Conversions between floats and integer codes.

use bytemuck::Pod;
use demitasse_kernels::{Isa, ROUNDER, map3};

use crate::error::{Result, ensure};
use crate::ops::Kind;
use crate::ops::elementwise::{Function, Tile, TileMut};
use crate::ops::exactly;
use crate::tensor::{DType, match_dtype};

/// `round_ties_even(x / scale) + zero_point`, saturated to the zero point's type. NaN gives the
/// lowest code. Operands: `x`, `scale`, `zero_point`.
#[derive(Debug)]
pub(crate) struct QuantizeLinear;

impl Function for QuantizeLinear {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        let [x, scale, code] = exactly(operands)?;
        require_float32("the input", x)?;
        require_float32("the scale", scale)?;
        ensure!(is_narrow(code), Type, "the codes are {code}, but must be 8- or 16-bit integers");
        Ok(code)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let (x, scale) = (operands[0].values::<f32>(), operands[1].values::<f32>());
        match_dtype!(out.dtype, T in [I8 i8, U8 u8, I16 i16, U16 u16] => {
            map3(isa, x, scale, operands[2].values(), out.values(), |x, scale, zero_point: T| {
                let code = (x / scale).round_ties_even() + f32::from(zero_point);
                (code.max(T::MIN.into()).min(T::MAX.into()) + ROUNDER).to_bits() as T
            })
        });
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        operand == 0
    }

    fn kind(&self) -> Kind<'_> {
        Kind::QuantizeLinear
    }
}

/// `(x - zero_point) * scale`. Operands: `x`, `scale`, `zero_point`, which is of the type of `x` or
/// int32, so that an importer can supply one without knowing that type.
#[derive(Debug)]
pub(crate) struct DequantizeLinear;

impl Function for DequantizeLinear {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        let [code, scale, zero_point] = exactly(operands)?;
        ensure!(
            is_narrow(code) || code == DType::I32,
            Type,
            "the codes are {code}, but must be 8- or 16-bit integers, or int32"
        );
        require_float32("the scale", scale)?;
        ensure!(
            zero_point == code || zero_point == DType::I32,
            Type,
            "the zero point is {zero_point}, but the codes are {code}"
        );
        Ok(DType::F32)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        match_dtype!(operands[0].dtype, T in [I8 i8, U8 u8, I16 i16, U16 u16, I32 i32] => match operands[2].dtype {
            DType::I32 => dequantize::<T, i32>(isa, operands, out),
            _ => dequantize::<T, T>(isa, operands, out),
        });
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        operand == 0
    }

    fn kind(&self) -> Kind<'_> {
        Kind::DequantizeLinear
    }
}

fn dequantize<T: Pod + Into<i32>, Z: Pod + Into<i32>>(isa: Isa, operands: &[Tile], out: TileMut) {
    let (x, scale, zero_point) = (operands[0].values(), operands[1].values(), operands[2].values());
    map3(isa, x, scale, zero_point, out.values(), |x: T, scale: f32, zero_point: Z| {
        x.into().saturating_sub(zero_point.into()) as f32 * scale
    });
}

fn is_narrow(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8 | DType::I16 | DType::U16)
}

fn require_float32(name: &str, dtype: DType) -> Result<()> {
    ensure!(dtype == DType::F32, Type, "{name} is {dtype}, but must be float32");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::testing::apply;
    use crate::tensor::Tensor;

    #[test]
    fn the_zero_point_is_added_after_rounding() {
        let x = Tensor::vector(vec![-1e9, -7.0, 1.0, 3.0, f32::INFINITY, f32::NAN]);
        let operands = |zero_point| [x.clone(), Tensor::scalar(2f32), zero_point];
        let signed = apply::<i8>(&QuantizeLinear, &operands(Tensor::scalar(1i8)));
        assert_eq!(signed.unwrap(), [-128, -3, 1, 3, 127, -128]);
        let unsigned = apply::<u16>(&QuantizeLinear, &operands(Tensor::scalar(1u16)));
        assert_eq!(unsigned.unwrap(), [0, 0, 1, 3, 65535, 0]);
    }

    #[test]
    fn the_difference_from_the_zero_point_does_not_wrap() {
        let operands =
            [Tensor::vector(vec![0u8, 255]), Tensor::scalar(0.5f32), Tensor::scalar(200u8)];
        assert_eq!(apply::<f32>(&DequantizeLinear, &operands).unwrap(), [-100.0, 27.5]);
    }
}
