//! Walking a share of the output, one band at a time.

use std::ops::Range;

use super::band::{Band, in_band};
use super::filters::{Filters, Packing};
use super::scratch::{BandScratch, Scratch};
use super::share::{self, Share, Size, Work};
use super::winograd::Rows;
use super::winograd::bytes::{self, OnBytes};
use super::winograd::words::{self, OnWords};
use crate::activations::{Activations, ActivationsMut};
use crate::axis::Axis;
use crate::cpu::Features;
use crate::gemm::driver::{self, Windows};
use crate::gemm::epilogue::{Epilogue, Output};
use crate::gemm::kernel::{Method, TABLE_ROWS};
use crate::gemm::packed::PackedWeights;
use crate::gemm::tile::CHUNK;
use crate::poll::Poll;

const CYCLES_IN_A_NANOSECOND: f32 = 2.5;

/// The most work on a band between two polls. Each slice reads all the weights again, so this is
/// more than the band of any usual layer takes.
const SLICE_NANOS: f32 = 2e7;

/// Beyond this, a band grows no further with the height of its windows.
const MAX_SHARED_ROWS: usize = 8;

/// A convolution of a batch of images.
#[derive(Clone, Copy, Debug)]
pub struct Convolution<'a> {
    /// The height and the width.
    pub axes: [Axis; 2],
    /// The images, `[batch, height, width, channels]`, of the kind that the filters were packed for.
    pub input: Activations<'a>,
    /// The weights.
    pub filters: &'a Filters,
    /// What happens to the sums.
    pub epilogue: &'a Epilogue,
    /// What the epilogue adds, in the shape of the whole output.
    pub residual: Option<Activations<'a>>,
}

/// The part of a share that one band serves.
struct Part<'a> {
    image: Activations<'a>,
    /// Counted within the image.
    pixels: Range<usize>,
    panels: Range<usize>,
    out: Output<'a>,
    poll: &'a Poll<'a>,
    /// Roughly how long a pixel's products take.
    pixel_nanos: f32,
}

impl<'a> Convolution<'a> {
    /// Cuts `out` into at most one share for each of some `threads`. It has consecutive output
    /// pixels, counted over the whole batch from `first_pixel`, and is not empty.
    pub fn shares(
        &self,
        threads: usize,
        first_pixel: usize,
        out: ActivationsMut<'a>,
    ) -> impl Iterator<Item = Share<'a>> + Send + use<'a> {
        let Filters { isa, shape, .. } = *self.filters;
        let residual = self.residual.map(|residual| residual.skip(first_pixel * shape.filters));
        let (out, layout) = (
            Output::new(isa, self.epilogue, self.filters.largest_sum(), residual, out),
            self.filters.kernel().layout(),
        );
        let whole = Size { pixels: out.pixels(), panels: layout.panels() };
        let size = if threads == 1 { whole } else { self.work().best_size(whole, threads) };
        share::cut(out, first_pixel, layout, size)
    }

    /// Computes a share. Returns whether a NaN was given a level.
    pub fn run(&self, share: Share) -> bool {
        self.run_until(share, &Poll::never())
    }

    /// Like [`run`](Self::run), but leaves the rest of the share stale once `poll` says to stop.
    pub fn run_until(&self, mut share: Share, poll: &Poll) -> bool {
        /// With so many pixels in a band, decoding the weights for each takes too little to matter.
        const MANY_PIXELS: usize = 512;

        let (Packing::Direct(weights), band_pixels) =
            (&self.filters.packing, || self.band_rows() * self.axes[1].output)
        else {
            return self.run_bands(share, false, poll);
        };
        let has_short_bands = |_: &usize| band_pixels() < MANY_PIXELS.min(share.out.pixels());
        let Some(block) = weights.reusable_panels().filter(has_short_bands) else {
            return self.run_bands(share, false, poll);
        };
        // Each block of filters is decoded once, and meets all the bands.
        let mut saw_nan = false;
        for first in share.panels.clone().step_by(block) {
            let panels = first..share.panels.end.min(first + block);
            let out =
                share.out.split_off_channels(weights.layout.panel(panels.end - 1).filters.end);
            saw_nan |=
                self.run_bands(Share { first_pixel: share.first_pixel, panels, out }, true, poll);
        }
        saw_nan
    }

