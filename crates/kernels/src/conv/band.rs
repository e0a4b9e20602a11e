//! The input rows that some output pixels read, with their border, in the form that a method needs.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::filters::{Packing, Source, Staging};
use super::lookup::Lookup;
use super::schedule::Burst;
use super::windows::{PIECE, Windows};
use super::{Convolution, Line};
use crate::{Activations, Axis, Isa, map1};

#[derive(Default)]
pub(super) struct Band {
    /// For each output pixel, the staged pixel under the first tap of its window.
    pub corners: Vec<usize>,
    pub windows: Windows,
    /// The rows of the padded image that the band holds.
    rows: Range<usize>,
    staged: Vec<Line>,
    /// Codes with their border, for the methods that expand them further.
    codes: Vec<Line>,
}

/// An axis as it is in the band, which leaves out the pixels that a lone tap strides over.
pub(super) fn as_staged(axis: Axis) -> Axis {
    Axis { stride: if axis.kernel == 1 { 1 } else { axis.stride }, ..axis }
}

impl Band {
    /// The band's bytes, if the input already has them in the staged form.
    pub(super) fn find_in_input<'a>(
        &self,
        conv: &Convolution<'a>,
        image: usize,
    ) -> Option<&'a [u8]> {
        let (filters, [height, width]) = (conv.filters, conv.axes);
        let bytes = match (conv.input, filters.packing, filters.source) {
            (Activations::Floats(values), Packing::Floats, _) => bytemuck::cast_slice(values),
            (
                Activations::Levels(levels),
                Packing::Bytes,
                Source::Levels(Staging { gap: 1, first: 0, .. }),
            ) => levels,
            _ => return None,
        };
        let is_whole = |axis: Axis| {
            axis.pad_before == 0 && axis == as_staged(axis) && axis.span(axis.output) == axis.input
        };
        let (pixel_bytes, is_grouped) = (filters.staged_pixel_bytes(), filters.shape.groups > 1);
        let overruns = !pixel_bytes.is_multiple_of(filters.step_bytes());
        (is_whole(height) && is_whole(width) && !is_grouped && !overruns)
            .then(|| &bytes[(image * height.input + self.rows.start) * width.input * pixel_bytes..])
    }

    pub(super) fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.staged)
    }

    /// The staged bytes that can add to a sum. Rows of padding cannot, if it is staged as zeros.
    pub(super) fn live_bytes(&self, conv: &Convolution) -> Range<usize> {
        let [height, width] = conv.axes;
        let Source::Levels(Staging { pad: 0, .. }) = conv.filters.source else {
            return 0..usize::MAX;
        };
        let row_bytes = as_staged(width).span(width.output) * conv.filters.staged_pixel_bytes();
        let start_of = |row: usize| {
            let row = row.div_ceil(height.stride / as_staged(height).stride);
            (row.clamp(self.rows.start, self.rows.end) - self.rows.start) * row_bytes
        };
        start_of(height.pad_before)..start_of(height.pad_before + height.input)
    }

    /// Places the band under some output pixels of an image.
    pub(super) fn locate(&mut self, [height, width]: [Axis; 2], pixels: Range<usize>) {
        let (top, bottom) = (pixels.start / width.output, (pixels.end - 1) / width.output);
        self.rows = top * height.stride..top * height.stride + height.span(bottom - top + 1);
        self.corners.clear();
        let row_pitch = height.stride * width.span(width.output);
        for row in top..=bottom {
            let start = row * width.output;
            let columns = pixels.start.saturating_sub(start)..width.output.min(pixels.end - start);
            self.corners
                .extend(columns.map(|column| (row - top) * row_pitch + column * width.stride));
        }
    }

    /// Fills the band with one group's channels of one image. Returns the burst that they allow.
    pub(super) fn stage(
        &mut self,
        isa: Isa,
        conv: &Convolution,
        image: usize,
        group: usize,
        taps: &[usize],
    ) -> Burst {
        let (filters, width) = (conv.filters, as_staged(conv.axes[1]));
        let pixels = self.rows.len() * width.span(width.output);
        let len = pixels * filters.staged_channels();
        let frame = Frame { conv, image, group, rows: self.rows.clone() };
        let (levels, staging) = match (conv.input, filters.source) {
            (Activations::Levels(levels), Source::Levels(staging)) => (levels, staging),
            (Activations::Floats(values), Source::Floats { pad }) => {
                let out = room(&mut self.staged, len);
                frame.fill(values, pad, out, |from, to| to.copy_from_slice(from));
                return Burst::of(filters);
            }
            _ => panic!("the filters were packed for another kind of input"),
        };
        let (staged, shift) = (&mut self.staged, staging.shift);
        match filters.packing {
            Packing::Bytes => frame.fill_bytes(isa, levels, staging, room(staged, len)),
            Packing::Words => frame.fill_codes(isa, levels, staging, room(staged, len), i16::from),
            Packing::DepthwiseWords => {
                let value = move |code| i16::from(code).wrapping_add(shift as i16);
                frame.fill_codes(isa, levels, staging, room(staged, len), value);
            }
            Packing::Floats | Packing::DepthwiseFloats => {
                let value = move |code| (i32::from(code) + shift) as f32;
                frame.fill_codes(isa, levels, staging, room(staged, len), value);
            }
            Packing::Lookup(lookup) => {
                let codes = room(&mut self.codes, len.next_multiple_of(Lookup::CODES_AT_ONCE));
                frame.fill_bytes(isa, levels, staging, &mut codes[..len]);
                let tables = codes.len() / lookup.weights_per_index;
                lookup.write_tables(isa, codes, room(staged, tables * Lookup::TABLE_BYTES));
                if let Some(codes) = self.windows.survey(isa, lookup, (&codes[..len], pixels), taps)
                    && codes > filters.burst * filters.step_channels()
                {
                    let [steps, grain] =
                        [codes, PIECE].map(|codes| codes / filters.step_channels());
                    return Burst { steps, grain };
                }
            }
        }
        Burst::of(filters)
    }
}

