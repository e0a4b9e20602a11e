//! The scratch of finished runs, which waits for later ones.
//!
//! Runs take from the first shelves and put back there, so the later ones are used only while many
//! runs overlap. Scratch on those is freed once several runs have finished without needing it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use demitasse_kernels::trim_heap;

use super::execute::Scratch;

/// Scratch is freed if no run takes it between two sweeps, which are so many runs apart.
const RUNS_IN_A_SWEEP: usize = 64;

/// Trimming the heap can take a millisecond, so it waits until this much has been freed.
const MIN_TRIM_BYTES: usize = 16 << 20;

pub(super) struct IdleScratch {
    /// A shelf that is locked is passed over, since in a forked child it may stay so.
    shelves: Box<[Mutex<Option<Shelved>>]>,
    runs: AtomicUsize,
    /// Since the heap was last trimmed.
    freed_bytes: AtomicUsize,
}

struct Shelved {
    scratch: Scratch,
    is_recent: bool,
}

impl IdleScratch {
    /// Keeps the scratch of at most `capacity` runs.
    pub(super) fn new(capacity: usize) -> Self {
        let shelves = (0..capacity).map(|_| Mutex::default()).collect();
        Self { shelves, runs: AtomicUsize::new(0), freed_bytes: AtomicUsize::new(0) }
    }

    pub(super) fn take(&self) -> Scratch {
        let found = self.shelves.iter().find_map(|shelf| shelf.try_lock().ok()?.take());
        found.map(|shelved| shelved.scratch).unwrap_or_default()
    }

    pub(super) fn give(&self, scratch: Scratch) {
        let mut unlocked = self.shelves.iter().filter_map(|shelf| shelf.try_lock().ok());
        match unlocked.find(|shelf| shelf.is_none()) {
            Some(mut shelf) => *shelf = Some(Shelved { scratch, is_recent: true }),
            None => self.free(scratch),
        }
        if self.runs.fetch_add(1, Ordering::Relaxed).is_multiple_of(RUNS_IN_A_SWEEP) {
            self.sweep();
        }
    }

    fn sweep(&self) {
        let is_stale = |shelved: &mut Shelved| !std::mem::take(&mut shelved.is_recent);
        let stale =
            self.shelves.iter().filter_map(|shelf| shelf.try_lock().ok()?.take_if(is_stale));
        stale.for_each(|shelved| self.free(shelved.scratch));
        if self.freed_bytes.load(Ordering::Relaxed) >= MIN_TRIM_BYTES {
            self.freed_bytes.store(0, Ordering::Relaxed);
            trim_heap();
        }
    }

    fn free(&self, scratch: Scratch) {
        self.freed_bytes.fetch_add(scratch.bytes(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_scratch_that_runs_still_use_is_kept() {
        let idle = IdleScratch::new(4);
        let kept = || idle.shelves.iter().filter(|shelf| shelf.lock().unwrap().is_some()).count();
        for (overlapping, rounds, expected) in [(9, 1, 4), (2, RUNS_IN_A_SWEEP + 1, 2)] {
            for _ in 0..rounds {
                let taken: Vec<_> = (0..overlapping).map(|_| idle.take()).collect();
                taken.into_iter().for_each(|scratch| idle.give(scratch));
            }
            assert_eq!(kept(), expected);
        }
    }

    #[test]
    fn a_shelf_that_stays_locked_holds_up_nothing() {
        let idle = IdleScratch::new(2);
        std::mem::forget(idle.shelves[0].lock());
        idle.give(idle.take());
        assert!(idle.shelves[1].lock().unwrap().is_some());
    }
}
