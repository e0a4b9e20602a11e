//! What the codes of a [`BlockMatrix`] stand for, in the form that integer kernels multiply.

use super::block_matrix::BlockMatrix;

/// A matrix's values as `(byte - zero_point) * unit`, with bytes that are not negative.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ByteValues {
    pub bits: usize,
    pub largest: u8,
    /// Each code's byte, unless that is the code.
    pub table: Option<[u8; 16]>,
    /// Beside each block's own.
    pub zero_point: f32,
    pub unit: f32,
}

impl ByteValues {
    /// A codebook is rounded to 256 levels, unless its entries are whole numbers that need no more.
    /// `None` for one that is too long to shuffle by, or is not finite.
    pub(crate) fn new(matrix: &BlockMatrix) -> Option<Self> {
        let bits = matrix.shape().bits;
        let Some(book) = matrix.codebook() else {
            let largest = u8::MAX >> (8 - bits);
            return Some(Self { bits, largest, table: None, zero_point: 0.0, unit: 1.0 });
        };
        let entries = matrix.table().filter(|_| book.iter().all(|entry| entry.is_finite()))?;
        // With zero among the levels, an entry of zero stays one.
        let least = entries.into_iter().fold(0.0, f32::min);
        let span = entries.into_iter().fold(0.0, f32::max) - least;
        let is_whole = span <= 255.0 && entries.iter().all(|entry| entry.fract() == 0.0);
        let unit =
            Some(if is_whole { 1.0 } else { span / 254.0 }).filter(|unit| unit.is_normal())?;
        let zero_point = (-least / unit).round();
        let table = entries.map(|entry| ((entry / unit).round() + zero_point) as u8);
        Some(Self { bits, largest: table.into_iter().max()?, table: Some(table), zero_point, unit })
    }
}
