//! Finding each key's shard.
//!
//! Keys are counted in chunks. The counts say where each chunk's rows lie in each shard, so threads
//! can move different chunks at once and still keep the keys' order.

use demitasse_kernels::{self as kernels, ShardIds, ShardIdsMut};
use smallvec::smallvec;

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::keys::{as_keys, check_key_type};
use crate::ops::{List, Operand, Operator, evaluate, exactly};
use crate::tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut, cast_mut};

/// Every shard gets tensors of its own, so an absurd number of them would exhaust the memory.
const MAX_SHARDS: usize = 1 << 20;

/// Input: keys. Outputs: the shard of each, and counts of shape `[chunks, shards]`.
#[derive(Debug)]
pub(crate) struct Route {
    pub shards: usize,
}

/// The keys of a chunk: enough that its work for each shard is small beside its work for each key.
fn chunk_len(shards: usize) -> usize {
    (1 << 15).max(256 * shards)
}

impl Route {
    pub(super) fn evaluate(cx: Context, keys: TensorView, shards: usize) -> Result<List<Tensor>> {
        evaluate(cx, &Self { shards }, &[keys])
    }
}

impl Operator for Route {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let ([keys], shards) = (exactly(inputs)?, self.shards);
        check_key_type(&keys)?;
        ensure!(
            (1..=MAX_SHARDS).contains(&shards),
            Value,
            "the number of shards is {shards}, but must be from 1 to {MAX_SHARDS}"
        );
        let id = if shards <= 256 { DType::U8 } else { DType::U32 };
        let counts = [keys.len().div_ceil(chunk_len(shards)), shards];
        Ok(smallvec![TensorType::new(id, &[keys.len()]), TensorType::new(DType::U64, &counts)])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [ids, counts] = outputs else { unreachable!("there are two outputs") };
        let (keys, chunk, id) = (as_keys(inputs[0]), chunk_len(self.shards), ids.dtype());
        let ids = ids.as_bytes_mut().chunks_mut(chunk * id.size());
        let tasks = ids.zip(counts.values::<u64>().chunks_mut(self.shards)).enumerate();
        cx.sized_for(inputs[0].len() / 2).for_each(tasks, |(index, (ids, counts))| {
            let keys = keys.part(index * chunk, ids.len() / id.size());
            let ids = match id {
                DType::U8 => ShardIdsMut::U8(ids),
                _ => ShardIdsMut::U32(cast_mut(ids)),
            };
            // Neighbouring chunks' counts share a cache line, so each is counted elsewhere.
            let mut own = vec![0; counts.len()];
            kernels::route(cx.isa, keys, ids, &mut own);
            counts.copy_from_slice(&own);
        });
        Ok(())
    }
}

/// The outputs of [`Route`].
#[derive(Clone, Copy)]
pub(super) struct Routes<'a> {
    pub ids: ShardIds<'a>,
    pub keys: usize,
    pub shards: usize,
    counts: &'a [u64],
}

/// Consecutive keys.
pub(super) struct Chunk<'a> {
    pub first: usize,
    pub len: usize,
    pub ids: ShardIds<'a>,
    counts: &'a [u64],
}

impl<'a> Routes<'a> {
    pub(super) fn new(ids: TensorView<'a>, counts: TensorView<'a>) -> Self {
        let keys = ids.len();
        let ids = match ids.dtype() {
            DType::U8 => ShardIds::U8(ids.values()),
            _ => ShardIds::U32(ids.values()),
        };
        Self { ids, keys, shards: counts.shape()[1], counts: counts.values() }
    }

    /// How many keys the shard has.
    pub(super) fn count(self, shard: usize) -> usize {
        self.counts.iter().skip(shard).step_by(self.shards).sum::<u64>() as usize
    }

    pub(super) fn chunks(self) -> impl Iterator<Item = Chunk<'a>> {
        let full = chunk_len(self.shards);
        self.counts.chunks(self.shards).enumerate().map(move |(index, counts)| {
            let (first, len) = (index * full, full.min(self.keys - index * full));
            Chunk { first, len, ids: self.ids.part(first, len), counts }
        })
    }
}

impl Chunk<'_> {
    /// How many bytes of each shard are this chunk's.
    pub(super) fn part_sizes(&self, row_bytes: usize) -> impl Iterator<Item = usize> {
        self.counts.iter().map(move |&count| count as usize * row_bytes)
    }
}
