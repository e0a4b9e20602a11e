//! Bytes against bytes, with the CPU's matrix product: two pixels and eight channels a step.

use std::marker::PhantomData;

use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{Cost, Kernel, Method};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::Problem;
use crate::gemm::tile::Tile;
use crate::simd::{LANES, Line, MatrixDot};

#[derive(Clone, Copy, Debug)]
pub(crate) struct MatrixProduct<T>(Layout, PhantomData<T>);

impl<T: MatrixDot> Kernel for MatrixProduct<T> {
    type Target = T;
    const NAME: &str = "matrix";
    const METHOD: Method = Method::Integer;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        let (input, _) = problem.operands.bytes()?;
        let encoding = Some(Encoding::unsigned(input)?);
        let step = Step { filters: LANES, channels: 8, input_bytes: 8, lines: 2 };
        // One row would leave half of each instruction idle.
        (!problem.is_one_row)
            .then(|| Self(Layout::new(problem, InputForm::Values, step, encoding), PhantomData))
    }

    fn layout(&self) -> Layout {
        self.0
    }

    fn cost(&self) -> Cost {
        Cost { step: 1.125, finish: 2.0, ..Cost::default() }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        self.0.pack_bytes::<8>(weights)
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        // Each even row has the sums of a pair. An odd row at the end is paired with itself.
        let mut sums = [[target.zero(); 2]; MR];
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[u8; 8]; MR], weights: &[Line; 2]| {
                for (half, weights) in weights.iter().enumerate() {
                    let weights = target.load(weights);
                    for pair in 0..MR.div_ceil(2) {
                        let (row, next) = (2 * pair, (2 * pair + 1).min(MR - 1));
                        sums[row][half] =
                            target.dot_2x8(sums[row][half], [inputs[row], inputs[next]], weights);
                    }
                }
            },
        );
        tile.add::<T, 1>(
            target,
            #[inline(always)]
            |row, _| target.split_rows(sums[row - row % 2])[row % 2],
        );
    }
}
