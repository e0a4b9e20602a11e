//! Settings for one run.

use std::fmt;
use std::time::Duration;

use crate::error::Result;
use crate::progress::{self, Callback};
use crate::stop::{Condition, Stop};

/// How to do one run.
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct RunOptions<'a> {
    pub(crate) fetch: Option<&'a [&'a str]>,
    progress: Option<Callback<'a>>,
    timeout: Option<Duration>,
    stop_if: Option<Condition<'a>>,
}

impl<'a> RunOptions<'a> {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the values with these names in the graph, in place of the model's outputs.
    pub fn fetch(mut self, names: &'a [&'a str]) -> Self {
        self.fetch = Some(names);
        self
    }

    /// Calls `progress(done, total)` as the run advances, from the calling thread and from others.
    /// The unit is a sample where a batch runs in parts or one by one, and otherwise a step. A `Break`
    /// ends the run with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn progress(mut self, progress: Callback<'a>) -> Self {
        self.progress = Some(progress);
        self
    }

    /// Ends a run that takes longer with [`ErrorKind::TimedOut`](crate::ErrorKind::TimedOut), even in
    /// the middle of an operator. The model and any workspace stay usable.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Asks `condition` after each step, and every few milliseconds within a long one, from the
    /// calling thread and from others. Once it holds, the run ends with
    /// [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn stop_if(mut self, condition: &'a (dyn Fn() -> bool + Sync)) -> Self {
        self.stop_if = Some(condition);
        self
    }

    /// Starts the run's clock.
    pub(crate) fn stop(&self) -> Option<Stop<'a>> {
        Stop::new(self.timeout, self.stop_if)
    }

    /// The same options, without the progress callback.
    pub(super) fn silent(self) -> Self {
        Self { progress: None, ..self }
    }

    pub(crate) fn report(&self, done: usize, total: usize) -> Result<()> {
        progress::report(self.progress, done, total)
    }
}

impl fmt::Debug for RunOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOptions")
            .field("fetch", &self.fetch)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
