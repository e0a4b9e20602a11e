//! A matrix of codes, with what it takes to decode them.

use std::ops::Range;

use demitasse_kernels::{BlockMatrix, BlockShape, CodeValues, Isa, ROUNDER};

use super::PackedBits;
use crate::ops::levels::{find_step, whole_multiple};

/// Each element is its code's value times its block's scale. A layer has a row for each filter.
#[derive(Clone, Debug)]
pub(crate) struct QuantizedMatrix {
    pub rows: usize,
    pub columns: usize,
    /// Row by row.
    pub codes: PackedBits,
    /// How many neighbours in a row share a scale and a zero point. It divides `columns`.
    pub block: usize,
    /// One for each block of each row, or of the first row if all rows are alike.
    pub scales: Vec<f32>,
    pub values: Values,
}

/// What the codes stand for.
#[derive(Clone, Debug)]
pub(crate) enum Values {
    /// A code of up to 8 bits, less its block's zero point. Those are laid out as the scales are.
    Affine { is_signed: bool, zero_points: Vec<i16> },
    /// An entry of this list.
    Codebook(Vec<f32>),
}

impl QuantizedMatrix {
    /// The largest magnitude of a whole value: that of a byte less a zero point.
    pub(super) const MAX_WHOLE: usize = 255;

    /// Blocks must be a multiple of this for a kernel to sum them.
    pub(super) const MIN_BLOCK: usize = 16;

    /// A scale for each row, times 1 where `is_positive(row, column)` and otherwise -1.
    pub(crate) fn bipolar(
        scales: Vec<f32>,
        columns: usize,
        is_positive: impl Fn(usize, usize) -> bool,
    ) -> Self {
        let rows = scales.len();
        let codes = PackedBits::from_rows(1, [rows, columns], |row, out| {
            out.iter_mut().enumerate().for_each(|(at, out)| *out = is_positive(row, at).into());
        });
        Self {
            rows,
            columns,
            codes,
            block: columns,
            scales,
            values: Values::Codebook(vec![-1.0, 1.0]),
        }
    }

    /// The blocks in a row.
    pub(crate) fn blocks(&self) -> usize {
        self.columns.checked_div(self.block).unwrap_or(1)
    }

    pub(crate) fn has_codebook(&self) -> bool {
        matches!(self.values, Values::Codebook(_))
    }

    pub(crate) fn scale(&self, row: usize, block: usize) -> f32 {
        self.scales[(row * self.blocks() + block) % self.scales.len()]
    }

    /// The memory that the matrix holds.
    pub(crate) fn bytes(&self) -> usize {
        let values = match &self.values {
            Values::Affine { zero_points, .. } => size_of_val(&zero_points[..]),
            Values::Codebook(entries) => size_of_val(&entries[..]),
        };
        self.codes.bytes().len() + size_of_val(&self.scales[..]) + values
    }

    /// No element has a larger magnitude. It is NaN if one may be.
    pub(crate) fn bound(&self) -> f32 {
        let largest = match &self.values {
            Values::Affine { .. } => Self::MAX_WHOLE as f32,
            Values::Codebook(entries) => largest_magnitude(entries),
        };
        largest * largest_magnitude(&self.scales)
    }

    pub(crate) fn decode_row(&self, row: usize, out: &mut [f32]) {
        self.map_row(row, out, |value, scale| value * scale);
    }

    /// A row before its scales, if the matrix [is whole](Self::into_whole).
    pub(crate) fn whole_row(&self, row: usize, out: &mut [i16]) {
        self.map_row(row, out, |value, _| (value + ROUNDER).to_bits() as i16);
    }

    /// What each code stands for, if that is the same everywhere and the codes fit a byte.
    pub(crate) fn shared_values(&self) -> Option<Vec<f32>> {
        let (&[scale], ..=8) = (&self.scales[..], self.codes.bits()) else { return None };
        Some(match &self.values {
            Values::Codebook(entries) => entries.iter().map(|entry| entry * scale).collect(),
            &Values::Affine { is_signed, ref zero_points } => (0..1 << self.codes.bits())
                .map(|code| affine(code, is_signed, zero_points[0]) * scale)
                .collect(),
        })
    }

    /// The same matrix with values that are whole numbers, if a kernel could sum those. Each tap of a
    /// filter has so many `channels`. A block's values then span no more than a byte.
    pub(crate) fn into_whole(mut self, isa: Isa, channels: usize) -> Option<Self> {
        let has_even_blocks =
            self.block.is_multiple_of(Self::MIN_BLOCK) && channels.is_multiple_of(self.block);
        if self.blocks() > 1 && !has_even_blocks {
            return None;
        }
        if let Values::Codebook(entries) = &mut self.values {
            let step = find_step(isa, entries, i8::MIN.unsigned_abs().into())?;
            entries.iter_mut().for_each(|entry| *entry = whole_multiple(*entry, step));
            if entries.contains(&-128.0) && entries.contains(&128.0) {
                return None;
            }
            self.scales.iter_mut().for_each(|scale| *scale *= step);
        }
        self.bound().is_finite().then_some(self)
    }

    /// Each whole value that occurs, from the least.
    pub(crate) fn whole_values(&self) -> Vec<i16> {
        let (mut row, mut used) = (vec![0; self.columns], WholeSet::new());
        for index in 0..self.rows {
            self.whole_row(index, &mut row);
            used.extend(&row);
        }
        used.values()
    }

