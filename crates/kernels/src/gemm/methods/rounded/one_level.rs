//! Steps that lie within one block of the weights.
//!
//! A decoded step has each quad of each strip, and then the strips' scales and their shifts.

use std::ops::Range;

use super::input::Rounding;
use super::nibble_tables;
use super::products::{HALF_COLUMNS, sum_row, sum_tile};
use super::reader::{ByteReader, HALF, STREAMS, block_of, for_each_stream};
use super::row_tables::RowTables;
use super::step::Inputs;
use crate::cpu::Isa;
use crate::gemm::kernel::{Buffer, Cost, Decoder, Kernel, Method, PackedInput, Tables};
use crate::gemm::layout::{Layout, Step, Weights};
use crate::gemm::methods::byte_sums::{ByteSums, Lanes};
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

/// What a matrix's blocks have besides their scales.
#[derive(Clone, Copy)]
enum Shifts {
    /// One zero point for all, which is a byte.
    Whole,
    Offsets,
    /// One for each block, or one for all that is not a byte.
    ZeroPoints,
}

impl<S: ByteSums, const NR: usize> Kernel for Rounded<S, NR> {
    type Target = S::Target;
    const NAME: &str = "rounded";
    const VARIANT: &str = S::NAME;
    const METHOD: Method = Method::Rounded;

    fn new(target: S::Target, problem: &Problem) -> Option<Self> {
        let Operands::Rounded { values, span, blocks: 1 } = problem.operands else { return None };
        let input_bytes = Rounding { span, blocks: 0, shift: 0 }.step_bytes();
        let step =
            Step { filters: NR * LANES, channels: span, input_bytes, lines: NR * (span / 4 + 2) };
        let reader = ByteReader { target, values, is_signed: S::IS_SIGNED };
        (values.bits <= S::MAX_BITS
            && S::holds(usize::from(values.largest) * i8::MAX as usize, span / 4))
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
        Some(Box::new(ToBytes::<S, NR> { reader: self.reader, rounding: self.rounding() }))
    }

    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn tables(&self, isa: Isa, matrix: &QuantMatrix) -> Option<Box<dyn Tables>> {
        if self.layout.shape.taps() > 1 {
            return None;
        }
        let span = self.rounding().span;
        // Word tables fuse each multiplication with its addition. To give the same bits, they join only
        // the kernels with dot products, which do so too.
        #[cfg(target_arch = "x86_64")]
        if let Some(target) = crate::simd::avx512::Vbmi::new(isa).filter(|_| S::IS_DOT) {
            let reader = ByteReader { target, values: self.reader.values, is_signed: false };
            if let Some(tables) = super::word_tables::WordTables::new(reader, span, matrix) {
                return Some(Box::new(tables));
            }
        }
        let ops_without = match looks_up::<S>(self.reader, span) {
            true => nibble_tables::OPS * (span / UNIT) as f32,
            false => self.cost().step / NR as f32,
        };
        Some(Box::new(RowTables::new(self.reader, self.rounding(), matrix, ops_without)?))
    }

    fn pack_input(&self, target: S::Target, band: &[u8], cells: usize, packed: &mut PackedInput) {
        self.rounding().round(target, band, [cells, self.layout.shape.channels], packed);
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: S::Target, tile: &mut Tile<MR>) {
        match self.layout.step.channels / HALF_COLUMNS {
            // The commonest step is so short that its loops would take a sixth of the time.
            2 if MR > 2 => self.take_short_steps(target, tile),
            halves => self.take_steps(target, tile, halves, self.shifts()),
        }
    }
}

impl<S: ByteSums, const NR: usize> Rounded<S, NR> {
    fn rounding(&self) -> Rounding {
        Rounding {
            span: self.layout.step.channels,
            blocks: 0,
            shift: self.reader.whole_shift().unwrap_or(0),
        }
    }

    #[inline(always)]
    fn shifts(&self) -> Shifts {
        match self.reader.whole_shift() {
            Some(_) => Shifts::Whole,
            None if self.reader.values.has_offsets => Shifts::Offsets,
            None => Shifts::ZeroPoints,
        }
    }

