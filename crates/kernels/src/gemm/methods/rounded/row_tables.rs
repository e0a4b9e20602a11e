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
use crate::gemm::kernel::{Buffer, TABLE_ROWS as ROWS, Tables, WriteSums};
use crate::prefetch::{prefetch, prefetch_far};
use crate::quant::strip::Block;
use crate::quant::{QuantMatrix, UNIT};
use crate::simd::{LANES, Line, Target, Vector, transpose_blocks, unrolled};

/// The lines that the tables span. Ternary ones have gaps, which are never in the cache.
const TABLE_LINES: usize = 3 * TERNARY_STRIDE + 256;
const TERNARY_STRIDE: usize = 171;

const MAX_FIELDS: usize = 5;

/// How many strips' sums are written at a time.
const BLOCK: usize = 4;

/// The most inputs whose sums with weights of 0 to 2 fit 16 bits.
const MAX_INPUTS: usize = 128;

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
    const BINARY: [Field; MAX_FIELDS] =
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
const SPREAD: [u8; 9] = [0, 1, 2, 4, 5, 6, 8, 9, 10];

#[derive(Clone, Copy)]
pub(super) struct RowTables<T> {
    reader: ByteReader<T>,
    rounding: Rounding,
    bits: usize,
    /// The first of the two or three codes that occur.
    least: usize,
    /// What those codes stand for, as bytes.
    values: [i16; 3],
    /// The operations for a step of one row and one strip, without these tables.
    ops_without: f32,
}

/// The buffers of one call.
struct Scratch<'a> {
    tables: &'a mut [Line; TABLE_LINES],
    /// A step's inputs: for each two columns, their bytes in each row.
    columns: &'a mut [Line],
    /// For each filter, the exact sums of this step so far, and the floats of the earlier steps.
    exact: &'a mut [[Line; LANES]],
    sums: &'a mut [[[Line; 2]; LANES]],
}

