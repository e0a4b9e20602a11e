//! Other libraries' arrays, seen as NumPy's.

use std::fmt::Display;

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;

use super::ndarray::{NdArray, call_numpy, data, is_writable};
use crate::once::intern;

/// A copy of a PyTorch tensor that has yet to be negated or conjugated, with that done. DLPack would
/// show the memory of such a view, which is not its values.
pub(super) fn resolved<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = object.py();
    if object.is_instance_of::<PyUntypedArray>() || !object.hasattr(intern!(py, "resolve_neg"))? {
        return Ok(None);
    }
    let is_lazy = object.call_method0(intern!(py, "is_neg"))?.is_truthy()?
        || object.call_method0(intern!(py, "is_conj"))?.is_truthy()?;
    is_lazy.then(|| object.call_method0("resolve_conj")?.call_method0("resolve_neg")).transpose()
}

/// An array over the memory of `object`, which must have been [`resolved`].
pub(super) fn from_dlpack<'py>(
    object: &Bound<'py, PyAny>,
    name: &dyn Display,
) -> PyResult<NdArray<'py>> {
    let py = object.py();
    match call_numpy(py, "from_dlpack", (object,)) {
        Ok(array) => Ok(array.cast_into()?),
        Err(cause) if cause.is_instance_of::<PyException>(py) => {
            let reason = cause.value(py);
            let error = PyTypeError::new_err(format!("{name} cannot be read by DLPack: {reason}"));
            error.set_cause(py, Some(cause));
            Err(error)
        }
        Err(interrupt) => Err(interrupt),
    }
}

/// Like [`from_dlpack`], but writable if `object` allows that. Before version 2.2.5, NumPy makes
/// every array from DLPack read-only, so the object's own conversion is asked for the same memory.
pub(super) fn for_writing<'py>(
    object: &Bound<'py, PyAny>,
    name: &dyn Display,
) -> PyResult<NdArray<'py>> {
    let shared = from_dlpack(object, name)?;
    if is_writable(&shared) || !object.hasattr(intern!(object.py(), "__array__"))? {
        return Ok(shared);
    }
    let converted: NdArray = call_numpy(object.py(), "asarray", (object,))?.cast_into()?;
    let is_same = converted.shape() == shared.shape()
        && (converted.is_empty() || data(&converted) == data(&shared));
    Ok(if is_same { converted } else { shared })
}
