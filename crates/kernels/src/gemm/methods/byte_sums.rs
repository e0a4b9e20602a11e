//! How a target sums the products of one step exactly, for the kernels that scale each step.

use std::fmt::Debug;
use std::marker::PhantomData;

use crate::simd::{Dot, Target, Vector};

/// A way to sum products of bytes. One operand is unsigned, unless [`Self::IS_SIGNED`].
pub(crate) trait ByteSums: Copy + Debug + Send + Sync + 'static {
    type Target: Target;
    const NAME: &str;
    /// The operations for one quad.
    const OPS: f32;
    /// Whether both operands are read as signed.
    const IS_SIGNED: bool = false;

    /// The widest codes that loops are compiled for. Wider ones would nearly always overflow.
    const MAX_BITS: usize = 8;
    /// Whether one instruction multiplies a quad and adds it.
    const IS_DOT: bool = false;
    /// Whether that instruction can pick its quad of inputs from a register of four, as Arm's does.
    const DOTS_BY_LANE: bool = Self::IS_DOT && Self::IS_SIGNED;
    /// Whether [`Self::add`] needs two quads at a time.
    const TAKES_PAIRS: bool = false;

    /// Whether nothing overflows in a step of so many `quads`, with products up to `largest`.
    fn holds(largest: usize, quads: usize) -> bool;

    /// Adds some quads of inputs times their weights to the `sums` so far, if there are any.
    fn add<const N: usize>(
        target: Self::Target,
        unsigned: Unsigned,
        sums: Option<Lanes<Self>>,
        quads: [([u8; 4], Lanes<Self>); N],
    ) -> Lanes<Self>;

    /// [`Self::add`] for the quad `at` of four. It is used only with [`Self::DOTS_BY_LANE`].
    #[inline(always)]
    fn add_quad(
        target: Self::Target,
        sums: Option<Lanes<Self>>,
        (quads, at): (&[[u8; 4]; 4], usize),
        weights: Lanes<Self>,
    ) -> Lanes<Self> {
        Self::add(target, Unsigned::Weights, sums, [(quads[at], weights)])
    }

    /// Sums from [`Self::add`], as 32-bit lanes.
    #[inline(always)]
    fn totals(_: Self::Target, sums: Lanes<Self>) -> Lanes<Self> {
        sums
    }

    /// Joins sums from [`Self::add`] over different quads.
    #[inline(always)]
    fn merge(sums: Lanes<Self>, others: Lanes<Self>) -> Lanes<Self> {
        sums.add_i32(others)
    }

    /// Turns small scales in 32-bit lanes into what [`Self::add_scaled`] takes.
    #[inline(always)]
    fn spread(_: Self::Target, scales: Lanes<Self>) -> Lanes<Self> {
        scales
    }

    /// Adds sums from [`Self::add`], times their scales, to `totals` in 32-bit lanes.
    #[inline(always)]
    fn add_scaled(totals: Lanes<Self>, sums: Lanes<Self>, scales: Lanes<Self>) -> Lanes<Self> {
        totals.add_i32(sums.mul_i32(scales))
    }
}

pub(crate) type Lanes<S> = <<S as ByteSums>::Target as Target>::Vector;

/// Which operand is unsigned.
#[derive(Clone, Copy)]
pub(crate) enum Unsigned {
    Inputs,
    Weights,
}

impl Unsigned {
    /// The unsigned operand, and then the signed one.
    #[inline(always)]
    fn order<T: Target>(
        self,
        target: T,
        (inputs, weights): ([u8; 4], T::Vector),
    ) -> [T::Vector; 2] {
        match self {
            Self::Inputs => [target.splat(inputs), weights],
            Self::Weights => [weights, target.splat(inputs)],
        }
    }
}

/// With the CPU's own dot product.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dots<T>(PhantomData<T>);

impl<T: Dot> ByteSums for Dots<T> {
    type Target = T;
    const NAME: &str = "-dot";
    const OPS: f32 = T::OPS;
    const IS_SIGNED: bool = T::IS_SIGNED;
    const IS_DOT: bool = true;

    fn holds(_: usize, _: usize) -> bool {
        true
    }

    #[inline(always)]
    fn add<const N: usize>(
        target: T,
        unsigned: Unsigned,
        sums: Option<T::Vector>,
        quads: [([u8; 4], T::Vector); N],
    ) -> T::Vector {
        let mut sums = sums.unwrap_or(target.zero());
        for quad in quads {
            let [first, second] = unsigned.order(target, quad);
            sums = match T::IS_SIGNED {
                true => target.dot_splat(sums, quad.0, quad.1),
                false => target.dot(sums, first, second),
            };
        }
        sums
    }

