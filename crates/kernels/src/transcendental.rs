//! Vectorized approximations, good to a few units in the last place.
//!
//! The library behind them chooses its own instruction set, so they take no [`Isa`](crate::Isa).

use rten_simd::SimdUnaryOp;

/// Sets `out[i]` to e to the power of `x[i]`.
pub fn exp(x: &[f32], out: &mut [f32]) {
    map(rten_vecmath::Exp {}, x, out);
}

/// Sets `out[i] = 1 / (1 + exp(-x[i]))`.
pub fn sigmoid(x: &[f32], out: &mut [f32]) {
    map(rten_vecmath::Sigmoid {}, x, out);
}

/// Sets `out[i]` to the hyperbolic tangent of `x[i]`.
pub fn tanh(x: &[f32], out: &mut [f32]) {
    map(rten_vecmath::Tanh {}, x, out);
}

fn map(function: impl SimdUnaryOp<f32>, x: &[f32], out: &mut [f32]) {
    out.copy_from_slice(x);
    function.map_mut(out);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tries floats of every sign and exponent, and the special ones in the body and in the tail.
    fn assert_close(kernel: fn(&[f32], &mut [f32]), exact: fn(f64) -> f64) -> Vec<f32> {
        let special = [-18.0, -18.25, -80.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
        let spread = (0..=u32::MAX).step_by(1 << 14).map(f32::from_bits).skip(1);
        let x: Vec<f32> = special.into_iter().chain(spread).chain(special).collect();
        let mut y = vec![0.0; x.len()];
        kernel(&x, &mut y);
        for (&x, &y) in x.iter().zip(&y) {
            let expected = exact(f64::from(x)) as f32;
            let is_close = (y - expected).abs() <= 5e-7 * expected.abs() + f32::MIN_POSITIVE;
            let is_same = y == expected || (y.is_nan() && expected.is_nan());
            assert!(is_same || (is_close && expected.is_finite()), "{x} gives {y}, not {expected}");
        }
        y
    }

    #[test]
    fn exp_is_close_everywhere() {
        assert_close(exp, f64::exp);
    }

    #[test]
    fn sigmoid_is_close_everywhere_and_stays_in_range() {
        let y = assert_close(sigmoid, |x| 1.0 / (1.0 + (-x).exp()));
        assert!(y.iter().all(|y| y.is_nan() || (0.0..=1.0).contains(y)));
    }

    #[test]
    fn tanh_is_close_everywhere() {
        assert_close(tanh, f64::tanh);
    }
}
