//! The elementwise functions and their gradients.

mod binary;
mod operands;
mod unary;

use pyo3::prelude::*;

pub(crate) fn add_functions(module: &Bound<'_, PyModule>) -> PyResult<()> {
    unary::add_functions(module)?;
    binary::add_functions(module)
}
