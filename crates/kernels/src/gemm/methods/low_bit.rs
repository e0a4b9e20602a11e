//! What table lookup and popcount share: both multiply by a weight's digit, not by the weight.
//!
//! With `weight = least + gap · digit`, `S` the sum of digits times the band's bytes, and `A` the sum
//! of the window's bytes, the sum over the weights is `gap · S + least · A`.

use crate::gemm::encoding::Encoding;
use crate::gemm::problem::{Digits, Operands, Problem};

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
}
