//! `encode`, `decode` and its gradient.

use demitasse::DType;
use pyo3::prelude::*;

use crate::arguments;
use crate::arrays::{Input, into_numpy, new_array, write_out};
use crate::errors::OrRaise;
use crate::gil::detach_if_long;

/// Finds the codebook that is closest to `weights`, and returns it with their codes.
///
/// This is k-means with a squared error at or very near the least possible, and no randomness. If
/// the entries suffice for the distinct values, `decode` gives them back exactly.
///
/// Args:
///     weights: finite float32. Floats of another width are first rounded to float32.
///     bits: from 1 to 16. The codebook has at most `2**bits` entries, in ascending order. The
///         codes have the shape of `weights`, and are uint8 up to 8 bits and uint16 above.
///
/// >>> encode([1.0, -3.0, 2.0, -3.0], 1)
/// (array([-3. ,  1.5], dtype=float32), array([1, 0, 1, 0], dtype=uint8))
#[pyfunction]
pub(crate) fn encode<'py>(
    weights: &Bound<'py, PyAny>,
    bits: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let (py, bits) = (weights.py(), arguments::bits(bits)?);
    let weights = Input::new(weights, "weights", Some(DType::F32))?;
    let weights = weights.view()?;
    let (codebook, codes) = py.detach(|| demitasse::encode(weights, bits)).or_raise()?;
    Ok((into_numpy(py, codebook)?, into_numpy(py, codes)?))
}

/// Looks each code up in a codebook. The result is float32, in the shape of `codes`.
///
/// Args:
///     codebook: float32, read flat. Floats of another width are first rounded to float32.
///     codes: uint8, uint16 or int32. One that is not the position of an entry raises IndexError.
///     out: an array for the result. A refused call leaves it as it was.
///
/// >>> decode([-0.5, 0.0, 2.0], [[2, 0], [0, 1]])
/// array([[ 2. , -0.5],
///        [-0.5,  0. ]], dtype=float32)
#[pyfunction]
#[pyo3(signature = (codebook, codes, out=None))]
pub(crate) fn decode<'py>(
    codebook: &Bound<'py, PyAny>,
    codes: &Bound<'py, PyAny>,
    out: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = codebook.py();
    let [codebook, codes] = inputs(codebook, codes)?;
    let work = codes.len();
    if let Some(out) = out {
        return write_out(out, [], [codebook, codes], work, |[], [codebook, codes], out| {
            demitasse::decode_into(codebook, codes, out)
        });
    }
    let (codebook, codes) = (codebook.view()?, codes.view()?);
    new_array(py, DType::F32, codes.shape(), work, |out| {
        demitasse::decode_into(codebook, codes, out)
    })
}

/// The gradient of `decode`'s codebook: for each entry, the sum of `grad` wherever it has its code.
///
/// `grad` has as many elements as `codes`. The sums are kept in float64, and rounded once to float32.
/// Only the shape of `codebook` matters.
///
/// >>> decode_grad([-0.5, 0.0, 2.0], [2, 0, 2], [1.0, 10.0, 100.0])
/// array([ 10.,   0., 101.], dtype=float32)
#[pyfunction]
pub(crate) fn decode_grad<'py>(
    codebook: &Bound<'py, PyAny>,
    codes: &Bound<'py, PyAny>,
    grad: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = codebook.py();
    let [codebook, codes] = inputs(codebook, codes)?;
    let grad = Input::new(grad, "grad", Some(DType::F32))?;
    let (codebook, codes, grad) = (codebook.view()?, codes.view()?, grad.view()?);
    let work = codebook.len() + codes.len();
    into_numpy(py, detach_if_long(py, work, || demitasse::decode_grad(codebook, codes, grad))?)
}

/// Code the rows of a matrix in blocks, as `compress` does a dense layer's: `(codebook, codes, scales)`.
///
/// `scales` has a column for each block of a row, and a weight is `codebook[code] * scale`. The rows
/// are a multiple of 16 long, and `bits` is from 1 to 8. The entries are whole numbers times one power
/// of two, so that integer kernels can use them.
///
/// >>> [part.shape for part in encode_blocks([range(64)] * 3, 2)]
/// [(4,), (3, 64), (3, 2)]
#[pyfunction]
pub(crate) fn encode_blocks<'py>(
    weights: &Bound<'py, PyAny>,
    bits: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let (py, bits) = (weights.py(), arguments::bits(bits)?);
    let weights = Input::new(weights, "weights", Some(DType::F32))?;
    let weights = weights.view()?;
    let (codebook, codes, scales) =
        py.detach(|| demitasse::encode_blocks(weights, bits)).or_raise()?;
    Ok((into_numpy(py, codebook)?, into_numpy(py, codes)?, into_numpy(py, scales)?))
}

fn inputs<'py>(
    codebook: &Bound<'py, PyAny>,
    codes: &Bound<'py, PyAny>,
) -> PyResult<[Input<'py>; 2]> {
    Ok([
        Input::new(codebook, "codebook", Some(DType::F32))?,
        Input::indices(codes, "codes", DType::I32)?,
    ])
}
