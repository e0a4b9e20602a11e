//! Codes in blocks, against floats that are rounded to bytes with a scale for each step.
//!
//! A step sums its products exactly, allows for the block's zero point or offset, and adds the result
//! times both scales to a float. The weights are the unsigned operand, since narrow ones then let a
//! target without dot products add a whole step in 16 bits.
//!
//! A decoded step has each quad of each strip, and then the strips' scales and their shifts.

use std::ops::Range;

use super::byte_sums::{ByteSums, Lanes, Unsigned};
use super::round_input::{Trailer, round_cells, step_bytes};
use super::to_bytes::{ByteReader, HALF};
use crate::gemm::kernel::{Cost, Decoder, Kernel, Method, PackedInput};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::{Operands, Problem};
use crate::gemm::tile::Tile;
use crate::quant::QuantMatrix;
use crate::quant::strip::{Block, with_bits};
use crate::simd::{LANES, Line, Target, Vector};

/// The inputs that meet half a unit.
type Half = [[u8; 4]; HALF];

/// A panel has `NR` strips.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rounded<S: ByteSums, const NR: usize> {
    layout: Layout,
    reader: ByteReader<S::Target>,
}

impl<S: ByteSums, const NR: usize> Kernel for Rounded<S, NR> {
    type Target = S::Target;
    const NAME: &str = "rounded";
    const VARIANT: &str = S::NAME;
    const METHOD: Method = Method::Rounded;

    fn new(target: S::Target, problem: &Problem) -> Option<Self> {
        let Operands::Rounded { values, span } = problem.operands else { return None };
        let (filters, lines) = (NR * LANES, NR * (span / 4 + 2));
        let step = Step { filters, channels: span, input_bytes: step_bytes(span), lines };
        let layout =
            Layout { has_scales: true, ..Layout::new(problem, InputForm::Steps, step, None) };
        let reader = ByteReader { target, values, span, is_signed: S::IS_SIGNED };
        S::holds(usize::from(values.largest) * i8::MAX as usize, span / 4)
            .then_some(Self { layout, reader })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        let quads = (self.reader.span / 4) as f32;
        Cost {
            step: (S::OPS * quads + 4.0) * NR as f32,
            finish: 0.0,
            pack_input: 14.0 + 2.0 * quads,
        }
    }

    fn pack_weights(&self, _: Weights) -> Vec<Line> {
        panic!("the kernel was chosen for weights that stay as codes")
    }

    fn decoder(&self, _: S::Target) -> Option<Box<dyn Decoder>> {
        Some(Box::new(ToBytes::<S>(self.reader)))
    }

    fn pack_input(&self, target: S::Target, band: &[u8], cells: usize, packed: &mut PackedInput) {
        let (channels, len) = (self.layout.shape.channels, cells * self.layout.cell_bytes());
        let floats = &band[..cells * channels * size_of::<f32>()];
        round_cells(target, floats, channels, self.reader.span, &mut packed.reserve(len)[..len]);
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: S::Target, tile: &mut Tile<MR>) {
        let (halves, has_offsets) =
            (self.reader.span / size_of::<Half>(), self.reader.values.has_offsets);
        assert!(halves > 0);
        let mut sums = tile.resume::<S::Target, NR>(target);
        tile.for_each_decoded_step(
            [step_bytes(halves * size_of::<Half>()), (halves * HALF + 2) * NR],
            #[inline(always)]
            |inputs, lines| {
                let (quads, blocks) = lines.as_chunks::<NR>().0.split_at(halves * HALF);
                let quads = &quads.as_chunks::<HALF>().0[..halves];
                let mut exact = [[target.zero(); NR]; MR];
                add_half::<S, MR, NR>(target, &mut exact, inputs, 0, &quads[0]);
                for (half, quads) in quads.iter().enumerate().skip(1) {
                    add_half::<S, MR, NR>(target, &mut exact, inputs, half, quads);
                }
                // With the choice made here, each of its two loops is unrolled.
                macro_rules! finish {
                    ($has_offsets:literal) => {
                        for row in 0..MR {
                            let trailer =
                                bytemuck::from_bytes(&inputs[row][halves * size_of::<Half>()..]);
                            for strip in 0..NR {
                                let (scales, shifts) = (
                                    target.load(&blocks[0][strip]),
                                    target.load(&blocks[1][strip]),
                                );
                                let (exact, sum) =
                                    (S::totals(target, exact[row][strip]), &mut sums[row][strip]);
                                *sum = add_step(
                                    target,
                                    $has_offsets,
                                    *sum,
                                    exact,
                                    trailer,
                                    Block { scales, shifts },
                                )
                                .pinned();
                            }
                        }
                    };
                }
                if has_offsets { finish!(true) } else { finish!(false) }
            },
        );
        tile.store(sums);
    }
}

