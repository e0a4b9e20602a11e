//! Keeps stored codes from being folded into floats.
//!
//! The operators that decode a tensor collapse into one [`StoredTensor`], which layers and lookups
//! then take in. Any that something else reads is left for folding.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::fold::fold_except;
use super::pack::{Take, forget_unused, pack};
use super::{have_one_shape, sole_variable};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::embedding::DecodeRows;
use crate::ops::matrix::{Parameter, StoredTensor};
use crate::ops::{Kind, List, Role, resolve_axis};
use crate::tensor::{DType, Tensor};

/// A table that only lookups read, and the name by which it can still be fetched.
pub(super) struct NamedTable {
    name: String,
    origin: Arc<Origin>,
    table: StoredTensor,
}

pub(super) fn take_codes(cx: Context, graph: &mut Graph) -> Result<Vec<NamedTable>> {
    fold_except(cx, graph, true, widens_codes)?;
    let mut tables = HashMap::new();
    graph.rewrite(|graph, node| {
        if let Some(stored) = decoded(cx.with_memory(graph.memory), graph, node) {
            return graph.add(&node.origin, stored, &[]).map(Some);
        }
        let (Kind::Gather { axis: 0 }, &[table, indices]) = (node.op.kind(), &node.inputs[..])
        else {
            return Ok(None);
        };
        let Some(stored) =
            stored(graph, table).filter(|_| graph.constant(indices).is_none()).cloned()
        else {
            return Ok(None);
        };
        let Some(matrix) = stored.shape().first().and_then(|&rows| stored.to_matrix(rows)) else {
            return Ok(None);
        };
        graph
            .memory
            .take(matrix.bytes(), "a quantized table")
            .map_err(|error| error.within(&node.origin))?;
        let lookup =
            graph.add(&node.origin, DecodeRows::new(matrix, stored.shape().into()), &[indices])?;
        tables.insert(table, (Arc::clone(&node.origin), stored));
        Ok(Some(lookup))
    })?;
    pack(cx, graph, Take::Codes)?;

    // Named values are kept for fetching, so folding would expand each whole table to float32. Their
    // names are set aside until that pass is over.
    let (named, unneeded) = (std::mem::take(&mut graph.names), decoded_for_nothing(graph));
    let mut named_tables = Vec::new();
    for (name, value) in named {
        if !unneeded.contains(&value) {
            graph.names.insert(name, value);
        } else if let Some((origin, table)) = tables.get(&value).cloned() {
            named_tables.push(NamedTable { name, origin, table });
        }
    }
    graph.prune();
    forget_unused(graph);
    graph.prune();
    Ok(named_tables)
}

/// Lets tables be fetched, once no pass would decode them for that.
pub(super) fn restore_names(graph: &mut Graph, tables: Vec<NamedTable>) -> Result<()> {
    for NamedTable { name, origin, table } in tables {
        let value = graph.add(&origin, table, &[])?;
        graph.names.insert(name, value);
    }
    Ok(())
}

/// Whether a node is the first step in decoding a tensor.
fn widens_codes(graph: &Graph, node: &Node) -> bool {
    let is_of =
        |dtypes: &[DType]| dtypes.iter().any(|&dtype| graph.has_dtype(node.inputs[0], dtype));
    match node.op.kind() {
        Kind::RepeatOverBlocks(_) => true,
        Kind::DequantizeLinear => is_of(&[DType::I8, DType::U8]),
        Kind::Cast => is_of(&[DType::I8, DType::U8, DType::U16]),
        _ => false,
    }
}

/// The values that are still to be folded, and that nothing reads on the way to a run's values.
fn decoded_for_nothing(graph: &Graph) -> HashSet<Value> {
    let mut unneeded = HashSet::new();
    for node in graph.nodes() {
        if node
            .inputs
            .iter()
            .all(|&input| graph.constant(input).is_some() || unneeded.contains(&input))
        {
            unneeded.extend(node.outputs.iter().copied());
        }
    }
    graph.outputs.iter().for_each(|output| _ = unneeded.remove(&output.value));
    for node in graph.nodes().iter().rev() {
        if node.outputs.iter().any(|output| !unneeded.contains(output)) {
            node.inputs.iter().for_each(|input| _ = unneeded.remove(input));
        }
    }
    unneeded
}

fn stored(graph: &Graph, value: Value) -> Option<&StoredTensor> {
    if let (Kind::Stored(stored), _) = graph.source(value) { Some(stored) } else { None }
}

/// The node's output, if it is a step in decoding a tensor.
fn decoded(cx: Context, graph: &Graph, node: &Node) -> Option<StoredTensor> {
    let (inputs, &[output]) = (&node.inputs[..], &node.outputs[..]) else { return None };
    let shape = graph.shape_of(output).filter(|_| graph.has_dtype(output, DType::F32))?;
    let whole = |index: usize| {
        stored(graph, *inputs.get(index)?).filter(|_| have_one_shape(graph, inputs[index], output))
    };
    let bytes = || {
        StoredTensor::of_bytes(graph.constant(inputs[0])?).filter(|bytes| bytes.shape() == shape)
    };
    let with = |index: usize| parameter(graph, inputs[index]);
    let holds_only = |index: usize, number: i64| {
        let numbers =
            graph.constant(inputs[index]).and_then(|list| list.view().to_integers("").ok());
        numbers.is_some_and(|numbers| numbers.iter().all(|&each| each == number))
    };
    let step = || match (node.op.kind(), node.op.role()) {
        (Kind::Cast, _) => bytes(),
        (Kind::DequantizeLinear, _) => bytes()?.less(with(2)?)?.times(with(1)?),
        (Kind::Gather { axis: 0 }, _) => match graph.source(inputs[1]) {
            (Kind::Cast, &[codes]) => StoredTensor::of_entries(
                graph.constant(inputs[0])?,
                graph.constant(codes)?,
            )
            .filter(|_| {
                graph.has_dtype(inputs[1], DType::I32) || graph.has_dtype(inputs[1], DType::I64)
            }),
            _ => None,
        },
        (Kind::Sub, _) => whole(0)?.less(with(1)?),
        (Kind::Mul, _) => (0..2).find_map(|side| whole(side)?.times(with(1 - side)?)),
        (Kind::Transpose(transpose), _) => {
            stored(graph, inputs[0])?.transposed(&transpose.axes(shape.len()).ok()?)
        }
        (Kind::Slice, _) if shape.len() == 1 && holds_only(1, 0) && holds_only(4, 1) => {
            stored(graph, inputs[0])?.prefix(shape[0])
        }
        (_, Role::Reshape) => Some(stored(graph, inputs[0])?.reshaped(shape)),
        _ => None,
    };
    step().or_else(|| {
        let Role::Pointwise(_) = node.op.role() else { return None };
        let operands: List<Option<&Tensor>> =
            inputs.iter().map(|&input| graph.constant(input)).collect();
        whole(sole_variable(graph, node)?)?.mapped(cx, &*node.op, &operands)
    })
}

fn parameter(graph: &Graph, value: Value) -> Option<Parameter<'_>> {
    let (Kind::RepeatOverBlocks(repeat), &[values, _]) = graph.source(value) else {
        return Some(Parameter { values: graph.constant(value)?, blocks: None });
    };
    let values = graph.constant(values)?;
    let axis = resolve_axis(repeat.axis, values.shape().len()).ok()?;
    Some(Parameter { values, blocks: Some((axis, repeat.block.get())) })
}
