//! The input rows that some output pixels read, with their border, in the form that a method needs.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::filters::{Packing, Source};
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

impl Band {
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
        let (filters, width) = (conv.filters, conv.axes[1]);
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
                    Packing::Floats | Packing::Depthwise => {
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
        let columns = width.span(width.output);
        let left = width.pad_before.min(columns);
        let inside = width.input.min(columns - left);
        for (row, out) in self.rows.clone().zip(out.chunks_exact_mut(columns * staged)) {
            let Some(row) = row.checked_sub(height.pad_before).filter(|&row| row < height.input)
            else {
                border(out);
                continue;
            };
            let from =
                &input[(self.image * height.input + row) * width.input * all..][..inside * all];
            let (before, rest) = out.split_at_mut(left * staged);
            let (to, after) = rest.split_at_mut(inside * staged);
            border(before);
            border(after);
            if all == own && own == staged {
                convert(from, to);
                continue;
            }
            for (from, to) in from.chunks_exact(all).zip(to.chunks_exact_mut(staged)) {
                convert(&from[self.group * own..][..own], &mut to[..own]);
                to[own..].fill(T::zeroed());
            }
        }
    }
}
