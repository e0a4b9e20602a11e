//! The library's errors and warnings as Python's.

use std::error::Error as _;
use std::ffi::CString;
use std::io;

use demitasse::{Error, ErrorKind};
use pyo3::exceptions::{
    PyIndexError, PyKeyboardInterrupt, PyMemoryError, PyOSError, PyTimeoutError, PyTypeError,
    PyUserWarning, PyValueError,
};
use pyo3::prelude::*;

pub(crate) trait OrRaise<T> {
    /// Turns an error into the exception for its kind, with the same message.
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for demitasse::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| exception(&error))
    }
}

#[cold]
fn exception(error: &Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Index => PyIndexError::new_err(message),
        ErrorKind::Type => PyTypeError::new_err(message),
        ErrorKind::Memory => PyMemoryError::new_err(message),
        ErrorKind::Interrupted => PyKeyboardInterrupt::new_err(message),
        ErrorKind::TimedOut => PyTimeoutError::new_err(message),
        ErrorKind::Io => match error.source().and_then(|cause| cause.downcast_ref::<io::Error>()) {
            Some(cause) => os_error(cause, message),
            None => PyOSError::new_err(message),
        },
        _ => PyValueError::new_err(message),
    }
}

/// The subclass of `OSError` that Python's own `open` would raise.
fn os_error(cause: &io::Error, message: String) -> PyErr {
    match cause.raw_os_error() {
        // `OSError` picks the subclass by `errno`, which the codes of Windows are not.
        Some(errno) if cfg!(unix) => PyOSError::new_err((errno, message)),
        _ => io::Error::new(cause.kind(), message).into(),
    }
}

pub(crate) fn warn(py: Python<'_>, warnings: &[String]) -> PyResult<()> {
    warn_at(py, warnings, 1)
}

pub(crate) fn warn_at(py: Python<'_>, warnings: &[String], stack_level: i32) -> PyResult<()> {
    for warning in warnings {
        let message = CString::new(warning.replace('\0', "\\0"))?;
        PyErr::warn(py, &py.get_type::<PyUserWarning>(), &message, stack_level)?;
    }
    Ok(())
}

/// A `TypeError` for an argument that is the wrong kind of Python object.
#[cold]
pub(crate) fn wrong_type(place: &str, object: &Bound<'_, PyAny>, expected: &str) -> PyErr {
    match object.get_type().name() {
        Ok(given) => {
            PyTypeError::new_err(format!("{place} is of type {given}, but must be {expected}"))
        }
        Err(error) => error,
    }
}
