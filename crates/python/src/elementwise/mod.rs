//! The elementwise functions and their gradients.

mod binary;
mod unary;

use demitasse::DType;
use pyo3::prelude::*;

use crate::arrays::{Input, is_literal};
use crate::dtypes;

pub(crate) fn add_functions(module: &Bound<'_, PyModule>) -> PyResult<()> {
    unary::add_functions(module)?;
    binary::add_functions(module)
}

/// Converts operands that must be of one type. Arrays keep theirs, and Python's own numbers and
/// lists take that of the first array. If there is none, they are float64 if one of them is a
/// float or `needs_floats`, and otherwise whatever NumPy makes of them.
fn operands<'py, const N: usize>(
    named: [(&Bound<'py, PyAny>, &str); N],
    needs_floats: bool,
) -> PyResult<[Input<'py>; N]> {
    let mut inputs = [const { None }; N];
    for (input, (object, name)) in inputs.iter_mut().zip(named) {
        if !is_literal(object) {
            *input = Some(Input::new(object, name, None)?);
        }
    }
    let mut wanted = inputs.iter().flatten().map(Input::dtype).next();
    if wanted.is_none() {
        let mut is_float = needs_floats;
        for (object, name) in named {
            is_float = is_float || dtypes::is_float(Input::new(object, name, None)?.dtype());
        }
        wanted = is_float.then_some(DType::F64);
    }
    for (input, (object, name)) in inputs.iter_mut().zip(named) {
        if input.is_none() {
            *input = Some(Input::new(object, name, wanted)?);
        }
    }
    Ok(inputs.map(|input| input.expect("each operand is an array or a literal")))
}
