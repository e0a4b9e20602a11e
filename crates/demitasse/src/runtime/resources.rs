//! What a model holds of the machine from one run to the next.

use demitasse_kernels::Isa;

use super::idle::IdleScratch;
use crate::context::Context;
use crate::error::Result;
use crate::stop::Stop;
use crate::threads::{PROCESS_THREADS, Threads, available_cpus};

/// Dropping it ends the threads that are its own, and frees the idle buffers.
pub(crate) struct Runtime {
    isa: Isa,
    /// `None` for those of the process.
    threads: Option<Threads>,
    pub(super) idle: IdleScratch,
}

impl Runtime {
    /// A runtime with so many `threads` of its own, or else with those of the process.
    pub(super) fn new(threads: Option<usize>) -> Result<Self> {
        let (process, threads) = (Context::current()?, threads.map(Threads::new).transpose()?);
        let count = threads.as_ref().map_or(process.threads, Threads::count);
        // More runs than this can overlap, but then they are seldom all idle at once.
        let idle = IdleScratch::new(2 * count.max(available_cpus()));
        Ok(Self { isa: process.isa, threads, idle })
    }

    /// The context for one call, which `stop` may end.
    pub(crate) fn context<'a>(&'a self, stop: Option<&'a Stop<'a>>) -> Context<'a> {
        let threads = self.threads.as_ref().unwrap_or(&PROCESS_THREADS);
        Context { stop, ..Context::new(self.isa, threads) }
    }
}
