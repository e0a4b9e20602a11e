//! Ending a run or a load early, because its time is up or its caller asks.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::error::{Result, bail};

/// Tells whether to stop.
pub(crate) type Condition<'a> = &'a (dyn Fn() -> bool + Sync);

/// Cancels one call. Once cancelled, a call stays cancelled, so code that skips work can leave the
/// error to a later check.
pub(crate) struct Stop<'a> {
    /// When the call began, and how long it may take.
    timeout: Option<(Instant, Duration)>,
    condition: Option<Condition<'a>>,
    is_interrupted: AtomicBool,
}

impl<'a> Stop<'a> {
    /// Starts the clock. `None` if nothing could end the call.
    pub(crate) fn new(timeout: Option<Duration>, condition: Option<Condition<'a>>) -> Option<Self> {
        (timeout.is_some() || condition.is_some()).then(|| Self {
            timeout: timeout.map(|timeout| (Instant::now(), timeout)),
            condition,
            is_interrupted: AtomicBool::new(false),
        })
    }

    pub(crate) fn is_due(&self) -> bool {
        self.expired_timeout().is_some() || self.is_interrupted()
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Some(timeout) = self.expired_timeout() {
            bail!(TimedOut, "the work took longer than the timeout of {timeout:?}");
        }
        if self.is_interrupted() {
            bail!(Interrupted, "the work was interrupted");
        }
        Ok(())
    }

    fn expired_timeout(&self) -> Option<Duration> {
        self.timeout.filter(|(start, timeout)| start.elapsed() >= *timeout).map(|timeout| timeout.1)
    }

    fn is_interrupted(&self) -> bool {
        if self.is_interrupted.load(Ordering::Relaxed) {
            return true;
        }
        let holds = self.condition.is_some_and(|condition| condition());
        if holds {
            self.is_interrupted.store(true, Ordering::Relaxed);
        }
        holds
    }
}

impl fmt::Debug for Stop<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stop").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_stop_lasts_even_if_its_condition_does_not() {
        let is_first = AtomicBool::new(true);
        let condition = || is_first.swap(false, Ordering::Relaxed);
        let stop = Stop::new(Some(Duration::MAX), Some(&condition)).unwrap();
        assert!(stop.is_due());
        assert_eq!(stop.check().unwrap_err().kind(), ErrorKind::Interrupted);
    }
}
