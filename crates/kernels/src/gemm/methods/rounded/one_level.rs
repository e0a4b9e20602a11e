//! Steps that lie within one block of the weights.
//!
//! A decoded step has each quad of each strip, and then the strips' scales and their shifts.

use std::ops::Range;

use super::input::Rounding;
use super::nibble_tables;
use super::products::{HALF_COLUMNS, sum_row, sum_tile};
use super::reader::{ByteReader, HALF, STREAMS, for_each_stream, halves_of};
use super::row_tables::RowTables;
use super::step::Inputs;
use crate::gemm::kernel::{Buffer, Cost, Decoder, Kernel, Method, PackedInput, Tables};
use crate::gemm::layout::{Layout, Step, Weights};
use crate::gemm::methods::byte_sums::ByteSums;
use crate::gemm::problem::{Operands, Problem};
use crate::gemm::tile::Tile;
use crate::quant::strip::{Block, with_bits};
use crate::quant::{QuantMatrix, UNIT};
use crate::simd::{LANES, Line, Target, Vector, unrolled};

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
        let Operands::Rounded { values, span, blocks: 1 } = problem.operands else { return None };
        let input_bytes = Rounding { span, blocks: 0 }.step_bytes();
        let step =
            Step { filters: NR * LANES, channels: span, input_bytes, lines: NR * (span / 4 + 2) };
        let reader = ByteReader { target, values, is_signed: S::IS_SIGNED };
        S::holds(usize::from(values.largest) * i8::MAX as usize, span / 4)
            .then_some(Self { layout: Layout::of_decoded(problem, step), reader })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        let quads = (self.layout.step.channels / 4) as f32;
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
        Some(Box::new(ToBytes::<S> { reader: self.reader, rounding: self.rounding() }))
    }

    fn tables(&self, matrix: &QuantMatrix) -> Option<Box<dyn Tables>> {
        let span = self.rounding().span;
        let rival = match looks_up::<S>(self.reader, span, matrix) {
            true => nibble_tables::OPS * (span / UNIT) as f32,
            false => self.cost().step / NR as f32,
        };
        let tables = RowTables::new(self.reader, self.rounding(), matrix, rival);
        Some(Box::new(tables.filter(|_| self.layout.shape.taps() == 1)?))
    }

    fn pack_input(&self, target: S::Target, band: &[u8], cells: usize, packed: &mut PackedInput) {
        self.rounding().round(target, band, [cells, self.layout.shape.channels], packed);
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: S::Target, tile: &mut Tile<MR>) {
        match self.layout.step.channels / HALF_COLUMNS {
            // The commonest step is so short that its loops would take a sixth of the time.
            2 if MR > 2 => self.take_steps(target, tile, 2),
            halves => self.take_steps(target, tile, halves),
        }
    }
}

impl<S: ByteSums, const NR: usize> Rounded<S, NR> {
    fn rounding(&self) -> Rounding {
        Rounding { span: self.layout.step.channels, blocks: 0 }
    }

    #[inline(always)]
    fn take_steps<const MR: usize>(&self, target: S::Target, tile: &mut Tile<MR>, halves: usize) {
        let rounding = Rounding { span: halves * HALF_COLUMNS, blocks: 0 };
        let has_offsets = self.reader.values.has_offsets;
        assert!(halves > 0);
        tile.for_each_decoded_step::<NR>(
            [rounding.step_bytes(), halves * HALF + 2],
            #[inline(always)]
            |inputs, lines, sums| {
                let (quads, block) = lines.split_at(halves * HALF);
                let exact = sum_tile::<S, MR, NR>(target, inputs, quads, halves);
                // With the choice made here, each of its two loops is unrolled.
                macro_rules! finish {
                    ($has_offsets:literal) => {
                        for strip in 0..NR {
                            let (scales, shifts) = (&block[0][strip], &block[1][strip]);
                            let block = Block { scales: target.load(scales), shifts: target.load(shifts) };
                            unrolled!(row in 0..MR => {
                                let inputs = Inputs::splat(target, rounding.trailer(inputs[row]));
                                let (exact, sums) = (S::totals(target, exact[row][strip]), &mut sums[row][strip]);
                                *sums = inputs.add($has_offsets, target.load(sums), exact, block).cast();
                            });
                        }
                    };
                }
                if has_offsets { finish!(true) } else { finish!(false) }
            },
        );
    }
}

struct ToBytes<S: ByteSums> {
    reader: ByteReader<S::Target>,
    rounding: Rounding,
}

