//! Decoding a [`QuantMatrix`] for the float kernel, one column of a few strips at a time.

use std::ops::Range;

use super::long_codebook::LongCodebook;
use crate::gemm::byte_values::{entry_table, even_spacing};
use crate::gemm::kernel::{Buffer, Decoder};
use crate::prefetch::prefetch;
use crate::quant::strip::{Block, Strips, prefetch_after, quad};
use crate::quant::{QUADS, QuantMatrix, UNIT, Values};
use crate::simd::{LANES, Line, Target, Vector, unrolled};
use crate::vectorizer::keep_loop_scalar;

pub(super) struct ToFloats<T>(pub T);

impl<T: Target> Decoder for ToFloats<T> {
    fn decode(
        &self,
        matrix: &QuantMatrix,
        strips: Range<usize>,
        _: Range<usize>,
        out: &mut [Line],
    ) {
        if let (Some(entries), 8, 1) =
            (matrix.scheme().codebook(), matrix.scheme().bits, strips.len())
            && matrix.shape()[1].is_multiple_of(4)
            && even_spacing(entries).is_none()
        {
            return self.decode_bytes(matrix, entries, strips.start, out);
        }
        // The stores miss the first-level cache, and are quickest in order.
        if const { T::Vector::REGISTERS >= 32 } && strips.len() == 4 {
            return self.decode_strips::<4>(matrix, strips.start, out, 4);
        }
        for (index, strip) in strips.clone().enumerate() {
            self.decode_strips::<1>(matrix, strip, &mut out[index..], strips.len());
        }
    }

    fn multiply_row(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        input: &[u8],
        _: &mut Buffer,
        sums: &mut [Line],
    ) {
        let input = &input.as_chunks().0[..matrix.shape()[1]];
        // Each sum waits for its last term, so several are in flight.
        if const { T::Vector::REGISTERS >= 32 } {
            self.multiply_strips::<4>(matrix, first, input, sums);
        } else {
            self.multiply_strips::<2>(matrix, first, input, sums);
        }
    }
}

impl<T: Target> ToFloats<T> {
    /// Writes each column of `N` strips at the start of the next `stride` lines of `out`.
    fn decode_strips<const N: usize>(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        out: &mut [Line],
        stride: usize,
    ) {
        const COLUMNS_AHEAD: usize = 8;

        self.0.vectorize(
            #[inline(always)]
            || {
                self.for_each_column::<N>(
                    matrix,
                    first,
                    #[inline(always)]
                    |column, weights| {
                        for strip in 0..N {
                            prefetch(out, (column + COLUMNS_AHEAD) * stride + strip);
                        }
                        let out = &mut out[column * stride..][..N];
                        unrolled!(strip in 0..N => { out[strip] = weights[strip].cast() });
                    },
                );
            },
        );
    }

    /// For a panel of one strip, whose codes are bytes in whole quads. Their lookups fill the pipeline, so
    /// the general loop's bookkeeping would add a fifth.
    fn decode_bytes(&self, matrix: &QuantMatrix, entries: &[f32], strip: usize, out: &mut [Line]) {
        let (target, strip) = (self.0, matrix.strips([strip]));
        let ([codes], quads) = (strip.codes(), matrix.scheme().block.div_ceil(4));
        let blocks = out[..matrix.shape()[1]].as_chunks_mut::<4>().0.chunks_mut(quads);
        target.vectorize(
            #[inline(always)]
            || {
                let book = LongCodebook::new::<T>(entries);
                for (index, (out, codes)) in blocks.zip(codes.chunks(quads)).enumerate() {
                    let [Block { scales, .. }] = strip.block(target, index);
                    for (out, codes) in out.iter_mut().zip(codes) {
                        prefetch_after::<T>(std::slice::from_ref(codes));
                        let values = book.look_up(target, codes);
                        unrolled!(column in 0..4 => { out[column] = values[column].mul_f32(scales).cast() });
                    }
                }
            },
        );
    }

