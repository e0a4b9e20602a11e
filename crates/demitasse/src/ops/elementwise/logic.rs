//! Functions of truth values and of bits.

use demitasse_kernels::{Isa, map1, map2};

use super::formula::formula;
use super::{Class, Function, Tile, TileMut};
use crate::error::Result;
use crate::tensor::DType;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Connective {
    And,
    Or,
    Xor,
}

impl Connective {
    /// Bits need no element type, so one loop over bytes serves every integer.
    fn join(self, isa: Isa, operands: &[Tile], out: TileMut, read: impl Fn(u8) -> u8) {
        let (a, b, out) = (operands[0].bytes, operands[1].bytes, out.bytes);
        match self {
            Self::And => map2(isa, a, b, out, |a, b| read(a) & read(b)),
            Self::Or => map2(isa, a, b, out, |a, b| read(a) | read(b)),
            Self::Xor => map2(isa, a, b, out, |a, b| read(a) ^ read(b)),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Logical(pub Connective);

impl Function for Logical {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        Class::Bools.common_type(2, operands)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        self.0.join(isa, operands, out, |byte| u8::from(byte != 0));
    }

    fn label(&self) -> &'static str {
        ["And", "Or", "Xor"][self.0 as usize]
    }
}

#[derive(Debug)]
pub(crate) struct Bitwise(pub Connective);

impl Function for Bitwise {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        Class::IntegersOrBools.common_type(2, operands)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        match out.dtype {
            DType::Bool => Logical(self.0).apply(isa, operands, out),
            _ => self.0.join(isa, operands, out, |byte| byte),
        }
    }

    fn label(&self) -> &'static str {
        ["BitwiseAnd", "BitwiseOr", "BitwiseXor"][self.0 as usize]
    }
}

#[derive(Debug)]
pub(crate) struct Not;

impl Function for Not {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        Class::Bools.common_type(1, operands)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        map1(isa, operands[0].bytes, out.bytes, |byte| u8::from(byte == 0));
    }
}

formula!(BitwiseNot, integers, |x| !x);
formula!(
    /// A count that is negative, or not below the width, shifts every bit out.
    ShiftLeft, integers, |x, count| x.unbounded_shl(places(count))
);
formula!(
    /// Like [`ShiftLeft`]. The sign bit fills the places that are left.
    ShiftRight, integers, |x, count| x.unbounded_shr(places(count))
);

#[inline(always)]
fn places(count: impl TryInto<u32>) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::elementwise::testing::apply;
    use crate::tensor::Tensor;

    #[test]
    fn any_byte_but_zero_is_true() {
        let flags = |bytes: [u8; 3]| Tensor::from_bytes(DType::Bool, &[3], &bytes).unwrap();
        let operands = [flags([0, 1, 2]), flags([4, 4, 4])];
        assert_eq!(
            apply::<bool>(&Bitwise(Connective::And), &operands).unwrap(),
            [false, true, true]
        );
        assert_eq!(
            apply::<bool>(&Logical(Connective::Xor), &operands).unwrap(),
            [true, false, false]
        );
        assert_eq!(apply::<bool>(&Not, &operands[..1]).unwrap(), [true, false, false]);
    }

    #[test]
    fn a_long_shift_leaves_only_the_sign() {
        let operands = [vec![-3i8, -3, -3, 3], vec![1, 8, -1, 100]].map(Tensor::vector);
        assert_eq!(apply::<i8>(&ShiftLeft, &operands).unwrap(), [-6, 0, 0, 0]);
        assert_eq!(apply::<i8>(&ShiftRight, &operands).unwrap(), [-2, -1, -1, 0]);
    }
}
