//! Running a caller's own function as the built-in ones are run.

use bytemuck::checked::{cast_slice, cast_slice_mut};
use demitasse_kernels::{map1, map2};

use crate::context::Context;
use crate::error::Result;
use crate::ops::elementwise::{broadcast_shapes, for_each_tile};
use crate::tensor::{Element, Tensor, TensorView};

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
    let mut out = Tensor::zeros(T::DTYPE, x.shape())?;
    for_each_tile(cx, &[x], &mut out.view_mut(), &|tiles, out| {
        map1(cx.isa, cast_slice(tiles[0].bytes), cast_slice_mut(out.bytes), &function);
    });
    Ok(out)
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
    let mut out = Tensor::zeros(T::DTYPE, &broadcast_shapes([a.shape(), b.shape()])?)?;
    for_each_tile(cx, &[a, b], &mut out.view_mut(), &|tiles, out| {
        let (a, b) = (cast_slice(tiles[0].bytes), cast_slice(tiles[1].bytes));
        map2(cx.isa, a, b, cast_slice_mut(out.bytes), &function);
    });
    Ok(out)
}
