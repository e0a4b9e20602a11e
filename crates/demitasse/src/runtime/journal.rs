//! Tensors that a run may update in place, with a record from which to undo that.

use crate::context::Context;
use crate::error::Result;
use crate::ops::{Operator, UpdatedRows};
use crate::tensor::{DType, Tensor, TensorView};

pub(super) struct Journal<'a> {
    /// One for each input of the plan.
    tensors: Vec<&'a mut Tensor>,
    entries: Vec<Entry>,
}

/// What some rows of a tensor held before an update.
pub(super) struct Entry {
    input: usize,
    rows: Vec<u64>,
    row_bytes: usize,
    saved: Tensor,
}

impl Entry {
    /// Saves what `op` is about to change of `inputs[0]`, which is the journal's tensor `input`.
    pub(super) fn before(
        mut cx: Context,
        op: &dyn Operator,
        inputs: &[TensorView],
        input: usize,
    ) -> Result<Self> {
        let UpdatedRows { numbers: rows, width } = op.updated_rows(cx, inputs)?;
        let (table, row_bytes) = (inputs[0].as_bytes(), width * inputs[0].dtype().size());
        let mut saved = cx.zeros(DType::U8, &[rows.len(), row_bytes])?;
        let mut view = saved.view_mut();
        for (&row, copy) in rows.iter().zip(view.as_bytes_mut().chunks_mut(row_bytes.max(1))) {
            copy.copy_from_slice(&table[row as usize * row_bytes..][..row_bytes]);
        }
        Ok(Self { input, rows, row_bytes, saved })
    }
}

impl<'a> Journal<'a> {
    pub(super) fn new(tensors: Vec<&'a mut Tensor>) -> Self {
        Self { tensors, entries: Vec::new() }
    }

    pub(super) fn tensor(&self, input: usize) -> &Tensor {
        self.tensors[input]
    }

    /// Takes out the tensor that `entry` is about, which must then be [put back](Self::put_back).
    pub(super) fn take(&mut self, entry: Entry) -> Tensor {
        let tensor = std::mem::replace(self.tensors[entry.input], Tensor::scalar(false));
        self.entries.push(entry);
        tensor
    }

    pub(super) fn put_back(&mut self, input: usize, tensor: Tensor) {
        *self.tensors[input] = tensor;
    }

    /// Gives every tensor the values that it had at the start.
    pub(super) fn undo(&mut self) {
        for Entry { input, rows, row_bytes, saved } in self.entries.drain(..).rev() {
            let mut table = self.tensors[input].view_mut();
            for (&row, copy) in rows.iter().zip(saved.as_bytes().chunks(row_bytes.max(1))) {
                table.as_bytes_mut()[row as usize * row_bytes..][..row_bytes].copy_from_slice(copy);
            }
        }
    }
}
