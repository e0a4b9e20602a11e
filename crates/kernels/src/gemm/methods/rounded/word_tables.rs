//! Tables that fill a register, for 1-bit weights.
//!
//! A filter's codes in a step are cut into fields of five bits. A field's table has one row's 32 sums of
//! those five inputs, in 16-bit words, and one permutation looks it up for 32 filters. Those are a pair of
//! strips: the first has the low word of each lane, and the second the high one.
//!
//! ```text
//! for each range of steps          each row's tables are filled, and stream from the second-level cache
//!     for each panel of pairs      its sums stay in the first
//!         for each step            its fields are cut once, and stay there too
//!             for each tile        its exact sums stay in registers
//! ```

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::input::{Rounding, Trailer};
use super::reader::{ByteReader, block_of};
use super::step::Inputs;
use crate::gemm::kernel::{Buffer, TABLE_ROWS, Tables, WriteSums};
use crate::prefetch::prefetch_far;
use crate::quant::strip::Block;
use crate::quant::{QuantMatrix, UNIT};
use crate::simd::{LANES, Line, Permute, Vector, unrolled};

const ROUNDING: Rounding = Rounding { span: 128, blocks: 0, shift: 0 };
/// The lines of a strip's codes in a step.
const LINES: usize = ROUNDING.span / UNIT;
const FIELD_BITS: usize = 5;
const FIELDS: usize = ROUNDING.span.div_ceil(FIELD_BITS);

/// The rows of a tile, and the pairs and strips of its panel.
const MR: usize = 4;
const PAIRS: usize = 4;
const STRIPS: usize = 2 * PAIRS;

/// How many steps of all the rows together have tables at one time.
const ROW_STEPS: usize = 2 * TABLE_ROWS;
const TABLE_LINES: usize = ROW_STEPS / MR * size_of::<TileTables>() / size_of::<Line>();

/// The column that each bit in two lanes of codes stands for.
const COLUMNS: [u8; 2 * UNIT] = {
    let (mut columns, mut bit) = ([0; 2 * UNIT], 0);
    while bit < columns.len() {
        (columns[bit], bit) = ((bit / UNIT * UNIT + bit % 8 * 4 + bit % UNIT / 8) as u8, bit + 1);
    }
    columns
};

/// Repeats a block for each field of a step, so that its shifts are constants.
macro_rules! for_each_field {
    ($field:ident => $body:block) => {
        unrolled!(eights in 0..FIELDS.div_ceil(8) => {
            unrolled!(ones in 0..8 => {
                let $field = 8 * eights + ones;
                if $field < FIELDS $body
            });
        });
    };
}

#[derive(Clone, Copy)]
pub(super) struct WordTables<T> {
    reader: ByteReader<T>,
    /// A table is the sum of four products of byte pairs, and these are their weights. Product `p` has the
    /// field's inputs `2p - 2` to `2p + 1` in each lane. Even words see the first two, and odd words the others.
    factors: [[u8; 64]; 4],
}

impl<T: Permute> WordTables<T> {
    pub(super) fn new(reader: ByteReader<T>, span: usize, matrix: &QuantMatrix) -> Option<Self> {
        let values = reader.values;
        let fits = values.bits == 1
            && !values.has_offsets
            && span == ROUNDING.span
            && matrix.shape()[1].is_multiple_of(span)
            && usize::from(values.largest) * i8::MAX as usize * span <= i16::MAX as usize;
        let factor = |part: usize, byte: usize| {
            let bit = (2 * part + byte % 4).checked_sub(2).filter(|&bit| bit < FIELD_BITS)?;
            let code = (byte / 2) >> bit & 1;
            Some(values.table.map_or(code as u8, |table| table[code]))
        };
        let factors =
            std::array::from_fn(|part| std::array::from_fn(|byte| factor(part, byte).unwrap_or(0)));
        fits.then_some(Self { reader, factors })
    }