/// Adds the products of one `half` of a step to the `exact` sums, which the first half starts.
#[inline(always)]
fn add_half<S: ByteSums, const MR: usize, const NR: usize>(
    target: S::Target,
    exact: &mut [[Lanes<S>; NR]; MR],
    inputs: [&[u8]; MR],
    half: usize,
    quads: &[[Line; NR]; HALF],
) {
    // A loop would not be unrolled.
    macro_rules! quads {
        ($($quad:literal)*) => {$(
            let weights = [target.load_each(&quads[$quad]), target.load_each(&quads[$quad + 1])];
            for (exact, inputs) in exact.iter_mut().zip(inputs) {
                let inputs: &Half = bytemuck::cast_ref(&inputs.as_chunks::<{ 4 * HALF }>().0[half]);
                for (strip, exact) in exact.iter_mut().enumerate() {
                    let quads = [(inputs[$quad], weights[0][strip]), (inputs[$quad + 1], weights[1][strip])];
                    let sums = if half + $quad > 0 { Some(*exact) } else { None };
                    *exact = S::add(target, Unsigned::Weights, sums, quads).pinned();
                }
            }
        )*};
    }
    quads!(0 2);
}

/// Adds a step's `exact` sums to the `sums` so far. Every kernel for rounded inputs does it this way, so
/// that all give the same bits.
#[inline(always)]
pub(super) fn add_step<T: Target>(
    target: T,
    has_offsets: bool,
    sums: T::Vector,
    exact: T::Vector,
    trailer: &Trailer,
    Block { scales, shifts }: Block<T::Vector>,
) -> T::Vector {
    let (scale, total, exact) =
        (target.splat(trailer.scale), target.splat(trailer.total), exact.i32_to_f32());
    match has_offsets {
        true => {
            scale.mul_f32(total).mul_add_f32(shifts, exact.mul_add_f32(scale.mul_f32(scales), sums))
        }
        false => total.mul_add_f32(shifts, exact).mul_add_f32(scale.mul_f32(scales), sums),
    }
}

struct ToBytes<S: ByteSums>(ByteReader<S::Target>);

impl<S: ByteSums> Decoder for ToBytes<S> {
    fn decode(&self, matrix: &QuantMatrix, strips: Range<usize>, out: &mut [Line]) {
        with_bits!(matrix.scheme().bits, BITS => decode::<_, BITS>(self.0, matrix, strips, out));
    }

    fn multiply_row(&self, matrix: &QuantMatrix, first: usize, input: &[u8], sums: &mut [Line]) {
        with_bits!(matrix.scheme().bits, BITS => multiply_row::<S, BITS>(self.0, matrix, first, input, sums));
    }
}

fn decode<T: Target, const BITS: usize>(
    reader: ByteReader<T>,
    matrix: &QuantMatrix,
    strips: Range<usize>,
    out: &mut [Line],
) {
    let width = strips.len();
    reader.target.vectorize(
        #[inline(always)]
        || {
            for (mut at, strip) in strips.enumerate() {
                reader.for_each_half::<BITS>(
                    matrix,
                    strip,
                    #[inline(always)]
                    |quads, end| {
                        for quad in quads {
                            (out[at], at) = (quad.cast(), at + width);
                        }
                        if let Some(Block { scales, shifts }) = end {
                            (out[at], out[at + width], at) =
                                (scales.cast(), shifts.cast(), at + 2 * width);
                        }
                    },
                );
            }
        },
    );
}

fn multiply_row<S: ByteSums, const BITS: usize>(
    reader: ByteReader<S::Target>,
    matrix: &QuantMatrix,
    first: usize,
    input: &[u8],
    out: &mut [Line],
) {
    let (target, reader) = (reader.target, ByteReader { is_signed: S::IS_SIGNED, ..reader });
    target.vectorize(
        #[inline(always)]
        || {
            for (strip, out) in (first..).zip(out) {
                let (mut sums, mut exact, mut input) = (target.zero(), target.zero(), input);
                reader.for_each_half::<BITS>(
                    matrix,
                    strip,
                    #[inline(always)]
                    |[a, b, c, d], end| {
                        let [e, f, g, h]: Half = *take(&mut input);
                        let half = S::add(target, Unsigned::Weights, None, [(e, a), (f, b)]);
                        let half = S::add(target, Unsigned::Weights, Some(half), [(g, c), (h, d)]);
                        // Each half has sums of its own, so that it need not wait for the last.
                        exact = exact.add_i32(S::totals(target, half));
                        if let Some(block) = end {
                            sums = add_step(
                                target,
                                reader.values.has_offsets,
                                sums,
                                exact,
                                take(&mut input),
                                block,
                            );
                            exact = target.zero();
                        }
                    },
                );
                *out = sums.cast();
            }
        },
    );
}

/// Takes a value off the front of some `bytes`.
#[inline(always)]
fn take<'a, T: bytemuck::Pod>(bytes: &mut &'a [u8]) -> &'a T {
    let taken;
    (taken, *bytes) = bytes.split_at(size_of::<T>());
    bytemuck::from_bytes(taken)
}
