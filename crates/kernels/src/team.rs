//! Helper threads that join a caller's work within a microsecond.
//!
//! A low-bit layer takes tens of microseconds, which is about what waking a sleeping thread costs.
//! So helpers spin for a moment after each job before they sleep. The caller works too, and waits
//! only for helpers that have joined: one that is still waking up costs it nothing.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Longer than the gaps between a network's layers, and between runs in a loop.
const SPIN: Duration = Duration::from_micros(200);
/// `Shared::state` counts the open seats in these units, above the number of helpers at work.
const SEAT: usize = 1 << 16;

type Work<'a> = &'a (dyn Fn() + Sync);

/// Threads that are started when first needed, and then live as long as the process.
#[derive(Default)]
pub struct Team {
    shared: Arc<Shared>,
    helpers: Vec<Thread>,
}

#[derive(Default)]
struct Shared {
    state: AtomicUsize,
    /// Points to a [`Work`] while `state` is not 0.
    work: AtomicPtr<()>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Team {
    /// Calls `work` on this thread and, at the same time, on up to `helpers` others.
    pub fn run(&mut self, helpers: usize, work: Work) {
        let helpers = helpers.min(SEAT - 1);
        while self.helpers.len() < helpers {
            let shared = Arc::clone(&self.shared);
            match thread::Builder::new().name("demitasse".into()).spawn(move || shared.serve()) {
                Ok(handle) => self.helpers.push(handle.thread().clone()),
                // Fewer threads only take longer.
                Err(_) => break,
            }
        }

        let shared = &*self.shared;
        shared.work.store((&raw const work).cast_mut().cast(), Ordering::Relaxed);
        shared.state.store(helpers * SEAT, Ordering::Release);
        self.helpers.iter().take(helpers).for_each(Thread::unpark);
        let own_panic = catch_unwind(AssertUnwindSafe(work)).err();
        shared.state.fetch_and(SEAT - 1, Ordering::Relaxed);
        let mut waits = 0;
        while shared.state.load(Ordering::Acquire) != 0 {
            pause(&mut waits);
        }

        let helper_panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = own_panic.or(helper_panic) {
            resume_unwind(panic);
        }
    }
}

impl Shared {
    fn serve(&self) {
        let (mut idle_since, mut waits) = (Instant::now(), 0);
        loop {
            let take_seat = |state: usize| Some(state.checked_sub(SEAT)? + 1);
            if self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, take_seat).is_ok() {
                // SAFETY: a seat is open only after `Team::run` has stored the address of its `work`,
                // and `run` neither returns nor unwinds until every seat that was taken is given back.
                let work = unsafe { *self.work.load(Ordering::Relaxed).cast::<Work>() };
                if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
                }
                self.state.fetch_sub(1, Ordering::Release);
                idle_since = Instant::now();
            } else if idle_since.elapsed() < SPIN {
                pause(&mut waits);
            } else {
                thread::park();
                // Even if this job is over by now, another is likely to follow.
                idle_since = Instant::now();
            }
        }
    }
}

/// Waits a moment, and now and then lets another thread have this core.
fn pause(waits: &mut u32) {
    *waits = waits.wrapping_add(1);
    if waits.is_multiple_of(128) { thread::yield_now() } else { std::hint::spin_loop() }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_helper_joins_and_has_left_on_return() {
        let mut team = Team::default();
        for helpers in [0, 2, 1, 3] {
            let (barrier, done) = (Barrier::new(helpers + 1), AtomicUsize::new(0));
            team.run(helpers, &|| {
                barrier.wait();
                thread::yield_now();
                done.fetch_add(1, Ordering::Relaxed);
            });
            assert_eq!(done.into_inner(), helpers + 1);
        }
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller_and_the_team_goes_on() {
        let (mut team, barrier, caller) =
            (Team::default(), Barrier::new(2), thread::current().id());
        let work = || {
            barrier.wait();
            if thread::current().id() != caller {
                resume_unwind(Box::new("from a helper"));
            }
        };
        let panic = catch_unwind(AssertUnwindSafe(|| team.run(1, &work))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"from a helper"));
        team.run(1, &|| _ = barrier.wait());
    }
}
