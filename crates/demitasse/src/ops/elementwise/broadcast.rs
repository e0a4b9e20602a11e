//! NumPy's broadcasting, one cache-sized tile at a time.
//!
//! An operand with the result's size lends its own memory. Any other is repeated into a buffer of
//! one tile, never to the full size. Where the tile is a multiple of the operand's period, as for
//! a scalar or a bias, that buffer is filled once.

use std::cell::RefCell;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::{Tile, TileMut};
use crate::context::Context;
use crate::error::{Result, bail};
use crate::ops::List;
use crate::tensor::{Shape, TensorView, TensorViewMut, cast_mut, match_width};

/// Elements in a tile. The tiles of several operands fit in the first-level cache together.
const TILE: usize = 1024;

/// The shape that all of `shapes` stretch to.
pub(crate) fn broadcast_shapes<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Shape> {
    let mut result = Shape::new();
    for shape in shapes {
        let fits = |(&a, &b): (&usize, &usize)| a == b || a == 1 || b == 1;
        if !result.iter().rev().zip(shape.iter().rev()).all(fits) {
            bail!(
                Value,
                "shapes {result:?} and {shape:?} do not broadcast: from the right, sizes must be equal or 1"
            );
        }
        result.insert_many(0, std::iter::repeat_n(1, shape.len().saturating_sub(result.len())));
        for (size, &other) in result.iter_mut().rev().zip(shape.iter().rev()) {
            if *size == 1 {
                *size = other;
            }
        }
    }
    Ok(result)
}

/// Calls `apply` on each tile of `out` with the matching tile of each operand, which must broadcast to it.
pub(crate) fn for_each_tile(
    cx: Context,
    operands: &[TensorView],
    out: &mut TensorViewMut,
    apply: &(dyn Fn(&[Tile], TileMut) + Sync),
) {
    thread_local!(static BUFFERS: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) });

    let (dtype, shape) = (out.dtype(), out.shape());
    let len: usize = shape.iter().product();
    if len == 0 {
        return;
    }
    let sources: List<Source> =
        operands.iter().map(|&operand| Source::new(operand, shape)).collect();
    let periods = sources.iter().filter(|source| source.is_stretched).map(|source| source.period);
    let period = periods.filter(|&period| period <= TILE).max().unwrap_or(1);
    let tile_len = TILE / period * period;
    let tile_bytes = tile_len * dtype.size();

    cx.sized_for(len / 4).for_each_share(out.as_bytes_mut(), tile_bytes, |first_tile, share| {
        // Taken, not borrowed, because `apply` may broadcast too.
        let mut buffers = BUFFERS.take();
        buffers.resize(buffers.len().max(sources.len() * TILE), 0);
        for (index, bytes) in share.chunks_mut(tile_bytes).enumerate() {
            let (start, count) = ((first_tile + index) * tile_len, bytes.len() / dtype.size());
            let tiles = sources.iter().zip(buffers.chunks_mut(TILE)).map(|(source, buffer)| {
                let is_filled = index > 0 && tile_len.is_multiple_of(source.period);
                source.tile(start, count, bytemuck::cast_slice_mut(buffer), is_filled)
            });
            apply(&tiles.collect::<List<Tile>>(), TileMut { dtype, bytes });
        }
        BUFFERS.set(buffers);
    });
}

/// An operand, as a function of the position in the result.
struct Source<'a> {
    operand: TensorView<'a>,
    is_stretched: bool,
    /// The result's axes from the innermost, as a size and the operand's stride. Neighbours that
    /// are both stretched, or both not, are merged.
    axes: SmallVec<[(usize, usize); 4]>,
    /// After this many elements of the result, the operand's repeat.
    period: usize,
}

