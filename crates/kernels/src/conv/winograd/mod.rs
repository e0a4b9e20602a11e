//! Exact convolutions with fewer multiplications, by the method of Toom, Cook and Winograd.
//!
//! Weights and inputs are evaluated as polynomials at a few points, which makes both wider. Narrow ones still
//! fit [`bytes`] then, and 8-bit ones fit [`words`], which a CPU without dot products multiplies anyway.

pub(super) mod bytes;
pub(super) mod words;

use std::ops::Range;

use crate::axis::Axis;

/// A staged band, and the part of the output rows over it that is wanted.
pub(super) struct Rows<'a> {
    pub band: &'a [u8],
    /// The height and the width, as they are in the band.
    pub axes: [Axis; 2],
    /// Counted from the start of the first output row.
    pub pixels: Range<usize>,
    pub panels: Range<usize>,
}
