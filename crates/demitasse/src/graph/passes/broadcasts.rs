//! Leaves broadcasting to the arithmetic, where a file stretches a constant first.
//!
//! `x + shift.expand_as(x)` hides that there is one number for each channel, which thresholds and
//! epilogues can take.

use super::{either_way, have_one_shape};
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Value};
use crate::ops::Kind;
use crate::tensor::{Shape, Tensor};

pub(super) fn broadcasts(_: Context, graph: &mut Graph) -> Result<()> {
    graph.rewrite(|graph, node| {
        if !matches!(node.op.kind(), Kind::Add | Kind::Sub | Kind::Mul | Kind::Div) {
            return Ok(None);
        }
        for (position, [stretched, other]) in either_way(&node.inputs).into_iter().enumerate() {
            if [stretched, other].iter().all(|&input| have_one_shape(graph, input, node.outputs[0]))
                && let Some(small) = before_stretching(graph, stretched)
            {
                let mut inputs = node.inputs.clone();
                inputs[position] = small;
                return Ok(Some(graph.repeat(node, &inputs)?[0]));
            }
        }
        Ok(None)
    })
}

fn before_stretching(graph: &mut Graph, value: Value) -> Option<Value> {
    match graph.source(value) {
        (Kind::Expand, &[source, _]) => graph.constant(source).map(|_| source),
        _ => along_one_axis(graph.constant(value)?).map(|small| graph.add_constant(small)),
    }
}

/// The numbers of a float tensor that varies along only one of its axes, if that makes them fewer.
fn along_one_axis(constant: &Tensor) -> Option<Tensor> {
    let (values, shape) = (constant.as_slice::<f32>().ok()?, constant.shape());
    (0..shape.len()).filter(|&axis| (2..values.len()).contains(&shape[axis])).find_map(|axis| {
        let runs = values.chunks(shape[axis + 1..].iter().product());
        let firsts = Vec::from_iter(runs.clone().take(shape[axis]).map(|run| run[0]));
        let is_repeated = runs
            .zip(firsts.iter().cycle())
            .all(|(run, first)| run.iter().all(|value| value.to_bits() == first.to_bits()));
        let sizes = (0..shape.len()).map(|own| if own == axis { shape[axis] } else { 1 });
        Tensor::new(&Shape::from_iter(sizes), firsts).ok().filter(|_| is_repeated)
    })
}
