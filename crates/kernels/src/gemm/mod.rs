//! Matrix products of packed weights, with an epilogue.
//!
//! Each row of the product is a window on the input, which need not be contiguous, and each column
//! is a filter. A [`kernel`] from the [`list`] packs both sides and computes a [`tile`] of sums, and
//! the [`driver`] covers the product with tiles and hands their sums to the [`epilogue`].

pub(crate) mod byte_matrix;
pub(crate) mod byte_values;
pub(crate) mod driver;
pub(crate) mod encoding;
pub(crate) mod epilogue;
pub(crate) mod kernel;
pub(crate) mod layout;
pub(crate) mod list;
mod lone_row;
mod methods;
pub(crate) mod packed;
pub(crate) mod problem;
mod remainders;
pub(crate) mod tile;
