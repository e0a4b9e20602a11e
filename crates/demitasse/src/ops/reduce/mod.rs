//! Operators that work along whole axes: sums, means, maxima, running sums and rankings.

mod cumulative;
mod ranking;
mod totals;

pub(crate) use cumulative::CumSum;
pub(crate) use ranking::{ArgMax, Ranked, TopK};
pub(crate) use totals::{GlobalPool, Reduce, Reduction};
