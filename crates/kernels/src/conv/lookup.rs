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

use fearless_simd::{dispatch, i16x32, i32x16, prelude::*, u8x16, u8x32, u8x64, u16x32, u32x8};
use fearless_simd_macros::simd;

use super::arithmetic::{Arithmetic, add};
use crate::Isa;

#[derive(Clone, Copy, Debug)]
pub(super) struct Lookup {
    /// 4 or 2.
    pub weights_per_index: usize,
    pub least: i32,
    gap: i32,
    pub top_digit: usize,
}

impl Lookup {
    pub(super) const TABLE_BYTES: usize = 16;
    pub(super) const CODES_AT_ONCE: usize = 32;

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
        let (gap, top_digit) = (span / top_digit, top_digit as usize);
        let largest_entry = (weights_per_index * top_digit * usize::from(max_input)).max(1);
        let lookup = Self { weights_per_index, least, gap, top_digit };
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

    /// Writes the tables of `codes`, whose length is a multiple of [`Self::CODES_AT_ONCE`].
    pub(super) fn write_tables(self, isa: Isa, codes: &[u8], tables: &mut [u8]) {
        match self.weights_per_index {
            4 => dispatch!(isa.level, simd => write_tables::<_, 1>(simd, codes, tables)),
            _ => dispatch!(isa.level, simd => write_tables::<_, 2>(simd, codes, tables)),
        }
    }
}

/// Entry `4·h + l` of a table is the sum of two halves: the first two terms as `l` selects them,
/// and the last two as `h` does. A half takes four bytes, so a vector has those of eight tables: the
/// even tables' in its first 16 bytes and the odd ones' in its last, which is where they are stored from.
#[simd]
fn write_tables<S: Simd, const BITS: usize>(simd: S, codes: &[u8], tables: &mut [u8]) {
    // Within 16 bytes, each byte's word and its place in that word.
    let word = u8x32::from_fn(simd, |byte| (byte % 16 / 4) as u8);
    let place = u8x32::from_fn(simd, |byte| (byte % 4) as u8);
    let has_even_term = u8x32::from_fn(simd, |byte| [0, 255, 0, 255][byte % 4]);
    let has_odd_term = u8x32::from_fn(simd, |byte| [0, 0, 255, 255][byte % 4]);
    let table = |byte: usize| byte % 16 / 4 * 2 + byte / 16;
    let channel = u8x32::from_fn(simd, |byte| ((table(byte) * 4 + byte % 4) / BITS) as u8);

    let octets = tables.as_chunks_mut::<{ 8 * Lookup::TABLE_BYTES }>().0;
    for (codes, out) in codes.chunks_exact(32 / BITS).zip(octets) {
        // A table's four terms go in the word where its halves will be.
        let (even_terms, odd_terms) = if BITS == 1 {
            let words: u32x8<S> = u8x32::from_slice(simd, codes).bitcast();
            let terms: u8x32<S> = u32x8::from_fn(simd, |word| words[table(4 * word)]).bitcast();
            (terms, terms)
        } else {
            let terms = u8x32::block_splat(u8x16::from_slice(simd, codes))
                .swizzle_dyn_within_blocks(channel);
            (terms, terms + terms)
        };
        let mut halves = [even_terms; 2];
        for (sums, first_term) in halves.iter_mut().zip([0, 2]) {
            let even = word * 4 + first_term;
            *sums = (even_terms.swizzle_dyn_within_blocks(even) & has_even_term)
                + (odd_terms.swizzle_dyn_within_blocks(even + 1) & has_odd_term);
        }
        for (out, start) in out.as_chunks_mut::<32>().0.iter_mut().zip([0, 4, 8, 12]) {
            let entries = halves[0].swizzle_dyn_within_blocks(place + start)
                + halves[1].swizzle_dyn_within_blocks(word + start);
            entries.store_array(out);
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
    const HAS_WINDOW_TERM: bool = true;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> Self::Wide<S> {
        [u16x32::splat(simd, 0); 2]
    }

    #[inline(always)]
    fn step<S: Simd>(narrow: u8x64<S>, table: &Self::Input, indices: u8x64<S>) -> u8x64<S> {
        let table = u8x64::block_splat(u8x16::load_array_ref(narrow.simd, table));
        add(narrow, table.swizzle_dyn_within_blocks(indices))
    }

    #[inline(always)]
    fn widen<S: Simd>([pairs, odd]: Self::Wide<S>, narrow: u8x64<S>) -> Self::Wide<S> {
        let narrow: u16x32<S> = narrow.bitcast();
        [pairs + narrow, odd + (narrow >> 8)]
    }

    #[inline(always)]
    fn sums<S: Simd>(self, [pairs, odd]: Self::Wide<S>, index: usize) -> i32x16<S> {
        let words: i16x32<S> =
            if index.is_multiple_of(2) { pairs - (odd << 8) } else { odd }.bitcast();
        // One product picks every other word and scales it.
        let factors = i32x16::splat(words.simd, self.gap << (index / 2 * 16));
        words.pairwise_dot_product(factors.bitcast::<i16x32<S>>())
    }
}
