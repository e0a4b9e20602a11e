//! Decoding a [`BlockMatrix`] for the float kernel, one column of a few strips at a time.

use std::ops::Range;

use crate::gemm::block_matrix::{BlockMatrix, BlockShape, Strip, stream};
use crate::gemm::kernel::Decoder;
use crate::prefetch::prefetch;
use crate::simd::{LANES, Line, Target, Vector};

pub(super) struct ToFloats<T>(pub T);

impl<T: Target> Decoder for ToFloats<T> {
    fn decode(&self, matrix: &BlockMatrix, strips: Range<usize>, out: &mut [Line]) {
        // The stores miss the first-level cache, and are quickest in order.
        if const { T::Vector::REGISTERS >= 32 } && strips.len() == 4 {
            return self.decode_strips::<4>(matrix, strips.start, out, 4);
        }
        for (index, strip) in strips.clone().enumerate() {
            self.decode_strips::<1>(matrix, strip, &mut out[index..], strips.len());
        }
    }

    fn multiply_row(&self, matrix: &BlockMatrix, first: usize, input: &[u8], sums: &mut [Line]) {
        let input = &input.as_chunks().0[..matrix.shape().columns];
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
        matrix: &BlockMatrix,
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
                        for (out, weights) in out[column * stride..][..N].iter_mut().zip(weights) {
                            *out = weights.cast();
                        }
                    },
                );
            },
        );
    }

    fn multiply_strips<const N: usize>(
        &self,
        matrix: &BlockMatrix,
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
        matrix: &BlockMatrix,
        first: usize,
        visit: impl FnMut(usize, [T::Vector; N]),
    ) {
        let (target, shape) = (self.0, matrix.shape());
        let (strips, mask) = (
            std::array::from_fn(|index| matrix.strip(first + index)),
            target.splat((1 << shape.bits) - 1),
        );
        match (matrix.table(), matrix.codebook()) {
            (Some(table), book) if book.is_some() || T::Vector::HAS_LOOKUP_32 => {
                let table = target.load(&table);
                self.walk(
                    shape,
                    strips,
                    #[inline(always)]
                    |words, _| table.lookup_32(words),
                    visit,
                );
            }
            (_, Some(book)) => {
                let last = book.len().checked_sub(1).expect("a codebook has entries");
                self.walk(
                    shape,
                    strips,
                    #[inline(always)]
                    |words, _| {
                        let words: [u32; LANES] = words.cast();
                        target.load(&words.map(|word| book[word as usize & last]))
                    },
                    visit,
                );
            }
            (_, None) => self.walk(
                shape,
                strips,
                #[inline(always)]
                |words, zero_points| words.and(mask).i32_to_f32().sub_f32(zero_points),
                visit,
            ),
        }
    }

    /// `value` gives what the lowest code of each word stands for, beside its zero point.
    #[inline(always)]
    fn walk<const N: usize>(
        &self,
        BlockShape { columns, bits, block, .. }: BlockShape,
        strips: [Strip; N],
        value: impl Fn(T::Vector, T::Vector) -> T::Vector,
        mut visit: impl FnMut(usize, [T::Vector; N]),
    ) {
        let (target, in_word) = (self.0, 32 / bits);
        let (mut column, mut word, mut index) = (0, 0, 0);
        while column < columns {
            let (mut parameters, end) = ([[target.zero(); 2]; N], columns.min(column + block));
            for (parameters, strip) in parameters.iter_mut().zip(strips) {
                *parameters = strip.parameters(target, index);
            }
            while column < end {
                let (mut words, last) = ([target.zero(); N], end.min(column + in_word));
                for (words, strip) in words.iter_mut().zip(strips) {
                    *words = stream(target, &strip.codes[word]);
                }
                for column in column..last {
                    let mut weights = [target.zero(); N];
                    for strip in 0..N {
                        let [scales, zero_points] = parameters[strip];
                        weights[strip] = value(words[strip], zero_points).mul_f32(scales);
                        words[strip] = words[strip].shr_u32(bits as u32);
                    }
                    visit(column, weights);
                }
                (column, word) = (last, word + 1);
            }
            index += 1;
        }
    }
}
