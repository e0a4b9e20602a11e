//! A caller's table, and how its rows are stored.

use demitasse_kernels::{RowFormat, Table};

use crate::error::{Result, bail, ensure};
use crate::ops::Operand;
use crate::tensor::{DType, TensorType, TensorView};

/// One of the tables of [`embedding_bags`](crate::embedding_bags). It is checked when it is used.
#[derive(Clone, Copy, Debug)]
pub struct EmbeddingTable<'a> {
    pub(super) rows: TensorView<'a>,
    pub(super) bits: Option<u32>,
    pub(super) padding_idx: Option<i64>,
}

impl<'a> EmbeddingTable<'a> {
    /// A table of float16, float32 or float64, with rows of any shape.
    pub fn new(rows: TensorView<'a>) -> Self {
        Self { rows, bits: None, padding_idx: None }
    }

    /// A 2-d table that [`quantize_rows`](crate::quantize_rows) or PyTorch has packed at 8, 4 or 2
    /// `bits`.
    pub fn packed(rows: TensorView<'a>, bits: u32) -> Self {
        Self { bits: Some(bits), ..Self::new(rows) }
    }

    /// Leaves `key` out of its bags, and out of their lengths in a mean. A negative one counts from
    /// the end.
    #[must_use]
    pub fn padding_idx(self, key: i64) -> Self {
        Self { padding_idx: Some(key), ..self }
    }

    pub(super) fn checked(&self) -> Result<Checked<'a>> {
        let (dtype, width) = row_type(self.rows.into(), self.bits)?;
        let rows = self.rows.shape()[0];
        let padding = match self.padding_idx {
            None => None,
            Some(key) => {
                let count = rows as i64;
                ensure!(
                    (-count..count).contains(&key),
                    Index,
                    "padding_idx is {key}, but the table has {rows} rows"
                );
                Some(key.rem_euclid(count) as usize)
            }
        };
        let format = match (self.bits, self.rows.dtype()) {
            (Some(bits), _) => RowFormat::Fused { bits: bits as usize },
            (None, DType::F16) => RowFormat::F16,
            (None, _) => RowFormat::F32,
        };
        let table = Table { bytes: self.rows.as_bytes(), format, padding };
        Ok(Checked { table, rows, width, dtype })
    }
}

/// A table that the kernels can read.
#[derive(Clone, Copy)]
pub(super) struct Checked<'a> {
    /// If `dtype` is float64, the bytes are too, whatever the format says.
    pub table: Table<'a>,
    pub rows: usize,
    /// The values in a row.
    pub width: usize,
    /// The type of the sums.
    pub dtype: DType,
}

/// The type of a table's sums, and the number of values in a row.
fn row_type(table: Operand, bits: Option<u32>) -> Result<(DType, usize)> {
    if let Some(bits) = bits {
        let width = packed_width(table, bits)?;
        return table.dims::<2>("the table").map(|_| (DType::F32, width));
    }
    ensure!(
        table.dtype != DType::U8,
        Type,
        "the table is uint8, but must be of floats unless the bits of its packed rows are given"
    );
    table.require_dtype("the table", &[DType::F16, DType::F32, DType::F64])?;
    ensure!(table.rank() > 0, Value, "the table has shape [], but must have an axis");
    let dtype = if table.dtype == DType::F64 { DType::F64 } else { DType::F32 };
    Ok((dtype, table.shape[1..].iter().product()))
}

/// The type of a table's rows once they are read.
pub(super) fn decoded_type(table: Operand, bits: Option<u32>) -> Result<TensorType> {
    let (dtype, width) = row_type(table, bits)?;
    let mut decoded = TensorType::new(dtype, table.shape);
    if bits.is_some() {
        decoded.shape[1] = width;
    }
    Ok(decoded)
}

pub(super) fn check_bits(bits: u32) -> Result<usize> {
    ensure!(matches!(bits, 8 | 4 | 2), Value, "bits is {bits}, but must be 8, 4 or 2");
    Ok(bits as usize)
}

/// The number of values in each packed row, which lies along the last axis.
pub(super) fn packed_width(table: Operand, bits: u32) -> Result<usize> {
    let bits = check_bits(bits)?;
    let (dtype, trailer) = (table.dtype, RowFormat::trailer_bytes(bits));
    ensure!(dtype == DType::U8, Type, "the table is {dtype}, but must be uint8 at {bits} bits");
    match table.shape.last() {
        Some(&bytes) if bytes > trailer => Ok((bytes - trailer).saturating_mul(8 / bits)),
        _ => bail!(
            Value,
            "the table has shape {:?}, but a row of {bits}-bit codes must be longer than the \
             {trailer} bytes of its scale and bias",
            table.shape
        ),
    }
}
