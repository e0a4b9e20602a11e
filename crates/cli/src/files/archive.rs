//! What the readers of the formats take and give.

use std::io::{BufRead, Seek};

use anyhow::Result;
use demitasse::Tensor;

use super::rows::Rows;
use crate::budget::Budget;

/// Named arrays. Each is decoded on request, so that one which is not needed cannot cause an error.
pub(crate) trait Archive {
    fn names(&self) -> Vec<String>;

    /// The array that has this position among the names.
    fn read(&mut self, index: usize, budget: Budget) -> Result<Tensor>;

    /// The same array, a part at a time. By default it is read whole first.
    fn rows(&mut self, index: usize, budget: Budget) -> Result<Rows<'_>> {
        self.read(index, budget).map(Rows::whole)
    }
}

pub(super) trait BufReadSeek: BufRead + Seek {}

impl<T: BufRead + Seek> BufReadSeek for T {}
