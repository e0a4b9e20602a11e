//! Convolution of channels-last images. A dense layer is the case of a 1×1 kernel.
//!
//! A band of input rows is first staged, with its border, in the form that the method reads. A row
//! of the kernel is then one contiguous run, so no patches are gathered. A tile of a few pixels
//! keeps its sums in registers while it walks the runs against one 64-byte line of weights a step.
//! The sums of a few dozen pixels and 64 filters then pass through the output stage.
//!
//! | Method | Operands | Products in a step, for each pixel |
//! |---|---|---|
//! | [`lookup`] | 1- or 2-bit weights, a few bits of input | 256 or 128 |
//! | [`multiply::ByteProducts`] | products that can be summed in 16 bits | 64 |
//! | [`multiply::WordProducts`] | up to 8 bits each | 32 |
//! | [`multiply::FloatProducts`] | anything | 16 |
//! | [`depthwise`] | anything | 32 or 16 |
//!
//! Where the [`Outputs`] are known ahead, one pixel can use [`paired`] weights, and many rows of
//! word products can use [`winograd`]'s method.

mod arithmetic;
mod band;
mod depthwise;
mod filters;
mod layer;
mod lookup;
mod multiply;
mod paired;
mod schedule;
#[cfg(test)]
mod tests;
mod tile;
mod windows;
mod winograd;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::cell::RefCell;
use std::ops::Range;

use self::band::Band;
use self::filters::Packing;
pub use self::filters::{Filters, Method};
pub use self::layer::{Coding, FilterShape, Outputs};
use self::multiply::{ByteProducts, FloatProducts, WordProducts};
use self::paired::Paired;
use self::schedule::{Burst, Schedule};
use self::tile::Job;
use crate::stage::Patch;
use crate::{Activations, ActivationsMut, Axis, Isa, OutputStage};

/// Filters whose sums go to the output stage together.
const PANEL: usize = 64;
/// Pixels whose sums go to the output stage together.
const CHUNK: usize = Patch::MAX_PIXELS;
/// A staged band should stay in the second-level cache, beside a panel of weights.
const BAND_BYTES: usize = 192 << 10;

/// A cache line, and the widest vector.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// One pixel's sums for a panel: `i32` while they are added up, and then the bits of an `f32`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Sums([i32; PANEL]);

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
    pub stage: &'a OutputStage,
    /// What the stage adds, in the shape of the whole output.
    pub residual: Option<Activations<'a>>,
}

/// The output pixels that one band serves.
struct Part {
    image: usize,
    pixels: Range<usize>,
    /// How many pixels of the caller's share come before them.
    done: usize,
}

#[derive(Default)]
struct Scratch {
    band: Band,
    schedule: Schedule,
    /// Two chunks, of which only Winograd's method needs the second.
    sums: Vec<Sums>,
    /// The rows of input that Winograd's method has combined.
    at_points: Vec<i16>,
}

