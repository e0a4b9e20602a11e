//! One row of the product against many panels.
//!
//! Such a row reads each weight once, so it waits for memory. Several streams are read about 1.5 times as
//! fast as one, so a few panels are read side by side.

use super::tile::Steps;
use crate::quant::strip::prefetch_after;
use crate::simd::{Line, Target, Vector, unrolled};

/// The most panels that are read together.
const STREAMS: usize = 4;

pub(crate) struct LoneRow<'a> {
    /// The packed input, from the row's window on.
    pub input: &'a [u8],
    pub steps: &'a Steps,
    /// Those of all the panels, of which there is at least one.
    pub weights: &'a [Line],
    /// What each filter's sum starts from, and then that sum.
    pub sums: &'a mut [Line],
}

impl LoneRow<'_> {
    /// For a kernel whose step is `add(sums, input, weights)`, on each of `NR` vectors of filters.
    #[inline(always)]
    pub(crate) fn sum<T: Target, const NR: usize>(
        self,
        target: T,
        add: impl Fn(T::Vector, [u8; 4], T::Vector) -> T::Vector,
    ) {
        let Self { input, steps, weights, sums } = self;
        let (offsets, weights) = (steps.offsets(), weights.as_chunks::<NR>().0);
        let streams = const { if T::Vector::REGISTERS >= 2 * STREAMS * NR { STREAMS } else { 2 } };
        target.vectorize(
            #[inline(always)]
            move || {
                for (turn, stored) in sums.as_chunks_mut::<NR>().0.chunks_mut(streams).enumerate() {
                    let (mut panels, mut sums) = ([weights; STREAMS], [[target.zero(); NR]; STREAMS]);
                    unrolled!(at in 0..STREAMS => {
                        // If panels run out, the last is read twice.
                        let own = at.min(stored.len() - 1);
                        panels[at] = &weights[(turn * streams + own) * offsets.len()..][..offsets.len()];
                        sums[at] = target.load_each(&stored[own]);
                    });
                    for (step, &offset) in offsets.iter().enumerate() {
                        let input = *input[offset..].first_chunk().expect("a step has its input");
                        unrolled!(at in 0..STREAMS => {
                            if at < streams {
                                prefetch_after::<T>(&panels[at][step]);
                                for (sums, weights) in sums[at].iter_mut().zip(&panels[at][step]) {
                                    *sums = add(*sums, input, target.load(weights));
                                }
                            }
                        });
                    }
                    unrolled!(at in 0..STREAMS => {
                        if let Some(stored) = stored.get_mut(at) {
                            stored.iter_mut().zip(sums[at]).for_each(|(stored, sums)| *stored = sums.cast());
                        }
                    });
                }
            },
        );
    }
}
