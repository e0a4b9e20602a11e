//! Counts, sizes and times, from a number or a sequence. The library checks the values.

use std::time::Duration;

use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::errors::wrong_type;

pub(crate) fn kernel(object: &Bound<'_, PyAny>) -> PyResult<[usize; 2]> {
    repeated(object, "kernel", "a number or (height, width)")
}

pub(crate) fn stride(object: &Bound<'_, PyAny>) -> PyResult<[usize; 2]> {
    repeated(object, "stride", "a number or (height, width)")
}

pub(crate) fn dilation(object: &Bound<'_, PyAny>) -> PyResult<[usize; 2]> {
    repeated(object, "dilation", "a number or (height, width)")
}

pub(crate) fn padding(object: &Bound<'_, PyAny>) -> PyResult<[usize; 4]> {
    repeated(object, "padding", "a number, (height, width) or (top, left, bottom, right)")
}

pub(crate) fn groups(object: &Bound<'_, PyAny>) -> PyResult<usize> {
    size(object, "groups")
}

pub(crate) fn shards(object: &Bound<'_, PyAny>) -> PyResult<usize> {
    size(object, "shards")
}

pub(crate) fn max_memory(object: &Bound<'_, PyAny>) -> PyResult<usize> {
    match size(object, "max_memory")? {
        0 => Err(PyValueError::new_err("max_memory is 0, but must be a positive number of bytes")),
        bytes => Ok(bytes),
    }
}

pub(crate) fn threads(object: &Bound<'_, PyAny>) -> PyResult<usize> {
    size(object, "threads")
}

pub(crate) fn timeout(object: &Bound<'_, PyAny>) -> PyResult<Duration> {
    match object.extract::<f64>() {
        Ok(seconds @ 0.0..) => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        Ok(_) => Err(PyValueError::new_err(format!(
            "timeout is {object}, but must be 0 or more seconds"
        ))),
        Err(_) => Err(wrong_type("timeout", object, "a number of seconds")),
    }
}

pub(crate) fn bits(object: &Bound<'_, PyAny>) -> PyResult<u32> {
    width(object, "bits")
}

pub(crate) fn activations(object: &Bound<'_, PyAny>) -> PyResult<u32> {
    width(object, "activations")
}

fn width(object: &Bound<'_, PyAny>, name: &str) -> PyResult<u32> {
    let too_large = |_| PyValueError::new_err(format!("{name} is {object}, but that is too large"));
    size(object, name)?.try_into().map_err(too_large)
}

/// A number, or a sequence that is repeated to fill `N` places.
fn repeated<const N: usize>(
    object: &Bound<'_, PyAny>,
    name: &str,
    forms: &str,
) -> PyResult<[usize; N]> {
    if object.is_instance_of::<PyString>() {
        return Err(wrong_type(name, object, forms));
    }
    let Ok(len) = object.len() else {
        return Ok([size(object, name)?; N]);
    };
    if !N.is_multiple_of(len) {
        let message = format!("{name} has length {len}, but must be {forms}");
        return Err(PyValueError::new_err(message));
    }
    let mut sizes = [0; N];
    for (place, slot) in sizes.iter_mut().enumerate() {
        let index = place % len;
        *slot = size(&object.get_item(index)?, &format!("{name}[{index}]"))?;
    }
    Ok(sizes)
}

pub(crate) fn size(object: &Bound<'_, PyAny>, name: &str) -> PyResult<usize> {
    match object.extract::<usize>() {
        Ok(size) => Ok(size),
        Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => {
            let rule = if object.lt(0)? { "must not be negative" } else { "that is too large" };
            Err(PyValueError::new_err(format!("{name} is {object}, but {rule}")))
        }
        Err(_) => Err(wrong_type(name, object, "an integer")),
    }
}
