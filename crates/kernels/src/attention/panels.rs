//! The layout of a tile's keys and values, as the right operands of their products.
//!
//! Keys have a row for each channel, and values one for each token. Either matrix is cut into panels as
//! wide as a microkernel, which are stored one after another, so a product reads memory in order.

use std::ops::Range;

use bytemuck::Zeroable;

use crate::cpu::{Features, Isa};
use crate::prefetch::prefetch_far;
use crate::simd::{LANES, Line, Target, Task, Vector, dispatch, transpose_blocks, unrolled};

/// The tokens in a tile of keys and values.
pub const KEY_TILE: usize = 256;

/// One vector of floats, at any address.
pub(super) type Floats = [f32; LANES];

/// One vector of float16 values.
pub(super) type Halves = [u16; LANES];

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub rows: usize,
    /// The vectors in a row of the whole matrix.
    pub vectors: usize,
    /// The vectors in a row of a panel, as a power of two. The last panel may have fewer.
    panel_bits: u32,
}

impl Layout {
    pub(super) fn new(isa: Isa, rows: usize, columns: usize) -> Self {
        // With fewer registers, a microkernel would pass over a wide panel several times, and memory would
        // idle during all but the first.
        let panel_bits = if isa.has(Features::AVX512_BW) { 2 } else { 0 };
        Self { rows, vectors: columns.div_ceil(LANES), panel_bits }
    }

    /// The vectors of the panel that has this one.
    #[inline(always)]
    pub(super) fn panel(self, vector: usize) -> Range<usize> {
        let first = vector >> self.panel_bits << self.panel_bits;
        first..self.vectors.min(first + (1 << self.panel_bits))
    }

    pub(super) fn len(self) -> usize {
        self.rows.saturating_mul(self.vectors)
    }

    /// The distance between rows, in the panel that has this `vector` of each.
    #[inline(always)]
    pub(super) fn stride(self, vector: usize) -> usize {
        self.panel(vector).len()
    }

    #[inline(always)]
    pub(super) fn index(self, row: usize, vector: usize) -> usize {
        let panel = self.panel(vector);
        panel.start * self.rows + row * panel.len() + vector - panel.start
    }
}

#[derive(Clone, Copy)]
pub(super) enum Panels<'a> {
    Floats(Layout, &'a [Floats]),
    Halves(Layout, &'a [Halves]),
}

/// Keys or values as they lie in a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Strided<'a> {
    /// Starts with the first token's first channel.
    pub values: &'a [f32],
    /// The distance between tokens.
    pub token_stride: usize,
    /// The distance between channels.
    pub channel_stride: usize,
}

/// Packs a matrix of this `shape`, whose rows and columns are `strides` apart, into `buffer`. One that
/// `is_read_once` stays where it is, if its rows are whole vectors.
pub(super) fn pack<'a>(
    isa: Isa,
    values: &'a [f32],
    (shape, strides): ([usize; 2], [usize; 2]),
    is_read_once: bool,
    buffer: &'a mut Vec<Line>,
) -> Panels<'a> {
    let mut layout = Layout::new(isa, shape[0], shape[1]);
    if is_read_once {
        let ([_, columns], [down, across]) = (shape, strides);
        if across == 1
            && columns.is_multiple_of(LANES)
            && down.is_multiple_of(LANES)
            && down >= columns
        {
            let layout = Layout { vectors: down / LANES, panel_bits: usize::BITS - 1, ..layout };
            return Panels::Floats(layout, values.as_chunks().0);
        }
        // A lone query needs several vectors of sums to hide their latency.
        layout.panel_bits = 2;
    }
    let out = resized(buffer, layout.len());
    dispatch(isa, Pack { values, columns: shape[1], strides, layout, out });
    Panels::Floats(layout, bytemuck::cast_slice(out))
}

/// The first `len` lines of a buffer, with stale values.
pub(super) fn resized(buffer: &mut Vec<Line>, len: usize) -> &mut [Line] {
    if buffer.len() < len {
        buffer.resize(len, Line::zeroed());
    }
    &mut buffer[..len]
}

