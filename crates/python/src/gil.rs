//! When a call lets other Python threads run.

use pyo3::prelude::*;

use crate::errors::OrRaise;

/// The least work, in elements, for which the GIL is released. Less takes some microseconds, while
/// getting the GIL back from a busy thread takes milliseconds.
pub(crate) const LONG: usize = 1 << 14;

/// Calls the library. `work` is about how many elements the call reads and writes.
pub(crate) fn detach_if_long<T: Send>(
    py: Python<'_>,
    work: usize,
    call: impl FnOnce() -> demitasse::Result<T> + Send,
) -> PyResult<T> {
    if work < LONG { call() } else { py.detach(call) }.or_raise()
}
