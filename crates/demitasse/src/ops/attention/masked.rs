//! Attention as one node of a file has it: on whole tensors, with a mask and any window.

use std::ops::Range;

use demitasse_kernels::{KeysAndValues, Query, Strided};

use super::heads::Heads;
use super::tasks::{Groups, Scoring};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::layers::Matrices;
use crate::ops::{List, Operand, exactly};
use crate::tensor::{DType, Shape, TensorType, TensorView, cast};

/// A query that sees no key gives zeros. Inputs, of which those in brackets may be
/// [absent](Operand::is_absent):
///
/// | | |
/// |---|---|
/// | queries, keys, values | Each `[batch, heads, tokens, width]` or `[batch, tokens, heads * width]` |
/// | \[a mask\] | A bias, or true for the keys that are seen. It broadcasts to `[batch, heads, tokens, keys]`. |
/// | the first query's position among the keys | int64 `[batch or 1]` |
/// | \[how many keys are in use\] | int64 `[batch]` |
///
/// The result has the layout of the queries.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Masked {
    /// The number of heads in the queries, and in the keys and values. A tensor of rank 3 needs it.
    pub heads: [Option<usize>; 2],
    /// How many keys before its own position a query sees, if not all.
    pub before: Option<usize>,
    /// The same after it. That is 0 for causal attention.
    pub after: Option<usize>,
    /// Whether a mask may end early, which hides the other keys.
    pub takes_short_mask: bool,
    /// Whether a mask of one key is for all the keys instead.
    pub stretches_mask: bool,
}

/// Where a tensor's heads and tokens lie.
#[derive(Clone, Copy)]
pub(crate) struct HeadLayout {
    pub batch: usize,
    pub heads: usize,
    pub tokens: usize,
    pub width: usize,
    /// Whether a token's heads lie side by side.
    pub is_by_token: bool,
}

impl HeadLayout {
    pub(crate) fn new(name: &str, shape: &[usize], stated: Option<usize>) -> Result<Self> {
        let (batch, heads, tokens, width) = match (shape, stated) {
            (&[batch, heads, tokens, width], _) if stated.is_none_or(|stated| stated == heads) => {
                (batch, heads, tokens, width)
            }
            (&[batch, tokens, channels], Some(heads))
                if heads > 0 && channels.is_multiple_of(heads) =>
            {
                (batch, heads, tokens, channels / heads)
            }
            (_, Some(heads)) => bail!(
                Value,
                "the {name} have shape {shape:?}, but must have rank 3 or 4, and {heads} whole heads"
            ),
            (_, None) => bail!(
                Value,
                "the {name} have shape {shape:?}, but must have rank 4 unless the number of heads is given"
            ),
        };
        ensure!(
            heads > 0 && width > 0,
            Value,
            "the {name} have shape {shape:?}, but must have channels"
        );
        Ok(Self { batch, heads, tokens, width, is_by_token: shape.len() == 3 })
    }

    pub(super) fn offset(self, sequence: usize, head: usize, token: usize) -> usize {
        self.width
            * match self.is_by_token {
                true => (sequence * self.tokens + token) * self.heads + head,
                false => (sequence * self.heads + head) * self.tokens + token,
            }
    }

    fn head(self, all: &[f32], sequence: usize, head: usize) -> Strided<'_> {
        let values = &all[self.offset(sequence, head, 0)..];
        Strided { values, token_stride: self.offset(0, 0, 1), channel_stride: 1 }
    }
}

impl Masked {
    /// The layouts of the queries, the keys and the values, checked against each other.
    pub(super) fn layouts(&self, inputs: &[Operand]) -> Result<[HeadLayout; 3]> {
        let layout = |at: usize, name| {
            inputs[at].require_dtype(&format!("the tensor of {name}"), &[DType::F32])?;
            HeadLayout::new(name, inputs[at].shape, self.heads[at.min(1)])
        };
        let all @ [queries, keys, values] =
            [layout(0, "queries")?, layout(1, "keys")?, layout(2, "values")?];
        Heads { queries: queries.heads, keys: keys.heads }.width(queries.heads * queries.width)?;
        ensure!(
            (keys.batch, keys.width) == (queries.batch, queries.width)
                && (values.batch, values.heads, values.tokens)
                    == (keys.batch, keys.heads, keys.tokens),
            Value,
            "the queries have shape {:?}, the keys {:?} and the values {:?}, but keys must have the batch and \
             the width of the queries, and values the batch, the heads and the tokens of the keys",
            inputs[0].shape,
            inputs[1].shape,
            inputs[2].shape
        );
        Ok(all)
    }

    pub(super) fn infer(&self, inputs: &[Operand]) -> Result<TensorType> {
        let [_, _, _, mask, positions, lengths] = exactly(inputs)?;
        let [HeadLayout { batch, heads, tokens, is_by_token, .. }, keys, values] =
            self.layouts(inputs)?;
        if !mask.is_absent() {
            mask.require_dtype("the mask", &[DType::F32, DType::Bool])?;
            let fits = mask.shape.split_last().is_some_and(|(&len, outer)| {
                let mut sizes = outer.iter().rev().zip([tokens, heads, batch]);
                (len == keys.tokens || (self.takes_short_mask && len < keys.tokens))
                    && outer.len() <= 3
                    && sizes.all(|(&own, size)| own == size || own == 1)
            });
            let scores = [batch, heads, tokens, keys.tokens];
            ensure!(
                fits,
                Value,
                "the mask has shape {:?}, but must fit scores of {scores:?}",
                mask.shape
            );
        }
        lengths.require_if_given("the list of lengths", DType::I64, &[batch])?;
        let count = if positions.len() == 1 { 1 } else { batch };
        positions.require("the list of positions", DType::I64, &[count])?;
        Ok(match is_by_token {
            true => inputs[0].with_shape(&[batch, tokens, heads.saturating_mul(values.width)]),
            false => inputs[0].with_shape(&[batch, heads, tokens, values.width]),
        })
    }

