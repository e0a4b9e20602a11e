//! Arithmetic that means the same for every numeric type.

use std::fmt::Display;

use bytemuck::Pod;

use crate::tensor::Element;

/// An integer, which wraps on overflow, or a float.
pub(crate) trait Number: Element + Pod + PartialOrd + Display {
    const ZERO: Self;
    const ONE: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Integers round toward zero. The caller has ruled out a divisor of zero.
    fn over(self, other: Self) -> Self;
    /// What [`Self::over`] leaves, with the sign of `self`.
    fn remainder(self, other: Self) -> Self;

    /// A product, because `0 - x` would give the wrong zero.
    #[inline(always)]
    fn negated(self) -> Self {
        self.times(Self::ZERO.minus(Self::ONE))
    }

    /// -1, 0 or 1. NaN gives 0.
    #[inline(always)]
    fn sign(self) -> Self {
        let count = |holds| if holds { Self::ONE } else { Self::ZERO };
        count(self > Self::ZERO).minus(count(self < Self::ZERO))
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// A NaN wins, and of equals `self` does.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if (other > self) | other.is_nan() { other } else { self }
    }

    /// A NaN wins, and of equals `self` does.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if (other < self) | other.is_nan() { other } else { self }
    }
}

macro_rules! numbers {
    ([$($type:ty),+] $plus:expr, $minus:expr, $times:expr, $over:expr, $remainder:expr) => {$(
        impl Number for $type {
            const ZERO: Self = 0 as Self;
            const ONE: Self = 1 as Self;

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
            #[inline(always)]
            fn remainder(self, other: Self) -> Self {
                $remainder(self, other)
            }
        }
    )+};
}

numbers!(
    [i8, u8, i16, u16, i32, u32, i64, u64]
    Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul, Self::wrapping_div, Self::wrapping_rem
);
numbers!(
    [f32, f64]
    std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul, std::ops::Div::div, std::ops::Rem::rem
);
