//! Causal attention whose keys and values are kept from one call to the next.

use std::ops::Range;

use demitasse_kernels::{FilterShape, Filters, ScoresToWeights};

use super::head::{Head, MIN_PACKED_ROWS, ROWS};
use super::rotary::{Angles, Pairs};
use super::sizes::{Dimensions, Heads};
use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, Operator, exactly};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// About how many queries share one packing of the keys. With fewer, a causal mask wastes less.
const TASK_ROWS: usize = 4 * ROWS;

/// Inputs, of which those in brackets may be [absent](Operand::is_absent):
///
/// | | |
/// |---|---|
/// | queries, [keys, values] | `[batch, tokens, heads * width]`. Alone, the first has all three side by side. |
/// | [past keys, past values] | `[batch, heads, past, width]` |
/// | each sequence's length less one, and the longest length | int32 |
/// | [cosines, sines], [positions] | To rotate the queries and the new keys |
/// | [bias] | `[batch or 1, heads or 1, tokens, longest length]` |
///
/// Outputs: the result, and the keys and the values with the new ones after the past ones.
#[derive(Debug)]
pub(crate) struct CachedAttention {
    pub heads: Heads,
    /// By default, one over the root of a head's width.
    pub scale: Option<f32>,
    /// A score `s` becomes `cap * tanh(s / cap)`.
    pub cap: Option<f32>,
    /// The most tokens that one sees, with itself.
    pub window: usize,
    pub pairing: Pairs,
}

