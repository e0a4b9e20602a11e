//! What table lookup and popcount share: both multiply by a weight's digit, not by the weight.
//!
//! With `weight = least + gap · digit`, `S` the sum of digits times the band's bytes, and `A` the sum
//! of the window's bytes, the sum over the weights is `gap · S + least · A`.

use crate::gemm::arch::vector::{Target, Vector};
use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::PackedInput;
use crate::gemm::problem::{Digits, Operands, Problem};

/// A cell's bytes are added up in pieces of this many.
pub(super) const PIECE: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct LowBit {
    pub digits: Digits,
    pub encoding: Encoding,
    pub channels: usize,
}

impl LowBit {
    pub(super) fn new(problem: &Problem) -> Option<Self> {
        let Operands::Levels(input, weights) = problem.operands else { return None };
        let (digits, encoding) = (weights.digits?, Encoding::compact(input)?);
        Some(Self { digits, encoding, channels: problem.shape.channels })
    }

    /// What `S` is multiplied by.
    pub(super) fn factor(self) -> i16 {
        (self.digits.gap * self.encoding.unit) as i16
    }

    /// Gives each cell its part of `least · A`. Returns the largest sum of a whole piece.
    pub(super) fn add_up_cells<T: Target>(
        self,
        target: T,
        band: &[u8],
        cells: usize,
        packed: &mut PackedInput,
    ) -> usize {
        let factor = self.digits.least * self.encoding.unit;
        packed.cell_terms.resize(cells, 0);
        target.vectorize(
            #[inline(always)]
            || {
                let mut heaviest = 0;
                let cells = band.chunks_exact(self.channels.max(1)).filter(|_| self.channels > 0);
                for (term, cell) in packed.cell_terms.iter_mut().zip(cells) {
                    let (pieces, rest) = cell.as_chunks::<PIECE>();
                    let mut sum = 0;
                    for piece in pieces {
                        let piece = target.load(piece).sum_u8();
                        (sum, heaviest) = (sum + piece, heaviest.max(piece));
                    }
                    if !rest.is_empty() {
                        sum += rest.iter().map(|&byte| u32::from(byte)).sum::<u32>();
                    }
                    *term = (sum as i32).wrapping_mul(factor);
                }
                heaviest as usize
            },
        )
    }
}
