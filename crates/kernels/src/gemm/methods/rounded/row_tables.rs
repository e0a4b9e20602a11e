//! Tables whose entries are vectors over rows, for 1-bit and ternary weights.
//!
//! A filter's lane in a line of codes is cut into fields of a few weights. A field's table has, for each
//! value of the field, the sums of those weights with the inputs of 32 rows, in 16 bits. So one load and one
//! addition stand for up to 224 products, on any CPU.
//!
//! ```text
//! for each step
//!     for each line of codes in it     its tables fill most of the first-level cache
//!         for each filter              its sums so far stream from the second
//!             for each field           add the entry that it names
//! ```
//!
//! Filling the tables takes as long as about a hundred filters do, so they pay only for wide layers.

use std::ops::Range;

use bytemuck::Zeroable;

use super::input::Rounding;
use super::reader::ByteReader;
use super::step::Inputs;
use crate::gemm::kernel::{Buffer, TABLE_ROWS as ROWS, Tables};
use crate::prefetch::{prefetch, prefetch_far};
use crate::quant::strip::Block;
use crate::quant::{QuantMatrix, UNIT};
use crate::simd::{LANES, Line, Target, Vector, transpose, unrolled};

/// The lines that the tables span. Ternary ones have gaps, which are never in the cache.
const TABLE_LINES: usize = 3 * TERNARY_STRIDE + 256;
const TERNARY_STRIDE: usize = 171;

/// The most inputs whose sums with weights of 0 to 2 fit 16 bits.
const MAX_SPAN: usize = 128;

/// The strips that are turned from sums over rows into sums over filters at once.
const BLOCK: usize = 4;

/// Some bits of a lane, and the first line of their table.
#[derive(Clone, Copy)]
struct Field {
    shift: usize,
    bits: usize,
    table: usize,
}

/// The fields for codes of so many `bits`. Larger tables would not stay in a cache of 32 KiB.
const fn fields(bits: usize) -> &'static [Field] {
    const fn field(shift: usize, bits: usize, table: usize) -> Field {
        Field { shift, bits, table }
    }
    const BINARY: [Field; 5] =
        [field(0, 7, 0), field(7, 7, 128), field(14, 6, 256), field(20, 6, 320), field(26, 6, 384)];
    const TERNARY: [Field; 4] = [
        field(0, 8, 0),
        field(8, 8, TERNARY_STRIDE),
        field(16, 8, 2 * TERNARY_STRIDE),
        field(24, 8, 3 * TERNARY_STRIDE),
    ];
    if bits == 1 { &BINARY } else { &TERNARY }
}

/// The numbers from 0 on, with their digits in base three written in base four.
const SPREAD: [u8; 27] = {
    let (mut spread, mut at) = ([0; 27], 0);
    while at < spread.len() {
        spread[at] = (at % 3 + at / 3 % 3 * 4 + at / 9 * 16) as u8;
        at += 1;
    }
    spread
};

#[derive(Clone, Copy)]
pub(super) struct RowTables<T> {
    reader: ByteReader<T>,
    rounding: Rounding,
    bits: usize,
    /// The first of the two or three codes that occur.
    least: usize,
    /// The operations that the other way takes for a step of one row and one strip.
    rival: f32,
}

/// The buffers of one call.
struct Scratch<'a> {
    tables: &'a mut [Line; TABLE_LINES],
    /// A step's inputs: for each two columns, their bytes in each row.
    columns: &'a mut [[[u8; 2]; ROWS]; MAX_SPAN / 2],
    /// For each filter, the exact sums of this step so far, and the floats of the earlier steps.
    exact: &'a mut [[Line; LANES]],
    sums: &'a mut [[[Line; 2]; LANES]],
}

impl<T: Target> RowTables<T> {
    pub(super) fn new(
        reader: ByteReader<T>,
        rounding: Rounding,
        matrix: &QuantMatrix,
        rival: f32,
    ) -> Option<Self> {
        let (bits, span, (least, greatest)) =
            (matrix.scheme().bits, rounding.span, matrix.codes_used().into_inner());
        let least = usize::from(least).min((1 << bits.min(2)) - bits.min(2) - 1);
        let fits = bits <= 2
            && usize::from(greatest) <= least + bits
            && !reader.values.has_offsets
            && (UNIT..=MAX_SPAN).contains(&span)
            && matrix.shape()[1].is_multiple_of(span)
            && usize::from(reader.values.largest) * i8::MAX as usize * span <= i16::MAX as usize;
        fits.then_some(Self { reader, rounding, bits, least, rival })
    }

    /// The lines of a strip's codes in a step.
    #[inline(always)]
    fn lines(&self) -> usize {
        self.rounding.span / UNIT * self.bits
    }

