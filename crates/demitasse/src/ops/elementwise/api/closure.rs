//! Running a caller's own function as the built-in ones are run.

use bytemuck::checked::{cast_slice, cast_slice_mut};
use demitasse_kernels::{map1, map2};

use crate::context::Context;
use crate::error::Result;
use crate::ops::elementwise::{Tile, broadcast_shapes, for_each_tile};
use crate::tensor::{DType, Element, Tensor, TensorView};

/// Applies `function` to each element of `x`, which must be of type `A`.
///
/// The loop is compiled for each instruction set, and shared among threads if it is long.
///
/// ```
/// use demitasse::{TensorView, map};
///
/// let pixels = TensorView::new(&[3], &[0u8, 51, 255])?;
/// let scaled = map(pixels, |pixel: u8| f32::from(pixel) / 255.0)?;
/// assert_eq!(scaled.as_slice::<f32>()?, [0.0, 0.2, 1.0]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn map<A: Element, T: Element>(
    x: TensorView,
    function: impl Fn(A) -> T + Sync,
) -> Result<Tensor> {
    let cx = Context::current()?;
    x.as_slice::<A>()?;
    by_tiles(cx, &[x], |tiles, out| map1(cx.isa, cast_slice(tiles[0].bytes), out, &function))
}

/// Like [`map`], for two tensors, which broadcast by NumPy's rules. Neither is expanded in memory.
///
/// ```
/// use demitasse::{TensorView, broadcast_map};
///
/// let column = TensorView::new(&[2, 1], &[1.0f32, 5.0])?;
/// let row = TensorView::new(&[3], &[0i32, 2, 4])?;
/// let near = broadcast_map(column, row, |a: f32, b: i32| (a - b as f32).abs() <= 1.0)?;
/// assert_eq!(near.shape(), [2, 3]);
/// assert_eq!(near.as_slice::<bool>()?, [true, true, false, false, false, true]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn broadcast_map<A: Element, B: Element, T: Element>(
    a: TensorView,
    b: TensorView,
    function: impl Fn(A, B) -> T + Sync,
) -> Result<Tensor> {
    let cx = Context::current()?;
    a.as_slice::<A>()?;
    b.as_slice::<B>()?;
    by_tiles(cx, &[a, b], |tiles, out| {
        map2(cx.isa, cast_slice(tiles[0].bytes), cast_slice(tiles[1].bytes), out, &function);
    })
}

/// A tensor of the shape that the operands broadcast to, of which `fill` writes one tile at a time.
fn by_tiles<T: Element>(
    cx: Context,
    operands: &[TensorView],
    fill: impl Fn(&[Tile], &mut [T]) + Sync,
) -> Result<Tensor> {
    let shape = broadcast_shapes(operands.iter().map(TensorView::shape))?;
    let mut result = Tensor::zeros(T::DTYPE, &shape)?;
    for_each_tile(cx, operands, &mut result.view_mut(), &|tiles, out| {
        // A tile's stale bytes need not be bools.
        if T::DTYPE == DType::Bool {
            out.bytes.fill(0);
        }
        fill(tiles, cast_slice_mut(out.bytes));
    });
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A result this large is computed in buffers that earlier calls have used.
    #[test]
    fn a_large_result_of_bools_follows_one_of_other_bytes() {
        let x = Tensor::zeros(DType::U8, &[16 << 20]).unwrap();
        let sevens = map(x.view(), |_: u8| 7u8).unwrap();
        let are_sevens = map(sevens.view(), |x: u8| x == 7).unwrap();
        assert!(are_sevens.as_bytes() == vec![1; x.len()]);
    }
}
