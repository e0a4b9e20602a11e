//! Packing the rows of an embedding table.

use demitasse::DType;
use pyo3::prelude::*;

use crate::arguments;
use crate::arrays::{Input, into_numpy, is_literal};
use crate::gil::detach_if_long;

/// Packs each row of a table as codes of 8, 4 or 2 `bits`, followed by a scale and a bias.
///
/// The result is uint8, with the bytes of PyTorch's `embedding_bag_byte_prepack` and its kin. A row
/// lies along the last axis, and its codes must fill whole bytes. Float64 is rounded to float32
/// first. ValueError is raised for a value that is not finite and, below 8 bits, for a row whose
/// least value or scale is beyond float16.
///
/// >>> quantize_rows([[1.0, 2.1, 2.9, 4.0]], bits=2)
/// array([[228,   0,  60,   0,  60]], dtype=uint8)
#[pyfunction]
pub(crate) fn quantize_rows<'py>(
    table: &Bound<'py, PyAny>,
    #[pyo3(from_py_with = arguments::bits)] bits: u32,
) -> PyResult<Bound<'py, PyAny>> {
    let py = table.py();
    let mut table = Input::new(table, "table", is_literal(table).then_some(DType::F32))?;
    if table.dtype() == DType::F64 {
        table = Input::new(&table.array(), "table", Some(DType::F32))?;
    }
    let table = table.view()?;
    into_numpy(py, detach_if_long(py, table.len(), || demitasse::quantize_rows(table, bits))?)
}

/// The float32 values of rows that `quantize_rows` or PyTorch has packed at so many `bits`.
///
/// >>> dequantize_rows([[228, 0, 60, 0, 60]], bits=2)
/// array([[1., 2., 3., 4.]], dtype=float32)
#[pyfunction]
pub(crate) fn dequantize_rows<'py>(
    packed: &Bound<'py, PyAny>,
    #[pyo3(from_py_with = arguments::bits)] bits: u32,
) -> PyResult<Bound<'py, PyAny>> {
    let py = packed.py();
    let packed = Input::new(packed, "packed", Some(DType::U8))?;
    let packed = packed.view()?;
    into_numpy(py, detach_if_long(py, packed.len(), || demitasse::dequantize_rows(packed, bits))?)
}
