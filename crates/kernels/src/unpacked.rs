//! One row against a float matrix as it lies, where packing would take longer than the product.

use crate::cpu::Isa;
use crate::simd::{LANES, Target, Vector};
use crate::simd::{Task, dispatch};

/// Sets each of `out` to the dot product of `row`, which is not empty, with the next row of `matrix`.
pub fn dot_rows(isa: Isa, row: &[f32], matrix: &[f32], out: &mut [f32]) {
    assert_eq!(matrix.len(), row.len() * out.len());
    dispatch(isa, DotRows { row, matrix, out });
}

/// Sets `out`, which is not empty, to the sum of the rows of `matrix` times their `weights`.
pub fn sum_rows(isa: Isa, weights: &[f32], matrix: &[f32], out: &mut [f32]) {
    assert_eq!(matrix.len(), weights.len() * out.len());
    dispatch(isa, SumRows { weights, matrix, out });
}

struct DotRows<'a> {
    row: &'a [f32],
    matrix: &'a [f32],
    out: &'a mut [f32],
}

impl Task for DotRows<'_> {
    type Output = ();

    fn run<T: Target>(self, target: T) {
        let (vectors, tail) = self.row.as_chunks::<LANES>();
        target.vectorize(
            #[inline(always)]
            || {
                for (out, other) in
                    self.out.iter_mut().zip(self.matrix.chunks_exact(self.row.len()))
                {
                    let (mut sums, (others, rest)) = (target.zero(), other.as_chunks::<LANES>());
                    for (a, b) in vectors.iter().zip(others) {
                        sums = target.load(a).mul_add_f32(target.load(b), sums);
                    }
                    *out = tail
                        .iter()
                        .zip(rest)
                        .fold(sums.fold_f32(|a, b| a + b), |sum, (a, b)| sum + a * b);
                }
            },
        );
    }
}

struct SumRows<'a> {
    weights: &'a [f32],
    matrix: &'a [f32],
    out: &'a mut [f32],
}

impl SumRows<'_> {
    /// Does the whole runs of `N` vectors from column `first` on, and tells where they end.
    #[inline(always)]
    fn vectors<T: Target, const N: usize>(&mut self, target: T, mut first: usize) -> usize {
        let width = self.out.len();
        for out in self.out[first..].as_chunks_mut::<LANES>().0.as_chunks_mut::<N>().0 {
            let mut sums = [target.zero(); N];
            for (&weight, row) in self.weights.iter().zip(self.matrix.chunks_exact(width)) {
                for (sum, values) in
                    sums.iter_mut().zip(row[first..][..N * LANES].as_chunks::<LANES>().0)
                {
                    *sum = target.splat(weight).mul_add_f32(target.load(values), *sum);
                }
            }
            (*out, first) = (sums.map(Vector::cast), first + N * LANES);
        }
        first
    }
}

impl Task for SumRows<'_> {
    type Output = ();

    fn run<T: Target>(mut self, target: T) {
        let done = target.vectorize(
            #[inline(always)]
            || {
                let done = self.vectors::<T, 4>(target, 0);
                self.vectors::<T, 1>(target, done)
            },
        );
        for column in done..self.out.len() {
            let values = self.matrix.iter().skip(column).step_by(self.out.len());
            self.out[column] =
                self.weights.iter().zip(values).map(|(weight, value)| weight * value).sum();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn both_products_match_a_plain_loop() {
        let mut random = Random(0);
        let mut draw = |len: usize| Vec::from_iter((0..len).map(|_| random.below(19) as f32 - 9.0));
        for (isa, width) in Isa::supported()
            .into_iter()
            .flat_map(|isa| [1, 15, 16, 64, 83, 150].map(|width| (isa, width)))
        {
            let (row, weights, matrix) = (draw(width), draw(5), draw(5 * width));
            let (mut dots, mut sums) = ([f32::NAN; 5], vec![f32::NAN; width]);
            dot_rows(isa, &row, &matrix, &mut dots);
            sum_rows(isa, &weights, &matrix, &mut sums);
            let dot = |index: usize| {
                (0..width).map(|at| row[at] * matrix[index * width + at]).sum::<f32>()
            };
            let sum = |at: usize| {
                (0..5).map(|index| weights[index] * matrix[index * width + at]).sum::<f32>()
            };
            assert!(
                dots.into_iter().eq((0..5).map(dot)) && sums.into_iter().eq((0..width).map(sum)),
                "{isa:?}, {width}"
            );
        }
    }
}
