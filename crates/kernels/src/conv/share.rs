//! Cutting a layer's output, by pixels and by filters, into a share for each thread.

use std::ops::Range;

use crate::gemm::epilogue::Output;
use crate::gemm::layout::Layout;

/// A rectangle of the output, for one thread to [`run`](super::Convolution::run).
#[derive(Debug)]
pub struct Share<'a> {
    /// Counted over the whole batch.
    pub(super) first_pixel: usize,
    pub(super) panels: Range<usize>,
    pub(super) out: Output<'a>,
}

/// Roughly the cycles that a layer takes.
#[derive(Clone, Copy)]
pub(super) struct Work {
    /// For an output pixel. Shares of the filters divide this.
    pub multiply: f32,
    /// For the input of an output pixel. Each share of the filters repeats this.
    pub pack_input: f32,
    /// For reading the weights. Each share of the pixels repeats this.
    pub weights: f32,
    /// How many pixels take as long as one.
    pub pixels_at_once: usize,
}

/// The most pixels and panels in a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Size {
    pub pixels: usize,
    pub panels: usize,
}

impl Work {
    /// The cycles for a share of a layer with so many `panels`.
    pub(super) fn cycles(&self, size: Size, panels: usize) -> f32 {
        let part = size.panels as f32 / panels.max(1) as f32;
        size.pixels as f32 * (self.multiply * part + self.pack_input) + self.weights * part
    }

    /// The size at which the slowest of some `threads` is done soonest.
    pub(super) fn best_size(&self, whole: Size, threads: usize) -> Size {
        let size = |columns: usize| {
            let pixels =
                whole.pixels.div_ceil(threads / columns).next_multiple_of(self.pixels_at_once);
            Size { pixels: pixels.min(whole.pixels), panels: whole.panels.div_ceil(columns) }
        };
        let sizes = (1..=threads.min(whole.panels)).map(size);
        let cycles = |size: &Size| self.cycles(*size, whole.panels);
        sizes.min_by(|a, b| cycles(a).total_cmp(&cycles(b))).unwrap_or(whole)
    }
}

/// Cuts `out`, which starts at `first_pixel`, into shares of a size that is not 0.
pub(super) fn cut(
    mut out: Output,
    first_pixel: usize,
    layout: Layout,
    size: Size,
) -> impl Iterator<Item = Share> + Send {
    let (pixels, panels) = (out.pixels(), layout.panels());
    (0..pixels).step_by(size.pixels).flat_map(move |start| {
        let mut rows = out.split_off_pixels(size.pixels.min(pixels - start));
        (0..panels).step_by(size.panels).map(move |first| {
            let panels = first..panels.min(first + size.panels);
            let out = rows.split_off_channels(layout.panel(panels.end - 1).filters.end);
            Share { first_pixel: first_pixel + start, panels, out }
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORK: Work = Work { multiply: 1e3, pack_input: 1e2, weights: 1e3, pixels_at_once: 1 };

    #[test]
    fn one_row_is_cut_by_filters_and_a_large_image_by_pixels() {
        let size = |pixels, panels| WORK.best_size(Size { pixels, panels }, 4);
        assert_eq!(size(1, 16), Size { pixels: 1, panels: 4 });
        assert_eq!(size(2, 2), Size { pixels: 1, panels: 1 });
        assert_eq!(size(4000, 16), Size { pixels: 1000, panels: 16 });
    }
}
