//! The four operations of arithmetic, and remainders.

use demitasse_kernels::{Isa, map2};

use super::formula::formula;
use super::{Class, Function, Number, Tile, TileMut, Tiling, broadcast_shapes};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::Kind;
use crate::tensor::{DType, TensorView, match_dtype};

// Integers wrap, and so are not monotone.
formula!(Add, numbers, |a, b| a.plus(b), kind: Add, monotone: |_, dtype| dtype.is_float());
formula!(Sub, numbers, |a, b| a.minus(b), kind: Sub, monotone: |_, dtype| dtype.is_float());
formula!(Mul, numbers, |a, b| a.times(b), kind: Mul, monotone: |_, dtype| dtype.is_float());

#[derive(Debug)]
pub(crate) struct Div;

impl Function for Div {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        Class::Numbers.common_type(2, operands)
    }

    fn is_partial(&self, result: DType) -> bool {
        !result.is_float()
    }

    fn check(&self, cx: Context, operands: &[TensorView]) -> Result<()> {
        let (a, b) = (operands[0], operands[1]);
        refuse_zero(a, b)?;
        match_dtype!(a.dtype(), T in [I8 i8, I16 i16, I32 i32, I64 i64] => refuse_overflow(cx, a, b, T::MIN, -1), _ => Ok(()))
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let (a, b) = (operands[0], operands[1]);
        match_dtype!(a.dtype, T in numbers => map2(isa, a.values(), b.values(), out.values(), T::over));
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        operand == 0
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Div
    }
}

/// What a division leaves.
#[derive(Debug)]
pub(crate) struct Mod {
    /// Whether the quotient is rounded toward zero, which gives the remainder the dividend's sign.
    /// Otherwise it is rounded down, and the sign is the divisor's.
    pub truncates: bool,
}

impl Function for Mod {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        Class::Numbers.common_type(2, operands)
    }

    fn is_partial(&self, result: DType) -> bool {
        !result.is_float()
    }

    fn check(&self, _: Context, operands: &[TensorView]) -> Result<()> {
        refuse_zero(operands[0], operands[1])
    }

    // No instruction set has a vector remainder.
    fn apply(&self, _: Isa, operands: &[Tile], out: TileMut) {
        match_dtype!(out.dtype, T in numbers => {
            let pairs = operands[0].values::<T>().iter().zip(operands[1].values::<T>());
            for (out, (&a, &b)) in out.values::<T>().iter_mut().zip(pairs) {
                *out = if self.truncates { a.remainder(b) } else { floored_remainder(a, b) };
            }
        });
    }
}

fn floored_remainder<T: Number>(a: T, b: T) -> T {
    match a.remainder(b) {
        // A float's zero has a sign too.
        rest if rest == T::ZERO => T::ZERO.times(b.sign()),
        rest if (rest < T::ZERO) != (b < T::ZERO) => rest.plus(b),
        rest => rest,
    }
}

fn refuse_zero(dividend: TensorView, divisor: TensorView) -> Result<()> {
    let zero = match_dtype!(divisor.dtype(), T in integers => {
        divisor.values::<T>().iter().position(|&value| value == 0)
    }, _ => None);
    match zero.filter(|_| !dividend.is_empty()) {
        Some(at) => {
            bail!(Value, "element {at} of the divisor is 0, and integers cannot be divided by zero")
        }
        None => Ok(()),
    }
}

fn refuse_overflow<T: Number>(
    cx: Context,
    a: TensorView,
    b: TensorView,
    min: T,
    minus_one: T,
) -> Result<()> {
    if !(b.values().contains(&minus_one) && a.values().contains(&min)) {
        return Ok(());
    }
    let shape = broadcast_shapes([a.shape(), b.shape()])?;
    let mut at = None;
    Tiling::new(cx.isa, &[a, b], &shape).walk(0..shape.iter().product(), &mut |range, tiles| {
        let mut pairs = tiles[0].values::<T>().iter().zip(tiles[1].values::<T>());
        let found = pairs.position(|pair| pair == (&min, &minus_one));
        at = at.or(found.map(|found| range.start + found));
    });
    ensure!(
        at.is_none(),
        Value,
        "element {} is {min} / -1, which overflows {}",
        at.unwrap_or(0),
        T::DTYPE
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::testing::{apply, assert_floats};
    use crate::ops::evaluate_one;
    use crate::tensor::Tensor;

    fn divide(a: Vec<i32>, b: Vec<i32>) -> Result<Tensor> {
        evaluate_one(
            Context::current()?,
            &Div,
            &[Tensor::vector(a).view(), Tensor::vector(b).view()],
        )
    }

    #[test]
    fn integers_round_toward_zero() {
        let quotient = divide(vec![-7, 7, i32::MIN], vec![2, -1, 2]).unwrap();
        assert_eq!(quotient.as_slice::<i32>().unwrap(), [-3, -7, i32::MIN / 2]);
    }

    #[test]
    fn a_remainder_takes_the_sign_of_either_operand() {
        let operands = [vec![-7, 7, 6, i32::MIN], vec![2, -2, -3, -1]].map(Tensor::vector);
        assert_eq!(apply::<i32>(&Mod { truncates: true }, &operands).unwrap(), [-1, 1, 0, 0]);
        assert_eq!(apply::<i32>(&Mod { truncates: false }, &operands).unwrap(), [1, -1, 0, 0]);
        let (a, b): (&[f32], &[f32]) = (&[6.0, -1.0, 1.0], &[-3.0, f32::INFINITY, 0.0]);
        assert_floats(&Mod { truncates: false }, &[a, b], &[-0.0, f32::INFINITY, f32::NAN]);
        let by_zero = [Tensor::scalar(1u8), Tensor::scalar(0u8)];
        assert!(apply::<u8>(&Mod { truncates: true }, &by_zero).is_err());
    }

    #[test]
    fn undefined_quotients_are_refused() {
        assert!(
            divide(vec![1, 2], vec![1, 0])
                .unwrap_err()
                .to_string()
                .starts_with("element 1 of the divisor is 0")
        );
        let overflow = divide(vec![1, i32::MIN], vec![-1]).unwrap_err();
        assert_eq!(overflow.to_string(), "element 1 is -2147483648 / -1, which overflows int32");
    }
}
