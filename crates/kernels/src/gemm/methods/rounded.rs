//! Codes in blocks against floats that are rounded to bytes, 32 channels at a time.
//!
//! A step sums its products exactly, takes the zero point's share away, and adds the rest times both
//! scales to a float. The weights are the unsigned operand, since narrow ones then let a target
//! without dot products add a whole step in 16 bits.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::ops::Range;

use super::round_input::{RoundedStep, round_cells};
use super::to_bytes::{self, DecodedStep, QUADS};
use crate::gemm::block_matrix::{BlockMatrix, STEP};
use crate::gemm::byte_values::ByteValues;
use crate::gemm::kernel::{Cost, Decoder, Kernel, Method, PackedInput};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::{Operands, Problem};
use crate::gemm::tile::Tile;
use crate::simd::{Dot, LANES, Line, Target, Vector};

/// How a target sums the products of a step, two quads at a time.
pub(crate) trait StepSum: Copy + Debug + Send + Sync + 'static {
    type Target: Target;
    const NAME: &str;
    /// The operations for one quad.
    const OPS: f32;
    /// The greatest weight that overflows nothing.
    const LARGEST: u8;
    /// Whether weights are read as signed.
    const IS_SIGNED: bool = false;

    /// Adds to the `sums` so far, if there are any.
    fn add(
        target: Self::Target,
        sums: Option<Lanes<Self>>,
        inputs: [[u8; 4]; 2],
        weights: [Lanes<Self>; 2],
    ) -> Lanes<Self>;

    /// Sums from [`Self::add`], as 32-bit lanes.
    #[inline(always)]
    fn totals(_: Self::Target, sums: Lanes<Self>) -> Lanes<Self> {
        sums
    }
}

type Lanes<S> = <<S as StepSum>::Target as Target>::Vector;

/// With the CPU's own dot product.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InDots<T>(PhantomData<T>);

impl<T: Dot> StepSum for InDots<T> {
    type Target = T;
    const NAME: &str = "rounded-dot";
    const OPS: f32 = T::OPS;
    const LARGEST: u8 = u8::MAX;
    const IS_SIGNED: bool = T::IS_SIGNED;

    #[inline(always)]
    fn add(
        target: T,
        sums: Option<T::Vector>,
        inputs: [[u8; 4]; 2],
        weights: [T::Vector; 2],
    ) -> T::Vector {
        let mut sums = sums.unwrap_or(target.zero());
        for (inputs, weights) in inputs.into_iter().zip(weights) {
            sums = match T::IS_SIGNED {
                true => target.dot_splat(sums, inputs, weights),
                false => target.dot(sums, weights, target.splat(inputs)),
            };
        }
        sums
    }
}

/// In pairs in 16 bits, which are widened after the step, or after each two quads if `WIDENS`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InPairs<T, const WIDENS: bool>(PhantomData<T>);

impl<T: Target, const WIDENS: bool> StepSum for InPairs<T, WIDENS> {
    type Target = T;
    const NAME: &str = if WIDENS { "rounded-widening" } else { "rounded-int8" };
    const OPS: f32 = T::Vector::DOT_I8_OPS + if WIDENS { 0.5 } else { 0.0 };
    const LARGEST: u8 = (i16::MAX / i8::MAX as i16 / if WIDENS { 4 } else { 16 }) as u8;

    #[inline(always)]
    fn add(
        target: T,
        sums: Option<T::Vector>,
        [a, b]: [[u8; 4]; 2],
        [first, second]: [T::Vector; 2],
    ) -> T::Vector {
        let pairs = match sums {
            Some(sums) if !WIDENS => sums.accumulate_dot_i8(first, target.splat(a)),
            _ => first.dot_i8(target.splat(a)),
        };
        let (pairs, ones) =
            (pairs.accumulate_dot_i8(second, target.splat(b)), target.splat([1i16; 2]));
        match sums {
            _ if !WIDENS => pairs,
            Some(sums) => sums.accumulate_dot_i16(pairs, ones),
            None => pairs.dot_i16(ones),
        }
    }

    #[inline(always)]
    fn totals(target: T, sums: T::Vector) -> T::Vector {
        if WIDENS { sums } else { sums.dot_i16(target.splat([1i16; 2])) }
    }
}

/// Adds one step of `MR` rows and `NR` strips to their `sums`. `vector(strip, index)` is a vector of
/// that strip's [`DecodedStep`].
#[inline(always)]
fn add_step<S: StepSum, const MR: usize, const NR: usize>(
    target: S::Target,
    sums: &mut [[Lanes<S>; NR]; MR],
    inputs: [&RoundedStep; MR],
    vector: impl Fn(usize, usize) -> Lanes<S>,
) {
    let mut exact = [[target.zero(); NR]; MR];
    // A loop would not be unrolled.
    macro_rules! quads {
        ($($quad:literal)*) => {$(
            let mut weights = [[target.zero(); 2]; NR];
            for (strip, weights) in weights.iter_mut().enumerate() {
                *weights = [vector(strip, $quad), vector(strip, $quad + 1)];
            }
            for (exact, input) in exact.iter_mut().zip(inputs) {
                let inputs = [input.quads[$quad], input.quads[$quad + 1]];
                for (exact, weights) in exact.iter_mut().zip(weights) {
                    *exact = S::add(target, ($quad > 0).then_some(*exact), inputs, weights).pinned();
                }
            }
        )*};
    }
    quads!(0 2 4 6);
    for row in 0..MR {
        let (correction, scale) =
            (target.splat(inputs[row].correction), target.splat(inputs[row].scale));
        for strip in 0..NR {
            let total = S::totals(target, exact[row][strip]).i32_to_f32();
            let total = correction.mul_add_f32(vector(strip, QUADS + 1), total);
            sums[row][strip] =
                total.mul_add_f32(scale.mul_f32(vector(strip, QUADS)), sums[row][strip]).pinned();
        }
    }
}

