//! Bags of keys, their sums in float64, and their gradients. `tables` has the sums in float32.
//!
//! Every sum runs in the order of the keys, with no fused multiply-add, so a result is the same on
//! every instruction set and however the output is shared out. Every key must be in range.

use std::ops::{AddAssign, Div, Mul, Range};

use crate::indices::position;
use crate::vectorizer::update_row;
use crate::{Isa, Keys, Poll, prefetch_row};

/// How many keys ahead a row is asked for.
const AHEAD: usize = 32;

/// The running sums of a dot product.
const LANES: usize = 8;

/// Keys that are cut into bags, over a table whose rows are not empty.
#[derive(Clone, Copy, Debug)]
pub struct Bags<'a, T> {
    /// The rows to add up.
    pub keys: Keys<'a>,
    /// Bag `i` has the keys at `offsets[i]..offsets[i + 1]`.
    pub offsets: &'a [usize],
    /// A factor for each key.
    pub weights: Option<&'a [T]>,
    /// Whether a sum is divided by its bag's length.
    pub mean: bool,
    /// The elements of a row.
    pub width: usize,
}

/// The element type of a table.
pub trait Real: Copy + AddAssign + Mul<Output = Self> + Div<Output = Self> {
    /// The nearest value to `count`.
    fn from_count(count: usize) -> Self;
}

impl Real for f32 {
    #[inline(always)]
    fn from_count(count: usize) -> Self {
        count as f32
    }
}

impl Real for f64 {
    #[inline(always)]
    fn from_count(count: usize) -> Self {
        count as f64
    }
}

impl Bags<'_, f64> {
    /// Like [`Bags::pool_rows`], for a table that is summed in float64.
    pub fn pool_doubles(
        &self,
        isa: Isa,
        poll: &Poll,
        (table, padding): (&[f64], Option<usize>),
        out: &mut [f64],
        stride: usize,
    ) {
        let Self { width, weights, .. } = *self;
        isa.vectorize_narrow(
            #[inline(always)]
            move || {
                for (bag, keys) in self.ranges().enumerate() {
                    let out = &mut out[bag * stride..][..width];
                    out.fill(0.0);
                    for at in keys.clone() {
                        if poll.stops(1 + width / 8) {
                            return;
                        }
                        if let Some(ahead) = self.key(at + AHEAD) {
                            prefetch_row(table, ahead, width);
                        }
                        if let Some(row) = self.key(at).filter(|&key| Some(key) != padding) {
                            let weight = weights.map_or(1.0, |weights| weights[at]);
                            update_row(out, &table[row * width..], |sum, term| sum + weight * term);
                        }
                    }
                    self.average(keys, padding, out);
                }
            },
        );
    }
}

