//! A thread's buffers, and the lists in them that lead each window through a band.

use std::cell::Cell;
use std::ops::Range;

use crate::axis::Axis;
use crate::gemm::kernel::{Buffer, PackedInput};
use crate::gemm::layout::Layout;
use crate::gemm::tile::Steps;

/// The most that a thread keeps for its next layer. A band is sized for the second-level cache, so
/// only very long rows need more, and those take far longer than allocating does.
const MAX_KEPT_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Scratch {
    pub band: Buffer,
    pub rest: BandScratch,
}

/// What the work on a staged band needs.
#[derive(Default)]
pub(super) struct BandScratch {
    pub packed: PackedInput,
    pub places: Places,
    pub sums: Buffer,
    /// For decoded weights, or for sums that wait for the epilogue.
    pub spare: Buffer,
}

impl Scratch {
    /// Lends this thread's scratch. Calls may nest, since a poll can run any code.
    pub(super) fn with<R>(work: impl FnOnce(&mut Self) -> R) -> R {
        thread_local!(static KEPT: Cell<Option<Box<Scratch>>> = const { Cell::new(None) });

        let mut scratch = KEPT.take().unwrap_or_default();
        let result = work(&mut scratch);
        if scratch.bytes() <= MAX_KEPT_BYTES {
            KEPT.set(Some(scratch));
        }
        result
    }

    /// About how much memory it has, if the last band is what made it grow.
    fn bytes(&self) -> usize {
        let BandScratch { packed, places: Places { starts, window_terms, taps, .. }, sums, spare } =
            &self.rest;
        let buffers = [self.band.bytes(), packed.bytes(&[]), sums.bytes(), spare.bytes()];
        buffers.map(<[u8]>::len).iter().sum::<usize>()
            + (starts.capacity() + taps.capacity()) * size_of::<usize>()
            + (window_terms.capacity() + packed.cell_terms.capacity()) * size_of::<i32>()
    }
}

/// Where the windows lie in a band. Positions are counted in cells.
#[derive(Default)]
pub(super) struct Places {
    /// The first tap of each output pixel's window.
    pub starts: Vec<usize>,
    pub steps: Steps,
    /// The sum of the cells' terms over the window at each cell.
    pub window_terms: Vec<i32>,
    /// Each tap's distance from the first.
    taps: Vec<usize>,
}

impl Places {
    /// Places the taps and the steps of a window. The axes are the band's.
    pub(super) fn set_window(
        &mut self,
        [height, width]: [Axis; 2],
        groups: usize,
        layout: &Layout,
    ) {
        self.taps.clear();
        for row in 0..height.kernel {
            let start = row * height.dilation * width.span(width.output);
            self.taps.extend((0..width.kernel).map(|at| (start + at * width.dilation) * groups));
        }
        let cell_bytes = layout.cell_bytes();
        let runs = self.taps.iter().step_by(layout.run_taps()).map(|tap| tap * cell_bytes);
        self.steps.set(layout, runs, height.kernel);
    }

    /// Places the windows of some output pixels, in a band that starts with the first one's row.
    pub(super) fn set_starts(
        &mut self,
        [height, width]: [Axis; 2],
        groups: usize,
        pixels: Range<usize>,
    ) {
        let (across, down) =
            (width.stride * groups, height.stride * width.span(width.output) * groups);
        let (first, len) = (pixels.start % width.output, pixels.len());
        self.starts.clear();
        let mut add = |mut start: usize, count: usize| {
            // The baseline's vectors are slow to multiply 64-bit numbers.
            let next = |_| {
                start += across;
                start - across
            };
            self.starts.extend((0..count).map(next));
        };
        if down == across * width.output {
            return add(first * across, len);
        }
        for row in 0..(first + len).div_ceil(width.output) {
            let start = row * width.output;
            let columns = first.saturating_sub(start)..width.output.min(first + len - start);
            add(row * down + columns.start * across, columns.len());
        }
    }

    pub(super) fn add_up_windows(&mut self, cell_terms: &[i32]) {
        let reach = self.taps.last().copied().unwrap_or(0);
        self.window_terms.clear();
        self.window_terms.resize(cell_terms.len().saturating_sub(reach), 0);
        for &tap in self.taps.iter().filter(|_| !cell_terms.is_empty()) {
            for (window, &cell) in self.window_terms.iter_mut().zip(&cell_terms[tap..]) {
                *window = window.wrapping_add(cell);
            }
        }
    }
}
