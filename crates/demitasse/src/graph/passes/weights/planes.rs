//! Codes that a file packs as several parts, since no byte holds a whole number of them.

use crate::graph::{Graph, Node, Value};
use crate::limits::Memory;
use crate::ops::{Kind, Role};
use crate::tensor::{DType, Tensor};

/// A part goes through a lookup, two reshapes and a slice, and then at most two sums.
const MAX_DEPTH: usize = 8;

/// The codes as bytes, if `indices` is a sum of lookups by constant bytes, and has at most 256 values.
pub(super) fn joined(memory: Memory, graph: &Graph, indices: Value) -> Option<Tensor> {
    let (Kind::Add, shape) = (graph.source(indices).0, graph.shape_of(indices)?) else {
        return None;
    };
    let mut parts = Vec::new();
    list_parts(graph, indices, MAX_DEPTH, &mut parts)?;
    let greatest: i64 = parts
        .iter()
        .map(|(table, _)| table.as_slice::<i32>().ok()?.iter().max().copied().map(i64::from))
        .sum::<Option<_>>()?;
    let mut codes = Tensor::zeros_within(&mut { memory }, DType::U8, shape)
        .ok()
        .filter(|_| greatest <= u8::MAX.into())?;
    for (table, bytes) in parts {
        let (row_len, entries) = (table.len() / 256, table.view().values::<i32>());
        for (codes, &byte) in codes.view_mut().as_bytes_mut().chunks_mut(row_len).zip(bytes) {
            codes
                .iter_mut()
                .zip(&entries[usize::from(byte) * row_len..])
                .for_each(|(code, &part)| *code += part as u8);
        }
    }
    Some(codes)
}

/// Adds each table of 256 rows, and the bytes that pick its rows, whose first entries add up to `value`.
fn list_parts<'a>(
    graph: &'a Graph,
    value: Value,
    depth: usize,
    parts: &mut Vec<(&'a Tensor, &'a [u8])>,
) -> Option<()> {
    let (node, depth) = (graph.producer(value)?, depth.checked_sub(1)?);
    match (node.op.kind(), node.op.role()) {
        (Kind::Add, _) => node.inputs.iter().try_for_each(|&input| {
            (graph.shape_of(input) == graph.shape_of(value))
                .then(|| list_parts(graph, input, depth, parts))?
        }),
        (Kind::Slice, _) if is_prefix(graph, node) => {
            list_parts(graph, node.inputs[0], depth, parts)
        }
        (_, Role::Reshape) => list_parts(graph, node.inputs[0], depth, parts),
        (Kind::Gather { axis: 0 }, _) => {
            let (table, (Kind::Cast, &[bytes])) =
                (graph.constant(node.inputs[0])?, graph.source(node.inputs[1]))
            else {
                return None;
            };
            let is_table = table.shape().first() == Some(&256)
                && !table.is_empty()
                && table.as_slice::<i32>().ok()?.iter().all(|&part| part >= 0);
            let keeps_bytes = [DType::I32, DType::I64]
                .iter()
                .any(|&dtype| graph.has_dtype(node.inputs[1], dtype));
            parts.push((
                table,
                graph.constant(bytes)?.as_slice().ok().filter(|_| is_table && keeps_bytes)?,
            ));
            Some(())
        }
        _ => None,
    }
}

/// Whether a slice takes the first elements of a vector.
pub(super) fn is_prefix(graph: &Graph, slice: &Node) -> bool {
    let holds_only = |index: usize, number: i64| {
        let list =
            graph.constant(slice.inputs[index]).and_then(|list| list.view().to_integers("").ok());
        list.is_some_and(|list| list.iter().all(|&each| each == number))
    };
    graph.shape_of(slice.outputs[0]).is_some_and(|shape| shape.len() == 1)
        && holds_only(1, 0)
        && holds_only(4, 1)
}
