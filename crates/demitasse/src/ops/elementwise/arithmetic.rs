//! The four operations of arithmetic.

use demitasse_kernels::{Isa, map2};

use super::{Class, Function, Number, Tile, TileMut, broadcast_shapes, for_each_tile};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, Tensor, TensorView, match_dtype};

macro_rules! arithmetic {
    ($name:ident, $method:ident) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name;

        impl Function for $name {
            fn result_type(&self, operands: &[DType]) -> Result<DType> {
                Class::Numbers.common_type(2, operands)
            }

            fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
                let (a, b) = (operands[0], operands[1]);
                match_dtype!(a.dtype, T in numbers => map2(isa, a.values(), b.values(), out.values(), T::$method));
            }

            // Integers wrap.
            fn is_monotone_in(&self, _operand: usize, dtype: DType) -> bool {
                dtype.is_float()
            }
        }
    };
}

arithmetic!(Add, plus);
arithmetic!(Sub, minus);
arithmetic!(Mul, times);

#[derive(Debug)]
pub(crate) struct Div;

impl Function for Div {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        Class::Numbers.common_type(2, operands)
    }

    fn check(&self, cx: Context, operands: &[TensorView]) -> Result<()> {
        let (a, b) = (operands[0], operands[1]);
        if !a.is_empty() {
            match_dtype!(b.dtype(), T in integers => refuse_zero(b.values::<T>())?, _ => ());
        }
        match_dtype!(a.dtype(), T in [I8 i8, I16 i16, I32 i32, I64 i64] => refuse_overflow(cx, a, b, T::MIN, -1), _ => Ok(()))
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let (a, b) = (operands[0], operands[1]);
        match_dtype!(a.dtype, T in numbers => map2(isa, a.values(), b.values(), out.values(), T::over));
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        operand == 0
    }
}

fn refuse_zero<T: Number>(divisors: &[T]) -> Result<()> {
    match divisors.iter().position(|&divisor| divisor == T::ZERO) {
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
    let mut meets = Tensor::zeros(DType::U8, &broadcast_shapes([a.shape(), b.shape()])?)?;
    for_each_tile(cx, &[a, b], &mut meets.view_mut(), &|tiles, out| {
        let overflows = |a: T, b: T| u8::from(a == min && b == minus_one);
        map2(cx.isa, tiles[0].values(), tiles[1].values(), out.values(), overflows);
    });
    let at = meets.as_bytes().iter().position(|&meets| meets != 0);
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
    use crate::ops::evaluate_one;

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
