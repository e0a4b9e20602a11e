//! Attention on the operands of two matrix products, as a file spells it out.

use std::ops::Range;

use demitasse_kernels::{KeysAndValues, Query, Strided};

use super::tasks::{Groups, Scoring};
use crate::context::Context;
use crate::error::Result;
use crate::ops::layers::{MatMul, Matrices, permuted};
use crate::ops::{List, Operand, Operator};
use crate::tensor::{Shape, TensorType, TensorView, TensorViewMut};

pub(super) fn infer(axes: &[Option<Shape>; 2], inputs: &[Operand]) -> Result<List<TensorType>> {
    let [keys, values] =
        [1, 2].map(|at| inputs[at].with_shape(&permuted(inputs[at].shape, axes[at - 1].as_ref())));
    let scores = MatMul.infer(&[inputs[0], (&keys).into()])?;
    MatMul.infer(&[(&scores[0]).into(), (&values).into()])
}

pub(super) fn run(
    cx: Context,
    scoring: &Scoring,
    axes: &[Option<Shape>; 2],
    inputs: &[TensorView],
    out: &mut TensorViewMut,
) -> Result<()> {
    let &[ref batch @ .., tokens, width] = out.shape() else {
        unreachable!("no input is a vector")
    };
    let batch = &Shape::from_slice(batch);
    let [keys, values] = [1, 2].map(|at| Matrices::new(inputs[at], axes[at - 1].as_ref()));
    let (queries, bias) =
        (Matrices::new(inputs[0], None), inputs.get(3).map(|&bias| Matrices::new(bias, None)));
    let ([depth, len], [by_channel, by_token]) = (last_two(&keys.shape), last_two(&keys.strides));
    // The heads along the last batch axes, where both the keys and the values are broadcast.
    let is_shared = |axis: usize| {
        [&keys, &values]
            .iter()
            .all(|own| own.shape.iter().rev().nth(axis + 2).is_none_or(|&size| size == 1))
    };
    let shared = batch.iter().rev().enumerate().take_while(|&(axis, _)| is_shared(axis));
    let members: usize = shared.map(|(_, size)| size).product();

    let head = |group: usize| {
        let [token_stride, channel_stride] = last_two(&values.strides);
        let [keys, values] = [&keys, &values].map(|own| own.at(batch, group * members));
        KeysAndValues::Floats([
            Strided { values: keys, token_stride: by_token, channel_stride: by_channel },
            Strided { values, token_stride, channel_stride },
        ])
    };
    let queries = |group: usize, rows: Range<usize>| {
        let mut list = Vec::with_capacity(rows.len());
        for member in rows.start / tokens..rows.end.div_ceil(tokens) {
            let (index, first) = (group * members + member, member * tokens);
            let channels = queries.at(batch, index);
            let bias = bias.as_ref().map(|bias| (bias.at(batch, index), bias.row_stride()));
            list.extend((rows.start.saturating_sub(first)..tokens.min(rows.end - first)).map(
                |token| {
                    let bias = bias.map(|(terms, stride)| &terms[token * stride..]);
                    Query { channels: &channels[token * depth..], seen: 0..len, bias }
                },
            ));
        }
        list
    };
    let (rows, masked) = (members * tokens, f32::NAN);
    Groups { rows, depth, width, keys: len, masked, head: &head, queries: &queries }.attend(
        cx,
        scoring,
        out.values(),
    )
}

fn last_two(list: &[usize]) -> [usize; 2] {
    *list.last_chunk().expect("no input is a vector")
}
