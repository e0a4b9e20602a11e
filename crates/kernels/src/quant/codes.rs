//! The two orders in which a matrix holds its codes. Each is the same on every CPU.
//!
//! In strips, sixteen rows each have one 32-bit lane of a line. Thirty-two columns make a unit, which
//! takes a line for each bit of a code. A code is split into planes of 8, 4, 2 and 1 bits, low bits
//! first, so that no part of it lies in two bytes. Each four neighbouring columns are a quad, and have
//! the same bits of the four bytes of a lane:
//!
//! ```text
//! a lane of a 2-bit plane     byte 0             byte 1             byte 2             byte 3
//! its columns, low bits first  0, 4, 8, 12        1, 5, 9, 13        2, 6, 10, 14       3, 7, 11, 15
//! ```
//!
//! So a shift and a mask give a quad as bytes, in the input's own order. Codes of 16 bits instead
//! have half a line for each column.

use super::pages::Pages;
use crate::simd::{LANES, Line, unrolled};
use crate::vectorizer::keep_loop_scalar;

/// The columns of a strip are padded to a multiple of this.
pub(crate) const UNIT: usize = 32;

/// The quads in a unit.
pub(crate) const QUADS: usize = UNIT / 4;

/// How a matrix is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// One row after another, for lookups. Each starts on a byte, whose first code is in its lowest bits.
    Rows,
    /// Sixteen rows side by side, for layers.
    Strips,
}

impl Order {
    /// How many rows lie side by side.
    pub(super) fn height(self) -> usize {
        if self == Self::Rows { 1 } else { LANES }
    }
}

/// Some bits of each code of a unit.
#[derive(Clone, Copy)]
pub(super) struct Plane {
    pub bits: usize,
    /// The bits that earlier planes have. It is also the plane's first line in a unit.
    pub low: usize,
}

impl Plane {
    /// The planes of codes of so many `bits`, up to 8. Those that they lack have no bits.
    #[inline(always)]
    pub(super) const fn all(bits: usize) -> [Self; 4] {
        [
            Self { bits: bits & 8, low: 0 },
            Self { bits: bits & 4, low: 0 },
            Self { bits: bits & 2, low: bits & 4 },
            Self { bits: bits & 1, low: bits & 6 },
        ]
    }

    /// The line of the unit that has a quad, and the shift of its bits in each byte.
    #[inline(always)]
    pub(super) const fn place(self, quad: usize) -> (usize, usize) {
        (self.low + quad * self.bits / 8, quad * self.bits % 8)
    }

    /// Its bits, at the bottom of each byte.
    #[inline(always)]
    pub(super) const fn mask(self) -> u32 {
        ((1 << self.bits) - 1) * 0x0101_0101
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct PackedCodes {
    pub format: Format,
    pub pages: Pages,
}

/// How the codes of some matrix lie.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Format {
    pub order: Order,
    bits: usize,
    /// The bytes of a row, or of a strip.
    pub stride: usize,
}

impl PackedCodes {
    pub(super) fn zeros([rows, columns]: [usize; 2], bits: usize, order: Order) -> Self {
        let format = Format { order, bits, stride: stride(columns, bits, order) };
        Self { format, pages: Pages::zeros(Self::bytes([rows, columns], bits, order)) }
    }

    pub(super) fn bytes([rows, columns]: [usize; 2], bits: usize, order: Order) -> usize {
        let bytes = rows.div_ceil(order.height()).saturating_mul(stride(columns, bits, order));
        bytes.div_ceil(size_of::<Line>()).saturating_mul(size_of::<Line>())
    }

    /// The lines of each strip.
    #[inline(always)]
    pub(super) fn strip_lines(&self) -> usize {
        self.format.stride / size_of::<Line>()
    }

    #[inline(always)]
    pub(super) fn lines(&self) -> &[Line] {
        self.pages.lines()
    }
}

impl Format {
    /// Writes a row among some `bytes` that start with a strip, where there are still zeros.
    pub(super) fn write(self, bytes: &mut [u8], row: usize, codes: &[u16], scratch: &mut Vec<u8>) {
        let bytes = &mut bytes[row / self.order.height() * self.stride..][..self.stride];
        match (self.order, self.bits) {
            (Order::Rows, 16) => bytes.copy_from_slice(bytemuck::cast_slice(codes)),
            (Order::Rows, 8) => {
                bytes.iter_mut().zip(codes).for_each(|(byte, &code)| *byte = code as u8)
            }
            // Eight codes fill whole bytes.
            (Order::Rows, bits) => {
                for (bytes, codes) in bytes.chunks_mut(bits).zip(codes.chunks(8)) {
                    let word = codes.iter().rfold(0, |word, &code| word << bits | u64::from(code));
                    bytes.iter_mut().zip(word.to_le_bytes()).for_each(|(out, byte)| *out = byte);
                }
            }
            (Order::Strips, 16) => {
                let columns: &mut [[u16; LANES]] = bytemuck::cast_slice_mut(bytes);
                columns
                    .iter_mut()
                    .zip(codes)
                    .for_each(|(column, &code)| column[row % LANES] = code);
            }
            (Order::Strips, bits) => {
                let lines = bytemuck::cast_slice_mut(bytes);
                scratch.resize(codes.len().next_multiple_of(UNIT), 0);
                scratch.iter_mut().zip(codes).for_each(|(byte, &code)| *byte = code as u8);
                with_bits!(bits, BITS => write_lane::<BITS>(lines, row % LANES, scratch.as_chunks().0));
            }
        }
    }

