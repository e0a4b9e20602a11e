//! Several functions as one, whose intermediate results exist one tile at a time.

use std::borrow::Cow;
use std::sync::Arc;

use demitasse_kernels::Isa;

use super::broadcast::with_buffers;
use super::tile::Buffer;
use super::{Function, Tile, TileMut};
use crate::error::Result;
use crate::ops::{List, Operator, Role};
use crate::tensor::DType;

/// Runs the very loops that its functions would run alone, so it gives the same bits.
///
/// Its values are numbered: first the operands, then the result of each operation. The last is its own.
#[derive(Debug)]
pub(crate) struct Fused {
    operand_count: usize,
    operations: Vec<Operation>,
    buffer_count: usize,
    is_monotone: bool,
}

#[derive(Debug)]
struct Operation {
    op: Arc<dyn Operator>,
    reads: List<usize>,
    dtype: DType,
    /// Where the result is kept until its last use.
    buffer: usize,
}

impl Fused {
    /// Each operation is a pointwise operator that is not partial, the numbers of the values that it
    /// reads, and the type of its result.
    pub(crate) fn new(
        operand_count: usize,
        operations: impl IntoIterator<Item = (Arc<dyn Operator>, List<usize>, DType)>,
    ) -> Self {
        let operation = |(op, reads, dtype)| Operation { op, reads, dtype, buffer: 0 };
        let mut operations: Vec<Operation> = operations.into_iter().map(operation).collect();
        // Reusing buffers keeps a long chain in the first-level cache.
        let mut holds: Vec<usize> = Vec::new();
        for index in 0..operations.len() - 1 {
            let is_dead = |value| {
                operations[index..].iter().all(|operation| !operation.reads.contains(value))
            };
            let buffer = holds.iter().position(is_dead).unwrap_or(holds.len());
            holds.resize(holds.len().max(buffer + 1), 0);
            (holds[buffer], operations[index].buffer) = (operand_count + index, buffer);
        }
        Self { operand_count, operations, buffer_count: holds.len(), is_monotone: false }
    }

    /// The same function, of which the caller knows that it is monotone in its first operand.
    pub(crate) fn monotone(self) -> Self {
        Self { is_monotone: true, ..self }
    }

    /// The `len` elements of each value that `operation` reads.
    fn tiles<'a>(
        &self,
        operation: &Operation,
        operands: &[Tile<'a>],
        len: usize,
        buffer: impl Fn(usize) -> &'a Buffer,
    ) -> List<Tile<'a>> {
        let tile = |&value: &usize| match value.checked_sub(self.operand_count) {
            Some(index) => Tile::in_buffer(
                buffer(self.operations[index].buffer),
                self.operations[index].dtype,
                len,
            ),
            None => operands[value],
        };
        operation.reads.iter().map(tile).collect()
    }
}

impl Operation {
    fn function(&self) -> &dyn Function {
        match self.op.role() {
            Role::Pointwise(function) => function,
            _ => unreachable!("only pointwise operators are fused"),
        }
    }
}

impl Function for Fused {
    fn result_type(&self, operands: &[DType]) -> Result<DType> {
        let mut dtypes = operands.to_vec();
        for operation in &self.operations {
            let read: List<DType> = operation.reads.iter().map(|&value| dtypes[value]).collect();
            dtypes.push(operation.function().result_type(&read)?);
        }
        Ok(dtypes[dtypes.len() - 1])
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let len = out.len();
        let (last, earlier) = self.operations.split_last().expect("there is an operation");
        with_buffers(self.buffer_count, |buffers| {
            for operation in earlier {
                let (before, rest) = buffers.split_at_mut(operation.buffer);
                let (own, after) = rest.split_at_mut(1);
                let other = |index: usize| {
                    before.get(index).unwrap_or_else(|| &after[index - operation.buffer - 1])
                };
                let tiles = self.tiles(operation, operands, len, other);
                operation.function().apply(
                    isa,
                    &tiles,
                    TileMut::in_buffer(&mut own[0], operation.dtype, len),
                );
            }
            last.function().apply(
                isa,
                &self.tiles(last, operands, len, |index| &buffers[index]),
                out,
            );
        });
    }

    fn is_monotone_in(&self, operand: usize, _dtype: DType) -> bool {
        self.is_monotone && operand == 0
    }

    /// The names of the functions in order, such as `Mul+Add+Tanh`.
    fn contents(&self) -> Cow<'static, str> {
        self.operations
            .iter()
            .map(|operation| operation.op.description())
            .collect::<Vec<_>>()
            .join("+")
            .into()
    }
}