/// The first values, with zeros if there are too few.
#[inline(always)]
pub(super) fn load_padded<T: Target>(target: T, values: &[f32]) -> T::Vector {
    if let Some(whole) = values.first_chunk::<LANES>() {
        return target.load(whole);
    }
    let mut lanes = [0.0; LANES];
    lanes[..values.len()].copy_from_slice(values);
    target.load(&lanes)
}

struct Pack<'a> {
    values: &'a [f32],
    columns: usize,
    strides: [usize; 2],
    layout: Layout,
    out: &'a mut [Line],
}

impl Task for Pack<'_> {
    type Output = ();

    fn run<T: Target>(self, target: T) {
        let Self { values, columns, strides: [down, across], layout, out } = self;
        target.vectorize(
            #[inline(always)]
            || {
                for vector in 0..layout.vectors {
                    let (values, count) =
                        (&values[vector * LANES * across..], LANES.min(columns - vector * LANES));
                    let panel = layout.panel(vector);
                    let (place, stride) = (vector - panel.start, panel.len());
                    let out = &mut out[layout.index(0, panel.start)..];
                    if across == 1 {
                        let whole =
                            (values.len().saturating_sub(LANES) / down.max(1)).min(layout.rows);
                        for row in 0..whole {
                            let lanes = values[row * down..].first_chunk::<LANES>();
                            out[row * stride + place] =
                                bytemuck::cast(*lanes.expect("a vector is left"));
                        }
                        for row in whole..layout.rows {
                            out[row * stride + place] =
                                load_padded(target, &values[row * down..]).cast();
                        }
                    } else if down == 1 {
                        let (values, sizes) = ((values, across), [layout.rows, count]);
                        match stride {
                            1 => transpose::<T, 1>(target, values, sizes, (out, place)),
                            2 => transpose::<T, 2>(target, values, sizes, (out, place)),
                            3 => transpose::<T, 3>(target, values, sizes, (out, place)),
                            4 => transpose::<T, 4>(target, values, sizes, (out, place)),
                            _ => unreachable!("a packed panel has up to four vectors"),
                        }
                    } else {
                        for row in 0..layout.rows {
                            let lanes: &mut [f32; LANES] =
                                bytemuck::cast_mut(&mut out[row * stride + place]);
                            for (column, lane) in lanes.iter_mut().enumerate().take(count) {
                                *lane = values[row * down + column * across];
                            }
                        }
                    }
                }
            },
        );
    }
}

/// Writes `count` columns of so many `rows`, which start `across` apart, into one `place` of a panel's rows.
/// The other lanes repeat the last column.
#[inline(always)]
fn transpose<T: Target, const WIDTH: usize>(
    target: T,
    (values, across): (&[f32], usize),
    [rows, count]: [usize; 2],
    (panel, place): (&mut [Line], usize),
) {
    let (out, place) = (
        bytemuck::cast_slice_mut::<_, [[f32; 4]; 4]>(panel).as_chunks_mut::<WIDTH>().0,
        place % WIDTH,
    );
    for first_column in (0..LANES).step_by(4) {
        let quad = first_column / 4;
        let mut columns = [&[][..]; 4];
        for (column, own) in (first_column..).zip(&mut columns) {
            *own = &values[column.min(count - 1) * across..][..rows];
        }
        for first in (0..rows / LANES).map(|block| block * LANES) {
            // The hardware does not see four short runs as a stream.
            columns.iter().for_each(|column| {
                prefetch_far(column.as_ptr().wrapping_add(LANES * across + first).cast())
            });
            let mut vectors = [target.zero(); 4];
            for (vector, column) in vectors.iter_mut().zip(columns) {
                *vector = target
                    .load::<[f32; LANES]>(column[first..].first_chunk().expect("it is whole"));
            }
            let out = &mut out[first..][..LANES];
            unrolled!(row in 0..4 => {
                let fours: [[f32; 4]; 4] = transpose_blocks(vectors)[row].pinned().cast();
                unrolled!(block in 0..4 => { out[row + 4 * block][place][quad] = fours[block] });
            });
        }
        for row in rows / LANES * LANES..rows {
            out[row][place][quad] = columns.map(|column| column[row]);
        }
    }
}