/// One run.
struct Call<'a> {
    op: &'a CachedAttention,
    /// The queries, keys and values of the new tokens.
    new: [TensorView<'a>; 3],
    /// The cached keys and values.
    cached: [TensorView<'a>; 2],
    bias: TensorView<'a>,
    sizes: Dimensions,
    /// As [`Dimensions::spans`] gives them.
    spans: Vec<[usize; 2]>,
    /// The tables, and each new token's row in them.
    angles: Option<(Angles<'a>, Vec<usize>)>,
}

impl Operator for CachedAttention {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let sizes @ Dimensions { batch, tokens, width, .. } = Dimensions::new(self.heads, inputs)?;
        let cache = TensorType::new(DType::F32, &[batch, self.heads.keys, sizes.present(), width]);
        let result = TensorType::new(DType::F32, &[batch, tokens, self.heads.queries * width]);
        Ok(smallvec::smallvec![result, cache.clone(), cache])
    }

    fn run(
        &self,
        mut cx: Context,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let [out, keys, values] = outputs else { unreachable!("there are three outputs") };
        let (call, out, keys, values) =
            (Call::new(self, inputs)?, out.values::<f32>(), keys.values(), values.values());
        let sizes @ Dimensions { tokens, width, total, .. } = call.sizes;
        for (part, cache) in [(1, &mut *keys), (2, &mut *values)] {
            let len = sizes.present() * width;
            cx.sized_for(cache.len() / 2).for_each_share(cache, len, |first, caches| {
                (first..)
                    .zip(caches.chunks_mut(len))
                    .for_each(|(head, cache)| call.extend(part, head, cache));
            });
        }
        if out.is_empty() {
            return Ok(());
        }

        // By sequence, head of keys, token and head of the group, so that each task's rows are together.
        let (group, mut mixed) = (call.group(), cx.zeros(DType::F32, &[out.len()])?);
        let packed = [[total, width], [width, total]].map(|[filters, channels]| {
            Filters::packed_bytes(cx.isa, FilterShape::dense(filters, channels))
        });
        let scratch =
            packed.into_iter().fold((ROWS + 2) * size_of::<f32>() * total, usize::saturating_add);
        let cx = cx
            .with_scratch(scratch, "packing the keys and the values")?
            .sized_for(out.len().saturating_mul(total) / 8);
        let (mut view, at_once) = (mixed.view_mut(), TASK_ROWS.div_ceil(group));
        let tasks = view.values().chunks_mut(tokens * group * width).enumerate().flat_map(
            |(head, rows)| {
                (0..)
                    .step_by(at_once)
                    .zip(rows.chunks_mut(at_once * group * width))
                    .map(move |task| (head, task))
            },
        );
        cx.for_each(tasks, |(index, (first, rows))| {
            let start = index * sizes.present() * width;
            let head = Head { keys: &keys[start..], values: &values[start..], width };
            if !cx.is_stopped() {
                call.attend(cx.serial(), (index, head), first, rows);
            }
        });
        for (index, rows) in mixed.view().values().chunks(group * width).enumerate() {
            let (sequence, head) =
                (index / tokens / self.heads.keys, index / tokens % self.heads.keys);
            let token = sequence * tokens + index % tokens;
            out[(token * self.heads.keys + head) * rows.len()..][..rows.len()]
                .copy_from_slice(rows);
        }
        Ok(())
    }
}

impl<'a> Call<'a> {
    fn new(op: &'a CachedAttention, inputs: &'a [TensorView<'a>]) -> Result<Self> {
        let sizes = Dimensions::new(
            op.heads,
            &inputs.iter().map(|&input| input.into()).collect::<Vec<_>>(),
        )?;
        let [queries, keys, values, past_keys, past_values, lengths, _, cos, sin, positions, bias] =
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
        Ok(Self { op, new, cached, bias, sizes, angles: angles.map(rows).transpose()?, spans })
    }

    /// The heads of queries for each head of keys.
    fn group(&self) -> usize {
        self.op.heads.queries / self.op.heads.keys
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

    /// Fills the `rows` of one head's group, for the new tokens from `first` on.
    fn attend(&self, cx: Context, (index, head): (usize, Head), first: usize, rows: &mut [f32]) {
        let (op, Dimensions { tokens, width, total, .. }, group) =
            (self.op, self.sizes, self.group());
        let (sequence, first_head) = (index / op.heads.keys, index % op.heads.keys * group);
        for (row, out) in rows.chunks_mut(width).enumerate() {
            self.read(0, sequence * tokens + first + row / group, first_head + row % group, out);
        }
        let seen_by = |row: usize| -> Range<usize> {
            let [past, len] = self.spans[sequence];
            let end = len.min(past + first + row / group + 1);
            end.saturating_sub(op.window)..end
        };
        let seen = seen_by(0).start..seen_by(rows.len() / width - 1).end;
        let scale = op.scale.unwrap_or_else(|| (width as f32).sqrt().recip());
        let (mut softmax, zeros) =
            (ScoresToWeights::new(op.cap.unwrap_or(scale), seen.len()), vec![0.0; total]);
        let bias = |row: usize| match *self.bias.shape() {
            [sequences, heads, ..] => {
                let matrix = sequence % sequences * heads + (first_head + row % group) % heads;
                &self.bias.values()[(matrix * tokens + first + row / group) * total..]
            }
            _ => &zeros[..],
        };
        let weigh = |row: usize, scores: &mut [f32]| {
            let own = seen_by(row);
            let (before, rest) = scores.split_at_mut(own.start - seen.start);
            let (scores, after) = rest.split_at_mut(own.len());
            if let Some(cap) = op.cap {
                scores.iter_mut().for_each(|score| *score = libm::tanhf(*score * scale / cap));
            }
            match &bias(row)[own] {
                // A padding token has every key masked, so its softmax would be NaN, which the next
                // layer would spread to every token. It gets zeros instead.
                bias if bias.iter().all(|&term| term == f32::NEG_INFINITY) => scores.fill(0.0),
                bias => softmax.apply(cx.isa, scores, bias),
            }
            before.fill(0.0);
            after.fill(0.0);
        };
        let packs = tokens * group >= MIN_PACKED_ROWS;
        cx.polling(|poll| head.tokens(seen.clone()).attend((cx.isa, poll), packs, rows, weigh));
    }
}