    fn multiply_strips<const N: usize>(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        input: &[[u8; 4]],
        out: &mut [Line],
    ) {
        let target = self.0;
        target.vectorize(
            #[inline(always)]
            || {
                for (first, out) in (first..).step_by(N).zip(out.chunks_mut(N)) {
                    let mut sums = [target.zero(); N];
                    self.for_each_column::<N>(
                        matrix,
                        first,
                        #[inline(always)]
                        |column, weights| {
                            let input = target.splat(input[column]);
                            for (sum, weights) in sums.iter_mut().zip(weights) {
                                *sum = input.mul_add_f32(weights, *sum);
                            }
                        },
                    );
                    let lines: [Line; N] = sums.map(Vector::cast);
                    out.copy_from_slice(&lines[..out.len()]);
                }
            },
        );
    }

    /// Calls `visit` with the number of each column, and its weights in `N` strips from the `first`.
    #[inline(always)]
    fn for_each_column<const N: usize>(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        visit: impl FnMut(usize, [T::Vector; N]),
    ) {
        let (target, scheme) = (self.0, matrix.scheme());
        let strips = matrix.strips(std::array::from_fn(|index| first + index));
        let walk = Walk { target, matrix, strips, codes: strips.codes() };
        let byte = target.splat(0xff);
        let spacing = scheme.codebook().and_then(even_spacing).filter(|&(_, unit)| unit == 1.0);
        match (&scheme.values, entry_table(matrix), spacing) {
            (Values::F16, ..) => walk.wide(
                #[inline(always)]
                |codes| target.load_halves(bytemuck::cast_ref(codes)),
                visit,
            ),
            (Values::Bf16, ..) => walk.wide(
                #[inline(always)]
                |codes| target.load(&codes.map(|code| u32::from(code) << 16)),
                visit,
            ),
            (Values::Codebook(entries), ..) if scheme.bits == 16 => walk.wide(
                #[inline(always)]
                |codes| look_up(target, entries, codes.map(usize::from)),
                visit,
            ),
            (values, Some(table), _)
                if T::Vector::HAS_WIDE_LOOKUPS || matches!(values, Values::Codebook(_)) =>
            {
                let table = target.load(&table);
                walk.narrow(
                    #[inline(always)]
                    |codes, block| table.lookup_32(codes).mul_f32(block.scales),
                    visit,
                );
            }
            (Values::Codebook(entries), _, None) => {
                walk.by_quads(&LongCodebook::new::<T>(entries), visit);
            }
            (Values::Offsets, ..) => walk.narrow(
                #[inline(always)]
                |codes, block| {
                    codes.and(byte).i32_to_f32().mul_f32(block.scales).add_f32(block.shifts)
                },
                visit,
            ),
            _ => {
                let zero_point = target.splat(spacing.map_or(0.0, |(zero_point, _)| zero_point));
                walk.narrow(
                    #[inline(always)]
                    |codes, block| {
                        codes
                            .and(byte)
                            .i32_to_f32()
                            .sub_f32(block.shifts.add_f32(zero_point))
                            .mul_f32(block.scales)
                    },
                    visit,
                );
            }
        }
    }
}

#[inline(always)]
fn look_up<T: Target>(target: T, entries: &[f32], codes: [usize; LANES]) -> T::Vector {
    let mut values = [0.0; LANES];
    for (value, code) in values.iter_mut().zip(codes) {
        // This keeps the lookups from becoming a gather, which is slower on many CPUs.
        keep_loop_scalar();
        *value = entries[code];
    }
    target.load(&values)
}

/// The columns of `N` strips.
struct Walk<'a, T, const N: usize> {
    target: T,
    matrix: &'a QuantMatrix,
    strips: Strips<'a, N>,
    codes: [&'a [Line]; N],
}

