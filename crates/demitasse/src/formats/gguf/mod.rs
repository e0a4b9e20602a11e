//! GGUF: a list of settings and a list of tensors, with no graph. `language` builds that.

mod blocks;
mod header;
mod metadata;
mod parts;
mod tensors;
mod types;

pub(crate) use self::metadata::{Metadata, Setting, Strings};
pub(crate) use self::parts::{open, read_metadata};
pub use self::tensors::TensorGroup;
pub(crate) use self::tensors::{Stored, Tensors};
