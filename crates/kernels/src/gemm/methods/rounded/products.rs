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
        unrolled!(row in 0..MR => { sums[row] = [target.splat(starts[row]); NR] });
        add_half::<S, MR, NR, false>(target, &mut sums, inputs, &weights[0], 0);
    } else {
        add_half::<S, MR, NR, true>(target, &mut sums, inputs, &weights[0], 0);
    }
    let mut inputs = inputs;
    inputs.iter_mut().for_each(|inputs| *inputs = &inputs[..halves * HALF_COLUMNS]);
    let mut next = 1;
    // With dot products a half is so short that the loop's own instructions would take a tenth of it.
    while S::IS_DOT && next + 1 < halves {
        add_half::<S, MR, NR, false>(target, &mut sums, inputs, &weights[next], next);
        add_half::<S, MR, NR, false>(target, &mut sums, inputs, &weights[next + 1], next + 1);
        next += 2;
    }
    for (half, weights) in (next..).zip(&weights[next..halves]) {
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
    // In a function this large, the compiler would leave an iterator's `zip` as a call.
    unrolled!(row in 0..MR => { rows[row] = half_of(inputs[row], half) });
    // Taking no more quads at once than must be leaves the most registers for the sums.
    if const { S::TAKES_PAIRS } {
        unrolled!(pair in 0..HALF / 2 => {
            let own = [target.load_each(&weights[2 * pair]), target.load_each(&weights[2 * pair + 1])];
            for (sums, row) in sums.iter_mut().zip(rows) {
                for (strip, sums) in sums.iter_mut().enumerate() {
                    let quads = [(row[2 * pair], own[0][strip]), (row[2 * pair + 1], own[1][strip])];
                    let before = (!IS_FIRST || pair > 0).then_some(*sums);
                    *sums = S::add(target, Unsigned::Weights, before, quads).pinned();
                }
            }
        });
        return;
    }
    // Reading from a copy makes the compiler load a row's four quads once, into one register.
    let mut copies = [[[0; 4]; HALF]; MR];
    if const { S::DOTS_BY_LANE } {
        unrolled!(row in 0..MR => { copies[row] = *rows[row] });
        rows = copies.each_ref();
    }
    unrolled!(quad in 0..HALF => {
        let own = target.load_each(&weights[quad]);
        for (sums, row) in sums.iter_mut().zip(rows) {
            let inputs = row[quad];
            for (sums, own) in sums.iter_mut().zip(own) {
                let before = (!IS_FIRST || quad > 0).then_some(*sums);
                *sums = match S::DOTS_BY_LANE {
                    true => S::add_quad(target, before, (row, quad), own),
                    false => S::add(target, Unsigned::Weights, before, [(inputs, own)]),
                }
                .pinned();
            }
        }
    });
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
        add_row_half::<S, BITS, N>(target, &mut sums, inputs, weights, index * halves + half);
    }
    sums
}

/// Adds the products of one `half` of `N` strips with the first of some `inputs`.
#[inline(always)]
pub(super) fn add_row_half<S: ByteSums, const BITS: usize, const N: usize>(
    target: S::Target,
    sums: &mut [Lanes<S>; N],
    inputs: &[u8],
    weights: &Bytes<S::Target, BITS, N>,
    half: usize,
) {
    let inputs = half_of(inputs, 0);
    // As in `add_half`, a copy stays in one register.
    let copy = *inputs;
    weights.half(
        half,
        #[inline(always)]
        |strip, quads| {
            // Each half has sums of its own, so that it need not wait for the last.
            let mut own = None;
            unrolled!(pair in 0..HALF / 2 => {
                let [a, b] = quads.pair(2 * pair);
                own = Some(if const { S::DOTS_BY_LANE } {
                    let first = S::add_quad(target, own, (&copy, 2 * pair), a);
                    S::add_quad(target, Some(first), (&copy, 2 * pair + 1), b)
                } else {
                    S::add(target, Unsigned::Weights, own, [(inputs[2 * pair], a), (inputs[2 * pair + 1], b)])
                });
            });
            sums[strip] = S::merge(sums[strip], own.unwrap_or(target.zero())).pinned();
        },
    );
}
