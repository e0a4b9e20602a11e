//! Ctrl-C during a call that has released the GIL.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use demitasse::RunOptions;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// Long against the 5 ms that it can take to get the GIL back, and short to a person.
const POLL_MILLIS: u64 = 100;

/// Calls `run` without the GIL. Its options run Python's signal handlers now and then, and end the
/// run with the exception that a handler raises, or at the `timeout`.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    run: impl FnOnce(RunOptions) -> demitasse::Result<T> + Send,
) -> PyResult<T> {
    Signals::new().watch(py, timeout, run)
}

/// The signals that arrive during one call.
pub(crate) struct Signals {
    caller: ThreadId,
    start: Instant,
    /// In milliseconds from the start.
    next_poll: AtomicU64,
    /// Only the caller's thread locks this.
    raised: Mutex<Option<PyErr>>,
    /// A function that is called along with the handlers, and may raise as they do.
    check: Option<Py<PyAny>>,
}

impl Signals {
    pub(crate) fn new() -> Self {
        Self {
            caller: thread::current().id(),
            start: Instant::now(),
            next_poll: AtomicU64::new(POLL_MILLIS),
            raised: Mutex::default(),
            check: None,
        }
    }

    pub(crate) fn with_check(check: Py<PyAny>) -> Self {
        Self { check: Some(check), ..Self::new() }
    }

    /// Does the work of [`interruptible`].
    pub(crate) fn watch<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        run: impl FnOnce(RunOptions) -> demitasse::Result<T> + Send,
    ) -> PyResult<T> {
        let poll = || self.poll();
        let options =
            timeout.into_iter().fold(RunOptions::new().stop_if(&poll), RunOptions::timeout);
        self.finish(py.detach(|| run(options)))
    }

    /// Runs the handlers, if it is time to. Tells whether one raised an exception.
    pub(crate) fn poll(&self) -> bool {
        let millis = || self.start.elapsed().as_millis() as u64;
        // Handlers run only on the main thread, which a helper thread never is.
        if millis() < self.next_poll.load(Ordering::Relaxed)
            || thread::current().id() != self.caller
        {
            return false;
        }
        let attend = |py: Python<'_>| {
            run_handlers(py)?;
            self.check.iter().try_for_each(|check| check.call0(py).map(drop))
        };
        if let Some(Err(exception)) = Python::try_attach(attend) {
            *self.raised.lock().unwrap_or_else(PoisonError::into_inner) = Some(exception);
            return true;
        }
        self.next_poll.store(millis() + POLL_MILLIS, Ordering::Relaxed);
        false
    }

    /// The exception that a handler raised, or else the call's own outcome.
    pub(crate) fn finish<T>(&self, outcome: demitasse::Result<T>) -> PyResult<T> {
        let raised = self.raised.lock().unwrap_or_else(PoisonError::into_inner).take();
        raised.map_or_else(|| outcome.or_raise(), Err)
    }
}

fn run_handlers(py: Python<'_>) -> PyResult<()> {
    let process = std::process::id();
    py.check_signals()?;
    if std::process::id() != process {
        let message = "a signal handler forked during this call, and only the parent can finish it";
        return Err(PyRuntimeError::new_err(message));
    }
    Ok(())
}
