//! Approximations for float32, good to a few units in the last place.
//!
//! Each is a formula without tables, and no branch changes a bit of it. So an element's result does
//! not depend on its position, only on whether the instruction set fuses a product with a sum. The
//! polynomials are minimax fits.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;

use crate::Isa;
use crate::quad::{Quad, each};

/// Below this, e^x is not a normal number.
const UNDERFLOW: f32 = -87.336;

/// ln 2 to so few bits that its product with any exponent is exact, and the remainder.
const LN_2_SPLIT: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);

/// (e^r - 1 - r) / r², for |r| ≤ ln 2 / 2.
const EXP_CURVE: [f32; 5] = [0.0013870646, 0.008366259, 0.041667435, 0.16666546, 0.49999997];

/// What is added to a float's exponent in its bits.
const BIAS: f32 = 127.0;

macro_rules! kernels {
    ($($(#[$doc:meta])* $name:ident($($setting:ident),*);)+) => {$(
        $(#[$doc])*
        pub fn $name(isa: Isa, x: &[f32], out: &mut [f32] $(, $setting: f32)*) {
            #[simd]
            fn map<S: Simd>(simd: S, x: &[f32], out: &mut [f32] $(, $setting: f32)*) {
                Quad::map(simd, x, out, #[inline(always)] move |x| Formulas::$name(x $(, $setting)*));
            }
            dispatch!(isa.level, simd => map(simd, x, out $(, $setting)*));
        }
    )+};
}

kernels! {
    /// Sets `out[i]` to e to the power of `x[i]`.
    exp();
    /// Sets `out[i]` to the natural logarithm of `x[i]`.
    log();
    /// Sets `out[i] = 1 / (1 + exp(-x[i]))`. A result that would be subnormal may be 0.
    sigmoid();
    /// Sets `out[i] = x[i] * sigmoid(x[i])`.
    swish();
    /// Sets `out[i]` to the hyperbolic tangent of `x[i]`.
    tanh();
    /// Sets `out[i]` to `alpha * (exp(x[i]) - 1)` if `x[i]` is negative, and otherwise to `x[i]`.
    elu(alpha);
    /// Sets `out[i]` to the error function of `x[i]`.
    erf();
    /// Sets `out[i]` to `x[i]` times the probability that a standard normal variable is below it.
    gelu();
    /// The usual approximation of [`gelu`] by a hyperbolic tangent.
    gelu_tanh();
}

pub(crate) struct Formulas;

impl Formulas {
    #[inline(always)]
    pub(crate) fn exp<S: Simd>(x: Quad<S>) -> Quad<S> {
        if x.is_within(86.0) {
            // The result is a normal number, so n can be added to its exponent. Both ways have an
            // even bias, and so round a tie to the same n.
            let (n, r) = reduce(x, 1.0, 0.0);
            let y = exp_near_zero(r);
            return each!(
                |y, n| (y.bitcast::<S::u32s>() + (n.bitcast::<S::u32s>() << 23)).bitcast()
            );
        }
        // The bounds are past those at which the result becomes 0 and infinite.
        let (n, r) = reduce(x.clamp(-104.0, 89.0), 1.0, 2.0 * BIAS);
        // Two factors reach both the subnormal numbers and 2^128.
        let half = each!(|n| (n.bitcast::<S::u32s>() >> 1).bitcast());
        let rest = each!(|n, half| (n.bitcast::<S::u32s>() - half.bitcast::<S::u32s>()).bitcast());
        exp_near_zero(r) * power_of_two(half) * power_of_two(rest)
    }

    #[inline(always)]
    fn log<S: Simd>(x: Quad<S>) -> Quad<S> {
        /// (ln(1 + f) - f) / f², for |f| ≤ 1/3.
        const CURVE: [f32; 8] = [
            0.14020583,
            -0.15383598,
            0.13997135,
            -0.1641703,
            0.20011073,
            -0.2500775,
            0.333332,
            -0.49999937,
        ];
        let normal = x.if_below(f32::MIN_POSITIVE, x * 16_777_216.0, x);
        // `normal` is 2^n · (1 + f).
        let least = (2.0f32 / 3.0).to_bits().cast_signed();
        let n = each!(|normal| ((normal.bitcast::<S::i32s>() - least) >> 23).bitcast());
        let f = each!(|normal, n| {
            (normal.bitcast::<S::i32s>() - (n.bitcast::<S::i32s>() << 23)).bitcast()
        }) - 1.0;
        let n = each!(|n| n.bitcast::<S::i32s>().to_float());
        let near_one = f.polynomial(CURVE).mul_add(f * f, f);
        let y = x.if_below(f32::MIN_POSITIVE, n - 24.0, n).mul_add(LN_2, near_one);
        let not_positive = x.if_below(0.0, f32::NAN, f32::NEG_INFINITY);
        x.if_below(f32::from_bits(1), not_positive, x.if_below(f32::INFINITY, y, x))
    }

    #[inline(always)]
    fn sigmoid<S: Simd>(x: Quad<S>) -> Quad<S> {
        // At the lower bound, the power of two is infinite, and so the result is 0.
        let (n, r) = reduce(x.clamp(-89.0, 20.0), -1.0, BIAS);
        exp_near_zero(r).mul_add(power_of_two(n), 1.0).under(1.0)
    }

    #[inline(always)]
    fn swish<S: Simd>(x: Quad<S>) -> Quad<S> {
        x * Self::sigmoid(x)
    }

    #[inline(always)]
    fn tanh<S: Simd>(x: Quad<S>) -> Quad<S> {
        /// Their quotient is tanh(x) / x in terms of x², for |x| ≤ 8.5. Further out, it is too large.
        const ABOVE: [f32; 5] = [1.4333032e-08, 2.1299387e-05, 0.0035370786, 0.13415858, 1.0];
        const BELOW: [f32; 5] = [8.171891e-07, 0.00033537726, 0.02603449, 0.46749184, 1.0];
        if !Quad::<S>::IS_FUSED {
            // With twice the roundings, the polynomials are not accurate enough.
            let below_one = exp_m1_of_negative(x.abs() * -2.0);
            return (below_one / (below_one + 2.0)).copysign(x);
        }
        let x = x.clamp(-16.0, 16.0);
        (x * (x * x).polynomial(ABOVE) / (x * x).polynomial(BELOW)).clamp(-1.0, 1.0)
    }

    #[inline(always)]
    fn elu<S: Simd>(x: Quad<S>, alpha: f32) -> Quad<S> {
        x.if_below(0.0, exp_m1_of_negative(x) * alpha, x)
    }

    #[inline(always)]
    fn erf<S: Simd>(x: Quad<S>) -> Quad<S> {
        /// erf(x) / x - 1 in terms of x², for |x| ≤ 1.
        const CURVE: [f32; 7] = [
            7.806903e-05,
            -0.0007997853,
            0.005187162,
            -0.026853347,
            0.11283579,
            -0.37612626,
            0.12837917,
        ];
        let near_zero = (x * x).polynomial(CURVE).mul_add(x, x);
        let far = erfc(x.abs(), x * x) - 1.0;
        x.abs().if_below(1.0, near_zero, far).copysign(x)
    }

    #[inline(always)]
    fn gelu<S: Simd>(x: Quad<S>) -> Quad<S> {
        // Unlike 1 + erf, this does not cancel for negative x.
        let tail = erfc(x.abs() * FRAC_1_SQRT_2, x * 0.5 * x) * 0.5;
        x * x.if_below(0.0, tail, tail.mul_add(-1.0, 1.0))
    }

    #[inline(always)]
    fn gelu_tanh<S: Simd>(x: Quad<S>) -> Quad<S> {
        // (1 + tanh u) / 2 is sigmoid 2u.
        const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        x * Self::sigmoid(x * (x * x).mul_add(0.044_715 * SLOPE, SLOPE))
    }
}

/// 1 - erf(x) for x ≥ 0, given x² too.
#[inline(always)]
fn erfc<S: Simd>(x: Quad<S>, square: Quad<S>) -> Quad<S> {
    /// erfc(x) · exp(x²) / t in terms of t, until exp(-x²) underflows.
    const CURVE: [f32; 9] = [
        -0.05888873,
        0.28369248,
        -0.48536512,
        0.27595818,
        -0.025164874,
        0.20206484,
        0.24326216,
        0.28235334,
        0.28208768,
    ];
    let (t, (n, r)) = ((x + 2.0).under(2.0), reduce(square, -1.0, BIAS));
    let bell = (square * -1.0).if_below(UNDERFLOW, 0.0, exp_near_zero(r) * power_of_two(n));
    t.polynomial(CURVE) * t * bell
}

/// e^x - 1 for x ≤ 0, which stays accurate near 0.
#[inline(always)]
fn exp_m1_of_negative<S: Simd>(x: Quad<S>) -> Quad<S> {
    let (n, r) = reduce(x.if_below(-20.0, -20.0, x), 1.0, BIAS);
    let fraction = r.polynomial(EXP_CURVE).mul_add(r * r, r);
    fraction.mul_add(power_of_two(n), power_of_two(n) - 1.0)
}

/// e^r, for |r| ≤ ln 2 / 2.
#[inline(always)]
fn exp_near_zero<S: Simd>(r: Quad<S>) -> Quad<S> {
    r.polynomial(EXP_CURVE).mul_add(r, 1.0).mul_add(r, 1.0)
}

/// The n and the smallest r for which e^(sign · x) = 2^n · e^r. The low bits of the first hold `n + bias`.
#[inline(always)]
fn reduce<S: Simd>(x: Quad<S>, sign: f32, bias: f32) -> (Quad<S>, Quad<S>) {
    /// Adding this leaves a number's nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let shifted = x.mul_add(sign * LOG2_E, ROUNDER + bias);
    let n = shifted - (ROUNDER + bias);
    (shifted, n.mul_add(-LN_2_SPLIT.1, n.mul_add(-LN_2_SPLIT.0, x * sign)))
}

/// 2^n, from low bits that hold `n + BIAS`, for n from -126 to 127. For 128, it is infinite.
#[inline(always)]
fn power_of_two<S: Simd>(n: Quad<S>) -> Quad<S> {
    each!(|n| (n.bitcast::<S::u32s>() << 23).bitcast())
}

#[cfg(test)]
mod tests {
    use std::f64::consts::{FRAC_2_PI, SQRT_2};

    use super::*;

    type Kernel = fn(Isa, &[f32], &mut [f32]);

    /// Tries floats of every sign and exponent, and the special ones in the body and in the tail.
    /// `tolerance` gives the relative error that is allowed at each.
    fn assert_within(kernel: Kernel, exact: fn(f64) -> f64, tolerance: fn(f32) -> f32) {
        let special = [-18.0, -18.25, -80.0, -0.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
        let spread = (0..=u32::MAX).step_by(16_381).map(f32::from_bits);
        let x: Vec<f32> = special.into_iter().chain(spread).chain(special).collect();
        let expected: Vec<f32> = x.iter().map(|&x| exact(x.into()) as f32).collect();
        for isa in Isa::supported() {
            let mut y = vec![0.0; x.len()];
            kernel(isa, &x, &mut y);
            for ((&x, &y), &expected) in x.iter().zip(&y).zip(&expected) {
                // A factor of x can lift a result whose other factor was flushed to 0.
                let flushed = f32::MIN_POSITIVE * x.abs().clamp(1.0, 128.0);
                let is_close = (y - expected).abs() <= tolerance(x) * expected.abs() + flushed;
                let is_same = y == expected || (y.is_nan() && expected.is_nan());
                assert!(
                    is_same || (is_close && expected.is_finite()),
                    "{isa:?}: {x} gives {y}, not {expected}"
                );
            }
        }
    }

    fn assert_close(kernel: Kernel, exact: fn(f64) -> f64) {
        assert_within(kernel, exact, |_| 3.0 * f32::EPSILON);
    }

    fn exact_sigmoid(x: f64) -> f64 {
        1.0 / (1.0 + (-x).exp())
    }

    #[test]
    fn exponentials_and_logarithms_are_close_everywhere() {
        assert_close(exp, f64::exp);
        assert_close(log, f64::ln);
        assert_close(
            |isa, x, out| elu(isa, x, out, 2.0),
            |x| if x < 0.0 { 2.0 * x.exp_m1() } else { x },
        );
    }

    #[test]
    fn an_exponential_does_not_depend_on_its_neighbours() {
        let x: Vec<f32> = (-90_000..90_000).map(|i| i as f32 / 1000.0).collect();
        let mixed: Vec<f32> = x.iter().flat_map(|&x| [x, f32::NAN]).collect();
        let (mut y, mut mixed_y) = (x.clone(), mixed.clone());
        for isa in Isa::supported() {
            exp(isa, &x, &mut y);
            exp(isa, &mixed, &mut mixed_y);
            assert!(y.iter().eq(mixed_y.iter().step_by(2)), "{isa:?}");
        }
    }

    #[test]
    fn sigmoids_are_close_everywhere() {
        assert_close(sigmoid, exact_sigmoid);
        assert_close(swish, |x| x * exact_sigmoid(x));
        assert_close(tanh, f64::tanh);
        assert_close(erf, libm::erf);
    }

    #[test]
    fn sigmoids_stay_in_range_and_reach_its_ends() {
        let x: Vec<f32> = (-100_000..100_000).map(|i| i as f32 / 1000.0).collect();
        let mut y = x.clone();
        for isa in Isa::supported() {
            for (kernel, least) in [(sigmoid as Kernel, 0.0), (tanh, -1.0), (erf, -1.0)] {
                kernel(isa, &x, &mut y);
                assert!(y.iter().all(|y| (least..=1.0).contains(y)), "{isa:?}");
                assert_eq!((y[0], y[y.len() - 1]), (least, 1.0), "{isa:?}");
            }
        }
    }

    /// On the left, the rounding of the exponential's argument grows with the argument.
    #[test]
    fn gelu_is_close_even_in_its_tail() {
        let tolerance = |x: f32| f32::EPSILON * (4.0 + 2.0 * x.clamp(-15.0, 0.0).powi(2));
        assert_within(gelu, |x| 0.5 * x * libm::erfc(-x / SQRT_2), tolerance);
        let by_tanh =
            |x: f64| x * exact_sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3)));
        assert_within(gelu_tanh, by_tanh, tolerance);
    }
}
