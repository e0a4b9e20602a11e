//! Rows of a table whose codes are packed in blocks.

use std::sync::Arc;

use demitasse_kernels::{BlockMatrix, BlockShape};

use super::rows::gather_rows;
use crate::context::Context;
use crate::error::{Result, bail};
use crate::ops::matrix::{BlockFormat, CodeLayout};
use crate::ops::shape::Gather;
use crate::ops::{Kind, List, Operand, Operator};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// `Gather` along the first axis of a table, whose last axis is packed into bytes. Inputs: the
/// indices, and then the tensors of a [`BlockFormat`].
#[derive(Debug)]
pub(crate) struct GatherBlocks {
    pub bits: usize,
    pub block: usize,
}

impl GatherBlocks {
    /// The format of `codes` of this shape, and the type of the table that they stand for.
    pub(crate) fn format(&self, codes: &[usize]) -> Result<(BlockFormat, TensorType)> {
        let [ref outer @ .., _, row_bytes] = *codes else {
            bail!(Value, "the table has shape {codes:?}, but must have at least two axes");
        };
        let (outer, columns) = (&codes[..=outer.len()], row_bytes.saturating_mul(8 / self.bits));
        let shape = BlockShape {
            rows: outer.iter().product(),
            columns,
            bits: self.bits,
            block: self.block,
        };
        let table = TensorType::new(DType::F32, &[outer, &[columns]].concat());
        Ok((BlockFormat { shape, layout: CodeLayout::Rows(row_bytes) }, table))
    }
}

impl Operator for GatherBlocks {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (format, table) = self.format(inputs[1].shape)?;
        format.check(&inputs[1..])?;
        Gather { axis: 0 }.infer(&[(&table).into(), inputs[0]])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (format, table) = self.format(inputs[1].shape())?;
        let codes = format.read(&inputs[1..])?;
        decode(cx, &table, inputs[0], &mut outputs[0], |row, out| codes.decode_row(row, out))
    }

    fn kind(&self) -> Kind<'_> {
        Kind::GatherBlocks(self)
    }
}

/// The same from a constant table, which a layer may share. Its input is the indices.
#[derive(Debug)]
pub(crate) struct DecodeBlockRows {
    pub matrix: Arc<BlockMatrix>,
    pub table: TensorType,
}

impl Operator for DecodeBlockRows {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        Gather { axis: 0 }.infer(&[(&self.table).into(), inputs[0]])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        decode(cx, &self.table, inputs[0], &mut outputs[0], |row, out| {
            self.matrix.decode_row(row, out)
        })
    }

    fn kind(&self) -> Kind<'_> {
        Kind::DecodeBlockRows(self)
    }
}

/// `decode_row` writes a row along the table's last axis.
fn decode(
    cx: Context,
    table: &TensorType,
    indices: TensorView,
    out: &mut TensorViewMut,
    decode_row: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<()> {
    let (columns, len) = (table.shape[table.shape.len() - 1], table.shape[1..].iter().product());
    gather_rows(cx, [table.shape[0], len], indices, out.values(), |index, out| {
        decode_entry(index, columns, out, &decode_row);
    })
}

/// Writes the table's entry at `index` along its first axis. That is several of the rows, of `columns`
/// values each, that `decode_row` writes.
pub(super) fn decode_entry(
    index: usize,
    columns: usize,
    out: &mut [f32],
    decode_row: impl Fn(usize, &mut [f32]),
) {
    let rows = index * (out.len() / columns)..;
    out.chunks_mut(columns).zip(rows).for_each(|(out, row)| decode_row(row, out));
}
