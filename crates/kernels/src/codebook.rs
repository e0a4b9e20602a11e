//! Looking codes up in a codebook, and summing values by code.
//!
//! Entries are moved as words, so every bit of a float survives. Every code must be in range.

use std::ops::Add;

use fearless_simd::{dispatch, f64x2, prelude::*, u8x16, u16x8};
use fearless_simd_macros::simd;

use crate::indices::position;
use crate::stream::{LINE, map_lines};
use crate::{Codes, Isa, Stores, prefetch};

/// The entries that one byte shuffle can choose from.
const SHUFFLE_ENTRIES: usize = 16;

/// The tables of sums that take turns, so that a run of equal codes does not wait for its own stores.
const TABLES: usize = 4;

/// A sum for each byte, and padding that keeps the tables from lying a multiple of 4 KiB apart,
/// where the CPU would mistake one's loads for the other's stores.
const TABLE_LEN: usize = 256 + 8;

/// The codes that are summed in one step. Their values fill a cache line.
const BLOCK: usize = 16;

/// How many values ahead of their use they are prefetched.
const AHEAD: usize = 512;

/// Below this many codes, clearing the tables of pairs costs more than they save.
const FEW_PAIRS: usize = 1 << 13;

/// Below this many codes, setting up a table costs more than it saves.
const FEW_CODES: usize = 256;

/// Sets `out[i] = book[codes[i]]`.
pub fn decode(isa: Isa, book: &[u32], codes: Codes, out: &mut [u32], stores: Stores) {
    match codes {
        Codes::U8(codes) if codes.len() < FEW_CODES => look_up(book, codes, out, stores),
        // SSE2 has no byte shuffle.
        Codes::U8(codes) if book.len() <= SHUFFLE_ENTRIES && isa.name() != "sse2" => {
            dispatch!(isa.level, simd => shuffle(simd, &padded(book), codes, out, stores));
        }
        // No byte is out of this table's bounds, so the checks compile away.
        Codes::U8(codes) => look_up(&padded::<256>(book), codes, out, stores),
        Codes::U16(codes) => look_up(book, codes, out, stores),
        Codes::I32(codes) => look_up(book, codes, out, stores),
    }
}

fn padded<const N: usize>(book: &[u32]) -> [u32; N] {
    std::array::from_fn(|code| book.get(code).copied().unwrap_or(0))
}

#[inline(always)]
fn look_up<C: Copy + Into<i64>>(book: &[u32], codes: &[C], out: &mut [u32], stores: Stores) {
    let entry = |code: C| book[position(code)];
    map_lines(
        codes,
        out,
        stores,
        entry,
        #[inline(always)]
        |codes| {
            let mut line = [0; LINE];
            for (word, &code) in line.iter_mut().zip(codes) {
                *word = entry(code);
            }
            line
        },
    );
}

/// Keeps the codebook in four registers, one for each byte of an entry. Four shuffles look up a
/// line's codes, and two rounds of interleaving put each entry's bytes together again.
#[simd]
fn shuffle<S: Simd>(
    simd: S,
    book: &[u32; SHUFFLE_ENTRIES],
    codes: &[u8],
    out: &mut [u32],
    stores: Stores,
) {
    let [plane0, plane1, plane2, plane3] = [0, 1, 2, 3]
        .map(|byte| u8x16::from_slice(simd, &book.map(|entry| entry.to_ne_bytes()[byte])));
    map_lines(
        codes,
        out,
        stores,
        |code| book[usize::from(code)],
        #[inline(always)]
        |codes| {
            let codes = u8x16::from_slice(simd, codes);
            let (byte0, byte1) = (plane0.swizzle_dyn(codes), plane1.swizzle_dyn(codes));
            let (byte2, byte3) = (plane2.swizzle_dyn(codes), plane3.swizzle_dyn(codes));
            let halves: [(u16x8<S>, u16x8<S>); 2] = [
                (byte0.zip_low(byte1).bitcast(), byte2.zip_low(byte3).bitcast()),
                (byte0.zip_high(byte1).bitcast(), byte2.zip_high(byte3).bitcast()),
            ];
            let mut line = [[[0u16; 8]; 2]; 2];
            for ([first, second], (low, high)) in line.iter_mut().zip(halves) {
                low.zip_low(high).store_slice(first);
                low.zip_high(high).store_slice(second);
            }
            bytemuck::cast(line)
        },
    );
}

/// Adds `values[i]` to `sums[codes[i]]`, in an order that depends only on the type of the codes and
/// on the lengths.
pub fn sum_by_code(isa: Isa, codes: Codes, values: &[f32], sums: &mut [f64]) {
    match codes {
        Codes::U8(codes) if codes.len() < FEW_CODES => sum_in_order(codes, values, sums),
        Codes::U8(codes) => {
            assert_eq!(codes.len(), values.len());
            let ((codes, last_codes), (values, last)) = (codes.as_chunks(), values.as_chunks());
            if sums.len() <= 16 && codes.len() * BLOCK >= FEW_PAIRS {
                dispatch!(isa.level, simd => sum_pairs(simd, codes, values, sums));
            } else {
                isa.vectorize(
                    #[inline(always)]
                    || sum_bytes(codes, values, sums),
                );
            }
            sum_in_order(last_codes, last, sums);
        }
        Codes::U16(codes) => sum_in_order(codes, values, sums),
        Codes::I32(codes) => sum_in_order(codes, values, sums),
    }
}

