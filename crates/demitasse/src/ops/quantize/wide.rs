//! Quantizers whose operands are not all float32.
//!
//! qonnx computes with NumPy, so a step is in float64 from the first operand that float32 cannot
//! hold, and only the result is rounded back. That decides on which side of an edge a value falls.

use std::ops::{Add, Div, Mul, Sub};

use demitasse_kernels::Isa;
use half::{bf16, f16};

use crate::error::Result;
use crate::ops::elementwise::{Function, Tile, TileMut};
use crate::ops::exactly;
use crate::tensor::{DType, match_dtype};

/// A number with NumPy's promotion: a result is float32 only if both of its operands are.
#[derive(Clone, Copy, Debug)]
pub(super) struct Promoted {
    value: f64,
    is_wide: bool,
}

impl Promoted {
    fn new(value: f64, is_wide: bool) -> Self {
        Self { value: if is_wide { value } else { f64::from(value as f32) }, is_wide }
    }

    fn read(operand: Tile, at: usize) -> Self {
        let value = match operand.dtype {
            DType::F64 => operand.values()[at],
            DType::F32 => operand.values::<f32>()[at].into(),
            DType::F16 => operand.values::<f16>()[at].into(),
            DType::BF16 => operand.values::<bf16>()[at].into(),
            DType::Bool => (operand.values::<u8>()[at] != 0).into(),
            dtype => match_dtype!(dtype, T in integers => operand.values::<T>()[at] as f64),
        };
        Self { value, is_wide: is_wide(operand.dtype) }
    }

    /// Applies a function, and keeps the precision.
    pub(super) fn map(self, function: impl FnOnce(f64) -> f64) -> Self {
        Self::new(function(self.value), self.is_wide)
    }
}

macro_rules! arithmetic {
    ($($Trait:ident $method:ident),+) => {$(
        impl $Trait for Promoted {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self::new(self.value.$method(other.value), self.is_wide || other.is_wide)
            }
        }
    )+};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

/// Whether NumPy computes in float64 when this type meets float32.
pub(crate) fn is_wide(dtype: DType) -> bool {
    dtype != DType::F32 && dtype.size() >= 4
}

/// Whether the vectorized loops can take these operands.
pub(super) fn are_float32(operands: &[Tile]) -> bool {
    operands.iter().all(|operand| operand.dtype == DType::F32)
}

/// Fills a float32 tile with a formula of the first `N` operands.
pub(super) fn map_promoted<const N: usize>(
    operands: &[Tile],
    out: TileMut,
    formula: impl Fn([Promoted; N]) -> Promoted,
) {
    for (at, out) in out.values::<f32>().iter_mut().enumerate() {
        *out =
            formula(std::array::from_fn(|index| Promoted::read(operands[index], at))).value as f32;
    }
}

/// The least float32 that is not below a number of any type. A float32 reaches one of those two
/// exactly when it reaches the other, so this keeps the meaning of a threshold.
#[derive(Debug)]
pub(crate) struct RoundUpToFloat32;

impl Function for RoundUpToFloat32 {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        exactly(operands).map(|[_]| DType::F32)
    }

    fn apply(&self, _isa: Isa, operands: &[Tile], out: TileMut) {
        let round_up = |exact: f64| match exact as f32 {
            nearest if f64::from(nearest) < exact => nearest.next_up(),
            nearest => nearest,
        };
        map_promoted(operands, out, |[x]| x.map(|x| round_up(x).into()));
    }
}