    /// Fills in one `row` of a `tile`, for the step at the start of `input`.
    #[inline(always)]
    fn fill(&self, input: &[u8], tile: &mut TileTables, row: usize) {
        let target = self.reader.target;
        tile.trailers[row] = *ROUNDING.trailer(input);
        // The inputs in the order of their bits, between zeros.
        let mut ordered = [Line::zeroed(); 4];
        for (out, inputs) in ordered[1..3].iter_mut().zip(input.as_chunks::<64>().0) {
            *out = target.permute(target.load(inputs), target.load(&COLUMNS)).cast();
        }
        // Loading four bytes into each lane is quicker than taking them out of a register.
        let ordered: &[u8; 256] = bytemuck::cast_ref(std::hint::black_box(&ordered));
        let factors = target.load_each(&self.factors);
        for_each_field!(field => {
            let mut table = target.zero();
            unrolled!(part in 0..4 => {
                let four = ordered[size_of::<Line>() - 2 + field * FIELD_BITS + 2 * part..].as_chunks::<4>().0[0];
                table = table.accumulate_dot_i8(factors[part], target.splat(four));
            });
            tile.tables[field][row] = table.cast();
        });
    }

    /// `tiles` has room for a range of steps, and `sums` has the tiles of each panel in turn.
    fn add_products(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        rows: &[&[u8]],
        tiles: &mut [TileTables],
        sums: &mut [[[Line; STRIPS]; MR]],
    ) {
        let (target, mut panel) = (self.reader.target, PanelStep::zeroed());
        let (row_tiles, steps) = (rows.len().div_ceil(MR), matrix.shape()[1] / ROUNDING.span);
        let depth = tiles.len() / row_tiles;
        for range in (0..steps).step_by(depth).map(|start| start..steps.min(start + depth)) {
            for (step, tiles) in range.clone().zip(tiles.chunks_exact_mut(row_tiles)) {
                target.vectorize(
                    #[inline(always)]
                    || {
                        for (row, input) in rows.iter().enumerate() {
                            self.fill(
                                &input[step * ROUNDING.step_bytes()..],
                                &mut tiles[row / MR],
                                row % MR,
                            );
                        }
                    },
                );
            }
            for (index, sums) in sums.chunks_exact_mut(row_tiles).enumerate() {
                for (step, tiles) in range.clone().zip(tiles.chunks_exact(row_tiles)) {
                    panel.read(self.reader, matrix, first + index * STRIPS, step);
                    target.vectorize(
                        #[inline(always)]
                        || {
                            for (tile, sums) in tiles.iter().zip(&mut *sums) {
                                panel.add_tile(target, tile, sums);
                            }
                        },
                    );
                }
            }
        }
    }
}

impl<T: Permute> Tables for WordTables<T> {
    fn least_rows(&self, filters: usize) -> usize {
        /// With fewer, filling a row's tables takes longer than they save.
        const LEAST_FILTERS: usize = 256;

        // One or two rows are bound by memory. Alone they read two streams, which is faster than a panel's eight.
        if filters >= LEAST_FILTERS { 3 } else { usize::MAX }
    }

    fn buffer_lines(&self, filters: usize) -> usize {
        TABLE_LINES + TABLE_ROWS * filters.div_ceil(LANES).next_multiple_of(STRIPS)
    }

    fn multiply(
        &self,
        matrix: &QuantMatrix,
        strips: Range<usize>,
        rows: &[&[u8]],
        buffer: &mut Buffer,
        write: WriteSums,
    ) {
        let lines = buffer.reserve::<Line>(self.buffer_lines(strips.len() * LANES));
        let (tiles, sums) = lines.split_at_mut(TABLE_LINES);
        // The rows that fill up the last tile have stale tables, and their sums are not read.
        let height = rows.len().next_multiple_of(MR);
        let sums = &mut sums[..height * strips.len().next_multiple_of(STRIPS)];
        sums.fill(Line::zeroed());
        self.add_products(matrix, strips.start, rows, cast_slice_mut(tiles), cast_slice_mut(sums));
        for (first, sums) in strips.clone().step_by(STRIPS).zip(sums.chunks(height * STRIPS)) {
            write(first..strips.end.min(first + STRIPS), sums, STRIPS);
        }
    }
}

/// One step of a tile's rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TileTables {
    tables: [[Line; MR]; FIELDS],
    trailers: [Trailer; MR],
    padding: [u8; size_of::<Line>() - MR * size_of::<Trailer>()],
}

/// One step of a panel.
#[derive(Clone, Copy, Zeroable)]
struct PanelStep {
    fields: [[Line; PAIRS]; FIELDS],
    /// Each strip's scales and shifts.
    blocks: [[Line; 2]; STRIPS],
}