    /// Some columns out of each run of `period`, if a row is one block.
    pub(crate) fn select_columns(&self, period: usize, kept: Range<usize>) -> Option<Self> {
        let columns = (self.blocks() == 1).then(|| self.columns / period * kept.len())?;
        let codes = PackedBits::from_rows(self.codes.bits(), [self.rows, columns], |row, out| {
            for (run, out) in out.chunks_mut(kept.len()).enumerate() {
                let first = row * self.columns + run * period + kept.start;
                self.codes.read(first, 1, out, |out, code| *out = code);
            }
        });
        Some(Self { columns, codes, block: columns, ..self.clone() })
    }

    /// The same matrix with codes of 4 or 2 bits, if they are bytes that span no more than that.
    pub(crate) fn narrowed(self) -> Self {
        let (&Values::Affine { is_signed, ref zero_points }, 8) = (&self.values, self.codes.bits())
        else {
            return self;
        };
        // With its top bit flipped, a signed byte is 128 more as an unsigned one.
        let flip = if is_signed { 0x80 } else { 0 };
        let bytes = &self.codes.bytes()[..self.rows * self.columns];
        let (least, most) = bytes.iter().fold((u8::MAX, 0), |(least, most), byte| {
            (least.min(byte ^ flip), most.max(byte ^ flip))
        });
        let Some(bits) = [2, 4].into_iter().find(|bits| (most - least) >> bits == 0) else {
            return self;
        };
        let codes = PackedBits::from_rows(bits, [self.rows, self.columns], |row, out| {
            let bytes = &bytes[row * self.columns..];
            out.iter_mut().zip(bytes).for_each(|(out, byte)| *out = ((byte ^ flip) - least).into());
        });
        let moved = |zero_point: &i16| zero_point + i16::from(flip) - i16::from(least);
        let values = Values::Affine {
            is_signed: false,
            zero_points: zero_points.iter().map(moved).collect(),
        };
        Self { codes, values, ..self }
    }

    /// The shape of [`Self::to_blocks`], if a kernel can decode these codes.
    pub(crate) fn block_shape(&self) -> Option<BlockShape> {
        let Self { rows, columns, block, .. } = *self;
        let bits = self.codes.bits().max(2) as usize;
        Some(BlockShape { rows, columns, bits, block }).filter(|shape| shape.is_valid())
    }

    /// Takes the [`Self::block_shape`].
    pub(crate) fn to_blocks(&self, shape: BlockShape) -> BlockMatrix {
        let flip =
            if matches!(self.values, Values::Affine { is_signed: true, .. }) { 0x80 } else { 0 };
        let (row_bits, blocks) = (self.columns * self.codes.bits() as usize, self.blocks());
        let codes = |row: usize, out: &mut [u8]| {
            if row_bits == 8 * out.len() {
                let bytes = &self.codes.bytes()[row * out.len()..];
                return out.iter_mut().zip(bytes).for_each(|(out, byte)| *out = byte ^ flip);
            }
            out.fill(0);
            let mut at = 0;
            self.codes.read(row * self.columns, 1, &mut vec![(); self.columns], |(), code| {
                out[at / 8] |= (code as u8) << (at % 8);
                at += shape.bits;
            });
        };
        let scale = |row, block| self.scale(row, block);
        match &self.values {
            // Arithmetic is quicker than a lookup in a long list.
            Values::Codebook(entries)
                if shape.bits == 8 && entries.windows(2).all(|pair| pair[1] - pair[0] == 1.0) =>
            {
                BlockMatrix::new(shape, &codes, &scale, CodeValues::Even(&|_, _| -entries[0]))
            }
            Values::Codebook(entries) => {
                BlockMatrix::new(shape, &codes, &scale, CodeValues::Codebook(entries))
            }
            Values::Affine { zero_points, .. } => {
                let zero_point = |row: usize, block: usize| {
                    f32::from(zero_points[(row * blocks + block) % zero_points.len()])
                        + f32::from(flip)
                };
                BlockMatrix::new(shape, &codes, &scale, CodeValues::Even(&zero_point))
            }
        }
    }

    /// Writes a function of each element's value and its scale.
    #[inline(always)]
    fn map_row<T>(&self, row: usize, out: &mut [T], function: impl Fn(f32, f32) -> T) {
        for (block, out) in (row * self.blocks()..).zip(out.chunks_mut(self.block.max(1))) {
            let (first, scale) = (block * self.block, self.scales[block % self.scales.len()]);
            match &self.values {
                &Values::Affine { is_signed, ref zero_points } => {
                    let zero_point = zero_points[block % zero_points.len()];
                    self.codes.read(first, 1, out, |out, code| {
                        *out = function(affine(code, is_signed, zero_point), scale)
                    });
                }
                Values::Codebook(entries) => {
                    self.codes.read(first, 1, out, |out, code| {
                        *out = function(entries[usize::from(code)], scale)
                    });
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn affine(code: u16, is_signed: bool, zero_point: i16) -> f32 {
    f32::from(if is_signed { i16::from(code as i8) } else { code as i16 } - zero_point)
}

/// The bits of magnitudes are ordered as they are, with NaN on top.
pub(crate) fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)))
}

/// A set of whole values.
pub(crate) struct WholeSet([bool; Self::SIZE]);

impl WholeSet {
    pub(super) const SIZE: usize = 2 * (QuantizedMatrix::MAX_WHOLE + 1);

    /// A value's own place in an array of [`Self::SIZE`].
    pub(super) fn slot(value: i16) -> usize {
        value as usize % Self::SIZE
    }

    pub(crate) fn new() -> Self {
        Self([false; Self::SIZE])
    }

    pub(crate) fn extend(&mut self, values: &[i16]) {
        values.iter().for_each(|&value| self.0[Self::slot(value)] = true);
    }

    /// From the least.
    pub(crate) fn values(&self) -> Vec<i16> {
        let most = QuantizedMatrix::MAX_WHOLE as i16;
        (-most..=most).filter(|&value| self.0[Self::slot(value)]).collect()
    }
}
