//! 8-bit layers with half the multiplications, and still exactly.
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

use std::sync::Arc;

use fearless_simd::{dispatch, i16x32, i32x16, prelude::*, u8x32};
use fearless_simd_macros::simd;

use super::Rows;
use crate::axis::Axis;
use crate::conv::scratch::BandScratch;
use crate::cpu::Isa;
use crate::gemm::driver::{Windows, sum_panel};
use crate::gemm::epilogue::{Output, Sums};
use crate::gemm::kernel::AnyKernel;
use crate::gemm::layout::{self, Weights};
use crate::gemm::packed::PackedWeights;
use crate::gemm::problem::{FilterShape, Operands, Problem};
use crate::gemm::tile::CHUNK;
use crate::simd::LANES;
use crate::strided::{BlockMut, first_bytes};

/// The rows of the output that are computed together, and the most rows of weights in a phase.
pub(in crate::conv) const ROWS: usize = 4;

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

/// A layer's weights at the points.
pub(in crate::conv) struct OnWords {
    pub points: Vec<PackedWeights>,
    /// What the encoding's shift takes from each filter's sum, with spare values at the end.
    filter_terms: Vec<i32>,
}

impl OnWords {
    /// The product at one point, whose kernel has a row for each phase. `None` unless the method
    /// applies to an output of these sizes, and sums of at most `bound` survive the shift.
    pub(in crate::conv) fn problem(
        shape: FilterShape,
        [rows, columns]: [usize; 2],
        bound: i32,
    ) -> Option<Problem> {
        /// Fewer rows, taken four at a time, would not keep several threads busy.
        const MIN_ROWS: usize = 14;
        /// A tile lies in one row, and a narrower row would leave it short.
        const MIN_COLUMNS: usize = 6;

        let ([height, width], stride) = (shape.kernel, shape.stride[0]);
        let fits = ((ROWS - 1) * stride..=ROWS * stride).contains(&height)
            && rows >= MIN_ROWS
            && columns >= MIN_COLUMNS
            && bound <= i32::MAX >> SHIFT
            && shape.groups == 1
            && shape.channels > 0;
        let shape = FilterShape { kernel: [stride, width], ..shape };
        fits.then_some(Problem { shape, operands: Operands::Words, is_one_row: false })
    }

    /// Roughly the cycles for one output pixel, if the product at one point takes `at_point`.
    pub(in crate::conv) fn cycles(shape: FilterShape, at_point: f32) -> f32 {
        let transforms = (shape.filters + shape.channels) as f32 / 2.0;
        at_point * POINTS.len() as f32 / ROWS as f32 + transforms
    }

    /// At how many points a layer's weights are packed.
    pub(in crate::conv) fn points(shape: FilterShape) -> usize {
        if shape.kernel[0] > (ROWS - 1) * shape.stride[0] { POINTS.len() } else { INFINITY }
    }

    /// Packs a layer's weights, which fit bytes, for a kernel of its [`Self::problem`].
    pub(in crate::conv) fn new(
        kernel: &Arc<dyn AnyKernel>,
        shape: FilterShape,
        rows: layout::Rows<i16>,
        shift: i32,
    ) -> Self {
        let len = shape.filter_len();
        let codes_of = |filter: usize| {
            let mut codes = vec![0; len];
            rows(filter, &mut codes);
            codes
        };
        let at_point = |&[a, b]: &[i32; 2]| {
            let row = |filter: usize, out: &mut [i16]| {
                out.fill(0);
                for (codes, power) in codes_of(filter).chunks(out.len()).zip(0..) {
                    let factor = (a.pow(power) * b.pow(ROWS as u32 - 1 - power)) as i16;
                    out.iter_mut().zip(codes).for_each(|(out, &code)| *out += code * factor);
                }
            };
            PackedWeights::new(Arc::clone(kernel), Weights::Integers(&row))
        };
        let term = |filter| shift.wrapping_mul(codes_of(filter).into_iter().map(i32::from).sum());
        Self {
            points: POINTS[..Self::points(shape)].iter().map(at_point).collect(),
            filter_terms: (0..shape.filters).map(term).chain([0; LANES]).collect(),
        }
    }

