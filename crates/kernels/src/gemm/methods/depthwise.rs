//! Layers with one filter for each channel. A step is one tap, for vectors of channels.

use std::marker::PhantomData;

use super::widen::widen;
use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{Cost, Kernel, Method, PackedInput};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::{Operands, Problem};
use crate::gemm::tile::Tile;
use crate::simd::{LANES, Line, Target, Vector};

/// The layout for steps of some `lines` with `lanes` channels each, if the problem is depthwise.
fn layout(
    problem: &Problem,
    lines: usize,
    lanes: usize,
    encoding: Option<Encoding>,
) -> Option<Layout> {
    let input_bytes = lines * size_of::<Line>();
    let step = Step { filters: lines * lanes, channels: 1, input_bytes, lines };
    problem.shape.is_depthwise().then(|| Layout::new(problem, InputForm::Depthwise, step, encoding))
}

/// The encoding of the problem's levels, if no sum over their bytes can exceed `bound`.
fn encoding_within(problem: &Problem, bound: usize) -> Option<Encoding> {
    let Operands::Levels(input, weights) = problem.operands else { return None };
    Encoding::unsigned(input)
        .filter(|encoding| problem.shape.taps() * weights.largest * encoding.span <= bound)
}

/// For levels whose sums fit in 16 bits. `VECTORS` is twice `NR`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DepthwiseInt16<T, const NR: usize, const VECTORS: usize>(Layout, PhantomData<T>);

impl<T: Target, const NR: usize, const VECTORS: usize> Kernel for DepthwiseInt16<T, NR, VECTORS> {
    type Target = T;
    const NAME: &str = "depthwise-int16";
    const METHOD: Method = Method::Depthwise;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        const { assert!(VECTORS == 2 * NR) };
        let encoding = encoding_within(problem, i16::MAX as usize)?;
        Some(Self(layout(problem, NR, 2 * LANES, Some(encoding))?, PhantomData))
    }

    fn layout(&self) -> Layout {
        self.0
    }

    fn cost(&self) -> Cost {
        Cost { step: 2.0 * NR as f32, finish: 5.0 * NR as f32, pack_input: 2.0 * NR as f32 }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        self.0.pack(weights.integers(), 0, |filter| filter, |weights| weights[0])
    }

    fn pack_input(&self, target: T, band: &[u8], cells: usize, packed: &mut PackedInput) {
        widen::<T, i16>(target, &band[..cells], packed);
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        let mut sums = [[target.zero(); NR]; MR];
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[[u8; 64]; NR]; MR], weights: &[Line; NR]| {
                let weights = target.load_each(weights);
                for (sums, inputs) in sums.iter_mut().zip(inputs) {
                    for ((sum, input), weights) in sums.iter_mut().zip(inputs).zip(weights) {
                        *sum = sum.accumulate_i16(target.load(input).mul_i16(weights));
                    }
                }
            },
        );
        tile.add::<T, VECTORS>(
            target,
            #[inline(always)]
            |row, index| sums[row][index / 2].widen_i16()[index % 2],
        );
    }
}

/// For floats, and for levels with larger sums: a float holds any whole number up to 2²⁴.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DepthwiseFloat<T, const NR: usize>(Layout, PhantomData<T>);

impl<T: Target, const NR: usize> Kernel for DepthwiseFloat<T, NR> {
    type Target = T;
    const NAME: &str = "depthwise-float";
    const METHOD: Method = Method::Depthwise;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        let encoding = match problem.operands {
            Operands::Floats => None,
            _ => Some(encoding_within(problem, 1 << f32::MANTISSA_DIGITS)?),
        };
        // The tile starts from zeros, so it must take all the taps at once.
        let layout = Layout { max_depth: usize::MAX, ..layout(problem, NR, LANES, encoding)? };
        Some(Self(layout, PhantomData))
    }

    fn layout(&self) -> Layout {
        self.0
    }

    fn cost(&self) -> Cost {
        // Each operation waits for a load of its own.
        Cost { step: 1.25 * NR as f32, finish: 2.0 * NR as f32, pack_input: 3.0 * NR as f32 }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        match weights {
            Weights::Integers(rows) => self.0.pack(rows, 0, |filter| filter, |w| f32::from(w[0])),
            _ => self.0.pack_floats(weights),
        }
    }

    fn pack_input(&self, target: T, band: &[u8], cells: usize, packed: &mut PackedInput) {
        if self.0.encoding.is_some() {
            widen::<T, f32>(target, &band[..cells], packed);
        }
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        let mut sums = [[target.zero(); NR]; MR];
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[[u8; 64]; NR]; MR], weights: &[Line; NR]| {
                let weights = target.load_each(weights);
                for (sums, inputs) in sums.iter_mut().zip(inputs) {
                    for ((sum, input), weights) in sums.iter_mut().zip(inputs).zip(weights) {
                        *sum = target.load(input).mul_add_f32(weights, *sum);
                    }
                }
            },
        );
        match self.0.encoding {
            None => tile.store(sums),
            Some(_) => tile.add::<T, NR>(
                target,
                #[inline(always)]
                |row, index| sums[row][index].f32_to_i32(),
            ),
        }
    }
}
