//! Attention on the operands of two matrix products, as a file spells it out.

use std::ops::Range;

use demitasse_kernels::{KeysAndValues, Query, Strided};

use super::tasks::{Groups, Scoring};
use crate::context::Context;
use crate::error::Result;
use crate::ops::layers::{MatMul, Matrices, permuted};
use crate::ops::{List, Operand, Operator};
use crate::tensor::{Shape, TensorType, TensorView, TensorViewMut};

/// How a tensor becomes the right operand of a product.
#[derive(Debug)]
pub(crate) struct Arrangement {
    /// The transpose that it still needs.
    pub axes: Option<Shape>,
    /// Whether its matrices, in their order, each serve equally many of the queries', whatever the batch
    /// axes are. Otherwise they are broadcast.
    pub is_repeated: bool,
}

pub(super) fn infer(
    arrangements: &[Arrangement; 2],
    inputs: &[Operand],
) -> Result<List<TensorType>> {
    let [keys, values] = [1, 2].map(|at| {
        let Arrangement { axes, is_repeated } = &arrangements[at - 1];
        let shape = permuted(inputs[at].shape, axes.as_ref());
        inputs[at].with_shape(&shape[if *is_repeated { shape.len() - 2 } else { 0 }..])
    });
    let scores = MatMul.infer(&[inputs[0], (&keys).into()])?;
    MatMul.infer(&[(&scores[0]).into(), (&values).into()])
}

pub(super) fn run(
    cx: Context,
    scoring: &Scoring,
    arrangements: &[Arrangement; 2],
    inputs: &[TensorView],
    out: &mut TensorViewMut,
) -> Result<()> {
    let &[ref batch @ .., tokens, width] = out.shape() else {
        unreachable!("no input is a vector")
    };
    let batch = &Shape::from_slice(batch);
    let [keys, values] =
        [1, 2].map(|at| Matrices::new(inputs[at], arrangements[at - 1].axes.as_ref()));
    let queries = Matrices::new(inputs[0], None);
    let masks = [3, 4].map(|at| inputs.get(at).map(|&mask| Matrices::new(mask, None)));
    let ([depth, len], [by_channel, by_token]) = (last_two(&keys.shape), last_two(&keys.strides));
    // How many heads in a row have the same matrix of the keys, and of the values.
    let sharers =
        [(&keys, &arrangements[0]), (&values, &arrangements[1])].map(|(own, arrangement)| {
            let own = &own.shape[..own.shape.len() - 2];
            if arrangement.is_repeated {
                return batch.iter().product::<usize>() / own.iter().product::<usize>();
            }
            let is_shared =
                |&(axis, _): &(usize, _)| own.iter().rev().nth(axis).is_none_or(|&size| size == 1);
            batch.iter().rev().enumerate().take_while(is_shared).map(|(_, size)| size).product()
        });
    let members = (1..=sharers[0].min(sharers[1]))
        .rfind(|&count| sharers.iter().all(|all| all.is_multiple_of(count)))
        .unwrap_or(1);
    let head = |group: usize| {
        let [token_stride, channel_stride] = last_two(&values.strides);
        let [keys, values] =
            [(0, &keys), (1, &values)].map(|(at, own)| match arrangements[at].is_repeated {
                true => own.at(&own.shape[..own.shape.len() - 2], group * members / sharers[at]),
                false => own.at(batch, group * members),
            });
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
            let masks = masks
                .each_ref()
                .map(|mask| mask.as_ref().map(|mask| (mask.at(batch, index), mask.row_stride())));
            list.extend((rows.start.saturating_sub(first)..tokens.min(rows.end - first)).map(
                |token| {
                    let [bias, filled] =
                        masks.map(|mask| mask.map(|(rows, stride)| &rows[token * stride..]));
                    Query { channels: &channels[token * depth..], seen: 0..len, bias, filled }
                },
            ));
        }
        list
    };
    let (rows, masked) = (members * tokens, f32::NAN);
    Groups { rows, depth, width, keys: len, masked, head: &head, queries: &queries, sink: None }
        .attend(cx, scoring, out.values())
}

/// Gives the result of weights in which NaN was replaced by 0. One NaN makes all of a query's weights NaN,
/// so that is 0, unless the `values` are not finite.
pub(super) fn drop_nan(values: &[f32], out: &mut [f32]) {
    let has_nan = out.iter().fold(false, |found, x| found | x.is_nan());
    if has_nan && values.iter().all(|value| value.is_finite()) {
        out.iter_mut().filter(|x| x.is_nan()).for_each(|x| *x = 0.0);
    }
}

fn last_two(list: &[usize]) -> [usize; 2] {
    *list.last_chunk().expect("no input is a vector")
}
