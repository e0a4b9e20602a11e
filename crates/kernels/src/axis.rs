//! How a window slides along one axis of an image.

use std::ops::Range;

/// The positions of a window along one axis. A tap that falls outside `0..input` reads padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The size of the input, without padding.
    pub input: usize,
    /// The number of positions of the window.
    pub output: usize,
    /// The number of taps.
    pub kernel: usize,
    /// The distance between positions.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// The padding before the first element.
    pub pad_before: usize,
    /// The padding after the last element. The last position need not end where this does.
    pub pad_after: usize,
}

impl Axis {
    /// An axis whose elements the window visits one at a time.
    pub fn pointwise(size: usize) -> Self {
        Self {
            input: size,
            output: size,
            kernel: 1,
            stride: 1,
            dilation: 1,
            pad_before: 0,
            pad_after: 0,
        }
    }

    /// How many padded elements the windows at `positions` consecutive positions cover.
    pub fn span(&self, positions: usize) -> usize {
        (positions - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
    }

    /// The taps of the window at `position` that fall on the input.
    pub fn taps_inside(&self, position: usize) -> Range<usize> {
        let start = position * self.stride;
        let taps_before =
            |edge: usize| edge.saturating_sub(start).div_ceil(self.dilation).min(self.kernel);
        taps_before(self.pad_before)..taps_before(self.pad_before + self.input)
    }

    /// The element that one of [`Self::taps_inside`] reads.
    pub fn element(&self, position: usize, tap: usize) -> usize {
        position * self.stride + tap * self.dilation - self.pad_before
    }
}
