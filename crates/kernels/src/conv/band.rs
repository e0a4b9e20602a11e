//! The input rows that some output pixels read, with their border, in the form that a method needs.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::filters::{Packing, Source, Staging};
use super::schedule::Schedule;
use super::{Convolution, Line};
use crate::{Activations, Axis, Isa, map1};

#[derive(Default)]
pub(super) struct Band {
    /// For each output pixel, the staged pixel under the first tap of its window.
    pub corners: Vec<usize>,
    /// For table lookup, the sum of the levels in the window at each staged pixel.
    pub window_sums: Vec<i32>,
    /// The rows of the padded image that the band holds.
    rows: Range<usize>,
    staged: Vec<Line>,
    /// Levels with their border, for the methods that expand them further.
    levels: Vec<Line>,
    pixel_sums: Vec<i32>,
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

    /// Fills the band with one group's channels of one image.
    pub(super) fn stage(
        &mut self,
        isa: Isa,
        conv: &Convolution,
        image: usize,
        group: usize,
        schedule: &Schedule,
    ) {
        let (filters, width) = (conv.filters, as_staged(conv.axes[1]));
        let (pixels, channels) =
            (self.rows.len() * width.span(width.output), filters.staged_channels());
        let len = pixels * channels;
        let frame = Frame { conv, image, group, rows: self.rows.clone() };
        match (conv.input, filters.source) {
            (Activations::Floats(values), Source::Floats { pad }) => {
                frame.fill(values, pad, room(&mut self.staged, len), |from, to| {
                    to.copy_from_slice(from)
                });
            }
            (Activations::Levels(levels), Source::Levels(staging)) => {
                let code =
                    move |level: u8| level.wrapping_mul(staging.gap).wrapping_add(staging.first);
                let encode = |from: &[u8], to: &mut [u8]| match (staging.gap, staging.first) {
                    (1, 0) => to.copy_from_slice(from),
                    _ => map1(isa, from, to, code),
                };
                match filters.packing {
                    Packing::Bytes => {
                        frame.fill(levels, staging.pad, room(&mut self.staged, len), encode)
                    }
                    Packing::Words => frame.fill(
                        levels,
                        staging.pad.into(),
                        room(&mut self.staged, len),
                        |from, to| {
                            map1(isa, from, to, move |level| i16::from(code(level)));
                        },
                    ),
                    Packing::DepthwiseWords => {
                        let value =
                            move |code: u8| i16::from(code).wrapping_add(staging.shift as i16);
                        frame.fill(
                            levels,
                            value(staging.pad),
                            room(&mut self.staged, len),
                            |from, to| {
                                map1(isa, from, to, move |level| value(code(level)));
                            },
                        );
                    }
                    Packing::Floats | Packing::DepthwiseFloats => {
                        let value = move |code: u8| (i32::from(code) + staging.shift) as f32;
                        frame.fill(
                            levels,
                            value(staging.pad),
                            room(&mut self.staged, len),
                            |from, to| {
                                map1(isa, from, to, move |level| value(code(level)));
                            },
                        );
                    }
                    Packing::Lookup(lookup) => {
                        let codes = room(&mut self.levels, len.next_multiple_of(16));
                        frame.fill(levels, staging.pad, &mut codes[..len], encode);
                        let tables =
                            room(&mut self.staged, codes.len() / lookup.weights_per_index * 16);
                        lookup.write_tables(isa, codes, tables);
                        self.sum_windows(isa, pixels, channels, &schedule.taps);
                    }
                }
            }
            _ => panic!("the filters were packed for another kind of input"),
        }
    }

    fn sum_windows(&mut self, isa: Isa, pixels: usize, channels: usize, taps: &[usize]) {
        let windows = pixels - taps[taps.len() - 1];
        self.pixel_sums.clear();
        self.pixel_sums.resize(pixels, 0);
        self.window_sums.clear();
        self.window_sums.resize(windows, 0);
        let codes: &[u8] = bytemuck::cast_slice(&self.levels);
        let (pixel_sums, window_sums) = (&mut self.pixel_sums[..], &mut self.window_sums[..]);
        isa.vectorize(
            #[inline(always)]
            || {
                let add_up = |codes: &[u8]| codes.iter().map(|&code| i32::from(code)).sum::<i32>();
                for (sum, pixel) in pixel_sums.iter_mut().zip(codes.chunks_exact(channels.max(1))) {
                    // A piece of fixed size is summed by one instruction.
                    let (pieces, rest) = pixel.as_chunks::<32>();
                    *sum = add_up(rest);
                    for piece in pieces {
                        *sum += add_up(piece);
                    }
                }
                for &tap in taps {
                    for (window, pixel) in window_sums.iter_mut().zip(&pixel_sums[tap..]) {
                        *window += pixel;
                    }
                }
            },
        );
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
