//! 3×3 layers of narrow weights and levels, with 16 products for each 2×2 outputs in place of 36.
//!
//! Along one axis, three weights `g` and four inputs `d` give two outputs from four products `m`:
//!
//! ```text
//! m0 = g0 · (d0 − d2)              m2 = (g0 − g1 + g2) · (d2 − d1)        2·y0 = 2·m0 + m1 + m2
//! m1 = (g0 + g1 + g2) · (d1 + d2)  m3 = g2 · (d1 − d3)                    2·y1 = m1 − m2 − 2·m3
//! ```
//!
//! Both axes together have 16 such points. Each adds up to nine weights and four inputs, so weights within ±14
//! and up to 64 levels always fit bytes. The sums over the channels are then a dense layer at each point,
//! whose rows are the squares of 2×2 outputs. Any kernel for bytes can do that.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::{dispatch, i32x16, prelude::*, u8x64};
use fearless_simd_macros::simd;

use super::Rows;
use crate::conv::scratch::BandScratch;
use crate::cpu::Isa;
use crate::gemm::driver::{Windows, sum_panel};
use crate::gemm::encoding::Encoding;
use crate::gemm::epilogue::{Output, Sums};
use crate::gemm::kernel::{AnyKernel, Method};
use crate::gemm::layout::{self, Weights};
use crate::gemm::list::candidates;
use crate::gemm::packed::{BLOCK, PackedWeights};
use crate::gemm::problem::{Coding, FilterShape, Operands, Problem, WeightRange};
use crate::simd::LANES;
use crate::strided::{BlockMut, first_bytes};

/// The outputs along a square's side.
pub(in crate::conv) const SIDE: usize = 2;

pub(in crate::conv) const POINTS: usize = 16;

/// The point at which both axes add, so that the inputs' sum is never negative. Its weights are the largest.
pub(in crate::conv) const CENTRE: usize = 5;

/// About how many squares have their sums at all points together, in the first-level cache.
const CHUNK: usize = 24;

/// A layer's weights at the points.
pub(in crate::conv) struct OnBytes {
    /// That of the dense layer at one point.
    pub kernel: Arc<dyn AnyKernel>,
    /// Each of that layer's panels has one here for each point, so that they are read in order.
    weights: PackedWeights,
    /// What is added to a sum of the band's bytes to encode it for the kernel: at most points, and at the centre.
    offsets: [u8; 2],
    /// What those offsets and the band's shift take from four times each filter's sum, with spare values.
    filter_terms: Vec<i32>,
}

/// Whether the method is defined for a layer.
pub(in crate::conv) fn applies(shape: FilterShape) -> bool {
    (shape.kernel, shape.stride, shape.groups) == ([3, 3], [1, 1], 1)
        && !shape.is_dilated
        && shape.channels > 0
}

/// Writes a filter's weights at each point in turn.
pub(in crate::conv) fn evaluate(filter: &[i16], out: &mut [i16]) {
    let along = |[a, b, c]: [i16; 3]| [a, a + b + c, a - b + c, c];
    let channels = filter.len() / 9;
    for channel in 0..channels {
        let tap = |at: usize| filter[at * channels + channel];
        let rows = [0, 3, 6].map(|first| along([tap(first), tap(first + 1), tap(first + 2)]));
        for column in 0..4 {
            for (row, weight) in along(rows.map(|row| row[column])).into_iter().enumerate() {
                out[(4 * row + column) * channels + channel] = weight;
            }
        }
    }
}

impl OnBytes {
    /// The dense layer at all points, if everything fits bytes and sums of at most `bound` can be quadrupled.
    pub(in crate::conv) fn problem(
        shape: FilterShape,
        range: WeightRange,
        band: Encoding,
        bound: i32,
    ) -> Option<Problem> {
        let (range, reach) = (range.at_points()?, 2 * band.span as i32);
        let input = Coding { levels: 4 * band.span + 1, first: -reach, gap: 1, pad: 0 };
        let (shape, operands) =
            (FilterShape::dense(shape.filters, shape.channels), Operands::Levels(input, range));
        (input.levels <= 256 && bound <= i32::MAX / 4).then_some(Problem {
            shape,
            operands,
            is_one_row: false,
        })
    }

