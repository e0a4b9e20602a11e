//! Adding the rows or the columns of a matrix to running sums of a wider type.
//!
//! The order of the additions depends only on the sizes, not on the instruction set.

use crate::Isa;
use crate::prefetch::prefetch_far;
use crate::vectorizer::update_row;

/// The running sums that are kept in flight: enough to hide the latency of an addition.
const LANES: usize = 16;

/// How many bytes ahead of their use terms are prefetched.
const AHEAD: usize = 8192;

/// A number of which very many can be summed: a float as `f64`, or an integer, which wraps.
pub trait Summand: Copy + Send + Sync {
    /// A running sum, whose default is zero.
    type Sum: Copy + Default + Send + Sync;

    /// The sum of this number alone.
    fn widen(self) -> Self::Sum;
    /// The nearest number to `sum`.
    fn narrow(sum: Self::Sum) -> Self;
    /// The sum of two sums.
    fn merge(a: Self::Sum, b: Self::Sum) -> Self::Sum;

    /// Adds each row of `terms` to `sums`, which is as long as a row.
    fn add_rows(isa: Isa, terms: &[Self], sums: &mut [Self::Sum]);
    /// Adds the total of each row of `terms` to that row's element of `sums`.
    fn add_row_totals(isa: Isa, terms: &[Self], sums: &mut [Self::Sum]);
}

macro_rules! summands {
    ($($type:ty => $sum:ty, $merge:expr;)+) => {$(
        impl Summand for $type {
            type Sum = $sum;

            #[inline(always)]
            fn widen(self) -> $sum {
                self.into()
            }
            #[inline(always)]
            fn narrow(sum: $sum) -> Self {
                sum as Self
            }
            #[inline(always)]
            fn merge(a: $sum, b: $sum) -> $sum {
                $merge(a, b)
            }
            fn add_rows(isa: Isa, terms: &[Self], sums: &mut [$sum]) {
                isa.vectorize(#[inline(always)] move || add_rows(terms, sums));
            }
            fn add_row_totals(isa: Isa, terms: &[Self], sums: &mut [$sum]) {
                isa.vectorize(#[inline(always)] move || add_row_totals(terms, sums));
            }
        }
    )+};
}

summands! {
    f32 => f64, std::ops::Add::add;
    f64 => f64, std::ops::Add::add;
    i32 => i32, i32::wrapping_add;
    i64 => i64, i64::wrapping_add;
}

#[inline(always)]
fn add_rows<T: Summand>(terms: &[T], sums: &mut [T::Sum]) {
    let width = sums.len();
    if width >= LANES || terms.len() <= width * LANES {
        return absorb_rows(terms, sums);
    }
    // Short rows are laid side by side, to fill whole vectors.
    let wide = &mut [T::Sum::default(); LANES * LANES][..width * LANES];
    absorb_rows(terms, wide);
    for row in wide.chunks_exact(width) {
        for (sum, &part) in sums.iter_mut().zip(row) {
            *sum = T::merge(*sum, part);
        }
    }
}

#[inline(always)]
fn add_row_totals<T: Summand>(terms: &[T], sums: &mut [T::Sum]) {
    for (row, sum) in terms.chunks_exact(terms.len() / sums.len()).zip(sums) {
        let (blocks, tail) = row.as_chunks::<LANES>();
        if !blocks.is_empty() {
            let mut lanes = [T::Sum::default(); LANES];
            for block in blocks {
                prefetch_far(block.as_ptr().cast::<u8>().wrapping_add(AHEAD));
                absorb(block, &mut lanes);
            }
            *sum = lanes.into_iter().fold(*sum, T::merge);
        }
        *sum = tail.iter().fold(*sum, |sum, term| T::merge(sum, term.widen()));
    }
}

/// The last row may be short.
#[inline(always)]
fn absorb_rows<T: Summand>(terms: &[T], sums: &mut [T::Sum]) {
    // Two rows share each load and store of the sums.
    let (width, mut terms) = (sums.len(), terms);
    if let (own, []) = sums.as_chunks_mut::<LANES>() {
        while let Some(pair) = terms.split_off(..2 * width) {
            let (first, second) = pair.as_chunks::<LANES>().0.split_at(own.len());
            for ((first, second), sums) in first.iter().zip(second).zip(&mut *own) {
                let mut lanes = *sums;
                for block in [first, second] {
                    prefetch_far(block.as_ptr().cast::<u8>().wrapping_add(AHEAD));
                    absorb(block, &mut lanes);
                }
                *sums = lanes;
            }
        }
    }
    for row in terms.chunks(width) {
        let (blocks, tail) = row.as_chunks::<LANES>();
        let (own, last) = sums.split_at_mut(row.len() - tail.len());
        for (block, sums) in blocks.iter().zip(own.as_chunks_mut::<LANES>().0) {
            prefetch_far(block.as_ptr().cast::<u8>().wrapping_add(AHEAD));
            // A copy shows the compiler that the sums do not overlap the terms.
            let mut lanes = *sums;
            absorb(block, &mut lanes);
            *sums = lanes;
        }
        update_row(last, tail, |sum, term| T::merge(sum, term.widen()));
    }
}

#[inline(always)]
fn absorb<T: Summand>(terms: &[T], sums: &mut [T::Sum]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = T::merge(*sum, term.widen());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_matches_plain_sums() {
        let sizes = [1, 2, 3, 15, 16, 17, 40];
        for isa in Isa::supported() {
            for (rows, width) in sizes.iter().flat_map(|&rows| sizes.map(|width| (rows, width))) {
                let terms: Vec<f32> = (0..rows * width).map(|i| (i * i % 101) as f32).collect();
                let mut expected = (vec![1.0; width], vec![1.0; rows]);
                let mut actual = expected.clone();
                for (at, &term) in terms.iter().enumerate() {
                    expected.0[at % width] += f64::from(term);
                    expected.1[at / width] += f64::from(term);
                }
                f32::add_rows(isa, &terms, &mut actual.0);
                f32::add_row_totals(isa, &terms, &mut actual.1);
                assert_eq!(actual, expected, "{isa:?}, {rows} by {width}");
            }
        }
    }
}