impl Convolution<'_> {
    /// Computes consecutive output pixels, counted over the whole batch from `first_pixel`, until
    /// `out` is full. Returns whether a NaN was given a level.
    pub fn run(&self, isa: Isa, first_pixel: usize, mut out: ActivationsMut) -> bool {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

        if out.len() == 0 {
            return false;
        }
        let ([height, width], filters) =
            (self.axes.map(band::as_staged), self.filters.shape.filters);
        let most_rows = self.most_band_rows();
        let band_pixels = height.output.div_ceil(height.output.div_ceil(most_rows)) * width.output;
        let image_pixels = height.output * width.output;

        let residual = self.residual.map(|residual| residual.skip(first_pixel * filters));
        let own = Convolution { residual, ..*self };
        let (mut done, total, mut saw_nan) = (0, out.len() / filters, false);
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.sums.resize(2 * CHUNK, Sums([0; PANEL]));
            while done < total {
                let (image, start) =
                    ((first_pixel + done) / image_pixels, (first_pixel + done) % image_pixels);
                let at_points = self.filters.at_points.as_deref();
                let most =
                    at_points.map_or(band_pixels, |_| self.pixels_at_once() - start % width.output);
                let count = most.min(image_pixels - start).min(total - done);
                let part = Part { image, pixels: start..start + count, done };
                saw_nan |= match at_points {
                    Some(at_points) => own.run_at_points(isa, scratch, at_points, part, &mut out),
                    None => own.run_band(isa, scratch, part, &mut out),
                };
                done += count;
            }
        });
        saw_nan
    }

    /// How many pixels take as long as one. Threads should each take a multiple of this.
    pub fn pixels_at_once(&self) -> usize {
        self.filters.at_points.as_ref().map_or(1, |_| winograd::ROWS * self.axes[1].output.max(1))
    }

    /// The most memory that one call of [`run`](Self::run) stages its input in.
    pub fn band_bytes(&self) -> usize {
        let [height, width] = self.axes.map(band::as_staged);
        if height.output == 0 || width.output == 0 {
            return 0;
        }
        let rows = match self.filters.at_points {
            Some(_) => 2 * winograd::band_height(height).span(winograd::ROWS),
            // A band that starts within a row reaches into one more.
            None => height.span(height.output.min(self.most_band_rows() + 1)),
        };
        let pixel_bytes = self.filters.staged_pixel_bytes();
        rows.saturating_mul(width.span(width.output)).saturating_mul(pixel_bytes)
    }

    /// How many rows of the output a band serves.
    fn most_band_rows(&self) -> usize {
        let [height, width] = self.axes.map(band::as_staged);
        let row_bytes =
            self.filters.staged_pixel_bytes() * width.span(width.output) * height.stride;
        (BAND_BYTES / row_bytes.max(1)).max(CHUNK.div_ceil(width.output))
    }

    /// Returns whether a NaN was given a level.
    fn run_band(
        &self,
        isa: Isa,
        Scratch { band, schedule, sums, .. }: &mut Scratch,
        Part { image, pixels, done }: Part,
        out: &mut ActivationsMut,
    ) -> bool {
        let (filters, mut saw_nan) = (self.filters, false);
        let shape = filters.staged_shape();
        let group_filters = shape.filters / shape.groups;
        let axes = self.axes.map(band::as_staged);
        band.locate(axes, pixels);
        schedule.place_taps(axes);
        let live = band.live_bytes(self);
        for group in 0..shape.groups {
            let (staged, burst) = match band.find_in_input(self, image) {
                Some(as_it_is) => (as_it_is, Burst::of(filters)),
                None => {
                    let burst = band.stage(isa, self, image, group, &schedule.taps);
                    (band.bytes(), burst)
                }
            };
            schedule.cut_runs(filters, burst);
            for first in (0..group_filters).step_by(PANEL) {
                let channels = PANEL.min(group_filters - first);
                for (index, corners) in band.corners.chunks(CHUNK).enumerate() {
                    let job = Job {
                        staged,
                        live: &live,
                        window_terms: &band.windows.terms,
                        schedule,
                        filters,
                        group,
                        first_filter: first,
                        filter_count: channels,
                        corners,
                        first_lane: 0,
                        gives_floats: true,
                    };
                    accumulate(isa, job, sums);
                    let patch = Patch {
                        sums: bytemuck::cast_slice(sums),
                        stride: PANEL,
                        first_pixel: done + index * CHUNK,
                        pixels: corners.len(),
                        first_channel: group * group_filters + first,
                        channels,
                        are_whole: matches!(self.input, Activations::Levels(_)),
                    };
                    saw_nan |= self.stage.finish(isa, patch, self.residual, out);
                }
            }
        }
        saw_nan
    }
}

/// Leaves the job's sums, as floats, in the first rows of `sums`.
fn accumulate(isa: Isa, job: Job, sums: &mut [Sums]) {
    match (job.filters.packing, job.filters.is_paired) {
        (Packing::Lookup(lookup), false) => tile::accumulate(isa, lookup, job, sums),
        (Packing::Lookup(lookup), true) => tile::accumulate(isa, Paired(lookup), job, sums),
        (Packing::Words, false) => tile::accumulate(isa, WordProducts, job, sums),
        (Packing::Words, true) => tile::accumulate(isa, Paired(WordProducts), job, sums),
        (Packing::Bytes, _) => tile::accumulate(isa, ByteProducts, job, sums),
        (Packing::Floats, _) => tile::accumulate(isa, FloatProducts, job, sums),
        (Packing::DepthwiseWords, _) => depthwise::accumulate::<i16>(isa, job, sums),
        (Packing::DepthwiseFloats, _) => depthwise::accumulate::<f32>(isa, job, sums),
    }
}
