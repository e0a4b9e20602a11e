//! Unpacking a row of each type. Each function's comment lists the fields of a block in order, and `d` is a
//! float16 scale.
//!
//! Most types spread neighbouring codes over neighbouring bytes, and put the next run of codes in the
//! same bytes' next bits.

use demitasse_kernels::Row;
use half::f16;

/// A row's blocks in the file, each with its number and its codes.
fn blocks<'a, const LEN: usize, const BYTES: usize>(
    bytes: &'a [u8],
    codes: &'a mut [u16],
) -> impl Iterator<Item = (usize, (&'a [u8; BYTES], &'a mut [u16; LEN]))> {
    bytes.as_chunks().0.iter().zip(codes.as_chunks_mut().0).enumerate()
}

fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Sets the codes from each `RUN` bytes: a run of their lowest `BITS` bits, then one of the next, and so on.
#[inline(always)]
fn spread<const BITS: usize, const RUN: usize>(bytes: &[u8], codes: &mut [u16]) {
    for_each_field::<BITS, RUN>(bytes, codes, |code, field| *code = field);
}

/// The same for more bits of each code, above the `low` ones that it has.
#[inline(always)]
fn spread_above<const BITS: usize, const RUN: usize>(bytes: &[u8], low: u32, codes: &mut [u16]) {
    for_each_field::<BITS, RUN>(bytes, codes, |code, field| *code |= field << low);
}

#[inline(always)]
fn for_each_field<const BITS: usize, const RUN: usize>(
    bytes: &[u8],
    codes: &mut [u16],
    apply: impl Fn(&mut u16, u16),
) {
    let runs = codes.as_chunks_mut::<RUN>().0.chunks_exact_mut(8 / BITS);
    for (bytes, runs) in bytes.as_chunks::<RUN>().0.iter().zip(runs) {
        let bytes = bytes.map(u16::from);
        for (index, run) in runs.iter_mut().enumerate() {
            for (code, byte) in run.iter_mut().zip(bytes) {
                apply(code, byte >> (index * BITS) & ((1 << BITS) - 1));
            }
        }
    }
}

/// The `N` codes that each byte holds side by side, lowest first.
const fn neighbours<const N: usize>() -> [[u16; N]; 256] {
    let (mut table, bits, mut at) = ([[0; N]; 256], 8 / N, 0);
    while at < 256 * N {
        table[at / N][at % N] = ((at / N) >> (at % N * bits) & ((1 << bits) - 1)) as u16;
        at += 1;
    }
    table
}

static BITS_OF: [[u16; 8]; 256] = neighbours();
static PAIRS_OF: [[u16; 4]; 256] = neighbours();

#[inline(always)]
fn expand<const N: usize>(table: &[[u16; N]; 256], bytes: &[u8], codes: &mut [u16]) {
    for (codes, &byte) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
        *codes = table[usize::from(byte)];
    }
}

pub(super) fn halves(bytes: &[u8], row: &mut Row) {
    for (code, &bytes) in row.codes.iter_mut().zip(bytes.as_chunks().0) {
        *code = u16::from_le_bytes(bytes);
    }
}

/// `d`, and neighbouring bits.
pub(super) fn q1_0(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<128, 18>(bytes, &mut row.codes) {
        row.scales[at] = half(block);
        expand(&BITS_OF, &block[2..], codes);
    }
}

/// `d`, and neighbouring pairs of bits.
pub(super) fn q2_0<const LEN: usize, const BYTES: usize>(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<LEN, BYTES>(bytes, &mut row.codes) {
        row.scales[at] = half(block);
        expand(&PAIRS_OF, &block[2..], codes);
    }
}

/// Runs of 32 and 16 bytes with five digits each, one of 4 bytes with four, and `d`. A byte is a fraction
/// of 256, whose digits in base three are the codes.
pub(super) fn tq1_0(bytes: &[u8], row: &mut Row) {
    #[inline(always)]
    fn digits<const RUN: usize>(bytes: &[u8], codes: &mut [u16]) {
        let mut fractions: [u16; RUN] = std::array::from_fn(|at| bytes[at].into());
        for run in codes.as_chunks_mut::<RUN>().0 {
            for (code, fraction) in run.iter_mut().zip(&mut fractions) {
                (*code, *fraction) = ((*fraction * 3) >> 8, (*fraction * 3) & 0xff);
            }
        }
    }
    for (at, (block, codes)) in blocks::<256, 54>(bytes, &mut row.codes) {
        digits::<32>(block, &mut codes[..160]);
        digits::<16>(&block[32..], &mut codes[160..240]);
        digits::<4>(&block[48..], &mut codes[240..]);
        row.scales[at] = half(&block[52..]);
    }
}

/// The codes, and `d`.
pub(super) fn tq2_0(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<256, 66>(bytes, &mut row.codes) {
        spread::<2, 32>(&block[..64], codes);
        row.scales[at] = half(&block[64..]);
    }
}

/// Only codes, whose first run is in the highest bits.
pub(super) fn i2_s(bytes: &[u8], row: &mut Row) {
    for (_, (block, codes)) in blocks::<128, 32>(bytes, &mut row.codes) {
        spread::<2, 32>(block, codes);
        codes.as_chunks_mut::<32>().0.reverse();
    }
}

/// `d`, and the codes.
pub(super) fn q4_0(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<32, 18>(bytes, &mut row.codes) {
        row.scales[at] = half(block);
        spread::<4, 16>(&block[2..], codes);
    }
}

