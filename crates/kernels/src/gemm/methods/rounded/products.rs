//! The exact products of some halves of units, for a tile and for one row.

use super::reader::{Bytes, HALF};
use crate::gemm::methods::byte_sums::{ByteSums, Lanes, Unsigned};
use crate::simd::{Line, Target, Vector, unrolled};

/// The inputs that meet half a unit.
type Half = [[u8; 4]; HALF];

/// The columns in half a unit.
pub(super) const HALF_COLUMNS: usize = size_of::<Half>();

#[inline(always)]
fn half_of(inputs: &[u8], half: usize) -> &Half {
    bytemuck::cast_ref(&inputs.as_chunks::<HALF_COLUMNS>().0[half])
}

/// The sums of each row's `inputs` with `NR` strips of decoded `weights`, over so many `halves`. They
/// begin from any `starts`.
#[inline(always)]
pub(super) fn sum_tile<S: ByteSums, const MR: usize, const NR: usize>(
    target: S::Target,
    inputs: [&[u8]; MR],
    weights: &[[Line; NR]],
    halves: usize,
    starts: Option<[[u8; 4]; MR]>,
) -> [[Lanes<S>; NR]; MR] {
    let (weights, mut sums) = (weights.as_chunks::<HALF>().0, [[target.zero(); NR]; MR]);
    if let Some(starts) = starts {
        sums.iter_mut().zip(starts).for_each(|(sums, start)| *sums = [target.splat(start); NR]);
        add_half::<S, MR, NR, false>(target, &mut sums, inputs, &weights[0], 0);
    } else {
        add_half::<S, MR, NR, true>(target, &mut sums, inputs, &weights[0], 0);
    }
    for (half, weights) in (1..).zip(&weights[1..halves]) {
        add_half::<S, MR, NR, false>(target, &mut sums, inputs, weights, half);
    }
    sums
}

#[inline(always)]
fn add_half<S: ByteSums, const MR: usize, const NR: usize, const IS_FIRST: bool>(
    target: S::Target,
    sums: &mut [[Lanes<S>; NR]; MR],
    inputs: [&[u8]; MR],
    weights: &[[Line; NR]; HALF],
    half: usize,
) {
    let mut rows = [half_of(inputs[0], half); MR];
    rows.iter_mut().zip(inputs).for_each(|(row, inputs)| *row = half_of(inputs, half));
    // Taking no more quads at once than must be leaves the most registers for the sums.
    macro_rules! add {
        ($($first:literal $(and $second:literal)?),*) => {$(
            let own = [target.load_each(&weights[$first]) $(, target.load_each(&weights[$second]))?];
            for (sums, row) in sums.iter_mut().zip(rows) {
                for (strip, sums) in sums.iter_mut().enumerate() {
                    let quads = [(row[$first], own[0][strip]) $(, (row[$second], own[1][strip]))?];
                    let before = if IS_FIRST && $first == 0 { None } else { Some(*sums) };
                    *sums = S::add(target, Unsigned::Weights, before, quads).pinned();
                }
            }
        )*};
    }
    if const { S::TAKES_PAIRS } {
        add!(0 and 1, 2 and 3);
    } else {
        add!(0, 1, 2, 3);
    }
}

/// The sums of one row's `inputs` with `N` strips, over the part at this `index` among parts of so many
/// `halves`. The inputs start with that part.
#[inline(always)]
pub(super) fn sum_row<S: ByteSums, const BITS: usize, const N: usize>(
    target: S::Target,
    inputs: &[u8],
    weights: &Bytes<S::Target, BITS, N>,
    index: usize,
    halves: usize,
) -> [Lanes<S>; N] {
    let mut sums = [target.zero(); N];
    for (half, inputs) in inputs.as_chunks::<HALF_COLUMNS>().0[..halves].iter().enumerate() {
        let inputs: &Half = bytemuck::cast_ref(inputs);
        weights.half(
            index * halves + half,
            #[inline(always)]
            |strip, quads| {
                // Each half has sums of its own, so that it need not wait for the last.
                let mut own = None;
                unrolled!(pair in 0..HALF / 2 => {
                    let [a, b] = quads.pair(2 * pair);
                    let quads = [(inputs[2 * pair], a), (inputs[2 * pair + 1], b)];
                    own = Some(S::add(target, Unsigned::Weights, own, quads));
                });
                sums[strip] = S::merge(sums[strip], own.unwrap_or(target.zero()));
            },
        );
    }
    sums
}
