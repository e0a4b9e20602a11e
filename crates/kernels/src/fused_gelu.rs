//! GELU in one step, for a file that spells it out as several operators.
//!
//! It is as accurate as those are together: to about 2e-7 of the largest term. Results that are tiny
//! beside that are less accurate than [`crate::gelu`]'s.

use crate::cpu::Isa;
use crate::simd::{LANES, Target, Task, Vector, dispatch, exp2, polynomial};

/// Sets `out[i] = x[i] * (1 + erf(x[i] / √2)) / 2`.
pub fn fused_gelu(isa: Isa, x: &[f32], out: &mut [f32]) {
    assert_eq!(x.len(), out.len());
    dispatch(isa, Gelu { x, out });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gelu_is_within_a_rounding_of_its_larger_term() {
        let special = [0.0, 1e30, -1e30, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
        let x: Vec<f32> = (-4000..4000).map(|step| step as f32 / 199.0).chain(special).collect();
        for isa in Isa::supported() {
            let mut y = vec![0.0; x.len()];
            fused_gelu(isa, &x, &mut y);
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
}
