//! Attention: each query's mix of the values, weighted by the softmax of its scores against the keys.
//!
//! Keys come in tiles of [`KEY_TILE`], at fixed positions. Each tile gives a [`Mix`] of its own, and
//! those are merged in order (an online softmax), so only one tile's scores exist at a time. A query
//! meets the same float operations whatever other queries come with it, and whichever thread does a
//! tile. So as long as the values are finite, its result is the same bits too.

mod cache;
mod driver;
mod mix;
mod panels;
mod product;
#[cfg(test)]
mod tests;
mod weights;

pub use self::cache::HeadCache;
pub use self::driver::{Attention, AttentionScratch, FloatMap, KeysAndValues};
pub use self::mix::Mix;
pub use self::panels::{KEY_TILE, Strided};
pub use self::weights::Query;
