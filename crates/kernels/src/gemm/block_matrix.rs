//! Weights that stay as codes of 2, 4, 8 or 16 bits, with a scale for each block of a filter.
//!
//! The layout is the same on every CPU. Sixteen filters make a strip, in which each has a 32-bit lane.
//! So a line holds one word of each filter's codes, or one block's scale of each.

use bytemuck::Zeroable;

use crate::prefetch::prefetch_far;
use crate::simd::{LANES, Line, Target, Vector};

/// Filters are padded to a multiple of this many weights.
pub(crate) const STEP: usize = 32;

/// The sizes of a [`BlockMatrix`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockShape {
    /// How many filters there are.
    pub rows: usize,
    /// The weights of each.
    pub columns: usize,
    /// The width of a code.
    pub bits: usize,
    /// How many neighbours in a row share a scale. The last block may be short.
    pub block: usize,
}

impl BlockShape {
    /// Whether a matrix may have this shape. No word of codes may lie in two blocks.
    pub fn is_valid(self) -> bool {
        let has_whole_words = self.block.is_multiple_of(16) || self.block >= self.columns;
        matches!(self.bits, 2 | 4 | 8 | 16) && self.columns > 0 && self.block > 0 && has_whole_words
    }

    /// The most memory that a matrix of this shape takes.
    pub fn bytes(self) -> usize {
        let lines = self.words() + 2 * self.blocks();
        self.strips().saturating_mul(lines).saturating_mul(size_of::<Line>())
    }

    pub(crate) fn blocks(self) -> usize {
        self.columns.div_ceil(self.block)
    }

    fn strips(self) -> usize {
        self.rows.div_ceil(LANES)
    }

    /// In a padded row.
    fn words(self) -> usize {
        self.columns.div_ceil(STEP) * self.bits
    }
}

/// What codes stand for, before their scales.
#[derive(Clone, Copy)]
pub enum CodeValues<'a> {
    /// Themselves, less the zero point that this gives for a row and a block.
    Even(&'a dyn Fn(usize, usize) -> f32),
    /// An entry of this list. Codes of 16 bits need one.
    Codebook(&'a [f32]),
}

/// A matrix with a row for each filter. An element is its code's value times its block's scale.
#[derive(PartialEq)]
pub struct BlockMatrix {
    shape: BlockShape,
    /// By strip, and then by word. A word's first code is in its lowest bits.
    codes: Vec<Line>,
    /// By strip, and then by block.
    scales: Vec<Line>,
    zero_points: ZeroPoints,
    /// Its length is a power of two, with an entry for every code. With one, the zero point is 0.
    codebook: Option<Vec<f32>>,
}

/// Those that vary are laid out as the scales are.
#[derive(PartialEq)]
enum ZeroPoints {
    Shared(f32),
    Bytes(Vec<[u8; LANES]>),
    Floats(Vec<Line>),
}

impl BlockMatrix {
    /// `codes(row, out)` writes a row's codes, side by side from the lowest bits of the first byte.
    /// `scale` takes a row and a block. The shape must [be valid](BlockShape::is_valid).
    pub fn new(
        mut shape: BlockShape,
        codes: &dyn Fn(usize, &mut [u8]),
        scale: &dyn Fn(usize, usize) -> f32,
        values: CodeValues,
    ) -> Self {
        assert!(shape.is_valid());
        if shape.block >= shape.columns {
            shape.block = shape.columns.next_multiple_of(STEP);
        }
        let (mut lines, mut row) =
            (vec![Line::zeroed(); shape.strips() * shape.words()], vec![0; 4 * shape.words()]);
        for index in 0..shape.rows {
            codes(index, &mut row[..(shape.columns * shape.bits).div_ceil(8)]);
            for (line, word) in
                lines[index / LANES * shape.words()..].iter_mut().zip(row.as_chunks().0)
            {
                line.0.as_chunks_mut::<4>().0[index % LANES] = *word;
            }
        }
        let (zero_points, codebook) = match values {
            CodeValues::Even(zero_point) => (ZeroPoints::new(shape, zero_point), None),
            CodeValues::Codebook(entries) => {
                let entry = |code| entries.get(code).copied().unwrap_or(0.0);
                let len = entries.len().next_power_of_two().max(1 << shape.bits.min(8));
                (ZeroPoints::Shared(0.0), Some((0..len.min(1 << shape.bits)).map(entry).collect()))
            }
        };
        Self { shape, codes: lines, scales: by_block(shape, scale), zero_points, codebook }
    }

    /// Its sizes. A lone block counts its padding.
    pub fn shape(&self) -> BlockShape {
        self.shape
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        let zero_points = match &self.zero_points {
            ZeroPoints::Shared(_) => 0,
            ZeroPoints::Bytes(bytes) => size_of_val(&bytes[..]),
            ZeroPoints::Floats(lines) => size_of_val(&lines[..]),
        };
        size_of_val(&self.codes[..]) + size_of_val(&self.scales[..]) + zero_points
    }

    /// Writes one row's elements.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        let (BlockShape { bits, block, .. }, lane) = (self.shape, row % LANES);
        let (strip, in_word) = (self.strip(row / LANES), 32 / bits);
        let word = |line: &Line| u32::from_le_bytes(line.0.as_chunks().0[lane]);
        let float = |line: &Line| bytemuck::cast_ref::<_, [f32; LANES]>(line)[lane];
        let blocks = out.chunks_mut(block).zip(strip.codes.chunks(block / in_word));
        for (at, (out, lines)) in (strip.first_block..).zip(blocks) {
            let (scale, zero_point) = (
                float(&self.scales[at]),
                match &self.zero_points {
                    &ZeroPoints::Shared(shared) => shared,
                    ZeroPoints::Bytes(bytes) => bytes[at][lane].into(),
                    ZeroPoints::Floats(lines) => float(&lines[at]),
                },
            );
            for (out, word) in out.chunks_mut(in_word).zip(lines.iter().map(word)) {
                for (place, out) in out.iter_mut().enumerate() {
                    let code = (word >> (place * bits)) as usize & ((1 << bits) - 1);
                    let value = self.codebook().map_or(code as f32 - zero_point, |book| book[code]);
                    *out = value * scale;
                }
            }
        }
    }

    pub(crate) fn codebook(&self) -> Option<&[f32]> {
        self.codebook.as_deref()
    }

    /// What each of the 16 patterns of a word's lowest four bits stands for, if the first code is
    /// among those bits and means the same in every block.
    pub(crate) fn table(&self) -> Option<[f32; LANES]> {
        let (&ZeroPoints::Shared(zero_point), ..=4) = (&self.zero_points, self.shape.bits) else {
            return None;
        };
        Some(std::array::from_fn(|pattern| {
            let code = pattern % (1 << self.shape.bits);
            self.codebook().map_or(code as f32 - zero_point, |book| book[code])
        }))
    }

    /// The codes of `count` strips from the `first`, or of the last `count` if fewer are left.
    pub(crate) fn codes(&self, first: usize, count: usize) -> &[Line] {
        let end = (first + count).min(self.shape.strips());
        &self.codes[end.saturating_sub(count) * self.shape.words()..end * self.shape.words()]
    }

    /// Past the last strip, this is the last.
    #[inline(always)]
    pub(crate) fn strip(&self, index: usize) -> Strip<'_> {
        let (strips, words) = (self.shape.strips(), self.shape.words());
        let index = index.min(strips - 1);
        let first_block = index * self.shape.blocks();
        Strip { matrix: self, codes: &self.codes[index * words..][..words], first_block }
    }
}

