//! Attention over keys and values that the node keeps between runs, in float16.

use demitasse_kernels::{HeadCache, KeysAndValues};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::heads::{Causal, Heads};
use super::tasks::Scoring;
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::state::{NodeState, NodeStates, StateId};
use crate::ops::{Operand, exactly};
use crate::tensor::{DType, TensorView};

/// It keeps the tokens that have left a window too, so it can go back to any length.
#[derive(Debug)]
struct Cache {
    heads: Vec<HeadCache>,
    width: usize,
}

impl Cache {
    fn tokens(&self) -> usize {
        self.heads[0].tokens()
    }

    fn bytes_for(&self, tokens: usize) -> usize {
        self.heads[0].bytes_for(tokens).saturating_mul(self.heads.len())
    }

    /// Takes keys and values that are `[tokens, heads * width]`.
    fn append(&mut self, cx: Context, keys: &[f32], values: &[f32]) {
        let (width, row) = (self.width, self.heads.len() * self.width);
        cx.sized_for(2 * keys.len()).for_each(
            self.heads.iter_mut().enumerate(),
            |(index, head)| {
                let mut halves = vec![f16::ZERO; 2 * width];
                let (key, value) = halves.split_at_mut(width);
                for start in (index * width..keys.len()).step_by(row) {
                    key.convert_from_f32_slice(&keys[start..][..width]);
                    value.convert_from_f32_slice(&values[start..][..width]);
                    head.push(key.reinterpret_cast(), value.reinterpret_cast());
                }
            },
        );
    }
}

impl NodeState for Cache {
    fn bytes(&self) -> usize {
        self.bytes_for(self.tokens())
    }

    fn reachable(&self, len: usize) -> usize {
        len
    }

    fn truncate(&mut self, len: usize) {
        self.heads.iter_mut().for_each(|head| head.truncate(len));
    }
}

/// Checks the inputs of [`Form::Cached`](super::Form::Cached).
pub(super) fn check(heads: Heads, inputs: &[Operand]) -> Result<()> {
    let [queries, keys, values] = exactly(inputs)?;
    queries.require_dtype("the tensor of queries", &[DType::F32])?;
    let ([rows, channels], [tokens, _]) =
        (queries.dims("the tensor of queries")?, keys.dims("the tensor of keys")?);
    ensure!(rows <= tokens, Value, "there are {rows} queries, but only {tokens} new keys");
    let shape = [tokens, heads.keys * heads.width(channels)?];
    keys.require("the tensor of keys", DType::F32, &shape)?;
    values.require("the tensor of values", DType::F32, &shape)
}

pub(super) fn run(
    mut cx: Context,
    scoring: &Scoring,
    (heads, window): (Heads, Option<usize>),
    (states, id): (&mut NodeStates, StateId),
    inputs: &[TensorView],
    out: &mut [f32],
) -> Result<()> {
    let [queries, keys, values] = exactly(inputs)?;
    let (position, width) = (states.len, heads.width(queries.shape()[1])?);
    let cache = states.get(id, || Cache {
        heads: (0..heads.keys).map(|_| HeadCache::new(cx.isa, width, width)).collect(),
        width,
    });
    ensure!(
        (cache.tokens(), cache.width) == (position, width),
        Value,
        "the cache has {} tokens with heads of {}, but the run is at position {position} with heads of {width}",
        cache.tokens(),
        cache.width
    );
    let (tokens, len) = (queries.shape()[0], position + keys.shape()[0]);
    let growth = cache.bytes_for(len) - cache.bytes();
    cx.memory.take(growth, format_args!("growing the cache to {len} tokens"))?;
    cache.append(cx, keys.values(), values.values());

    let head = |index: usize| KeysAndValues::Cached(&cache.heads[index]);
    let (queries, spans) = (queries.values(), &[[len - tokens, len]]);
    Causal { heads, window, tokens, width, queries, spans, bias: None, sinks: &[], head: &head }
        .attend(cx, scoring, out)
}