/// The first `len` elements of a buffer that has a spare line after them, for a step that overruns.
fn room<T: Pod>(buffer: &mut Vec<Line>, len: usize) -> &mut [T] {
    let lines = (len * size_of::<T>()).div_ceil(size_of::<Line>()) + 1;
    if buffer.len() < lines {
        buffer.resize(lines, Line::zeroed());
    }
    &mut bytemuck::cast_slice_mut(buffer)[..len]
}

/// The part of the input that a band shows.
struct Frame<'a> {
    conv: &'a Convolution<'a>,
    image: usize,
    group: usize,
    rows: Range<usize>,
}

impl Frame<'_> {
    /// Writes each level's code.
    fn fill_bytes(&self, isa: Isa, levels: &[u8], staging: Staging, out: &mut [u8]) {
        match staging {
            Staging { gap: 1, first: 0, pad, .. } => {
                self.fill(levels, pad, out, |from, to| to.copy_from_slice(from));
            }
            _ => self.fill_codes(isa, levels, staging, out, |code| code),
        }
    }

    /// Writes the `value` of each level's code.
    fn fill_codes<T: Pod>(
        &self,
        isa: Isa,
        levels: &[u8],
        Staging { gap, first, pad, .. }: Staging,
        out: &mut [T],
        value: impl Fn(u8) -> T + Copy,
    ) {
        self.fill(levels, value(pad), out, |from, to| match gap {
            // Bytes are slow to multiply.
            1 => map1(isa, from, to, move |level| value(level.wrapping_add(first))),
            _ => {
                map1(isa, from, to, move |level| value(level.wrapping_mul(gap).wrapping_add(first)))
            }
        });
    }

    /// Writes the band's pixels: `pad` outside the image, and inside it what `convert` makes of `input`.
    fn fill<A, T: Pod>(
        &self,
        input: &[A],
        pad: T,
        out: &mut [T],
        convert: impl Fn(&[A], &mut [T]),
    ) {
        if out.is_empty() {
            return;
        }
        let ([height, width], shape) = (self.conv.axes, self.conv.filters.staged_shape());
        let (own, staged, all) =
            (shape.channels, self.conv.filters.staged_channels(), shape.channels * shape.groups);
        let border = |pixels: &mut [T]| {
            pixels.fill(pad);
            if own < staged {
                pixels.chunks_exact_mut(staged).for_each(|pixel| pixel[own..].fill(T::zeroed()));
            }
        };
        // The distance, in the padded image, between neighbours in the band.
        let [down, across] = [height, width].map(|axis| axis.stride / as_staged(axis).stride);
        let columns = as_staged(width).span(width.output);
        let left = width.pad_before.div_ceil(across).min(columns);
        let skipped = (left * across).saturating_sub(width.pad_before).min(width.input);
        let inside = (width.input - skipped).div_ceil(across).min(columns - left);
        for (row, out) in self.rows.clone().zip(out.chunks_exact_mut(columns * staged)) {
            let Some(row) =
                (row * down).checked_sub(height.pad_before).filter(|&row| row < height.input)
            else {
                border(out);
                continue;
            };
            let from = &input[((self.image * height.input + row) * width.input + skipped) * all..];
            let (before, rest) = out.split_at_mut(left * staged);
            let (to, after) = rest.split_at_mut(inside * staged);
            border(before);
            border(after);
            if all == own && own == staged && across == 1 {
                convert(&from[..to.len()], to);
                continue;
            }
            for (from, to) in from.chunks(all * across).zip(to.chunks_exact_mut(staged)) {
                convert(&from[self.group * own..][..own], &mut to[..own]);
                to[own..].fill(T::zeroed());
            }
        }
    }
}
