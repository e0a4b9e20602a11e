//! The account of a model's memory.
//!
//! It is a plain value, so it costs a run no lock. A graph keeps the account of its constants and
//! packed weights, a run adds its live buffers to a copy of that, and an operator adds its scratch to
//! a copy of the run's. A copy that goes out of scope has thereby given back what it took.

use std::fmt::{self, Display};

use once_cell::race::OnceBox;

use super::machine;
use crate::error::{Result, ensure};

/// What a machine is taken to have if the system does not tell.
const ASSUMED_BYTES: usize = (1usize << 30).saturating_mul(32);

const REMEDY: &str = "the max-memory option raises it";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    limit: usize,
    used: usize,
}

impl Memory {
    /// For calls whose sizes the caller chooses, not a file.
    pub(crate) const UNLIMITED: Self = Self { limit: usize::MAX, used: 0 };

    /// The default limit is half of what the process may have, which leaves room for the inputs, and
    /// for a copy of the outputs.
    pub(crate) fn new(limit: Option<usize>) -> Self {
        static DEFAULT: OnceBox<usize> = OnceBox::new();
        let half = || Box::new(machine::memory_bytes().unwrap_or(ASSUMED_BYTES) / 2);
        Self { limit: limit.unwrap_or_else(|| *DEFAULT.get_or_init(half)), used: 0 }
    }

    pub(crate) fn limit(self) -> usize {
        self.limit
    }

    /// The bytes that are left.
    pub(crate) fn room(self) -> usize {
        self.limit.saturating_sub(self.used)
    }

    /// Refuses `bytes` that do not fit. `what` needs them.
    pub(crate) fn check(self, bytes: usize, what: impl Display) -> Result<()> {
        let (limit, used) = (Size(self.limit), Size(self.used));
        ensure!(
            bytes <= self.room(),
            Memory,
            "{what} needs {}, but the memory limit is {limit}, with {used} in use; {REMEDY}",
            Size(bytes)
        );
        Ok(())
    }

    /// Counts `bytes` that are about to be allocated, or refuses them.
    pub(crate) fn take(&mut self, bytes: usize, what: impl Display) -> Result<()> {
        self.check(bytes, what).map(|()| self.add(bytes))
    }

    /// Counts `bytes`, even if they do not fit.
    pub(crate) fn add(&mut self, bytes: usize) {
        self.used = self.used.saturating_add(bytes);
    }

    pub(crate) fn give_back(&mut self, bytes: usize) {
        self.used = self.used.saturating_sub(bytes);
    }

    /// Refuses what has been [added](Self::add), if it does not fit.
    pub(crate) fn check_total(self) -> Result<()> {
        let (limit, used) = (Size(self.limit), Size(self.used));
        ensure!(
            self.used <= self.limit,
            Memory,
            "the weights need {used} so far, but the memory limit is {limit}; {REMEDY}"
        );
        Ok(())
    }
}

impl Default for Memory {
    fn default() -> Self {
        Self::UNLIMITED
    }
}

struct Size(usize);

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        match self.0.checked_ilog(1024) {
            None | Some(0) => write!(f, "{} bytes", self.0),
            Some(power) => {
                let count = self.0 as f64 / 1024f64.powi(power as i32);
                write!(f, "{count:.1} {}", UNITS[power as usize - 1])
            }
        }
    }
}