impl<T: Target, const N: usize> Walk<'_, T, N> {
    /// For codes of up to 8 bits. `weights` takes those in the lowest byte of each lane.
    #[inline(always)]
    fn narrow(
        &self,
        weights: impl Fn(T::Vector, Block<T::Vector>) -> T::Vector,
        mut visit: impl FnMut(usize, [T::Vector; N]),
    ) {
        let (target, bits) = (self.target, self.matrix.scheme().bits);
        self.for_each_block(
            #[inline(always)]
            |columns, blocks| {
                for first in columns.clone().step_by(4) {
                    let (start, index) = (first / UNIT * bits, first % UNIT / 4);
                    let mut codes = [target.zero(); N];
                    for (codes, strip) in codes.iter_mut().zip(self.codes) {
                        let unit = &strip[start..][..bits];
                        prefetch_after::<T>(&unit[index * bits / QUADS..][..1]);
                        // With its length known, the commonest width takes no branch for each plane.
                        *codes = match bits {
                            4 => quad(target, &unit[..4], index),
                            _ => quad(target, unit, index),
                        };
                    }
                    for column in first..columns.end.min(first + 4) {
                        let mut decoded = [target.zero(); N];
                        for strip in 0..N {
                            decoded[strip] = weights(codes[strip], blocks[strip]);
                            codes[strip] = codes[strip].shr_u32(8);
                        }
                        visit(column, decoded);
                    }
                }
            },
        );
    }

    /// For codes of 5 to 8 bits into a codebook.
    #[inline(always)]
    fn by_quads(&self, book: &LongCodebook, mut visit: impl FnMut(usize, [T::Vector; N])) {
        let (target, bits) = (self.target, self.matrix.scheme().bits);
        self.for_each_block(
            #[inline(always)]
            |columns, blocks| {
                for first in columns.clone().step_by(4) {
                    let (start, index) = (first / UNIT * bits, first % UNIT / 4);
                    let mut decoded = [[target.zero(); N]; 4];
                    unrolled!(strip in 0..N => {
                        let unit = &self.codes[strip][start..][..bits];
                        let joined: Line;
                        let mut codes = &unit[index * bits / QUADS];
                        prefetch_after::<T>(std::slice::from_ref(codes));
                        if bits < 8 {
                            joined = quad(target, unit, index).cast();
                            codes = &joined;
                        }
                        let values = book.look_up(target, codes);
                        unrolled!(column in 0..4 => {
                            decoded[column][strip] = values[column].mul_f32(blocks[strip].scales);
                        });
                    });
                    unrolled!(column in 0..4 => {
                        if first + column < columns.end {
                            visit(first + column, decoded[column]);
                        }
                    });
                }
            },
        );
    }

    /// For codes of 16 bits. `values` gives what they stand for.
    #[inline(always)]
    fn wide(
        &self,
        values: impl Fn(&[u16; LANES]) -> T::Vector,
        mut visit: impl FnMut(usize, [T::Vector; N]),
    ) {
        self.for_each_block(
            #[inline(always)]
            |columns, blocks| {
                for column in columns {
                    let mut decoded = [self.target.zero(); N];
                    for strip in 0..N {
                        let line = &self.codes[strip][column / 2];
                        prefetch_after::<T>(std::slice::from_ref(line));
                        let codes = &bytemuck::cast_ref::<_, [[u16; LANES]; 2]>(line)[column % 2];
                        decoded[strip] = values(codes).mul_f32(blocks[strip].scales);
                    }
                    visit(column, decoded);
                }
            },
        );
    }

    #[inline(always)]
    fn for_each_block(&self, mut visit: impl FnMut(Range<usize>, [Block<T::Vector>; N])) {
        let (target, [_, columns], len) =
            (self.target, self.matrix.shape(), self.matrix.scheme().block);
        for index in 0..self.matrix.blocks() {
            let blocks = self.strips.block(target, index);
            visit(index * len..columns.min((index + 1) * len), blocks);
        }
    }
}
