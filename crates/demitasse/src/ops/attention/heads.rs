//! Causal attention on tokens whose heads lie side by side.

use std::ops::Range;

use demitasse_kernels::{KeysAndValues, Query, Strided};

use super::tasks::{Groups, Scoring};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{Operand, exactly};
use crate::tensor::{DType, TensorView};

/// Each head of keys and values serves an equal group of the heads of queries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub queries: usize,
    pub keys: usize,
}

impl Heads {
    /// The channels of a head, if a token's queries have so many `channels` in all.
    pub(super) fn width(self, channels: usize) -> Result<usize> {
        let Self { queries, keys } = self;
        ensure!(
            queries > 0 && queries.is_multiple_of(keys),
            Value,
            "there are {queries} heads of queries, but that must be a positive multiple of the {keys} heads of keys"
        );
        ensure!(
            channels > 0 && channels.is_multiple_of(queries),
            Value,
            "the queries have {channels} channels, which cannot be split into {queries} heads"
        );
        Ok(channels / queries)
    }
}

/// One run, on queries that are `[sequences, tokens, heads * width]`.
pub(super) struct Causal<'a> {
    pub heads: Heads,
    pub window: Option<usize>,
    pub tokens: usize,
    pub width: usize,
    pub queries: &'a [f32],
    /// For each sequence, its first query's position and its number of keys.
    pub spans: &'a [[usize; 2]],
    pub bias: Option<TensorView<'a>>,
    /// One for each head of queries, one for all, or none.
    pub sinks: &'a [f32],
    /// A head of keys and values, which is counted over the sequences.
    pub head: &'a (dyn Fn(usize) -> KeysAndValues<'a> + Sync),
}

impl<'a> Causal<'a> {
    pub(super) fn attend(&self, mut cx: Context, scoring: &Scoring, out: &mut [f32]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let &Self { heads, tokens, width, .. } = self;
        let (members, keys) =
            (heads.queries / heads.keys, self.spans.iter().map(|span| span[1]).max());
        let sink = |group: usize, row: usize| {
            &self.sinks[(group % heads.keys * members + row % members) % self.sinks.len()..]
        };
        let groups = Groups {
            rows: tokens * members,
            depth: width,
            width,
            keys: keys.unwrap_or(0).min(self.window.unwrap_or(usize::MAX).saturating_add(tokens)),
            masked: 0.0,
            head: &|group| (self.head)(group),
            queries: &|group, rows| self.queries(group, rows),
            sink: if self.sinks.is_empty() { None } else { Some(&sink) },
        };
        if tokens == 1 || heads.keys == 1 {
            return groups.attend(cx, scoring, out);
        }
        let mut by_group = cx.zeros(DType::F32, &[out.len()])?;
        groups.attend(cx, scoring, by_group.view_mut().values())?;
        for (index, rows) in by_group.view().values().chunks(members * width).enumerate() {
            let (group, token) = (index / tokens, index % tokens);
            let place = (group / heads.keys * tokens + token) * heads.keys + group % heads.keys;
            out[place * rows.len()..][..rows.len()].copy_from_slice(rows);
        }
        Ok(())
    }

    /// A group's rows go by token and then by head, so that neighbours see nearly the same keys.
    fn queries(&self, group: usize, rows: Range<usize>) -> Vec<Query<'a>> {
        let &Self { heads, tokens, width, .. } = self;
        let (members, sequence) = (heads.queries / heads.keys, group / heads.keys);
        let ([position, keys], first_head) = (self.spans[sequence], group % heads.keys * members);
        let query = |row: usize| {
            let (token, head) = (row / members, first_head + row % members);
            let end = keys.min(position + token + 1);
            let bias = self.bias.map(|bias| {
                let &[sequences, heads, _, len] = bias.shape() else {
                    unreachable!("it has rank 4")
                };
                let matrix = sequence % sequences * heads + head % heads;
                &bias.values()[(matrix * tokens + token) * len..]
            });
            Query {
                channels: &self.queries
                    [((sequence * tokens + token) * heads.queries + head) * width..],
                seen: self.window.map_or(0, |window| end.saturating_sub(window))..end,
                bias,
                filled: None,
            }
        };
        rows.map(query).collect()
    }
}

/// Checks the inputs of [`Form::Batch`](super::Form::Batch).
pub(super) fn check_batch(heads: Heads, inputs: &[Operand]) -> Result<()> {
    let [queries, keys, values, spans, bias, sinks] = exactly(inputs)?;
    queries.require_dtype("the tensor of queries", &[DType::F32])?;
    let [batch, tokens, channels] = queries.dims("the tensor of queries")?;
    let [_, _, capacity, _] = keys.dims("the tensor of keys")?;
    let shape = [batch, heads.keys, capacity, heads.width(channels)?];
    keys.require("the tensor of keys", DType::F32, &shape)?;
    values.require("the tensor of values", DType::F32, &shape)?;
    spans.require("the tensor of spans", DType::I64, &[batch, 2])?;
    sinks.require_if_given(
        "the list of sinks",
        DType::F32,
        &[heads.queries][..sinks.rank().min(1)],
    )?;
    if bias.is_absent() {
        return Ok(());
    }
    let [sequences, own_heads, _, len] = bias.dims("the bias")?;
    let or_one = |own, size| if own == 1 { 1 } else { size };
    let shape = [or_one(sequences, batch), or_one(own_heads, heads.queries), tokens, len];
    bias.require("the bias", DType::F32, &shape)
}

pub(super) fn run_batch(
    cx: Context,
    scoring: &Scoring,
    (heads, window): (Heads, Option<usize>),
    inputs: &[TensorView],
    out: &mut [f32],
) -> Result<()> {
    let [queries, keys, values, spans, bias, sinks] = exactly(inputs)?;
    let (tokens, capacity, width) = (queries.shape()[1], keys.shape()[2], keys.shape()[3]);
    let bias = (!Operand::from(bias).is_absent()).then_some(bias);
    let most = bias.map_or(capacity, |bias| capacity.min(bias.shape()[3]));
    let checked = |&[position, len]: &[i64; 2]| {
        ensure!(
            (0..=len).contains(&position) && len <= most as i64,
            Value,
            "a sequence has {len} keys and a query at {position}, but the keys and any bias have room for {most}"
        );
        Ok([position as usize, len as usize])
    };
    let spans: Vec<_> = spans.values().as_chunks().0.iter().map(checked).collect::<Result<_>>()?;
    let head = |index: usize| {
        KeysAndValues::Floats([keys, values].map(|all| Strided {
            values: &all.values()[index * capacity * width..],
            token_stride: width,
            channel_stride: 1,
        }))
    };
    let sinks = if sinks.is_empty() { &[] } else { sinks.values() };
    let (queries, spans) = (queries.values(), &spans[..]);
    Causal { heads, window, tokens, width, queries, spans, bias, sinks, head: &head }
        .attend(cx, scoring, out)
}
