//! Weights packed twice as densely, for a dense layer that is given one row.
//!
//! No other pixel shares a line of weights then, so a large layer waits for memory. Lookup indices
//! and 16-bit weights use only half of their bits, and a line can hold those of two steps.

use fearless_simd::{i16x32, i32x16, prelude::*, u8x64};

use super::Line;
use super::arithmetic::Arithmetic;
use super::lookup::Lookup;
use super::multiply::WordProducts;

/// A method whose weights leave room for another step's.
pub(super) trait Pairable: Arithmetic {
    fn join(first: &Line, second: &Line) -> Line;

    fn split<S: Simd>(line: u8x64<S>) -> [u8x64<S>; 2];
}

impl Pairable for Lookup {
    fn join(first: &Line, second: &Line) -> Line {
        Line(std::array::from_fn(|at| first.0[at] | second.0[at] << 4))
    }

    #[inline(always)]
    fn split<S: Simd>(line: u8x64<S>) -> [u8x64<S>; 2] {
        [line & 15, line >> 4]
    }
}

impl Pairable for WordProducts {
    fn join(first: &Line, second: &Line) -> Line {
        let [first, second]: [[u16; 32]; 2] = bytemuck::cast([*first, *second]);
        bytemuck::cast::<[u16; 32], _>(std::array::from_fn(|at| first[at] & 0xff | second[at] << 8))
    }

    #[inline(always)]
    fn split<S: Simd>(line: u8x64<S>) -> [u8x64<S>; 2] {
        let words: i16x32<S> = line.bitcast();
        [(words << 8 >> 8).bitcast(), (words >> 8).bitcast()]
    }
}

/// Takes two of a method's steps as one.
#[derive(Clone, Copy)]
pub(super) struct Paired<A>(pub A);

impl<A: Pairable> Paired<A> {
    pub(super) fn pack(lines: &[Line]) -> Vec<Line> {
        lines.as_chunks().0.iter().map(|[first, second]| A::join(first, second)).collect()
    }
}

impl<A: Pairable> Arithmetic for Paired<A> {
    type Input = [A::Input; 2];
    type Wide<S: Simd> = A::Wide<S>;
    const BLOCK: usize = A::BLOCK;
    const WIDENS_OFTEN: bool = A::WIDENS_OFTEN;
    const HAS_WINDOW_TERM: bool = A::HAS_WINDOW_TERM;
    const IS_FOR_ONE_PIXEL: bool = true;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> Self::Wide<S> {
        A::zero(simd)
    }

    #[inline(always)]
    fn step<S: Simd>(narrow: u8x64<S>, input: &Self::Input, weights: u8x64<S>) -> u8x64<S> {
        let [first, second] = A::split(weights);
        A::step(A::step(narrow, &input[0], first), &input[1], second)
    }

    #[inline(always)]
    fn widen<S: Simd>(wide: Self::Wide<S>, narrow: u8x64<S>) -> Self::Wide<S> {
        A::widen(wide, narrow)
    }

    #[inline(always)]
    fn sums<S: Simd>(self, wide: Self::Wide<S>, index: usize) -> i32x16<S> {
        self.0.sums(wide, index)
    }
}
