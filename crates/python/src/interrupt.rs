//! Ctrl-C during a call that has released the GIL.

use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

use demitasse::RunOptions;
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// Long against the 5 ms that it can take to get the GIL back, and short to a person.
const POLL_MILLIS: u64 = 100;

/// Calls `run` without the GIL. Its options run Python's signal handlers now and then, and end the
/// run with the exception that a handler raises.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    run: impl FnOnce(RunOptions) -> demitasse::Result<T> + Send,
) -> PyResult<T> {
    polling(py, |poll| run(RunOptions::new().progress(poll)))
}

/// Like [`interruptible`], with a bare progress callback.
pub(crate) fn polling<T: Send>(
    py: Python<'_>,
    run: impl FnOnce(&(dyn Fn(usize, usize) -> ControlFlow<()> + Sync)) -> demitasse::Result<T> + Send,
) -> PyResult<T> {
    let (caller, start) = (thread::current().id(), Instant::now());
    let (next_poll, raised) = (AtomicU64::new(POLL_MILLIS), OnceLock::new());
    let millis = || start.elapsed().as_millis() as u64;
    let poll = |_, _| {
        // Handlers run only on the main thread, which a helper thread never is.
        if millis() < next_poll.load(Ordering::Relaxed) || thread::current().id() != caller {
            return ControlFlow::Continue(());
        }
        if let Some(Err(exception)) = Python::try_attach(|py| py.check_signals()) {
            raised.get_or_init(|| exception);
            return ControlFlow::Break(());
        }
        next_poll.store(millis() + POLL_MILLIS, Ordering::Relaxed);
        ControlFlow::Continue(())
    };
    let outcome = py.detach(|| run(&poll));
    raised.into_inner().map_or_else(|| outcome.or_raise(), Err)
}
