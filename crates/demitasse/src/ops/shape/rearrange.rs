//! The copy behind slices, pads and nearest-neighbour resizes, in which each axis is mapped on its own.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::context::Context;
use crate::tensor::{DType, Tensor, TensorView, TensorViewMut, match_dtype, match_width, strides};

/// Neighbouring positions along one axis of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    /// The input's position for the first, which the others follow. `None` for the filler.
    pub source: Option<usize>,
    /// At least 1, and not past the end of the axis.
    pub len: usize,
}

impl Run {
    pub(crate) fn one(source: usize) -> Self {
        Self { source: Some(source), len: 1 }
    }
}

/// Fills `out` from `x`. `run_at(axis, position)` is the run that starts there, and `filler` is the
/// bytes of one element, or empty for zero.
pub(crate) fn rearrange(
    cx: Context,
    x: TensorView,
    filler: &[u8],
    out: &mut TensorViewMut,
    run_at: impl Fn(usize, usize) -> Run + Sync,
) {
    let shape = out.shape();
    if shape.contains(&0) {
        return;
    }
    let is_kept = |axis: usize| {
        x.shape()[axis] == shape[axis]
            && run_at(axis, 0) == Run { source: Some(0), len: shape[axis] }
    };
    // The axes after the last one that changes move as one block.
    let Some(last) = (0..shape.len()).rfind(|&axis| !is_kept(axis)) else {
        return out.as_bytes_mut().copy_from_slice(x.as_bytes());
    };
    let strides = strides(x.shape());
    let (block, row_len) = (strides[last], shape[last] * strides[last]);
    let row_source = |mut row: usize| {
        (0..last).rev().try_fold(0, |offset, axis| {
            let position = row % shape[axis];
            row /= shape[axis];
            Some(offset + run_at(axis, position).source? * strides[axis])
        })
    };
    let cx = cx.sized_for(shape.iter().product::<usize>() / 4);
    match_width!(x.dtype(), T => {
        let filler: T = bytemuck::try_pod_read_unaligned(filler).unwrap_or(0);
        cx.for_each_share(out.values(), row_len, |first, share| {
            for (row, out) in (first..).zip(share.chunks_mut(row_len)) {
                match row_source(row) {
                    Some(offset) => copy_row(&x.values()[offset..], filler, block, out, |at| run_at(last, at)),
                    None => out.fill(filler),
                }
            }
        });
    });
}

fn copy_row<T: Pod>(
    row: &[T],
    filler: T,
    block: usize,
    out: &mut [T],
    run_at: impl Fn(usize) -> Run,
) {
    let mut position = 0;
    while position * block < out.len() {
        let run = run_at(position);
        match (run.source, &mut out[position * block..][..run.len * block]) {
            (None, out) => out.fill(filler),
            (Some(source), [out]) => *out = row[source],
            (Some(source), out) => out.copy_from_slice(&row[source * block..][..out.len()]),
        }
        position += run.len;
    }
}

/// A filler for `dtype`, from a float. It is as wide as that type, but may not be of it.
pub(crate) fn filler_from(value: f32, dtype: DType) -> Tensor {
    match dtype {
        DType::Bool => Tensor::scalar(value != 0.0),
        DType::F16 => Tensor::scalar(f16::from_f32(value).to_bits()),
        DType::BF16 => Tensor::scalar(bf16::from_f32(value).to_bits()),
        _ => match_dtype!(dtype, T in numbers => Tensor::scalar(value as T)),
    }
}
