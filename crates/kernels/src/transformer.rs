//! The steps between a transformer's products, on the widest vectors that the CPU has.
//!
//! They stand for several operators each, and are as accurate as those are together: to about 2e-7 of
//! the largest term. Results that are tiny beside that are less accurate than the operators' own.

use std::f32::consts::{LN_2, LOG2_E};

use crate::cpu::Isa;
use crate::rounding::ROUNDER;
use crate::simd::{LANES, Target, Vector};
use crate::simd::{Task, dispatch};

/// Sets `out[i] = x[i] * (1 + erf(x[i] / √2)) / 2`.
pub fn spelled_gelu(isa: Isa, x: &[f32], out: &mut [f32]) {
    assert_eq!(x.len(), out.len());
    dispatch(isa, Gelu { x, out });
}

/// Turns rows of attention's scores into weights: the softmax of `score * scale + mask`.
#[derive(Debug)]
pub struct ScoresToWeights {
    scale: f32,
    /// One row, in whole vectors.
    row: Vec<[f32; LANES]>,
}

impl ScoresToWeights {
    /// For rows of up to `len` scores.
    pub fn new(scale: f32, len: usize) -> Self {
        Self { scale, row: vec![[0.0; LANES]; len.div_ceil(LANES)] }
    }

    /// Replaces a row. One with NaN or +∞, or with only -∞, becomes all NaN.
    pub fn apply(&mut self, isa: Isa, scores: &mut [f32], mask: &[f32]) {
        assert_eq!(scores.len(), mask.len());
        let row = &mut self.row[..scores.len().div_ceil(LANES)];
        dispatch(isa, Row { scale: self.scale, row, scores, mask });
    }
}

struct Gelu<'a> {
    x: &'a [f32],
    out: &'a mut [f32],
}

impl Task for Gelu<'_> {
    type Output = ();

    fn run<T: Target>(self, target: T) {
        target.vectorize(
            #[inline(always)]
            || {
                let ((x, rest), (out, out_rest)) =
                    (self.x.as_chunks::<LANES>(), self.out.as_chunks_mut());
                for (x, out) in x.iter().zip(out) {
                    *out = gelu(target, target.load(x)).cast::<[f32; LANES]>();
                }
                if !rest.is_empty() {
                    let mut lanes = [0.0; LANES];
                    lanes[..rest.len()].copy_from_slice(rest);
                    lanes = gelu(target, target.load(&lanes)).cast();
                    out_rest.copy_from_slice(&lanes[..rest.len()]);
                }
            },
        );
    }
}

#[inline(always)]
fn gelu<T: Target>(target: T, x: T::Vector) -> T::Vector {
    /// The logarithm to base 2 of the chance that a standard normal variable exceeds a number.
    const TAIL: [f32; 7] = [
        1.917511e-5,
        -0.00065860606,
        0.0077544083,
        -0.052965388,
        -0.45906025,
        -1.1511221,
        -0.9999997,
    ];
    /// There, that chance rounds to 0.
    const FAR: f32 = 14.0;

    let distance = x.at_most_f32(target.splat(FAR)).abs_f32();
    let tail = exp2(target, polynomial(target, distance.at_most_f32(target.splat(FAR)), TAIL));
    x.at_least_f32(target.zero()).sub_f32(distance.mul_f32(tail))
}

struct Row<'a> {
    scale: f32,
    row: &'a mut [[f32; LANES]],
    scores: &'a mut [f32],
    mask: &'a [f32],
}

impl Task for Row<'_> {
    type Output = ();

    fn run<T: Target>(self, target: T) {
        let Self { scale, row, scores, mask } = self;
        target.vectorize(
            #[inline(always)]
            || {
                let ((whole, rest), (masks, last_masks)) =
                    (scores.as_chunks_mut::<LANES>(), mask.as_chunks::<LANES>());
                let mut largest = target.splat(f32::NEG_INFINITY);
                if let Some(last) = row.get_mut(whole.len()) {
                    *last = [f32::NEG_INFINITY; LANES];
                    for ((out, score), mask) in last.iter_mut().zip(&*rest).zip(last_masks) {
                        *out = score * scale + mask;
                    }
                    largest = target.load(last);
                }
                for ((out, scores), masks) in row.iter_mut().zip(&*whole).zip(masks) {
                    let masked = target
                        .load(scores)
                        .mul_f32(target.splat(scale))
                        .add_f32(target.load(masks));
                    (*out, largest) = (masked.cast(), largest.at_least_f32(masked));
                }
                // What this makes of NaN does not matter, since that score spoils the sum anyway.
                let largest = target.splat(largest.fold_f32(|a, b| if a > b { a } else { b }));
                let mut sums = target.zero();
                for terms in &mut *row {
                    let powers = exp2(
                        target,
                        target.load(terms).sub_f32(largest).mul_f32(target.splat(LOG2_E)),
                    );
                    (*terms, sums) = (powers.cast(), sums.add_f32(powers));
                }
                let factor = sums.fold_f32(|a, b| a + b).recip();
                for (out, terms) in whole.iter_mut().zip(&*row) {
                    *out = target.load(terms).mul_f32(target.splat(factor)).cast();
                }
                let last = &row.as_flattened()[whole.len() * LANES..];
                rest.iter_mut().zip(last).for_each(|(out, term)| *out = term * factor);
            },
        );
    }
}

