//! A few keys at a time, in one type.
//!
//! The loop over rows waits for memory, and the fewer instructions it has, the more rows the CPU
//! has in flight. Through a window it needs no test for the keys' type or their end.

use std::ops::Range;

use crate::bags::Bags;
use crate::indices::{Keys, position};
use crate::prefetch::prefetch;

/// How many keys ahead a row is asked for.
const AHEAD: usize = 16;

/// The same for a row's first line. Asking for it also looks up the row's page, which would otherwise
/// hold up the requests for the other lines.
pub(super) const FAR_AHEAD: usize = 2 * AHEAD;

/// The most keys in a view.
const LEN: usize = 128;

pub(super) struct Window<'a> {
    bags: Bags<'a, f32>,
    /// The positions of the keys that can be viewed. [`FAR_AHEAD`] more follow them.
    held: Range<usize>,
    keys: [usize; LEN + FAR_AHEAD],
}

impl<'a> Window<'a> {
    #[inline]
    pub(super) fn new(bags: Bags<'a, f32>) -> Self {
        Self { bags, held: 0..0, keys: [0; _] }
    }

    /// The first keys at some `positions`, and their weights. The keys come three times: as they are,
    /// shifted by [`AHEAD`] places, and shifted by [`FAR_AHEAD`].
    #[inline(always)]
    pub(super) fn view(&mut self, positions: Range<usize>) -> ([&[usize]; 3], &[f32]) {
        let (start, len) = (positions.start, positions.len().min(LEN));
        if start < self.held.start || start + len > self.held.end {
            self.move_to(start);
        }
        let keys = &self.keys[start - self.held.start..][..len + FAR_AHEAD];
        let weights = self.bags.weights.map_or(&[1.0; LEN][..], |weights| &weights[start..]);
        ([&keys[..len], &keys[AHEAD..][..len], &keys[FAR_AHEAD..]], &weights[..len])
    }

    /// Past the last bag, the keys are stale. They are only prefetched.
    #[inline(never)]
    fn move_to(&mut self, start: usize) {
        fn copy<K: Copy + Into<i64>>(keys: &[K], out: &mut [usize]) {
            out.iter_mut().zip(keys).for_each(|(out, &key)| *out = position(key));
            (LEN + FAR_AHEAD..2 * LEN + FAR_AHEAD)
                .step_by(64 / size_of::<K>())
                .for_each(|at| prefetch(keys, at));
        }

        match self.bags.keys.part(start, self.bags.span().end - start) {
            Keys::I32(keys) => copy(keys, &mut self.keys),
            Keys::I64(keys) => copy(keys, &mut self.keys),
        }
        self.held = start..start + LEN;
    }
}
