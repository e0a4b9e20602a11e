//! Asking now and then, from within a long loop, whether to give it up.

use std::cell::Cell;

/// The work between two questions. Asking takes about as long as reading the clock.
const INTERVAL_NANOS: usize = 1_000_000;

/// One thread's count of its work. A loop that is done within the interval never asks.
pub struct Poll<'a> {
    is_stopped: &'a dyn Fn() -> bool,
    /// The work since the last question that was answered with no.
    nanos: Cell<usize>,
}

impl<'a> Poll<'a> {
    /// Once `is_stopped` has said yes, it must keep doing so.
    #[inline]
    pub fn new(is_stopped: &'a dyn Fn() -> bool) -> Self {
        Self { is_stopped, nanos: Cell::new(0) }
    }

    /// For work that nothing can stop.
    #[inline]
    pub fn never() -> Self {
        Self::new(&|| false)
    }

    /// Counts about so many `nanos` of work, and tells whether to give up the rest.
    #[inline]
    pub fn stops(&self, nanos: usize) -> bool {
        self.nanos.set(self.nanos.get().saturating_add(nanos));
        self.nanos.get() >= INTERVAL_NANOS && self.ask()
    }

    #[cold]
    fn ask(&self) -> bool {
        let is_stopped = (self.is_stopped)();
        if !is_stopped {
            self.nanos.set(0);
        }
        is_stopped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_asks_once_in_an_interval_and_a_yes_lasts() {
        let asked = Cell::new(0);
        let is_stopped = || asked.replace(asked.get() + 1) >= 1;
        let poll = Poll::new(&is_stopped);
        let answers = [0; 4].map(|_| (poll.stops(INTERVAL_NANOS / 2), asked.get()));
        assert_eq!(answers, [(false, 0), (false, 1), (false, 1), (true, 2)]);
        assert!(poll.stops(0));
    }
}
