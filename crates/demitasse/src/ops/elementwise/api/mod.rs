//! The public elementwise functions.

mod binary;
mod call;
mod closure;
mod unary;

pub use self::binary::*;
pub use self::closure::{broadcast_map, map};
pub use self::unary::*;
