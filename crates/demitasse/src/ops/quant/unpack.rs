//! Weights that a file packs into tensors of codes, scales and zero points.

use std::fmt::Debug;

use demitasse_kernels::{Order, QuantMatrix};

use crate::context::Context;
use crate::error::Result;
use crate::limits::Memory;
use crate::ops::{Kind, List, Operand, Operator, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

/// One way to hold a matrix of codes in some tensors.
pub(crate) trait WeightFormat: Debug + Send + Sync {
    /// Checks the tensors, and gives the shape of their weights. The last axis has the matrix's columns.
    fn shape(&self, tensors: &[Operand]) -> Result<Shape>;

    /// Takes tensors that have passed that check. The matrix must fit in `memory`.
    fn read(&self, memory: Memory, tensors: &[TensorView], order: Order) -> Result<Unpacked>;
}

pub(crate) struct Unpacked {
    pub matrix: QuantMatrix,
    /// Maps each column of the matrix to its column in the weights, if a block's columns were not neighbours.
    pub columns: Option<Vec<usize>>,
}

/// Gives the weights that its inputs hold, as floats. It is never folded: if those are constant, the layer
/// or the lookup that reads it takes the matrix instead.
#[derive(Debug)]
pub(crate) struct Unpack(pub Box<dyn WeightFormat>);

impl Operator for Unpack {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        single(TensorType { dtype: DType::F32, shape: self.0.shape(inputs)? })
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let Unpacked { matrix, columns } = self.0.read(cx.memory, inputs, Order::Rows)?;
        let (out, [_, len]) = (outputs[0].values::<f32>(), matrix.shape());
        cx.sized_for(out.len()).for_each_share(out, len, |first, out| {
            let (mut decode, mut sorted) = (matrix.decoder(), vec![0.0; len]);
            for (row, out) in (first..).zip(out.chunks_mut(len)) {
                let Some(columns) = &columns else {
                    decode(row, out);
                    continue;
                };
                decode(row, &mut sorted);
                columns.iter().zip(&sorted).for_each(|(&column, &weight)| out[column] = weight);
            }
        });
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Unpack(self)
    }
}
