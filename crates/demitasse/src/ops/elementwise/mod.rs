//! Functions that apply to each element of broadcast operands.
//!
//! A [`Function`] sees only tiles: runs of equal length, one from each operand. Broadcasting and
//! threads are handled once, here, so a function is a type rule and a loop.

pub(crate) mod api;
mod arithmetic;
mod broadcast;
mod cast;
mod class;
mod classify;
mod clip;
mod compare;
mod fit;
mod formula;
mod function;
mod fused;
mod gradient;
mod logic;
mod number;
mod power;
mod small_float;
mod stretch;
mod sum;
#[cfg(test)]
pub(crate) mod testing;
mod tile;
mod unary;

use std::borrow::Cow;

use demitasse_kernels::Isa;

pub(crate) use self::arithmetic::{Add, Div, Mod, Mul, Sub};
pub(crate) use self::broadcast::{Tiling, broadcast_shapes, for_each_tile};
pub(crate) use self::cast::{Cast, CastLike};
pub(crate) use self::class::Class;
pub(crate) use self::classify::{IsInf, IsNan};
pub(crate) use self::clip::{Clip, Max, Min, PRelu, clamp};
pub(crate) use self::compare::{Comparison, Where};
pub(crate) use self::fit::Fit;
pub(crate) use self::function::Function;
pub(crate) use self::fused::Fused;
pub(crate) use self::gradient::BinaryGradient;
pub(crate) use self::logic::{
    Bitwise, BitwiseNot, Connective, Logical, Not, ShiftLeft, ShiftRight,
};
pub(crate) use self::number::Number;
pub(crate) use self::power::Pow;
pub(crate) use self::small_float::{RoundTo, SmallFloat, StoreAs};
pub(crate) use self::sum::SumLike;
use self::tile::TILE;
pub(crate) use self::tile::{Tile, TileMut};
pub(crate) use self::unary::*;
use super::{Kind, List, Operand, Operator, Role, single};
use crate::context::Context;
use crate::error::Result;
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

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