    fn run_bands(
        &self,
        Share { mut first_pixel, panels, mut out }: Share,
        keeps_decoded: bool,
        poll: &Poll,
    ) -> bool {
        let pixel_nanos = self.work().multiply / CYCLES_IN_A_NANOSECOND;
        let ([height, width], shape) = (self.axes, self.filters.shape);
        let (image_pixels, band_rows) = (height.output * width.output, self.band_rows());
        let image_len = height.input * width.input * shape.groups * shape.channels;
        let mut saw_nan = false;
        Scratch::with(|scratch| {
            scratch.rest.spare.kept_panels = keeps_decoded.then_some(0..0);
            while out.pixels() > 0 && !poll.stops(0) {
                let (image, start) = (first_pixel / image_pixels, first_pixel % image_pixels);
                let most = band_rows * width.output - start % width.output;
                let count = most.min(image_pixels - start).min(out.pixels());
                let part = Part {
                    image: self.input.skip(image * image_len),
                    pixels: start..start + count,
                    panels: panels.clone(),
                    out: out.split_off_pixels(count),
                    poll,
                    pixel_nanos,
                };
                saw_nan |= match &self.filters.packing {
                    Packing::Direct(weights) => self.run_direct(weights, part, scratch),
                    Packing::OnWords(_) | Packing::OnBytes(_) => self.run_winograd(part, scratch),
                };
                first_pixel += count;
            }
        });
        saw_nan
    }

    /// Roughly how long so many output pixels take on one thread.
    pub fn nanos(&self, pixels: usize) -> usize {
        (self.work().cycles(Size { pixels, panels: 1 }, 1) / CYCLES_IN_A_NANOSECOND) as usize
    }

    /// The most memory that a call of [`run`](Self::run) keeps its input and any decoded weights in.
    pub fn scratch_bytes(&self) -> usize {
        let ([height, width], shape) = (self.axes.map(in_band), self.filters.shape);
        if height.output == 0 || width.output == 0 {
            return 0;
        }
        let (rows, other_bytes) = match &self.filters.packing {
            Packing::Direct(weights) => (height.span(self.band_rows()), weights.decoded_bytes()),
            Packing::OnWords(_) => ((2 * words::ROWS - 1) * height.stride, 0),
            Packing::OnBytes(winograd) => {
                let pixels = (self.band_rows() + 1).saturating_mul(width.output + 1);
                (height.span(self.band_rows()), pixels.saturating_mul(winograd.pixel_bytes()))
            }
        };
        // Beside its packed form, a pixel may have a byte for each channel, or a float if those are
        // rounded, two terms for each group, and the start of a window.
        let channel_bytes = if self.filters.kernel().method() == Method::Rounded { 4 } else { 1 };
        let pixel_bytes = self.filters.kernel().layout().pixel_bytes()
            + shape.groups * (channel_bytes * shape.channels + 8)
            + size_of::<usize>();
        rows.saturating_mul(width.span(width.output))
            .saturating_mul(pixel_bytes)
            .saturating_add(other_bytes)
    }

    fn work(&self) -> Work {
        /// For staging a channel of the input, and for a channel's epilogue.
        const CHANNEL_CYCLES: f32 = 0.25;

        let ([height, width], shape) = (self.axes.map(in_band), self.filters.shape);
        let mut cycles = self.filters.kernel().cycles();
        let (multiply, pixels_at_once) = match self.filters.packing {
            Packing::Direct(_) => (cycles.multiply, self.rows_at_once()),
            Packing::OnWords(_) => {
                (OnWords::cycles(shape, cycles.multiply), words::ROWS * width.output.max(1))
            }
            Packing::OnBytes(_) => {
                cycles.weights *= bytes::POINTS as f32;
                (OnBytes::cycles(self.filters.kernel()), bytes::SIDE * width.output.max(1))
            }
        };
        let staging = CHANNEL_CYCLES * (shape.groups * shape.channels) as f32 / 4.0;
        Work {
            multiply: multiply + CHANNEL_CYCLES * shape.filters as f32,
            pack_input: (cycles.pack_input + staging) * height.stride as f32 * width.stride as f32,
            // Tables read the codes once for each few rows, however those are shared out.
            weights: if self.rows_at_once() > 1 { 0.0 } else { cycles.weights },
            pixels_at_once,
        }
    }

    /// How many rows of the output a band serves.
    fn band_rows(&self) -> usize {
        if let Packing::OnWords(_) = self.filters.packing {
            return words::ROWS;
        }
        // A packed band should stay in the second-level cache, beside a panel of weights. CPUs with
        // AVX-512 have larger ones.
        let room = match self.filters.kernel().method() {
            // Each band reads all the codes again, and here only the rows need the second-level cache.
            Method::Rounded => 1 << 20,
            _ if self.filters.isa.has(Features::AVX512_BW) => 384 << 10,
            _ => 192 << 10,
        };
        let [height, width] = self.axes.map(in_band);
        let (pixel_bytes, least_pixels, together) = match &self.filters.packing {
            Packing::OnBytes(winograd) => {
                (winograd.pixel_bytes(), CHUNK * bytes::SIDE * bytes::SIDE, bytes::SIDE)
            }
            _ => (
                self.filters.kernel().layout().pixel_bytes(),
                CHUNK,
                if width.output == 1 { self.rows_at_once() } else { 1 },
            ),
        };
        let row_bytes = pixel_bytes.saturating_mul(width.span(width.output));
        // Each band stages the rows that it shares with the next, which must not be most of them.
        let shared = (height.span(1) / height.stride).saturating_sub(1).min(MAX_SHARED_ROWS);
        let most = (room / row_bytes.saturating_mul(height.stride).max(1))
            .max(least_pixels.div_ceil(width.output))
            .max(if row_bytes <= room { 2 * shared } else { 0 });
        let even = height.output.div_ceil(height.output.div_ceil(most));
        even.next_multiple_of(together).min(height.output)
    }

