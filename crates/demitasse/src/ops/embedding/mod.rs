//! Lookups in embedding tables.

mod bag;
mod bag_gradient;
mod block_rows;
mod rows;

pub(crate) use self::bag::{EmbeddingBag, LengthsSum};
pub use self::bag::{Pooling, embedding_bag, embedding_bag_into};
pub use self::bag_gradient::{embedding_bag_grad, embedding_bag_sparse_grad};
pub(crate) use self::block_rows::{DecodeBlockRows, GatherBlocks};
pub(crate) use self::rows::DecodeRows;
