//! Bytes against weights that have a scale for each block of channels.
//!
//! A step sums 16 or 32 channels exactly, and adds that sum times its scale to a float. Its lines are
//! the weights, four channels in each, then what the encoding's shift takes from the sum, and then the
//! scales. The product is not fused with the addition, so every target gives the same bits.

use std::fmt::Debug;
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{Cost, Kernel, Method};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::{Coding, Operands, Problem};
use crate::gemm::tile::Tile;
use crate::simd::{Dot, LANES, Line, Target, Vector};

/// How a target sums products of bytes.
pub(crate) trait Products: Copy + Debug + Send + Sync + 'static {
    type Target: Target;
    const NAME: &str;
    /// The operations for one line of weights.
    const OPS: f32;

    /// `None` if a step's sums could overflow, with weights up to `largest` in so many `lines`.
    fn encoding(input: Coding, largest: usize, lines: usize) -> Option<Encoding>;

    fn add(
        target: Self::Target,
        sums: Sums<Self>,
        inputs: [u8; 4],
        weights: Sums<Self>,
    ) -> Sums<Self>;

    /// Sums from [`Self::add`], as 32-bit lanes.
    fn totals(target: Self::Target, sums: Sums<Self>) -> Sums<Self>;
}

type Sums<P> = <<P as Products>::Target as Target>::Vector;

/// With the CPU's own dot product.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ByDot<T>(PhantomData<T>);

impl<T: Dot> Products for ByDot<T> {
    type Target = T;
    const NAME: &str = "blocks-dot";
    const OPS: f32 = T::OPS;

    fn encoding(input: Coding, _: usize, _: usize) -> Option<Encoding> {
        if T::IS_SIGNED { Encoding::signed(input) } else { Encoding::unsigned(input) }
    }

    #[inline(always)]
    fn add(target: T, sums: T::Vector, inputs: [u8; 4], weights: T::Vector) -> T::Vector {
        target.dot_splat(sums, inputs, weights)
    }

    #[inline(always)]
    fn totals(_: T, sums: T::Vector) -> T::Vector {
        sums
    }
}

/// In pairs in 16 bits, which are widened after each step, or after each line if `WIDENS`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ByPairs<T, const WIDENS: bool>(PhantomData<T>);

impl<T: Target, const WIDENS: bool> Products for ByPairs<T, WIDENS> {
    type Target = T;
    const NAME: &str = if WIDENS { "blocks-widening" } else { "blocks-int8" };
    const OPS: f32 = T::Vector::DOT_I8_OPS + if WIDENS { 1.0 } else { 0.0 };

    fn encoding(input: Coding, largest: usize, lines: usize) -> Option<Encoding> {
        let products = if WIDENS { 2 } else { 2 * lines };
        Encoding::unsigned(input)
            .filter(|encoding| products * largest * encoding.span <= i16::MAX as usize)
    }

    #[inline(always)]
    fn add(target: T, sums: T::Vector, inputs: [u8; 4], weights: T::Vector) -> T::Vector {
        if !WIDENS {
            return sums.accumulate_dot_i8(target.splat(inputs), weights);
        }
        let pairs = target.zero().accumulate_dot_i8(target.splat(inputs), weights);
        sums.accumulate_dot_i16(pairs, target.splat([1i16; 2]))
    }

    #[inline(always)]
    fn totals(target: T, sums: T::Vector) -> T::Vector {
        if WIDENS { sums } else { sums.dot_i16(target.splat([1i16; 2])) }
    }
}

/// A step has `QUADS` lines of weights. `LINES` is two more.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks<P, const QUADS: usize, const LINES: usize> {
    layout: Layout,
    block: usize,
    products: PhantomData<P>,
}

impl<P: Products, const QUADS: usize, const LINES: usize> Kernel for Blocks<P, QUADS, LINES> {
    type Target = P::Target;
    const NAME: &str = P::NAME;
    const METHOD: Method = Method::Integer;

    fn new(_: P::Target, problem: &Problem) -> Option<Self> {
        const { assert!(LINES == QUADS + 2) };
        let Operands::Blocks(input, weights, block) = problem.operands else { return None };
        // Only one length of step may take a block, since the length decides the roundings.
        let channels = [32, 16].into_iter().find(|&channels| block.is_multiple_of(channels))?;
        let fits = channels == 4 * QUADS && problem.shape.channels.is_multiple_of(block);
        let encoding =
            P::encoding(input, weights.largest, QUADS).filter(|_| fits && weights.fits_bytes)?;
        let step = Step { filters: LANES, channels, input_bytes: channels, lines: LINES };
        let layout = Layout::new(problem, InputForm::Values, step, Some(encoding));
        Some(Self { layout: Layout { has_scales: true, ..layout }, block, products: PhantomData })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        Cost { step: P::OPS * QUADS as f32 + 4.0, ..Cost::default() }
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
    fn tile<const MR: usize>(&self, target: P::Target, tile: &mut Tile<MR>) {
        let mut sums = tile.resume::<P::Target, 1>(target);
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[[u8; 4]; QUADS]; MR], lines: &[Line; LINES]| {
                let mut exact = [target.zero(); MR];
                for quad in 0..QUADS {
                    let weights = target.load(&lines[quad]);
                    for (exact, inputs) in exact.iter_mut().zip(inputs) {
                        *exact = P::add(target, *exact, inputs[quad], weights);
                    }
                }
                let (shifted, scales) =
                    (target.load(&lines[QUADS]), target.load(&lines[QUADS + 1]));
                for ([sum], exact) in sums.iter_mut().zip(exact) {
                    let exact = P::totals(target, exact).add_i32(shifted);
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
