//! Bringing the operands of a function to one type.

use demitasse::DType;
use pyo3::prelude::*;

use crate::arrays::{Input, is_literal, out_type};

/// Converts operands that must be of one type. Arrays keep theirs, and Python's own numbers and
/// lists take that of the first array. If there is none, they take the [`literal_type`].
pub(super) fn operands<'py, const N: usize>(
    named: [(&Bound<'py, PyAny>, &str); N],
    needed: Option<DType>,
    out: Option<&Bound<'py, PyAny>>,
) -> PyResult<[Input<'py>; N]> {
    let mut inputs = [const { None }; N];
    for (input, (object, name)) in inputs.iter_mut().zip(named) {
        if !is_literal(object) {
            *input = Some(Input::new(object, name, None)?);
        }
    }
    let mut wanted = inputs.iter().flatten().map(Input::dtype).next();
    if wanted.is_none() {
        wanted = literal_type(&named, needed, out)?;
    }
    for (input, (object, name)) in inputs.iter_mut().zip(named) {
        if input.is_none() {
            *input = Some(Input::new(object, name, wanted)?);
        }
    }
    Ok(inputs.map(|input| input.expect("each operand is an array or a literal")))
}

/// The type for operands that are all numbers and lists. It is that of `out`, if that suits a
/// function whose own type is `needed`. Otherwise it is `needed`, or else the widest of NumPy's guesses.
fn literal_type(
    named: &[(&Bound<'_, PyAny>, &str)],
    needed: Option<DType>,
    out: Option<&Bound<'_, PyAny>>,
) -> PyResult<Option<DType>> {
    let suits = |&dtype: &DType| match needed {
        Some(needed) => needed.is_float() && dtype.is_float(),
        // A comparison gives bools, whatever it compares.
        None => dtype != DType::Bool,
    };
    if let Some(dtype) = out.map(out_type).transpose()?.filter(suits).or(needed) {
        return Ok(Some(dtype));
    }
    let guesses = named.iter().map(|(object, name)| Ok(Input::new(object, name, None)?.dtype()));
    let guesses = guesses.collect::<PyResult<Vec<_>>>()?;
    if guesses.iter().copied().any(DType::is_float) {
        return Ok(Some(DType::F64));
    }
    Ok([DType::U64, DType::I64].into_iter().find(|dtype| guesses.contains(dtype)))
}
