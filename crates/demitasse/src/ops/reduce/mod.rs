//! Operators that work along whole axes: sums, products, extremes, running sums and rankings.

mod cumulative;
mod ranking;
mod totals;

pub(crate) use cumulative::CumSum;
pub(crate) use ranking::{ArgExtreme, Ranked, TopK};
pub(crate) use totals::{GlobalPool, Reduce, Reduction};
