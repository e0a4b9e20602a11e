//! A `Gather` from a compressed table and the sum or mean that follows it, as one lookup.

use std::sync::Arc;

use demitasse_kernels::{BlockMatrix, BlockScales, Keys, RowFormat, Table};

use super::block_rows::decode_entry;
use super::pool::Lookup;
use super::shares::Cells;
use super::table::Checked;
use crate::context::Context;
use crate::error::Result;
use crate::ops::keys::as_keys;
use crate::ops::matrix::{QuantizedMatrix, Values};
use crate::ops::shape::check_indices;
use crate::ops::{List, Operand, Operator, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

/// Where a [`PooledGather`] finds its rows, with the shape of the table that they stand for.
#[derive(Debug)]
pub(crate) enum CompressedRows {
    /// The second input is a float16 table.
    Halves,
    Codes(Arc<QuantizedMatrix>, Shape),
    Blocks(Arc<BlockMatrix>, Shape),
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
            CompressedRows::Halves => input(1),
            CompressedRows::Codes(_, shape) | CompressedRows::Blocks(_, shape) => shape,
        }
    }

    fn write_row(&self, key: usize, out: &mut [f32]) {
        match &self.rows {
            CompressedRows::Halves => unreachable!("the kernel reads float16"),
            CompressedRows::Codes(matrix, _) => matrix.decode_row(key, out),
            CompressedRows::Blocks(matrix, _) => {
                decode_entry(key, matrix.shape().columns, out, |row, out| {
                    matrix.decode_row(row, out)
                });
            }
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

        let (mut entries, write_row) =
            ([0.0; 256], |key, out: &mut [f32]| self.write_row(key, out));
        let in_place = match &self.rows {
            CompressedRows::Halves => Some((inputs[1].as_bytes(), RowFormat::F16)),
            CompressedRows::Codes(matrix, _) => {
                row_format(matrix, &mut entries).map(|format| (matrix.codes.bytes(), format))
            }
            CompressedRows::Blocks(..) => None,
        };
        let (bytes, format) = in_place.unwrap_or((&[], RowFormat::Computed(&write_row)));
        let table = Table { bytes, format, padding: None };
        let tables = &[Checked { table, rows, width, dtype: DType::F32 }];
        let cells = Cells { tables, offsets: &offsets };
        Lookup { cells, keys, weights: None, mean: self.mean }.pool(cx, out);
        Ok(())
    }
}

/// How the kernel can read a matrix's codes where they are, if it can. `room` takes any codebook.
fn row_format<'a>(matrix: &'a QuantizedMatrix, room: &'a mut [f32; 256]) -> Option<RowFormat<'a>> {
    /// The kernel goes over a bag once for each block, which does not pay for shorter ones.
    const MIN_BLOCK: usize = 4;

    let (bits, block) = (matrix.codes.bits() as usize, matrix.block);
    if !(block * bits).is_multiple_of(8) || block < MIN_BLOCK.min(matrix.columns) {
        return None;
    }
    let scales = BlockScales { values: &matrix.scales, block };
    match (&matrix.values, bits) {
        (&Values::Affine { is_signed, ref zero_points }, 8) => {
            Some(RowFormat::Affine { is_signed, zero_points, scales })
        }
        (Values::Codebook(entries), ..=8) => {
            room.iter_mut().zip(entries).for_each(|(room, &entry)| *room = entry);
            Some(RowFormat::Codebook { bits, entries: room, scales })
        }
        _ => None,
    }
}
