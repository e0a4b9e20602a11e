//! Follows a file's codes through the ordinary operators that decode them.

use std::collections::{HashMap, HashSet};

use super::planes::{is_prefix, joined};
use super::view::{CodeView, Parameter};
use crate::context::Context;
use crate::graph::passes::{have_one_shape, sole_variable};
use crate::graph::{Graph, Node, Value};
use crate::ops::{Kind, List, Role, resolve_axis};
use crate::tensor::{DType, Tensor};

/// The values that are constant codes, decoded.
#[derive(Default)]
pub(super) struct Views(HashMap<Value, CodeView>);

impl Views {
    pub(super) fn follow(cx: Context, graph: &Graph) -> Self {
        let mut views = Self::default();
        for node in graph.nodes() {
            if let Some(view) = decoded(cx.with_memory(graph.memory), graph, &views, node) {
                views.0.insert(node.outputs[0], view);
            }
        }
        views
    }

    pub(super) fn get(&self, value: Value) -> Option<&CodeView> {
        self.0.get(&value)
    }
}

/// The values that layers and lookups read as weights, and those that they are rearranged from.
pub(super) fn weight_values(graph: &Graph) -> HashSet<Value> {
    let are_codes = |indices: Value| match graph.source(indices) {
        (Kind::Cast, &[codes]) => graph.constant(codes).is_some(),
        _ => false,
    };
    let mut weights = HashSet::new();
    for node in graph.nodes().iter().rev() {
        let position = match (node.op.kind(), node.op.role()) {
            (Kind::Conv(_) | Kind::MatMul | Kind::Linear(_) | Kind::Recurrent(_), _) => 1,
            (Kind::Gather { axis: 0 }, _) if !are_codes(node.inputs[1]) => 0,
            (Kind::Cast | Kind::Transpose(_), _) | (_, Role::Reshape)
                if weights.contains(&node.outputs[0]) =>
            {
                0
            }
            _ => continue,
        };
        weights.insert(node.inputs[position]);
    }
    weights
}

/// Whether a node is the first step in decoding a tensor. Floats of 16 bits count only if they are
/// among the `weights`, since scales and codebooks must be constants by the time that codes are followed.
pub(super) fn widens_codes(graph: &Graph, node: &Node, weights: &HashSet<Value>) -> bool {
    let is_of =
        |dtypes: &[DType]| dtypes.iter().any(|&dtype| graph.has_dtype(node.inputs[0], dtype));
    match node.op.kind() {
        Kind::RepeatOverBlocks(_) => true,
        Kind::DequantizeLinear => is_of(&[DType::I8, DType::U8]),
        Kind::Cast if is_of(&[DType::F16, DType::BF16]) => weights.contains(&node.outputs[0]),
        Kind::Cast => is_of(&[DType::I8, DType::U8, DType::U16]),
        _ => false,
    }
}

/// The node's output, if it is a step in decoding a tensor.
fn decoded(cx: Context, graph: &Graph, views: &Views, node: &Node) -> Option<CodeView> {
    let (inputs, &[output]) = (&node.inputs[..], &node.outputs[..]) else { return None };
    let shape = graph.shape_of(output).filter(|_| graph.has_dtype(output, DType::F32))?;
    let whole = |index: usize| {
        views.get(*inputs.get(index)?).filter(|_| have_one_shape(graph, inputs[index], output))
    };
    let numbers =
        || CodeView::of_numbers(graph.constant(inputs[0])?).filter(|view| view.shape() == shape);
    let with = |index: usize| parameter(graph, inputs[index]);
    let step = || match (node.op.kind(), node.op.role()) {
        (Kind::Cast, _) => numbers().or_else(|| whole(0).cloned()),
        (Kind::DequantizeLinear, _) => numbers()?.less(with(2)?)?.times(with(1)?),
        (Kind::Gather { axis: 0 }, _) => match graph.source(inputs[1]) {
            (Kind::Cast, &[codes]) => CodeView::of_entries(
                graph.constant(inputs[0])?,
                graph.constant(codes)?,
            )
            .filter(|_| {
                graph.has_dtype(inputs[1], DType::I32) || graph.has_dtype(inputs[1], DType::I64)
            }),
            _ => CodeView::of_entries(
                graph.constant(inputs[0])?,
                &joined(cx.memory, graph, inputs[1])?,
            ),
        },
        // Sixteen bits are computed in float32 anyway, and rounding would take a float for each weight.
        (Kind::RoundTo { is_half: true }, _) => {
            whole(0).filter(|view| view.has_scaled_codebook()).cloned()
        }
        (Kind::Sub, _) => whole(0)?.less(with(1)?),
        (Kind::Mul, _) => (0..2).find_map(|side| whole(side)?.times(with(1 - side)?)),
        (Kind::Transpose(transpose), _) => {
            views.get(inputs[0])?.transposed(&transpose.axes(shape.len()).ok()?)
        }
        (Kind::Slice, _) if is_prefix(graph, node) => views.get(inputs[0])?.prefix(shape[0]),
        (_, Role::Reshape) => Some(views.get(inputs[0])?.reshaped(shape)),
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
