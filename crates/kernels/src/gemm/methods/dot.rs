//! Bytes against bytes, with the CPU's own dot product: four channels a step, summed in 32 bits.

use std::marker::PhantomData;

use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{Cost, Kernel, Method};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::lone_row::LoneRow;
use crate::gemm::problem::Problem;
use crate::gemm::tile::Tile;
use crate::simd::{Dot, LANES, Line};

#[derive(Clone, Copy, Debug)]
pub(crate) struct DotProduct<T, const NR: usize>(Layout, PhantomData<T>);

impl<T: Dot, const NR: usize> Kernel for DotProduct<T, NR> {
    type Target = T;
    const NAME: &str = "dot";
    const METHOD: Method = Method::Integer;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        let (input, _) = problem.operands.bytes()?;
        let encoding =
            if T::IS_SIGNED { Encoding::signed(input) } else { Encoding::unsigned(input) };
        let step = Step { filters: NR * LANES, channels: 4, input_bytes: 4, lines: NR };
        Some(Self(Layout::new(problem, InputForm::Values, step, Some(encoding?)), PhantomData))
    }

    fn layout(&self) -> Layout {
        self.0
    }

    fn cost(&self) -> Cost {
        Cost { step: T::OPS * NR as f32, ..Cost::default() }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        self.0.pack_bytes::<4>(weights)
    }

    fn multiply_lone_row(&self, target: T, row: LoneRow) -> bool {
        row.sum::<T, NR>(
            target,
            #[inline(always)]
            |sums, input, weights| target.dot_splat(sums, input, weights),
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
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = target.dot_splat(*sum, input, weights);
                    }
                }
            },
        );
        tile.store(sums);
    }
}
