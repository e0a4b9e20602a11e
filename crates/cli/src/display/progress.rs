//! The progress bar.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Work that is shorter than this shows no progress bar.
const PATIENCE: Duration = Duration::from_millis(300);

/// A bar on standard error, if that is a terminal. It is erased when dropped.
pub(crate) struct Progress {
    bar: ProgressBar,
    /// Threads may report out of order.
    furthest: AtomicUsize,
}

impl Progress {
    pub(crate) fn new() -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self { bar, furthest: AtomicUsize::new(0) })
    }

    pub(crate) fn report(&self, done: usize, total: usize) -> ControlFlow<()> {
        if self.bar.elapsed() > PATIENCE && self.furthest.fetch_max(done, Ordering::Relaxed) < done
        {
            self.bar.update(|state| {
                state.set_len(total as u64);
                state.set_pos(done as u64);
            });
        }
        ControlFlow::Continue(())
    }
}
