//! 8-bit layers with half the multiplications, and still exactly (Toom, Cook and Winograd).
//!
//! Split the kernel's rows and the image's by their remainder by the stride. Within one such phase,
//! four rows of the output meet at most four rows of weights `g` and seven rows of input `d`:
//! `y[j] = Σ g[k] · d[j + k]`. That is a product of polynomials, transposed, so seven products at seven
//! points give it in place of sixteen. With three rows of weights, six do in place of twelve.
//!
//! | Step | When | Arithmetic |
//! |---|---|---|
//! | The weights' polynomial, at each point | Ahead of time | Below 2¹¹ |
//! | The input rows, combined by each point's Lagrange polynomial | For each four rows | Below 2¹⁵ |
//! | A convolution along the width, for each point | By the usual tiles | Modulo 2³² |
//! | Division by each point's denominator, and the four sums | For each tile | Modulo 2³² |
//!
//! Modulo 2³², an odd denominator has an inverse. The powers of two are left for one last shift.

use fearless_simd::{dispatch, f32x16, i32x16, prelude::*};
use fearless_simd_macros::simd;

use super::filters::Filters;
use super::layer::FilterShape;
use super::multiply::WordProducts;
use super::schedule::Burst;
use super::tile::{self, Job};
use super::{CHUNK, Convolution, PANEL, Part, Scratch, Sums, band};
use crate::stage::{LANES, Patch};
use crate::{ActivationsMut, Axis, Isa};

/// The rows of the output that are computed together, and the most rows of weights in a phase.
pub(super) const ROWS: usize = 4;

/// Each is a numerator and a denominator. The last is infinity, which only a fourth row of weights needs.
const POINTS: [[i32; 2]; 7] = [[0, 1], [1, 1], [-1, 1], [2, 1], [-2, 1], [1, 2], [1, 0]];

const INFINITY: usize = POINTS.len() - 1;

/// The sums come out multiplied by two to this power.
const SHIFT: u32 = 3;

/// The Lagrange polynomial of a point.
struct Basis {
    /// From the constant term up.
    numerator: [i16; POINTS.len()],
    /// `2^SHIFT / denominator`, modulo 2³².
    factor: i32,
}

const BASES: [Basis; POINTS.len()] =
    [basis(0), basis(1), basis(2), basis(3), basis(4), basis(5), basis(6)];

const fn basis(point: usize) -> Basis {
    let (mut numerator, mut denominator) = ([1, 0, 0, 0, 0, 0, 0], 1);
    let mut other = 0;
    while other < POINTS.len() {
        if other != point {
            // The product gains the factor `b·x - a`.
            let ([a, b], mut power) = (POINTS[other], POINTS.len() - 1);
            while power > 0 {
                numerator[power] = numerator[power - 1] * b as i16 - numerator[power] * a as i16;
                power -= 1;
            }
            numerator[0] *= -a as i16;
            denominator *= b * POINTS[point][0] - a * POINTS[point][1];
        }
        other += 1;
    }
    // By Euler's theorem, this power of an odd number is its inverse.
    let twos = denominator.trailing_zeros();
    Basis { numerator, factor: (denominator >> twos).wrapping_pow(u32::MAX >> 1) << (SHIFT - twos) }
}

/// The shape of the weights at the points: a group for each point, with a row for each phase.
/// `None` unless the method pays, and sums of at most `bound` survive the shift.
pub(super) fn shape_at_points(
    shape: FilterShape,
    stride: usize,
    bound: i32,
) -> Option<FilterShape> {
    /// With fewer weights at a point, starting and finishing a tile cost more than is saved.
    const MIN_WEIGHTS: usize = 32;

    let [height, width] = shape.kernel;
    let groups = if height > (ROWS - 1) * stride { POINTS.len() } else { INFINITY };
    let at_points =
        FilterShape { filters: groups * shape.filters, kernel: [stride, width], groups, ..shape };
    let fits =
        ((ROWS - 1) * stride..=ROWS * stride).contains(&height) && bound <= i32::MAX >> SHIFT;
    (fits && shape.groups == 1 && at_points.filter_len() >= MIN_WEIGHTS).then_some(at_points)
}

/// Weight `index` of filter `filter` in [`shape_at_points`], from the layer's own `codes`.
pub(super) fn weight(
    shape: FilterShape,
    stride: usize,
    codes: &[i8],
    filter: usize,
    index: usize,
) -> i16 {
    let ([a, b], len) = (POINTS[filter / shape.filters], shape.filter_len());
    let own = &codes[filter % shape.filters * len..][..len];
    let column = own[index..].iter().step_by(stride * shape.kernel[1] * shape.channels);
    let term = |(&code, power)| i32::from(code) * a.pow(power) * b.pow(ROWS as u32 - 1 - power);
    column.zip(0..).map(term).sum::<i32>() as i16
}

/// The height as the band sees it: every phase has all of its rows.
pub(super) fn band_height(height: Axis) -> Axis {
    Axis { kernel: ROWS * height.stride, ..height }
}

