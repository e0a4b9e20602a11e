//! `--timeout`.
//!
//! The library's timeouts bound one call each, and leave a model usable. A command needs neither: it
//! ends the process, which also bounds the decoding of its inputs and a read that never returns.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::display;

/// Ends the process with an error unless it is dropped in time, which must be before any result is
/// written.
pub(crate) struct Watchdog(Option<(Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    pub(crate) fn start(timeout: Option<Duration>) -> Result<Self> {
        let Some(timeout) = timeout else { return Ok(Self(None)) };
        let (sender, receiver) = mpsc::channel();
        let watch = move || {
            if receiver.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
                // The lock keeps a progress bar from being drawn again once it is erased.
                let mut stderr = io::stderr().lock();
                if stderr.is_terminal() {
                    let _ = write!(stderr, "\r\x1b[K");
                }
                display::tell(
                    "error",
                    &format!("the command took longer than the timeout of {timeout:?}"),
                );
                std::process::exit(1);
            }
        };
        let thread = thread::Builder::new().spawn(watch).context("cannot start the timeout")?;
        Ok(Self(Some((sender, thread))))
    }

    /// Watches over `work`, and nothing after it.
    pub(crate) fn guard<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            // If the time is up already, this never returns.
            let _ = thread.join();
        }
    }
}