impl<S: ByteSums> Decoder for ToBytes<S> {
    fn decode(&self, matrix: &QuantMatrix, strips: Range<usize>, out: &mut [Line]) {
        let Self { reader, rounding } = *self;
        with_bits!(matrix.scheme().bits, BITS => decode::<_, BITS>(reader, rounding.span, matrix, strips, out));
    }

    fn multiply_row(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        input: &[u8],
        buffer: &mut Buffer,
        sums: &mut [Line],
    ) {
        let Self { reader, rounding: Rounding { span, .. } } = *self;
        if const { !S::IS_DOT } && looks_up::<S>(reader, span, matrix) {
            let steps = (span, blocks_of_steps(matrix, span));
            return nibble_tables::multiply_row(
                reader,
                steps,
                (matrix, first),
                input,
                buffer,
                sums,
            );
        }
        with_bits!(matrix.scheme().bits, BITS => self.multiply_bits::<BITS>(matrix, first, input, sums));
    }

    fn prefers_lone_rows(&self, matrix: &QuantMatrix) -> bool {
        looks_up::<S>(self.reader, self.rounding.span, matrix)
    }
}

/// Whether a lone row takes [`nibble_tables`].
fn looks_up<S: ByteSums>(reader: ByteReader<S::Target>, span: usize, matrix: &QuantMatrix) -> bool {
    !S::IS_DOT && nibble_tables::takes(&reader, span, matrix)
}

/// The block that each step lies in.
#[inline(always)]
fn blocks_of_steps(
    matrix: &QuantMatrix,
    span: usize,
) -> impl ExactSizeIterator<Item = usize> + Clone {
    let (steps, in_block) =
        (matrix.shape()[1].div_ceil(span), matrix.scheme().block.div_ceil(span));
    let (mut block, mut left) = (0, in_block);
    (0..steps).map(move |_| {
        (block, left) = if left == 0 { (block + 1, in_block - 1) } else { (block, left - 1) };
        block
    })
}

fn decode<T: Target, const BITS: usize>(
    reader: ByteReader<T>,
    span: usize,
    matrix: &QuantMatrix,
    strips: Range<usize>,
    out: &mut [Line],
) {
    let (width, halves) = (strips.len(), span / HALF_COLUMNS);
    reader.target.vectorize(
        #[inline(always)]
        || {
            for (mut at, strip) in strips.enumerate() {
                let strip = matrix.strips([strip]);
                let bytes = reader.bytes::<BITS, 1>(strip);
                for (step, block) in blocks_of_steps(matrix, span).enumerate() {
                    for half in halves_of(step, halves) {
                        bytes.half(
                            half,
                            #[inline(always)]
                            |_, quads| quads.store(&mut out[at..], width),
                        );
                        at += HALF * width;
                    }
                    let [Block { scales, shifts }] = reader.block(strip, block);
                    (out[at], out[at + width], at) = (scales.cast(), shifts.cast(), at + 2 * width);
                }
            }
        },
    );
}

impl<S: ByteSums> ToBytes<S> {
    fn multiply_bits<const BITS: usize>(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        input: &[u8],
        out: &mut [Line],
    ) {
        let (reader, span) = (self.reader, self.rounding.span);
        reader.target.vectorize(
            #[inline(always)]
            move || {
                let (target, reader) = (reader.target, ByteReader { is_signed: S::IS_SIGNED, ..reader });
                let (rounding, blocks) = (Rounding { span, blocks: 0 }, blocks_of_steps(matrix, span));
                for_each_stream(
                    matrix,
                    first,
                    out,
                    #[inline(always)]
                    |strips| {
                        let bytes = reader.bytes::<BITS, STREAMS>(strips);
                        let mut sums = [target.zero(); STREAMS];
                        let steps = input.chunks_exact(rounding.step_bytes()).zip(blocks.clone());
                        for (step, (input, block)) in steps.enumerate() {
                            let halves = halves_of(step, span / HALF_COLUMNS);
                            let exact = sum_row::<S, BITS, STREAMS>(target, input, &bytes, halves);
                            let (inputs, blocks) =
                                (Inputs::splat(target, rounding.trailer(input)), reader.block(strips, block));
                            unrolled!(at in 0..STREAMS => {
                                let exact = S::totals(target, exact[at]);
                                sums[at] = inputs.add(reader.values.has_offsets, sums[at], exact, blocks[at]);
                            });
                        }
                        sums
                    },
                );
            },
        );
    }
}
