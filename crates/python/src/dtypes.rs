//! Element types, between NumPy and the library.

use demitasse::DType;
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

use crate::once::Once;

/// Each type with NumPy's letter for its kind.
const KINDS: [(DType, u8); 12] = [
    (DType::F32, b'f'),
    (DType::F64, b'f'),
    (DType::F16, b'f'),
    (DType::I64, b'i'),
    (DType::I32, b'i'),
    (DType::I16, b'i'),
    (DType::I8, b'i'),
    (DType::U64, b'u'),
    (DType::U32, b'u'),
    (DType::U16, b'u'),
    (DType::U8, b'u'),
    (DType::Bool, b'b'),
];

/// The library's type of the same kind and size, in either byte order.
pub(crate) fn from_numpy(descr: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    let wanted = (descr.kind(), descr.itemsize());
    KINDS.iter().find(|&&(dtype, kind)| (kind, dtype.size()) == wanted).map(|&(dtype, _)| dtype)
}

/// NumPy's type, in the machine's byte order.
pub(crate) fn to_numpy(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static CACHE: [Once<PyArrayDescr>; KINDS.len()] = [const { Once::new() }; KINDS.len()];
    if dtype == DType::BF16 {
        return bfloat16(py);
    }
    let by_name = || PyArrayDescr::new(py, dtype.to_string());
    let Some(index) = KINDS.iter().position(|&(known, _)| known == dtype) else {
        return by_name();
    };
    Ok(CACHE[index].get_or_make(py, by_name)?.clone())
}

/// NumPy has no such type of its own.
fn bfloat16(py: Python<'_>) -> PyResult<Bound<'_, PyArrayDescr>> {
    let package = py.import("ml_dtypes").map_err(|cause| {
        let error = PyImportError::new_err("bfloat16 arrays need `pip install ml_dtypes`");
        error.set_cause(py, Some(cause));
        error
    })?;
    PyArrayDescr::new(py, package.getattr("bfloat16")?)
}
