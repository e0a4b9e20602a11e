//! The rows of an image that some output pixels read, with their border.

use std::ops::Range;

use bytemuck::Pod;

use crate::activations::Activations;
use crate::axis::Axis;
use crate::cpu::Isa;
use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::Buffer;
use crate::gemm::layout::Layout;
use crate::map::map1;

/// An axis as it is in a band, which leaves out the pixels that a lone tap strides over.
pub(super) fn in_band(axis: Axis) -> Axis {
    Axis { stride: if axis.kernel == 1 { 1 } else { axis.stride }, ..axis }
}

/// What an image is padded with, and how a band holds its values.
#[derive(Clone, Copy, Debug)]
pub(super) enum Border {
    Levels(Encoding),
    Floats { pad: f32, adds_nothing: bool },
}

pub(super) struct Band {
    /// The height and the width of the image.
    axes: [Axis; 2],
    /// The rows of the padded image, as [`in_band`] counts them.
    rows: Range<usize>,
    /// The pixels in a row.
    pub columns: usize,
}

impl Band {
    /// The band under some rows of the output, whose windows are `kernel_height` taps tall.
    pub(super) fn new(axes: [Axis; 2], output_rows: Range<usize>, kernel_height: usize) -> Self {
        let [height, width] = axes.map(in_band);
        let top = output_rows.start * height.stride;
        let rows = top..top + Axis { kernel: kernel_height, ..height }.span(output_rows.len());
        Self { axes, rows, columns: width.span(width.output) }
    }

    pub(super) fn pixels(&self) -> usize {
        self.rows.len() * self.columns
    }

    /// The rows of the band that can add to a sum.
    pub(super) fn live_rows(&self, border: Border) -> Range<usize> {
        let (Border::Levels(Encoding { pad: 0, .. }) | Border::Floats { adds_nothing: true, .. }) =
            border
        else {
            return 0..self.rows.len();
        };
        let height = self.axes[0];
        let position = |row: usize| {
            let row = row.div_ceil(height.stride / in_band(height).stride);
            row.clamp(self.rows.start, self.rows.end) - self.rows.start
        };
        position(height.pad_before)..position(height.pad_before + height.input)
    }

    /// The band's bytes for an `image`: the image's own if they will do, or else a copy in `buffer`.
    pub(super) fn stage<'a>(
        &self,
        isa: Isa,
        image: Activations<'a>,
        border: Border,
        layout: &Layout,
        buffer: &'a mut Buffer,
    ) -> &'a [u8] {
        let channels = layout.shape.channels * layout.shape.groups;
        let is_whole = |axis: Axis| {
            axis.pad_before == 0 && axis == in_band(axis) && axis.span(axis.output) == axis.input
        };
        let is_converted = matches!(border, Border::Levels(encoding) if !encoding.keeps_levels());
        let is_inside = self.axes.into_iter().all(is_whole) && self.rows.end <= self.axes[0].input;
        if is_inside && !is_converted && !layout.overruns() {
            return image.skip(self.rows.start * self.columns * channels).as_bytes().0;
        }
        match (image, border) {
            (Activations::Floats(values), Border::Floats { pad, .. }) => {
                self.fill(values, channels, pad, buffer, |from, to| to.copy_from_slice(from));
            }
            (Activations::Levels(levels), Border::Levels(Encoding { first, gap, pad, .. })) => {
                self.fill(levels, channels, pad, buffer, |from, to| match gap {
                    _ if !is_converted => to.copy_from_slice(from),
                    // Bytes are slow to multiply.
                    1 => map1(isa, from, to, move |level| level.wrapping_add(first)),
                    _ => map1(isa, from, to, move |level| {
                        level.wrapping_mul(gap).wrapping_add(first)
                    }),
                });
            }
            _ => panic!("the filters were packed for another kind of input"),
        }
        buffer.bytes()
    }

    /// Writes the band's pixels: `pad` outside the image, and inside it what `convert` makes of it.
    fn fill<T: Pod>(
        &self,
        image: &[T],
        channels: usize,
        pad: T,
        buffer: &mut Buffer,
        convert: impl Fn(&[T], &mut [T]),
    ) {
        let out = buffer.reserve::<T>(self.pixels() * channels);
        if channels == 0 {
            return;
        }
        // The distance, in the padded image, between neighbours in the band.
        let [down, across] = self.axes.map(|axis| axis.stride / in_band(axis).stride);
        let [height, width] = self.axes;
        let left = width.pad_before.div_ceil(across).min(self.columns);
        let skipped = (left * across).saturating_sub(width.pad_before).min(width.input);
        let inside = (width.input - skipped).div_ceil(across).min(self.columns - left);
        for (row, out) in self.rows.clone().zip(out.chunks_exact_mut(self.columns * channels)) {
            let row = (row * down).checked_sub(height.pad_before);
            let Some(row) = row.filter(|&row| row < height.input) else {
                out.fill(pad);
                continue;
            };
            let from = &image[(row * width.input + skipped) * channels..];
            let (before, rest) = out.split_at_mut(left * channels);
            let (to, after) = rest.split_at_mut(inside * channels);
            before.fill(pad);
            after.fill(pad);
            if across == 1 {
                convert(&from[..to.len()], to);
                continue;
            }
            for (from, to) in from.chunks(across * channels).zip(to.chunks_exact_mut(channels)) {
                convert(&from[..channels], to);
            }
        }
    }
}