    pub(super) fn read(self, bytes: &[u8], row: usize, codes: &mut [u16]) {
        let bytes = &bytes[row / self.order.height() * self.stride..][..self.stride];
        match (self.order, self.bits) {
            (Order::Rows, 16) => bytemuck::cast_slice_mut(codes).copy_from_slice(bytes),
            (Order::Rows, 8) => {
                codes.iter_mut().zip(bytes).for_each(|(code, &byte)| *code = byte.into())
            }
            (Order::Rows, bits) => {
                for (bytes, codes) in bytes.chunks(bits).zip(codes.chunks_mut(8)) {
                    let word = bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
                    for (at, code) in codes.iter_mut().enumerate() {
                        *code = (word >> (at * bits)) as u16 & ((1 << bits) - 1);
                    }
                }
            }
            (Order::Strips, 16) => {
                let columns: &[[u16; LANES]] = bytemuck::cast_slice(bytes);
                codes
                    .iter_mut()
                    .zip(columns)
                    .for_each(|(code, column)| *code = column[row % LANES]);
            }
            (Order::Strips, bits) => {
                with_bits!(bits, BITS => read_lane::<BITS>(bytemuck::cast_slice(bytes), row % LANES, codes));
            }
        }
    }
}

/// Evaluates `$body` with a width from 1 to 8 as the constant `$BITS`.
macro_rules! with_bits {
    ($bits:expr, $BITS:ident => $body:expr) => {
        with_bits!(@each $bits, $BITS, $body, 1 2 3 4 5 6 7 8)
    };
    (@each $bits:expr, $BITS:ident, $body:expr, $($width:literal)*) => {
        match $bits {
            $($width => {
                const $BITS: usize = $width;
                $body
            })*
            bits => unreachable!("codes of {bits} bits have no planes"),
        }
    };
}
pub(crate) use with_bits;

fn stride(columns: usize, bits: usize, order: Order) -> usize {
    match order {
        Order::Rows => columns.saturating_mul(bits).div_ceil(8),
        Order::Strips => columns.div_ceil(UNIT).saturating_mul(bits * size_of::<Line>()),
    }
}

fn write_lane<const BITS: usize>(lines: &mut [[u32; LANES]], lane: usize, units: &[[u8; UNIT]]) {
    for (lines, unit) in lines.as_chunks_mut::<BITS>().0.iter_mut().zip(units) {
        keep_loop_scalar();
        // Two quads at a time. The later one's bits are moved down to their place last.
        let pairs: [[u8; 8]; QUADS / 2] = bytemuck::cast(*unit);
        unrolled!(index in 0..4 => {
            let plane = Plane::all(BITS)[index];
            for line in 0..plane.bits {
                let word = if plane.bits == 8 {
                    u32::from_le_bytes(unit.as_chunks().0[line])
                } else {
                    let (count, mut both) = (4 / plane.bits, 0);
                    for (at, &pair) in pairs[line * count..][..count].iter().enumerate() {
                        let mask = u64::from(plane.mask()) * 0x1_0000_0001;
                        both |= (u64::from_le_bytes(pair) >> plane.low & mask) << (2 * at * plane.bits);
                    }
                    (both | both >> (32 - plane.bits)) as u32
                };
                lines[plane.low + line][lane % LANES] = word.to_le();
            }
        });
    }
}

fn read_lane<const BITS: usize>(lines: &[[u32; LANES]], lane: usize, codes: &mut [u16]) {
    for (lines, codes) in lines.as_chunks::<BITS>().0.iter().zip(codes.chunks_mut(UNIT)) {
        let mut quads = [0; QUADS];
        for plane in const { Plane::all(BITS) } {
            for (quad, bytes) in quads.iter_mut().enumerate().filter(|_| plane.bits > 0) {
                let (line, shift) = plane.place(quad);
                *bytes |= (u32::from_le(lines[line][lane]) >> shift & plane.mask()) << plane.low;
            }
        }
        let bytes: [u8; UNIT] = bytemuck::cast(quads.map(u32::to_le_bytes));
        codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte.into());
    }
}
