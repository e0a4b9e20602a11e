//! Rows of a table that stays quantized.

use std::sync::Arc;

use demitasse_kernels::{QuantMatrix, Row, Scales, Scheme};

use crate::context::Context;
use crate::error::Result;
use crate::ops::shape::{Gather, check_indices};
use crate::ops::{Kind, List, Operand, Operator, SampleRule, exactly};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

/// `Gather` along the first axis of a table. It decodes only the rows that its input names.
#[derive(Clone, Debug)]
pub(crate) struct DecodeRows {
    /// The table's elements in order. Several of its rows may make one of the table's.
    pub(super) matrix: Arc<QuantMatrix>,
    /// The table's type. If it is uint8, the rows are left as codes.
    pub(super) table: TensorType,
}

impl DecodeRows {
    pub(crate) fn new(matrix: Arc<QuantMatrix>, shape: Shape) -> Self {
        Self { matrix, table: TensorType { dtype: DType::F32, shape } }
    }

    /// How many rows the table has.
    pub(crate) fn len(&self) -> usize {
        self.table.shape[0]
    }

    /// The same lookup of the codes themselves, and what each stands for, if that is the same everywhere
    /// and they fit bytes.
    pub(crate) fn as_codes(&self) -> Option<(Self, Vec<f32>)> {
        let scheme @ &Scheme { bits: ..=8, scales: Scales::Shared, .. } = self.matrix.scheme()
        else {
            return None;
        };
        let mut row = (self.matrix.blocks() == 1).then(|| self.matrix.new_row())?;
        self.matrix.read_row(0, &mut row);
        row.codes = (0..scheme.codebook().map_or(1 << scheme.bits, <[f32]>::len) as u16).collect();
        let mut values = vec![0.0; row.codes.len()];
        row.decode(&Scheme { block: usize::MAX, ..scheme.clone() }, &mut values);
        Some((
            Self { table: TensorType::new(DType::U8, &self.table.shape), ..self.clone() },
            values,
        ))
    }

    /// Writes a row of the table, by calling `write` with each row of the matrix that is part of it.
    pub(super) fn read<T>(
        &self,
        index: usize,
        room: &mut Row,
        out: &mut [T],
        write: impl Fn(&Row, &mut [T]),
    ) {
        let [_, columns] = self.matrix.shape();
        for (row, out) in (index * (out.len() / columns)..).zip(out.chunks_mut(columns)) {
            self.matrix.read_row(row, room);
            write(room, out);
        }
    }

    fn gather<T: Send>(
        &self,
        cx: Context,
        indices: &[i64],
        out: &mut [T],
        write: impl Fn(&Row, &mut [T]) + Sync,
    ) {
        let width = self.table.shape[1..].iter().product();
        cx.sized_for(out.len()).for_each_share(out, width, |first, out| {
            let mut room = self.matrix.new_row();
            for (out, index) in out.chunks_mut(width).zip(&indices[first..]) {
                self.read(index.rem_euclid(self.len() as i64) as usize, &mut room, out, &write);
            }
        });
    }
}

impl Operator for DecodeRows {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [indices] = exactly(inputs)?;
        Gather { axis: 0 }.infer(&[(&self.table).into(), indices])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (indices, out) = (inputs[0].to_integers("indices")?, &mut outputs[0]);
        check_indices(&indices, 0, self.len(), true)?;
        match self.table.dtype {
            DType::F32 => self.gather(cx, &indices, out.values(), |row, out| {
                row.decode(self.matrix.scheme(), out)
            }),
            _ => self.gather(cx, &indices, out.as_bytes_mut(), |row, out| {
                out.iter_mut().zip(&row.codes).for_each(|(out, &code)| *out = code as u8);
            }),
        }
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::DecodeRows(self)
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}
