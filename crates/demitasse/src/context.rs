//! What an operator may use of the machine: an instruction set, some threads and some memory.

use std::fmt::Display;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError, TryLockError};

use demitasse_kernels::{Isa, Team};

use crate::error::{Result, bail, ensure};
use crate::limits::Memory;
use crate::tensor::{DType, Tensor};

const MAX_THREADS: usize = 1024;

/// The least work that is worth handing to another thread, in nanoseconds.
const MIN_SHARE_NANOS: usize = 8_000;

static THREADS: LazyLock<AtomicUsize> =
    LazyLock::new(|| AtomicUsize::new(std::thread::available_parallelism().map_or(1, usize::from)));

/// Sets how many threads a call may use, the caller's included. Results do not depend on it.
pub fn set_num_threads(threads: usize) -> Result<()> {
    ensure!(
        (1..=MAX_THREADS).contains(&threads),
        Value,
        "the number of threads is {threads}, but must be from 1 to {MAX_THREADS}"
    );
    THREADS.store(threads, Ordering::Relaxed);
    Ok(())
}

/// How many threads a call may use. The default is one for each available CPU.
pub fn get_num_threads() -> usize {
    THREADS.load(Ordering::Relaxed)
}

/// The instruction set in use: the CPU's best, unless the variable `DEMITASSE_ISA` caps it.
pub fn instruction_set() -> Result<&'static str> {
    Ok(Context::current()?.isa.name())
}

/// The CPU's features that kernels may use, such as `avx2` or `dotprod`. `DEMITASSE_ISA` caps them.
pub fn cpu_features() -> Result<Vec<&'static str>> {
    Ok(Context::current()?.isa.features().collect())
}

/// Locks a mutex whose contents stay valid even if a holder panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub isa: Isa,
    pub threads: usize,
    pub memory: Memory,
}

impl Context {
    pub(crate) fn current() -> Result<Self> {
        static ISA: LazyLock<Result<Isa, String>> = LazyLock::new(|| {
            let cap = std::env::var("DEMITASSE_ISA").ok().filter(|cap| !cap.is_empty());
            Isa::best(cap.as_deref()).ok_or_else(|| cap.unwrap_or_default())
        });
        match &*ISA {
            &Ok(isa) => Ok(Self { isa, threads: get_num_threads(), memory: Memory::UNLIMITED }),
            Err(cap) => {
                let names: Vec<_> = Isa::names().collect();
                bail!(Value, "DEMITASSE_ISA is {cap:?}, but must be one of {names:?}")
            }
        }
    }

    pub(crate) fn with_memory(self, memory: Memory) -> Self {
        Self { memory, ..self }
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
        Self { threads: 1, ..self }
    }

    /// A context with no more threads than about `nanos` nanoseconds of work can keep busy.
    pub(crate) fn sized_for(self, nanos: usize) -> Self {
        Self { threads: (nanos / MIN_SHARE_NANOS).clamp(1, self.threads), ..self }
    }

    /// Calls `work` on each task, in any order. The calling thread takes part.
    pub(crate) fn for_each<T>(
        self,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        let has_several = self.threads > 1 && tasks.size_hint().1.is_none_or(|most| most > 1);
        let Some(mut team) = has_several.then(team).flatten() else {
            return tasks.for_each(work);
        };
        let tasks = Mutex::new(tasks);
        team.1
            .run(self.threads - 1, &|| std::iter::from_fn(|| lock(&tasks).next()).for_each(&work));
    }

    /// Cuts `out`, which is made of rows of `row_len` elements, into one share for each thread,
    /// and calls `work` with the index of a share's first row and the share.
    pub(crate) fn for_each_share<T: Send>(
        self,
        out: &mut [T],
        row_len: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        if out.is_empty() {
            return;
        }
        let rows = out.len().div_ceil(row_len).div_ceil(self.threads);
        let shares = out.chunks_mut(rows * row_len).enumerate();
        self.for_each(shares, |(index, share)| work(index * rows, share));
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
        let memory = Memory::UNLIMITED;
        Isa::supported()
            .into_iter()
            .flat_map(move |isa| [1, 3].map(|threads| Self { isa, threads, memory }))
    }
}

/// The helper threads, unless another call is using them.
fn team() -> Option<MutexGuard<'static, (u32, Team)>> {
    static TEAM: LazyLock<Mutex<(u32, Team)>> = LazyLock::new(Mutex::default);
    let mut team = match TEAM.try_lock() {
        Ok(team) => team,
        Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        Err(TryLockError::WouldBlock) => return None,
    };
    // A forked child has the parent's team but none of its threads.
    let process = std::process::id();
    if team.0 != process {
        *team = (process, Team::default());
    }
    Some(team)
}
