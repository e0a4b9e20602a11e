//! Arithmetic that means the same for every numeric type.

use std::fmt::Display;

use bytemuck::Pod;

use crate::tensor::Element;

/// An integer, which wraps on overflow, or a float.
pub(crate) trait Number: Element + Pod + PartialOrd + Display {
    const ZERO: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Integers round toward zero. The caller has ruled out a divisor of zero.
    fn over(self, other: Self) -> Self;
}

macro_rules! numbers {
    ([$($type:ty),+] $zero:literal, $plus:expr, $minus:expr, $times:expr, $over:expr) => {$(
        impl Number for $type {
            const ZERO: Self = $zero;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
            #[inline(always)]
            fn over(self, other: Self) -> Self {
                $over(self, other)
            }
        }
    )+};
}

numbers!(
    [i8, u8, i16, u16, i32, u32, i64, u64] 0,
    Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul, Self::wrapping_div
);
numbers!(
    [f32, f64] 0.0,
    std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul, std::ops::Div::div
);