    fn run<const BITS: usize>(
        &self,
        matrix: &QuantMatrix,
        strips: Range<usize>,
        rows: &[&[u8]],
        scratch: &mut Scratch,
    ) {
        let (Self { rounding, .. }, target, lines) = (*self, self.reader.target, self.lines());
        let codes = matrix.strip_codes(strips.start, strips.len());
        let in_block = matrix.scheme().block.div_ceil(rounding.span);
        for step in 0..matrix.shape()[1] / rounding.span {
            let [mut scales, mut totals] = [[[0; 4]; ROWS]; 2];
            for (row, input) in rows.iter().enumerate() {
                let input = &input[step * rounding.step_bytes()..][..rounding.step_bytes()];
                let pairs = input[..rounding.span].as_chunks().0;
                scratch
                    .columns
                    .iter_mut()
                    .zip(pairs)
                    .for_each(|(column, &pair)| column[row] = pair);
                let trailer = rounding.trailer(input);
                (scales[row], totals[row]) = (trailer.scale, trailer.total);
            }
            for line in 0..lines {
                let (columns, at) =
                    (&scratch.columns[line * UNIT / BITS / 2..], step * lines + line);
                target.vectorize(
                    #[inline(always)]
                    || self.fill::<BITS>(columns, scratch.tables),
                );
                let pass = Pass { tables: scratch.tables, codes, at, exact: scratch.exact };
                match line {
                    _ if line + 1 == lines => {
                        let blocks = (matrix, strips.start, step / in_block);
                        self.finish_step::<BITS>(pass, blocks, [&scales, &totals], scratch.sums);
                    }
                    0 => pass.add::<T, BITS, true>(target),
                    _ => pass.add::<T, BITS, false>(target),
                }
            }
        }
    }

    /// Fills the tables for the first `columns`. Each entry is an earlier one plus one multiple of an input.
    #[inline(always)]
    fn fill<const BITS: usize>(
        &self,
        columns: &[[[u8; 2]; ROWS]],
        tables: &mut [Line; TABLE_LINES],
    ) {
        let (target, least) = (self.reader.target, self.least);
        let byte =
            |code: usize| self.reader.values.table.map_or(code as i16, |table| table[code].into());
        for field in fields(BITS) {
            let input = |digit: usize| {
                let bit = field.shift + digit * BITS;
                let column = bit % 8 / BITS * 4 + bit / 8;
                let both = target.load(&columns[column / 2]);
                if column.is_multiple_of(2) { both.shl_i16(8) } else { both }.shr_i16(8)
            };
            let digits = field.bits / BITS;
            let (mut first, mut sum) = (field.table, target.zero());
            for digit in 0..digits {
                first += least << (digit * BITS);
                sum = sum.add_i16(input(digit).mul_i16(target.splat([byte(least); 2])));
            }
            let (table, mut known) = (&mut tables[first..], 1);
            table[0] = sum.cast();
            for digit in 0..digits {
                for code in 1..=BITS {
                    let term =
                        input(digit).mul_i16(target.splat([byte(least + code) - byte(least); 2]));
                    for index in 0..known {
                        let index = if BITS == 1 { index } else { SPREAD[index].into() };
                        table[index + (code << (digit * BITS))] =
                            target.load(&table[index]).add_i16(term).cast();
                    }
                }
                known *= BITS + 1;
            }
        }
    }

    /// The last pass of a step, which also scales its sums. `trailers` are the rows' scales and totals.
    fn finish_step<const BITS: usize>(
        &self,
        pass: Pass,
        (matrix, first, block): (&QuantMatrix, usize, usize),
        trailers: [&[[u8; 4]; ROWS]; 2],
        sums: &mut [[[Line; 2]; LANES]],
    ) {
        let (reader, target) = (self.reader, self.reader.target);
        target.vectorize(
            #[inline(always)]
            move || {
                let [scales, totals] = trailers.map(bytemuck::cast_ref::<_, [[u8; 64]; 2]>);
                let (scales, totals) = (target.load_each(scales), target.load_each(totals));
                let tables = pass.tables;
                for (index, ((lanes, exact), sums)) in pass.strips().zip(sums).enumerate() {
                    let [block] = reader.block(matrix.strips([first + index]), block);
                    let block: [[f32; LANES]; 2] = [block.scales.cast(), block.shifts.cast()];
                    // Otherwise the lanes would be taken out of registers, which is slower.
                    let [own_scales, own_shifts] = std::hint::black_box(&block);
                    for filter in 0..LANES {
                        let before = Some(target.load(&exact[filter]));
                        let exact =
                            look_up::<T, BITS>(target, tables, lanes[filter], before).widen_i16();
                        let (own, shifts) =
                            (target.splat(own_scales[filter]), target.splat(own_shifts[filter]));
                        for (half, sums) in sums[filter].iter_mut().enumerate() {
                            let inputs = Inputs { scale: scales[half], total: totals[half] };
                            let block = Block { scales: own, shifts };
                            *sums = inputs.add(false, target.load(sums), exact[half], block).cast();
                        }
                    }
                }
            },
        );
    }
}

