//! The public face of the elementwise functions.

mod binary;
mod closure;
mod unary;

pub use self::binary::*;
pub use self::closure::{broadcast_map, map};
pub use self::unary::*;
use super::broadcast::with_buffers;
use super::{Function, Tile, TileMut, for_each_tile, result_of};
use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, check_out};
use crate::tensor::{Tensor, TensorView, TensorViewMut};

fn apply(function: &dyn Function, operands: &[TensorView]) -> Result<Tensor> {
    let result = result_of(function, &as_operands(operands))?;
    let mut out = Tensor::zeros(result.dtype, &result.shape)?;
    super::run(Context::current()?, function, operands, &mut out.view_mut())?;
    Ok(out)
}

/// An operand that is `None` is `out` itself.
fn apply_into(
    function: &dyn Function,
    operands: &[Option<TensorView>],
    mut out: TensorViewMut,
) -> Result<()> {
    let cx = Context::current()?;
    let separate: List<TensorView> = operands.iter().flatten().copied().collect();
    {
        let whole: List<TensorView> =
            operands.iter().map(|operand| operand.unwrap_or(out.view())).collect();
        check_out(&out, &result_of(function, &as_operands(&whole))?)?;
        super::check(cx, function, &whole, out.dtype())?;
    }
    for_each_tile(cx, &separate, &mut out, &|tiles, out| {
        if tiles.len() == operands.len() {
            return function.apply(cx.isa, tiles, out);
        }
        // Copying one tile costs little, and spares every function a second loop that aliases.
        with_buffers(1, |buffers| {
            TileMut::in_buffer(&mut buffers[0], out.dtype, out.len())
                .bytes
                .copy_from_slice(out.bytes);
            let copy = Tile::in_buffer(&buffers[0], out.dtype, out.len());
            let mut tiles = tiles.iter().copied();
            let tiles =
                operands.iter().map(|operand| operand.and_then(|_| tiles.next()).unwrap_or(copy));
            function.apply(cx.isa, &tiles.collect::<List<Tile>>(), out);
        });
    });
    Ok(())
}

fn as_operands<'a>(views: &[TensorView<'a>]) -> List<Operand<'a>> {
    views.iter().map(|&view| view.into()).collect()
}
