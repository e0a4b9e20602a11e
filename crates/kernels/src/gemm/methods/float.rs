//! Float products. A step spreads one channel of a pixel over vectors of 16 filters.
//!
//! Each sum is added up in the order of its weights, so the tile's shape changes no result.

use std::marker::PhantomData;

use super::to_floats::ToFloats;
use crate::gemm::kernel::{Cost, Decoder, Kernel, Method};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::lone_row::LoneRow;
use crate::gemm::problem::{Operands, Problem};
use crate::gemm::tile::Tile;
use crate::simd::{LANES, Line, Target, Vector};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Float<T, const NR: usize>(Layout, PhantomData<T>);

impl<T: Target, const NR: usize> Kernel for Float<T, NR> {
    type Target = T;
    const NAME: &str = "float";
    const METHOD: Method = Method::Float;
    const HAS_SHORT_TILES: bool = true;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        let Operands::Floats = problem.operands else { return None };
        let step = Step { filters: NR * LANES, channels: 1, input_bytes: 4, lines: NR };
        Some(Self(Layout::new(problem, InputForm::Values, step, None), PhantomData))
    }

    fn layout(&self) -> Layout {
        self.0
    }

    fn cost(&self) -> Cost {
        Cost { step: NR as f32, ..Cost::default() }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        self.0.pack_floats(weights)
    }

    fn decoder(&self, target: T) -> Option<Box<dyn Decoder>> {
        Some(Box::new(ToFloats(target)))
    }

    fn multiply_lone_row(&self, target: T, row: LoneRow) -> bool {
        row.sum::<T, NR>(
            target,
            #[inline(always)]
            |sums, input, weights| target.splat(input).mul_add_f32(weights, sums),
        );
        true
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        let mut sums = tile.resume::<T, NR>(target);
        tile.for_each_long_step(
            target,
            #[inline(always)]
            |inputs: [&[u8; 4]; MR], weights: &[Line; NR]| {
                let weights = target.load_each(weights);
                for (sums, &input) in sums.iter_mut().zip(inputs) {
                    let input = target.splat(input);
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = sum.accumulate_f32(input, weights);
                    }
                }
            },
        );
        tile.store(sums);
    }
}