    /// Whether a kernel for the [`Self::problem`] reads its input as plain bytes.
    pub(in crate::conv) fn suits(kernel: &dyn AnyKernel) -> bool {
        let layout = kernel.layout();
        kernel.method() == Method::Integer && layout.cell_bytes() == layout.shape.channels
    }

    /// Roughly the cycles for one output pixel, with this `kernel` at the points.
    pub(in crate::conv) fn cycles(kernel: &dyn AnyKernel) -> f32 {
        // These were measured. A tile at one point is short, so starting and ending it counts.
        const SHORT_TILES: f32 = 1.1;
        const FOR_PANEL: f32 = 120.0;
        const FOR_FILTER: f32 = 6.0;
        const FOR_CHANNEL: f32 = 0.6;

        let layout = kernel.layout();
        let square = SHORT_TILES * POINTS as f32 * kernel.cycles().multiply
            + FOR_PANEL * layout.panels() as f32
            + FOR_FILTER * layout.shape.filters as f32
            + FOR_CHANNEL * layout.shape.channels.next_multiple_of(64) as f32;
        square / (SIDE * SIDE) as f32
    }

    /// How many times as long an output of these `sizes` takes for the squares that hang over it, and for
    /// reading the weights, which are larger, if there are few squares to share that.
    pub(in crate::conv) fn waste([height, width]: [usize; 2]) -> f32 {
        const READING: usize = 4;

        ((Squares::new(height, width).len() + READING) * SIDE * SIDE) as f32
            / (height * width) as f32
    }

    /// The kernel that is named as `one`, which [suits](Self::suits) the `problem`, for all the points.
    fn for_all_points(isa: Isa, mut problem: Problem, one: &dyn AnyKernel) -> Arc<dyn AnyKernel> {
        problem.shape.filters = POINTS * one.layout().panels() * one.layout().step.filters;
        candidates(isa, problem)
            .find(|kernel| kernel.name() == one.name())
            .expect("a kernel takes any number of filters")
    }

    /// Packs a layer's weights for a `kernel` of its `problem`, and for a `band` of this encoding.
    pub(in crate::conv) fn new(
        isa: Isa,
        (problem, kernel): (Problem, Arc<dyn AnyKernel>),
        rows: layout::Rows<i16>,
        band: Encoding,
    ) -> Self {
        let (layout, FilterShape { filters, channels, .. }) = (kernel.layout(), problem.shape);
        let (width, reach) = (layout.step.filters, 2 * band.span as i32);
        let (mut filter, mut points) = (vec![0; 9 * channels], vec![0; POINTS * channels]);
        let mut bytes = vec![0i8; layout.panels() * width * POINTS * channels];
        let mut filter_terms = vec![0; filters + LANES];
        for (index, term) in filter_terms[..filters].iter_mut().enumerate() {
            rows(index, &mut filter);
            evaluate(&filter, &mut points);
            for (point, weights) in points.chunks(channels).enumerate() {
                let row = (index / width * POINTS + point) * width + index % width;
                bytes[row * channels..]
                    .iter_mut()
                    .zip(weights)
                    .for_each(|(byte, &weight)| *byte = weight as i8);
            }
            // The centre's inputs are `reach` too small. Its weights sum to the filter's, and it is in every output.
            *term =
                (reach + 4 * band.shift).wrapping_mul(filter.iter().copied().map(i32::from).sum());
        }
        let row = |row: usize, out: &mut [i16]| {
            out.iter_mut()
                .zip(&bytes[row * channels..])
                .for_each(|(out, &byte)| *out = byte.into());
        };
        let weights = PackedWeights::new(
            Self::for_all_points(isa, problem, &*kernel),
            Weights::Integers(&row),
        );
        let least = layout.encoding.expect("the kernel takes levels").first;
        Self { kernel, weights, offsets: [least.wrapping_add(reach as u8), least], filter_terms }
    }