    /// Takes a band with seven rows for each phase. Writes the wanted pixels to `out`, which starts at the
    /// first of them. Returns whether a NaN was given a level.
    pub(in crate::conv) fn run(
        &self,
        isa: Isa,
        Rows { band, axes: [height, width], pixels, panels }: Rows,
        BandScratch { packed, places, sums, .. }: &mut BandScratch,
        mut out: Output,
    ) -> bool {
        let layout = &self.points[0].layout;
        let row_len = width.span(width.output) * layout.shape.channels;
        let point_len = (height.stride * row_len).next_multiple_of(32);
        let inputs = packed.reserve::<i16>(POINTS.len() * point_len);
        dispatch!(isa.level, simd => combine_rows(simd, band, height.stride * row_len, inputs));
        places.set_window([Axis { kernel: height.stride, ..height }, width], 1, layout);
        places.set_starts([height, width], 1, 0..width.output);
        // At infinity, the phases without a fourth row have only zeros for weights.
        let long_phases = height.kernel - (ROWS - 1) * height.stride;
        let windows = |point: usize| Windows {
            input: bytemuck::cast_slice(&inputs[point * point_len..]),
            starts: &places.starts,
            steps: &places.steps,
            live: 0..if point == INFINITY {
                long_phases * row_len * size_of::<i16>()
            } else {
                usize::MAX
            },
            terms: &[],
            segment: 0,
        };

        // Each pixel has the sums at each point, and then those of each row in their place.
        let panel_bytes = layout.step.filters * size_of::<i32>();
        let (stride, chunk) = (POINTS.len() * panel_bytes, CHUNK * LANES / layout.step.filters);
        let mut saw_nan = false;
        for (panel, first) in panels
            .flat_map(|panel| (0..width.output).step_by(chunk).map(move |first| (panel, first)))
        {
            let (columns, filters) =
                (first..width.output.min(first + chunk), layout.panel(panel).filters);
            let bytes = &mut sums.reserve(columns.len() * stride)[..columns.len() * stride];
            let mut block = BlockMut::new(bytes, stride);
            for (point, weights) in self.points.iter().enumerate() {
                let sums = block.split_off_columns(panel_bytes);
                sum_panel(
                    &windows(point),
                    columns.clone(),
                    (weights, &mut weights.all_panels()),
                    panel,
                    sums,
                );
            }
            let (terms, has_infinity) =
                (&self.filter_terms[filters.start..], self.points.len() > INFINITY);
            let vectors = [filters.len().div_ceil(LANES), layout.step.filters / LANES];
            dispatch!(isa.level, simd => interpolate(simd, bytemuck::cast_slice_mut(bytes), vectors, has_infinity, terms));

            for row in 0..ROWS {
                let start = row * width.output + first;
                let wanted = start.max(pixels.start)..pixels.end.min(start + columns.len());
                if !wanted.is_empty() {
                    let bytes = &bytes[(wanted.start - start) * stride + row * panel_bytes..];
                    let wanted = wanted.start - pixels.start..wanted.end - pixels.start;
                    saw_nan |= out.write(
                        Sums { bytes, stride, are_integers: true },
                        wanted,
                        filters.clone(),
                    );
                }
            }
        }
        saw_nan
    }
}

/// Combines the seven pieces of `len` bytes in `band` into one for each point, each rounded up to
/// whole vectors.
#[simd]
fn combine_rows<S: Simd>(simd: S, band: &[u8], len: usize, out: &mut [i16]) {
    let (out, vectors) = (out.as_chunks_mut::<32>().0, len.div_ceil(32));
    for vector in 0..vectors {
        let mut rows = [i16x32::splat(simd, 0); POINTS.len()];
        for (index, row) in rows.iter_mut().enumerate() {
            let (low, high) =
                u8x32::load_array(simd, first_bytes(&band[index * len + 32 * vector..])).widen();
            *row = low.combine(high).cast_signed();
        }
        for (point, basis) in BASES.iter().enumerate() {
            let mut sum = i16x32::splat(simd, 0);
            for (&row, factor) in rows.iter().zip(basis.numerator) {
                sum += row * factor;
            }
            sum.store_array(&mut out[point * vectors + vector]);
        }
    }
}

/// Turns each pixel's sums at the points into those of the four rows. A point has `all` vectors, of
/// which `used` hold filters.
#[simd]
fn interpolate<S: Simd>(
    simd: S,
    sums: &mut [[i32; LANES]],
    [used, all]: [usize; 2],
    has_infinity: bool,
    filter_terms: &[i32],
) {
    for vector in 0..used {
        let filter_terms = i32x16::from_slice(simd, &filter_terms[vector * LANES..][..LANES]);
        for pixel in sums.chunks_exact_mut(POINTS.len() * all) {
            let mut terms = [i32x16::splat(simd, 0); POINTS.len()];
            for (point, term) in terms.iter_mut().enumerate() {
                if has_infinity || point != INFINITY {
                    *term = i32x16::load_array_ref(simd, &pixel[point * all + vector])
                        * BASES[point].factor;
                }
            }
            // Row `j` takes each point's term times `a^j · b^(3 - j)`.
            let [zero, one, minus_one, two, minus_two, half, infinity] = terms;
            let (even, odd) =
                ([one + minus_one, two + minus_two], [one - minus_one, two - minus_two]);
            let rows = [
                zero + even[0] + even[1] + (half << 3),
                odd[0] + (odd[1] << 1) + (half << 2),
                even[0] + (even[1] << 2) + (half << 1),
                odd[0] + (odd[1] << 3) + half + infinity,
            ];
            for (index, row) in rows.into_iter().enumerate() {
                ((row >> SHIFT) + filter_terms).store_array(&mut pixel[index * all + vector]);
            }
        }
    }
}
