//! The commands for a GGUF language model.

mod bench;
mod eval;
mod file;
mod generate;
mod inspect;

pub(crate) use bench::bench;
pub(crate) use eval::eval;
pub(crate) use file::is_gguf;
pub(crate) use generate::generate;
pub(crate) use inspect::inspect;
