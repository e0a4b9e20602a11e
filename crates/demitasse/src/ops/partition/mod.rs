//! Tables that are read by key: splitting keys among shards, undoing that, and pooled lookups.
//!
//! A key's shard is its remainder by the number of shards. [`Route`] works that out once, as a step
//! of its own, because the shapes of the shards' tensors depend on it.

mod bag;
mod bag_gradient;
mod gather;
mod lengths;
mod route;
mod split;

use demitasse_kernels::Keys;

pub(crate) use self::bag::{EmbeddingBag, LengthsSum};
pub use self::bag::{Pooling, embedding_bag, embedding_bag_into};
pub use self::bag_gradient::{embedding_bag_grad, embedding_bag_sparse_grad};
pub(crate) use self::gather::GatherByKey;
pub use self::gather::{gather_by_key, gather_by_key_grad, gather_by_key_into};
pub(crate) use self::route::Route;
pub(crate) use self::split::Partition;
pub use self::split::{lengths_partition, lengths_partition_into, partition, partition_into};
use crate::error::Result;
use crate::ops::Operand;
use crate::tensor::{DType, TensorView};

fn check_key_type(keys: &Operand) -> Result<()> {
    keys.require_dtype("keys", &[DType::I32, DType::I64])
}

fn as_keys(keys: TensorView<'_>) -> Keys<'_> {
    match keys.dtype() {
        DType::I32 => Keys::I32(keys.values()),
        _ => Keys::I64(keys.values()),
    }
}