/// 2 to the power of numbers up to 0. It is 0 below about -100, so that no product of it is subnormal,
/// which is very slow on Intel CPUs.
#[inline(always)]
fn exp2<T: Target>(target: T, x: T::Vector) -> T::Vector {
    /// 2^r, for |r| ≤ 1/2.
    const CURVE: [f32; 6] = [0.0013264739, 0.009671517, 0.055507336, 0.24022242, LN_2, 1.0];
    const LEAST: f32 = -100.0;
    /// One in the exponent of a float's bits, and what is added to that exponent.
    const UNIT: f32 = (1 << 23) as f32;
    const BIAS: f32 = 127.0;

    let bounded = x.at_least_f32(target.splat(LEAST));
    let whole = bounded.add_f32(target.splat(ROUNDER)).sub_f32(target.splat(ROUNDER));
    let power = whole.mul_add_f32(target.splat(UNIT), target.splat(BIAS * UNIT)).f32_to_i32();
    let least = target.splat(f32::from_bits(((LEAST + BIAS) * UNIT) as u32));
    polynomial(target, bounded.sub_f32(whole), CURVE).mul_f32(power.sub_f32(least))
}

/// The coefficients start with that of the highest power.
#[inline(always)]
fn polynomial<T: Target, const N: usize>(
    target: T,
    x: T::Vector,
    coefficients: [f32; N],
) -> T::Vector {
    let mut value = target.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add_f32(x, target.splat(coefficient));
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn gelu_is_within_a_rounding_of_its_larger_term() {
        let special = [0.0, 1e30, -1e30, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
        let x: Vec<f32> = (-4000..4000).map(|step| step as f32 / 199.0).chain(special).collect();
        for isa in Isa::supported() {
            let mut y = vec![0.0; x.len()];
            spelled_gelu(isa, &x, &mut y);
            for (&x, &y) in x.iter().zip(&y) {
                let exact =
                    (f64::from(x) * (1.0 + libm::erf(f64::from(x) / 2f64.sqrt())) / 2.0) as f32;
                let is_close = y == exact || (y - exact).abs() <= 3e-7 * x.abs().min(20.0);
                assert!(
                    is_close || y.is_nan() && exact.is_nan(),
                    "{isa:?}: {x} gives {y}, not {exact}"
                );
            }
        }
    }

    #[test]
    fn weights_are_the_softmax_of_the_masked_scores() {
        let mut random = Random(1);
        for (isa, len) in
            Isa::supported().into_iter().flat_map(|isa| [1, 15, 16, 17, 100].map(|len| (isa, len)))
        {
            let mut weights = ScoresToWeights::new(0.25, len);
            let scores: Vec<f32> = (0..len).map(|_| random.float() * 40.0).collect();
            let mask: Vec<f32> =
                (0..len).map(|at| [0.0, f32::MIN, 1.5, f32::NEG_INFINITY][at % 4]).collect();
            let terms =
                scores.iter().zip(&mask).map(|(score, mask)| f64::from(score * 0.25 + mask).exp());
            let (sum, mut actual) = (terms.clone().sum::<f64>(), scores.clone());
            weights.apply(isa, &mut actual, &mask);
            for (actual, term) in actual.into_iter().zip(terms) {
                assert!(
                    (f64::from(actual) - term / sum).abs() <= 3e-6 * term / sum,
                    "{isa:?}, length {len}"
                );
            }
            for odd in [f32::NAN, f32::INFINITY] {
                let mut spoilt = [&scores[1..], &[odd]].concat();
                weights.apply(isa, &mut spoilt, &vec![0.0; len]);
                assert!(spoilt.iter().all(|weight| weight.is_nan()), "{isa:?}, length {len}");
            }
        }
    }
}
