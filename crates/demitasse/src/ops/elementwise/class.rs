//! The element types that functions take.

use crate::error::{Result, bail, ensure};
use crate::tensor::DType;

/// A set of element types that a function takes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Class {
    /// float32 and float64.
    Floats,
    Integers,
    /// Both of those.
    Numbers,
    Bools,
    IntegersOrBools,
    NumbersOrBools,
    /// The types whose gradients can be summed: float32, float64, int32 and int64.
    Summands,
}

impl Class {
    /// The one type that all `count` operands must share.
    pub(crate) fn common_type(self, count: usize, operands: &[DType]) -> Result<DType> {
        ensure!(
            operands.len() == count,
            Value,
            "the number of inputs is {}, but must be {count}",
            operands.len()
        );
        let dtype = operands[0];
        if let Some(other) = operands.iter().find(|&&other| other != dtype) {
            bail!(Type, "the operands are {dtype} and {other}, but must be of one type");
        }
        let (is_float, is_bool) = (matches!(dtype, DType::F32 | DType::F64), dtype == DType::Bool);
        let is_integer = !is_bool && !dtype.is_float();
        let (allowed, rule) = match self {
            Self::Floats => (is_float, "float32 or float64"),
            Self::Integers => (is_integer, "an integer type"),
            Self::Numbers => (is_integer || is_float, "an integer type, float32 or float64"),
            Self::Bools => (is_bool, "bool"),
            Self::IntegersOrBools => (is_integer || is_bool, "bool or an integer type"),
            Self::NumbersOrBools => (!dtype.is_half(), "bool, an integer type, float32 or float64"),
            Self::Summands => (
                is_float || matches!(dtype, DType::I32 | DType::I64),
                "int32, int64, float32 or float64",
            ),
        };
        ensure!(allowed, Type, "an operand is {dtype}, but must be {rule}");
        Ok(dtype)
    }
}
