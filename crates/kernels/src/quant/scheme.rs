//! What the codes of a matrix stand for.

use std::borrow::Cow;

use super::numbers::Precision;

/// The most channels of a rounded input that may share a scale.
pub(crate) const MAX_SPAN: usize = 256;

/// A weight is the value of its code, times the scale of its block.
#[derive(Clone, Debug, PartialEq)]
pub struct Scheme {
    /// The width of a code: from 1 to 8, or 16.
    pub bits: usize,
    /// How many neighbours in a row share a scale. The last block may be short.
    pub block: usize,
    /// How the scales are held.
    pub scales: Scales,
    /// What a code stands for, before its scale.
    pub values: Values,
}

/// How the scales of a matrix are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// Every row has the scales and the zero points of the first.
    Shared,
    /// Each block of each row has its own.
    Each(Precision),
    /// A small whole number for each block, times a float16 for several blocks.
    TwoLevel {
        /// How the whole numbers are held.
        inner: Precision,
        /// How many weights share the float16: a power of two, and a multiple of the block.
        outer: usize,
    },
}

/// What a code stands for.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    /// Itself, less this zero point.
    Centered(f32),
    /// Itself, less its block's zero point.
    ZeroPoints(Precision),
    /// Itself. Each block has an offset, which is added after the scale, and is held as the scale is.
    Offsets,
    /// An entry of this list.
    Codebook(Cow<'static, [f32]>),
    /// The float16 that has its bits.
    F16,
    /// The bfloat16 that has its bits.
    Bf16,
}

impl Scheme {
    /// Floats of 16 bits, whose one scale stays 1.
    pub const fn floats(values: Values) -> Self {
        Self { bits: 16, block: usize::MAX, scales: Scales::Shared, values }
    }

    /// Whether the codes are floats.
    pub fn is_float(&self) -> bool {
        matches!(self.values, Values::F16 | Values::Bf16)
    }

    /// The entries, if codes name those.
    pub fn codebook(&self) -> Option<&[f32]> {
        if let Values::Codebook(entries) = &self.values { Some(entries) } else { None }
    }

    /// The most inputs that can share a scale when they are rounded for these weights, which is fastest.
    /// `None` for floats.
    pub fn longest_span(&self) -> Option<usize> {
        /// The sums of so many inputs with ternary weights fit 16 bits.
        const WITHIN_BLOCK: usize = 128;

        let within_block = (1usize << self.block.trailing_zeros()).min(WITHIN_BLOCK);
        (!self.is_float())
            .then(|| self.outer().filter(|&outer| outer <= MAX_SPAN).unwrap_or(within_block))
    }

    pub(super) fn is_shared(&self) -> bool {
        self.scales == Scales::Shared
    }

    pub(super) fn is_valid(&self) -> bool {
        let has_width = match self.values {
            Values::F16 | Values::Bf16 => self.bits == 16 && self.scales == Scales::Shared,
            Values::Codebook(_) => matches!(self.bits, 1..=8 | 16),
            _ => matches!(self.bits, 1..=8),
        };
        let is_even = |outer: usize| outer.is_power_of_two() && outer.is_multiple_of(self.block);
        has_width && self.block > 0 && self.outer().is_none_or(is_even)
    }

    /// How many weights share an outer scale.
    pub(super) fn outer(&self) -> Option<usize> {
        if let Scales::TwoLevel { outer, .. } = self.scales { Some(outer) } else { None }
    }
}
