//! Attention in float, a few rows of one head at a time, so that its scores never leave the cache.

use demitasse_kernels::{Filters, Poll, ScoresToWeights};

use super::MatMul;
use super::product::{Matrices, Packed, permuted};
use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, Operator};
use crate::tensor::{Shape, TensorType, TensorView, TensorViewMut};

/// The queries whose scores exist at once.
const ROWS: usize = 48;

/// `softmax(queries · keys * scale + mask) · values`, with those four as inputs. The mask may be left
/// out. It has a number for each key, and does not enlarge the scores. No input is a vector or empty.
#[derive(Debug)]
pub(crate) struct Attention {
    pub scale: f32,
    /// The transposes that the keys and the values still need.
    pub axes: [Option<Shape>; 2],
}

impl Operator for Attention {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [keys, values] = [1, 2].map(|at| {
            inputs[at].with_shape(&permuted(inputs[at].shape, self.axes[at - 1].as_ref()))
        });
        let scores = MatMul.infer(&[inputs[0], (&keys).into()])?;
        MatMul.infer(&[(&scores[0]).into(), (&values).into()])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let &[ref batch @ .., rows, width] = outputs[0].shape() else {
            unreachable!("no input is a vector")
        };
        let [keys, values] = [1, 2].map(|at| Matrices::new(inputs[at], self.axes[at - 1].as_ref()));
        let (queries, mask) =
            (Matrices::new(inputs[0], None), inputs.get(3).map(|&mask| Matrices::new(mask, None)));
        let ((by_key, _), (by_value, _)) = (keys.as_filters(), values.as_filters());
        let (depth, len) = (by_key.channels, by_key.filters);
        let packed = [by_key, by_value].map(|shape| Filters::packed_bytes(cx.isa, shape));
        let scratch =
            packed.into_iter().fold((ROWS + 2) * size_of::<f32>() * len, usize::saturating_add);
        let cx = cx.with_scratch(scratch, "packing the keys and the values")?;

        let share = |mut row: usize, mut out: &mut [f32], poll: &Poll| {
            let (mut scores, zeros) = (vec![0.0; ROWS.min(rows) * len], vec![0.0; len]);
            let (mut weights, mut last_keys, mut last_values) =
                (ScoresToWeights::new(self.scale, len), None, None);
            while !out.is_empty() && !poll.stops(len * (depth + width)) {
                let (index, first) = (row / rows, row % rows);
                let head_keys = Packed::next(&mut last_keys, cx.isa, &keys, keys.at(batch, index));
                let head_values =
                    Packed::next(&mut last_values, cx.isa, &values, values.at(batch, index));
                let (masks, stride) = mask
                    .as_ref()
                    .map_or((&zeros[..], 0), |mask| (mask.at(batch, index), mask.row_stride()));
                let (head, rest) = out.split_at_mut(out.len().min((rows - first) * width));
                let blocks = (first..).step_by(ROWS).zip(head.chunks_mut(ROWS * width));
                for (first, out) in blocks.take_while(|_| !poll.stops(ROWS * len)) {
                    let scores = &mut scores[..out.len() / width * len];
                    head_keys.multiply(&queries.at(batch, index)[first * depth..], scores, poll);
                    for (row, scores) in (first..).zip(scores.chunks_mut(len)) {
                        weights.apply(cx.isa, scores, &masks[row * stride..][..len]);
                    }
                    head_values.multiply(scores, out, poll);
                }
                (row, out) = (row + head.len() / width, rest);
            }
        };
        let out = outputs[0].values();
        let cx =
            cx.sized_for((out.len() / width).saturating_mul(len * (depth + width)) / 32).uncut();
        cx.for_each_share(out, width, |row, out| cx.polling(|poll| share(row, out, poll)));
        Ok(())
    }
}
