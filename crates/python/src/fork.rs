//! Getting the module ready for a process that forks.

use demitasse::{DType, Tensor, Tokenizer};
use demitasse_kernels::Isa;
use pyo3::panic::PanicException;
use pyo3::prelude::*;
use pyo3::types::{PyMapping, PySequence};

use crate::arrays::{Input, into_numpy};
use crate::errors::OrRaise;

/// Fills the blocking cells of the crates that this one uses, before any call can race with a fork.
pub(crate) fn fill_foreign_cells(py: Python<'_>) -> PyResult<()> {
    Isa::supported();
    Tokenizer::fill_cells().or_raise()?;
    let array = into_numpy(py, Tensor::zeros(DType::F32, &[1]).or_raise()?)?;
    Input::new(&array, "an array", None)?;
    for class in
        [py.get_type::<PanicException>(), py.get_type::<PyMapping>(), py.get_type::<PySequence>()]
    {
        class.name()?;
        class.qualname()?;
    }
    Ok(())
}