    /// The most memory that a band takes at the points and as sums, for each pixel of its output.
    pub(in crate::conv) fn pixel_bytes(&self) -> usize {
        POINTS * self.kernel.layout().shape.channels / (SIDE * SIDE) + BLOCK * size_of::<i32>()
    }

    /// Writes the wanted pixels to `out`, which starts at the first of them. Returns whether a NaN was given a
    /// level.
    pub(in crate::conv) fn run(
        &self,
        isa: Isa,
        rows: Rows,
        scratch: &mut BandScratch,
        mut out: Output,
    ) -> bool {
        let (Rows { band, axes: [_, width], pixels, panels }, layout) =
            (rows, &self.kernel.layout());
        let (squares, channels) =
            (Squares::new(pixels.end.div_ceil(width.output), width.output), layout.shape.channels);
        // A spare line takes the last store's excess, and keeps the points out of one set of the cache.
        let point_len = (squares.len() * channels).next_multiple_of(128) + 64;
        let inputs = scratch.packed.reserve::<u8>(POINTS * point_len);
        dispatch!(isa.level, simd => to_points(simd, band, (squares, channels), self.offsets, &mut inputs[..POINTS * point_len]));
        scratch.places.steps.set(layout, [0].into_iter(), 1);
        scratch.places.starts.clear();
        scratch.places.starts.extend(0..squares.len());

        let (vectors, size) = (
            layout.step.filters / LANES,
            squares.len().div_ceil(squares.len().div_ceil(CHUNK + CHUNK / 4)),
        );
        let (chunk, stride) =
            (size.next_multiple_of(6), (POINTS * vectors + 1) * size_of::<[i32; LANES]>());
        let (mut all_panels, mut saw_nan) = (self.weights.all_panels(), false);
        for block in panels.clone().step_by(BLOCK / layout.step.filters) {
            let block = block..panels.end.min(block + BLOCK / layout.step.filters);
            let results = scratch.spare.reserve::<[i32; LANES]>(squares.pixels() * BLOCK / LANES);
            for (panel, first) in block.clone().flat_map(|panel| {
                (0..squares.len()).step_by(chunk).map(move |first| (panel, first))
            }) {
                let own = first..squares.len().min(first + chunk);
                let bytes = &mut scratch.sums.reserve(own.len() * stride)[..own.len() * stride];
                let mut sums = BlockMut::new(bytes, stride);
                for point in 0..POINTS {
                    let windows = Windows {
                        input: &inputs[point * point_len..],
                        starts: &scratch.places.starts,
                        steps: &scratch.places.steps,
                        live: 0..usize::MAX,
                        terms: &[],
                        segment: 0,
                    };
                    let sums = sums.split_off_columns(vectors * size_of::<[i32; LANES]>());
                    sum_panel(
                        &windows,
                        own.clone(),
                        (&self.weights, &mut all_panels),
                        panel * POINTS + point,
                        sums,
                    );
                }
                let filters = layout.panel(panel).filters;
                let terms =
                    &self.filter_terms[filters.start..][..filters.len().next_multiple_of(LANES)];
                let results = &mut results[(panel - block.start) * vectors..];
                dispatch!(isa.level, simd => to_pixels(simd, (bytemuck::cast_slice(bytes), vectors), (squares, own), terms, results));
            }
            let stride = BLOCK * size_of::<i32>();
            let sums = Sums {
                bytes: &bytemuck::cast_slice(results)[pixels.start * stride..],
                stride,
                are_integers: true,
            };
            let filters =
                layout.panel(block.start).filters.start..layout.panel(block.end - 1).filters.end;
            saw_nan |= out.write(sums, 0..pixels.len(), filters);
        }
        saw_nan
    }
}

/// The squares that cover some whole rows of the output. The last may hang over its edges.
#[derive(Clone, Copy)]
struct Squares {
    height: usize,
    width: usize,
    across: usize,
}

impl Squares {
    fn new(height: usize, width: usize) -> Self {
        Self { height, width, across: width.div_ceil(SIDE) }
    }

    fn len(self) -> usize {
        self.height.div_ceil(SIDE) * self.across
    }

