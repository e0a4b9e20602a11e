//! Functions that apply to each element of broadcast operands.
//!
//! A [`Function`] sees only tiles: runs of equal length, one from each operand. Broadcasting and
//! threads are handled once, here, so a function is a type rule and a loop.

mod arithmetic;
mod broadcast;
mod cast;
mod clip;
mod number;
mod power;
#[cfg(test)]
pub(crate) mod testing;
mod unary;

use std::any::Any;
use std::fmt::Debug;

use bytemuck::Pod;
use demitasse_kernels::Isa;

pub(crate) use self::arithmetic::{Add, Div, Mul, Sub};
pub(crate) use self::broadcast::{broadcast_shapes, for_each_tile};
pub(crate) use self::cast::Cast;
pub(crate) use self::clip::{Clip, Max, Min, PRelu, clamp};
pub(crate) use self::number::Number;
pub(crate) use self::power::Pow;
pub(crate) use self::unary::*;
use super::{List, Operand, Operator, Role, single};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, cast, cast_mut};

pub(crate) trait Function: Any + Debug + Send + Sync {
    /// Checks the operands' number and types, and gives the result's type.
    fn result_type(&self, operands: &[DType]) -> Result<DType>;

    /// Refuses values for which the function is not defined, before anything is written.
    fn check(&self, _cx: Context, _operands: &[TensorView]) -> Result<()> {
        Ok(())
    }

    /// Computes one tile of the result.
    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut);

    /// Whether the result, exactly as computed, never rises or never falls as this operand grows
    /// and the others stay fixed. Such functions can fold into a layer's thresholds.
    fn is_monotone_in(&self, _operand: usize, _dtype: DType) -> bool {
        false
    }
}

/// A run of one operand's elements, lined up with the result's.
#[derive(Clone, Copy)]
pub(crate) struct Tile<'a> {
    pub dtype: DType,
    bytes: &'a [u8],
}

/// A run of the result's elements.
pub(crate) struct TileMut<'a> {
    pub dtype: DType,
    bytes: &'a mut [u8],
}

impl<'a> Tile<'a> {
    /// The elements as a type that matches `dtype`. Bools are `u8`, and true is anything but 0.
    pub(crate) fn values<T: Pod>(self) -> &'a [T] {
        debug_assert_eq!(size_of::<T>(), self.dtype.size());
        cast(self.bytes)
    }
}

impl<'a> TileMut<'a> {
    pub(crate) fn values<T: Pod>(self) -> &'a mut [T] {
        debug_assert_eq!(size_of::<T>(), self.dtype.size());
        cast_mut(self.bytes)
    }
}

impl<F: Function> Operator for F {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        infer(self, inputs)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        self.check(cx, inputs)?;
        for_each_tile(cx, inputs, &mut outputs[0], &|tiles, out| self.apply(cx.isa, tiles, out));
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Pointwise(self)
    }
}

fn infer(function: &dyn Function, inputs: &[Operand]) -> Result<List<TensorType>> {
    let dtypes: List<DType> = inputs.iter().map(|input| input.dtype).collect();
    let dtype = function.result_type(&dtypes)?;
    single(TensorType { dtype, shape: broadcast_shapes(inputs.iter().map(|input| input.shape))? })
}

/// A set of element types that a function takes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Class {
    /// float32 and float64.
    Floats,
    /// Those and the integers.
    Numbers,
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
        let (allowed, rule) = match self {
            Self::Floats => (matches!(dtype, DType::F32 | DType::F64), "float32 or float64"),
            Self::Numbers => {
                (!matches!(dtype, DType::Bool | DType::F16), "an integer type, float32 or float64")
            }
        };
        ensure!(allowed, Type, "an operand is {dtype}, but must be {rule}");
        Ok(dtype)
    }
}
