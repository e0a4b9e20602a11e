//! From scores to the numerators of their softmax.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::mix::Total;
use super::panels::load_padded;
use crate::cpu::Isa;
use crate::simd::{LANES, Line, Target, Task, Vector, dispatch, exp2};

/// One head of one token.
#[derive(Clone, Debug)]
pub struct Query<'a> {
    /// Starts with its channels.
    pub channels: &'a [f32],
    /// The keys that it attends to.
    pub seen: Range<usize>,
    /// Starts with a term to add to each key's score, from key 0 on.
    pub bias: Option<&'a [f32]>,
    /// Likewise has 1 for each key whose bias replaces its score, whatever that is, and 0 for the others.
    pub filled: Option<&'a [f32]>,
}

/// Replaces each query's row of `scores`, which starts at `first_key`, by `exp(score * scale + bias -
/// max)`, or by 0 for a key that it does not see. NaN or +∞ makes its total NaN.
pub(super) fn exponentiate(
    isa: Isa,
    queries: &[Query],
    (first_key, scale): (usize, f32),
    scores: &mut [Line],
    totals: &mut [Total],
) {
    dispatch(isa, Exponentiate { queries, first_key, scale, scores, totals });
}

struct Exponentiate<'a> {
    queries: &'a [Query<'a>],
    first_key: usize,
    scale: f32,
    scores: &'a mut [Line],
    totals: &'a mut [Total],
}

impl Task for Exponentiate<'_> {
    type Output = ();

    fn run<T: Target>(self, target: T) {
        let Self { queries, first_key, scale, scores, totals } = self;
        let vectors = scores.len() / queries.len();
        target.vectorize(
            #[inline(always)]
            || {
                // The rows of each loop are independent, which hides the latency of their reductions.
                let rows = scores.chunks_exact_mut(vectors).zip(&mut *totals);
                for ((row, total), query) in rows.zip(queries) {
                    total.max = scale_and_mask(target, query, first_key, scale, row);
                }
                for (row, total) in scores.chunks_exact_mut(vectors).zip(totals) {
                    let max = if total.max == f32::NEG_INFINITY { 0.0 } else { total.max };
                    let mut sums = target.zero();
                    for line in row {
                        let exponent = target.load(line).sub_f32(target.splat(max));
                        let powers = exp2(target, exponent.mul_f32(target.splat(LOG2_E)));
                        (*line, sums) = (powers.cast(), sums.add_f32(powers));
                    }
                    total.sum = sums.fold_f32(|a, b| a + b);
                }
            },
        );
    }
}

/// Makes each score final, which is -∞ for a key that is not seen, and gives the largest.
#[inline(always)]
fn scale_and_mask<T: Target>(
    target: T,
    Query { seen, bias, filled, .. }: &Query,
    first_key: usize,
    scale: f32,
    row: &mut [Line],
) -> f32 {
    let hidden = target.splat(f32::NEG_INFINITY);
    let mut largest = hidden;
    for (index, line) in row.iter_mut().enumerate() {
        let key = first_key + index * LANES;
        let mut scores = target.load(line).mul_f32(target.splat(scale));
        if let Some(filled) = filled.filter(|_| key < seen.end) {
            // The mask is -1 + 1 = 0 where a score is filled, which clears even NaN.
            let flags = load_padded(target, &filled[key..]);
            scores = scores.and(target.splat(-1).count_if_reached(flags, target.splat(1f32)));
        }
        if let Some(bias) = bias.filter(|_| key < seen.end) {
            scores = scores.add_f32(load_padded(target, &bias[key..]));
        }
        if key < seen.start {
            scores = first_lanes(target, seen.start - key).select_by_top_bit(hidden, scores);
        }
        if key + LANES > seen.end {
            scores =
                first_lanes(target, seen.end.saturating_sub(key)).select_by_top_bit(scores, hidden);
        }
        (*line, largest) = (scores.cast(), largest.at_least_f32(scores));
    }
    // What this makes of NaN does not matter, since that score spoils the sum anyway.
    largest.fold_f32(|a, b| if a > b { a } else { b })
}

/// All ones in the first `count` lanes, and zeros in any others.
#[inline(always)]
fn first_lanes<T: Target>(target: T, count: usize) -> T::Vector {
    static MASKS: [[u32; LANES]; 2] = [[u32::MAX; LANES], [0; LANES]];
    let lanes = &MASKS.as_flattened()[LANES - count.min(LANES)..];
    target.load(lanes.first_chunk::<LANES>().expect("a whole vector of zeros follows"))
}
