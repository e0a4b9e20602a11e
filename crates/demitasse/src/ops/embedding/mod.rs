//! Lookups in embedding tables.

mod bag;
mod bag_gradient;
mod bags;
mod fused_rows;
mod pool;
mod pooled_gather;
mod rows;
mod shares;
mod slices;
mod table;

pub(crate) use self::bag::{EmbeddingBag, LengthsSum};
pub use self::bag::{Pooling, embedding_bag, embedding_bag_into};
pub use self::bag_gradient::{embedding_bag_grad, embedding_bag_sparse_grad};
pub use self::bags::embedding_bags;
pub(crate) use self::fused_rows::{DequantizeRows, QuantizeRows};
pub use self::fused_rows::{dequantize_rows, quantize_rows};
pub(crate) use self::pooled_gather::{Bagging, PooledGather, RowSource};
pub(crate) use self::rows::DecodeRows;
pub(crate) use self::slices::SumSlices;
pub use self::table::EmbeddingTable;
