//! The loops that round a row of floats to codes.

use crate::Isa;
use crate::rounding::ROUNDER;

/// The least and the greatest of some values, unless one of them is NaN or infinite.
pub fn finite_range(isa: Isa, row: &[f32]) -> Option<[f32; 2]> {
    /// Turns the bits of floats into integers in the same order, and back. Their extremes
    /// vectorize, as those of floats do not, and a NaN lies beyond an infinity.
    #[inline(always)]
    fn ordered(bits: i32) -> i32 {
        bits ^ ((bits >> 31) & i32::MAX)
    }

    let extremes = isa.vectorize_narrow(
        #[inline(always)]
        move || {
            let (mut least, mut greatest) = (i32::MAX, i32::MIN);
            for value in row {
                let rank = ordered(value.to_bits().cast_signed());
                (least, greatest) = (least.min(rank), greatest.max(rank));
            }
            [least, greatest]
        },
    );
    let range = extremes.map(|rank| f32::from_bits(ordered(rank).cast_unsigned()));
    range.iter().all(|bound| bound.is_finite()).then_some(range)
}

/// Writes the nearest code of 8, 4 or 2 `bits` to each `(value - bias) * factor`, with ties to even.
/// A byte's first code is in its lowest bits.
pub fn encode_row(isa: Isa, row: &[f32], [bias, factor]: [f32; 2], bits: usize, out: &mut [u8]) {
    #[inline(always)]
    fn encode<const IN_BYTE: usize>(row: &[f32], bias: f32, factor: f32, out: &mut [u8]) {
        const CHUNK: usize = 64;

        let bits = 8 / IN_BYTE;
        let top = ((1 << bits) - 1) as f32;
        for (row, out) in row.chunks(CHUNK).zip(out.chunks_mut(CHUNK / IN_BYTE)) {
            let mut codes = [0; CHUNK];
            for (code, value) in codes.iter_mut().zip(row) {
                *code = (((value - bias) * factor).clamp(0.0, top) + ROUNDER).to_bits() as u8;
            }
            for (byte, codes) in out.iter_mut().zip(codes.as_chunks::<IN_BYTE>().0) {
                *byte = (0..IN_BYTE).fold(0, |byte, at| byte | codes[at] << (at * bits));
            }
        }
    }

    isa.vectorize_narrow(
        #[inline(always)]
        move || match bits {
            2 => encode::<4>(row, bias, factor, out),
            4 => encode::<2>(row, bias, factor, out),
            _ => encode::<1>(row, bias, factor, out),
        },
    );
}
