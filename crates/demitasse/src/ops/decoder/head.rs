//! Some queries against the keys and the values of one head.

use std::ops::Range;

use demitasse_kernels::{FilterShape, Isa, Poll, dot_rows, sum_rows};

use crate::ops::layers::Packed;

/// The queries whose scores exist at once.
pub(super) const ROWS: usize = 48;

/// For fewer queries than this, packing the keys takes longer than it saves.
pub(super) const MIN_PACKED_ROWS: usize = 9;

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
                None => dot_rows(isa, queries, self.keys, scores),
            }
            (first..).zip(scores.chunks_mut(len)).for_each(|(row, scores)| weigh(row, scores));
            match &packed {
                Some((_, values)) => values.multiply(scores, queries, poll),
                None => sum_rows(isa, scores, self.values, queries),
            }
        }
    }
}
