//! The ways in which a table's rows are stored.

use crate::quant::{Numbers, Order, QuantMatrix, Scales, Values};

/// Rows of equal length, one after another.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    /// The rows. Each starts on a byte, and a byte's first code is in its lowest bits.
    pub bytes: &'a [u8],
    /// What the bytes stand for.
    pub format: RowFormat<'a>,
    /// A key that counts for nothing, even in the length of its bag.
    pub padding: Option<usize>,
}

/// What the bytes of a row stand for.
#[derive(Clone, Copy)]
pub enum RowFormat<'a> {
    /// Float32 values.
    F32,
    /// Float16 values.
    F16,
    /// Codes and then the row's scale and bias. A value is `code * scale + bias`.
    Fused {
        /// With 8, the scale and the bias are float32. With 4 or 2, they are float16.
        bits: usize,
    },
    /// Codes that stand for `(code - zero point) * scale`.
    Affine {
        /// 1, 2, 4 or 8.
        bits: usize,
        /// Whether the codes are signed bytes.
        is_signed: bool,
        /// The zero points.
        zero_points: ZeroPoints<'a>,
        /// The scales.
        scales: BlockScales<'a>,
    },
    /// Codes that stand for `entries[code] * scale`.
    Codebook {
        /// 1, 2, 4 or 8.
        bits: usize,
        /// One for each code that occurs.
        entries: &'a [f32],
        /// The scales.
        scales: BlockScales<'a>,
    },
    /// Rows that this function writes, given their keys. The table's bytes are not read.
    Computed(&'a (dyn Fn(usize, &mut [f32]) + Sync)),
}

/// Scales that are kept apart from the rows.
#[derive(Clone, Copy, Debug)]
pub struct BlockScales<'a> {
    /// One for each block of each row.
    pub values: &'a Numbers,
    /// From one row's to the next's. It is 0 if all rows share them.
    pub stride: usize,
    /// How many neighbours in a row share a scale. It divides the width, and fills whole bytes.
    pub block: usize,
}

/// What the codes of [affine](RowFormat::Affine) rows count from.
#[derive(Clone, Copy, Debug)]
pub enum ZeroPoints<'a> {
    /// One for the table.
    Shared(f32),
    /// One for each scale.
    Each(&'a Numbers),
}

impl<'a> Table<'a> {
    /// The rows of a matrix, where they are. `None` if the kernel cannot read them so.
    pub fn of(matrix: &'a QuantMatrix) -> Option<Self> {
        /// The kernel goes over a bag once for each block, which does not pay for shorter ones.
        const MIN_BLOCK: usize = 4;

        let (scheme, [_, columns], [scales, zero_points, ..]) =
            (matrix.scheme(), matrix.shape(), &matrix.lists);
        let (bits, block) = (scheme.bits, scheme.block);
        let is_plain = matrix.order() == Order::Rows
            && matrix.unit == 1.0
            && !matches!(scheme.scales, Scales::TwoLevel { .. })
            && bits.is_power_of_two()
            && (block * bits).is_multiple_of(8)
            && columns.is_multiple_of(block)
            && block >= MIN_BLOCK.min(columns);
        let scales = BlockScales { values: &scales.numbers, stride: scales.stride, block };
        let affine =
            |zero_points| RowFormat::Affine { bits, is_signed: false, zero_points, scales };
        let format = match &scheme.values {
            &Values::Centered(zero_point) => affine(ZeroPoints::Shared(zero_point)),
            Values::ZeroPoints(_) => affine(ZeroPoints::Each(&zero_points.numbers)),
            Values::Codebook(entries) if bits <= 8 => RowFormat::Codebook { bits, entries, scales },
            Values::F16 => RowFormat::F16,
            _ => return None,
        };
        is_plain.then(|| Self { bytes: matrix.code_bytes(), format, padding: None })
    }
}

impl RowFormat<'_> {
    /// The bytes that follow the codes in a [fused](Self::Fused) row.
    pub const fn trailer_bytes(bits: usize) -> usize {
        if bits == 8 { 8 } else { 4 }
    }

    /// The bytes in a row of `width` values.
    #[inline]
    pub(super) fn row_bytes(self, width: usize) -> usize {
        match self {
            Self::F32 => 4 * width,
            Self::F16 => 2 * width,
            Self::Fused { bits } => width * bits / 8 + Self::trailer_bytes(bits),
            Self::Affine { bits, .. } | Self::Codebook { bits, .. } => width * bits / 8,
            Self::Computed(_) => 0,
        }
    }
}
