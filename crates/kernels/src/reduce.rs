//! Folding the middle axis of `[outer, len, inner]`.
//!
//! The order of the operations depends only on `len` and `inner`, so a result is the same on every
//! instruction set and however the output is shared out.

use crate::Isa;

/// The running values along a contiguous axis: enough to hide the latency of an addition.
const LANES: usize = 16;

/// The running values across a strided axis.
const COLUMNS: usize = 256;

/// Fills `out` with the results from position `first` of `[outer, inner]`. Elements are widened,
/// combined from `start`, which must be neutral, and narrowed by `finish`.
#[inline]
pub fn reduce<T: Copy, Wide: Copy>(
    isa: Isa,
    (values, len, inner): (&[T], usize, usize),
    (mut first, mut out): (usize, &mut [T]),
    start: Wide,
    widen: impl Fn(T) -> Wide,
    combine: impl Fn(Wide, Wide) -> Wide,
    finish: impl Fn(Wide) -> T,
) {
    isa.vectorize(
        #[inline(always)]
        move || {
            if inner == 1 {
                for (row, out) in (first..).zip(out) {
                    let (blocks, tail) = values[row * len..][..len].as_chunks::<LANES>();
                    let mut lanes = [start; LANES];
                    for block in blocks {
                        absorb(&mut lanes, block, &widen, &combine);
                    }
                    absorb(&mut lanes, tail, &widen, &combine);
                    *out = finish(lanes.into_iter().take(len).fold(start, &combine));
                }
                return;
            }
            let mut columns = [start; COLUMNS];
            while !out.is_empty() {
                let (slab, column) = (first / inner, first % inner);
                let count = COLUMNS.min(inner - column).min(out.len());
                let columns = &mut columns[..count];
                columns.fill(start);
                for row in slab * len..(slab + 1) * len {
                    absorb(columns, &values[row * inner + column..][..count], &widen, &combine);
                }
                let (done, rest) = out.split_at_mut(count);
                for (out, &folded) in done.iter_mut().zip(&*columns) {
                    *out = finish(folded);
                }
                (first, out) = (first + count, rest);
            }
        },
    );
}

#[inline(always)]
fn absorb<T: Copy, Wide: Copy>(
    running: &mut [Wide],
    values: &[T],
    widen: &impl Fn(T) -> Wide,
    combine: &impl Fn(Wide, Wide) -> Wide,
) {
    for (running, &value) in running.iter_mut().zip(values) {
        *running = combine(*running, widen(value));
    }
}