impl<T: Target> RowTables<T> {
    pub(super) fn new(
        reader: ByteReader<T>,
        rounding: Rounding,
        matrix: &QuantMatrix,
        ops_without: f32,
    ) -> Option<Self> {
        let (bits, span, (least, greatest)) =
            (matrix.scheme().bits, rounding.span, matrix.codes_used().into_inner());
        let least = usize::from(bits == 2 && least > 0);
        let fits = bits <= 2
            && usize::from(greatest) <= least + bits
            && !reader.values.has_offsets
            && (UNIT..=MAX_INPUTS).contains(&span)
            && matrix.shape()[1].is_multiple_of(span)
            && usize::from(reader.values.largest) * i8::MAX as usize * span <= i16::MAX as usize;
        let byte =
            |code: usize| reader.values.table.map_or(code as i16, |table| table[code].into());
        fits.then(|| Self {
            reader,
            rounding,
            bits,
            least,
            values: [least, least + 1, least + 2].map(byte),
            ops_without,
        })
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
            let ([mut scales, mut totals], start) =
                ([[[0; 4]; ROWS]; 2], step * rounding.step_bytes());
            for (row, input) in rows.iter().enumerate() {
                let trailer = rounding.trailer(&input[start..]);
                (scales[row], totals[row]) = (trailer.scale, trailer.total);
            }
            self.read_columns(rows, start, scratch.columns);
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

    /// Transposes the step at byte `start` of each row.
    fn read_columns(&self, rows: &[&[u8]], start: usize, columns: &mut [Line]) {
        let (target, span) = (self.reader.target, self.rounding.span);
        // Sixteen columns at a time, for the even rows and for the odd ones.
        let mut pieces = [[[[[0u8; 16]; 4]; 4]; 2]; MAX_INPUTS / 16];
        for (row, input) in rows.iter().enumerate() {
            for (pieces, piece) in pieces.iter_mut().zip(input[start..][..span].as_chunks().0) {
                pieces[row % 2][row / 2 % 4][row / 8 % 4] = *piece;
            }
        }
        target.vectorize(
            #[inline(always)]
            || {
                for ([even, odd], out) in
                    pieces.iter().zip(columns[..span / 2].as_chunks_mut::<8>().0)
                {
                    let (even, odd) = (
                        transpose_blocks(target.load_each(even)),
                        transpose_blocks(target.load_each(odd)),
                    );
                    for (out, (even, odd)) in
                        out.as_chunks_mut().0.iter_mut().zip(even.into_iter().zip(odd))
                    {
                        *out = [
                            even.join_i16(odd).cast(),
                            even.shr_u32(16).join_i16(odd.shr_u32(16)).cast(),
                        ];
                    }
                }
            },
        );
    }

    /// Fills the tables for the first `columns`. An entry is a sum for its first few weights plus one for
    /// the others, so it takes one addition.
    #[inline(always)]
    fn fill<const BITS: usize>(&self, columns: &[Line], tables: &mut [Line; TABLE_LINES]) {
        let target = self.reader.target;
        let place = |index: usize| if BITS == 1 { index } else { SPREAD[index].into() };
        let (low_bits, lows) = if BITS == 1 { (3, 8) } else { (4, 9) };
        let (mut low, mut high) = ([target.zero(); 16], [target.zero(); 16]);
        for &Field { shift, bits, table } in fields(BITS) {
            self.partial_sums::<BITS>(columns, shift..shift + low_bits, &mut low);
            let highs =
                self.partial_sums::<BITS>(columns, shift + low_bits..shift + bits, &mut high);
            // In a ternary field whose least code is 1, each digit is one more.
            let first = table + self.least * 0b0101_0101;
            // This many low sums stay in the registers.
            let held = if T::Vector::REGISTERS > lows + 2 {
                lows
            } else if BITS == 1 {
                4
            } else {
                3
            };
            for start in (0..lows).step_by(held) {
                let low = &low[start..][..held];
                for (index, high) in high[..highs].iter().enumerate() {
                    let entries = &mut tables[first + (place(index) << low_bits) + place(start)..]
                        [..=place(held - 1)];
                    for (index, low) in low.iter().enumerate() {
                        entries[place(index)] = high.add_i16(*low).cast();
                    }
                }
            }
        }
    }

    /// Writes the sums for each value of the weights in these `bits` of a lane, and tells how many there are.
    #[inline(always)]
    fn partial_sums<const BITS: usize>(
        &self,
        columns: &[Line],
        bits: Range<usize>,
        sums: &mut [T::Vector; 16],
    ) -> usize {
        let (target, mut known) = (self.reader.target, 1);
        sums[0] = target.zero();
        for bit in bits.step_by(BITS) {
            let column = bit % 8 / BITS * 4 + bit / 8;
            let both = target.load(&columns[column / 2]);
            let input = if column.is_multiple_of(2) { both.shl_i16(8) } else { both }.shr_i16(8);
            for digit in (0..=BITS).rev() {
                let term = input.mul_i16(target.splat([self.values[digit]; 2]));
                for index in 0..known {
                    sums[(digit * known + index) % 16] = sums[index % 16].add_i16(term);
                }
            }
            known *= BITS + 1;
        }
        known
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
                let lookups = Lookups::new::<T, BITS>(pass.tables);
                for (index, ((lanes, exact), sums)) in pass.strips().zip(sums).enumerate() {
                    let mut own = [[0f32; LANES]; 2];
                    reader.blocks(matrix.strips([first + index])).visit(
                        block,
                        #[inline(always)]
                        |_, block| own = [block.scales.cast(), block.shifts.cast()],
                    );
                    // In one loop, each filter would be too long a chain for the CPU to overlap with the next.
                    let mut words = [[[0i16; LANES]; 2]; LANES];
                    for pair in 0..LANES / 2 {
                        unrolled!(at in 0..2 => {
                            let filter = 2 * pair + at;
                            prefetch(sums.as_flattened(), 2 * filter);
                            prefetch(sums.as_flattened(), 2 * filter + 1);
                            let before = Some(target.load(&exact[filter]));
                            words[filter] = lookups.add::<T, BITS>(target, lanes[filter], before).cast();
                        });
                    }
                    // Loading a lane is quicker than taking it out of a register.
                    let ([own_scales, own_shifts], words) = std::hint::black_box((&own, &words));
                    for filter in 0..LANES {
                        let (own, shifts) =
                            (target.splat(own_scales[filter]), target.splat(own_shifts[filter]));
                        for (half, sums) in sums[filter].iter_mut().enumerate() {
                            let inputs = Inputs { scale: scales[half], total: totals[half] };
                            let (block, exact) = (
                                Block { scales: own, shifts },
                                target.load(&words[filter][half].map(i32::from)),
                            );
                            *sums = inputs.add(false, target.load(sums), exact, block).cast();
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
                let lookups = Lookups::new::<T, BITS>(self.tables);
                for (lanes, exact) in self.strips() {
                    let turns = lanes.as_chunks::<8>().0.iter().zip(exact.as_chunks_mut::<8>().0);
                    for (lanes, exact) in turns {
                        unrolled!(at in 0..8 => {
                            let before = if IS_FIRST { None } else { Some(target.load(&exact[at])) };
                            exact[at] = lookups.add::<T, BITS>(target, lanes[at], before).cast();
                        });
                    }
                }
            },
        );
    }
}

/// The tables, and the shifts that move each field to where an offset in bytes has it: left for the
/// first, and right for the others. Then the masks that leave only the field.
#[derive(Clone, Copy)]
struct Lookups<'a> {
    tables: &'a [Line; TABLE_LINES],
    shifts: [usize; MAX_FIELDS],
    masks: [usize; MAX_FIELDS],
}

impl<'a> Lookups<'a> {
    #[inline(always)]
    fn new<T: Target, const BITS: usize>(tables: &'a [Line; TABLE_LINES]) -> Self {
        let mut shifts = [0; MAX_FIELDS];
        unrolled!(index in 0..fields(BITS).len() => {
            shifts[index] = fields(BITS)[index].shift.abs_diff(size_of::<Line>().ilog2() as usize);
        });
        // Where an entry is one register, finding it takes longer than adding it. x86 can shift by a
        // variable, but not by a constant, without first copying the lane.
        if T::Vector::REGISTERS >= 32 {
            shifts = std::hint::black_box(shifts);
        }
        // Arm can shift and mask in one instruction, but only if the mask is in a register.
        let mut masks = [usize::MAX; MAX_FIELDS];
        if cfg!(target_arch = "aarch64") {
            masks = std::hint::black_box(masks);
        }
        unrolled!(index in 0..fields(BITS).len() => {
            masks[index] &= ((1 << fields(BITS)[index].bits) - 1) * size_of::<Line>();
        });
        Self { tables, shifts, masks }
    }

