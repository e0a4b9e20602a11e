//! A `Gather` from a table and the sum or mean that follows it, as one lookup.

use demitasse_kernels::{BlockScales, Keys, Numbers, RowFormat, Table, ZeroPoints};

use super::pool::Lookup;
use super::rows::DecodeRows;
use super::shares::Cells;
use super::slices;
use super::table::Checked;
use crate::context::Context;
use crate::error::Result;
use crate::ops::keys::as_keys;
use crate::ops::shape::check_indices;
use crate::ops::{List, Operand, Operator, SampleRule, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Where a [`PooledGather`] finds its rows.
#[derive(Debug)]
pub(crate) enum RowSource {
    /// The second input is a float32 table.
    Floats,
    /// The second input is a float16 table.
    Halves,
    /// The second input is a table of bytes, which has one scale and one zero point.
    Bytes {
        scale: Numbers,
        zero_point: f32,
    },
    Codes(DecodeRows),
}

/// Which indices make a bag.
#[derive(Debug)]
pub(crate) enum Bagging {
    /// Those along the last `count` axes, which may be kept with size 1.
    Axes { count: usize, are_kept: bool },
    /// The indices are a list, and the last inputs are bounds as for [`SumSlices`](super::SumSlices).
    Slices,
}

/// Inputs: the indices, of which negative ones count from the end, then any table, weights and bounds.
#[derive(Debug)]
pub(crate) struct PooledGather {
    pub rows: RowSource,
    pub bagging: Bagging,
    pub mean: bool,
    /// Whether a sum has a weight for each index.
    pub is_weighted: bool,
}

impl PooledGather {
    /// `input` gives the shape of an input.
    fn table_shape<'a>(&'a self, input: impl FnOnce(usize) -> &'a [usize]) -> &'a [usize] {
        match &self.rows {
            RowSource::Floats | RowSource::Halves | RowSource::Bytes { .. } => input(1),
            RowSource::Codes(lookup) => &lookup.table.shape,
        }
    }
}

impl Operator for PooledGather {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (indices, table) = (inputs[0].shape, self.table_shape(|index| inputs[index].shape));
        let shape = match self.bagging {
            Bagging::Axes { count, are_kept } => {
                let kept = vec![1; if are_kept { count } else { 0 }];
                [&indices[..indices.len() - count], &kept, &table[1..]].concat()
            }
            Bagging::Slices => [&[slices::count_bags(inputs)?], &table[1..]].concat(),
        };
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
        let offsets = match self.bagging {
            Bagging::Slices => slices::offsets(inputs, out.shape()[0], indices.len())?,
            Bagging::Axes { .. } if indices.is_empty() || width == 0 => {
                // As for a reduction, the mean of nothing is 0 / 0.
                out.values().fill(if self.mean { f32::NAN } else { 0.0 });
                return Ok(());
            }
            Bagging::Axes { .. } => {
                let bags = out.view().len() / width;
                (0..=bags).map(|bag| bag * (indices.len() / bags)).collect()
            }
        };
        let borrowed = |format| Table { bytes: inputs[1].as_bytes(), format, padding: None };
        let decode;
        let table = match &self.rows {
            RowSource::Floats => borrowed(RowFormat::F32),
            RowSource::Halves => borrowed(RowFormat::F16),
            RowSource::Bytes { scale, zero_point } => borrowed(RowFormat::Affine {
                bits: 8,
                is_signed: inputs[1].dtype() == DType::I8,
                zero_points: ZeroPoints::Shared(*zero_point),
                scales: BlockScales { values: scale, stride: 0, block: width },
            }),
            RowSource::Codes(lookup @ DecodeRows { matrix, .. }) => {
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
        let has_table = !matches!(self.rows, RowSource::Codes(_));
        let weights = self.is_weighted.then(|| inputs[1 + usize::from(has_table)]);
        Lookup { cells, keys, weights, mean: self.mean }.pool(cx, out);
        Ok(())
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        let has_rows =
            matches!(self.bagging, Bagging::Axes { count, .. } if count < inputs[0].rank());
        SampleRule::First.when(has_rows && !self.is_weighted)
    }
}
