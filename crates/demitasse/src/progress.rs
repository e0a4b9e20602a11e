//! Telling a caller how far long work has come, and letting it stop the work.

use std::ops::ControlFlow;

use crate::error::{Result, ensure};

/// Takes how many units of work are done, and how many there are.
pub(crate) type Callback<'a> = &'a (dyn Fn(usize, usize) -> ControlFlow<()> + Sync);

/// Fails if the callback asks to stop.
pub(crate) fn report(callback: Option<Callback>, done: usize, total: usize) -> Result<()> {
    let goes_on = callback.is_none_or(|callback| callback(done, total).is_continue());
    ensure!(goes_on, Interrupted, "the work was interrupted");
    Ok(())
}