impl<'a> Source<'a> {
    fn new(operand: TensorView<'a>, shape: &[usize]) -> Self {
        let mut axes = SmallVec::<[(usize, usize); 4]>::new();
        let (mut stride, mut covered, mut period) = (1, 1, 1);
        let own_sizes = operand.shape().iter().rev().chain(std::iter::repeat(&1));
        for (&size, &own) in shape.iter().rev().zip(own_sizes).filter(|&(&size, _)| size != 1) {
            match axes.last_mut() {
                Some((inner, inner_stride)) if (*inner_stride == 0) == (own == 1) => *inner *= size,
                _ => axes.push((size, if own == 1 { 0 } else { stride })),
            }
            stride *= own;
            covered *= size;
            if own != 1 {
                period = covered;
            }
        }
        Self { operand, is_stretched: stride != covered, axes, period }
    }

    /// The `count` elements from position `start`. If `is_filled`, `buffer` already holds them.
    fn tile<'b>(
        &'b self,
        start: usize,
        count: usize,
        buffer: &'b mut [u8],
        is_filled: bool,
    ) -> Tile<'b> {
        let dtype = self.operand.dtype();
        let size = dtype.size();
        if !self.is_stretched {
            return Tile { dtype, bytes: &self.operand.as_bytes()[start * size..][..count * size] };
        }
        let (run, stride) = self.axes[0];
        if stride == 1 && start % run + count <= run {
            return Tile {
                dtype,
                bytes: &self.operand.as_bytes()[self.offset(start) * size..][..count * size],
            };
        }
        let bytes = &mut buffer[..count * size];
        if !is_filled {
            match_width!(dtype, T => self.fill::<T>(start, cast_mut(bytes)));
        }
        Tile { dtype, bytes }
    }

    fn fill<T: Pod>(&self, mut position: usize, mut out: &mut [T]) {
        let (values, (run, stride)) = (self.operand.values::<T>(), self.axes[0]);
        while !out.is_empty() {
            let (head, rest) = out.split_at_mut((run - position % run).min(out.len()));
            let offset = self.offset(position);
            match stride {
                0 => head.fill(values[offset]),
                _ => head.copy_from_slice(&values[offset..][..head.len()]),
            }
            position += head.len();
            out = rest;
        }
    }

    fn offset(&self, mut position: usize) -> usize {
        let mut offset = 0;
        for &(size, stride) in &self.axes {
            offset += position % size * stride;
            position /= size;
        }
        offset
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::elementwise::Sub;
    use crate::ops::evaluate_one;
    use crate::tensor::{Tensor, strides};

    /// The element of an operand that faces position `at` of the result.
    fn facing(operand: &[usize], result: &[usize], at: usize) -> usize {
        let coordinates =
            result.iter().zip(strides(result)).map(|(size, stride)| at / stride % size);
        let own = coordinates.skip(result.len() - operand.len()).zip(operand);
        own.fold(0, |offset, (coordinate, size)| offset * size + coordinate % size)
    }

    fn counting(shape: &[usize], step: i64) -> Tensor {
        Tensor::new(shape, (0..shape.iter().product::<usize>() as i64).map(|i| i * step).collect())
            .unwrap()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn tiles_match_a_naive_loop(
            axes in prop::collection::vec((prop::sample::select(vec![0, 1, 2, 3, 7, 32, 50, 1100]), 0..4), 0..5),
            dropped in 0..3usize,
        ) {
            prop_assume!(axes.iter().map(|axis| axis.0.max(1)).product::<usize>() < 200_000);
            let side = |stretched| axes.iter().map(move |&(size, kind)| if kind == stretched { 1 } else { size });
            let (a, b): (Vec<usize>, Vec<usize>) = (side(0).collect(), side(1).skip(dropped).collect());
            let cx = Context { threads: 3, ..Context::current().unwrap() };
            let result = evaluate_one(cx, &Sub, &[counting(&a, 1 << 20).view(), counting(&b, 1).view()]).unwrap();
            for (at, &value) in result.as_slice::<i64>().unwrap().iter().enumerate() {
                let (i, j) = (facing(&a, result.shape(), at), facing(&b, result.shape(), at));
                prop_assert_eq!(value, ((i as i64) << 20) - j as i64);
            }
        }
    }

    #[test]
    fn one_against_zero_gives_zero() {
        assert_eq!(broadcast_shapes([&[3, 0][..], &[1]]).unwrap().as_slice(), [3, 0]);
        assert!(broadcast_shapes([&[0][..], &[2]]).is_err());
    }
}
