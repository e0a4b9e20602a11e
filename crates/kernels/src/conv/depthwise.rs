//! Layers with one filter for each channel, vectorized across the channels.
//!
//! Levels whose sums fit in 16 bits are staged as such. Others are staged as floats, which hold
//! whole numbers below 2²⁴ exactly.

use bytemuck::{Pod, Zeroable};
use fearless_simd::{dispatch, f32x16, i16x32, i32x16, prelude::*, u8x64};
use fearless_simd_macros::simd;

use super::layer::FilterShape;
use super::tile::Job;
use super::{Line, Sums};
use crate::Isa;

/// The type in which a layer is computed.
pub(super) trait Lane: Pod {
    /// The channels in a line.
    const COUNT: usize = size_of::<Line>() / size_of::<Self>();

    fn multiply_add<S: Simd>(input: u8x64<S>, weights: u8x64<S>, sums: u8x64<S>) -> u8x64<S>;

    /// Writes a line of sums as the bits of floats.
    fn store<S: Simd>(sums: u8x64<S>, out: &mut [i32]);
}

impl Lane for f32 {
    #[inline(always)]
    fn multiply_add<S: Simd>(input: u8x64<S>, weights: u8x64<S>, sums: u8x64<S>) -> u8x64<S> {
        input
            .bitcast::<f32x16<S>>()
            .mul_add(weights.bitcast::<f32x16<S>>(), sums.bitcast::<f32x16<S>>())
            .bitcast()
    }

    #[inline(always)]
    fn store<S: Simd>(sums: u8x64<S>, out: &mut [i32]) {
        sums.bitcast::<i32x16<S>>().store_slice(out);
    }
}

impl Lane for i16 {
    #[inline(always)]
    fn multiply_add<S: Simd>(input: u8x64<S>, weights: u8x64<S>, sums: u8x64<S>) -> u8x64<S> {
        (input.bitcast::<i16x32<S>>() * weights.bitcast::<i16x32<S>>()
            + sums.bitcast::<i16x32<S>>())
        .bitcast()
    }

    #[inline(always)]
    fn store<S: Simd>(sums: u8x64<S>, out: &mut [i32]) {
        let ((low, high), (first, second)) =
            (sums.bitcast::<i16x32<S>>().widen(), out.split_at_mut(f32::COUNT));
        f32::store(low.to_float::<f32x16<S>>().bitcast(), first);
        f32::store(high.to_float::<f32x16<S>>().bitcast(), second);
    }
}

/// Lays the weights out by line of channels, and then by tap.
pub(super) fn pack<T: Lane>(shape: FilterShape, weight: impl Fn(usize, usize) -> T) -> Vec<Line> {
    let taps = shape.filter_len();
    let mut lines = vec![Line::zeroed(); shape.filters.div_ceil(T::COUNT) * taps];
    let lanes: &mut [T] = bytemuck::cast_slice_mut(&mut lines);
    for channel in 0..shape.filters {
        for tap in 0..taps {
            lanes[(channel / T::COUNT * taps + tap) * T::COUNT + channel % T::COUNT] =
                weight(channel, tap);
        }
    }
    lines
}

/// Leaves the job's sums, as floats, in the first rows of `sums`.
pub(super) fn accumulate<T: Lane>(isa: Isa, job: Job, sums: &mut [Sums]) {
    let whole = dispatch!(isa.level, simd => tiles::<_, T, 4>(simd, job, job.corners, sums));
    dispatch!(isa.level, simd => tiles::<_, T, 1>(simd, job, &job.corners[whole..], &mut sums[whole..]));
}

/// Computes as many whole tiles of `P` pixels as there are, and returns how many pixels that is.
#[simd]
fn tiles<S: Simd, T: Lane, const P: usize>(
    simd: S,
    job: Job,
    corners: &[usize],
    sums: &mut [Sums],
) -> usize {
    let staged: &[Line] = bytemuck::cast_slice(job.staged);
    let (taps, pixel_lines) = (&job.schedule.taps, job.filters.staged_channels() / T::COUNT);
    let window_lines = taps[taps.len() - 1] * pixel_lines + 1;
    let (tiles, _) = corners.as_chunks::<P>();
    for column in 0..job.filter_count.div_ceil(T::COUNT) {
        let line = job.first_filter / T::COUNT + column;
        let (staged, weights) =
            (&staged[line..], &job.filters.lines[line * taps.len()..][..taps.len()]);
        for (corners, sums) in tiles.iter().zip(sums.as_chunks_mut::<P>().0) {
            // The windows have one length, so one bounds check serves them all.
            let mut windows: [&[Line]; P] = [&[]; P];
            for pixel in 0..P {
                windows[pixel] = &staged[corners[pixel] * pixel_lines..][..window_lines];
            }
            let mut totals = [u8x64::splat(simd, 0); P];
            for (tap, weights) in taps.iter().zip(weights) {
                let weights = u8x64::load_array_ref(simd, &weights.0);
                for pixel in 0..P {
                    let input = u8x64::load_array_ref(simd, &windows[pixel][tap * pixel_lines].0);
                    totals[pixel] = T::multiply_add(input, weights, totals[pixel]);
                }
            }
            for pixel in 0..P {
                T::store(totals[pixel], &mut sums[pixel].0[column * T::COUNT..][..T::COUNT]);
            }
        }
    }
    tiles.len() * P
}
