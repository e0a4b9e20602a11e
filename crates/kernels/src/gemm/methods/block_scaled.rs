//! Bytes against weights that have a scale for each block of channels.
//!
//! A step sums 16 or 32 channels exactly, and adds that sum times its scale to a float. Its lines are
//! the weights, four channels in each, then what the encoding's shift takes from the sum, and then the
//! scales. The product is not fused with the addition, so every target gives the same bits.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::byte_sums::{ByteSums, Unsigned};
use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{Cost, Kernel, Method};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::{Operands, Problem};
use crate::gemm::tile::Tile;
use crate::simd::{LANES, Line, Target, Vector};

/// A step has `QUADS` lines of weights. `LINES` is two more.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockScaled<S, const QUADS: usize, const LINES: usize> {
    layout: Layout,
    block: usize,
    sums: PhantomData<S>,
}

impl<S: ByteSums, const QUADS: usize, const LINES: usize> Kernel for BlockScaled<S, QUADS, LINES> {
    type Target = S::Target;
    const NAME: &str = "block-scaled";
    const VARIANT: &str = S::NAME;
    const METHOD: Method = Method::Integer;

    fn new(_: S::Target, problem: &Problem) -> Option<Self> {
        const { assert!(LINES == QUADS + 2) };
        let Operands::Blocks(input, weights, block) = problem.operands else { return None };
        // Only one length of step may take a block, since the length decides the roundings.
        let channels = [32, 16].into_iter().find(|&channels| block.is_multiple_of(channels))?;
        let fits = channels == 4 * QUADS && problem.shape.channels.is_multiple_of(block);
        let encoding =
            if S::IS_SIGNED { Encoding::signed(input) } else { Encoding::unsigned(input) };
        let encoding = encoding.filter(|encoding| {
            fits && weights.fits_bytes && S::holds(weights.largest * encoding.span, QUADS)
        })?;
        let step = Step { filters: LANES, channels, input_bytes: channels, lines: LINES };
        let layout = Layout::new(problem, InputForm::Values, step, Some(encoding));
        Some(Self { layout: Layout { has_scales: true, ..layout }, block, sums: PhantomData })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        Cost { step: S::OPS * QUADS as f32 + 4.0, ..Cost::default() }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        let Weights::Blocks(rows, scales_of) = weights else {
            panic!("the kernel was chosen for blocks")
        };
        let (layout, len) = (&self.layout, self.layout.shape.filter_len());
        let shift = layout.encoding.expect("the kernel takes levels").shift;
        let mut lines = vec![Line::zeroed(); layout.lines()];
        let (mut row, mut scales) = (vec![0; len], vec![0.0; len / self.block]);
        for (index, lines) in lines.chunks_mut((layout.steps() * LINES).max(1)).enumerate() {
            for (lane, filter) in layout.panel(index).filters.enumerate() {
                rows(filter, &mut row);
                scales_of(filter, &mut scales);
                let steps = lines.chunks_mut(LINES).zip(row.chunks(4 * QUADS));
                for (step, (lines, weights)) in steps.enumerate() {
                    for (line, quad) in lines.iter_mut().zip(weights.as_chunks::<4>().0) {
                        set_lane(line, lane, quad.map(|weight| weight as i8));
                    }
                    let total: i32 = weights.iter().copied().map(i32::from).sum();
                    set_lane(&mut lines[QUADS], lane, shift.wrapping_mul(total));
                    set_lane(&mut lines[QUADS + 1], lane, scales[step * 4 * QUADS / self.block]);
                }
            }
        }
        lines
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: S::Target, tile: &mut Tile<MR>) {
        let mut sums = tile.resume::<S::Target, 1>(target);
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[[u8; 4]; QUADS]; MR], lines: &[Line; LINES]| {
                let mut exact = [target.zero(); MR];
                for quad in (0..QUADS / 2).map(|pair| 2 * pair) {
                    let weights = [target.load(&lines[quad]), target.load(&lines[quad + 1])];
                    for (exact, inputs) in exact.iter_mut().zip(inputs) {
                        let quads = [(inputs[quad], weights[0]), (inputs[quad + 1], weights[1])];
                        *exact = S::add(target, Unsigned::Inputs, Some(*exact), quads);
                    }
                }
                let (shifted, scales) =
                    (target.load(&lines[QUADS]), target.load(&lines[QUADS + 1]));
                for ([sum], exact) in sums.iter_mut().zip(exact) {
                    let exact = S::totals(target, exact).add_i32(shifted);
                    *sum = sum.add_f32(exact.i32_to_f32().mul_f32(scales));
                }
            },
        );
        tile.store(sums);
    }
}

fn set_lane(line: &mut Line, lane: usize, value: impl Pod) {
    line.0.as_chunks_mut::<4>().0[lane] = bytemuck::cast(value);
}
