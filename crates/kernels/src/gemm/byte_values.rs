//! What the codes of a [`QuantMatrix`] stand for, in the form that integer kernels multiply.

use crate::quant::{Precision, QuantMatrix, Scales, Values};

/// A matrix's values as `(byte - zero_point) * unit`, with bytes that are not negative.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ByteValues {
    /// The width of a code.
    pub bits: usize,
    pub largest: u8,
    /// Each code's byte, unless that is the code.
    pub table: Option<[u8; 16]>,
    /// Beside each block's own, if [`Self::has_zero_points`].
    pub zero_point: f32,
    pub has_zero_points: bool,
    pub unit: f32,
    /// Whether blocks have offsets, in place of zero points.
    pub has_offsets: bool,
}

impl ByteValues {
    /// A codebook is rounded to 256 levels, unless its entries are whole numbers that need no more.
    /// `None` for floats, and for a codebook that is too long to shuffle by, or is not finite.
    pub(crate) fn new(matrix: &QuantMatrix) -> Option<Self> {
        let largest =
            u8::try_from(*matrix.codes_used().end()).ok().filter(|_| matrix.scheme().bits <= 8)?;
        let (bits, has_zero_points) =
            (matrix.scheme().bits, matches!(matrix.scheme().values, Values::ZeroPoints(_)));
        let codes = Self {
            bits,
            largest,
            table: None,
            zero_point: 0.0,
            has_zero_points,
            unit: 1.0,
            has_offsets: false,
        };
        let entries = match &matrix.scheme().values {
            Values::Codebook(entries) => entries,
            // A target may read the bytes as signed, which only a zero point can make up for.
            Values::Offsets => {
                return (largest < 128).then_some(Self { has_offsets: true, ..codes });
            }
            &Values::Centered(zero_point) => return Some(Self { zero_point, ..codes }),
            _ => return Some(codes),
        };
        if let Some((zero_point, unit)) = even_spacing(entries) {
            return Some(Self { zero_point, unit, ..codes });
        }
        let entries =
            entry_table(matrix).filter(|_| entries.iter().all(|entry| entry.is_finite()))?;
        // With zero among the levels, an entry of zero stays one.
        let least = entries.into_iter().fold(0.0, f32::min);
        let span = entries.into_iter().fold(0.0, f32::max) - least;
        let is_whole = span <= 255.0 && entries.iter().all(|entry| entry.fract() == 0.0);
        let unit =
            Some(if is_whole { 1.0 } else { span / 254.0 }).filter(|unit| unit.is_normal())?;
        let zero_point = (-least / unit).round();
        let table = entries.map(|entry| ((entry / unit).round() + zero_point) as u8);
        Some(Self {
            largest: table.into_iter().max()?,
            table: Some(table),
            zero_point,
            unit,
            ..codes
        })
    }

    /// Whether a `span` of the matrix, with its inner scales and its zero point, can be summed in integers.
    pub(crate) fn sums_in_integers(self, matrix: &QuantMatrix, span: usize) -> bool {
        let scheme = matrix.scheme();
        let Scales::TwoLevel { inner: Precision::U4 | Precision::U8 | Precision::I8, outer } =
            scheme.scales
        else {
            return false;
        };
        outer == span
            && scheme.block == inner_block(self.bits)
            && (2..=6).contains(&scheme.bits)
            && [self.unit, matrix.unit] == [1.0; 2]
            && (self.has_offsets || self.whole_zero_point().is_some())
    }

    /// The zero point, if all blocks have one that is a byte.
    pub(crate) fn whole_zero_point(self) -> Option<u8> {
        let is_shared = !self.has_offsets && !self.has_zero_points;
        Some(self.zero_point as u8).filter(|&byte| is_shared && f32::from(byte) == self.zero_point)
    }
}

/// The length of block that files use under an outer scale, for codes of so many `bits`. The two-level
/// kernel is compiled for no other.
pub(crate) const fn inner_block(bits: usize) -> usize {
    if matches!(bits, 4 | 5) { 32 } else { 16 }
}

/// The zero point and the unit of entries that are whole numbers 1 or 2 apart, and so need no lookup.
pub(crate) fn even_spacing(entries: &[f32]) -> Option<(f32, f32)> {
    let &[first, second, ..] = entries else { return None };
    let unit = second - first;
    let is_even = entries.windows(2).all(|pair| pair[1] - pair[0] == unit);
    (is_even && first.fract() == 0.0 && [1.0, 2.0].contains(&unit)).then(|| (-first / unit, unit))
}

/// What each code of up to four bits stands for, if that is the same in every block.
pub(crate) fn entry_table(matrix: &QuantMatrix) -> Option<[f32; 16]> {
    match (&matrix.scheme().values, matrix.scheme().bits) {
        (Values::Centered(zero_point), ..=4) => {
            Some(std::array::from_fn(|code| code as f32 - zero_point))
        }
        (Values::Codebook(entries), ..=4) => {
            Some(std::array::from_fn(|code| entries.get(code).copied().unwrap_or(0.0)))
        }
        _ => None,
    }
}
