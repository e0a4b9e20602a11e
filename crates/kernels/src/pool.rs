//! Pooling of channels-last images.
//!
//! A window is folded in two steps. Its rows are combined first, over the whole width of the image,
//! in long contiguous loops. Its columns are then combined in blocks of channels that stay in
//! registers. So a `k` by `k` window costs about `2k` operations, not `k * k`.

use std::ops::Range;

use crate::{Axis, Isa, Poll};

/// About how many values are read between two polls. A row may be of any length.
const SLICE_READS: usize = 1 << 22;

/// Where a window goes on a batch of images.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    /// The height, then the width.
    pub axes: [Axis; 2],
    /// The values in a pixel. There is at least one.
    pub channels: usize,
    /// Whether the taps on the padding count toward a window's size.
    pub counts_padding: bool,
}

impl Pool {
    /// Fills whole rows of the output, from `first_row` of the batch. Each value is
    /// `finish(folded, size)`, where `folded` combines the window's elements, or is `empty` if it has none.
    /// The rest is left stale once `poll` says to stop.
    #[inline]
    pub fn fold<T: Copy>(
        &self,
        (isa, poll): (Isa, &Poll),
        images: &[T],
        (first_row, out): (usize, &mut [T]),
        empty: T,
        combine: impl Fn(T, T) -> T + Copy,
        finish: impl Fn(T, usize) -> T + Copy,
    ) {
        let [height, width] = self.axes;
        let row_len = width.input * self.channels;
        let pixel_reads = self.channels * width.kernel.min(width.input).max(1);
        let slice = SLICE_READS.div_ceil(pixel_reads);
        let mut merged = Vec::new();
        isa.vectorize(
            #[inline(always)]
            || {
                for (row, out) in (first_row..).zip(out.chunks_mut(width.output * self.channels)) {
                    let (image, position) = (row / height.output, row % height.output);
                    let (taps, rows) = self.taps(&height, position);
                    let source = |tap| {
                        let row = image * height.input + height.element(position, tap);
                        &images[row * row_len..][..row_len]
                    };
                    let line = if taps.len() == 1 {
                        source(taps.start)
                    } else {
                        merged.resize(row_len, empty);
                        merge(taps.map(source), &mut merged, empty, combine);
                        &merged
                    };
                    let finish = |folded, columns| finish(folded, rows * columns);
                    let firsts = (0..).step_by(slice);
                    for (first, out) in firsts.zip(out.chunks_mut(slice * self.channels)) {
                        if poll.stops(out.len().saturating_mul(width.kernel) / 8) {
                            return;
                        }
                        let out = (first, out);
                        match self.channels {
                            64.. if size_of::<T>() == 1 => {
                                self.fold_columns::<T, 64>(line, out, empty, combine, finish)
                            }
                            32.. => self.fold_columns::<T, 32>(line, out, empty, combine, finish),
                            16.. if size_of::<T>() == 1 => {
                                self.fold_columns::<T, 16>(line, out, empty, combine, finish)
                            }
                            8.. => self.fold_columns::<T, 8>(line, out, empty, combine, finish),
                            _ => self.fold_columns::<T, 1>(line, out, empty, combine, finish),
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn fold_columns<T: Copy, const BLOCK: usize>(
        &self,
        line: &[T],
        (first_position, out): (usize, &mut [T]),
        empty: T,
        combine: impl Fn(T, T) -> T,
        finish: impl Fn(T, usize) -> T,
    ) {
        let (width, channels) = (self.axes[1], self.channels);
        for (position, pixel) in (first_position..).zip(out.chunks_exact_mut(channels)) {
            let (taps, columns) = self.taps(&width, position);
            for block in 0..channels.div_ceil(BLOCK) {
                // The last block overlaps the one before it, which spares a scalar tail.
                let first = (block * BLOCK).min(channels - BLOCK);
                let mut folded = [empty; BLOCK];
                for tap in taps.clone() {
                    let values = &line[width.element(position, tap) * channels + first..][..BLOCK];
                    for lane in 0..BLOCK {
                        folded[lane] = combine(folded[lane], values[lane]);
                    }
                }
                for (out, folded) in pixel[first..][..BLOCK].iter_mut().zip(folded) {
                    *out = finish(folded, columns);
                }
            }
        }
    }

    /// The taps that fall on the input, and the number that count toward the window's size.
    #[inline(always)]
    fn taps(&self, axis: &Axis, position: usize) -> (Range<usize>, usize) {
        let start = position * axis.stride;
        // Most windows are clear of the edges, and need none of the divisions below.
        if start >= axis.pad_before && start + axis.span(1) <= axis.pad_before + axis.input {
            return (0..axis.kernel, axis.kernel);
        }
        let input = axis.pad_before + axis.input + axis.pad_after;
        let counted =
            if self.counts_padding { Axis { input, pad_before: 0, ..*axis } } else { *axis };
        (axis.taps_inside(position), counted.taps_inside(position).len())
    }
}

/// Combines `rows`, element by element.
#[inline(always)]
fn merge<'a, T: Copy + 'a>(
    mut rows: impl Iterator<Item = &'a [T]>,
    out: &mut [T],
    empty: T,
    combine: impl Fn(T, T) -> T,
) {
    let (Some(first), Some(second)) = (rows.next(), rows.next()) else {
        return out.fill(empty);
    };
    for ((out, &a), &b) in out.iter_mut().zip(first).zip(second) {
        *out = combine(a, b);
    }
    for row in rows {
        for (out, &value) in out.iter_mut().zip(row) {
            *out = combine(*out, value);
        }
    }
}
