//! Softmax over the middle axis of `[outer, len, inner]`, in float32.
//!
//! Each distribution's largest score is subtracted, so that no exponential overflows. The
//! exponentials of many short distributions are then taken in one pass, which fills whole vectors.
//!
//! Sums are float64, in an order that depends only on `len` and `inner`. So a result does not depend
//! on how the slabs are shared out, and on the instruction set only as far as [`crate::exp`] does.

use std::hint::black_box;

use fearless_simd::{dispatch, f32x16, prelude::*};
use fearless_simd_macros::simd;

use crate::Isa;
use crate::quad::Quad;
use crate::transcendental::Formulas;
use crate::vectorizer::{Aligned, keep_loop_scalar, update_row};

/// The running values along a contiguous axis.
const LANES: usize = 16;

/// The most distributions that are worked on together.
const BATCH: usize = 256;

/// Short slabs are taken together up to this many scores, which stay in the first-level cache.
const TILE: usize = 2048;

/// Below this, e^x rounds to 0.
const VANISHES: f32 = -104.0;

/// Turns scores into probabilities. A distribution with NaN or +∞, or with only -∞, is all NaN.
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    /// The scores in a distribution.
    pub len: usize,
    /// The distance between them. A slab is `len * inner` elements, and holds `inner` distributions.
    pub inner: usize,
    /// Whether the results are the probabilities' logarithms.
    pub gives_logarithm: bool,
}

impl Softmax {
    /// Fills `out` from `scores`, which is a whole number of slabs.
    pub fn run(self, isa: Isa, scores: &[f32], out: &mut [f32]) {
        let slab = self.len * self.inner;
        assert!(scores.len() == out.len() && out.len().is_multiple_of(slab));
        if out.is_empty() {
            return;
        }
        let tile = slab * (TILE / slab).min(BATCH / self.inner).max(1);
        let (maxima, sums) = (&mut Aligned([0.0; BATCH]).0, &mut Aligned([0.0; BATCH]).0);
        for (scores, out) in scores.chunks(tile).zip(out.chunks_mut(tile)) {
            if self.inner == 1 {
                dispatch!(isa.level, simd => rows(simd, self, scores, out, maxima));
            } else {
                dispatch!(isa.level, simd => columns(simd, self, scores, out, maxima, sums));
            }
        }
    }
}

/// Contiguous distributions, at most [`BATCH`] of them.
#[simd]
fn rows<S: Simd>(simd: S, op: Softmax, scores: &[f32], out: &mut [f32], maxima: &mut [f32]) {
    let len = op.len;
    for ((scores, out), max) in scores.chunks(len).zip(out.chunks_mut(len)).zip(&mut *maxima) {
        let largest = largest(simd, scores);
        update_row(out, scores, |_, score| score - largest);
        *max = largest;
    }
    exponentiate(simd, out);
    for ((scores, out), &max) in scores.chunks(len).zip(out.chunks_mut(len)).zip(&*maxima) {
        let sum = total(out);
        if op.gives_logarithm {
            let log_sum = sum.ln() as f32;
            update_row(out, scores, |_, score| score - max - log_sum);
        } else {
            update_row(out, scores, |term, _| term / sum as f32);
        }
    }
}

