//! An input of bytes whose zero point is known only when a layer runs.

use demitasse_kernels::{Axis, FilterShape, map1};

use super::geometry::Geometry;
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::Operand;
use crate::tensor::{DType, Tensor, TensorView};

/// Checks an input of bytes, and its zero point. Only a matrix product may have one for each row.
pub(super) fn check_input(input: Operand, zero_point: Operand, has_rows: bool) -> Result<()> {
    input.require_dtype("the input", &[DType::U8, DType::I8])?;
    if zero_point.is_absent() {
        return Ok(());
    }
    zero_point.require_dtype("the input's zero point", &[input.dtype])?;
    let is_by_row = match (input.shape, zero_point.shape) {
        ([.., rows, _], [len]) => rows == len,
        ([outer @ .., _], [own @ .., 1]) => outer == own,
        _ => false,
    };
    ensure!(
        zero_point.len() == 1 || has_rows && is_by_row,
        Value,
        "the input's zero point has shape {:?}, but must have one value, or one for each row of a matrix",
        zero_point.shape
    );
    Ok(())
}

/// The numbers in a tensor of bytes, or a zero if it is empty.
pub(super) fn zero_points(given: TensorView) -> Vec<i32> {
    let number =
        |&byte: &u8| if given.dtype() == DType::I8 { i32::from(byte as i8) } else { byte.into() };
    if given.is_empty() { vec![0] } else { given.as_bytes().iter().map(number).collect() }
}

/// The input as unsigned bytes with their border in place, unless it is so already, and their zero point.
/// Packed filters would pad with a byte of their own choice. `axes` then have no padding.
pub(super) fn stage(
    cx: &mut Context,
    (geometry, shape): (&Geometry, FilterShape),
    input: TensorView,
    zero_point: i32,
    axes: &mut [Axis; 2],
) -> Result<(Option<Tensor>, i32)> {
    // With its top bit flipped, a signed byte is 128 more as an unsigned one.
    let flip = if input.dtype() == DType::I8 { 0x80 } else { 0 };
    let ([height, width], zero_point) = (*axes, zero_point + i32::from(flip));
    if flip == 0 && axes.iter().all(|axis| axis.pad_before + axis.pad_after == 0) {
        return Ok((None, zero_point));
    }
    *axes = axes.map(|axis| Axis {
        input: axis.pad_before + axis.input + axis.pad_after,
        pad_before: 0,
        pad_after: 0,
        ..axis
    });
    let (is_dense, channels) = (matches!(geometry, Geometry::Dense), shape.channels * shape.groups);
    let images = if is_dense { 1 } else { input.shape()[0] };
    let mut copy = cx.zeros(DType::U8, &[images, axes[0].input, axes[1].input, channels])?;
    let mut out = copy.view_mut();
    let out = out.as_bytes_mut();
    if is_dense {
        map1(cx.isa, input.as_bytes(), out, move |byte| byte ^ flip);
        return Ok((Some(copy), zero_point));
    }
    out.fill(zero_point as u8);
    for (index, row) in input.as_bytes().chunks((width.input * channels).max(1)).enumerate() {
        let down = index / height.input * axes[0].input + height.pad_before + index % height.input;
        let start = (down * axes[1].input + width.pad_before) * channels;
        map1(cx.isa, row, &mut out[start..][..row.len()], move |byte| byte ^ flip);
    }
    Ok((Some(copy), zero_point))
}

/// Takes `sums` for which every row had the first zero point, and gives each row its own. `totals` has the
/// sum of each filter's weights.
pub(super) fn correct_rows(zero_points: &[i32], totals: &[i32], sums: &mut [i32]) {
    for (sums, own) in sums.chunks_mut(totals.len()).zip(zero_points.iter().cycle()) {
        let gap = zero_points[0] - own;
        for (sum, total) in sums.iter_mut().zip(totals) {
            *sum = sum.wrapping_add(gap.wrapping_mul(*total));
        }
    }
}