    fn pixels(self) -> usize {
        self.height * self.width
    }

    /// The row and the column at which each of a `range` of them starts.
    #[inline(always)]
    fn corners(self, range: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let mut next = (range.start / self.across * SIDE, range.start % self.across * SIDE);
        range.map(move |_| {
            let (row, column) = next;
            next = if column + SIDE < self.width { (row, column + SIDE) } else { (row + SIDE, 0) };
            (row, column)
        })
    }
}

/// Writes the bytes of each square at each point. `out` has an equal part for each point.
#[simd]
fn to_points<S: Simd>(
    simd: S,
    band: &[u8],
    (squares, channels): (Squares, usize),
    [offset, at_centre]: [u8; 2],
    out: &mut [u8],
) {
    let point_len = out.len() / POINTS;
    for (square, (top, left)) in squares.corners(0..squares.len()).enumerate() {
        // What lies beyond the band reaches only outputs that are dropped, but must be some level.
        let (mut rows, mut columns) = ([0; 4], [0; 4]);
        for at in 0..4 {
            rows[at] = (top + at).min(squares.height + 1) * (squares.width + 2) * channels;
            columns[at] = (left + at).min(squares.width + 1) * channels;
        }
        // Bytes past a square's channels are overwritten by the next square's.
        for first in (0..channels).step_by(64) {
            let mut halfway = [[u8x64::splat(simd, 0); 4]; 4];
            for (column, start) in columns.into_iter().enumerate() {
                let mut own = [u8x64::splat(simd, 0); 4];
                for (own, row) in own.iter_mut().zip(rows) {
                    *own = u8x64::load_array(simd, first_bytes(&band[row + start + first..]));
                }
                for (halfway, sum) in halfway.iter_mut().zip(combine(own)) {
                    halfway[column] = sum;
                }
            }
            for (row, halfway) in halfway.into_iter().enumerate() {
                for (point, sum) in (4 * row..).zip(combine(halfway)) {
                    let out = &mut out[point * point_len + square * channels + first..][..64];
                    (sum + if point == CENTRE { at_centre } else { offset }).store_slice(out);
                }
            }
        }
    }
}

#[inline(always)]
fn combine<S: Simd>([a, b, c, d]: [u8x64<S>; 4]) -> [u8x64<S>; 4] {
    [a - c, b + c, c - b, b - d]
}

/// Turns the `sums` of a `range` of squares, which have so many `vectors` at each point and then a spare one,
/// into those of their pixels. A pixel has a [`BLOCK`] of filters in `out`.
#[simd]
fn to_pixels<S: Simd>(
    simd: S,
    (sums, vectors): (&[[i32; LANES]], usize),
    (squares, range): (Squares, Range<usize>),
    terms: &[i32],
    out: &mut [[i32; LANES]],
) {
    for (sums, (top, left)) in sums.chunks_exact(POINTS * vectors + 1).zip(squares.corners(range)) {
        for (vector, terms) in terms.as_chunks::<LANES>().0.iter().enumerate() {
            let mut halfway = [[i32x16::splat(simd, 0); 4]; SIDE];
            for column in 0..4 {
                let mut own = [i32x16::splat(simd, 0); 4];
                for (row, own) in own.iter_mut().enumerate() {
                    *own =
                        i32x16::load_array_ref(simd, &sums[(4 * row + column) * vectors + vector]);
                    if 4 * row + column == CENTRE {
                        *own += i32x16::load_array_ref(simd, terms);
                    }
                }
                [halfway[0][column], halfway[1][column]] = interpolate(own);
            }
            for (row, halfway) in (top..).zip(halfway) {
                for (column, sums) in (left..).zip(interpolate(halfway)) {
                    if row < squares.height && column < squares.width {
                        (sums >> 2).store_array(
                            &mut out[(row * squares.width + column) * BLOCK / LANES + vector],
                        );
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn interpolate<S: Simd>([a, b, c, d]: [i32x16<S>; 4]) -> [i32x16<S>; SIDE] {
    [a + a + (b + c), (b - c) - (d + d)]
}
