//! Lets a reshape read sizes from shapes itself.
//!
//! Exporters spend several nodes on each open size of each reshape. In a transformer those are half
//! of the graph, and every new shape of the inputs would have to run them.

use crate::error::Result;
use crate::graph::{Graph, Node, Value};
use crate::ops::shape::{ReshapeLike, Size};
use crate::ops::{Kind, List};
use crate::tensor::DType;

pub(super) fn read_sizes(graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        find(graph, node).map(|(op, inputs)| graph.add(&node.origin, op, &inputs)).transpose()
    })
}

fn find(graph: &Graph, node: &Node) -> Option<(ReshapeLike, List<Value>)> {
    let (Kind::Reshape(reshape), &[x, list]) = (node.op.kind(), &node.inputs[..]) else {
        return None;
    };
    let (Kind::Concat { axis: 0 | -1 }, parts) = graph.source(list) else { return None };
    let (mut sizes, mut inputs) = (Vec::new(), List::from_slice(&[x]));
    for &part in parts {
        if let Some(numbers) = graph.constant(part) {
            let is_list = numbers.dtype() == DType::I64 && numbers.shape().len() == 1;
            sizes.extend(
                numbers.as_slice().ok().filter(|_| is_list)?.iter().copied().map(Size::Number),
            );
        } else {
            let (tensor, axis) = size_of(graph, part)?;
            sizes.push(Size::Of { input: inputs.len(), axis });
            inputs.push(tensor);
        }
    }
    Some((ReshapeLike { reshape, sizes }, inputs))
}

/// The tensor and the axis whose size is the only number in `list`.
fn size_of(graph: &Graph, list: Value) -> Option<(Value, i64)> {
    let only = |value, shape: &[usize]| {
        let constant = graph.constant(value).filter(|constant| constant.shape() == shape)?;
        Some(constant.view().to_integers("").ok()?[0])
    };
    let (picked, shape): (_, &[usize]) = match graph.source(list) {
        (Kind::Unsqueeze, &[number, axes]) if only(axes, &[1]) == Some(0) => (number, &[]),
        _ => (list, &[1]),
    };
    let (Kind::Gather { axis: 0 }, &[sizes, index]) = graph.source(picked) else { return None };
    let (Kind::Shape, &[tensor]) = graph.source(sizes) else { return None };
    Some((tensor, only(index, shape)?))
}
