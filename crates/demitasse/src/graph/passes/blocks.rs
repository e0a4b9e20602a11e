//! Packs the constant tensors of the operators that have their weights in blocks.

use std::sync::Arc;

use demitasse_kernels::{BlockMatrix, BlockShape, FilterShape, Isa};

use crate::error::{Error, Result};
use crate::graph::{Graph, Node, Value};
use crate::limits::Memory;
use crate::ops::List;
use crate::ops::embedding::{DecodeBlockRows, GatherBlocks};
use crate::ops::layers::{Geometry, Layer, MatMulBlocks, Weights};
use crate::ops::matrix::BlockCodes;
use crate::ops::shape::{Gather, ReshapeBy};
use crate::tensor::{Tensor, TensorView};

/// The matrices so far. A decoder's last layer often has the codes of its embedding, and shares them.
#[derive(Default)]
pub(super) struct SharedMatrices(Vec<Arc<BlockMatrix>>);

impl SharedMatrices {
    /// The layer that does the node's work, if its weights are constant.
    pub(super) fn product(
        &mut self,
        isa: Isa,
        graph: &mut Graph,
        node: &Node,
        op: &MatMulBlocks,
    ) -> Result<Option<Value>> {
        let Some(tensors) = constants(graph, node) else { return Ok(None) };
        let (BlockShape { rows, columns, .. }, mut memory) = (op.format.shape, graph.memory);
        let mut pack = || {
            op.format.check(&tensors.iter().map(|&tensor| tensor.into()).collect::<List<_>>())?;
            let (codes, shape) = (op.format.read(&tensors)?, FilterShape::dense(rows, columns));
            let Some((blocks, order)) = codes.arrangement() else {
                let row = |row, out: &mut [f32]| codes.decode_row(row, out);
                return Ok((Weights::floats(isa, &mut memory, shape, 0.0, &row)?, None));
            };
            let matrix = self.share(&mut memory, &codes, blocks, order.as_deref())?;
            let may_round = op.may_round || graph.rounds_activations;
            Ok((Weights::blocks(isa, (shape, 0.0), (matrix, codes.bound()), may_round), order))
        };
        let (weights, order) = pack().map_err(|error: Error| error.within(&node.origin))?;
        drop(tensors);
        graph.memory = memory;
        let mut input = node.inputs[0];
        if let Some(order) = order {
            // The gather would let rows of any greater length pass.
            let check = ReshapeBy::check(move |inputs| {
                Geometry::Dense.place(inputs[0].shape, FilterShape::dense(rows, columns)).map(drop)
            });
            let order =
                graph.add_constant(Tensor::vector(order.into_iter().map(|at| at as i64).collect()));
            input = graph.add(&node.origin, check, &[input])?;
            input = graph.add(&node.origin, Gather { axis: -1 }, &[input, order])?;
        }
        graph.add(&node.origin, Layer::new(Geometry::Dense, weights), &[input]).map(Some)
    }

    /// The lookup that does the node's work, if its table is constant.
    pub(super) fn lookup(
        &mut self,
        graph: &mut Graph,
        node: &Node,
        op: &GatherBlocks,
    ) -> Result<Option<Value>> {
        let Some(tensors) = constants(graph, node) else { return Ok(None) };
        let mut memory = graph.memory;
        let mut pack = || {
            let (format, table) = op.format(tensors[0].shape())?;
            format.check(&tensors.iter().map(|&tensor| tensor.into()).collect::<List<_>>())?;
            let matrix = self.share(&mut memory, &format.read(&tensors)?, format.shape, None)?;
            Ok(DecodeBlockRows { matrix, table })
        };
        let lookup = pack().map_err(|error: Error| error.within(&node.origin))?;
        drop(tensors);
        graph.memory = memory;
        graph.add(&node.origin, lookup, &node.inputs[..1]).map(Some)
    }

    fn share(
        &mut self,
        memory: &mut Memory,
        codes: &BlockCodes,
        shape: BlockShape,
        order: Option<&[usize]>,
    ) -> Result<Arc<BlockMatrix>> {
        memory.check(shape.bytes(), "packing the weights")?;
        let matrix = Arc::new(codes.to_matrix(shape, order));
        if let Some(known) = self.0.iter().find(|&known| *known == matrix) {
            return Ok(Arc::clone(known));
        }
        memory.add(matrix.bytes());
        self.0.push(Arc::clone(&matrix));
        Ok(matrix)
    }
}

/// The inputs after the first, if all are constant.
fn constants<'a>(graph: &'a Graph, node: &Node) -> Option<List<TensorView<'a>>> {
    node.inputs[1..].iter().map(|&input| graph.constant(input).map(Tensor::view)).collect()
}
