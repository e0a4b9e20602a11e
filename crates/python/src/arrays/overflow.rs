//! Numbers that are too large for the float type that they are to be rounded to.

use std::fmt::Display;

use demitasse::DType;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::Input;
use crate::errors::OrRaise;

/// Refuses an array of the type `given` with a finite number that would be infinite as `wanted`.
pub(super) fn check(
    array: &Bound<'_, PyAny>,
    name: &dyn Display,
    given: DType,
    wanted: DType,
) -> PyResult<()> {
    let limit = least_overflow(wanted);
    if least_overflow(given) <= limit && given.is_float() || limit.is_infinite() {
        return Ok(());
    }
    let overflows = |(_, value): &(usize, f64)| value.is_finite() && value.abs() >= limit;
    let found = if given == DType::F32 {
        let input = Input::new(array, name, None)?;
        let values = input.view()?.as_slice::<f32>().or_raise()?;
        values.iter().map(|&value| f64::from(value)).enumerate().find(overflows)
    } else {
        let wide = super::call_numpy(array.py(), "asarray", (array, "float64"))?;
        let input = Input::new(&wide, name, None)?;
        input.view()?.as_slice::<f64>().or_raise()?.iter().copied().enumerate().find(overflows)
    };
    found.map_or(Ok(()), |(index, value)| {
        let message = format!("element {index} is {value:e}, which does not fit in {wanted}");
        Err(PyValueError::new_err(format!("{name}: {message}")))
    })
}

/// The least magnitude that rounds to infinity: half a step beyond the largest number.
fn least_overflow(dtype: DType) -> f64 {
    let (largest_exponent, precision) = match dtype {
        DType::F16 => (15, 11),
        DType::BF16 => (127, 8),
        DType::F32 => (127, 24),
        _ => return f64::INFINITY,
    };
    (2.0 - 0.5f64.powi(precision)) * 2f64.powi(largest_exponent)
}
