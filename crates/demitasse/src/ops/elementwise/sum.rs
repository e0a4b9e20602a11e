//! Summing terms back to the shapes of stretched operands: the reverse of broadcasting.
//!
//! One pass serves every output. The result's outermost axis is cut into chunks whose size depends
//! only on the shapes. An output that has that axis gives each chunk a part of its own. For one
//! that is stretched along it, each chunk keeps sums, which are then added in order. Terms exist
//! one tile at a time, and floats are summed as `f64`.

use std::ops::Range;

use bytemuck::Pod;
use demitasse_kernels::{Isa, Stores, Stream, Summand};

use super::broadcast::with_buffers;
use super::stretch::Stretch;
use super::{Class, Function, Tile, TileMut, Tiling, broadcast_shapes};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::{List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, match_dtype};

/// The fewest terms in a chunk.
const MIN_CHUNK: usize = 1 << 16;

/// The fewest terms in a chunk for each sum that it keeps, which bounds the cost of adding those.
const MIN_TERMS_PER_SUM: usize = 32;

/// The most operands that a term reads.
const MAX_TERM_OPERANDS: usize = 3;

/// Sums `x` down to the shape of `like`, whose values are not read. Inputs: `x`, `like`.
#[derive(Debug)]
pub(crate) struct SumLike;

impl Operator for SumLike {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, like] = exactly(inputs)?;
        Class::Summands.common_type(1, &[x.dtype])?;
        ensure!(
            broadcast_shapes([x.shape, like.shape]).is_ok_and(|shape| *shape == *x.shape),
            Value,
            "shape {:?} cannot be summed down to {:?}, which does not broadcast to it",
            x.shape,
            like.shape
        );
        single(x.with_shape(like.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        sum_terms(cx, &inputs[..1], inputs[0].shape(), &[Term::FirstOperand], outputs)
    }
}

/// What an output is the sum of.
#[derive(Clone, Copy)]
pub(super) enum Term {
    FirstOperand,
    /// A function of the operands at these places.
    Of(&'static dyn Function, &'static [usize]),
}

impl Term {
    fn write(self, isa: Isa, tiles: &[Tile], out: TileMut) {
        match self {
            Self::FirstOperand => out.bytes.copy_from_slice(tiles[0].bytes),
            Self::Of(function, places) => {
                let mut operands = [tiles[0]; MAX_TERM_OPERANDS];
                operands.iter_mut().zip(places).for_each(|(tile, &place)| *tile = tiles[place]);
                function.apply(isa, &operands[..places.len()], out);
            }
        }
    }

    /// Shows `read` one tile of terms.
    fn lend(self, isa: Isa, tiles: &[Tile], read: impl FnOnce(Tile)) {
        if let Self::FirstOperand = self {
            return read(tiles[0]);
        }
        let (dtype, len) = (tiles[0].dtype, tiles[0].bytes.len() / tiles[0].dtype.size());
        with_buffers(1, |buffers| {
            self.write(isa, tiles, TileMut::in_buffer(&mut buffers[0], dtype, len));
            read(Tile::in_buffer(&buffers[0], dtype, len));
        });
    }
}

/// Sets each output to its term, summed over the axes along which the output stretches to `shape`.
/// The operands broadcast to `shape` too, and everything is of one type in [`Class::Summands`].
pub(super) fn sum_terms(
    cx: Context,
    operands: &[TensorView],
    shape: &[usize],
    terms: &[Term],
    outputs: &mut [TensorViewMut],
) -> Result<()> {
    if shape.contains(&0) || outputs.is_empty() {
        outputs.iter_mut().for_each(|output| output.as_bytes_mut().fill(0));
        return Ok(());
    }
    let tiling = Tiling::new(cx.isa, operands, shape);
    match_dtype!(operands[0].dtype(), T in [I32 i32, I64 i64, F32 f32, F64 f64] => {
        sum_chunks::<T>(cx, &tiling, shape, terms, outputs)
    })
}

fn sum_chunks<T: Summand + Pod>(
    cx: Context,
    tiling: &Tiling,
    shape: &[usize],
    terms: &[Term],
    outputs: &mut [TensorViewMut],
) -> Result<()> {
    let (dtype, len) = (outputs[0].dtype(), shape.iter().product::<usize>());
    let stretches: List<_> =
        outputs.iter().map(|output| Stretch::new(output.shape(), shape)).collect();
    let (rows, has_rows) = outer_axis(shape, outputs);
    let mut outputs: List<&mut [T]> = outputs.iter_mut().map(|output| output.values()).collect();

    let shared = outputs.iter().zip(&has_rows).filter(|(_, has_rows)| !**has_rows);
    let shared_len: usize = shared.map(|(output, _)| output.len()).sum();
    let chunk_rows =
        MIN_CHUNK.max(shared_len.saturating_mul(MIN_TERMS_PER_SUM)).div_ceil(len / rows).min(rows);
    let (chunk_len, chunk_count) = (chunk_rows * (len / rows), rows.div_ceil(chunk_rows));

    let mut chunks: Vec<Chunk<T>> = (0..chunk_count)
        .map(|index| Chunk {
            positions: index * chunk_len..len.min((index + 1) * chunk_len),
            parts: List::new(),
        })
        .collect();
    for (index, output) in outputs.iter_mut().enumerate() {
        let (output_len, part_len) = (output.len(), output.len() / rows * chunk_rows);
        let mut owned = has_rows[index].then(|| output.chunks_mut(part_len).enumerate());
        for chunk in &mut chunks {
            let (first, values) = match owned.as_mut().and_then(Iterator::next) {
                Some((place, values)) => (place * part_len, Some(values)),
                None => (0, None),
            };
            let stretch = stretches[index].as_ref();
            let sum_count =
                stretch.map_or(0, |_| values.as_ref().map_or(output_len, |values| values.len()));
            let sums = room_for_sums(sum_count)?;
            chunk.parts.push(Part { term: terms[index], stretch, first, values, sums, sum_count });
        }
    }
    let streams = tiling.streams(Stores::for_bytes(len.saturating_mul(dtype.size())), dtype);
    cx.sized_for(len / 2)
        .for_each(chunks.iter_mut(), |chunk| chunk.run(cx.isa, tiling, dtype, streams));

    let mut totals: List<Vec<T::Sum>> = List::new();
    for chunk in chunks {
        for (index, part) in chunk.parts.into_iter().enumerate() {
            match totals.get_mut(index) {
                Some(total) => {
                    total.iter_mut().zip(part.sums).for_each(|(a, b)| *a = T::merge(*a, b))
                }
                None => totals.push(part.sums),
            }
        }
    }
    outputs.into_iter().zip(totals).for_each(|(output, total)| narrow(&total, output));
    Ok(())
}

