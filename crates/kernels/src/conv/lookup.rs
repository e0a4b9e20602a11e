//! Low-bit products by table lookup.
//!
//! Four channels of a pixel, with codes `a0..a3`, define a table of 16 bytes: entry `w` is the sum
//! of the `ai` for which bit `i` of `w` is set. A filter's four 1-bit weights for those channels are
//! an index into it. So one byte shuffle and one addition do four products for each of a vector's
//! filters. For 2-bit weights, the table covers two channels, and its terms are `a0, 2·a0, a1, 2·a1`.
//!
//! An index holds digits, which count up from the least weight: `weight = least + gap · digit`.
//! With `S` the sum of the entries and `A` the sum of the window's codes, the true sum is
//! `gap · S + least · A`.

use fearless_simd::{dispatch, i32x16, prelude::*, u8x16, u8x32, u8x64, u16x32, u32x16};
use fearless_simd_macros::simd;

use super::tile::Arithmetic;
use crate::Isa;

#[derive(Clone, Copy, Debug)]
pub(super) struct Lookup {
    /// 4 or 2.
    pub weights_per_index: usize,
    least: i32,
    gap: i32,
}

impl Lookup {
    pub(super) const TABLE_BYTES: usize = 16;

    /// The method for these weights and inputs of at most `max_input`, and its largest table entry.
    /// `None` unless the weights fit four evenly spaced values, and a byte holds two entries.
    pub(super) fn new(weights: &[i8], max_input: u8) -> Option<(Self, usize)> {
        let (least, most) =
            (i32::from(weights.iter().copied().min()?), i32::from(weights.iter().copied().max()?));
        let span = (most - least).max(1);
        let top_digit = (1..=3).find(|top| {
            let allowed = [0, 1, 2, 3].map(|digit| (least + span / top * digit.min(*top)) as i8);
            let fits = |&weight: &i8| {
                allowed.iter().fold(false, |found, &value| found | (value == weight))
            };
            span % top == 0
                && weights
                    .chunks(1024)
                    .all(|chunk| chunk.iter().fold(true, |all, weight| all & fits(weight)))
        })?;
        let weights_per_index = if top_digit == 1 { 4 } else { 2 };
        let largest_entry =
            (weights_per_index * top_digit as usize * usize::from(max_input)).max(1);
        let lookup = Self { weights_per_index, least, gap: span / top_digit };
        (2 * largest_entry <= usize::from(u8::MAX)).then_some((lookup, largest_entry))
    }

    /// The digit of each weight, indexed by the weight's bits.
    pub(super) fn digits(self) -> [u8; 256] {
        std::array::from_fn(|bits| ((i32::from(bits as i8) - self.least) / self.gap) as u8)
    }

    /// The byte of a line that holds a block's `filter`. Widening splits even lanes from odd ones
    /// twice, and this order leaves the filters consecutive without a shuffle.
    pub(super) fn lane(filter: usize) -> usize {
        filter % 16 * 4 + filter / 16
    }

    /// Writes the tables of `codes`, whose length is a multiple of 16.
    pub(super) fn write_tables(self, isa: Isa, codes: &[u8], tables: &mut [u8]) {
        match self.weights_per_index {
            4 => dispatch!(isa.level, simd => write_tables::<_, 1>(simd, codes, tables)),
            _ => dispatch!(isa.level, simd => write_tables::<_, 2>(simd, codes, tables)),
        }
    }
}

/// Entry `4·h + l` of a table is the sum of two halves: the first two terms as `l` selects them,
/// and the last two as `h` does. The halves of four tables fit in 16 bytes each.
#[simd]
fn write_tables<S: Simd, const BITS: usize>(simd: S, codes: &[u8], tables: &mut [u8]) {
    let (sixteens, quartets) = (codes.as_chunks::<16>().0, tables.as_chunks_mut::<64>().0);
    for (codes, quartets) in sixteens.iter().zip(quartets.as_chunks_mut::<BITS>().0) {
        let codes = u8x32::block_splat(u8x16::load_array_ref(simd, codes));
        let odd_terms = if BITS == 1 { codes } else { codes + codes };
        for (quartet, out) in quartets.iter_mut().enumerate() {
            let mut halves = [codes; 2];
            for (half, sums) in halves.iter_mut().enumerate() {
                let channel = |byte: usize, term: usize| {
                    ((quartet * 16 + byte % 16 / 4 * 4 + half * 2 + term) / BITS) as u8
                };
                let even =
                    codes.swizzle_dyn_within_blocks(u8x32::from_fn(simd, |byte| channel(byte, 0)));
                let odd = odd_terms
                    .swizzle_dyn_within_blocks(u8x32::from_fn(simd, |byte| channel(byte, 1)));
                let selected =
                    |byte: usize, term: usize| if byte >> term & 1 == 1 { u8::MAX } else { 0 };
                *sums = (even & u8x32::from_fn(simd, |byte| selected(byte, 0)))
                    + (odd & u8x32::from_fn(simd, |byte| selected(byte, 1)));
            }
            for (pair, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                let table = |byte: usize| (pair * 2 + byte / 16) * 4;
                let low = halves[0].swizzle_dyn_within_blocks(u8x32::from_fn(simd, |byte| {
                    (table(byte) + byte % 4) as u8
                }));
                let high = halves[1].swizzle_dyn_within_blocks(u8x32::from_fn(simd, |byte| {
                    (table(byte) + byte % 16 / 4) as u8
                }));
                (low + high).store_array(out);
            }
        }
    }
}

impl Arithmetic for Lookup {
    type Input = [u8; Self::TABLE_BYTES];
    /// The narrow sums added up as pairs of bytes, and their odd bytes alone. The first wraps, but
    /// subtracting the second from it, shifted, leaves the even bytes' sums.
    type Wide<S: Simd> = [u16x32<S>; 2];
    const BLOCK: usize = 64;
    const WIDENS_OFTEN: bool = true;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> Self::Wide<S> {
        [u16x32::splat(simd, 0); 2]
    }

    #[inline(always)]
    fn step<S: Simd>(narrow: u8x64<S>, table: &Self::Input, indices: u8x64<S>) -> u8x64<S> {
        narrow
            + u8x64::block_splat(u8x16::load_array_ref(narrow.simd, table))
                .swizzle_dyn_within_blocks(indices)
    }

    #[inline(always)]
    fn widen<S: Simd>([pairs, odd]: Self::Wide<S>, narrow: u8x64<S>) -> Self::Wide<S> {
        let narrow: u16x32<S> = narrow.bitcast();
        [pairs + narrow, odd + (narrow >> 8)]
    }

    #[inline(always)]
    fn sums<S: Simd>(self, [pairs, odd]: Self::Wide<S>, index: usize) -> i32x16<S> {
        let words: u32x16<S> =
            if index.is_multiple_of(2) { pairs - (odd << 8) } else { odd }.bitcast();
        let sums = if index < 2 { words & 0xffff } else { words >> 16 };
        sums.cast_signed() * self.gap
    }

    #[inline(always)]
    fn window_term(self, window_sums: &[i32], corner: usize) -> i32 {
        self.least * window_sums[corner]
    }
}
