//! The loops over tiles of keys and blocks of queries.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::cache::HeadCache;
use super::mix::{Mix, Total};
use super::panels::{KEY_TILE, Panels, Strided, pack, resized};
use super::product::{MAX_ROWS, multiply};
use super::weights::{Query, exponentiate};
use crate::cpu::Isa;
use crate::poll::Poll;
use crate::simd::{LANES, Line};
use crate::transcendental::tanh;

/// The queries whose scores exist at once. Those stay in the first-level cache.
const BLOCK: usize = 24;

/// Sets each of the second slice to a function of its element of the first.
pub type FloatMap<'a> = &'a (dyn Fn(&[f32], &mut [f32]) + Sync);

/// One head of keys and values.
#[derive(Clone, Copy, Debug)]
pub enum KeysAndValues<'a> {
    /// Each tile is packed as it is reached.
    Floats([Strided<'a>; 2]),
    /// Each tile is read in place.
    Cached(&'a HeadCache),
}

/// `softmax(queries · keys * scale + bias) · values`.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// The channels of a query or a key, which are not 0.
    pub depth: usize,
    /// The channels of a value, which are not 0.
    pub width: usize,
    /// What the products of queries and keys are multiplied by.
    pub scale: f32,
    /// Before its bias is added, a scaled score `s` becomes `softcap * tanh(s / softcap)`.
    pub softcap: Option<f32>,
    /// Applies to the products of queries and keys.
    pub quantize_scores: Option<FloatMap<'a>>,
    /// Applies to the softmax's results. One call must then take all the tiles.
    pub quantize_weights: Option<FloatMap<'a>>,
}

/// One thread's buffers.
#[derive(Debug, Default)]
pub struct AttentionScratch {
    packed: [Vec<Line>; 2],
    block: BlockScratch,
    mix: Mix,
}

#[derive(Debug, Default)]
struct BlockScratch {
    scores: Vec<Line>,
    spare: Vec<Line>,
    sums: Vec<Line>,
}

impl BlockScratch {
    fn map_scores(&mut self, len: usize, map: impl FnOnce(&[f32], &mut [f32])) {
        map(cast_slice(&self.scores[..len]), cast_slice_mut(resized(&mut self.spare, len)));
        std::mem::swap(&mut self.scores, &mut self.spare);
    }
}

/// Some queries against the part of a tile that any of them sees.
struct Block<'a> {
    queries: &'a [Query<'a>],
    /// The index of the first query.
    first: usize,
    /// The tile's first key.
    start: usize,
    /// The keys that are seen, counted within the tile.
    seen: Range<usize>,
    keys: Panels<'a>,
    values: Panels<'a>,
}

impl Block<'_> {
    /// The vectors of a row of keys that hold those which are seen.
    fn vectors(&self) -> Range<usize> {
        self.seen.start / LANES..self.seen.end.div_ceil(LANES)
    }
}

