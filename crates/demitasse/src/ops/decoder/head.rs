//! Some queries against the keys and the values of one head.

use std::ops::Range;

use demitasse_kernels::{FilterShape, Isa, Poll};

use crate::ops::layers::Packed;

/// The queries whose scores exist at once.
pub(super) const ROWS: usize = 48;

/// For fewer queries than this, packing the keys takes longer than it saves.
pub(super) const MIN_PACKED_ROWS: usize = 9;

/// The running sums of a dot product.
const LANES: usize = 16;

/// Keys and values, with a row of `width` for each token. There is at least one.
pub(super) struct Head<'a> {
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub width: usize,
}

impl<'a> Head<'a> {
    pub(super) fn tokens(&self, tokens: Range<usize>) -> Self {
        let range = tokens.start * self.width..tokens.end * self.width;
        Self { keys: &self.keys[range.clone()], values: &self.values[range], width: self.width }
    }

    /// Replaces each query by its mix of the values. `weigh` takes its index and its scores, and turns
    /// those into weights.
    pub(super) fn attend(
        &self,
        (isa, poll): (Isa, &Poll),
        packs: bool,
        queries: &mut [f32],
        mut weigh: impl FnMut(usize, &mut [f32]),
    ) {
        let (width, len) = (self.width, self.keys.len() / self.width);
        let packed = packs.then(|| {
            let keys = Packed::of(isa, FilterShape::dense(len, width), self.keys, [width, 1]);
            (keys, Packed::of(isa, FilterShape::dense(width, len), self.values, [1, width]))
        });
        let rows = if packs { ROWS.min(queries.len() / width) } else { 1 };
        let mut scores = vec![0.0; rows * len];
        for (first, queries) in (0..).step_by(rows).zip(queries.chunks_mut(rows * width)) {
            if poll.stops(rows * len * width / 8) {
                return;
            }
            let scores = &mut scores[..queries.len() / width * len];
            match &packed {
                Some((keys, _)) => keys.multiply(queries, scores, poll),
                None => self.score(isa, queries, scores),
            }
            (first..).zip(scores.chunks_mut(len)).for_each(|(row, scores)| weigh(row, scores));
            match &packed {
                Some((_, values)) => values.multiply(scores, queries, poll),
                None => self.mix(isa, scores, queries),
            }
        }
    }

    fn score(&self, isa: Isa, query: &[f32], scores: &mut [f32]) {
        let (blocks, tail) = query.as_chunks::<LANES>();
        isa.vectorize_narrow(
            #[inline(always)]
            || {
                for (score, key) in scores.iter_mut().zip(self.keys.chunks_exact(self.width)) {
                    let (mut sums, (key, rest)) = ([0.0; LANES], key.as_chunks::<LANES>());
                    for (query, key) in blocks.iter().zip(key) {
                        sums = std::array::from_fn(|lane| sums[lane] + query[lane] * key[lane]);
                    }
                    let halves: [f32; 8] = std::array::from_fn(|lane| sums[lane] + sums[lane + 8]);
                    let [a, b, c, d] = std::array::from_fn(|lane| halves[lane] + halves[lane + 4]);
                    *score =
                        tail.iter().zip(rest).fold((a + c) + (b + d), |sum, (x, y)| sum + x * y);
                }
            },
        );
    }

    fn mix(&self, isa: Isa, weights: &[f32], out: &mut [f32]) {
        isa.vectorize_narrow(
            #[inline(always)]
            || {
                let done = self.mix_blocks::<64>(weights, 0, out);
                let done = self.mix_blocks::<8>(weights, done, out);
                self.mix_blocks::<1>(weights, done, out);
            },
        );
    }

    /// Does the whole blocks of `N` channels from `first` on, and tells where they end.
    #[inline(always)]
    fn mix_blocks<const N: usize>(
        &self,
        weights: &[f32],
        mut first: usize,
        out: &mut [f32],
    ) -> usize {
        for out in out[first..].as_chunks_mut::<N>().0 {
            let mut sums = [0.0; N];
            for (weight, values) in weights.iter().zip(self.values.chunks_exact(self.width)) {
                sums.iter_mut()
                    .zip(&values[first..][..N])
                    .for_each(|(sum, value)| *sum += weight * value);
            }
            (*out, first) = (sums, first + N);
        }
        first
    }
}
