//! The C interface. cbindgen makes `include/demitasse.h` from the public items and their comments.

#![deny(unsafe_op_in_unsafe_fn)]

mod dtype;
mod language;
mod model;
mod options;
mod pointers;
mod run;
mod status;

pub use dtype::*;
pub use language::*;
pub use model::*;
pub use options::*;
pub use run::*;
pub use status::*;
