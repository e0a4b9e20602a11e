//! Attention in float, a few rows of one head at a time, so that its scores never leave the cache.

use demitasse_kernels::{Filters, Poll, ScoresToWeights};

use super::MatMul;
use super::product::{Matrices, Packed, permuted};
use crate::context::Context;
use crate::error::Result;
use crate::ops::elementwise::{Fused, map_floats};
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
    /// Any function from floats to floats that follows the first product, and any that follows the softmax.
    pub quantizers: [Option<Fused>; 2],
}

impl Attention {
    /// Applies one of the quantizers to the first `len` of `values`. `spare` is as long as those are.
    fn quantize(
        &self,
        cx: Context,
        which: usize,
        len: usize,
        values: &mut Vec<f32>,
        spare: &mut Vec<f32>,
    ) {
        if let Some(quantizer) = &self.quantizers[which] {
            map_floats(cx.isa, quantizer, &values[..len], &mut spare[..len]);
            std::mem::swap(values, spare);
        }
    }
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
            packed.into_iter().fold(2 * (ROWS + 1) * size_of::<f32>() * len, usize::saturating_add);
        let cx = cx.with_scratch(scratch, "packing the keys and the values")?;

        let share = |mut row: usize, mut out: &mut [f32], poll: &Poll| {
            let (mut scores, zeros) = (vec![0.0; ROWS.min(rows) * len], vec![0.0; len]);
            let mut spare = if self.quantizers.iter().any(Option::is_some) {
                scores.clone()
            } else {
                Vec::new()
            };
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
                    let count = out.len() / width * len;
                    head_keys.multiply(
                        &queries.at(batch, index)[first * depth..],
                        &mut scores[..count],
                        poll,
                    );
                    self.quantize(cx, 0, count, &mut scores, &mut spare);
                    for (row, scores) in (first..).zip(scores[..count].chunks_mut(len)) {
                        weights.apply(cx.isa, scores, &masks[row * stride..][..len]);
                    }
                    self.quantize(cx, 1, count, &mut scores, &mut spare);
                    head_values.multiply(&scores[..count], out, poll);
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
