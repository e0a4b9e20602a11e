//! Some columns of a matrix. Layers that share an input are joined, so their readers each take a part.

use crate::error::{Result, ensure};
use crate::ops::Operand;
use crate::tensor::{DType, TensorView};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Columns {
    pub first: usize,
    pub len: usize,
}

impl Columns {
    /// The rows of a float32 matrix that has these columns.
    pub(super) fn check(self, name: &str, matrix: Operand) -> Result<usize> {
        matrix.require_dtype(name, &[DType::F32])?;
        let ([rows, columns], end) = (matrix.dims(name)?, self.first + self.len);
        ensure!(end <= columns, Value, "{name} has {columns} columns, but needs at least {end}");
        Ok(rows)
    }

    pub(super) fn of<'a>(self, matrix: TensorView<'a>, row: usize) -> &'a [f32] {
        &matrix.values()[row * matrix.shape()[1] + self.first..][..self.len]
    }
}
