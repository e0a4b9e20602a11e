//! Bytes against bytes without a dot product: four channels a step, summed in pairs in 16 bits.

use std::marker::PhantomData;

use crate::gemm::arch::vector::{LANES, Line, Target, Vector};
use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{Cost, Kernel, Method};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::Problem;
use crate::gemm::tile::Tile;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Int8<T, const NR: usize>(Layout, PhantomData<T>);

impl<T: Target, const NR: usize> Kernel for Int8<T, NR> {
    type Target = T;
    const NAME: &str = "int8";
    const METHOD: Method = Method::Integer;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        /// With fewer steps before an overflow, storing the sums costs more than bytes save.
        const MIN_DEPTH: usize = 8;

        let (layout, depth) = layout(problem, NR)?;
        (depth >= MIN_DEPTH).then_some(Self(layout.no_deeper_than(depth), PhantomData))
    }

    fn layout(&self) -> Layout {
        self.0
    }

    fn cost(&self) -> Cost {
        Cost { step: T::Vector::DOT_I8_OPS * NR as f32, finish: 2.0 * NR as f32, pack_input: 0.0 }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        self.0.pack_bytes::<4>(weights)
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        let mut pairs = [[target.zero(); NR]; MR];
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[u8; 4]; MR], weights: &[Line; NR]| {
                let weights = target.load_each(weights);
                for (pairs, &input) in pairs.iter_mut().zip(inputs) {
                    let input = target.splat(input);
                    for (pairs, weights) in pairs.iter_mut().zip(weights) {
                        *pairs = pairs.accumulate_dot_i8(input, weights);
                    }
                }
            },
        );
        tile.add::<T, NR>(
            target,
            #[inline(always)]
            |row, index| pairs[row][index].dot_i16(target.splat([1i16; 2])),
        );
    }
}

/// Widens each step's pairs at once. That takes 7-bit weights against any bytes.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Int8Widening<T, const NR: usize>(Layout, PhantomData<T>);

#[cfg(target_arch = "x86_64")]
impl<T: Target, const NR: usize> Kernel for Int8Widening<T, NR> {
    type Target = T;
    const NAME: &str = "int8-widening";
    const METHOD: Method = Method::Integer;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        let (layout, depth) = layout(problem, NR)?;
        (depth > 0).then_some(Self(layout, PhantomData))
    }

    fn layout(&self) -> Layout {
        self.0
    }

    fn cost(&self) -> Cost {
        Cost { step: (T::Vector::DOT_I8_OPS + 1.0) * NR as f32, ..Cost::default() }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        self.0.pack_bytes::<4>(weights)
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        let (mut sums, ones) = (tile.resume::<T, NR>(target), target.splat([1i16; 2]));
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[u8; 4]; MR], weights: &[Line; NR]| {
                let weights = target.load_each(weights);
                for (sums, &input) in sums.iter_mut().zip(inputs) {
                    let input = target.splat(input);
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = sum.accumulate_dot_i16(input.dot_i8(weights), ones);
                    }
                }
            },
        );
        tile.store(sums);
    }
}

/// The layout for panels of so many `vectors`, and how many steps can be summed in 16 bits.
fn layout(problem: &Problem, vectors: usize) -> Option<(Layout, usize)> {
    let (input, weights) = problem.operands.bytes()?;
    let encoding = Encoding::unsigned(input)?;
    let depth = i16::MAX as usize / (2 * weights.largest * encoding.span).max(1);
    let step = Step { filters: vectors * LANES, channels: 4, input_bytes: 4, lines: vectors };
    Some((Layout::new(problem, InputForm::Values, step, Some(encoding)), depth))
}
