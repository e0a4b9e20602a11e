//! Embedding tables whose rows are read as float32, however they are stored.
//!
//! One loop in [`pool`] sums rows in registers. It takes a [`decoder`] for the table's [`format`],
//! and a decoder gets its codes into lanes through [`widen`].

mod decoder;
mod encode;
mod format;
mod pool;
#[cfg(test)]
mod tests;
mod widen;
mod window;

pub use self::encode::{encode_row, finite_range};
pub use self::format::{BlockScales, RowFormat, Table, ZeroPoints};
