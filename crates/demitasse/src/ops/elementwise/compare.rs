//! Comparing, and choosing by the answer.

use demitasse_kernels::{Isa, map2, map3};

use super::{Class, Function, Tile, TileMut};
use crate::error::{Result, ensure};
use crate::ops::Kind;
use crate::ops::exactly;
use crate::tensor::{DType, match_dtype, match_width};

/// NaN is unequal to everything, and false is less than true.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Comparison {
    fn compare<T: Copy, Key: PartialOrd>(
        self,
        isa: Isa,
        (a, b): (&[T], &[T]),
        out: &mut [u8],
        key: impl Fn(T) -> Key,
    ) {
        // Swapping and flipping let three loops serve all six.
        let (a, b) =
            if matches!(self, Self::Greater | Self::GreaterOrEqual) { (b, a) } else { (a, b) };
        let flips = matches!(self, Self::NotEqual);
        match self {
            Self::Equal | Self::NotEqual => {
                map2(isa, a, b, out, move |a, b| u8::from((key(a) == key(b)) != flips));
            }
            Self::Less | Self::Greater => map2(isa, a, b, out, |a, b| u8::from(key(a) < key(b))),
            Self::LessOrEqual | Self::GreaterOrEqual => {
                map2(isa, a, b, out, |a, b| u8::from(key(a) <= key(b)));
            }
        }
    }
}

impl Function for Comparison {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        Class::NumbersOrBools.common_type(2, operands).map(|_| DType::Bool)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let (a, b, out) = (operands[0], operands[1], out.values());
        match_dtype!(a.dtype, T in numbers => self.compare(isa, (a.values(), b.values()), out, |x: T| x),
            _ => self.compare(isa, (a.values(), b.values()), out, |byte: u8| byte != 0));
    }

    fn label(&self) -> &'static str {
        match self {
            Self::Equal => "Equal",
            Self::NotEqual => "NotEqual",
            Self::Less => "Less",
            Self::LessOrEqual => "LessOrEqual",
            Self::Greater => "Greater",
            Self::GreaterOrEqual => "GreaterOrEqual",
        }
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Compare(*self)
    }

    fn is_monotone_in(&self, _operand: usize, _dtype: DType) -> bool {
        !matches!(self, Self::Equal | Self::NotEqual)
    }
}

/// Operands: a condition, the value where it is true, and the value where it is false.
#[derive(Debug)]
pub(crate) struct Where;

impl Function for Where {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        let [condition, a, b] = exactly(operands)?;
        ensure!(condition == DType::Bool, Type, "the condition is {condition}, but must be bool");
        ensure!(a == b, Type, "the choices are {a} and {b}, but must be of one type");
        Ok(a)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let (condition, a, b) = (operands[0], operands[1], operands[2]);
        match_width!(out.dtype, T => {
            let choose = |condition: u8, a: T, b: T| if condition != 0 { a } else { b };
            map3(isa, condition.values(), a.values(), b.values(), out.values(), choose)
        });
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Where
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        operand == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::testing::{apply, vectors};
    use crate::tensor::Tensor;

    #[test]
    fn nan_is_only_ever_unequal() {
        let operands = vectors(&[&[1.0, 2.0, 3.0, f32::NAN], &[2.0]]);
        for (comparison, expected) in [
            (Comparison::Equal, [0, 1, 0, 0]),
            (Comparison::NotEqual, [1, 0, 1, 1]),
            (Comparison::Less, [1, 0, 0, 0]),
            (Comparison::LessOrEqual, [1, 1, 0, 0]),
            (Comparison::Greater, [0, 0, 1, 0]),
            (Comparison::GreaterOrEqual, [0, 1, 1, 0]),
        ] {
            assert_eq!(
                apply::<bool>(&comparison, &operands).unwrap(),
                expected.map(|bit| bit == 1)
            );
        }
    }

    #[test]
    fn any_byte_but_zero_is_true() {
        let flags = Tensor::from_bytes(DType::Bool, &[3], &[0, 1, 2]).unwrap();
        let equal = apply::<bool>(&Comparison::Equal, &[flags.clone(), Tensor::scalar(true)]);
        assert_eq!(equal.unwrap(), [false, true, true]);
        let chosen = apply::<i16>(&Where, &[flags, Tensor::scalar(5i16), Tensor::scalar(7i16)]);
        assert_eq!(chosen.unwrap(), [7, 5, 5]);
    }
}
