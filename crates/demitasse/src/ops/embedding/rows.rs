//! Rows of a table that stays quantized.

use std::sync::Arc;

use super::pooled_gather::CompressedRows;
use crate::context::Context;
use crate::error::Result;
use crate::ops::matrix::QuantizedMatrix;
use crate::ops::shape::{Gather, check_indices};
use crate::ops::{Kind, List, Operand, Operator, exactly};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

/// `Gather` along the first axis of a table. It decodes only the rows that its input names.
#[derive(Clone, Debug)]
pub(crate) struct DecodeRows {
    matrix: Arc<QuantizedMatrix>,
    /// The table's type. If it is uint8, the rows are left as codes.
    table: TensorType,
}

impl DecodeRows {
    pub(crate) fn new(matrix: QuantizedMatrix, shape: Shape) -> Self {
        Self { matrix: Arc::new(matrix), table: TensorType { dtype: DType::F32, shape } }
    }

    pub(crate) fn rows(&self) -> CompressedRows {
        CompressedRows::Codes(Arc::clone(&self.matrix), self.table.shape.clone())
    }

    /// The same lookup of the codes themselves, and what each stands for, if that is the same in all rows.
    pub(crate) fn as_codes(&self) -> Option<(Self, Vec<f32>)> {
        let table = TensorType::new(DType::U8, &self.table.shape);
        Some((Self { table, ..self.clone() }, self.matrix.shared_values()?))
    }
}

impl Operator for DecodeRows {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [indices] = exactly(inputs)?;
        Gather { axis: 0 }.infer(&[(&self.table).into(), indices])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (matrix, out) = (&*self.matrix, &mut outputs[0]);
        let shape = [matrix.rows, matrix.columns];
        match self.table.dtype {
            DType::F32 => gather_rows(cx, shape, inputs[0], out.values(), |row, out| {
                matrix.decode_row(row, out)
            }),
            _ => gather_rows(cx, shape, inputs[0], out.as_bytes_mut(), |row, out| {
                matrix.codes.read(row * matrix.columns, 1, out, |out, code| *out = code as u8);
            }),
        }
    }

    fn kind(&self) -> Kind<'_> {
        Kind::DecodeRows(self)
    }
}

/// Calls `write` with the row that each of the `indices` names, and its place in `out`.
pub(super) fn gather_rows<T: Send>(
    cx: Context,
    [rows, len]: [usize; 2],
    indices: TensorView,
    out: &mut [T],
    write: impl Fn(usize, &mut [T]) + Sync,
) -> Result<()> {
    let indices = indices.to_integers("indices")?;
    check_indices(&indices, 0, rows, true)?;
    cx.sized_for(out.len()).for_each_share(out, len, |first, out| {
        for (out, index) in out.chunks_mut(len).zip(&indices[first..]) {
            write(index.rem_euclid(rows as i64) as usize, out);
        }
    });
    Ok(())
}