    #[inline(always)]
    fn add_quad(
        target: T,
        sums: Option<T::Vector>,
        (quads, at): (&[[u8; 4]; 4], usize),
        weights: T::Vector,
    ) -> T::Vector {
        debug_assert!(T::IS_SIGNED);
        let sums = match sums {
            Some(sums) => sums,
            None => target.zero_sums(),
        };
        target.dot_quad(sums, (quads, at), weights)
    }
}

/// In pairs in 16 bits, which are widened after `RUN` quads: 1, 2 or [`WHOLE_STEP`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pairs<T, const RUN: usize>(PhantomData<T>);

pub(crate) const WHOLE_STEP: usize = usize::MAX;

impl<T: Target, const RUN: usize> ByteSums for Pairs<T, RUN> {
    type Target = T;
    const NAME: &str = if RUN == WHOLE_STEP { "-int8" } else { "-widening" };
    const OPS: f32 = T::Vector::DOT_I8_OPS + 1.0 / RUN as f32;
    const MAX_BITS: usize = if RUN == WHOLE_STEP { 4 } else { 6 };
    const TAKES_PAIRS: bool = RUN == 2;

    fn holds(largest: usize, quads: usize) -> bool {
        2 * quads.min(RUN) * largest <= i16::MAX as usize
    }

    #[inline(always)]
    fn add<const N: usize>(
        target: T,
        unsigned: Unsigned,
        sums: Option<T::Vector>,
        quads: [([u8; 4], T::Vector); N],
    ) -> T::Vector {
        let mut sums = sums;
        for run in quads.chunks_exact(if RUN == 2 { 2 } else { 1 }) {
            let ([a, b], [c, d]) =
                (unsigned.order(target, run[0]), unsigned.order(target, run[run.len() - 1]));
            sums = Some(match (RUN, sums) {
                (1, _) => widen(target, sums, a.dot_i8(b)),
                (2, _) => widen(target, sums, a.dot_i8(b).accumulate_dot_i8(c, d)),
                (_, Some(sums)) => sums.accumulate_dot_i8(a, b),
                (_, None) => a.dot_i8(b),
            });
        }
        sums.unwrap_or(target.zero())
    }

    #[inline(always)]
    fn totals(target: T, sums: T::Vector) -> T::Vector {
        if RUN == WHOLE_STEP { widen(target, None, sums) } else { sums }
    }

    #[inline(always)]
    fn merge(sums: T::Vector, others: T::Vector) -> T::Vector {
        if RUN == WHOLE_STEP { sums.accumulate_i16(others) } else { sums.add_i32(others) }
    }

    // Widening is a product with ones, and the scales take their place.
    #[inline(always)]
    fn spread(target: T, scales: T::Vector) -> T::Vector {
        const LOW_HALVES: [u8; 16] = [0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13];
        if RUN == WHOLE_STEP { scales.shuffle(target.splat_block(&LOW_HALVES)) } else { scales }
    }

    #[inline(always)]
    fn add_scaled(totals: T::Vector, sums: T::Vector, scales: T::Vector) -> T::Vector {
        match RUN {
            WHOLE_STEP => totals.accumulate_dot_i16(sums, scales),
            _ => totals.add_i32(sums.mul_i32(scales)),
        }
    }
}

/// In pairs, after each weight has given its sign to its input, which is never -128. The pairs of any
/// bytes then fit 16 bits.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(target_arch = "aarch64", expect(dead_code))]
pub(crate) struct SignedPairs<T>(PhantomData<T>);

impl<T: Target> ByteSums for SignedPairs<T> {
    type Target = T;
    const NAME: &str = "-signed";
    const OPS: f32 = T::Vector::DOT_I8_OPS + 2.0;
    const IS_SIGNED: bool = true;

    fn holds(_: usize, _: usize) -> bool {
        true
    }

    #[inline(always)]
    fn add<const N: usize>(
        target: T,
        _: Unsigned,
        mut sums: Option<T::Vector>,
        quads: [([u8; 4], T::Vector); N],
    ) -> T::Vector {
        for (inputs, weights) in quads {
            let pairs =
                weights.times_sign_i8(weights).dot_i8(target.splat(inputs).times_sign_i8(weights));
            sums = Some(widen(target, sums, pairs));
        }
        sums.unwrap_or(target.zero())
    }
}

/// Adds neighbouring 16-bit `pairs` to any 32-bit `sums`.
#[inline(always)]
fn widen<T: Target>(target: T, sums: Option<T::Vector>, pairs: T::Vector) -> T::Vector {
    let ones = target.splat([1i16; 2]);
    match sums {
        Some(sums) => sums.accumulate_dot_i16(pairs, ones),
        None => pairs.dot_i16(ones),
    }
}
