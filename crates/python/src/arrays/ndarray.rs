//! NumPy's array objects and functions.

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::once::intern;

pub(super) type NdArray<'py> = Bound<'py, PyUntypedArray>;

pub(super) fn is_writable(array: &NdArray<'_>) -> bool {
    // SAFETY: `array` is a live array object, and the thread is attached to Python.
    let flags = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).flags };
    flags & NPY_ARRAY_WRITEABLE != 0
}

pub(super) fn data(array: &NdArray<'_>) -> *mut u8 {
    // SAFETY: `array` is a live array object, and the thread is attached to Python.
    unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() }
}

pub(super) fn call_numpy<'py>(
    py: Python<'py>,
    function: &str,
    arguments: impl pyo3::call::PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    py.import(intern!(py, "numpy"))?.call_method1(function, arguments)
}
