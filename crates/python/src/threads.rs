//! The number of threads.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// Set how many threads a call may use, the caller's included. Results do not depend on it.
///
/// A model that was loaded with `threads` keeps its own number.
#[pyfunction]
#[pyo3(signature = (threads, /))]
pub(crate) fn set_num_threads(threads: isize) -> PyResult<()> {
    let Ok(threads) = usize::try_from(threads) else {
        let message = format!("the number of threads is {threads}, but must be positive");
        return Err(PyValueError::new_err(message));
    };
    demitasse::set_num_threads(threads).or_raise()
}

/// Return how many threads a call may use. The default is one for each available CPU.
#[pyfunction]
pub(crate) fn get_num_threads() -> usize {
    demitasse::get_num_threads()
}