fn sum_in_order<C: Copy + Into<i64>>(codes: &[C], values: &[f32], sums: &mut [f64]) {
    assert_eq!(codes.len(), values.len());
    for (&code, &value) in codes.iter().zip(values) {
        sums[position(code)] += f64::from(value);
    }
}

#[inline(always)]
fn sum_bytes(codes: &[[u8; BLOCK]], values: &[[f32; BLOCK]], sums: &mut [f64]) {
    let mut tables = [[0.0; TABLE_LEN]; TABLES];
    for (codes, values) in codes.iter().zip(values) {
        prefetch(values, AHEAD);
        prefetch(codes, AHEAD);
        for (&codes, values) in codes.as_chunks().0.iter().zip(values.as_chunks().0) {
            add_to_each(&mut tables, codes, values.map(f64::from));
        }
    }
    for table in &tables {
        sums.iter_mut().zip(table).for_each(|(sum, part)| *sum += part);
    }
}

/// Adds one term to each table. All of the loads come first, so that none waits for a store's address.
#[inline(always)]
fn add_to_each<T: Copy + Add<Output = T>>(
    tables: &mut [[T; TABLE_LEN]; TABLES],
    codes: [u8; TABLES],
    mut terms: [T; TABLES],
) {
    for table in 0..TABLES {
        terms[table] = tables[table][usize::from(codes[table])] + terms[table];
    }
    for table in 0..TABLES {
        tables[table][usize::from(codes[table])] = terms[table];
    }
}

/// Two codes below 16 make one byte, so one addition of a vector serves both of their values.
#[simd]
fn sum_pairs<S: Simd>(simd: S, codes: &[[u8; BLOCK]], values: &[[f32; BLOCK]], sums: &mut [f64]) {
    let mut tables = [[f64x2::splat(simd, 0.0); TABLE_LEN]; TABLES];
    for (codes, values) in codes.iter().zip(values) {
        prefetch(values, AHEAD);
        prefetch(codes, AHEAD);
        let (codes, values) = (codes.as_chunks::<2>().0, values.as_chunks::<2>().0);
        for (codes, values) in codes.chunks_exact(TABLES).zip(values.chunks_exact(TABLES)) {
            let (mut pairs, mut terms) = ([0; TABLES], [f64x2::splat(simd, 0.0); TABLES]);
            for table in 0..TABLES {
                let codes = u16::from_le_bytes(codes[table]);
                pairs[table] = (codes | codes >> 4) as u8;
                terms[table] = f64x2::from_slice(simd, &values[table].map(f64::from));
            }
            add_to_each(&mut tables, pairs, terms);
        }
    }
    let mut totals = [0.0; 16];
    for pair in 0..256 {
        let parts = tables[1..].iter().fold(tables[0][pair], |parts, table| parts + table[pair]);
        totals[pair % 16] += parts[0];
        totals[pair / 16] += parts[1];
    }
    sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum += total);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    /// Calls `test` with a codebook's size, random positions in it, and those as codes of each type.
    fn for_each_case(mut test: impl FnMut(usize, &[usize], Codes)) {
        let mut random = Random(1);
        for entries in [1, 15, 16, 17, 256, 300] {
            for len in [0, 1, 40, FEW_CODES, FEW_CODES + 37, FEW_PAIRS + 5] {
                let at: Vec<usize> = (0..len).map(|_| random.below(entries.min(256))).collect();
                test(entries, &at, Codes::U8(&at.iter().map(|&c| c as u8).collect::<Vec<_>>()));
                let at: Vec<usize> = (0..len).map(|_| random.below(entries)).collect();
                test(entries, &at, Codes::U16(&at.iter().map(|&c| c as u16).collect::<Vec<_>>()));
                test(entries, &at, Codes::I32(&at.iter().map(|&c| c as i32).collect::<Vec<_>>()));
            }
        }
    }

    #[test]
    fn every_level_decodes_at_any_alignment() {
        let levels = Isa::supported();
        for_each_case(|entries, positions, codes| {
            let book: Vec<u32> =
                (1..=entries as u32).map(|i| i.wrapping_mul(0x9e37_79b9)).collect();
            let expected: Vec<u32> = positions.iter().map(|&at| book[at]).collect();
            for &isa in &levels {
                for (offset, stores) in [0, 1, 7].into_iter().flat_map(|offset| {
                    [Stores::Cached, Stores::Streaming].map(|stores| (offset, stores))
                }) {
                    let mut out = vec![0; offset + expected.len()];
                    decode(isa, &book, codes, &mut out[offset..], stores);
                    assert_eq!(out[offset..], expected, "{isa:?}, {entries} entries, {stores:?}");
                }
            }
        });
    }

    #[test]
    fn every_level_sums_as_a_plain_loop_does() {
        for_each_case(|entries, positions, codes| {
            let values: Vec<f32> = (0..positions.len()).map(|i| i as f32 - 9.5).collect();
            let mut expected = vec![1.0; entries];
            positions.iter().zip(&values).for_each(|(&at, &v)| expected[at] += f64::from(v));
            for isa in Isa::supported() {
                let mut sums = vec![1.0; entries];
                sum_by_code(isa, codes, &values, &mut sums);
                assert_eq!(sums, expected, "{isa:?}");
            }
        });
    }
}
