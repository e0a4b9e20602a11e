//! Questions that several passes ask of a node and its inputs.

use crate::graph::{Graph, Node, Value};
use crate::ops::Kind;
use crate::tensor::{DType, Tensor};

/// The number in a float32 constant with one element.
pub(super) fn scalar(graph: &Graph, value: Value) -> Option<f32> {
    match *graph.constant(value)?.as_slice().ok()? {
        [number] => Some(number),
        _ => None,
    }
}

/// The position of a node's only input that is not constant.
pub(super) fn sole_variable(graph: &Graph, node: &Node) -> Option<usize> {
    let mut variables =
        (0..node.inputs.len()).filter(|&index| graph.constant(node.inputs[index]).is_none());
    variables.next().filter(|_| variables.next().is_none())
}

/// A constant that varies along the last axis, if at all, and is not empty.
pub(super) fn per_channel(graph: &Graph, value: Value) -> Option<&Tensor> {
    graph
        .constant(value)
        .filter(|constant| !constant.is_empty())
        .filter(|constant| constant.shape().last().is_none_or(|&last| last == constant.len()))
}

/// Whether both values have one known shape.
pub(super) fn have_one_shape(graph: &Graph, a: Value, b: Value) -> bool {
    graph.type_of(a).zip(graph.type_of(b)).is_some_and(|(a, b)| a.shape == b.shape)
}

/// Two operands, in both orders.
pub(super) fn either_way(inputs: &[Value]) -> [[Value; 2]; 2] {
    [[inputs[0], inputs[1]], [inputs[1], inputs[0]]]
}

/// What `value` is cast from, if both are float32. Float16 is widened at its source, which leaves a file's
/// own cast with nothing to do.
pub(super) fn uncast(graph: &Graph, value: Value) -> Option<Value> {
    let (Kind::Cast | Kind::CastLike, &[source, ..]) = graph.source(value) else { return None };
    let changes_nothing = [value, source].iter().all(|&own| graph.has_dtype(own, DType::F32));
    (changes_nothing && have_one_shape(graph, source, value)).then_some(source)
}

/// Follows `value` back through [casts that change nothing](uncast), while each has one reader.
pub(super) fn before_casts(graph: &Graph, mut value: Value) -> Value {
    while let Some(source) = uncast(graph, value).filter(|_| graph.has_one_reader(value)) {
        value = source;
    }
    value
}