/// The size of the leading axes along which each output is stretched throughout or not at all, and
/// for each output whether it has them.
fn outer_axis(shape: &[usize], outputs: &[TensorViewMut]) -> (usize, List<bool>) {
    let having = |axis: usize| -> List<bool> {
        let has =
            |own: &[usize]| own.iter().rev().nth(shape.len() - 1 - axis) == Some(&shape[axis]);
        outputs.iter().map(|output| has(output.shape())).collect()
    };
    let axes = (0..shape.len()).filter(|&axis| shape[axis] != 1);
    let outermost =
        axes.clone().next().map_or_else(|| smallvec::smallvec![true; outputs.len()], having);
    (
        axes.take_while(|&axis| having(axis) == outermost).map(|axis| shape[axis]).product(),
        outermost,
    )
}

/// Reserved ahead so that a refusal writes nothing, but first touched by the thread that fills it.
fn room_for_sums<Sum>(count: usize) -> Result<Vec<Sum>> {
    let mut sums = Vec::new();
    if sums.try_reserve_exact(count).is_err() {
        bail!(Memory, "there is not enough memory for {count} running sums");
    }
    Ok(sums)
}

fn narrow<T: Summand>(sums: &[T::Sum], out: &mut [T]) {
    out.iter_mut().zip(sums).for_each(|(out, &sum)| *out = T::narrow(sum));
}

struct Chunk<'a, T: Summand> {
    positions: Range<usize>,
    parts: List<Part<'a, T>>,
}

/// A chunk's share of one output.
struct Part<'a, T: Summand> {
    term: Term,
    stretch: Option<&'a Stretch>,
    /// Where in the output `values` and `sums` start.
    first: usize,
    /// The elements to which no other chunk adds. `None` if every chunk adds to all of them.
    values: Option<&'a mut [T]>,
    /// After the chunk has run, the sums that are not in `values`.
    sums: Vec<T::Sum>,
    sum_count: usize,
}

impl<T: Summand + Pod> Chunk<'_, T> {
    /// If `streams`, the outputs that are not stretched are written past the cache.
    fn run(&mut self, isa: Isa, tiling: &Tiling, dtype: DType, streams: bool) {
        let mut streamed = List::new();
        for part in &mut self.parts {
            part.sums.resize(part.sum_count, T::Sum::default());
            let values = part.values.take_if(|_| streams && part.stretch.is_none());
            streamed.extend(values.map(bytemuck::cast_slice_mut));
        }
        Stream::fill(streamed, |outputs| {
            tiling.walk(self.positions.clone(), &mut |positions, tiles| {
                let mut outputs = outputs.iter_mut();
                for part in &mut self.parts {
                    if part.stretch.is_none()
                        && let Some(out) = outputs.next()
                    {
                        let upcoming = tiling.upcoming(positions.end);
                        part.term.lend(isa, tiles, |terms| out.append(terms.bytes, upcoming));
                    } else {
                        part.add_tile(isa, dtype, positions.clone(), tiles);
                    }
                }
            });
        });
        for part in &mut self.parts {
            if let Some(values) = &mut part.values {
                narrow(&std::mem::take(&mut part.sums), values);
            }
        }
    }
}

impl<T: Summand + Pod> Part<'_, T> {
    fn add_tile(&mut self, isa: Isa, dtype: DType, positions: Range<usize>, tiles: &[Tile]) {
        let len = positions.len();
        let Some(stretch) = self.stretch else {
            let values =
                self.values.as_mut().expect("an output that is not stretched has every axis");
            let bytes =
                bytemuck::cast_slice_mut(&mut values[positions.start - self.first..][..len]);
            return self.term.write(isa, tiles, TileMut { dtype, bytes });
        };
        self.term.lend(isa, tiles, |terms| {
            let terms: &[T] = terms.values();
            for block in stretch.row_groups(positions) {
                let add = if block.is_one_per_row { T::add_row_totals } else { T::add_rows };
                let sums =
                    &mut self.sums[block.elements.start - self.first..][..block.elements.len()];
                add(isa, &terms[block.positions], sums);
            }
        });
    }
}
