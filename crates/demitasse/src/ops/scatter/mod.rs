//! Writing to and reading from the parts of a tensor that an index names.
//!
//! Every form of index comes down to a list of rows of a table (`addressing`), so the operators
//! differ only in their [`Addressing`] and in how they [`Combine`] an update with the old value.

mod addressing;
mod functions;
mod gather;
mod reductions;
mod stripes;
#[cfg(test)]
mod tests;
mod update;
mod weighted_sum;

pub(crate) use self::addressing::Addressing;
pub use self::functions::{
    scatter, scatter_grad, scatter_in_place, scatter_nd_add, scatter_nd_add_grad,
    scatter_nd_add_in_place,
};
pub(crate) use self::gather::{GatherAt, ScatterGradient};
pub(crate) use self::update::{Combine, Scatter};
pub(crate) use self::weighted_sum::ScatterWeightedSum;
