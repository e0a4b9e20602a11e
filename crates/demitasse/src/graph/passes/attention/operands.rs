//! Finding attention's keys and values before a file copies them: to scale or transpose them, or to repeat
//! each head for the queries that share it. For one new token, those copies take longer than attention.

use crate::graph::passes::{either_way, have_one_shape, scalar, uncast};
use crate::graph::{Graph, Value};
use crate::ops::attention::Arrangement;
use crate::ops::shape::Transpose;
use crate::ops::{Kind, Role};
use crate::tensor::Shape;

pub(super) struct Peeled {
    pub source: Value,
    pub arrangement: Arrangement,
    /// The factor that was given, times those that the operand has.
    pub factor: Option<f32>,
}

/// Where the right operand of a product comes from. Scales are taken off only if there is a `factor` to
/// take them. Heads are found only if the product's `batch` axes are known, and the operand has them.
pub(super) fn peel(
    graph: &Graph,
    operand: Value,
    batch: Option<&[usize]>,
    mut factor: Option<f32>,
) -> Peeled {
    let shape = |value| graph.shape_of(value).unwrap_or_default();
    let matrix = |value| shape(value).last_chunk::<2>();
    let may_regroup =
        batch.is_some() && shape(operand).split_last_chunk::<2>().map(|own| own.0) == batch;
    let (mut value, mut is_swapped, mut is_repeated) = (operand, false, false);
    while let Some(node) = graph.producer(value) {
        let Some(&first) = node.inputs.first() else { break };
        let keeps_matrices = may_regroup && matrix(first) == matrix(value);
        value = match (node.op.kind(), node.op.role()) {
            (Kind::Mul, _) => {
                let scaled = either_way(&node.inputs).into_iter().find_map(|[source, number]| {
                    let product = Some(factor? * scalar(graph, number)?)
                        .filter(|product| product.is_normal())?;
                    have_one_shape(graph, source, value).then_some((source, product))
                });
                let Some((source, product)) = scaled else { break };
                factor = Some(product);
                source
            }
            (Kind::Transpose(Transpose::Axes(axes)), _) if *axes == swap_of_last(axes.len()) => {
                is_swapped = !is_swapped;
                first
            }
            (Kind::Expand, _) if keeps_matrices && repeats_in_a_row(shape(first), shape(value)) => {
                is_repeated = true;
                first
            }
            (_, Role::Reshape) if keeps_matrices => {
                is_repeated = true;
                first
            }
            _ => match uncast(graph, value) {
                Some(source) => source,
                None => break,
            },
        };
    }
    let (source, mut axes) = match graph.source(value) {
        (Kind::Transpose(Transpose::Axes(axes)), &[source]) => (source, axes.clone()),
        _ => (value, (0..shape(value).len()).collect()),
    };
    if is_swapped {
        axes = swap_of_last(axes.len()).iter().map(|&axis| axes[axis]).collect();
    }
    Peeled { source, arrangement: Arrangement { axes: Some(axes), is_repeated }, factor }
}

fn swap_of_last(rank: usize) -> Shape {
    (0..rank - 2).chain([rank - 1, rank - 2]).collect()
}

/// Whether stretching `from` to `to` only repeats each matrix some times in a row.
fn repeats_in_a_row(from: &[usize], to: &[usize]) -> bool {
    let own = std::iter::repeat_n(&1, to.len() - from.len()).chain(from);
    let sizes = own.zip(to).take(to.len() - 2);
    sizes.skip_while(|(own, size)| own == size).all(|(&own, _)| own == 1)
}
