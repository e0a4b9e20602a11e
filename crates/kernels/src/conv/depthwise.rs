//! Layers with one filter for each channel, vectorized across the channels.
//!
//! Levels are staged as floats too. Their sums are whole numbers below 2²⁴, which floats hold exactly.

use bytemuck::Zeroable;
use fearless_simd::{dispatch, f32x16, i32x16, prelude::*};
use fearless_simd_macros::simd;

use super::filters::FilterShape;
use super::tile::Job;
use super::{Line, Sums};
use crate::Isa;
use crate::stage::LANES;

/// Lays the weights out by vector of channels, and then by tap.
pub(super) fn pack(shape: FilterShape, weight: impl Fn(usize, usize) -> f32) -> Vec<Line> {
    let taps = shape.filter_len();
    let mut lines = vec![Line::zeroed(); shape.filters.div_ceil(LANES) * taps];
    let floats: &mut [f32] = bytemuck::cast_slice_mut(&mut lines);
    for (channel, tap) in
        (0..shape.filters).flat_map(|channel| (0..taps).map(move |tap| (channel, tap)))
    {
        floats[(channel / LANES * taps + tap) * LANES + channel % LANES] = weight(channel, tap);
    }
    lines
}

/// Leaves the job's sums, as floats, in the first rows of `sums`.
pub(super) fn accumulate(isa: Isa, job: Job, sums: &mut [Sums]) {
    let whole = dispatch!(isa.level, simd => tiles::<_, 4>(simd, job, job.corners, sums));
    dispatch!(isa.level, simd => tiles::<_, 1>(simd, job, &job.corners[whole..], &mut sums[whole..]));
}

/// Computes as many whole tiles of `P` pixels as there are, and returns how many pixels that is.
#[simd]
fn tiles<S: Simd, const P: usize>(
    simd: S,
    job: Job,
    corners: &[usize],
    sums: &mut [Sums],
) -> usize {
    let staged: &[[f32; LANES]] = bytemuck::cast_slice(job.band.bytes());
    let lines: &[[f32; LANES]] = bytemuck::cast_slice(&job.filters.lines);
    let (taps, pixel_vectors) = (&job.schedule.taps, job.filters.staged_channels() / LANES);
    let (tiles, _) = corners.as_chunks::<P>();
    for (corners, sums) in tiles.iter().zip(sums.as_chunks_mut::<P>().0) {
        for column in 0..job.filter_count.div_ceil(LANES) {
            let vector = job.first_filter / LANES + column;
            let starts = corners.map(|corner| corner * pixel_vectors + vector);
            let mut totals = [f32x16::splat(simd, 0.0); P];
            for (tap, weights) in taps.iter().zip(&lines[vector * taps.len()..]) {
                let weights = f32x16::load_array_ref(simd, weights);
                for pixel in 0..P {
                    let input =
                        f32x16::load_array_ref(simd, &staged[starts[pixel] + tap * pixel_vectors]);
                    totals[pixel] = input.mul_add(weights, totals[pixel]);
                }
            }
            for pixel in 0..P {
                totals[pixel]
                    .bitcast::<i32x16<S>>()
                    .store_slice(&mut sums[pixel].0[column * LANES..][..LANES]);
            }
        }
    }
    tiles.len() * P
}