/// Strided distributions, side by side in the lanes. Several slabs hold at most [`BATCH`] in all,
/// and a single one with more is cut into strips of that many columns.
#[simd]
fn columns<S: Simd>(
    simd: S,
    op: Softmax,
    scores: &[f32],
    out: &mut [f32],
    maxima: &mut [f32],
    sums: &mut [f64],
) {
    let (inner, slab) = (op.inner, op.len * op.inner);
    for first in (0..inner).step_by(BATCH) {
        let width = BATCH.min(inner - first);
        // Where each row of a slab's strip starts.
        let starts = |index: usize| (0..op.len).map(move |row| index * slab + row * inner + first);
        let slabs = out.len() / slab;

        for (index, maxima) in maxima.chunks_exact_mut(width).take(slabs).enumerate() {
            maxima.fill(f32::NEG_INFINITY);
            for at in starts(index) {
                update_row(maxima, &scores[at..], larger);
            }
            for at in starts(index) {
                subtract(&scores[at..], maxima, &mut out[at..][..width]);
            }
        }
        if width == inner {
            exponentiate(simd, out);
        } else {
            starts(0).for_each(|at| exponentiate(simd, &mut out[at..][..width]));
        }
        for (index, maxima) in maxima.chunks_exact(width).take(slabs).enumerate() {
            let sums = &mut sums[..width];
            sums.fill(0.0);
            for at in starts(index) {
                update_row(sums, &out[at..], |sum, term| sum + f64::from(term));
            }
            if op.gives_logarithm {
                sums.iter_mut().for_each(|sum| *sum = sum.ln());
            }
            for at in starts(index) {
                let out = &mut out[at..][..width];
                if op.gives_logarithm {
                    subtract(&scores[at..], maxima, out);
                    update_row(out, sums, |shifted, log_sum| shifted - log_sum as f32);
                } else {
                    update_row(out, sums, |term, sum| term / sum as f32);
                }
            }
        }
    }
}

#[inline(always)]
fn subtract(scores: &[f32], maxima: &[f32], out: &mut [f32]) {
    update_row(out, scores, |_, score| score);
    update_row(out, maxima, |score, max| score - max);
}

/// What this makes of NaN does not matter, since that score's exponential spoils the sum anyway.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn largest<S: Simd>(simd: S, scores: &[f32]) -> f32 {
    let Some(last) = scores.last_chunk::<LANES>() else {
        return scores.iter().copied().fold(f32::NEG_INFINITY, larger);
    };
    // The last block overlaps the one before it, which spares a scalar tail.
    let mut lanes = f32x16::from_slice(simd, last);
    for block in scores.as_chunks::<LANES>().0 {
        lanes = lanes.max(f32x16::from_slice(simd, block));
    }
    lanes.reduce_max()
}

#[inline(always)]
fn total(terms: &[f32]) -> f64 {
    let (blocks, tail) = terms.as_chunks::<LANES>();
    let mut sum = 0.0;
    if !blocks.is_empty() {
        let mut lanes = [0.0; LANES];
        for block in blocks {
            keep_loop_scalar();
            lanes.iter_mut().zip(block).for_each(|(lane, &term)| *lane += f64::from(term));
        }
        // Otherwise the compiler cuts the lanes into narrow pieces, to suit what follows.
        let mut lanes = black_box(lanes);
        for half in [8, 4, 2, 1] {
            (0..half).for_each(|lane| lanes[lane] += lanes[lane + half]);
        }
        sum = lanes[0];
    }
    tail.iter().fold(sum, |sum, &term| sum + f64::from(term))
}