    /// How many pixels share a pass over the weights by tables, or else 1.
    fn rows_at_once(&self) -> usize {
        let Packing::Direct(PackedWeights { tables: Some(tables), .. }) = &self.filters.packing
        else {
            return 1;
        };
        if tables.least_rows(self.filters.shape.filters) <= TABLE_ROWS { TABLE_ROWS } else { 1 }
    }

    fn run_direct(&self, weights: &PackedWeights, mut part: Part, scratch: &mut Scratch) -> bool {
        let (Filters { isa, shape, border, .. }, layout) = (self.filters, &weights.layout);
        let (axes @ [_, width], Scratch { band: buffer, rest }) = (self.axes.map(in_band), scratch);
        let BandScratch { packed, places, sums, spare } = rest;
        let rows = part.pixels.start / width.output..part.pixels.end.div_ceil(width.output);
        let band = Band::new(self.axes, rows, shape.kernel[0]);
        let bytes = band.stage(*isa, part.image, *border, layout, buffer);
        weights.pack_input(*isa, bytes, band.pixels() * shape.groups, packed);
        places.set_window(axes, shape.groups, layout);
        places.set_starts(axes, shape.groups, part.pixels);
        places.add_up_windows(&packed.cell_terms);

        let (live, row_bytes) = (band.live_rows(*border), band.columns * layout.pixel_bytes());
        // Under a dilated kernel, staging the band can take longer than the products.
        if part.poll.stops(band.pixels() * layout.pixel_bytes() / 8) {
            return false;
        }
        // A band has at least a whole row, which may be of any length.
        let slice = ((SLICE_NANOS / part.pixel_nanos) as usize).min(places.starts.len());
        let mut saw_nan = false;
        let together = match self.rows_at_once() {
            1 => weights.chunk_rows(*isa),
            // This is also two short chunks, for any rows that tables leave.
            _ => 3 * TABLE_ROWS,
        };
        for starts in places.starts.chunks(slice.max(1).next_multiple_of(together)) {
            let windows = Windows {
                input: packed.bytes(bytes),
                starts,
                steps: &places.steps,
                live: live.start * row_bytes..live.end * row_bytes,
                terms: &places.window_terms,
                segment: packed.segment,
            };
            let out = part.out.split_off_pixels(starts.len());
            saw_nan |= driver::multiply(&windows, weights, part.panels.clone(), [sums, spare], out);
            if part.poll.stops((starts.len() as f32 * part.pixel_nanos) as usize) {
                break;
            }
        }
        saw_nan
    }

    fn run_winograd(&self, mut part: Part, scratch: &mut Scratch) -> bool {
        let (Filters { isa, border, packing, .. }, axes @ [height, width]) =
            (self.filters, self.axes.map(in_band));
        let (top, first) = (part.pixels.start / width.output, part.pixels.start % width.output);
        let (rows, taps) = match packing {
            // Every phase has all of its rows, even if its weights do not.
            Packing::OnWords(_) => (words::ROWS, words::ROWS * height.stride),
            _ => (part.pixels.end.div_ceil(width.output) - top, height.kernel),
        };
        let (band, layout) =
            (Band::new(self.axes, top..top + rows, taps), &self.filters.kernel().layout());
        let band = band.stage(*isa, part.image, *border, layout, &mut scratch.band);
        // The rows are computed whole, so very long ones are sliced by filters.
        let pixels = rows * width.output;
        let panel_nanos = pixels as f32 * part.pixel_nanos / layout.panels() as f32;
        let slice = ((SLICE_NANOS / panel_nanos) as usize).min(part.panels.len()).max(1);
        let mut saw_nan = false;
        for start in part.panels.clone().step_by(slice) {
            let panels = start..part.panels.end.min(start + slice);
            if part.poll.stops((panels.len() as f32 * panel_nanos) as usize) {
                break;
            }
            let out = part.out.split_off_channels(layout.panel(panels.end - 1).filters.end);
            let rows = Rows { band, axes, pixels: first..first + part.pixels.len(), panels };
            saw_nan |= match packing {
                Packing::OnWords(winograd) => winograd.run(*isa, rows, &mut scratch.rest, out),
                Packing::OnBytes(winograd) => winograd.run(*isa, rows, &mut scratch.rest, out),
                Packing::Direct(_) => unreachable!("direct weights take `run_direct`"),
            };
        }
        saw_nan
    }
}
