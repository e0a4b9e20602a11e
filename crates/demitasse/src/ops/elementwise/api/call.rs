//! Applying a function to a caller's tensors.

use demitasse_kernels::Stores;

use crate::context::Context;
use crate::error::Result;
use crate::ops::elementwise::broadcast::{with_buffers, write_tiles};
use crate::ops::elementwise::tile::TILE;
use crate::ops::elementwise::{Function, Tile, TileMut, check, for_each_tile, result_of, run};
use crate::ops::{List, Operand, check_out};
use crate::tensor::{Tensor, TensorView, TensorViewMut};

pub(super) fn apply(function: &dyn Function, operands: &[TensorView]) -> Result<Tensor> {
    let result = result_of(function, &as_operands(operands))?;
    let mut out = Tensor::zeros(result.dtype, &result.shape)?;
    run(Context::current()?, function, operands, &mut out.view_mut())?;
    Ok(out)
}

/// An operand that is `None` is `out` itself.
pub(super) fn apply_into<const N: usize>(
    function: &dyn Function,
    operands: [Option<TensorView>; N],
    mut out: TensorViewMut,
) -> Result<()> {
    let cx = Context::current()?;
    if let Some(tiles) = as_one_tile(&operands, &out)
        && function.result_type(&tiles.map(|tile| tile.dtype))? == out.dtype()
        && !function.is_partial(out.dtype())
    {
        function.apply(cx.isa, &tiles, TileMut { dtype: out.dtype(), bytes: out.as_bytes_mut() });
        return Ok(());
    }
    let whole = operands.map(|operand| operand.unwrap_or(out.view()));
    check_out(&out, &result_of(function, &as_operands(&whole))?)?;
    check(cx, function, &whole, out.dtype())?;
    if operands.iter().all(Option::is_some) {
        let operands = operands.map(|operand| operand.expect("no operand is out"));
        for_each_tile(cx, &operands, &mut out, &|tiles, out| function.apply(cx.isa, tiles, out));
        return Ok(());
    }
    let separate: List<TensorView> = operands.iter().flatten().copied().collect();
    write_tiles(cx, &separate, &mut out, Stores::Cached, &|tiles, out| {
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

/// The operands, if they are small and of the shape of `out`. Such a call would otherwise spend longer
/// on the shapes than on the work.
fn as_one_tile<'a, const N: usize>(
    operands: &[Option<TensorView<'a>>; N],
    out: &TensorViewMut,
) -> Option<[Tile<'a>; N]> {
    let mut tiles = [Tile { dtype: out.dtype(), bytes: &[] }; N];
    for (tile, operand) in tiles.iter_mut().zip(operands) {
        *tile =
            Tile::whole(operand.as_ref().filter(|operand| operand.shape().iter().eq(out.shape()))?);
    }
    (1..=TILE).contains(&out.shape().iter().product()).then_some(tiles)
}

pub(super) fn as_operands<'a>(views: &[TensorView<'a>]) -> List<Operand<'a>> {
    views.iter().map(|&view| view.into()).collect()
}
