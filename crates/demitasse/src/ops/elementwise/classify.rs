//! Finding the floats that are not finite.

use demitasse_kernels::{Isa, map1};

use super::{Class, Function, Tile, TileMut};
use crate::error::Result;
use crate::ops::Kind;
use crate::tensor::{DType, match_dtype};

#[derive(Debug)]
pub(crate) struct IsNan;

impl Function for IsNan {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        Class::Floats.common_type(1, operands).map(|_| DType::Bool)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        match_dtype!(operands[0].dtype, T in floats => {
            map1(isa, operands[0].values(), out.values(), |x: T| u8::from(x.is_nan()));
        });
    }

    fn kind(&self) -> Kind<'_> {
        Kind::IsNan
    }
}

/// True for the infinities whose signs are chosen.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IsInf {
    pub negative: bool,
    pub positive: bool,
}

impl Function for IsInf {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        Class::Floats.common_type(1, operands).map(|_| DType::Bool)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let Self { negative, positive } = *self;
        match_dtype!(operands[0].dtype, T in floats => {
            map1(isa, operands[0].values(), out.values(), move |x: T| {
                u8::from(negative & (x == T::NEG_INFINITY) | positive & (x == T::INFINITY))
            });
        });
    }
}
