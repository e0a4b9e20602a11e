//! A cache that a file passes in and out, and that keeps only the tokens near its window.
//!
//! Its rows start with the latest tokens, in order. When it is full, it drops at once all that have left
//! the window, so how many it holds follows from the sequence's length alone.

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{List, Operand, Operator, exactly, single};
use crate::tensor::{TensorType, TensorView, TensorViewMut};

#[derive(Clone, Copy, Debug)]
pub(super) struct WindowCache {
    window: usize,
    capacity: usize,
}

impl WindowCache {
    pub(super) fn new(window: usize, capacity: usize) -> Result<Self> {
        ensure!(
            window <= capacity,
            Value,
            "the cache has room for {capacity} tokens, but must hold the window of {window}"
        );
        Ok(Self { window, capacity })
    }

    /// How many tokens it holds of a sequence of `len`.
    pub(super) fn held(self, len: usize) -> usize {
        len - len.saturating_sub(self.capacity).next_multiple_of(self.capacity - self.window + 1)
    }
}

/// Cuts the keys or the values that attention has read back to a cache. Inputs: those and their spans, as
/// [`ExtendCache`](super::ExtendCache) gave them, and the cache and the lengths that it took.
#[derive(Debug)]
pub(crate) struct TrimCache {
    pub window: usize,
}

impl Operator for TrimCache {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [_, _, past, _] = exactly(inputs)?;
        single(past.with_shape(past.shape))
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [extended, spans, past, lengths] = exactly(inputs)?;
        let [_, heads, capacity, width] = Operand::from(past).dims("the cache")?;
        let cache = WindowCache::new(self.window, capacity)?;
        let sources = extended.values::<f32>().chunks(extended.shape()[2] * width);
        for (index, (out, source)) in
            outputs[0].values().chunks_mut(capacity * width).zip(sources).enumerate()
        {
            let end = spans.values::<i64>()[2 * (index / heads) + 1] as usize;
            let held = cache.held((i64::from(lengths.values::<i32>()[index / heads]) + 1) as usize);
            let (kept, unused) = out.split_at_mut(held * width);
            kept.copy_from_slice(&source[(end - held) * width..end * width]);
            unused.fill(0.0);
        }
        Ok(())
    }
}
