//! Raising to a power.

use demitasse_kernels::{Isa, map1, map2};

use super::{Class, Function, Tile, TileMut};
use crate::error::Result;
use crate::ops::Kind;
use crate::ops::exactly;
use crate::tensor::{DType, match_dtype};

/// Operands: `base`, `exponent`, whose types may differ. The result has the base's.
#[derive(Debug)]
pub(crate) struct Pow;

impl Function for Pow {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        let [base, exponent] = exactly(operands)?;
        Class::Numbers.common_type(1, &[exponent])?;
        Class::Numbers.common_type(1, &[base])
    }

    #[allow(clippy::unnecessary_cast, reason = "each cast is needed for some of the types")]
    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let (base, exponent) = (operands[0], operands[1]);
        match (base.dtype, exponent.dtype) {
            (DType::F32, DType::F32) => {
                float_powers(isa, base.values(), exponent.values(), out.values())
            }
            (b, e) if b.is_float() || e.is_float() => {
                let exponents: Vec<f64> = match_dtype!(e, E in numbers => exponent.values::<E>().iter().map(|&e| e as f64).collect());
                match_dtype!(b, T in numbers => {
                    map2(isa, base.values(), &exponents, out.values(), |b: T, e| (b as f64).powf(e) as T)
                });
            }
            (b, e) => {
                let exponents: Vec<i128> = match_dtype!(e, E in integers => exponent.values::<E>().iter().map(|&e| e.into()).collect());
                match_dtype!(b, T in integers => {
                    map2(isa, base.values(), &exponents, out.values(), |b: T, e| whole_power(b.into(), e) as T)
                });
            }
        }
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Pow
    }
}

/// Squares and cubes, which normalizations and activations are spelled with, are vectorized. They
/// are the same products in a mixed tile, so that a result does not depend on its neighbours.
fn float_powers(isa: Isa, bases: &[f32], exponents: &[f32], out: &mut [f32]) {
    let (square, cube) = (|x: f32| x * x, |x: f32| x * x * x);
    let is_uniform =
        exponents.iter().fold(true, |same, &exponent| same & (exponent == exponents[0]));
    match exponents.first() {
        Some(2.0) if is_uniform => map1(isa, bases, out, square),
        Some(3.0) if is_uniform => map1(isa, bases, out, cube),
        _ => map2(isa, bases, exponents, out, |base, exponent| match exponent {
            2.0 => square(base),
            3.0 => cube(base),
            _ => base.powf(exponent),
        }),
    }
}

/// Wraps on overflow. A negative exponent gives a fraction, which rounds toward zero.
fn whole_power(mut base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut result, mut rest) = (1i128, exponent.unsigned_abs());
    while rest != 0 {
        if rest & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        rest >>= 1;
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::testing::apply;
    use crate::tensor::Tensor;

    #[test]
    fn the_result_has_the_type_of_the_base() {
        let (floats, integers) = (Tensor::vector(vec![0.5f32, -2.0]), Tensor::vector(vec![9, 3]));
        let forward = apply::<f32>(&Pow, &[floats.clone(), integers.clone()]).unwrap();
        assert_eq!(forward, [1.0 / 512.0, -8.0]);
        assert_eq!(apply::<i32>(&Pow, &[integers, floats]).unwrap(), [3, 0]);
    }

    #[test]
    fn whole_powers_are_exact() {
        let operands = [vec![3i64, 2, -1, 2], vec![39, -1, -3, 64]].map(Tensor::vector);
        assert_eq!(apply::<i64>(&Pow, &operands).unwrap(), [3i64.pow(39), 0, -1, 0]);
    }
}
