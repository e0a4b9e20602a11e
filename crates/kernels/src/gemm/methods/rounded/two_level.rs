//! Steps of several blocks, whose inner scales are small whole numbers under one outer scale.
//!
//! The inner scales are applied in integers, so floats are needed only once in a step.
//!
//! A decoded step has, for each strip: the quads; each block's inner scale; for each two blocks, what their
//! sums of inputs are multiplied by; and the outer scales and shifts.

use std::ops::Range;

use super::input::Rounding;
use super::products::{HALF_COLUMNS, add_row_half, sum_tile};
use super::reader::{ByteReader, HALF, for_each_stream};
use super::step::Inputs;
use crate::gemm::byte_values::inner_block;
use crate::gemm::kernel::{Buffer, Cost, Decoder, Kernel, Method, PackedInput};
use crate::gemm::layout::{Layout, Step, Weights};
use crate::gemm::methods::byte_sums::{ByteSums, Lanes};
use crate::gemm::problem::{Operands, Problem};
use crate::gemm::tile::Tile;
use crate::quant::strip::{Block, Strips, with_bits};
use crate::quant::{QuantMatrix, UNIT};
use crate::simd::{LANES, Line, Target, Vector, unrolled};

/// On Arm a second stream's sums and scales would spill, and there one row is bound by arithmetic.
const STREAMS: usize = if cfg!(target_arch = "aarch64") { 1 } else { super::reader::STREAMS };

/// The units in two blocks, for codes of so many `bits`.
const fn units_in_pair(bits: usize) -> usize {
    2 * inner_block(bits) / UNIT
}

/// A panel has `NR` strips. Loops are compiled for codes of `FROM` to `TO` bits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TwoLevel<S: ByteSums, const NR: usize, const FROM: usize, const TO: usize> {
    layout: Layout,
    steps: StepReader<S, NR, FROM, TO>,
}

#[derive(Clone, Copy, Debug)]
struct StepReader<S: ByteSums, const NR: usize, const FROM: usize, const TO: usize> {
    reader: ByteReader<S::Target>,
    rounding: Rounding,
}

impl<S: ByteSums, const NR: usize, const FROM: usize, const TO: usize> Kernel
    for TwoLevel<S, NR, FROM, TO>
{
    type Target = S::Target;
    const NAME: &str = "two-level";
    const VARIANT: &str = S::NAME;
    const METHOD: Method = Method::Rounded;

    fn new(target: S::Target, problem: &Problem) -> Option<Self> {
        let Operands::Rounded { values, span, blocks: blocks @ 2.. } = problem.operands else {
            return None;
        };
        let reader = ByteReader { target, values, is_signed: S::IS_SIGNED };
        let rounding = Rounding { span, blocks, shift: reader.whole_shift().unwrap_or(0) };
        let steps = StepReader { reader, rounding };
        let (input_bytes, lines) = (rounding.step_bytes(), NR * steps.lines());
        let step = Step { filters: NR * LANES, channels: span, input_bytes, lines };
        let largest = usize::from(values.largest) * i8::MAX as usize;
        ((FROM..=TO).contains(&values.bits) && S::holds(largest, span / blocks / 4))
            .then_some(Self { layout: Layout::of_decoded(problem, step), steps })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        let Rounding { span, blocks, .. } = self.steps.rounding;
        let (quads, blocks) = ((span / 4) as f32, blocks as f32);
        let step = (S::OPS * quads + 2.5 * blocks + 5.0) * NR as f32;
        Cost { step, finish: 0.0, pack_input: 14.0 + 2.0 * quads + 4.0 * blocks }
    }

    fn pack_weights(&self, _: Weights) -> Vec<Line> {
        panic!("the kernel was chosen for weights that stay as codes")
    }

    fn decoder(&self, _: S::Target) -> Option<Box<dyn Decoder>> {
        Some(Box::new(self.steps))
    }

    fn pack_input(&self, target: S::Target, band: &[u8], cells: usize, packed: &mut PackedInput) {
        self.steps.rounding.round(target, band, [cells, self.layout.shape.channels], packed);
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: S::Target, tile: &mut Tile<MR>) {
        if inner_block(self.steps.reader.values.bits) > HALF_COLUMNS {
            self.take_steps::<MR, 2>(target, tile);
        } else if const { FROM < 4 || TO > 5 } {
            self.take_steps::<MR, 1>(target, tile);
        }
    }
}