impl Attention<'_> {
    /// The most memory that a scratch takes, for so many `queries` against so many `keys`.
    pub fn scratch_bytes(&self, queries: usize, keys: usize) -> usize {
        let (keys, block) = (keys.min(KEY_TILE), queries.min(BLOCK));
        let matrices = [
            [self.depth, keys],
            [keys, self.width],
            [2 * block, keys],
            [queries + block, self.width],
        ];
        let lines = matrices.map(|[rows, columns]| rows.saturating_mul(columns.div_ceil(LANES)));
        lines.into_iter().fold(0, usize::saturating_add).saturating_mul(size_of::<Line>())
    }

    /// The tiles that hold the keys which any of the `queries` sees.
    pub fn tiles(queries: &[Query]) -> Range<usize> {
        let seen = seen_by_any(queries, 0..usize::MAX);
        seen.start / KEY_TILE..seen.end.div_ceil(KEY_TILE)
    }

    /// Mixes the values in these `tiles` of a `head` for each of the `queries`.
    pub fn attend<'s>(
        &self,
        (isa, poll): (Isa, &Poll),
        queries: &[Query],
        (head, tiles): (KeysAndValues, Range<usize>),
        AttentionScratch { packed, block: scratch, mix }: &'s mut AttentionScratch,
    ) -> &'s Mix {
        mix.reset(queries.len(), self.width);
        let mut for_each_block = |visit: &mut dyn FnMut(&Block)| {
            self.for_each_block((isa, poll), queries, (head, tiles.clone()), packed, visit);
        };
        // Weights can be quantized only once they are final, which takes their totals over all tiles.
        let mut overall = Vec::new();
        if self.quantize_weights.is_some() && tiles.len() > 1 {
            overall.resize(queries.len(), Total::EMPTY);
            for_each_block(&mut |block| {
                let totals = self.weigh(isa, block, scratch);
                let overall = &mut overall[block.first..][..block.queries.len()];
                overall
                    .iter_mut()
                    .zip(totals)
                    .for_each(|(overall, total)| _ = overall.merge(total));
            });
        }
        for_each_block(&mut |block| {
            let mut totals = self.weigh(isa, block, scratch);
            if let Some(quantize) = self.quantize_weights {
                let (vectors, count) = (block.vectors().len(), block.queries.len());
                for (index, row) in scratch.scores.chunks_mut(vectors).take(count).enumerate() {
                    let own = std::mem::replace(&mut totals[index], Total::ONE);
                    let all = overall.get(block.first + index).unwrap_or(&own);
                    let factor = own.factor(all.max) / all.sum;
                    cast_slice_mut(row).iter_mut().for_each(|weight: &mut f32| *weight *= factor);
                }
                scratch.map_scores(count * vectors, quantize);
            }
            self.add_values(isa, block, &totals, scratch, mix);
        });
        if self.quantize_weights.is_some() {
            mix.totals.fill(Total::ONE);
        }
        mix
    }

    fn for_each_block(
        &self,
        (isa, poll): (Isa, &Poll),
        queries: &[Query],
        (head, tiles): (KeysAndValues, Range<usize>),
        packed: &mut [Vec<Line>; 2],
        visit: &mut dyn FnMut(&Block),
    ) {
        for tile in tiles {
            let start = tile * KEY_TILE;
            let in_tile = |queries| seen_by_any(queries, start..start + KEY_TILE);
            let len = in_tile(queries).end;
            let [keys, values] = match head {
                _ if len == 0 => continue,
                KeysAndValues::Cached(cache) => cache.tile(tile),
                KeysAndValues::Floats(floats) => {
                    self.pack(isa, (floats, start..start + len), queries.len(), packed)
                }
            };
            for (index, queries) in queries.chunks(BLOCK).enumerate() {
                let seen = in_tile(queries);
                if poll.stops(queries.len() * seen.len() * (self.depth + self.width) / 16) {
                    return;
                }
                if !seen.is_empty() {
                    visit(&Block { queries, first: index * BLOCK, start, seen, keys, values });
                }
            }
        }
    }

    fn pack<'p>(
        &self,
        isa: Isa,
        ([keys, values], tokens): ([Strided<'p>; 2], Range<usize>),
        queries: usize,
        [for_keys, for_values]: &'p mut [Vec<Line>; 2],
    ) -> [Panels<'p>; 2] {
        let [from_key, from_value] =
            [keys, values].map(|matrix| &matrix.values[tokens.start * matrix.token_stride..]);
        let key_strides = [keys.channel_stride, keys.token_stride];
        let value_strides = [values.token_stride, values.channel_stride];
        let is_read_once = queries <= MAX_ROWS;
        [
            pack(isa, from_key, ([self.depth, tokens.len()], key_strides), is_read_once, for_keys),
            pack(
                isa,
                from_value,
                ([tokens.len(), self.width], value_strides),
                is_read_once,
                for_values,
            ),
        ]
    }

    /// Leaves the numerators of each query's softmax in the scratch's scores, and gives their totals.
    fn weigh(&self, isa: Isa, block: &Block, scratch: &mut BlockScratch) -> [Total; BLOCK] {
        let (queries, vectors) = (block.queries, block.vectors());
        let (len, first_key) = (queries.len() * vectors.len(), block.start + vectors.start * LANES);
        let mut rows = [&[][..]; BLOCK];
        rows.iter_mut().zip(queries).for_each(|(row, query)| *row = query.channels);
        let scores = resized(&mut scratch.scores, len);
        multiply(isa, &rows[..queries.len()], block.keys, [0..self.depth, vectors], scores);
        if let Some(quantize) = self.quantize_scores {
            scratch.map_scores(len, quantize);
        }
        if let Some(softcap) = self.softcap {
            let scores: &mut [f32] = cast_slice_mut(&mut scratch.scores[..len]);
            scores.iter_mut().for_each(|score| *score *= self.scale / softcap);
            scratch.map_scores(len, |scores, out| tanh(isa, scores, out));
        }
        let (scale, mut totals) = (self.softcap.unwrap_or(self.scale), [Total::EMPTY; BLOCK]);
        exponentiate(isa, queries, (first_key, scale), &mut scratch.scores[..len], &mut totals);
        totals
    }

    /// Multiplies the weights in the scratch's scores by the values.
    fn add_values(
        &self,
        isa: Isa,
        block: &Block,
        totals: &[Total; BLOCK],
        scratch: &mut BlockScratch,
        mix: &mut Mix,
    ) {
        let (count, vectors) = (block.queries.len(), self.width.div_ceil(LANES));
        let mut rows = [&[][..]; BLOCK];
        for (row, weights) in rows.iter_mut().zip(scratch.scores.chunks(block.vectors().len())) {
            *row = &cast_slice(weights)[block.seen.start % LANES..];
        }
        let sums = resized(&mut scratch.sums, count * vectors);
        multiply(isa, &rows[..count], block.values, [block.seen.clone(), 0..vectors], sums);
        for (index, sums) in sums.chunks(vectors).enumerate() {
            mix.add(block.first + index, totals[index], cast_slice(sums));
        }
    }
}

/// The least range that has all of these `keys` that any query sees, counted from the first of them.
fn seen_by_any(queries: &[Query], keys: Range<usize>) -> Range<usize> {
    let within = |query: &Query| query.seen.start.max(keys.start)..query.seen.end.min(keys.end);
    let ranges = queries.iter().map(within).filter(|seen| !seen.is_empty());
    let union = ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    union.map_or(0..0, |seen| seen.start - keys.start..seen.end - keys.start)
}
