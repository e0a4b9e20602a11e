//! Attention's scores, for a file that gives them out. Attention itself never holds them all.

use super::masked::{Masked, bias_at};
use super::tasks::Scoring;
use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, Operator, single};
use crate::tensor::{TensorType, TensorView, TensorViewMut, cast, strides};

/// How far the scores have come.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Stage {
    Scaled,
    Capped,
    Masked,
    Weights,
}

/// Takes the inputs of [`Masked`], and gives `[batch, heads, tokens, keys]`.
#[derive(Debug)]
pub(crate) struct AttentionScores {
    pub form: Masked,
    pub scoring: Scoring,
    pub stage: Stage,
}

impl Operator for AttentionScores {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        self.form.infer(inputs)?;
        let [queries, keys, _] = self.form.layouts(inputs)?;
        single(inputs[0].with_shape(&[queries.batch, queries.heads, queries.tokens, keys.tokens]))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let operands: List<Operand> = inputs.iter().map(|&input| input.into()).collect();
        let ([queries, keys, _], mask) = (self.form.layouts(&operands)?, inputs[3]);
        let (positions, lengths) = (inputs[4].values::<i64>(), cast::<i64>(inputs[5].as_bytes()));
        let scale = self.scoring.scale.unwrap_or_else(|| (queries.width as f32).sqrt().recip());
        let softcap = self.scoring.softcap.filter(|_| self.stage >= Stage::Capped);
        let has_mask = !operands[3].is_absent();
        let len = self.form.masked_keys(operands[3], keys.tokens);
        let bias = |start: usize, key: usize| match *mask.shape() {
            [.., own] if has_mask => bias_at(mask, start + key % own),
            _ => 0.0,
        };
        let (out, mask_strides) = (outputs[0].values::<f32>(), strides(mask.shape()));
        let cx = cx.sized_for(out.len().saturating_mul(queries.width));
        cx.for_each_share(out, keys.tokens, |first, share| {
            for (index, row) in (first..).zip(share.chunks_mut(keys.tokens)) {
                let (token, head) =
                    (index % queries.tokens, index / queries.tokens % queries.heads);
                let sequence = index / queries.tokens / queries.heads;
                let query = &inputs[0].values::<f32>()[queries.offset(sequence, head, token)..]
                    [..keys.width];
                for (key, out) in row.iter_mut().enumerate() {
                    let start = keys.offset(sequence, head / (queries.heads / keys.heads), key);
                    let terms = query.iter().zip(&inputs[1].values::<f32>()[start..]);
                    let score = scale * terms.map(|(query, key)| query * key).sum::<f32>();
                    *out = softcap.map_or(score, |cap| cap * (score / cap).tanh());
                }
                if self.stage < Stage::Masked {
                    continue;
                }
                let len =
                    lengths.get(sequence).map_or(len, |&own| own.clamp(0, len as i64) as usize);
                let seen = self
                    .form
                    .seen(i128::from(positions[sequence % positions.len()]) + token as i128, len);
                let outer = mask
                    .shape()
                    .iter()
                    .zip(&mask_strides)
                    .rev()
                    .skip(1)
                    .zip([token, head, sequence]);
                let start: usize = outer.map(|((size, stride), at)| at % size * stride).sum();
                for (key, out) in row.iter_mut().enumerate() {
                    *out = if seen.contains(&key) {
                        *out + bias(start, key)
                    } else {
                        f32::NEG_INFINITY
                    };
                }
                if self.stage == Stage::Weights {
                    softmax(row);
                }
            }
        });
        Ok(())
    }
}

/// A row that is all -∞ becomes zeros.
fn softmax(row: &mut [f32]) {
    let largest = row.iter().copied().fold(f32::MIN, f32::max);
    row.iter_mut().for_each(|score| *score = (*score - largest).exp());
    let total: f32 = row.iter().sum();
    if total != 0.0 {
        row.iter_mut().for_each(|weight| *weight /= total);
    }
}
