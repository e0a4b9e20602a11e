//! GGUF: a list of settings and a list of tensors, with no graph. `language` builds that.

mod blocks;
mod header;
mod metadata;
mod parts;
mod tensors;
mod types;

#[cfg(feature = "text")]
pub(crate) use self::metadata::Strings;
pub(crate) use self::metadata::{Metadata, Setting};
pub(crate) use self::parts::open;
#[cfg(feature = "text")]
pub(crate) use self::parts::read_metadata;
pub use self::tensors::TensorGroup;
pub(crate) use self::tensors::{Stored, Tensors};