impl<T: Real> Bags<'_, T> {
    /// Adds the gradient of the table's rows from `first_row` on to `out`. `grad` has a row for each bag.
    pub fn add_table_grad(&self, isa: Isa, grad: &[T], first_row: usize, out: &mut [T]) {
        let (width, rows) = (self.width, out.len() / self.width);
        let own_row = |at| self.key(at)?.checked_sub(first_row).filter(|&row| row < rows);
        self.for_each_key(
            isa,
            grad,
            #[inline(always)]
            move |at, factor, grad| {
                if let Some(ahead) = own_row(at + AHEAD) {
                    prefetch_row(out, ahead, width);
                }
                if let Some(row) = own_row(at) {
                    add_scaled(&mut out[row * width..][..width], grad, factor);
                }
            },
        );
    }

    /// Writes a row of `out` for each key of the bags: its term of the table's gradient.
    pub fn key_grads(&self, isa: Isa, grad: &[T], out: &mut [T]) {
        let (width, first) = (self.width, self.offsets[0]);
        self.for_each_key(
            isa,
            grad,
            #[inline(always)]
            move |at, factor, grad| {
                for (out, &grad) in out[(at - first) * width..][..width].iter_mut().zip(grad) {
                    *out = factor * grad;
                }
            },
        );
    }

    /// Writes the gradient of the weight of each key of the bags.
    pub fn weight_grads(&self, isa: Isa, table: &[T], grad: &[T], out: &mut [T]) {
        let (width, first) = (self.width, self.offsets[0]);
        self.for_each_key(
            isa,
            grad,
            #[inline(always)]
            move |at, _, grad| {
                if let Some(ahead) = self.key(at + AHEAD) {
                    prefetch_row(table, ahead, width);
                }
                let row = self.key(at).expect("the bags end with the keys");
                out[at - first] = dot(&table[row * width..][..width], grad);
            },
        );
    }

    /// Calls `visit` with each key's position, its factor in the sum, and its bag's row of `grad`.
    #[inline(always)]
    fn for_each_key(&self, isa: Isa, grad: &[T], mut visit: impl FnMut(usize, T, &[T])) {
        isa.vectorize_narrow(
            #[inline(always)]
            move || {
                for (bag, grad) in self.ranges().zip(grad.chunks_exact(self.width)) {
                    let one = T::from_count(1);
                    let share = if self.mean { one / T::from_count(bag.len()) } else { one };
                    for at in bag {
                        visit(at, self.weights.map_or(share, |weights| weights[at] * share), grad);
                    }
                }
            },
        );
    }

    /// For a mean, divides a bag's `sums` by the number of its `keys` that are not `padding`.
    #[inline(always)]
    pub(crate) fn average(&self, keys: Range<usize>, padding: Option<usize>, sums: &mut [T]) {
        if !self.mean {
            return;
        }
        let count = match padding {
            Some(_) => keys.filter(|&at| self.key(at) != padding).count(),
            None => keys.len(),
        };
        let count = T::from_count(count.max(1));
        for sum in sums {
            *sum = *sum / count;
        }
    }

    /// The positions of the keys of all the bags.
    #[inline(always)]
    pub(crate) fn span(&self) -> Range<usize> {
        self.offsets[0]..self.offsets[self.offsets.len() - 1]
    }

    #[inline(always)]
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.offsets.windows(2).map(|bounds| bounds[0]..bounds[1])
    }

    #[inline(always)]
    pub(crate) fn key(&self, at: usize) -> Option<usize> {
        match self.keys {
            Keys::I32(keys) => keys.get(at).copied().map(position),
            Keys::I64(keys) => keys.get(at).copied().map(position),
        }
    }
}

#[inline(always)]
fn add_scaled<T: Real>(sums: &mut [T], row: &[T], factor: T) {
    for (sum, &value) in sums.iter_mut().zip(row) {
        *sum += factor * value;
    }
}

#[inline(always)]
fn dot<T: Real>(a: &[T], b: &[T]) -> T {
    let ((a_blocks, a_tail), (b_blocks, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [T::from_count(0); LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    let mut sum = T::from_count(0);
    for term in lanes.into_iter().chain(a_tail.iter().zip(b_tail).map(|(&a, &b)| a * b)) {
        sum += term;
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn every_level_matches_plain_loops() {
        let (mut random, offsets, rows) = (Random(4), [0, 0, 1, 4, 4, 30], 5);
        // Small integers, so that every sum is exact.
        let mut draw =
            |len: usize| (0..len).map(|_| random.below(9) as f64 - 4.0).collect::<Vec<_>>();
        let keys: Vec<i32> = (0..30).map(|i| i * i % 7 % 5).collect();
        for width in [1, 3, 4, 16, 23, 64, 149, 2069] {
            let (table, weights, grad) = (draw(rows * width), draw(30), draw(5 * width));
            let mut expected = [5 * width, rows * width, 30 * width, 30].map(|len| vec![0.0; len]);
            for (at, &key) in keys.iter().enumerate() {
                let bag = offsets.iter().rposition(|&offset| offset <= at).unwrap();
                for column in 0..width {
                    let (cell, pooled) = (key as usize * width + column, bag * width + column);
                    expected[0][pooled] += weights[at] * table[cell];
                    expected[1][cell] += weights[at] * grad[pooled];
                    expected[2][at * width + column] = weights[at] * grad[pooled];
                    expected[3][at] += table[cell] * grad[pooled];
                }
            }
            let (keys, weights) = (Keys::I32(&keys), Some(&weights[..]));
            let bags = Bags { keys, offsets: &offsets, weights, mean: false, width };
            for isa in Isa::supported() {
                let mut actual = expected.each_ref().map(|values| vec![f64::NAN; values.len()]);
                bags.pool_doubles(isa, &Poll::never(), (&table, None), &mut actual[0], width);
                actual[1].fill(0.0);
                let (low, high) = actual[1].split_at_mut(2 * width);
                bags.add_table_grad(isa, &grad, 0, low);
                bags.add_table_grad(isa, &grad, 2, high);
                bags.key_grads(isa, &grad, &mut actual[2]);
                bags.weight_grads(isa, &table, &grad, &mut actual[3]);
                assert_eq!(actual, expected, "{isa:?}, width {width}");
            }
        }
    }
}
