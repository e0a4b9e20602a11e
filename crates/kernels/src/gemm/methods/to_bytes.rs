//! Decoding a [`BlockMatrix`] to bytes, a step of one strip at a time.
//!
//! A mask takes one code from each byte of a word, so a lane gets four channels that are not
//! neighbours. The input is reordered to match, by [`channel_order`].

use crate::gemm::block_matrix::{BlockMatrix, STEP, stream};
use crate::gemm::byte_values::ByteValues;
use crate::simd::{Line, Target, Vector};

/// The vectors of weights in a step, each with four for every filter.
pub(super) const QUADS: usize = STEP / 4;

/// Calls `visit` with each step's bytes, scales and zero points. If `is_signed`, the bytes are to
/// be read so.
#[inline(always)]
pub(super) fn for_each_step<T: Target, const BITS: usize>(
    (target, is_signed): (T, bool),
    (matrix, values): (&BlockMatrix, ByteValues),
    strip: usize,
    mut visit: impl FnMut(usize, [T::Vector; QUADS], [T::Vector; 2]),
) {
    let shift = if is_signed && values.largest > i8::MAX as u8 { 128 } else { 0 };
    let table = target.splat_block(&values.table.unwrap_or_default().map(|byte| byte ^ shift));
    let (zero_point, unit) = (values.zero_point - f32::from(shift), values.unit);
    let (strip, mask) = (matrix.strip(strip), target.splat([u8::MAX >> (8 - BITS); 4]));
    let blocks = strip.codes.as_chunks::<BITS>().0.chunks(matrix.shape().block / STEP);
    let mut step = 0;
    for (block, steps) in blocks.enumerate() {
        let [scales, zero_points] = strip.parameters(target, block);
        let parameters = match values.table.is_some() || shift != 0 {
            true => {
                [scales.mul_f32(target.splat(unit)), zero_points.add_f32(target.splat(zero_point))]
            }
            false => [scales, zero_points],
        };
        for lines in steps {
            let mut quads = [target.zero(); QUADS];
            for (quads, line) in quads.chunks_exact_mut(8 / BITS).zip(lines) {
                let words = stream(target, line);
                for (place, quad) in quads.iter_mut().enumerate() {
                    *quad = match BITS {
                        8 if is_signed => words.add_i8(target.splat([shift; 4])),
                        8 => words,
                        _ => words.shr_u16((place * BITS) as u32).and(mask),
                    };
                }
            }
            if BITS < 8 && values.table.is_some() {
                for quad in &mut quads {
                    *quad = table.shuffle(*quad);
                }
            }
            visit(step, quads, parameters);
            step += 1;
        }
    }
}

/// The channel that each of 16 bytes of the input must be, to meet codes of so many bits.
pub(super) fn channel_order(bits: usize) -> [u8; 16] {
    let in_byte = 8 / bits;
    std::array::from_fn(|at| {
        let (quad, byte) = (at / 4, at % 4);
        ((quad / in_byte * 4 + byte) * in_byte + quad % in_byte) as u8
    })
}

/// The lines that one step of a strip is decoded to: its quads, its scales and its zero points.
pub(super) type DecodedStep = [Line; QUADS + 2];
