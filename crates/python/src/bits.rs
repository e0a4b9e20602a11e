//! The bit-plane routines. `demitasse/bits.py` gives them their defaults and their docstrings.

use demitasse::DType::{F32, U8};
use demitasse::bits::{self, Window};
use demitasse::{DType, Tensor};
use pyo3::prelude::*;

use crate::arguments;
use crate::arrays::{Input, into_numpy};
use crate::errors::OrRaise;

type Array<'py> = Bound<'py, PyAny>;

#[pyfunction(name = "_bits_quantize_uniform")]
pub(crate) fn bits_quantize_uniform<'py>(
    py: Python<'py>,
    x: &Array<'py>,
    offset: f32,
    step: f32,
) -> PyResult<(Array<'py>, Array<'py>)> {
    let x = input(x, "x", F32)?;
    let x = x.view()?;
    let [low, high] = py.detach(|| bits::quantize_uniform(x, offset, step)).or_raise()?;
    Ok((into_numpy(py, low)?, into_numpy(py, high)?))
}

#[pyfunction(name = "_bits_quantize_sign")]
pub(crate) fn bits_quantize_sign<'py>(py: Python<'py>, weights: &Array) -> PyResult<Array<'py>> {
    let weights = input(weights, "weights", F32)?;
    let weights = weights.view()?;
    compute(py, || bits::quantize_sign(weights))
}

#[pyfunction(name = "_bits_sign_sums")]
pub(crate) fn bits_sign_sums<'py>(py: Python<'py>, filters: &Array) -> PyResult<Array<'py>> {
    let filters = input(filters, "filters", U8)?;
    let filters = filters.view()?;
    compute(py, || bits::sign_sums(filters))
}

#[pyfunction(name = "_bits_mean_magnitudes")]
pub(crate) fn bits_mean_magnitudes<'py>(py: Python<'py>, weights: &Array) -> PyResult<Array<'py>> {
    let weights = input(weights, "weights", F32)?;
    let weights = weights.view()?;
    compute(py, || bits::mean_magnitudes(weights))
}

#[pyfunction(name = "_bits_pad")]
pub(crate) fn bits_pad<'py>(
    py: Python<'py>,
    x: &Array,
    #[pyo3(from_py_with = arguments::padding)] padding: [usize; 4],
) -> PyResult<Array<'py>> {
    let x = input(x, "x", U8)?;
    let x = x.view()?;
    compute(py, || bits::pad(x, padding))
}

#[pyfunction(name = "_bits_im2col")]
pub(crate) fn bits_im2col<'py>(
    py: Python<'py>,
    x: &Array,
    #[pyo3(from_py_with = arguments::kernel)] kernel: [usize; 2],
    #[pyo3(from_py_with = window)] steps: Window,
) -> PyResult<Array<'py>> {
    let x = input(x, "x", U8)?;
    let x = x.view()?;
    compute(py, || bits::im2col(x, kernel, steps))
}

#[pyfunction(name = "_bits_binary_conv")]
pub(crate) fn bits_binary_conv<'py>(
    py: Python<'py>,
    x: &Array,
    filters: &Array,
    bias: Option<&Array>,
    #[pyo3(from_py_with = window)] steps: Window,
) -> PyResult<Array<'py>> {
    let (x, filters) = (input(x, "x", U8)?, input(filters, "filters", U8)?);
    let bias = bias.map(|bias| input(bias, "bias", F32)).transpose()?;
    let (x, filters, bias) =
        (x.view()?, filters.view()?, bias.as_ref().map(Input::view).transpose()?);
    compute(py, || bits::binary_conv(x, filters, bias, steps))
}

#[pyfunction(name = "_bits_unify")]
pub(crate) fn bits_unify<'py>(
    py: Python<'py>,
    low: &Array,
    high: &Array,
    sign_sums: &Array,
    bias: Option<&Array>,
) -> PyResult<Array<'py>> {
    let (low, high) = (input(low, "low", F32)?, input(high, "high", F32)?);
    let sums = input(sign_sums, "sign_sums", F32)?;
    let bias = bias.map(|bias| input(bias, "bias", F32)).transpose()?;
    let (low, high, sums) = (low.view()?, high.view()?, sums.view()?);
    let bias = bias.as_ref().map(Input::view).transpose()?;
    compute(py, || bits::unify(low, high, sums, bias))
}

#[pyfunction(name = "_bits_conv")]
pub(crate) fn bits_conv<'py>(
    py: Python<'py>,
    x: &Array,
    weights: &Array,
    bias: Option<&Array>,
    #[pyo3(from_py_with = window)] steps: Window,
    #[pyo3(from_py_with = arguments::groups)] groups: usize,
) -> PyResult<Array<'py>> {
    let (x, weights) = (input(x, "x", F32)?, input(weights, "weights", F32)?);
    let bias = bias.map(|bias| input(bias, "bias", F32)).transpose()?;
    let (x, weights, bias) =
        (x.view()?, weights.view()?, bias.as_ref().map(Input::view).transpose()?);
    compute(py, || bits::conv(x, weights, bias, steps, groups))
}

fn input<'py>(object: &Array<'py>, name: &str, dtype: DType) -> PyResult<Input<'py>> {
    Input::new(object, name, Some(dtype))
}

/// From a tuple of the stride, the padding and the dilation.
fn window(steps: &Bound<'_, PyAny>) -> PyResult<Window> {
    Ok(Window::new()
        .stride(arguments::stride(&steps.get_item(0)?)?)
        .padding(arguments::padding(&steps.get_item(1)?)?)
        .dilation(arguments::dilation(&steps.get_item(2)?)?))
}

fn compute(
    py: Python<'_>,
    routine: impl FnOnce() -> demitasse::Result<Tensor> + Send,
) -> PyResult<Array<'_>> {
    into_numpy(py, py.detach(routine).or_raise()?)
}
