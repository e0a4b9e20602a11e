//! Helper threads that join a caller's work within a microsecond.
//!
//! A low-bit layer takes tens of microseconds, which is about what waking a sleeping thread costs.
//! So helpers spin for a moment after each job before they sleep. The caller works too, and waits
//! only for helpers that have joined: one that is still waking up costs it nothing.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Longer than the gaps between a network's layers, and between runs in a loop.
const SPIN: Duration = Duration::from_micros(200);
/// `Shared::state` counts the open seats in these units, above the number of helpers at work.
const SEAT: usize = 1 << 16;
/// So many pauses take tens of microseconds, which few waits for a helper do.
const LONG_WAIT: u32 = 1024;

type Work<'a> = &'a (dyn Fn() + Sync);

/// Threads that are started when first needed, and end when the team is dropped.
pub struct Team {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    max_helpers: usize,
    /// The process that has the helpers. A forked child has a copy of the team, but none of them.
    process: u32,
}

#[derive(Default)]
struct Shared {
    state: AtomicUsize,
    /// Points to a [`Work`] while `state` is not 0.
    work: AtomicPtr<()>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    is_dismissed: AtomicBool,
}

impl Team {
    /// A team that never starts more than `max_helpers`.
    pub fn new(max_helpers: usize) -> Self {
        let (max_helpers, process) = (max_helpers.min(SEAT - 1), std::process::id());
        Self { shared: Arc::default(), helpers: Vec::new(), max_helpers, process }
    }

    /// Calls `work` on this thread and, at the same time, on up to `helpers` others. If those take
    /// longer, this thread calls `while_waiting` now and then.
    ///
    /// If either function forks, the child returns without the helpers' part of the work.
    pub fn run(&mut self, helpers: usize, work: Work, while_waiting: &dyn Fn()) {
        let helpers = helpers.min(self.max_helpers);
        while self.helpers.len() < helpers {
            let shared = Arc::clone(&self.shared);
            match thread::Builder::new().name("demitasse".into()).spawn(move || shared.serve()) {
                Ok(handle) => self.helpers.push(handle),
                // Fewer threads only take longer.
                Err(_) => break,
            }
        }

        let shared = &*self.shared;
        shared.work.store((&raw const work).cast_mut().cast(), Ordering::Relaxed);
        shared.state.store(helpers * SEAT, Ordering::Release);
        self.helpers.iter().take(helpers).for_each(|helper| helper.thread().unpark());
        let mut own_panic = catch_unwind(AssertUnwindSafe(work)).err();
        shared.state.fetch_and(SEAT - 1, Ordering::Relaxed);
        let mut waits = 0;
        while shared.state.load(Ordering::Acquire) != 0 {
            pause(&mut waits);
            if waits.is_multiple_of(LONG_WAIT) {
                if self.is_inherited() {
                    return own_panic.map_or((), |panic| resume_unwind(panic));
                }
                own_panic =
                    own_panic.or_else(|| catch_unwind(AssertUnwindSafe(while_waiting)).err());
            }
        }

        let helper_panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = own_panic.or(helper_panic) {
            resume_unwind(panic);
        }
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        let helpers = std::mem::take(&mut self.helpers);
        if self.is_inherited() {
            // By now, the handles may stand for other threads, so they must not even be detached.
            return std::mem::forget(helpers);
        }
        self.shared.is_dismissed.store(true, Ordering::Relaxed);
        helpers.iter().for_each(|helper| helper.thread().unpark());
        // A helper catches every panic of its work.
        helpers.into_iter().for_each(|helper| _ = helper.join());
    }
}

impl Shared {
    fn serve(&self) {
        let (mut idle_since, mut waits) = (Instant::now(), 0);
        while !self.is_dismissed.load(Ordering::Relaxed) {
            let take_seat = |state: usize| Some(state.checked_sub(SEAT)? + 1);
            if self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, take_seat).is_ok() {
                // SAFETY: a seat is open only after `Team::run` has stored the address of its `work`,
                // and `run` neither returns nor unwinds until every seat that was taken is given back,
                // except in a forked child, where this thread does not exist.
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
        let mut team = Team::new(3);
        for helpers in [0, 2, 1, 3] {
            let (barrier, done) = (Barrier::new(helpers + 1), AtomicUsize::new(0));
            team.run(
                helpers,
                &|| {
                    barrier.wait();
                    thread::yield_now();
                    done.fetch_add(1, Ordering::Relaxed);
                },
                &|| (),
            );
            assert_eq!(done.into_inner(), helpers + 1);
        }
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller_and_the_team_goes_on() {
        let (mut team, barrier, caller) = (Team::new(3), Barrier::new(2), thread::current().id());
        let work = || {
            barrier.wait();
            if thread::current().id() != caller {
                resume_unwind(Box::new("from a helper"));
            }
        };
        let panic = catch_unwind(AssertUnwindSafe(|| team.run(1, &work, &|| ()))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"from a helper"));
        team.run(1, &|| _ = barrier.wait(), &|| ());
    }

    #[test]
    fn the_caller_is_called_while_it_waits_and_helpers_end_with_the_team() {
        let (mut team, barrier, caller) = (Team::new(3), Barrier::new(2), thread::current().id());
        let may_finish = AtomicBool::new(false);
        let work = || {
            barrier.wait();
            while thread::current().id() != caller && !may_finish.load(Ordering::Relaxed) {
                thread::yield_now();
            }
        };
        team.run(1, &work, &|| may_finish.store(true, Ordering::Relaxed));
        let shared = Arc::downgrade(&team.shared);
        drop(team);
        assert_eq!(shared.strong_count(), 0);
    }
}
