//! What is known about a layer before its weights are packed.

use super::Line;
use crate::Axis;
use crate::stage::LANES;

/// The shape of a layer's weights, which are `[filters, height, width, channels]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FilterShape {
    /// How many filters there are, in all groups together.
    pub filters: usize,
    /// The kernel's height and width.
    pub kernel: [usize; 2],
    /// How many channels one filter reads.
    pub channels: usize,
    /// Into how many groups the channels and the filters are split.
    pub groups: usize,
    /// Whether the taps of a kernel row are apart.
    pub is_dilated: bool,
}

impl FilterShape {
    /// The shape of a dense layer.
    pub fn dense(filters: usize, channels: usize) -> Self {
        Self { filters, kernel: [1, 1], channels, groups: 1, is_dilated: false }
    }

    /// How many weights one filter has.
    pub fn filter_len(&self) -> usize {
        self.kernel[0] * self.kernel[1] * self.channels
    }

    /// Roughly the most memory that packing these weights takes, by any method.
    pub fn packed_bytes(&self) -> usize {
        let (groups, filters) = match self.is_depthwise() {
            true => (1, self.filters),
            false => (self.groups, self.filters / self.groups),
        };
        // One more line for each weight of a filter covers the indices that guide the packing.
        let lines = groups.saturating_mul(filters.div_ceil(LANES)).saturating_add(1);
        let lines = lines.saturating_mul(self.filter_len()).saturating_add(self.filters);
        lines.saturating_mul(size_of::<Line>())
    }

    /// How many taps lie side by side in a staged band.
    pub(super) fn taps_in_run(&self) -> usize {
        if self.is_dilated { 1 } else { self.kernel[1] }
    }

    pub(super) fn is_depthwise(&self) -> bool {
        self.channels == 1 && self.groups > 1 && self.filters == self.groups
    }
}

/// The whole numbers that a layer's input stands for: level `l` is `first + l * gap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    /// How many levels there are.
    pub levels: usize,
    /// The code of level 0.
    pub first: i32,
    /// The distance between codes: 2 for bipolar values, and negative if they fall.
    pub gap: i32,
    /// The code outside the image. It need not be a level's: bipolar values are padded with 0.
    pub pad: i32,
}

/// What is known about a layer's outputs when its weights are packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outputs {
    /// Nothing that helps.
    Any,
    /// There is one pixel, as when a dense layer is given one row.
    OnePixel,
    /// An image has many rows, from windows without dilation. The filters then run only with this stride.
    ManyRows {
        /// The distance between windows, down the image.
        stride: usize,
    },
}

impl Outputs {
    /// For an output of so many `pixels` in all, whose images have these axes.
    pub fn of(pixels: usize, [height, width]: [Axis; 2]) -> Self {
        /// Fewer rows, taken four at a time, would not keep several threads busy.
        const MANY_ROWS: usize = 14;
        /// A tile then lies in one row, and a narrower row would leave it short.
        const MIN_WIDTH: usize = 6;

        match pixels {
            1 => Self::OnePixel,
            _ if height.output >= MANY_ROWS
                && width.output >= MIN_WIDTH
                && height.dilation == 1 =>
            {
                Self::ManyRows { stride: height.stride }
            }
            _ => Self::Any,
        }
    }
}
