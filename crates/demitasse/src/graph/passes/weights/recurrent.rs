//! Gives each recurrent layer the constant weights of its hidden state.

use std::ops::Range;
use std::sync::Arc;

use demitasse_kernels::FilterShape;

use super::layers::{Packer, Stored};
use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::limits::Memory;
use crate::ops::layers::Geometry;
use crate::ops::recurrent::Recurrent;
use crate::ops::{Kind, List};
use crate::tensor::{DType, Tensor};

/// Packs the weights that `find` knows. With `releases`, it frees those that nothing else reads.
pub(super) fn pack(
    graph: &mut Graph,
    packer: &mut Packer,
    releases: bool,
    find: impl Fn(&Graph, Value) -> Option<Stored>,
) -> Result<()> {
    if !graph.is_recurrent() {
        return Ok(());
    }
    graph.rewrite(|graph, node| {
        packer.cx.check_stop()?;
        let Kind::Recurrent(op) = node.op.kind() else { return Ok(List::new()) };
        let stored =
            find(graph, node.inputs[1]).filter(|_| graph.has_dtype(node.inputs[1], DType::F32));
        let packed = stored.map(|stored| with_weights(graph, packer, (node, op), &stored));
        let Some(op) = packed.transpose().map_err(|error| error.within(&node.origin))?.flatten()
        else {
            return Ok(List::new());
        };
        let mut inputs = node.inputs.clone();
        inputs[1] = graph.add_constant(Tensor::vector(Vec::<f32>::new()));
        let outputs = graph.add_node(&node.origin, Arc::new(op), &inputs, node.outputs.len())?;
        if releases {
            graph.release_inputs_except(node, outputs[0]);
        }
        Ok(outputs)
    })
}

fn with_weights(
    graph: &mut Graph,
    packer: &mut Packer,
    (node, op): (&Node, &Recurrent),
    stored: &Stored,
) -> Result<Option<Recurrent>> {
    let Some(shape) = graph.shape_of(node.inputs[1]) else { return Ok(None) };
    let known =
        Vec::from_iter(node.inputs.iter().map(|&input| graph.constant(input).map(Tensor::view)));
    let (isa, mut memory) = (packer.cx.isa, graph.memory);
    let span = op.span.or(packer.span_of(node));
    let make_layer = &mut |memory: &mut Memory, rows: Range<usize>| {
        let dense = (Geometry::Dense, FilterShape::dense(rows.len(), shape[1]));
        if rows.len() == shape[0] {
            return packer.layer_of(memory, stored, dense, span);
        }
        // Codes cannot be cut, but integer weights are found again in their floats.
        let mut part = Tensor::zeros_within(&mut { *memory }, DType::F32, &[rows.len(), shape[1]])?;
        for (row, out) in rows.zip(part.view_mut().values::<f32>().chunks_mut(shape[1])) {
            stored.row(row, out);
        }
        packer.layer_of(memory, &Stored::Floats(part), dense, span)
    };
    let row = |at, out: &mut [f32]| stored.row(at, out);
    let packed = op.with_weights((isa, &mut memory), (shape, &row), &known, make_layer)?;
    graph.memory = memory;
    Ok(packed)
}