    #[inline(always)]
    fn take_short_steps<const MR: usize>(&self, target: S::Target, tile: &mut Tile<MR>) {
        // With Arm's dot product the registers are so full that a branch within the loop would spill.
        if const { !S::DOTS_BY_LANE } {
            return self.take_steps(target, tile, 2, self.shifts());
        }
        match self.shifts() {
            Shifts::Whole => self.take_steps(target, tile, 2, Shifts::Whole),
            Shifts::Offsets => self.take_steps(target, tile, 2, Shifts::Offsets),
            Shifts::ZeroPoints => self.take_steps(target, tile, 2, Shifts::ZeroPoints),
        }
    }

    #[inline(always)]
    fn take_steps<const MR: usize>(
        &self,
        target: S::Target,
        tile: &mut Tile<MR>,
        halves: usize,
        shifts: Shifts,
    ) {
        let rounding = Rounding { span: halves * HALF_COLUMNS, blocks: 0, shift: 0 };
        assert!(halves > 0);
        // The registers must hold the floats, the exact sums, a step's weights and an input.
        let has_room = S::IS_DOT && 2 * MR * NR + NR < Lanes::<S>::REGISTERS;
        tile.for_each_decoded_step::<_, NR>(
            target,
            [rounding.step_bytes(), halves * HALF + 2],
            has_room,
            #[inline(always)]
            |inputs, lines, sums| {
                let (quads, block) = lines.split_at(halves * HALF);
                let mut shifted = [[0; 4]; MR];
                unrolled!(row in 0..MR => { shifted[row] = rounding.trailer(inputs[row]).shifted });
                // A dot product adds to something anyway, so there the zero point costs nothing.
                let has_starts = S::IS_DOT && (!S::IS_SIGNED || matches!(shifts, Shifts::Whole));
                let exact = sum_tile::<S, MR, NR>(target, inputs, quads, halves, has_starts.then_some(shifted));
                // The match on `shifts` stays outside these loops, so that each arm is unrolled.
                macro_rules! finish {
                    (|$inputs:ident, $sums:ident, $exact:ident, $block:ident, $shifted:pat_param| $result:expr) => {
                        unrolled!(strip in 0..NR => {
                            let (scales, shifts) = (&block[0][strip], &block[1][strip]);
                            let $block = Block { scales: target.load(scales), shifts: target.load(shifts) };
                            unrolled!(row in 0..MR => {
                                let ($inputs, $shifted) = (Inputs::splat(target, rounding.trailer(inputs[row])), rounding.trailer(inputs[row]).shifted);
                                let ($exact, $sums) = (S::totals(target, exact[row][strip]), sums.get(row, strip));
                                sums.set(row, strip, $result);
                            });
                        });
                    };
                }
                match shifts {
                    Shifts::Whole => {
                        finish!(|inputs, sums, exact, block, shifted| {
                            let exact = if S::IS_DOT { exact } else { exact.add_i32(target.splat(shifted)) };
                            inputs.add_centered(sums, exact, block.scales)
                        });
                    }
                    Shifts::Offsets => {
                        finish!(|inputs, sums, exact, block, _| inputs.add(true, sums, exact, block));
                    }
                    Shifts::ZeroPoints => {
                        finish!(|inputs, sums, exact, block, _| inputs.add(false, sums, exact, block));
                    }
                }
            },
        );
    }
}

struct ToBytes<S: ByteSums, const NR: usize> {
    reader: ByteReader<S::Target>,
    rounding: Rounding,
}

impl<S: ByteSums, const NR: usize> Decoder for ToBytes<S, NR> {
    fn decode(
        &self,
        matrix: &QuantMatrix,
        strips: Range<usize>,
        steps: Range<usize>,
        out: &mut [Line],
    ) {
        let Self { reader, rounding } = *self;
        with_bits!(matrix.scheme().bits, BITS => decode::<_, BITS, NR>(reader, rounding.span, matrix, [strips, steps], out));
    }

