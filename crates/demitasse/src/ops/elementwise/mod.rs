//! Functions that apply to each element of broadcast operands.
//!
//! A [`Function`] sees only tiles: runs of equal length, one from each operand. Broadcasting and
//! threads are handled once, here, so a function is a type rule and a loop.

pub(crate) mod api;
mod arithmetic;
mod broadcast;
mod cast;
mod classify;
mod clip;
mod compare;
mod fit;
mod formula;
mod fused;
mod gradient;
mod logic;
mod number;
mod power;
mod small_float;
mod source;
mod sum;
#[cfg(test)]
pub(crate) mod testing;
mod unary;

use std::borrow::Cow;
use std::fmt::Debug;
use std::ops::Range;

use bytemuck::Pod;
use demitasse_kernels::Isa;

pub(crate) use self::arithmetic::{Add, Div, Mod, Mul, Sub};
use self::broadcast::{Buffer, TILE};
pub(crate) use self::broadcast::{Tiling, broadcast_shapes, for_each_tile};
pub(crate) use self::cast::{Cast, CastLike};
pub(crate) use self::classify::{IsInf, IsNan};
pub(crate) use self::clip::{Clip, Max, Min, PRelu, clamp};
pub(crate) use self::compare::{Comparison, Where};
pub(crate) use self::fit::Fit;
pub(crate) use self::fused::Fused;
pub(crate) use self::gradient::BinaryGradient;
pub(crate) use self::logic::{
    Bitwise, BitwiseNot, Connective, Logical, Not, ShiftLeft, ShiftRight,
};
pub(crate) use self::number::Number;
pub(crate) use self::power::Pow;
pub(crate) use self::small_float::{RoundTo, SmallFloat, StoreAs};
pub(crate) use self::sum::SumLike;
pub(crate) use self::unary::*;
use super::{Kind, List, Operand, Operator, Role, short_type_name, single};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, cast, cast_mut};

pub(crate) trait Function: Debug + Send + Sync + 'static {
    /// Checks the operands' number and types, and gives the result's type.
    fn result_type(&self, operands: &[DType]) -> Result<DType>;

    /// Whether some values are refused, where the result is of this type. Such a function needs
    /// its whole operands, so it is not fused.
    fn is_partial(&self, _result: DType) -> bool {
        false
    }

    /// Refuses the values for which a partial function is not defined, before anything is written.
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

    /// What `inspect` calls the function.
    fn label(&self) -> &'static str {
        short_type_name::<Self>()
    }

    /// The same, unless the function is made of others.
    fn contents(&self) -> Cow<'static, str> {
        self.label().into()
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Other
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
    fn whole(operand: &TensorView<'a>) -> Self {
        Self { dtype: operand.dtype(), bytes: operand.as_bytes() }
    }

    /// The first `len` elements of a buffer.
    fn in_buffer(buffer: &'a Buffer, dtype: DType, len: usize) -> Self {
        Self { dtype, bytes: &bytemuck::bytes_of(buffer)[..len * dtype.size()] }
    }

    pub(crate) fn part(self, range: Range<usize>) -> Self {
        let size = self.dtype.size();
        Self { bytes: &self.bytes[range.start * size..range.end * size], ..self }
    }

    /// The elements as a type that matches `dtype`. Bools are `u8`, and true is anything but 0.
    pub(crate) fn values<T: Pod>(self) -> &'a [T] {
        debug_assert_eq!(size_of::<T>(), self.dtype.size());
        cast(self.bytes)
    }
}

impl<'a> TileMut<'a> {
    /// The first `len` elements of a buffer.
    fn in_buffer(buffer: &'a mut Buffer, dtype: DType, len: usize) -> Self {
        Self { dtype, bytes: &mut bytemuck::bytes_of_mut(buffer)[..len * dtype.size()] }
    }

    fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub(crate) fn part(&mut self, range: Range<usize>) -> TileMut<'_> {
        let size = self.dtype.size();
        TileMut { dtype: self.dtype, bytes: &mut self.bytes[range.start * size..range.end * size] }
    }

    pub(crate) fn values<T: Pod>(self) -> &'a mut [T] {
        debug_assert_eq!(size_of::<T>(), self.dtype.size());
        cast_mut(self.bytes)
    }
}

impl<F: Function> Operator for F {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        single(result_of(self, inputs)?)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        run(cx, self, inputs, &mut outputs[0])
    }

    fn name(&self) -> &'static str {
        self.label()
    }

    fn description(&self) -> Cow<'static, str> {
        self.contents()
    }

    fn kind(&self) -> Kind<'_> {
        Function::kind(self)
    }

    fn role(&self) -> Role<'_> {
        Role::Pointwise(self)
    }
}

/// Applies a function from float32 to float32, which is not partial, on this thread.
pub(crate) fn map_floats(isa: Isa, function: &dyn Function, values: &[f32], out: &mut [f32]) {
    for (values, out) in values.chunks(TILE).zip(out.chunks_mut(TILE)) {
        let tile = Tile { dtype: DType::F32, bytes: bytemuck::cast_slice(values) };
        function.apply(
            isa,
            &[tile],
            TileMut { dtype: DType::F32, bytes: bytemuck::cast_slice_mut(out) },
        );
    }
}

fn result_of(function: &dyn Function, inputs: &[Operand]) -> Result<TensorType> {
    let dtypes: List<DType> = inputs.iter().map(|input| input.dtype).collect();
    let dtype = function.result_type(&dtypes)?;
    Ok(TensorType { dtype, shape: broadcast_shapes(inputs.iter().map(|input| input.shape))? })
}

fn check(
    cx: Context,
    function: &dyn Function,
    operands: &[TensorView],
    result: DType,
) -> Result<()> {
    if function.is_partial(result) { function.check(cx, operands) } else { Ok(()) }
}

fn run(
    cx: Context,
    function: &dyn Function,
    operands: &[TensorView],
    out: &mut TensorViewMut,
) -> Result<()> {
    check(cx, function, operands, out.dtype())?;
    for_each_tile(cx, operands, out, &|tiles, out| function.apply(cx.isa, tiles, out));
    Ok(())
}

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
