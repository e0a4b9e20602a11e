//! Appends new tokens to keys and values that a file passes in and out of each run.

use super::rotary::{Angles, Pairs};
use super::sizes::Dimensions;
use crate::context::Context;
use crate::error::Result;
use crate::ops::attention::Heads;
use crate::ops::{List, Operand, Operator, exactly};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Inputs, of which those in brackets may be [absent](Operand::is_absent):
///
/// | | |
/// |---|---|
/// | queries, [keys, values] | `[batch, tokens, heads * width]`. Alone, the first has all three side by side. |
/// | [past keys, past values] | `[batch, heads, past, width]` |
/// | each sequence's length less one, and the longest length | int32 |
/// | [cosines, sines], [positions] | To rotate the queries and the new keys |
/// | [bias] | `[batch or 1, heads or 1, tokens, longest length]`. It is only checked. |
///
/// The outputs are the first four inputs of attention's [`Form::Batch`](crate::ops::attention::Form):
/// the queries, the keys and the values with the new ones after the past ones, and the spans.
#[derive(Debug)]
pub(crate) struct ExtendCache {
    pub heads: Heads,
    pub pairing: Pairs,
    /// The window, if the cache keeps only the tokens near it. The outputs then have room for all the new
    /// ones, until [`TrimCache`](super::TrimCache) cuts them back.
    pub window: Option<usize>,
}

/// One run.
struct Call<'a> {
    op: &'a ExtendCache,
    /// The queries, keys and values of the new tokens.
    new: [TensorView<'a>; 3],
    /// The cached keys and values.
    cached: [TensorView<'a>; 2],
    sizes: Dimensions,
    /// As [`Dimensions::in_cache`] gives them.
    spans: Vec<[usize; 2]>,
    /// The tables, and each new token's row in them.
    angles: Option<(Angles<'a>, Vec<usize>)>,
}

impl Operator for ExtendCache {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let sizes @ Dimensions { batch, tokens, width, .. } =
            Dimensions::new(self.heads, self.window, inputs)?;
        let cache = TensorType::new(DType::F32, &[batch, self.heads.keys, sizes.present(), width]);
        let queries = TensorType::new(DType::F32, &[batch, tokens, self.heads.queries * width]);
        Ok(smallvec::smallvec![
            queries,
            cache.clone(),
            cache,
            TensorType::new(DType::I64, &[batch, 2])
        ])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [queries, keys, values, spans] = outputs else {
            unreachable!("there are four outputs")
        };
        let (call, queries) = (Call::new(self, inputs)?, queries.values());
        let (width, heads) = (call.sizes.width, self.heads.queries);
        cx.sized_for(queries.len()).for_each_share(queries, width, |first, queries| {
            for (index, query) in (first..).zip(queries.chunks_mut(width)) {
                call.read(0, index / heads, index % heads, query);
            }
        });
        for (part, cache) in [(1, keys.values()), (2, values.values())] {
            let len = call.sizes.present() * width;
            cx.sized_for(cache.len() / 2).for_each_share(cache, len, |first, caches| {
                (first..)
                    .zip(caches.chunks_mut(len))
                    .for_each(|(head, cache)| call.extend(part, head, cache));
            });
        }
        for (out, &count) in spans.values().iter_mut().zip(call.spans.as_flattened()) {
            *out = count as i64;
        }
        Ok(())
    }
}

impl<'a> Call<'a> {
    fn new(op: &'a ExtendCache, inputs: &'a [TensorView<'a>]) -> Result<Self> {
        let sizes = Dimensions::new(
            op.heads,
            op.window,
            &inputs.iter().map(|&input| input.into()).collect::<Vec<_>>(),
        )?;
        let [queries, keys, values, past_keys, past_values, lengths, _, cos, sin, positions, _] =
            exactly(inputs)?;
        let (new, cached) = ([queries, keys, values], [past_keys, past_values]);
        let (spans, tokens) = (sizes.spans(lengths.values())?, sizes.tokens);
        let angles = (cos.shape().len() == 2).then(|| Angles::new([cos, sin], op.pairing));
        let position = |token: usize| match spans[token / tokens] {
            _ if !positions.is_empty() => positions.values()[token],
            [past, len] => (past + token % tokens).min(len - 1) as i64,
        };
        let rows = |angles: Angles<'a>| {
            let rows = (0..sizes.batch * tokens).map(|token| angles.row(position(token)));
            rows.collect::<Result<_>>().map(|rows| (angles, rows))
        };
        let angles = angles.map(rows).transpose()?;
        let spans = spans.into_iter().map(|span| sizes.in_cache(span)).collect();
        Ok(Self { op, new, cached, sizes, angles, spans })
    }

    /// Writes a head of a new token, which is counted over the batch. The `part` is 0 for queries, 1 for
    /// keys and 2 for values.
    #[inline(always)]
    fn read(&self, part: usize, token: usize, head: usize, out: &mut [f32]) {
        let Heads { queries, keys } = self.op.heads;
        let (source, first) = match self.new[part].shape().len() {
            3 => (self.new[part], 0),
            _ => (self.new[0], queries + (part - 1) * keys),
        };
        let start = token * source.shape()[2] + (first + head) * out.len();
        out.copy_from_slice(&source.values()[start..][..out.len()]);
        if let Some((angles, rows)) = self.angles.as_ref().filter(|_| part < 2) {
            angles.rotate(rows[token], None, out);
        }
    }

    /// Writes the cache of one head, which is counted over the batch.
    fn extend(&self, part: usize, index: usize, cache: &mut [f32]) {
        let (Dimensions { tokens, width, past, .. }, heads) = (self.sizes, self.op.heads.keys);
        let (old, rest) = cache.split_at_mut(self.spans[index / heads][0] * width);
        let (new, unused) = rest.split_at_mut(tokens * width);
        if !old.is_empty() {
            old.copy_from_slice(
                &self.cached[part - 1].values()[index * past * width..][..old.len()],
            );
        }
        for (token, out) in (index / heads * tokens..).zip(new.chunks_mut(width)) {
            self.read(part, token, index % heads, out);
        }
        unused.fill(0.0);
    }
}
