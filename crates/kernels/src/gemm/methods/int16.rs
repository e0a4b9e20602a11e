//! 16-bit integers against 16-bit weights: two channels a step, summed in 32 bits. This takes any
//! 8-bit layer on a CPU without dot products.

use std::marker::PhantomData;

use super::widen::widen;
use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{Cost, Kernel, Method, PackedInput};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::lone_row::LoneRow;
use crate::gemm::problem::{Operands, Problem};
use crate::gemm::tile::Tile;
use crate::simd::{LANES, Line, Target, Vector};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Int16<T, const NR: usize>(Layout, PhantomData<T>);

impl<T: Target, const NR: usize> Kernel for Int16<T, NR> {
    type Target = T;
    const NAME: &str = "int16";
    const METHOD: Method = Method::Integer;
    const HAS_SHORT_TILES: bool = true;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        let encoding = match problem.operands {
            Operands::Floats | Operands::Blocks(..) | Operands::Rounded { .. } => return None,
            Operands::Levels(input, _) => Some(Encoding::unsigned(input)?),
            Operands::Words => None,
        };
        let step = Step { filters: NR * LANES, channels: 2, input_bytes: 4, lines: NR };
        Some(Self(Layout::new(problem, InputForm::Values, step, encoding), PhantomData))
    }

    fn layout(&self) -> Layout {
        self.0
    }

    fn cost(&self) -> Cost {
        Cost { step: 2.0 * NR as f32, finish: 0.0, pack_input: 0.25 }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        pack(&self.0, weights)
    }

    fn pack_input(&self, target: T, band: &[u8], cells: usize, packed: &mut PackedInput) {
        widen::<T, i16>(target, &band[..cells * self.0.shape.channels], packed);
    }

    fn multiply_lone_row(&self, target: T, row: LoneRow) -> bool {
        row.sum::<T, NR>(
            target,
            #[inline(always)]
            |sums, input, weights| sums.accumulate_dot_i16(target.splat(input), weights),
        );
        true
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        let mut sums = tile.resume::<T, NR>(target);
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[u8; 4]; MR], weights: &[Line; NR]| {
                let weights = target.load_each(weights);
                for (sums, &input) in sums.iter_mut().zip(inputs) {
                    let input = target.splat(input);
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = sum.accumulate_dot_i16(input, weights);
                    }
                }
            },
        );
        tile.store(sums);
    }
}

fn pack(layout: &Layout, weights: Weights) -> Vec<Line> {
    layout.pack(weights.integers(), 0, |filter| filter, |weights| [weights[0], weights[1]])
}

/// Keeps the weights as bytes, and widens them in registers. With one row, no other pixel shares a
/// line of weights, so a large layer waits for memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Int16FromBytes<T>(Layout, PhantomData<T>);

impl<T: Target> Kernel for Int16FromBytes<T> {
    type Target = T;
    const NAME: &str = "int16-paired";
    const METHOD: Method = Method::Integer;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        let (input, _) = problem.operands.bytes()?;
        let encoding = Some(Encoding::unsigned(input)?);
        let step = Step { filters: LANES, channels: 4, input_bytes: 8, lines: 1 };
        Some(Self(Layout::new(problem, InputForm::Values, step, encoding), PhantomData))
    }

    fn layout(&self) -> Layout {
        self.0
    }

    fn cost(&self) -> Cost {
        Cost { step: 7.0, finish: 0.0, pack_input: 0.5 }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        // The low bytes of two words meet the first two channels, and the high bytes the others.
        let encode = |weights: &[i16]| [0, 2, 1, 3].map(|at| weights[at] as i8);
        self.0.pack(weights.integers(), 0, |filter| filter, encode)
    }

    fn pack_input(&self, target: T, band: &[u8], cells: usize, packed: &mut PackedInput) {
        widen::<T, i16>(target, &band[..cells * self.0.shape.channels], packed);
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        let mut sums = tile.resume::<T, 1>(target);
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[[u8; 4]; 2]; MR], [weights]: &[Line; 1]| {
                let weights = target.load(weights);
                let (low, high) = (weights.shl_i16(8).shr_i16(8), weights.shr_i16(8));
                for ([sum], &[first, second]) in sums.iter_mut().zip(inputs) {
                    *sum = sum.accumulate_dot_i16(target.splat(first), low);
                    *sum = sum.accumulate_dot_i16(target.splat(second), high);
                }
            },
        );
        tile.store(sums);
    }
}