/// Not inlined, so that its callers share one copy of the formula.
#[inline(never)]
fn exponentiate<S: Simd>(simd: S, values: &mut [f32]) {
    simd.vectorize(
        #[inline(always)]
        || {
            Quad::map_in_place(
                simd,
                values,
                // Masked scores are common, and a product that underflows is very slow on Intel CPUs.
                #[inline(always)]
                |x| x.if_below(VANISHES, 0.0, Formulas::exp(x.if_below(VANISHES, 0.0, x))),
            );
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    fn reference(op: Softmax, scores: &[f32]) -> Vec<f32> {
        let mut out = scores.to_vec();
        for slab in out.chunks_mut(op.len * op.inner) {
            for column in 0..op.inner {
                let scores = slab[column..].iter().step_by(op.inner);
                let max = scores.clone().copied().fold(f32::NEG_INFINITY, f32::max);
                // The difference is rounded to float32, as it is in the kernel.
                let sum: f64 = scores.map(|score| f64::from(score - max).exp()).sum();
                for value in slab[column..].iter_mut().step_by(op.inner) {
                    let x = f64::from(*value - max);
                    *value = if op.gives_logarithm { x - sum.ln() } else { x.exp() / sum } as f32;
                }
            }
        }
        out
    }

    fn assert_matches_reference(len: usize, inner: usize, scores: &[f32]) {
        for gives_logarithm in [false, true] {
            let op = Softmax { len, inner, gives_logarithm };
            let expected = reference(op, scores);
            // An error in the sum moves its logarithm by as much, however small that is.
            let floor = if gives_logarithm { f32::EPSILON } else { 2.0 * f32::from_bits(1) };
            for isa in Isa::supported() {
                let mut actual = vec![7.0; scores.len()];
                op.run(isa, scores, &mut actual);
                for (at, (&y, &expected)) in actual.iter().zip(&expected).enumerate() {
                    let is_same = y == expected || (y.is_nan() && expected.is_nan());
                    let is_close = expected.is_finite()
                        && (y - expected).abs() <= 3.0 * f32::EPSILON * expected.abs() + floor;
                    assert!(is_same || is_close, "{isa:?}, {op:?}: [{at}] is {y}, not {expected}");
                }
            }
        }
    }

    fn draw(count: usize, scale: f32) -> Vec<f32> {
        let mut random = Random(count as u64);
        (0..count).map(|_| scale * random.float()).collect()
    }

    #[test]
    fn every_level_matches_the_reference() {
        for len in [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130] {
            for inner in [1, 2, 15, 16, 17] {
                assert_matches_reference(len, inner, &draw(3 * len * inner, 8.0));
            }
        }
        // Several tiles, and several strips.
        for (outer, len, inner) in [(BATCH + 1, 3, 1), (5, TILE / 2 + 1, 1), (100, 2, 3)] {
            assert_matches_reference(len, inner, &draw(outer * len * inner, 8.0));
        }
        for inner in [BATCH - 1, BATCH, BATCH + 1, 2 * BATCH + 5] {
            assert_matches_reference(3, inner, &draw(2 * 3 * inner, 8.0));
        }
    }

    #[test]
    fn long_sums_and_tiny_probabilities_stay_accurate() {
        for inner in [1, 2] {
            assert_matches_reference(100_003, inner, &draw(100_003 * inner, 0.5));
            assert_matches_reference(500, inner, &draw(500 * inner, 60.0));
        }
    }

    #[test]
    fn a_special_score_affects_only_its_own_distribution() {
        for (len, inner) in [(1, 1), (3, 1), (16, 1), (37, 1), (3, 2), (2, 19)] {
            let slab = len * inner;
            for special in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN] {
                let mut scores = draw(3 * slab, 8.0);
                for at in slab..2 * slab {
                    let ordinary = std::mem::replace(&mut scores[at], special);
                    assert_matches_reference(len, inner, &scores);
                    scores[at] = ordinary;
                }
                scores[slab..2 * slab].iter_mut().step_by(inner).for_each(|x| *x = special);
                assert_matches_reference(len, inner, &scores);
            }
        }
    }

    #[test]
    fn a_result_depends_on_neither_its_position_nor_the_vector_width() {
        for (len, inner) in [(5, 1), (83, 1), (7, 3), (2, BATCH + 9)] {
            let (op, slab) = (Softmax { len, inner, gives_logarithm: false }, len * inner);
            let scores = draw(30 * slab, 8.0);
            let mut by_exponentials = std::collections::HashMap::new();
            for isa in Isa::supported() {
                let [mut whole, mut parts, mut powers] = [(); 3].map(|()| scores.clone());
                op.run(isa, &scores, &mut whole);
                for (scores, out) in scores.chunks(slab).zip(parts.chunks_mut(slab)) {
                    op.run(isa, scores, out);
                }
                assert_eq!(whole, parts, "{isa:?}, {op:?}");
                // Levels that agree on `exp` must agree here too.
                crate::exp(isa, &scores, &mut powers);
                let bits: Vec<u32> = bytemuck::cast_vec(powers);
                assert_eq!(*by_exponentials.entry(bits).or_insert(whole), parts, "{isa:?}, {op:?}");
            }
        }
    }

    #[test]
    fn empty_axes_are_harmless() {
        for (len, inner) in [(0, 1), (3, 0), (3, 2)] {
            Softmax { len, inner, gives_logarithm: false }.run(Isa::supported()[0], &[], &mut []);
        }
    }
}
