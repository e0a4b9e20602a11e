//! Holds a matrix once, however many layers and lookups read it.

use std::sync::Arc;

use demitasse_kernels::{Order, QuantMatrix};

use crate::error::Result;
use crate::graph::{Graph, Value};
use crate::limits::Memory;
use crate::ops::quant::Unpacked;
use crate::ops::{Kind, List};
use crate::tensor::{Shape, Tensor};

/// The matrices of the layers so far. A decoder's last layer often has the weights of its embedding.
#[derive(Default)]
pub(super) struct SharedMatrices(Vec<Arc<QuantMatrix>>);

impl SharedMatrices {
    /// Counts a new matrix against `memory`.
    pub(super) fn for_layer(
        &mut self,
        memory: &mut Memory,
        matrix: QuantMatrix,
    ) -> Arc<QuantMatrix> {
        /// A file with many layers must not take a comparison for each pair.
        const RECENT: usize = 1024;

        if let Some(known) = self.0.iter().rev().take(RECENT).find(|known| ***known == matrix) {
            return Arc::clone(known);
        }
        memory.add(matrix.bytes());
        let matrix = Arc::new(matrix);
        self.0.push(Arc::clone(&matrix));
        matrix
    }

    /// A layer's matrix with the same weights, or else this one, which counts against `memory`.
    pub(super) fn for_table(&self, memory: &mut Memory, matrix: QuantMatrix) -> Arc<QuantMatrix> {
        let is_tied = |known: &&Arc<QuantMatrix>| {
            known.shape() == matrix.shape() && have_same_weights(known, &matrix)
        };
        if let Some(known) = self.0.iter().find(is_tied) {
            return Arc::clone(known);
        }
        memory.add(matrix.bytes());
        Arc::new(matrix)
    }
}

fn have_same_weights(a: &QuantMatrix, b: &QuantMatrix) -> bool {
    let ([rows, columns], mut decode_a, mut decode_b) = (a.shape(), a.decoder(), b.decoder());
    let (mut left, mut right) = (vec![0.0; columns], vec![0.0; columns]);
    (0..rows).all(|row| {
        decode_a(row, &mut left);
        decode_b(row, &mut right);
        bytemuck::cast_slice::<f32, u32>(&left) == bytemuck::cast_slice::<f32, u32>(&right)
    })
}

/// The shape of `weights` and their matrix, if they are packed in constant tensors. Those are then freed,
/// unless something else reads them.
pub(super) fn unpack(
    graph: &mut Graph,
    weights: Value,
    order: Order,
) -> Result<Option<(Shape, Unpacked)>> {
    let Some(node) = graph.producer(weights).cloned() else { return Ok(None) };
    let Kind::Unpack(op) = node.op.kind() else { return Ok(None) };
    let tensors = node.inputs.iter().map(|&input| graph.constant(input).map(Tensor::view));
    let (Some(tensors), Some(shape)) =
        (tensors.collect::<Option<List<_>>>(), graph.shape_of(weights))
    else {
        return Ok(None);
    };
    let unpacked =
        op.0.read(graph.memory, &tensors, order).map_err(|error| error.within(&node.origin))?;
    let shape = Shape::from_slice(shape);
    drop(tensors);
    graph.release_inputs(&node);
    Ok(Some((shape, unpacked)))
}