impl PanelStep {
    /// Takes a `step` of the strips from the `first` on.
    fn read<T: Permute>(
        &mut self,
        reader: ByteReader<T>,
        matrix: &QuantMatrix,
        first: usize,
        step: usize,
    ) {
        let (target, block) =
            (reader.target, block_of(step, matrix.scheme().block.div_ceil(ROUNDING.span)));
        target.vectorize(
            #[inline(always)]
            || {
                for pair in 0..PAIRS {
                    let strips = matrix.strips([first + 2 * pair, first + 2 * pair + 1]);
                    let codes = strips.codes();
                    let lines = [&codes[0].as_chunks().0[step], &codes[1].as_chunks().0[step]];
                    // The next panel's strips are too far apart for the hardware to see a stream.
                    unrolled!(at in 0..2 => {
                        prefetch_ahead(lines[at], STRIPS * codes[at].len());
                        if let Some(scales) = strips.plain_scales() {
                            prefetch_ahead(&scales[at][block..=block], STRIPS * scales[at].len());
                        }
                    });
                    let words = Words::new(target, lines);
                    for_each_field!(field => { self.fields[field][pair] = words.field(field).cast() });
                    reader.blocks(strips).visit(
                        block,
                        #[inline(always)]
                        |at, block| self.blocks[2 * pair + at] = [block.scales.cast(), block.shifts.cast()],
                    );
                }
            },
        );
    }

    /// Adds the step's products with the rows of one tile to their `sums`.
    #[inline(always)]
    fn add_tile<T: Permute>(&self, target: T, tile: &TileTables, sums: &mut [[Line; STRIPS]; MR]) {
        let mut exact = [[target.zero(); PAIRS]; MR];
        for (tables, fields) in tile.tables.iter().zip(&self.fields) {
            let fields = target.load_each(fields);
            unrolled!(row in 0..MR => {
                let table = target.load(&tables[row]).pinned();
                unrolled!(pair in 0..PAIRS => {
                    let entries = target.permute_words(table, fields[pair]);
                    exact[row][pair] = exact[row][pair].accumulate_i16(entries).pinned();
                });
            });
        }
        unrolled!(strip in 0..STRIPS => {
            let [scales, shifts] = target.load_each(&self.blocks[strip]);
            unrolled!(row in 0..MR => {
                let (inputs, sums) = (Inputs::splat(target, &tile.trailers[row]), &mut sums[row][strip]);
                let exact = of_strip(target, exact[row][strip / 2], strip);
                *sums = inputs.add(false, target.load(sums), exact, Block { scales, shifts }).cast();
            });
        });
    }
}

/// A step of a pair's codes, sixteen bits of each filter at a time.
struct Words<V>([V; 2 * LINES]);

impl<V: Vector> Words<V> {
    #[inline(always)]
    fn new<T: Permute<Vector = V>>(target: T, [first, second]: [&[Line; LINES]; 2]) -> Self {
        let mut words = [target.zero(); 2 * LINES];
        unrolled!(line in 0..LINES => {
            let (first, second) = (target.load(&first[line]), target.load(&second[line]));
            words[2 * line] = first.join_i16(second);
            words[2 * line + 1] = first.shr_u32(16).join_i16(second.shr_u32(16));
        });
        Self(words)
    }

    /// Each word has the field in its lowest bits.
    #[inline(always)]
    fn field(&self, field: usize) -> V {
        let (word, shift) = (field * FIELD_BITS / 16, field * FIELD_BITS % 16);
        let own = self.0[word].shr_u16(shift as u32);
        match self.0.get(word + 1) {
            Some(next) if shift + FIELD_BITS > 16 => own.or(next.shl_i16(16 - shift as u32)),
            _ => own,
        }
    }
}

/// Asks for what lies a `distance` after each of the `items`.
#[inline(always)]
fn prefetch_ahead<I>(items: &[I], distance: usize) {
    for item in items {
        prefetch_far(std::ptr::from_ref(item).wrapping_add(distance).cast());
    }
}

/// The sums of a `strip` among those of its pair, as 32-bit lanes.
#[inline(always)]
fn of_strip<T: Permute>(target: T, pair: T::Vector, strip: usize) -> T::Vector {
    pair.dot_i16(target.splat(if strip.is_multiple_of(2) { [1i16, 0] } else { [0, 1] }))
}
