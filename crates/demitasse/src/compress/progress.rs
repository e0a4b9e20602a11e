//! Counting the steps of a job for its caller.

use std::cell::Cell;

use crate::error::Result;
use crate::progress::{self, Callback};

/// A step deals with one tensor, or runs one batch of samples.
pub(super) struct Progress<'a> {
    callback: Option<Callback<'a>>,
    done: Cell<usize>,
    total: Cell<usize>,
}

impl<'a> Progress<'a> {
    pub(super) fn new(callback: Option<Callback<'a>>) -> Self {
        Self { callback, done: 0.into(), total: 0.into() }
    }

    pub(super) fn expect(&self, steps: usize) {
        self.total.update(|total| total + steps);
    }

    pub(super) fn advance(&self) -> Result<()> {
        self.done.update(|done| done + 1);
        self.report()
    }

    pub(super) fn report(&self) -> Result<()> {
        progress::report(self.callback, self.done.get(), self.total.get())
    }
}
