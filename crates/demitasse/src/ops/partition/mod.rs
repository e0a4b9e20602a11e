//! Splitting keys among shards, and undoing that.
//!
//! A key's shard is its remainder by the number of shards. [`Route`] works that out once, as a step
//! of its own, because the shapes of the shards' tensors depend on it.

mod gather;
mod route;
mod split;

pub(crate) use self::gather::GatherByKey;
pub use self::gather::{gather_by_key, gather_by_key_grad, gather_by_key_into};
pub(crate) use self::route::Route;
pub(crate) use self::split::Partition;
pub use self::split::{lengths_partition, lengths_partition_into, partition, partition_into};
