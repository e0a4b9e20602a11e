//! Sharing attention out among threads.

use std::ops::Range;
use std::sync::Mutex;

use demitasse_kernels::{
    Attention as Kernel, AttentionScratch, FloatMap, KEY_TILE, KeysAndValues, Mix, Query, Strided,
};

use crate::context::{Context, lock};
use crate::error::Result;
use crate::ops::elementwise::{Fused, map_floats};

/// The most queries that share one reading of the keys.
const MAX_TASK_ROWS: usize = 288;

/// Up to this many queries, reading the keys takes much of the time, so no two threads read the same.
const FEW_ROWS: usize = 24;

/// Causal tasks differ in length, so each thread needs several to end with the others.
const TASKS_PER_THREAD: usize = 4;

/// How the product of a query and a key becomes a weight.
#[derive(Debug, Default)]
pub(crate) struct Scoring {
    /// By default, one over the root of a head's channels.
    pub scale: Option<f32>,
    /// Before its bias is added, a scaled score `s` becomes `softcap * tanh(s / softcap)`.
    pub softcap: Option<f32>,
    /// Any function that follows the first product, and any that follows the softmax.
    pub quantizers: [Option<Fused>; 2],
}

/// Groups of queries, each of which shares one head of keys and values. No size is 0.
pub(super) struct Groups<'a> {
    /// The queries in a group.
    pub rows: usize,
    /// The channels of a query or a key.
    pub depth: usize,
    /// The channels of a value.
    pub width: usize,
    /// The most keys that a group has.
    pub keys: usize,
    /// The result of a query whose keys are all masked.
    pub masked: f32,
    pub head: &'a (dyn Fn(usize) -> KeysAndValues<'a> + Sync),
    /// Some rows of a group.
    pub queries: &'a (dyn Fn(usize, Range<usize>) -> Vec<Query<'a>> + Sync),
    /// For a row of a group, a list that starts with the score of one more key, whose value is 0.
    pub sink: Option<&'a (dyn Fn(usize, usize) -> &'a [f32] + Sync)>,
}

