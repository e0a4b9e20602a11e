//! One head's keys and values in float16, kept in the layout that the products read.

use super::panels::{Halves, KEY_TILE, Layout, Panels};
use crate::cpu::Isa;
use crate::simd::{LANES, Line};

/// Each tile is an allocation of its own, so growing copies nothing.
#[derive(Debug)]
pub struct HeadCache {
    keys: Layout,
    values: Layout,
    /// Each has its keys and then its values.
    tiles: Vec<Box<[Line]>>,
    len: usize,
}

impl HeadCache {
    /// An empty cache for keys of `depth` channels and values of `width`.
    pub fn new(isa: Isa, depth: usize, width: usize) -> Self {
        let (keys, values) = (Layout::new(isa, depth, KEY_TILE), Layout::new(isa, KEY_TILE, width));
        Self { keys, values, tiles: Vec::new(), len: 0 }
    }

    /// How many tokens it holds.
    pub fn tokens(&self) -> usize {
        self.len
    }

    /// The memory that it takes when it holds so many tokens.
    pub fn bytes_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(KEY_TILE).saturating_mul(self.tile_bytes())
    }

    /// Appends a token, given the bits of its float16 values.
    pub fn push(&mut self, key: &[u16], value: &[u16]) {
        assert!(key.len() == self.keys.rows && value.len().div_ceil(LANES) == self.values.vectors);
        let (tile, token) = (self.len / KEY_TILE, self.len % KEY_TILE);
        if token == 0 {
            self.tiles.push(bytemuck::zeroed_slice_box(self.tile_bytes() / size_of::<Line>()));
        }
        let tile: &mut [Halves] = bytemuck::cast_slice_mut(&mut self.tiles[tile]);
        let (keys, values) = tile.split_at_mut(self.keys.len());
        let (first, stride) = (self.keys.index(0, token / LANES), self.keys.stride(token / LANES));
        for (channel, &half) in key.iter().enumerate() {
            keys[first + channel * stride][token % LANES] = half;
        }
        for (vector, halves) in value.chunks(LANES).enumerate() {
            values[self.values.index(token, vector)][..halves.len()].copy_from_slice(halves);
        }
        self.len += 1;
    }

    /// Keeps the first `tokens`, and frees the tiles after them.
    pub fn truncate(&mut self, tokens: usize) {
        self.len = self.len.min(tokens);
        self.tiles.truncate(self.len.div_ceil(KEY_TILE));
    }

    /// The keys and the values of a tile. Those after the last token are stale.
    pub(super) fn tile(&self, index: usize) -> [Panels<'_>; 2] {
        let (keys, values) = bytemuck::cast_slice(&self.tiles[index]).split_at(self.keys.len());
        [Panels::Halves(self.keys, keys), Panels::Halves(self.values, values)]
    }

    fn tile_bytes(&self) -> usize {
        self.keys.len().saturating_add(self.values.len()).saturating_mul(size_of::<Halves>())
    }
}
