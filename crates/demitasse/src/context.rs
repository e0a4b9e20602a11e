//! What an operator may use of the machine: an instruction set, some threads, memory and time.

use std::fmt::Display;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use demitasse_kernels::{Isa, Poll};
use once_cell::race::OnceBox;

use crate::error::{Result, bail};
use crate::limits::Memory;
use crate::stop::Stop;
use crate::tensor::{DType, Tensor};
use crate::threads::{PROCESS_THREADS, Threads};

/// The least work that is worth handing to another thread, in nanoseconds.
const MIN_SHARE_NANOS: usize = 8_000;

/// The work between two checks for a stop. It is short, since an estimate may be many times too low.
const NANOS_PER_CHECK: usize = 1_000_000;

/// The instruction set in use: the CPU's best, unless the variable `DEMITASSE_ISA` caps it.
pub fn instruction_set() -> Result<&'static str> {
    Ok(Context::current()?.isa.name())
}

/// The CPU's features that kernels may use, such as `avx2` or `dotprod`. `DEMITASSE_ISA` caps them.
pub fn cpu_features() -> Result<Vec<&'static str>> {
    Ok(Context::current()?.isa.features().collect())
}

/// Locks a mutex whose contents stay valid even if a holder panicked. It must belong to one call:
/// a forked child would wait forever on a lock that another thread held.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Context<'a> {
    pub isa: Isa,
    pub threads: usize,
    pub memory: Memory,
    /// Where the threads come from.
    pub helpers: &'a Threads,
    pub stop: Option<&'a Stop<'a>>,
    /// The work that the context was [sized for](Self::sized_for), or 0.
    pub nanos: usize,
}

impl<'a> Context<'a> {
    /// All of `helpers`, with no limit on memory or time.
    pub(crate) fn new(isa: Isa, helpers: &'a Threads) -> Self {
        let (threads, memory) = (helpers.count(), Memory::UNLIMITED);
        Self { isa, threads, memory, helpers, stop: None, nanos: 0 }
    }

    /// The context of a call that has no model, and so uses the threads of the process.
    pub(crate) fn current() -> Result<Self> {
        static ISA: OnceBox<Result<Isa, String>> = OnceBox::new();
        let isa = ISA.get_or_init(|| {
            let cap = std::env::var("DEMITASSE_ISA").ok().filter(|cap| !cap.is_empty());
            Box::new(Isa::best(cap.as_deref()).ok_or_else(|| cap.unwrap_or_default()))
        });
        match isa {
            &Ok(isa) => Ok(Self::new(isa, &PROCESS_THREADS)),
            Err(cap) => {
                let names: Vec<_> = Isa::names().collect();
                bail!(Value, "DEMITASSE_ISA is {cap:?}, but must be one of {names:?}")
            }
        }
    }

    pub(crate) fn with_memory(self, memory: Memory) -> Self {
        Self { memory, ..self }
    }

    /// Fails if the call's time is up or its caller has asked to stop, and from then on always does.
    /// Whatever ran with this context may then be unfinished, so it must not be returned or cached.
    pub(crate) fn check_stop(self) -> Result<()> {
        self.stop.map_or(Ok(()), Stop::check)
    }

    /// Whether [`check_stop`](Self::check_stop) would fail. An operator may then return `Ok` with
    /// stale outputs, since whoever runs it checks afterwards.
    pub(crate) fn is_stopped(self) -> bool {
        self.stop.is_some_and(Stop::is_due)
    }

    /// Lends a way to ask [`is_stopped`](Self::is_stopped) that is cheap enough for an inner loop.
    pub(crate) fn polling<R>(self, work: impl FnOnce(&Poll) -> R) -> R {
        work(&Poll::new(&|| self.is_stopped()))
    }

    /// A tensor of zeros, which counts against the memory of this context from now on.
    pub(crate) fn zeros(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::zeros_within(&mut self.memory, dtype, shape)
    }

    /// A context with no more threads than can have `bytes` each, if even one can. `what` needs them.
    pub(crate) fn with_scratch(self, bytes: usize, what: impl Display) -> Result<Self> {
        self.memory.check(bytes, what)?;
        Ok(Self { threads: self.threads.min(self.memory.room() / bytes.max(1)).max(1), ..self })
    }