impl Convolution<'_> {
    /// Like [`run_band`](Self::run_band), for pixels in at most [`ROWS`] rows.
    pub(super) fn run_at_points(
        &self,
        isa: Isa,
        Scratch { band, schedule, sums, at_points: inputs }: &mut Scratch,
        at_points: &Filters,
        Part { image, pixels, done }: Part,
        out: &mut ActivationsMut,
    ) -> bool {
        let ([height, width], filters) = (self.axes.map(band::as_staged), self.filters);
        let top = pixels.start - pixels.start % width.output;
        band.locate([band_height(height), width], top..top + ROWS * width.output);
        band.stage(isa, self, image, 0, &[]);
        schedule.place_taps([Axis { kernel: height.stride, ..height }, width]);
        schedule.cut_runs(at_points, Burst::of(at_points));

        let row_len = width.span(width.output) * filters.shape.channels;
        let point_len = height.stride * row_len;
        // The last step of a row may read one value more.
        inputs.resize(POINTS.len() * point_len + 1, 0);
        combine_rows(isa, bytemuck::cast_slice(band.bytes()), inputs, point_len);
        // At infinity, the phases without a fourth row have only zeros for weights.
        let long_phases = height.kernel - (ROWS - 1) * height.stride;
        let live = [0..usize::MAX, 0..long_phases * row_len * size_of::<i16>()];

        let mut saw_nan = false;
        for first_filter in (0..filters.shape.filters).step_by(LANES) {
            let filter_count = LANES.min(filters.shape.filters - first_filter);
            for (index, corners) in band.corners[..width.output].chunks(CHUNK).enumerate() {
                for point in 0..at_points.shape.groups {
                    let job = Job {
                        staged: bytemuck::cast_slice(&inputs[point * point_len..]),
                        live: &live[usize::from(point == INFINITY)],
                        window_terms: &[],
                        schedule,
                        filters: at_points,
                        group: point,
                        first_filter,
                        filter_count,
                        corners,
                        first_lane: point * LANES % PANEL,
                        gives_floats: false,
                    };
                    let sums = &mut sums[point * LANES / PANEL * CHUNK..];
                    tile::accumulate(isa, WordProducts, job, sums);
                }
                let has_infinity = at_points.shape.groups == POINTS.len();
                let offsets = &filters.offsets[first_filter..][..LANES];
                dispatch!(isa.level, simd => interpolate(simd, sums, corners.len(), has_infinity, offsets));

                for row in 0..ROWS {
                    let first = top + row * width.output + index * CHUNK;
                    let wanted = first.max(pixels.start)..pixels.end.min(first + corners.len());
                    if wanted.is_empty() {
                        continue;
                    }
                    let patch = Patch {
                        sums: &bytemuck::cast_slice(&sums[wanted.start - first..])[row * LANES..],
                        stride: PANEL,
                        first_pixel: done + wanted.start - pixels.start,
                        pixels: wanted.len(),
                        first_channel: first_filter,
                        channels: filter_count,
                        are_whole: true,
                    };
                    saw_nan |= self.stage.finish(isa, patch, self.residual, out);
                }
            }
        }
        saw_nan
    }
}

/// Combines the seven pieces of `len` values in `rows` into one such piece for each point.
fn combine_rows(isa: Isa, rows: &[i16], out: &mut [i16], len: usize) {
    let rows: [&[i16]; POINTS.len()] = std::array::from_fn(|row| &rows[row * len..][..len]);
    for (out, basis) in out.chunks_exact_mut(len).zip(&BASES) {
        let factors = basis.numerator;
        isa.vectorize(
            #[inline(always)]
            move || {
                let rows = rows.map(|row| &row[..out.len()]);
                for (at, out) in out.iter_mut().enumerate() {
                    *out = (0..POINTS.len()).map(|row| factors[row] * rows[row][at]).sum();
                }
            },
        );
    }
}

/// Turns the sums at the points, a vector each in two chunks of `sums`, into those of the four rows,
/// as floats in the first chunk.
#[simd]
fn interpolate<S: Simd>(
    simd: S,
    sums: &mut [Sums],
    pixels: usize,
    has_infinity: bool,
    offsets: &[i32],
) {
    let (first, second) = sums.split_at_mut(CHUNK);
    let offsets = i32x16::from_slice(simd, offsets);
    for (first, second) in first[..pixels].iter_mut().zip(second) {
        let mut terms = [i32x16::splat(simd, 0); POINTS.len()];
        for (point, term) in terms.iter_mut().enumerate() {
            if has_infinity || point != INFINITY {
                let lanes = if point < ROWS { &first.0 } else { &second.0 };
                *term = i32x16::from_slice(simd, &lanes[point % ROWS * LANES..][..LANES])
                    * BASES[point].factor;
            }
        }
        // Row `j` takes each point's term times `a^j · b^(3 - j)`.
        let [zero, one, minus_one, two, minus_two, half, infinity] = terms;
        let (even, odd) = ([one + minus_one, two + minus_two], [one - minus_one, two - minus_two]);
        let rows = [
            zero + even[0] + even[1] + (half << 3),
            odd[0] + (odd[1] << 1) + (half << 2),
            even[0] + (even[1] << 2) + (half << 1),
            odd[0] + (odd[1] << 3) + half + infinity,
        ];
        for (row, out) in rows.into_iter().zip(first.0.as_chunks_mut::<LANES>().0) {
            let sums: f32x16<S> = ((row >> SHIFT) + offsets).to_float();
            sums.bitcast::<i32x16<S>>().store_array(out);
        }
    }
}
