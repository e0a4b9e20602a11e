//! Rows of a table that stays quantized.

use std::sync::Arc;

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
        let (matrix, indices) = (&*self.matrix, inputs[0].to_integers("indices")?);
        check_indices(&indices, 0, matrix.rows, true)?;
        let rows = |first: usize| {
            indices[first..].iter().map(|index| index.rem_euclid(matrix.rows as i64) as usize)
        };
        let (cx, len) = (cx.sized_for(indices.len() * matrix.columns), matrix.columns);
        match self.table.dtype {
            DType::F32 => cx.for_each_share(outputs[0].values(), len, |first, out| {
                out.chunks_mut(len)
                    .zip(rows(first))
                    .for_each(|(out, row)| matrix.decode_row(row, out));
            }),
            _ => cx.for_each_share(outputs[0].as_bytes_mut(), len, |first, out| {
                for (out, row) in out.chunks_mut(len).zip(rows(first)) {
                    matrix.codes.read(row * len, 1, out, |out, code| *out = code as u8);
                }
            }),
        }
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::DecodeRows(self)
    }
}
