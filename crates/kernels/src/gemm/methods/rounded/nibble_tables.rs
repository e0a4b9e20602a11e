//! One row against 1-bit weights, by looking four of them up at a time.
//!
//! Without a dot-product instruction, multiplying such weights takes twice as long as reading them from
//! memory. So each nibble of codes instead picks the sum of its inputs from a table of sixteen. A byte
//! shuffle does that for sixteen filters, once for the sums' low five bits and once for their high five.
//!
//! All the bytes in a block of a shuffle share a table, so they must be of the same columns. The lines of
//! four strips are transposed for that:
//!
//! ```text
//! a block of strip s       filter 0: bytes 0 to 3   filter 1: bytes 0 to 3   filter 2   filter 3
//! a block of vector b      strip 0: four filters    strip 1: four filters    strip 2    strip 3     (byte b)
//! ```

use super::input::Rounding;
use super::reader::{ByteReader, block_of, for_each_stream};
use super::step::Inputs;
use crate::gemm::byte_values::ByteValues;
use crate::gemm::kernel::Buffer;
use crate::quant::strip::prefetch_after;
use crate::quant::{QuantMatrix, UNIT};
use crate::simd::{LANES, Line, TRANSPOSE_BYTES, Target, Vector, unrolled};

const STRIPS: usize = 4;

/// With this added, a sum of four bytes is a positive number of ten bits.
const BIAS: i32 = 512;

/// The longest span taken. The sum of so many inputs fits 16 bits.
const MAX_INPUTS: usize = 128;

/// For each byte of a lane: the low bits of the sums for its low nibble, their high bits, and the same for
/// its high nibble.
type UnitTables = [[[u8; 16]; 4]; 4];

/// What a line of codes was measured to take, in operations.
pub(super) const OPS: f32 = 14.0;

/// Whether [`multiply_row`] takes these weights.
pub(super) fn takes<T>(reader: &ByteReader<T>, span: usize) -> bool {
    let ByteValues { bits, table, has_offsets, .. } = reader.values;
    bits == 1 && table.is_none() && !has_offsets && (UNIT..=MAX_INPUTS).contains(&span)
}

/// Writes the sums of the strips from the `first` on.
pub(super) fn multiply_row<T: Target>(
    reader: ByteReader<T>,
    span: usize,
    (matrix, first): (&QuantMatrix, usize),
    input: &[u8],
    buffer: &mut Buffer,
    out: &mut [Line],
) {
    let (target, rounding, units) =
        (reader.target, Rounding { span, blocks: 0, shift: 0 }, span / UNIT);
    let [steps, in_block] =
        [matrix.shape()[1], matrix.scheme().block].map(|len| len.div_ceil(span));
    let tables = &mut buffer.reserve::<UnitTables>(steps * units)[..steps * units];
    target.vectorize(
        #[inline(always)]
        || {
            for (input, tables) in
                input.chunks(rounding.step_bytes()).zip(tables.chunks_exact_mut(units))
            {
                for (inputs, tables) in input.as_chunks().0.iter().zip(tables) {
                    fill(target, inputs, tables);
                }
            }
        },
    );
    target.vectorize(
        #[inline(always)]
        move || {
            let bias = target.splat([(-BIAS * span as i32 / 4) as i16; 2]);
            for_each_stream::<_, STRIPS>(
                matrix,
                first,
                out,
                #[inline(always)]
                |strips| {
                    let (codes, mut sums) = (strips.codes(), [target.zero(); STRIPS]);
                    let blocks = reader.blocks(strips);
                    for step in 0..steps {
                        let mut words = [bias; 2];
                        for unit in step * units..(step + 1) * units {
                            let lines = [
                                &codes[0][unit],
                                &codes[1][unit],
                                &codes[2][unit],
                                &codes[3][unit],
                            ];
                            let [early, late] = look_up(target, lines, &tables[unit]);
                            words = [words[0].add_i16(early), words[1].add_i16(late)];
                        }
                        // Each word goes to the top of a lane, from where a product brings it down with its sign.
                        let ([a, b], [c, d]) =
                            (words[0].zip::<2>(words[0]), words[1].zip::<2>(words[1]));
                        let (exact, input) = ([a, b, c, d], &input[step * rounding.step_bytes()..]);
                        let inputs = Inputs::splat(target, rounding.trailer(input));
                        blocks.visit(
                            block_of(step, in_block),
                            #[inline(always)]
                            |at, block| {
                                let exact = exact[at].dot_i16(target.splat([0i16, 1]));
                                sums[at] = inputs.add(false, sums[at], exact, block);
                            },
                        );
                    }
                    sums
                },
            );
        },
    );
}

#[inline(always)]
fn fill<T: Target>(target: T, inputs: &[u8; UNIT], tables: &mut UnitTables) {
    /// The bits of each lane's number, a byte each.
    const BITS: [[u8; 4]; LANES] = {
        let (mut bits, mut at) = ([[0; 4]; LANES], 0);
        while at < 4 * LANES {
            (bits[at / 4][at % 4], at) = (((at / 4) >> (at % 4)) as u8 & 1, at + 1);
        }
        bits
    };
    let halves: &[[u8; 16]; 2] = bytemuck::cast_ref(inputs);
    let mut nibbles = [[[0u8; 4]; LANES]; 2];
    for (nibbles, half) in nibbles.iter_mut().zip(halves) {
        *nibbles = target.splat_block(half).shuffle(target.splat_block(&TRANSPOSE_BYTES)).cast();
    }
    for (byte, out) in tables.iter_mut().enumerate() {
        let mut parts = [target.zero(); 4];
        for (parts, nibbles) in parts.as_chunks_mut().0.iter_mut().zip(&nibbles) {
            let pairs = target.load(&BITS).dot_i8(target.splat(nibbles[byte]));
            let sums = pairs.dot_i16(target.splat([1i16; 2])).add_i32(target.splat(BIAS));
            *parts = [sums.and(target.splat(31)), sums.shr_u32(5)];
        }
        *out = Vector::narrow(parts).cast();
    }
}

/// The biased sums of one line of each strip, in words: those of the first two strips, and of the last two.
#[inline(always)]
fn look_up<T: Target>(target: T, lines: [&Line; STRIPS], tables: &UnitTables) -> [T::Vector; 2] {
    let mut own = [target.zero(); STRIPS];
    for (own, line) in own.iter_mut().zip(lines) {
        prefetch_after::<T>(std::slice::from_ref(line));
        *own = target.load(line).shuffle(target.splat_block(&TRANSPOSE_BYTES));
    }
    let (even, odd) = (own[0].zip::<4>(own[2]), own[1].zip::<4>(own[3]));
    let (mask, mut low, mut high) = (target.splat([15u8; 4]), target.zero(), target.zero());
    unrolled!(byte in 0..4 => {
        let codes = even[byte / 2].zip::<4>(odd[byte / 2])[byte % 2];
        unrolled!(nibble in 0..2 => {
            let indices = codes.shr_u16(4 * nibble as u32).and(mask);
            let own_low = target.splat_block(&tables[byte][2 * nibble]).shuffle(indices);
            let own_high = target.splat_block(&tables[byte][2 * nibble + 1]).shuffle(indices);
            (low, high) = match byte + nibble {
                0 => (own_low, own_high),
                _ => (low.accumulate_i8(own_low), high.accumulate_i8(own_high)),
            };
        });
    });
    let ([early, late], places) = (low.zip::<1>(high), target.splat([1u8, 32, 1, 32]));
    [early.dot_i8(places), late.dot_i8(places)]
}
