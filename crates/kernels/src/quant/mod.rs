//! Quantized weights: one type of matrix, whatever file they came from.
//!
//! A [`Scheme`] says what a matrix's codes stand for. Whoever makes or reads a [`QuantMatrix`] does so
//! a [`Row`] at a time, and never sees how it is packed. Kernels read it a [`strip`] at a time.

mod codes;
mod matrix;
mod numbers;
mod pages;
mod part;
mod row;
mod scheme;
pub(crate) mod strip;

pub use self::codes::Order;
pub(crate) use self::codes::{QUADS, UNIT};
pub use self::matrix::QuantMatrix;
pub(crate) use self::numbers::with_prefetch;
pub use self::numbers::{Numbers, Precision, largest_magnitude};
pub use self::part::Part;
pub use self::row::Row;
pub(crate) use self::scheme::MAX_SPAN;
pub use self::scheme::{Scales, Scheme, Values};
