//! Four vectors of floats that move in step.
//!
//! A long formula on one vector waits for each result in turn. On four, the CPU always has
//! independent work.

use std::ops::{Add, Div, Mul, Sub};

use fearless_simd::prelude::*;

use crate::prefetch;
use crate::stream::LINE;

/// How many floats ahead memory is asked for. A long formula leaves the CPU no room to look ahead.
const AHEAD: usize = 512;

/// The most floats in a [`Quad`], on any instruction set.
const MAX_LEN: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct Quad<S: Simd>(pub [S::f32s; 4]);

/// Evaluates a formula for each of the four vectors, which stand in for the [`Quad`]s that are named.
macro_rules! each {
    (|$($name:ident),+| $formula:expr) => {
        $crate::quad::Quad::<S>([
            { $(let $name = $name.0[0];)+ $formula },
            { $(let $name = $name.0[1];)+ $formula },
            { $(let $name = $name.0[2];)+ $formula },
            { $(let $name = $name.0[3];)+ $formula },
        ])
    };
}
pub(crate) use each;

/// A [`Quad`], or a number for all of its lanes.
pub(crate) trait Operand<S: Simd>: Copy {
    fn beside(self, other: Quad<S>) -> Quad<S>;
}

impl<S: Simd> Operand<S> for Quad<S> {
    #[inline(always)]
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<S: Simd> Operand<S> for f32 {
    #[inline(always)]
    fn beside(self, other: Quad<S>) -> Quad<S> {
        Quad([S::f32s::splat(other.0[0].token(), self); 4])
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident),+) => {$(
        impl<S: Simd, T: Operand<S>> $trait<T> for Quad<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                let (a, b) = (self, other.beside(self));
                each!(|a, b| a.$method(b))
            }
        }
    )+};
}

operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl<S: Simd> Quad<S> {
    /// Whether [`Self::mul_add`] rounds only once.
    pub(crate) const IS_FUSED: bool = S::f32s::LEN > 4 || cfg!(target_arch = "aarch64");

    /// Sets `out[i] = formula(x[i])`.
    #[inline(always)]
    pub(crate) fn map(simd: S, x: &[f32], out: &mut [f32], formula: impl Fn(Self) -> Self) {
        assert_eq!(x.len(), out.len());
        let len = 4 * S::f32s::LEN;
        let (mut x, mut out) = (x.chunks_exact(len), out.chunks_exact_mut(len));
        for (x, out) in (&mut x).zip(&mut out) {
            for line in (AHEAD..AHEAD + len).step_by(LINE) {
                prefetch(x, line);
                prefetch(out, line);
            }
            formula(Self::load(simd, x)).store(out);
        }
        if let (x @ [_, ..], out) = (x.remainder(), out.into_remainder()) {
            let mut padded = [0.0; MAX_LEN];
            padded[..x.len()].copy_from_slice(x);
            formula(Self::load(simd, &padded)).store(&mut padded);
            out.copy_from_slice(&padded[..x.len()]);
        }
    }

    /// Sets `values[i] = formula(values[i])`, for values that are already in the cache.
    #[inline(always)]
    pub(crate) fn map_in_place(simd: S, values: &mut [f32], formula: impl Fn(Self) -> Self) {
        let mut blocks = values.chunks_exact_mut(4 * S::f32s::LEN);
        for block in &mut blocks {
            formula(Self::load(simd, block)).store(block);
        }
        if let tail @ [_, ..] = blocks.into_remainder() {
            let mut padded = [0.0; MAX_LEN];
            padded[..tail.len()].copy_from_slice(tail);
            formula(Self::load(simd, &padded)).store(&mut padded);
            tail.copy_from_slice(&padded[..tail.len()]);
        }
    }

    #[inline(always)]
    fn load(simd: S, values: &[f32]) -> Self {
        let mut vectors = [S::f32s::splat(simd, 0.0); 4];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = S::f32s::from_slice(simd, &values[index * S::f32s::LEN..][..S::f32s::LEN]);
        }
        Self(vectors)
    }

    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        for (index, vector) in self.0.iter().enumerate() {
            vector.store_slice(&mut out[index * S::f32s::LEN..][..S::f32s::LEN]);
        }
    }

    #[inline(always)]
    pub(crate) fn mul_add(self, factor: impl Operand<S>, term: impl Operand<S>) -> Self {
        let (x, factor, term) = (self, factor.beside(self), term.beside(self));
        each!(|x, factor, term| x.mul_add(factor, term))
    }

    /// `numerator / self`.
    #[inline(always)]
    pub(crate) fn under(self, numerator: f32) -> Self {
        numerator.beside(self) / self
    }

    #[inline(always)]
    pub(crate) fn abs(self) -> Self {
        let x = self;
        each!(|x| x.abs())
    }

    #[inline(always)]
    pub(crate) fn copysign(self, sign: Self) -> Self {
        let x = self;
        each!(|x, sign| x.copysign(sign))
    }

    /// Whether every magnitude is below `bound`, which NaN's is not.
    #[inline(always)]
    pub(crate) fn is_within(self, bound: f32) -> bool {
        // The bits of magnitudes have the same order as their values, with NaN at the top.
        let [a, b, c, d] = self.abs().0;
        let low = a.bitcast::<S::i32s>().max(b.bitcast::<S::i32s>());
        let high = c.bitcast::<S::i32s>().max(d.bitcast::<S::i32s>());
        low.max(high).simd_lt(bound.to_bits().cast_signed()).all_true()
    }

    /// Keeps NaN.
    #[inline(always)]
    pub(crate) fn clamp(self, low: f32, high: f32) -> Self {
        let (x, low, high) = (self, low.beside(self), high.beside(self));
        each!(|x, low, high| x.clamp(low, high))
    }

    /// `then` where `self` is below `bound`, and `otherwise` elsewhere and for NaN.
    #[inline(always)]
    pub(crate) fn if_below(
        self,
        bound: f32,
        then: impl Operand<S>,
        otherwise: impl Operand<S>,
    ) -> Self {
        let (x, then, otherwise) = (self, then.beside(self), otherwise.beside(self));
        each!(|x, then, otherwise| x.simd_lt(bound).select(then, otherwise))
    }

    /// The coefficients are listed from the highest power down.
    #[inline(always)]
    pub(crate) fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut sum = coefficients[0].beside(self);
        for &coefficient in &coefficients[1..] {
            sum = sum.mul_add(self, coefficient);
        }
        sum
    }
}
