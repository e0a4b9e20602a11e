//! Codes of a few bits each, side by side.

use crate::tensor::{DType, Tensor};

/// Unsigned codes of 1, 2, 4, 8 or 16 bits. A byte's first code is in its lowest bits.
#[derive(Clone, Debug)]
pub(crate) struct PackedBits {
    bits: u32,
    /// It may be a file's own, of any type.
    memory: Tensor,
}

impl PackedBits {
    /// Reads the memory of a tensor as codes.
    pub(crate) fn sharing(memory: &Tensor, bits: u32) -> Self {
        Self { bits, memory: memory.clone() }
    }

    /// Packs rows of so many `columns`, which `row` writes, in the least width that has `bits`.
    pub(crate) fn from_rows(
        bits: u32,
        [rows, columns]: [usize; 2],
        mut row: impl FnMut(usize, &mut [u16]),
    ) -> Self {
        let (bits, mut codes) = (bits.next_power_of_two(), vec![0; columns]);
        let width = bits as usize;
        let mut bytes = vec![0u8; (rows * columns * width).div_ceil(8)];
        for index in 0..rows {
            row(index, &mut codes);
            let (first, codes) = (index * columns, codes.iter());
            match bits {
                16 => (bytes[2 * first..].as_chunks_mut().0.iter_mut().zip(codes))
                    .for_each(|(bytes, code)| *bytes = code.to_ne_bytes()),
                8 => bytes[first..]
                    .iter_mut()
                    .zip(codes)
                    .for_each(|(byte, &code)| *byte = code as u8),
                _ => codes
                    .zip((first * width..).step_by(width))
                    .for_each(|(&code, at)| bytes[at / 8] |= (code as u8) << (at % 8)),
            }
        }
        Self { bits, memory: Tensor::vector(bytes) }
    }

    pub(crate) fn bits(&self) -> u32 {
        self.bits
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.memory.as_bytes()
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.memory
    }

    /// Whether the tensor that was shared has signed elements.
    pub(super) fn is_signed(&self) -> bool {
        self.memory.dtype() == DType::I8
    }

    /// Calls `write` with each element of `out` and a code: the one at `first`, and then those that
    /// follow at distances of `stride`.
    #[inline(always)]
    pub(crate) fn read<T>(
        &self,
        first: usize,
        stride: usize,
        out: &mut [T],
        mut write: impl FnMut(&mut T, u16),
    ) {
        let (bytes, width) = (self.bytes(), self.bits as usize);
        if (width, stride) == (8, 1) {
            let codes = &bytes[first..][..out.len()];
            return out.iter_mut().zip(codes).for_each(|(out, &code)| write(out, code.into()));
        }
        let places = out.iter_mut().enumerate().map(|(index, out)| (out, first + index * stride));
        if width == 16 {
            return places
                .for_each(|(out, at)| write(out, u16::from_ne_bytes(bytes.as_chunks().0[at])));
        }
        let mask = (1 << width) - 1;
        places.for_each(|(out, at)| {
            write(out, u16::from(bytes[at * width / 8]) >> (at * width % 8) & mask)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_come_back_at_any_width_and_stride() {
        for bits in [1, 2, 3, 4, 8, 9, 16] {
            let code = |at: usize| (at * 7919 % (1 << bits)) as u16;
            let packed = PackedBits::from_rows(bits, [5, 7], |row, out| {
                out.iter_mut().zip(7 * row..).for_each(|(out, at)| *out = code(at));
            });
            for (first, stride) in [(0, 1), (3, 1), (2, 3)] {
                let mut codes = [0; 11];
                packed.read(first, stride, &mut codes, |out, code| *out = code);
                assert_eq!(codes, std::array::from_fn(|index| code(first + index * stride)));
            }
        }
    }
}
