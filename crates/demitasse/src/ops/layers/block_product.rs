//! A product with weights in blocks, as a file has it. Where those are constant, a `Layer` takes its place.

use demitasse_kernels::BlockShape;

use super::report::{Report, WhyFloat};
use super::{MatMul, MatMulTransposed};
use crate::context::Context;
use crate::error::Result;
use crate::limits::Memory;
use crate::ops::matrix::BlockFormat;
use crate::ops::{Kind, List, Operand, Operator};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Multiplies rows by a matrix that has a row for each filter. Inputs: those rows, and then the
/// format's tensors.
#[derive(Debug)]
pub(crate) struct MatMulBlocks {
    pub format: BlockFormat,
    /// Whether the file lets the input be rounded to 8 bits.
    pub may_round: bool,
}

impl Operator for MatMulBlocks {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        self.format.check(&inputs[1..])?;
        let BlockShape { rows, columns, .. } = self.format.shape;
        MatMul.infer(&[inputs[0], (&TensorType::new(DType::F32, &[columns, rows])).into()])
    }

    fn run(
        &self,
        mut cx: Context,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let (BlockShape { rows, columns, .. }, codes) =
            (self.format.shape, self.format.read(&inputs[1..])?);
        let mut weights = cx.zeros(DType::F32, &[rows, columns])?;
        cx.sized_for(4 * rows * columns).for_each_share(
            weights.view_mut().values(),
            columns,
            |first, out| {
                out.chunks_mut(columns)
                    .zip(first..)
                    .for_each(|(out, row)| codes.decode_row(row, out));
            },
        );
        MatMulTransposed([1, 0][..].into()).run(cx, &[inputs[0], weights.view()], outputs)
    }

    fn kind(&self) -> Kind<'_> {
        Kind::MatMulBlocks(self)
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        Some(Report {
            weight_bits: Some(self.format.shape.bits as u32),
            ..Report::float(WhyFloat::Variable)
        })
    }
}
