//! Functions of any target's vectors.

use std::f32::consts::LN_2;

use super::vector::{Target, Vector};
use crate::rounding::ROUNDER;

/// 2 to the power of numbers up to 0. It is 0 below about -100, so that no product of it is subnormal,
/// which is very slow on Intel CPUs.
#[inline(always)]
pub(crate) fn exp2<T: Target>(target: T, x: T::Vector) -> T::Vector {
    /// 2^r, for |r| ≤ 1/2.
    const CURVE: [f32; 6] = [0.0013264739, 0.009671517, 0.055507336, 0.24022242, LN_2, 1.0];
    const LEAST: f32 = -100.0;
    /// Where the exponent starts in a float's bits.
    const EXPONENT: u32 = 23;

    let bounded = x.at_least_f32(target.splat(LEAST));
    // This has the nearest whole number in its low bits.
    let rounded = bounded.add_f32(target.splat(ROUNDER));
    let whole = rounded.sub_f32(target.splat(ROUNDER));
    let power = rounded.shl_i32(EXPONENT).add_i32(target.splat(1f32));
    let least = target.splat(((LEAST as i32) << EXPONENT) + 1f32.to_bits() as i32);
    polynomial(target, bounded.sub_f32(whole), CURVE).mul_f32(power.sub_f32(least))
}

/// The coefficients start with that of the highest power.
#[inline(always)]
pub(crate) fn polynomial<T: Target, const N: usize>(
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

/// The shuffle that transposes four runs of four bytes.
pub(crate) const TRANSPOSE_BYTES: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

/// Within each 16 bytes, transposes the square of the four vectors' 32-bit lanes.
#[inline(always)]
pub(crate) fn transpose_blocks<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 4] {
    let (even, odd) = (a.zip::<4>(c), b.zip::<4>(d));
    let ([a, b], [c, d]) = (even[0].zip::<4>(odd[0]), even[1].zip::<4>(odd[1]));
    [a, b, c, d]
}
