//! Rows of floats times a matrix in panels: queries times keys, and weights times values.
//!
//! Each result is one chain of multiply-adds in the order of the matrix's rows, so it does not depend
//! on how the results are grouped into registers.

use std::ops::Range;

use super::panels::{Floats, Halves, Layout, Panels};
use crate::cpu::Isa;
use crate::prefetch::prefetch;
use crate::simd::{Line, Target, Task, Vector, dispatch};

/// The most rows whose sums are in registers together.
pub(super) const MAX_ROWS: usize = 6;

/// How many vectors ahead the cached keys and values are prefetched. With few rows, memory is the limit.
const PREFETCH_DISTANCE: usize = 96;

/// Multiplies each of `left` by these `rows` and `vectors` of `right`, into consecutive rows of `out`.
pub(super) fn multiply(
    isa: Isa,
    left: &[&[f32]],
    right: Panels,
    [rows, vectors]: [Range<usize>; 2],
    out: &mut [Line],
) {
    assert_eq!(out.len(), left.len() * vectors.len());
    match right {
        Panels::Floats(layout, right) => {
            dispatch(isa, Product { left, layout, right, rows, vectors, out });
        }
        Panels::Halves(layout, right) => {
            dispatch(isa, Product { left, layout, right, rows, vectors, out });
        }
    }
}

/// A vector as a matrix stores it.
trait Stored {
    const IS_CACHED: bool;

    fn load<T: Target>(&self, target: T) -> T::Vector;
}

impl Stored for Floats {
    const IS_CACHED: bool = false;

    #[inline(always)]
    fn load<T: Target>(&self, target: T) -> T::Vector {
        target.load(self)
    }
}

impl Stored for Halves {
    const IS_CACHED: bool = true;

    #[inline(always)]
    fn load<T: Target>(&self, target: T) -> T::Vector {
        target.load_halves(bytemuck::cast_ref(self))
    }
}

struct Product<'a, S> {
    left: &'a [&'a [f32]],
    layout: Layout,
    right: &'a [S],
    rows: Range<usize>,
    vectors: Range<usize>,
    out: &'a mut [Line],
}

/// Whether the sums of `rows` by `vectors` fit in the registers, with their operands.
const fn fits<T: Target>(rows: usize, vectors: usize) -> bool {
    let operands = if rows > 1 { vectors } else { 0 };
    rows * vectors + operands < T::Vector::REGISTERS
}

impl<S: Stored> Task for Product<'_, S> {
    type Output = ();

    fn run<T: Target>(mut self, target: T) {
        let mut next = self.vectors.start;
        while next < self.vectors.end {
            let vectors = next..self.vectors.end.min(self.layout.panel(next).end);
            next = vectors.end;
            let mut first = 0;
            while first < self.left.len() {
                let (left, vectors) = (self.left.len() - first, vectors.clone());
                first += if const { fits::<T>(MAX_ROWS, 1) } && left >= MAX_ROWS {
                    self.take_rows::<T, MAX_ROWS>(target, first, vectors)
                } else if const { fits::<T>(4, 1) } && left >= 4 {
                    self.take_rows::<T, 4>(target, first, vectors)
                } else if const { fits::<T>(3, 1) } && left >= 3 {
                    self.take_rows::<T, 3>(target, first, vectors)
                } else if const { fits::<T>(2, 1) } && left >= 2 {
                    self.take_rows::<T, 2>(target, first, vectors)
                } else {
                    self.take_rows::<T, 1>(target, first, vectors)
                };
            }
        }
    }
}

impl<S: Stored> Product<'_, S> {
    /// Does `R` rows from `first` on against some `vectors` of one panel, and returns `R`.
    fn take_rows<T: Target, const R: usize>(
        &mut self,
        target: T,
        first: usize,
        mut vectors: Range<usize>,
    ) -> usize {
        while !vectors.is_empty() {
            vectors.start += if const { fits::<T>(R, 4) } && vectors.len() >= 4 {
                self.microkernel::<T, R, 4>(target, first, vectors.start)
            } else if const { fits::<T>(R, 2) } && vectors.len() >= 2 {
                self.microkernel::<T, R, 2>(target, first, vectors.start)
            } else {
                self.microkernel::<T, R, 1>(target, first, vectors.start)
            };
        }
        R
    }

    /// Does `R` rows from `first` on against `N` vectors from `vector` on, and returns `N`.
    #[inline(always)]
    fn microkernel<T: Target, const R: usize, const N: usize>(
        &mut self,
        target: T,
        first: usize,
        vector: usize,
    ) -> usize {
        target.vectorize(
            #[inline(always)]
            || {
                let (steps, stride) = (self.rows.len(), self.layout.stride(vector));
                let right = &self.right[self.layout.index(self.rows.start, vector)..];
                let left: &[&[f32]; R] = self.left[first..].first_chunk().expect("R rows are left");
                assert!(left.iter().all(|row| row.len() >= steps));
                assert!(steps > 0 && (steps - 1) * stride + N <= right.len());
                let mut sums = [[target.zero(); N]; R];
                for step in 0..steps {
                    if S::IS_CACHED && R < MAX_ROWS {
                        prefetch(right, step * stride + PREFETCH_DISTANCE);
                        if N > 2 {
                            prefetch(right, step * stride + PREFETCH_DISTANCE + 2);
                        }
                    }
                    let mut columns = [target.zero(); N];
                    for (index, column) in columns.iter_mut().enumerate() {
                        // SAFETY: the second assertion covers the last step's last vector.
                        *column =
                            unsafe { right.get_unchecked(step * stride + index) }.load(target);
                    }
                    for (sums, row) in sums.iter_mut().zip(left) {
                        // SAFETY: by the first assertion, each row has a value for each step.
                        let factor = target.splat(unsafe { *row.get_unchecked(step) });
                        for (sum, &column) in sums.iter_mut().zip(&columns) {
                            *sum = factor.mul_add_f32(column, *sum);
                        }
                    }
                }
                let width = self.vectors.len();
                let out = &mut self.out[first * width + vector - self.vectors.start..];
                for (row, sums) in sums.iter().enumerate() {
                    for (out, sum) in out[row * width..][..N].iter_mut().zip(sums) {
                        *out = sum.cast();
                    }
                }
            },
        );
        N
    }
}