impl Groups<'_> {
    /// Fills `out`, which is `[groups, rows, width]`.
    pub(super) fn attend(&self, cx: Context, scoring: &Scoring, out: &mut [f32]) -> Result<()> {
        let (isa, &Self { rows, depth, width, keys, .. }) = (cx.isa, self);
        let maps = scoring.quantizers.each_ref().map(|quantizer| {
            let quantizer = quantizer.as_ref()?;
            Some(move |values: &[f32], out: &mut [f32]| map_floats(isa, quantizer, values, out))
        });
        let [quantize_scores, quantize_weights] =
            maps.each_ref().map(|map| map.as_ref().map(|map| map as FloatMap));
        let scale = scoring.scale.unwrap_or_else(|| (depth as f32).sqrt().recip());
        let softcap = scoring.softcap;
        let kernel = Kernel { depth, width, scale, softcap, quantize_scores, quantize_weights };

        let (groups, scratch) =
            (out.len() / (rows * width), kernel.scratch_bytes(rows.min(MAX_TASK_ROWS), keys));
        // Reading a key from memory takes about as long as eight queries' products with it.
        let products = (groups * (rows + 8)).saturating_mul(keys).saturating_mul(depth + width);
        let cx = cx.with_scratch(scratch, "attention's scratch")?.sized_for(products / 32);
        let wanted = if cx.threads == 1 { 1 } else { TASKS_PER_THREAD * cx.threads };
        let workers = Workers { cx, kernel, idle: Mutex::default() };
        let mixes =
            (groups * rows * (width + 2) * size_of::<f32>()).saturating_mul(keys / KEY_TILE + 1);
        let has_room = mixes.saturating_add(scratch * cx.threads) <= cx.memory.room();
        if groups < wanted && rows <= FEW_ROWS && quantize_weights.is_none() && has_room {
            self.share_tiles(&workers, out);
        } else {
            let parts = wanted.div_ceil(groups).max(rows.div_ceil(MAX_TASK_ROWS));
            self.share_rows(&workers, rows.div_ceil(parts).next_multiple_of(FEW_ROWS), out);
        }
        Ok(())
    }

    /// A task is up to `task_rows` queries of a group, against all their keys.
    fn share_rows(&self, workers: &Workers, task_rows: usize, out: &mut [f32]) {
        let groups = out.chunks_mut(self.rows * self.width).enumerate();
        let tasks = groups.flat_map(|(group, out)| {
            // In a causal group the last rows take longest, so they start first.
            out.chunks_mut(task_rows * self.width).enumerate().rev().map(move |part| (group, part))
        });
        workers.cx.for_each(tasks, |(group, (part, out))| {
            let first = part * task_rows;
            let queries = (self.queries)(group, first..first + out.len() / self.width);
            let tiles = Kernel::tiles(&queries);
            workers.attend(&queries, (self.head)(group), tiles, |mix| {
                self.write(workers, [group, first], mix, out)
            });
        });
    }

    /// A task is a whole group against one tile of its keys.
    fn share_tiles(&self, workers: &Workers, out: &mut [f32]) {
        let outs = out.chunks_mut(self.rows * self.width);
        let groups =
            Vec::from_iter((0..outs.len()).map(|group| (self.queries)(group, 0..self.rows)));
        let no_mixes =
            |queries: &Vec<Query>| vec![Mix::default(); Kernel::tiles(queries).len().max(1)];
        let mut mixes = Vec::from_iter(groups.iter().map(no_mixes));
        let tasks = mixes.iter_mut().enumerate().flat_map(|(group, mixes)| {
            (Kernel::tiles(&groups[group]).start..).zip(mixes).map(move |tile| (group, tile))
        });
        workers.cx.for_each(tasks, |(group, (tile, own))| {
            let head = (self.head)(group);
            workers.attend(&groups[group], head, tile..tile + 1, |mix| own.clone_from(mix));
        });
        if workers.cx.is_stopped() {
            return;
        }
        for (group, (mixes, out)) in mixes.iter_mut().zip(outs).enumerate() {
            let (all, later) = mixes.split_first_mut().expect("a group has at least one mix");
            later.iter().for_each(|mix| all.merge(mix));
            self.write(workers, [group, 0], all, out);
        }
    }

    /// Writes the results of a group's rows from `first` on, whose `mix` has all their keys.
    fn write(&self, workers: &Workers, [group, first]: [usize; 2], mix: &Mix, out: &mut [f32]) {
        let Some(sink) = self.sink else { return mix.write(self.masked, out) };
        let zeros = vec![0.0; self.depth.max(self.width)];
        let query = |row| Query {
            channels: &zeros,
            seen: 0..1,
            bias: Some(sink(group, row)),
            filled: None,
        };
        let queries = Vec::from_iter((first..first + out.len() / self.width).map(query));
        let head = Strided { values: &zeros, token_stride: zeros.len(), channel_stride: 1 };
        workers.attend(&queries, KeysAndValues::Floats([head; 2]), 0..1, |of_sink| {
            let mut all = mix.clone();
            all.merge(of_sink);
            all.write(self.masked, out);
        });
    }
}

/// The kernel, and the buffers that its tasks pass on to each other.
struct Workers<'a> {
    cx: Context<'a>,
    kernel: Kernel<'a>,
    idle: Mutex<Vec<AttentionScratch>>,
}

impl Workers<'_> {
    /// Does nothing after a stop.
    fn attend(
        &self,
        queries: &[Query],
        head: KeysAndValues,
        tiles: Range<usize>,
        finish: impl FnOnce(&Mix),
    ) {
        if self.cx.is_stopped() {
            return;
        }
        let mut scratch = lock(&self.idle).pop().unwrap_or_default();
        self.cx.polling(|poll| {
            finish(self.kernel.attend((self.cx.isa, poll), queries, (head, tiles), &mut scratch));
        });
        lock(&self.idle).push(scratch);
    }
}