impl<S: ByteSums, const NR: usize, const FROM: usize, const TO: usize> TwoLevel<S, NR, FROM, TO> {
    #[inline(always)]
    fn take_steps<const MR: usize, const HALVES: usize>(
        &self,
        target: S::Target,
        tile: &mut Tile<MR>,
    ) {
        let StepReader { reader, rounding } = self.steps;
        tile.for_each_decoded_step::<_, NR>(
            target,
            [rounding.step_bytes(), self.steps.lines()],
            false,
            #[inline(always)]
            |inputs, lines, sums| {
                let (quads, rest) = lines.split_at(rounding.span / 4);
                let (scales, rest) = rest.split_at(rounding.blocks);
                let (factors, outer) = rest.split_at(rounding.blocks / 2);
                let mut exact = [[target.zero(); NR]; MR];
                for (block, (scales, quads)) in scales.iter().zip(quads.chunks_exact(HALVES * HALF)).enumerate() {
                    let mut own = inputs;
                    own.iter_mut().for_each(|own| *own = &own[block * HALVES * HALF_COLUMNS..][..HALVES * HALF_COLUMNS]);
                    let own = sum_tile::<S, MR, NR>(target, own, quads, HALVES, None);
                    let scales = target.load_each(scales);
                    for (exact, own) in exact.iter_mut().zip(own) {
                        for strip in 0..NR {
                            exact[strip] = S::add_scaled(exact[strip], own[strip], scales[strip]).pinned();
                        }
                    }
                }
                let mut totals = [[target.zero(); NR]; MR];
                for (pair, factors) in factors.iter().enumerate() {
                    let factors = target.load_each(factors);
                    for (totals, inputs) in totals.iter_mut().zip(inputs) {
                        let both = target.splat(rounding.totals(inputs, pair));
                        for (total, factors) in totals.iter_mut().zip(factors) {
                            *total = total.accumulate_dot_i16(both, factors);
                        }
                    }
                }
                unrolled!(row in 0..MR => {
                    let inputs = Inputs::splat(target, rounding.trailer(inputs[row]));
                    for strip in 0..NR {
                        let (scales, shifts) = (target.load(&outer[0][strip]), target.load(&outer[1][strip]));
                        let (own, outer) = ([exact[row][strip], totals[row][strip]], Block { scales, shifts });
                        let before = sums.get(row, strip);
                        sums.set(row, strip, inputs.add_outer(reader.values.has_offsets, before, own, outer));
                    }
                });
            },
        );
    }
}

impl<S: ByteSums, const NR: usize, const FROM: usize, const TO: usize> Decoder
    for StepReader<S, NR, FROM, TO>
{
    fn decode(
        &self,
        matrix: &QuantMatrix,
        strips: Range<usize>,
        steps: Range<usize>,
        out: &mut [Line],
    ) {
        with_bits!(@each matrix.scheme().bits, BITS, if const { FROM <= BITS && BITS <= TO } {
            self.decode_bits::<BITS>(matrix, [strips, steps], out)
        }, 2 3 4 5 6);
    }

    fn multiply_row(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        input: &[u8],
        _: &mut Buffer,
        sums: &mut [Line],
    ) {
        with_bits!(@each matrix.scheme().bits, BITS, if const { FROM <= BITS && BITS <= TO } {
            self.multiply_bits::<BITS>(matrix, first, input, sums)
        }, 2 3 4 5 6);
    }

    fn lone_rows(&self) -> usize {
        2
    }
}

impl<S: ByteSums, const NR: usize, const FROM: usize, const TO: usize> StepReader<S, NR, FROM, TO> {
    /// The lines of one strip in a decoded step.
    #[inline(always)]
    fn lines(&self) -> usize {
        self.rounding.span / 4 + self.rounding.blocks + self.rounding.blocks / 2 + 2
    }

    /// For a `pair` of blocks: the inner scales of each as [`ByteSums::add_scaled`] takes them, and what
    /// their two sums of inputs are multiplied by.
    #[inline(always)]
    fn inner<const N: usize>(&self, strips: Strips<N>, pair: usize) -> [[Lanes<S>; 3]; N] {
        let target = self.reader.target;
        let (mut all, [firsts, seconds, factors]) =
            ([[target.zero(); 3]; N], strips.inner(target, pair));
        for (at, own) in all.iter_mut().enumerate() {
            *own = [S::spread(target, firsts[at]), S::spread(target, seconds[at]), factors[at]];
        }
        all
    }