    /// The context for work inside a task.
    pub(crate) fn serial(self) -> Self {
        Self { threads: 1, nanos: 0, ..self }
    }

    /// A context with no more threads than about `nanos` nanoseconds of work can keep busy.
    pub(crate) fn sized_for(self, nanos: usize) -> Self {
        Self { threads: (nanos / MIN_SHARE_NANOS).clamp(1, self.threads), nanos, ..self }
    }

    /// The context for shares that must stay one for each thread, since each repeats some work.
    /// They have to [poll](Self::polling) for themselves.
    pub(crate) fn uncut(self) -> Self {
        Self { nanos: 0, ..self }
    }

    /// Calls `work` on each task, in any order. The calling thread takes part. No task is skipped
    /// after a stop, so later work can rely on what they check or count.
    pub(crate) fn for_each<T>(
        self,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        self.for_each_while(tasks, || true, work);
    }

    fn for_each_while<T>(
        self,
        tasks: impl Iterator<Item = T> + Send,
        goes_on: impl Fn() -> bool + Sync,
        work: impl Fn(T) + Sync,
    ) {
        if self.threads == 1 || tasks.size_hint().1.is_some_and(|most| most <= 1) {
            return tasks.take_while(|_| goes_on()).for_each(work);
        }
        let tasks = Mutex::new(tasks);
        let next = || goes_on().then(|| lock(&tasks).next()).flatten();
        let take_part = || std::iter::from_fn(&next).for_each(&work);
        self.helpers.with_team(|team| match team {
            // Only the calling thread may be able to learn of a stop, as in Python.
            Some(team) => team.run(self.threads - 1, &take_part, &|| _ = self.is_stopped()),
            None => take_part(),
        });
    }

    /// Cuts `out`, which is made of rows of `row_len` elements, into one share for each thread,
    /// and calls `work` with the index of a share's first row and the share.
    ///
    /// If the call can be stopped, long work is cut into more shares, and a stop skips the rest.
    pub(crate) fn for_each_share<T: Send>(
        self,
        out: &mut [T],
        row_len: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        if out.is_empty() {
            return;
        }
        let checks = self.stop.map_or(0, |_| self.nanos / NANOS_PER_CHECK);
        let is_long = checks > self.threads;
        let count = if is_long { checks.next_multiple_of(self.threads) } else { self.threads };
        let rows = out.len().div_ceil(row_len).div_ceil(count);
        let shares = out.chunks_mut(rows * row_len).enumerate();
        let goes_on = || !(is_long && self.is_stopped());
        self.for_each_while(shares, goes_on, |(index, share)| work(index * rows, share));
    }

    /// Cuts `0..len` into one range for each thread, and gives the least that `search` finds in any.
    pub(crate) fn find_least<T: Ord + Send>(
        self,
        len: usize,
        search: impl Fn(Range<usize>) -> Option<T> + Sync,
    ) -> Option<T> {
        let (share, found) = (len.div_ceil(self.threads).max(1), Mutex::new(Vec::new()));
        self.for_each((0..len).step_by(share), |start| {
            if let Some(value) = search(start..len.min(start + share)) {
                lock(&found).push(value);
            }
        });
        lock(&found).drain(..).min()
    }

    /// Every instruction set of this CPU, on one thread and on several.
    #[cfg(test)]
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let on = |isa, threads| Self { threads, ..Self::new(isa, &PROCESS_THREADS) };
        Isa::supported().into_iter().flat_map(move |isa| [on(isa, 1), on(isa, 3)])
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn a_stop_skips_the_rest_of_long_shares_but_no_check() {
        for cx in Context::all() {
            let done = AtomicUsize::new(0);
            let condition = || done.load(Ordering::Relaxed) >= 10;
            let stop = Stop::new(None, Some(&condition));
            let cx = Context { stop: stop.as_ref(), ..cx }.sized_for(300 * NANOS_PER_CHECK);
            cx.for_each_share(&mut [0; 300], 1, |_, share| {
                done.fetch_add(share.len(), Ordering::Relaxed);
            });
            assert!((10..10 + cx.threads).contains(&done.load(Ordering::Relaxed)));
            assert!(cx.check_stop().is_err());
            assert_eq!(cx.find_least(300, |range| range.contains(&299).then_some(299)), Some(299));
        }
    }
}
