//! A `Gather` from a compressed table and the sum or mean that follows it, as one lookup.

use demitasse_kernels::{BlockScales, Keys, Numbers, RowFormat, Table, ZeroPoints};

use super::pool::Lookup;
use super::rows::DecodeRows;
use super::shares::Cells;
use super::table::Checked;
use crate::context::Context;
use crate::error::Result;
use crate::ops::keys::as_keys;
use crate::ops::shape::check_indices;
use crate::ops::{List, Operand, Operator, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Where a [`PooledGather`] finds its rows.
#[derive(Debug)]
pub(crate) enum CompressedRows {
    /// The second input is a float16 table.
    Halves,
    /// The second input is a table of bytes, which has one scale and one zero point.
    Bytes {
        scale: Numbers,
        zero_point: f32,
    },
    Codes(DecodeRows),
}

/// The first input is the indices. Negative ones count from the end.
#[derive(Debug)]
pub(crate) struct PooledGather {
    pub rows: CompressedRows,
    /// How many of the last axes of the indices make a bag.
    pub bag_axes: usize,
    /// Whether those axes stay, with size 1.
    pub keeps_axes: bool,
    pub mean: bool,
}

impl PooledGather {
    /// `input` gives the shape of an input.
    fn table_shape<'a>(&'a self, input: impl FnOnce(usize) -> &'a [usize]) -> &'a [usize] {
        match &self.rows {
            CompressedRows::Halves | CompressedRows::Bytes { .. } => input(1),
            CompressedRows::Codes(lookup) => &lookup.table.shape,
        }
    }
}

impl Operator for PooledGather {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (indices, table) = (inputs[0].shape, self.table_shape(|index| inputs[index].shape));
        let kept = vec![1; if self.keeps_axes { self.bag_axes } else { 0 }];
        let shape = [&indices[..indices.len() - self.bag_axes], &kept, &table[1..]].concat();
        single(TensorType::new(DType::F32, &shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (indices, out) = (inputs[0], &mut outputs[0]);
        let shape = self.table_shape(|index| inputs[index].shape());
        let (rows, width) = (shape[0], shape[1..].iter().product());
        let (mut keys, mut wrapped) = (as_keys(indices), Vec::new());
        if keys.first_outside(cx.isa, rows).is_some() {
            wrapped.extend(indices.to_integers("indices")?);
            check_indices(&wrapped, 0, rows, true)?;
            wrapped.iter_mut().for_each(|index| *index = index.rem_euclid(rows as i64));
            keys = Keys::I64(&wrapped);
        }
        if indices.is_empty() || width == 0 {
            // As for a reduction, the mean of nothing is 0 / 0.
            out.values().fill(if self.mean { f32::NAN } else { 0.0 });
            return Ok(());
        }
        let bags = out.view().len() / width;
        let length = indices.len() / bags;
        let offsets: Vec<usize> = (0..=bags).map(|bag| bag * length).collect();

        let borrowed = |format| Table { bytes: inputs[1].as_bytes(), format, padding: None };
        let decode;
        let table = match &self.rows {
            CompressedRows::Halves => borrowed(RowFormat::F16),
            CompressedRows::Bytes { scale, zero_point } => borrowed(RowFormat::Affine {
                bits: 8,
                is_signed: inputs[1].dtype() == DType::I8,
                zero_points: ZeroPoints::Shared(*zero_point),
                scales: BlockScales { values: scale, stride: 0, block: width },
            }),
            CompressedRows::Codes(lookup @ DecodeRows { matrix, .. }) => {
                decode = |key, out: &mut [f32]| {
                    lookup.read(key, &mut matrix.new_row(), out, |row, out| {
                        row.decode(matrix.scheme(), out)
                    });
                };
                let computed =
                    Table { bytes: &[], format: RowFormat::Computed(&decode), padding: None };
                Table::of(matrix).filter(|_| matrix.shape() == [rows, width]).unwrap_or(computed)
            }
        };
        let tables = &[Checked { table, rows, width, dtype: DType::F32 }];
        let cells = Cells { tables, offsets: &offsets };
        Lookup { cells, keys, weights: None, mean: self.mean }.pool(cx, out);
        Ok(())
    }
}