    pub(super) fn run(
        &self,
        mut cx: Context,
        scoring: &Scoring,
        inputs: &[TensorView],
        out: &mut [f32],
    ) -> Result<()> {
        let [all_queries, all_keys, all_values, mask, positions, lengths] = exactly(inputs)?;
        let [queries, keys, values] =
            self.layouts(&inputs.iter().map(|&input| input.into()).collect::<List<_>>())?;
        let (positions, lengths) = (positions.values::<i64>(), cast::<i64>(lengths.as_bytes()));
        if let Some(at) = lengths.iter().position(|len| !(0..=keys.tokens as i64).contains(len)) {
            bail!(
                Value,
                "sequence {at} uses {} keys, but that must be from 0 to {}",
                lengths[at],
                keys.tokens
            );
        }
        let has_mask = !Operand::from(mask).is_absent();
        let len = self.masked_keys(mask.into(), keys.tokens);
        if out.is_empty() || len == 0 {
            out.fill(0.0);
            return Ok(());
        }
        let repeats = mask.shape().last().filter(|_| has_mask).map_or(1, |own| len / own);
        let mut converted = None;
        if mask.dtype() == DType::Bool || repeats > 1 {
            let mut shape = Shape::from_slice(mask.shape());
            shape[mask.shape().len() - 1] = len;
            let bias = converted.insert(cx.zeros(DType::F32, &shape)?);
            let mut bias = bias.view_mut();
            let bias = bias.values::<f32>();
            if repeats > 1 {
                bias.chunks_mut(len).enumerate().for_each(|(at, row)| row.fill(bias_at(mask, at)));
            } else {
                bias.iter_mut()
                    .zip(mask.as_bytes())
                    .for_each(|(bias, &flag)| *bias = bias_of(flag));
            }
        }
        let bias = has_mask
            .then(|| Matrices::new(converted.as_ref().map_or(mask, |bias| bias.view()), None));
        let (members, tokens) = (queries.heads / keys.heads, queries.tokens);
        let batch = Shape::from_slice(&[queries.batch, queries.heads]);
        // A group's rows go by head and then by token.
        let list_queries = |group: usize, rows: Range<usize>| {
            let sequence = group / keys.heads;
            let len = lengths.get(sequence).map_or(len, |&own| len.min(own as usize));
            let query = |row: usize| {
                let (index, token) = (group * members + row / tokens, row % tokens);
                let start = queries.offset(sequence, index % queries.heads, token);
                Query {
                    channels: &all_queries.values()[start..],
                    seen: self.seen(
                        i128::from(positions[sequence % positions.len()]) + token as i128,
                        len,
                    ),
                    bias: bias
                        .as_ref()
                        .map(|bias| &bias.at(&batch, index)[token * bias.row_stride()..]),
                    filled: None,
                }
            };
            rows.map(query).collect()
        };
        let head = |group: usize| {
            let (sequence, head) = (group / keys.heads, group % keys.heads);
            KeysAndValues::Floats([
                keys.head(all_keys.values(), sequence, head),
                values.head(all_values.values(), sequence, head),
            ])
        };
        let groups = Groups {
            rows: members * tokens,
            depth: queries.width,
            width: values.width,
            keys: len,
            masked: 0.0,
            head: &head,
            queries: &list_queries,
            sink: None,
        };
        if !queries.is_by_token || tokens == 1 {
            return groups.attend(cx, scoring, out);
        }
        let mut by_head = cx.zeros(DType::F32, &[out.len()])?;
        groups.attend(cx, scoring, by_head.view_mut().values())?;
        let result = HeadLayout { width: values.width, ..queries };
        for (index, rows) in
            by_head.view().values::<f32>().chunks(tokens * result.width).enumerate()
        {
            for (token, row) in rows.chunks(result.width).enumerate() {
                let start = result.offset(index / result.heads, index % result.heads, token);
                out[start..][..row.len()].copy_from_slice(row);
            }
        }
        Ok(())
    }

    /// How many of the `keys` are within the mask.
    pub(super) fn masked_keys(&self, mask: Operand, keys: usize) -> usize {
        match *mask.shape {
            [.., 1] if self.stretches_mask => keys,
            [.., len] if !mask.is_absent() => len,
            _ => keys,
        }
    }

    /// Those of `len` keys that a query at `position` sees.
    pub(super) fn seen(&self, position: i128, len: usize) -> Range<usize> {
        let key = |position: i128| position.clamp(0, len as i128) as usize;
        let end = self.after.map_or(len, |after| key(position + after as i128 + 1));
        self.before.map_or(0, |before| key(position - before as i128))..end
    }
}

/// What an element of a mask adds to its score.
pub(super) fn bias_at(mask: TensorView, at: usize) -> f32 {
    match mask.dtype() {
        DType::Bool => bias_of(mask.as_bytes()[at]),
        _ => mask.values()[at],
    }
}

fn bias_of(is_seen: u8) -> f32 {
    if is_seen == 0 { f32::NEG_INFINITY } else { 0.0 }
}