    #[inline(always)]
    fn outer<const N: usize>(&self, strips: Strips<N>, step: usize) -> [Block<Lanes<S>>; N] {
        let (target, mut blocks) = (self.reader.target, strips.outer(self.reader.target, step));
        if !self.reader.values.has_offsets {
            blocks.iter_mut().for_each(|block| block.shifts = target.splat(self.rounding.shift));
        }
        blocks
    }

    fn decode_bits<const BITS: usize>(
        self,
        matrix: &QuantMatrix,
        [strips, steps]: [Range<usize>; 2],
        out: &mut [Line],
    ) {
        let Rounding { span, blocks, .. } = self.rounding;
        self.reader.target.vectorize(
            #[inline(always)]
            move || {
                for (index, strip) in (0..NR).zip(strips) {
                    let strip = matrix.strips([strip]);
                    let bytes = self.reader.bytes::<BITS, 1>(strip);
                    for (step, out) in steps
                        .clone()
                        .zip(out.as_chunks_mut::<NR>().0.chunks_exact_mut(self.lines()))
                    {
                        let (quads, rest) = out.split_at_mut(span / 4);
                        let (scales, rest) = rest.split_at_mut(blocks);
                        let (factors, outer) = rest.split_at_mut(blocks / 2);
                        // In a loop of their own, the scales would wait for its branches.
                        let pairs = scales.as_chunks_mut::<2>().0.iter_mut().zip(factors);
                        let units = quads.as_chunks_mut().0.chunks_exact_mut(units_in_pair(BITS));
                        for (pair, ((scales, factors), units)) in (step * (blocks / 2)..).zip(pairs.zip(units)) {
                            unrolled!(at in 0..units_in_pair(BITS) => {
                                bytes.store_unit(pair * units_in_pair(BITS) + at, &mut units[at], index);
                            });
                            let [[first, second, both]] = self.inner(strip, pair);
                            (scales[0][index], scales[1][index], factors[index]) = (first.cast(), second.cast(), both.cast());
                        }
                        let [block] = self.outer(strip, step);
                        (outer[0][index], outer[1][index]) =
                            (block.scales.cast(), block.shifts.cast());
                    }
                }
            },
        );
    }

    fn multiply_bits<const BITS: usize>(
        self,
        matrix: &QuantMatrix,
        first: usize,
        input: &[u8],
        out: &mut [Line],
    ) {
        let Self { reader, rounding } = self;
        reader.target.vectorize(
            #[inline(always)]
            move || {
                let (target, steps) = (reader.target, matrix.shape()[1] / rounding.span);
                for_each_stream(
                    matrix,
                    first,
                    out,
                    #[inline(always)]
                    |strips| {
                        let bytes = reader.bytes::<BITS, STREAMS>(strips);
                        let mut sums = [target.zero(); STREAMS];
                        for (step, input) in input.chunks_exact(rounding.step_bytes()).take(steps).enumerate() {
                            let mut own = [[target.zero(); 2]; STREAMS];
                            let pairs = input[..rounding.span].chunks_exact(2 * inner_block(BITS));
                            for (index, inputs) in pairs.enumerate() {
                                let pair = step * rounding.blocks / 2 + index;
                                let mut products = [[target.zero(); STREAMS]; 2];
                                unrolled!(half in 0..2 * units_in_pair(BITS) => {
                                    let (inputs, first) = (&inputs[half * HALF_COLUMNS..], 2 * units_in_pair(BITS) * pair);
                                    add_row_half::<S, BITS, STREAMS>(target, &mut products[half / units_in_pair(BITS)], inputs, &bytes, first + half);
                                });
                                let (inner, both) = (self.inner(strips, pair), target.splat(rounding.totals(input, index)));
                                unrolled!(at in 0..STREAMS => {
                                    let ([exact, totals], [first, second, factors]) = (&mut own[at], inner[at]);
                                    *exact = S::add_scaled(*exact, products[0][at], first);
                                    *exact = S::add_scaled(*exact, products[1][at], second);
                                    *totals = totals.accumulate_dot_i16(both, factors);
                                });
                            }
                            let (inputs, outer) = (Inputs::splat(target, rounding.trailer(input)), self.outer(strips, step));
                            unrolled!(at in 0..STREAMS => {
                                sums[at] = inputs.add_outer(reader.values.has_offsets, sums[at], own[at], outer[at]);
                            });
                        }
                        sums
                    },
                );
            },
        );
    }
}
