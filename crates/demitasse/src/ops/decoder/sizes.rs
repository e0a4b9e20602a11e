//! The sizes of a cache that a file passes in and out, and the checks of the inputs against them.

use super::rotary::Angles;
use super::window_cache::WindowCache;
use crate::error::{Result, bail, ensure};
use crate::ops::attention::Heads;
use crate::ops::{Operand, exactly};
use crate::tensor::DType;

#[derive(Clone, Copy, Debug)]
pub(super) struct Dimensions {
    pub batch: usize,
    /// The new ones in each sequence.
    pub tokens: usize,
    /// The channels of a head.
    pub width: usize,
    /// The tokens that the cache which is given has room for.
    pub past: usize,
    /// The longest sequence, with its new tokens.
    pub total: usize,
    /// If the cache keeps only the latest tokens.
    pub windowed: Option<WindowCache>,
}

impl Dimensions {
    /// Takes the inputs of [`ExtendCache`](super::ExtendCache).
    pub(super) fn new(heads: Heads, window: Option<usize>, inputs: &[Operand]) -> Result<Self> {
        let [
            queries,
            keys,
            values,
            past_keys,
            past_values,
            lengths,
            total,
            cos,
            sin,
            positions,
            bias,
        ] = exactly(inputs)?;
        queries.require_dtype("the tensor of queries", &[DType::F32])?;
        let [batch, tokens, channels] = queries.dims("the tensor of queries")?;
        let count = if keys.is_absent() {
            heads.queries.saturating_add(heads.keys.saturating_mul(2))
        } else {
            heads.queries
        };
        ensure!(
            channels > 0 && channels.is_multiple_of(count),
            Value,
            "the queries have {channels} channels, which cannot be split into {count} heads"
        );
        let width = channels / count;
        let past =
            if past_keys.is_absent() { 0 } else { past_keys.dims::<4>("the cache of keys")?[2] };
        let pairs = [
            (
                [keys, values],
                ["the tensor of keys", "the tensor of values"],
                &[batch, tokens, heads.keys * width][..],
            ),
            (
                [past_keys, past_values],
                ["the cache of keys", "the cache of values"],
                &[batch, heads.keys, past, width],
            ),
        ];
        for (pair, names, shape) in
            pairs.into_iter().filter(|(pair, ..)| !pair.iter().all(Operand::is_absent))
        {
            for (given, name) in pair.into_iter().zip(names) {
                ensure!(
                    !given.is_absent(),
                    Value,
                    "{name} is missing, but keys and values come together"
                );
                given.require(name, DType::F32, shape)?;
            }
        }
        lengths.require_dtype("seqlens_k", &[DType::I32])?;
        ensure!(
            lengths.len() == batch,
            Value,
            "seqlens_k has shape {:?}, but there are {batch} sequences",
            lengths.shape
        );
        if !(cos.is_absent() && sin.is_absent()) {
            Angles::check([cos, sin], 2, width)?;
        }
        positions.require_if_given("the tensor of positions", DType::I64, &[batch, tokens])?;
        total.require_dtype("total_sequence_length", &[DType::I32])?;
        let total = match *total.values()?.values::<i32>() {
            [total] if total >= 0 => total as usize,
            ref other => bail!(Value, "total_sequence_length is {other:?}, but must be one count"),
        };
        if !bias.is_absent() {
            let [sequences, own_heads, ..] = bias.dims::<4>("the bias")?;
            let or_one = |own, size| if own == 1 { 1 } else { size };
            bias.require(
                "the bias",
                DType::F32,
                &[or_one(sequences, batch), or_one(own_heads, heads.queries), tokens, total],
            )?;
        }
        let windowed = window.map(|window| WindowCache::new(window, past)).transpose()?;
        Ok(Self { batch, tokens, width, past, total, windowed })
    }

    /// The tokens that the new cache has room for. A caller may keep one that is longer than it needs.
    pub(super) fn present(self) -> usize {
        if self.windowed.is_some() { self.past + self.tokens } else { self.total.max(self.past) }
    }

    /// A sequence's span, counted from the first token that the cache still holds.
    pub(super) fn in_cache(self, [past, len]: [usize; 2]) -> [usize; 2] {
        let dropped = self.windowed.map_or(0, |cache| past - cache.held(past));
        [past - dropped, len - dropped]
    }

    /// For each sequence, how many tokens come from the cache, and how many it has in all. `lengths`
    /// are one less than the latter. A first call may pad its sequences at their ends.
    pub(super) fn spans(self, lengths: &[i32]) -> Result<Vec<[usize; 2]>> {
        let Self { tokens, past, total, .. } = self;
        ensure!(
            total >= tokens && (total <= past + tokens || self.windowed.is_some()),
            Value,
            "the sequence has {total} tokens in all, as its mask counts them, but {tokens} are new and the cache holds {past}"
        );
        let least = if tokens == total { 1 } else { tokens };
        let span = |(index, &length): (usize, &i32)| match usize::try_from(i64::from(length) + 1) {
            Ok(len) if (least..=total).contains(&len) => Ok([len.saturating_sub(tokens), len]),
            _ => bail!(
                Value,
                "seqlens_k[{index}] is {length}, but must be from {} to {}",
                least as i64 - 1,
                total as i64 - 1
            ),
        };
        lengths.iter().enumerate().map(span).collect()
    }
}