/// A panel has `NR` strips, and a step of it `LINES` lines.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rounded<S, const NR: usize, const LINES: usize> {
    layout: Layout,
    values: ByteValues,
    sum: PhantomData<S>,
}

impl<S: StepSum, const NR: usize, const LINES: usize> Kernel for Rounded<S, NR, LINES> {
    type Target = S::Target;
    const NAME: &str = S::NAME;
    const METHOD: Method = Method::Rounded;

    fn new(_: S::Target, problem: &Problem) -> Option<Self> {
        const { assert!(LINES * size_of::<Line>() == NR * size_of::<DecodedStep>()) };
        let Operands::Rounded(values) = problem.operands else { return None };
        let input_bytes = size_of::<RoundedStep>();
        let step = Step { filters: NR * LANES, channels: STEP, input_bytes, lines: LINES };
        let layout =
            Layout { has_scales: true, ..Layout::new(problem, InputForm::Steps, step, None) };
        (values.largest <= S::LARGEST).then_some(Self { layout, values, sum: PhantomData })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        Cost { step: (S::OPS * QUADS as f32 + 4.0) * NR as f32, finish: 0.0, pack_input: 30.0 }
    }

    fn pack_weights(&self, _: Weights) -> Vec<Line> {
        panic!("the kernel was chosen for weights that stay as codes")
    }

    fn decoder(&self, target: S::Target) -> Option<Box<dyn Decoder>> {
        Some(Box::new(ToBytes::<S>(target, self.values)))
    }

    fn pack_input(&self, target: S::Target, band: &[u8], cells: usize, packed: &mut PackedInput) {
        let channels = self.layout.shape.channels;
        let len = cells * self.layout.cell_bytes();
        let out = bytemuck::cast_slice_mut(&mut packed.reserve::<u8>(len)[..len]);
        round_cells(
            target,
            &band[..cells * channels * size_of::<f32>()],
            channels,
            self.values.bits,
            out,
        );
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: S::Target, tile: &mut Tile<MR>) {
        let mut sums = tile.resume::<S::Target, NR>(target);
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&RoundedStep; MR], lines: &[Line; LINES]| {
                add_step::<S, MR, NR>(
                    target,
                    &mut sums,
                    inputs,
                    #[inline(always)]
                    |strip, index| target.load(&lines[strip * (LINES / NR) + index]),
                );
            },
        );
        tile.store(sums);
    }
}

struct ToBytes<S: StepSum>(S::Target, ByteValues);

impl<S: StepSum> ToBytes<S> {
    /// Calls `visit` with each step of a strip, as the vectors of a [`DecodedStep`].
    #[inline(always)]
    fn for_each_step(
        &self,
        matrix: &BlockMatrix,
        strip: usize,
        visit: impl FnMut(usize, [Lanes<S>; QUADS], [Lanes<S>; 2]),
    ) {
        let (how, values) = ((self.0, S::IS_SIGNED), self.1);
        match values.bits {
            2 => to_bytes::for_each_step::<_, 2>(how, (matrix, values), strip, visit),
            4 => to_bytes::for_each_step::<_, 4>(how, (matrix, values), strip, visit),
            _ if S::LARGEST == u8::MAX => {
                to_bytes::for_each_step::<_, 8>(how, (matrix, values), strip, visit)
            }
            _ => unreachable!("the kernel declined 8-bit codes"),
        }
    }
}

impl<S: StepSum> Decoder for ToBytes<S> {
    fn decode(&self, matrix: &BlockMatrix, strips: Range<usize>, out: &mut [Line]) {
        let out: &mut [DecodedStep] = out.as_chunks_mut().0;
        self.0.vectorize(
            #[inline(always)]
            || {
                for (index, strip) in strips.clone().enumerate() {
                    self.for_each_step(
                        matrix,
                        strip,
                        #[inline(always)]
                        |step, quads, [scales, zero_points]| {
                            let out = &mut out[step * strips.len() + index];
                            for (out, quad) in out.iter_mut().zip(quads) {
                                *out = quad.cast();
                            }
                            (out[QUADS], out[QUADS + 1]) = (scales.cast(), zero_points.cast());
                        },
                    );
                }
            },
        );
    }

    fn multiply_row(&self, matrix: &BlockMatrix, first: usize, input: &[u8], sums: &mut [Line]) {
        let (target, len) = (self.0, matrix.shape().columns.div_ceil(STEP));
        let input: &[RoundedStep] = bytemuck::cast_slice(&input[..len * size_of::<RoundedStep>()]);
        target.vectorize(
            #[inline(always)]
            || {
                for (strip, out) in (first..).zip(sums) {
                    let mut sums = [[target.zero()]];
                    self.for_each_step(
                        matrix,
                        strip,
                        #[inline(always)]
                        |step, quads, parameters| {
                            add_step::<S, 1, 1>(
                                target,
                                &mut sums,
                                [&input[step]],
                                #[inline(always)]
                                |_, index| {
                                    if index < QUADS {
                                        quads[index]
                                    } else {
                                        parameters[index - QUADS]
                                    }
                                },
                            );
                        },
                    );
                    *out = sums[0][0].cast();
                }
            },
        );
    }
}