impl std::fmt::Debug for BlockMatrix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.shape.fmt(f)
    }
}

impl ZeroPoints {
    fn new(shape: BlockShape, zero_point: &dyn Fn(usize, usize) -> f32) -> Self {
        let all =
            (0..shape.rows).flat_map(|row| (0..shape.blocks()).map(move |at| zero_point(row, at)));
        let first = all.clone().next().unwrap_or(0.0);
        if all.clone().all(|each| each == first) {
            return Self::Shared(first);
        }
        let lines = by_block(shape, zero_point);
        if !all.clone().all(|each| f32::from(each as u8) == each) {
            return Self::Floats(lines);
        }
        let as_bytes = |&line| bytemuck::cast::<_, [f32; LANES]>(line).map(|each| each as u8);
        Self::Bytes(lines.iter().map(as_bytes).collect())
    }
}

/// Lays out a number for each row and block.
fn by_block(shape: BlockShape, number: &dyn Fn(usize, usize) -> f32) -> Vec<Line> {
    let blocks = shape.blocks();
    let mut lines = vec![Line::zeroed(); shape.strips() * blocks];
    for row in 0..shape.rows {
        for (block, line) in lines[row / LANES * blocks..][..blocks].iter_mut().enumerate() {
            bytemuck::cast_mut::<_, [f32; LANES]>(line)[row % LANES] = number(row, block);
        }
    }
    lines
}

/// Sixteen rows of a matrix.
#[derive(Clone, Copy)]
pub(crate) struct Strip<'a> {
    matrix: &'a BlockMatrix,
    pub codes: &'a [Line],
    first_block: usize,
}

impl Strip<'_> {
    /// The scales of a block, and its zero points.
    #[inline(always)]
    pub(crate) fn parameters<T: Target>(self, target: T, block: usize) -> [T::Vector; 2] {
        let at = self.first_block + block;
        let zero_points = match &self.matrix.zero_points {
            &ZeroPoints::Shared(shared) => target.splat(shared),
            ZeroPoints::Bytes(bytes) => target.load_widened(&bytes[at]).i32_to_f32(),
            ZeroPoints::Floats(lines) => target.load(&lines[at]),
        };
        [stream(target, &self.matrix.scales[at]), zero_points]
    }
}

/// Loads a line of a matrix, and asks for the one a page ahead, since each is read only once.
#[inline(always)]
pub(crate) fn stream<T: Target>(target: T, line: &Line) -> T::Vector {
    const AHEAD: usize = 4096;

    prefetch_far(line.0.as_ptr().wrapping_add(AHEAD));
    target.load(line)
}
