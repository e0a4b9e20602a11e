//! Folding the middle axis of `[outer, len, inner]`.
//!
//! The order of the operations depends only on `len` and `inner`, so a result is the same on every
//! instruction set and however the output is shared out.

use std::hint::black_box;

use crate::Isa;
use crate::vectorizer::{Aligned, keep_loop_scalar, update_row};

/// The running values along a contiguous axis: enough to hide the latency of an addition.
const LANES: usize = 16;

/// The running values across a strided axis.
const COLUMNS: usize = 256;

/// Fills `out` with the results from position `first` of `[outer, inner]`. Elements are widened,
/// combined from `start`, which must be neutral, and narrowed by `finish`.
#[inline]
pub fn reduce<T: Copy, Wide: Copy, Out>(
    isa: Isa,
    (values, len, inner): (&[T], usize, usize),
    (mut first, mut out): (usize, &mut [Out]),
    start: Wide,
    widen: impl Fn(T) -> Wide,
    combine: impl Fn(Wide, Wide) -> Wide,
    finish: impl Fn(Wide) -> Out,
) {
    isa.vectorize_narrow(
        #[inline(always)]
        move || {
            let absorb = |running, value| combine(running, widen(value));
            if inner == 1 {
                for (row, out) in (first..).zip(out) {
                    let (blocks, tail) = values[row * len..][..len].as_chunks::<LANES>();
                    if blocks.is_empty() {
                        *out = finish(tail.iter().copied().fold(start, absorb));
                        continue;
                    }
                    let mut lanes = [start; LANES];
                    for block in blocks {
                        keep_loop_scalar();
                        for (lane, &value) in lanes.iter_mut().zip(block) {
                            *lane = absorb(*lane, value);
                        }
                    }
                    // Otherwise the compiler cuts the lanes into odd pieces, to suit what follows.
                    let mut lanes = black_box(lanes);
                    update_row(&mut lanes, tail, absorb);
                    *out = finish(lanes.into_iter().fold(start, &combine));
                }
                return;
            }
            let mut columns = Aligned([start; COLUMNS]);
            while !out.is_empty() {
                let (slab, column) = (first / inner, first % inner);
                let count = COLUMNS.min(inner - column).min(out.len());
                let columns = &mut columns.0[..count];
                columns.fill(start);
                for row in slab * len..(slab + 1) * len {
                    for (running, &value) in
                        columns.iter_mut().zip(&values[row * inner + column..][..count])
                    {
                        *running = absorb(*running, value);
                    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_matches_plain_sums() {
        for len in [0, 1, LANES - 1, LANES, LANES + 1, 9 * LANES + 13] {
            for inner in [1, 3, 29, COLUMNS + 1] {
                let values: Vec<i32> =
                    (0..2 * len * inner).map(|i| (i * 37 % 101) as i32).collect();
                let mut expected = vec![0; 2 * inner];
                for (at, value) in values.iter().enumerate() {
                    expected[at / (len * inner) * inner + at % inner] += value;
                }
                for isa in Isa::supported() {
                    let (input, mut out) = ((&values[..], len, inner), vec![-1; 2 * inner - 1]);
                    reduce(isa, input, (1, &mut out), 0, i64::from, |a, b| a + b, |sum| sum as i32);
                    assert_eq!(out, expected[1..], "{isa:?}, {len} by {inner}");
                }
            }
        }
    }
}