/// One line of each strip's codes, and its tables.
struct Pass<'a> {
    tables: &'a [Line; TABLE_LINES],
    codes: &'a [Line],
    /// The line's place in a strip.
    at: usize,
    exact: &'a mut [[Line; LANES]],
}

impl<'a> Pass<'a> {
    /// Each strip's lanes, and its exact sums.
    #[inline(always)]
    fn strips(self) -> impl Iterator<Item = (&'a [u32; LANES], &'a mut [Line; LANES])> {
        let Self { codes, at, exact, .. } = self;
        let len = codes.len() / exact.len();
        exact.iter_mut().enumerate().map(
            #[inline(always)]
            move |(strip, exact)| {
                // The strips are too far apart for the hardware to see a stream.
                let line = strip * len + at;
                prefetch(codes, line + 2 * len);
                prefetch_far(codes.as_ptr().wrapping_add(line + 2).cast());
                (bytemuck::cast_ref(&codes[line]), exact)
            },
        )
    }

    fn add<T: Target, const BITS: usize, const IS_FIRST: bool>(self, target: T) {
        target.vectorize(
            #[inline(always)]
            move || {
                let tables = self.tables;
                for (lanes, exact) in self.strips() {
                    for (&lane, exact) in lanes.iter().zip(exact) {
                        let before = if IS_FIRST { None } else { Some(target.load(exact)) };
                        *exact = look_up::<T, BITS>(target, tables, lane, before).cast();
                    }
                }
            },
        );
    }
}

/// Adds the entries that a `lane` names to any sums from `before`.
#[inline(always)]
fn look_up<T: Target, const BITS: usize>(
    target: T,
    tables: &[Line; TABLE_LINES],
    lane: u32,
    before: Option<T::Vector>,
) -> T::Vector {
    let mut sums = before.unwrap_or(target.zero());
    unrolled!(index in 0..fields(BITS).len() => {
        let field = fields(BITS)[index];
        let entry = (u32::from_le(lane) >> field.shift) as usize & ((1 << field.bits) - 1);
        sums = sums.add_i16(target.load(&tables[field.table + entry]));
    });
    sums
}

impl<T: Target> Tables for RowTables<T> {
    fn least_rows(&self, filters: usize) -> usize {
        /// What was measured, in operations: for a lookup, for streaming a filter's sums in a pass, for
        /// scaling them, for filling an entry, and for transposing a column of the input.
        const COSTS: [f32; 5] = [2.0, 4.5, 4.0, 2.7, 20.0];

        let (lookups, entries) = if self.bits == 1 { (5.0, 448.0) } else { (4.0, 324.0) };
        let (lines, filters) = (self.lines() as f32, filters as f32);
        let counts = [
            lookups * lines * filters,
            lines * filters,
            filters,
            lines * entries,
            self.rounding.span as f32,
        ];
        let own: f32 = counts.iter().zip(COSTS).map(|(count, cost)| count * cost).sum();
        (own / (self.rival * filters / LANES as f32)).ceil() as usize
    }

    fn multiply(
        &self,
        matrix: &QuantMatrix,
        strips: Range<usize>,
        rows: &[&[u8]],
        buffer: &mut Buffer,
        write: &mut dyn FnMut(Range<usize>, &[Line]),
    ) {
        let (target, len) = (self.reader.target, strips.len() * LANES);
        let lines = buffer.reserve::<Line>(TABLE_LINES + MAX_SPAN / 2 + 3 * len);
        let (tables, lines) = lines.split_first_chunk_mut().expect("they were reserved");
        let (columns, lines) = lines.split_at_mut(MAX_SPAN / 2);
        lines[..3 * len].fill(Line::zeroed());
        let (exact, sums) = lines[..3 * len].split_at_mut(len);
        let mut scratch = Scratch {
            tables,
            columns: bytemuck::from_bytes_mut(bytemuck::cast_slice_mut(columns)),
            exact: exact.as_chunks_mut().0,
            sums: bytemuck::cast_slice_mut(sums),
        };
        match self.bits {
            1 => self.run::<1>(matrix, strips.clone(), rows, &mut scratch),
            _ => self.run::<2>(matrix, strips.clone(), rows, &mut scratch),
        }
        let out = &mut scratch.tables[..ROWS * BLOCK];
        for (first, sums) in strips.step_by(BLOCK).zip(scratch.sums.chunks(BLOCK)) {
            target.vectorize(
                #[inline(always)]
                || {
                    for (strip, sums) in sums.iter().enumerate() {
                        for half in 0..rows.len().div_ceil(LANES) {
                            let mut filters = [target.zero(); LANES];
                            filters
                                .iter_mut()
                                .zip(sums)
                                .for_each(|(own, sums)| *own = target.load(&sums[half]));
                            for (row, vector) in (half * LANES..).zip(transpose(filters)) {
                                out[row * BLOCK + strip] = vector.cast();
                            }
                        }
                    }
                },
            );
            write(first..first + sums.len(), out);
        }
    }
}