    /// Adds the entries that a `lane` names to any sums from `before`.
    #[inline(always)]
    fn add<T: Target, const BITS: usize>(
        self,
        target: T,
        lane: u32,
        before: Option<T::Vector>,
    ) -> T::Vector {
        const LINE: usize = size_of::<Line>();

        let lane = u32::from_le(lane);
        let mut sums = before.unwrap_or(target.zero());
        unrolled!(index in 0..fields(BITS).len() => {
            let (field, shift) = (fields(BITS)[index], self.shifts[index] as u32);
            let moved = if index == 0 { lane.wrapping_shl(shift) } else { lane.wrapping_shr(shift) };
            let offset = moved as usize & self.masks[index];
            let table: &[u8] = bytemuck::cast_slice(&self.tables[field.table..]);
            let entry: &[u8; LINE] = table[offset..].first_chunk().expect("a table has every entry");
            sums = sums.add_i16(target.load(entry));
        });
        sums
    }
}

impl<T: Target> Tables for RowTables<T> {
    fn buffer_lines(&self, filters: usize) -> usize {
        TABLE_LINES + MAX_INPUTS / 2 + 3 * filters
    }

    fn least_rows(&self, filters: usize) -> usize {
        // These were measured, in operations on vectors.
        const LOOKUP: f32 = 2.0;
        const STREAMING_SUMS: f32 = 4.5;
        const SCALING_SUMS: f32 = 4.0;
        const ENTRY: f32 = 3.0;
        const INPUT_COLUMN: f32 = 6.0;

        let (fields, lines, filters) = (fields(self.bits), self.lines() as f32, filters as f32);
        let entries = |field: &Field| (self.bits + 1).pow((field.bits / self.bits) as u32) as f32;
        let for_filter = lines * (fields.len() as f32 * LOOKUP + STREAMING_SUMS) + SCALING_SUMS;
        let own = filters * for_filter
            + lines * fields.iter().map(entries).sum::<f32>() * ENTRY
            + self.rounding.span as f32 * INPUT_COLUMN;
        (own / (self.ops_without * filters / LANES as f32)).ceil() as usize
    }

    fn multiply(
        &self,
        matrix: &QuantMatrix,
        strips: Range<usize>,
        rows: &[&[u8]],
        buffer: &mut Buffer,
        write: WriteSums,
    ) {
        let (target, len) = (self.reader.target, strips.len() * LANES);
        let lines = buffer.reserve::<Line>(self.buffer_lines(len));
        let (tables, lines) = lines.split_first_chunk_mut().expect("they were reserved");
        let (columns, lines) = lines.split_at_mut(MAX_INPUTS / 2);
        // A step's first pass starts the exact sums itself, unless it is also the last.
        lines[if self.lines() == 1 { 0 } else { len }..3 * len].fill(Line::zeroed());
        let (exact, sums) = lines[..3 * len].split_at_mut(len);
        let mut scratch = Scratch {
            tables,
            columns,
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
                    let out: &mut [[[u8; 16]; 4 * BLOCK]] = bytemuck::cast_slice_mut(out);
                    for (quad, filters) in sums.as_flattened().as_chunks::<4>().0.iter().enumerate()
                    {
                        for (half, out) in
                            out.as_chunks_mut::<LANES>().0.iter_mut().enumerate().take(2)
                        {
                            let mut own = [target.zero(); 4];
                            own.iter_mut()
                                .zip(filters)
                                .for_each(|(own, sums)| *own = target.load(&sums[half]));
                            for (row, vector) in transpose_blocks(own).into_iter().enumerate() {
                                for (block, four) in
                                    vector.pinned().cast::<[[u8; 16]; 4]>().into_iter().enumerate()
                                {
                                    out[4 * block + row][quad % (4 * BLOCK)] = four;
                                }
                            }
                        }
                    }
                },
            );
            write(first..first + sums.len(), out, BLOCK);
        }
    }
}