/// `d`, an offset, and the codes.
pub(super) fn q4_1(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<32, 20>(bytes, &mut row.codes) {
        (row.scales[at], row.offsets[at]) = (half(block), half(&block[2..]));
        spread::<4, 16>(&block[4..], codes);
    }
}

/// The fifth bits, side by side, and then the low four.
#[inline(always)]
fn five_bits(bytes: &[u8], codes: &mut [u16; 32]) {
    expand(&BITS_OF, &bytes[..4], codes);
    for_each_field::<4, 16>(&bytes[4..], codes, |code, low| *code = *code << 4 | low);
}

/// `d`, and the codes.
pub(super) fn q5_0(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<32, 22>(bytes, &mut row.codes) {
        row.scales[at] = half(block);
        five_bits(&block[2..], codes);
    }
}

/// `d`, an offset, and the codes.
pub(super) fn q5_1(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<32, 24>(bytes, &mut row.codes) {
        (row.scales[at], row.offsets[at]) = (half(block), half(&block[2..]));
        five_bits(&block[4..], codes);
    }
}

/// `d`, and signed bytes.
pub(super) fn q8_0(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<32, 34>(bytes, &mut row.codes) {
        row.scales[at] = half(block);
        for_each_field::<8, 32>(&block[2..], codes, |code, byte| *code = byte ^ 0x80);
    }
}

/// A byte with each inner scale and offset, the codes, `d`, and the outer offset, which is subtracted.
pub(super) fn q2_k(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<256, 84>(bytes, &mut row.codes) {
        for (inner, byte) in (16 * at..).zip(&block[..16]) {
            (row.scales[inner], row.offsets[inner]) = ((byte & 15).into(), (byte >> 4).into());
        }
        spread::<2, 32>(&block[16..80], codes);
        (row.outer_scales[at], row.outer_offsets[at]) = (half(&block[80..]), -half(&block[82..]));
    }
}

/// The third bits, the low two, the inner scales' low four bits and high two, and `d`.
pub(super) fn q3_k(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<256, 110>(bytes, &mut row.codes) {
        spread::<2, 32>(&block[32..96], codes);
        spread_above::<1, 32>(&block[..32], 2, codes);
        let mut inner = [0; 16];
        spread::<4, 8>(&block[96..104], &mut inner);
        spread_above::<2, 4>(&block[104..108], 4, &mut inner);
        row.scales.as_chunks_mut().0[at] = inner.map(|scale| f32::from(scale) - 32.0);
        row.outer_scales[at] = half(&block[108..]);
    }
}

/// Reads the first 16 bytes of each block: `d`, the outer offset, which is subtracted, and eight inner
/// scales and offsets of six bits. The first four of each have a byte, whose top two bits belong to the
/// last four.
fn six_bit_scales<const BYTES: usize>(bytes: &[u8], row: &mut Row) {
    for (at, block) in bytes.as_chunks::<BYTES>().0.iter().enumerate() {
        (row.outer_scales[at], row.outer_offsets[at]) = (half(block), -half(&block[2..]));
        let inner = |first: usize, shift: u32| -> [f32; 8] {
            let late = |at: usize| block[12 + at] >> shift & 15 | block[first + at] >> 6 << 4;
            std::array::from_fn(|at| {
                if at < 4 { block[first + at] & 63 } else { late(at - 4) }.into()
            })
        };
        row.scales.as_chunks_mut().0[at] = inner(4, 0);
        row.offsets.as_chunks_mut().0[at] = inner(8, 4);
    }
}

/// The scales, and the codes.
pub(super) fn q4_k(bytes: &[u8], row: &mut Row) {
    six_bit_scales::<144>(bytes, row);
    for (_, (block, codes)) in blocks::<256, 144>(bytes, &mut row.codes) {
        spread::<4, 32>(&block[16..], codes);
    }
}

/// The scales, the fifth bits, and the low four.
pub(super) fn q5_k(bytes: &[u8], row: &mut Row) {
    six_bit_scales::<176>(bytes, row);
    for (_, (block, codes)) in blocks::<256, 176>(bytes, &mut row.codes) {
        spread::<4, 32>(&block[48..], codes);
        spread_above::<1, 32>(&block[16..48], 4, codes);
    }
}

/// The low four bits, the high two, signed inner scales, and `d`.
pub(super) fn q6_k(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<256, 210>(bytes, &mut row.codes) {
        spread::<4, 64>(&block[..128], codes);
        spread_above::<2, 32>(&block[128..192], 4, codes);
        for (scale, &byte) in row.scales[16 * at..].iter_mut().zip(&block[192..208]) {
            *scale = (byte as i8).into();
        }
        row.outer_scales[at] = half(&block[208..]);
    }
}

/// `d`, the inner scales' high two bits and low four, each side by side, and the codes.
pub(super) fn iq4_xs(bytes: &[u8], row: &mut Row) {
    for (at, (block, codes)) in blocks::<256, 136>(bytes, &mut row.codes) {
        let mut inner = [0; 8];
        spread::<4, 1>(&block[4..8], &mut inner);
        spread_above::<2, 1>(&block[2..4], 4, &mut inner);
        row.scales.as_chunks_mut().0[at] = inner.map(|scale| f32::from(scale) - 32.0);
        row.outer_scales[at] = half(block);
        spread::<4, 16>(&block[8..], codes);
    }
}
