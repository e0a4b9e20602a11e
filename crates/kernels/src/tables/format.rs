//! The ways in which a table's rows are stored.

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
    /// A byte for each value, which is `(code - zero point) * scale`.
    Affine {
        /// Whether the bytes are signed.
        is_signed: bool,
        /// One for each scale.
        zero_points: &'a [i16],
        /// The scales.
        scales: BlockScales<'a>,
    },
    /// Codes that stand for `entries[code] * scale`.
    Codebook {
        /// 1, 2, 4 or 8.
        bits: usize,
        /// Only those that a code can reach are read.
        entries: &'a [f32; 256],
        /// The scales.
        scales: BlockScales<'a>,
    },
    /// Rows that this function writes, given their keys. The table's bytes are not read.
    Computed(&'a (dyn Fn(usize, &mut [f32]) + Sync)),
}

/// Scales that are kept apart from the rows.
#[derive(Clone, Copy, Debug)]
pub struct BlockScales<'a> {
    /// One for each block of each row, or of the first row if all rows are alike.
    pub values: &'a [f32],
    /// How many neighbours in a row share a scale. It divides the width, and fills whole bytes.
    pub block: usize,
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
            Self::Affine { .. } => width,
            Self::Codebook { bits, .. } => width * bits / 8,
            Self::Computed(_) => 0,
        }
    }
}
