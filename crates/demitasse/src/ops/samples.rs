//! Whether an operator keeps samples apart.
//!
//! Samples follow one another along a tensor's first axis, with equally many rows each. An operator keeps
//! them apart if each sample's rows of every output are just what it would give for that sample alone.

use super::List;
use super::operand::{Operand, resolve_axis};

/// Which inputs must have rows for each sample. The samples must share all the others.
#[derive(Clone, Debug)]
pub(crate) enum SampleRule {
    /// The operator may mix samples, or nobody has said that it does not.
    Unknown,
    First,
    All,
    These(List<bool>),
    /// The inputs that have the first axis of the output. Those with one row may be shared instead.
    Broadcast,
}

impl SampleRule {
    /// This rule, if `is_known`.
    pub(crate) fn when(self, is_known: bool) -> Self {
        if is_known { self } else { Self::Unknown }
    }

    /// This rule, for an operator that mixes positions along `axis` of `x`, and on no earlier axis.
    pub(crate) fn beyond_first(self, axis: i64, x: Operand) -> Self {
        self.when(resolve_axis(axis, x.rank()).is_ok_and(|axis| axis > 0))
    }
}
