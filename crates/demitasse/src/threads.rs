//! How many threads a call may use, and the helpers that it gets them from.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, TryLockError};

use arc_swap::ArcSwapOption;
use demitasse_kernels::Team;
use once_cell::race::OnceNonZeroUsize;

use crate::error::{Result, ensure};
use crate::limits::free_address_space;

const MAX_THREADS: usize = 1024;

/// The threads of every call but those on a model that has its own.
pub(crate) static PROCESS_THREADS: Threads = Threads::with_count(0);

/// Sets how many threads a call may use, the caller's included. Results do not depend on it. A model
/// that was loaded with [`Options::threads`](crate::Options::threads) keeps its own number.
pub fn set_num_threads(threads: usize) -> Result<()> {
    PROCESS_THREADS.count.store(checked(threads)?, Ordering::Relaxed);
    Ok(())
}

/// How many threads a call may use. The default is one for each available CPU.
pub fn get_num_threads() -> usize {
    PROCESS_THREADS.count()
}

pub(crate) fn available_cpus() -> usize {
    static CPUS: OnceNonZeroUsize = OnceNonZeroUsize::new();
    CPUS.get_or_init(|| std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)).get()
}

/// Under `ulimit -v`, helpers may take a quarter of what is free. More would leave too little for the
/// model, and an allocation that fails aborts the process.
fn affordable_helpers() -> usize {
    /// A stack, and the arena that glibc's allocator reserves for a thread.
    const ADDRESS_SPACE_PER_THREAD: usize = (2 + 64) << 20;

    free_address_space().map_or(MAX_THREADS, |free| free / 4 / ADDRESS_SPACE_PER_THREAD)
}

fn checked(threads: usize) -> Result<usize> {
    ensure!(
        (1..=MAX_THREADS).contains(&threads),
        Value,
        "the number of threads is {threads}, but must be from 1 to {MAX_THREADS}"
    );
    Ok(threads)
}

/// A number of threads. The helpers start when first needed, and end when this is dropped.
pub(crate) struct Threads {
    /// 0 for one on each available CPU.
    count: AtomicUsize,
    helpers: ArcSwapOption<Helpers>,
}

struct Helpers {
    process: u32,
    /// Nothing ever waits for this lock.
    team: Mutex<Team>,
}

impl Threads {
    pub(crate) fn new(count: usize) -> Result<Self> {
        checked(count).map(Self::with_count)
    }

    const fn with_count(count: usize) -> Self {
        Self { count: AtomicUsize::new(count), helpers: ArcSwapOption::const_empty() }
    }

    pub(crate) fn count(&self) -> usize {
        match self.count.load(Ordering::Relaxed) {
            0 => available_cpus(),
            count => count,
        }
    }

    /// Lends the team, unless another call is using it.
    pub(crate) fn with_team(&self, work: impl FnOnce(Option<&mut Team>)) {
        let (process, mut helpers) = (std::process::id(), self.helpers.load());
        // A forked child has the parent's team, perhaps locked forever, but none of its threads.
        if helpers.as_ref().is_none_or(|helpers| helpers.process != process) {
            let new =
                Arc::new(Helpers { process, team: Mutex::new(Team::new(affordable_helpers())) });
            self.helpers.compare_and_swap(&helpers, Some(new));
            helpers = self.helpers.load();
        }
        let mut team = helpers.as_ref().and_then(|helpers| match helpers.team.try_lock() {
            Ok(team) => Some(team),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        });
        work(team.as_deref_mut());
    }
}

impl fmt::Debug for Threads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Threads").field("count", &self.count()).finish_non_exhaustive()
    }
}