    fn multiply_row(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        input: &[u8],
        buffer: &mut Buffer,
        sums: &mut [Line],
    ) {
        let Self { reader, rounding } = *self;
        if const { may_look_up::<S>() } && looks_up::<S>(reader, rounding.span) {
            return nibble_tables::multiply_row(
                reader,
                rounding.span,
                (matrix, first),
                input,
                buffer,
                sums,
            );
        }
        with_bits!(matrix.scheme().bits, BITS => if const { BITS <= S::MAX_BITS } {
            self.multiply_bits::<BITS>(matrix, first, input, sums)
        });
    }

    fn lone_rows(&self) -> usize {
        if looks_up::<S>(self.reader, self.rounding.span) { usize::MAX } else { 2 }
    }
}

/// Whether a lone row takes [`nibble_tables`].
fn looks_up<S: ByteSums>(reader: ByteReader<S::Target>, span: usize) -> bool {
    may_look_up::<S>() && nibble_tables::takes(&reader, span)
}

/// Dot products are quicker, and the kernel with signed sums is never the choice for codes of one bit.
const fn may_look_up<S: ByteSums>() -> bool {
    !S::IS_DOT && !S::IS_SIGNED && Lanes::<S>::HAS_SHUFFLE
}

fn decode<T: Target, const BITS: usize, const NR: usize>(
    reader: ByteReader<T>,
    span: usize,
    matrix: &QuantMatrix,
    [strips, steps]: [Range<usize>; 2],
    out: &mut [Line],
) {
    let in_block = matrix.scheme().block.div_ceil(span);
    reader.target.vectorize(
        #[inline(always)]
        || {
            for (index, strip) in (0..NR).zip(strips) {
                let strip = matrix.strips([strip]);
                let (bytes, blocks) = (reader.bytes::<BITS, 1>(strip), reader.blocks(strip));
                for (step, out) in
                    steps.clone().zip(out.as_chunks_mut::<NR>().0.chunks_exact_mut(span / 4 + 2))
                {
                    let (quads, [scales, shifts]) =
                        out.split_last_chunk_mut().expect("a step ends with those");
                    if let [half] = quads.as_chunks_mut().0 {
                        bytes.half(
                            step,
                            #[inline(always)]
                            |_, quads| quads.store(half, index),
                        );
                    }
                    for (unit, out) in (step * (span / UNIT)..).zip(quads.as_chunks_mut().0) {
                        bytes.store_unit(unit, out, index);
                    }
                    blocks.visit(
                        block_of(step, in_block),
                        #[inline(always)]
                        |_, block| {
                            (scales[index], shifts[index]) =
                                (block.scales.cast(), block.shifts.cast())
                        },
                    );
                }
            }
        },
    );
}

impl<S: ByteSums, const NR: usize> ToBytes<S, NR> {
    fn multiply_bits<const BITS: usize>(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        input: &[u8],
        out: &mut [Line],
    ) {
        let (reader, span) = (self.reader, self.rounding.span);
        let [steps, in_block] =
            [matrix.shape()[1], matrix.scheme().block].map(|len| len.div_ceil(span));
        reader.target.vectorize(
            #[inline(always)]
            move || {
                let (target, reader) =
                    (reader.target, ByteReader { is_signed: S::IS_SIGNED, ..reader });
                let rounding = Rounding { span, blocks: 0, shift: 0 };
                let input = &input[..steps * rounding.step_bytes()];
                for_each_stream(
                    matrix,
                    first,
                    out,
                    #[inline(always)]
                    |strips| {
                        let (bytes, blocks) =
                            (reader.bytes::<BITS, STREAMS>(strips), reader.blocks(strips));
                        let mut sums = [target.zero(); STREAMS];
                        for step in 0..steps {
                            let input =
                                &input[step * rounding.step_bytes()..][..rounding.step_bytes()];
                            let exact = sum_row::<S, BITS, STREAMS>(
                                target,
                                input,
                                &bytes,
                                step,
                                span / HALF_COLUMNS,
                            );
                            let inputs = Inputs::splat(target, rounding.trailer(input));
                            blocks.visit(
                                block_of(step, in_block),
                                #[inline(always)]
                                |at, block| {
                                    let exact = S::totals(target, exact[at]);
                                    sums[at] = inputs.add(
                                        reader.values.has_offsets,
                                        sums[at],
                                        exact,
                                        block,
                                    );
                                },
                            );
                        }
                        sums
                    },
                );
            },
        );
    }
}
