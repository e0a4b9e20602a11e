//! The scatters and their gradients.

use demitasse::{DType, Tensor, TensorView, TensorViewMut};
use pyo3::prelude::*;

use crate::arrays::{Input, check_out, into_numpy, is_literal, new_array, out_type, write_out};
use crate::gil::detach_if_long;

type Array<'py> = Bound<'py, PyAny>;

/// Return `x` with row `index[i]` replaced by `updates[i]`.
///
/// Args:
///     x: an array of at least one axis. A row is a slice along the first.
///     index: integers of shape [n] or [n, 1], or one integer. A negative one counts from the end.
///     updates: a row for each entry of `index`, of the type of `x`.
///     overwrite: whether a row that is named more than once gets its last update, or else the sum
///         of its updates. Its old value is lost either way.
///     out: where to put the result. With `out=x`, and a contiguous `x`, the cost follows the updates.
///
/// >>> scatter([9, 9], [0, 0], [1, 2]).tolist()
/// [2, 9]
/// >>> scatter([9, 9], [0, 0], [1, 2], overwrite=False).tolist()
/// [3, 9]
#[pyfunction]
#[pyo3(signature = (x, index, updates, overwrite=true, out=None))]
pub(crate) fn scatter<'py>(
    x: &Array<'py>,
    index: &Array<'py>,
    updates: &Array<'py>,
    overwrite: bool,
    out: Option<&Array<'py>>,
) -> PyResult<Array<'py>> {
    update([x, index, updates], out, &|x, index, updates| {
        demitasse::scatter_in_place(x, index, updates, overwrite)
    })
}

/// Return the gradients of `scatter`'s `x` and `updates`, from `grad`, that of its result.
///
/// The first is `grad` with the named rows set to zero, and the second is those rows of `grad`. So
/// an update that a later one overwrote still gets its row's gradient.
///
/// >>> scatter_grad([1], [3.0, 4.0])
/// (array([3., 0.]), array([4.]))
#[pyfunction]
pub(crate) fn scatter_grad<'py>(
    index: &Array<'py>,
    grad: &Array<'py>,
) -> PyResult<(Array<'py>, Array<'py>)> {
    gradients(index, grad, demitasse::scatter_grad)
}

/// Return `x` with `updates` added to the slices that `index` names, in the order of `index`.
///
/// Args:
///     x: float32, float64 or integers, which wrap on overflow.
///     index: integers of shape [*outer, k], which are coordinates on the first k axes of `x`. A
///         negative one counts from the end.
///     updates: of shape [*outer, *x.shape[k:]], and of the type of `x`.
///     out: where to put the result. With `out=x`, and a contiguous `x`, the cost follows the updates.
///
/// >>> x = np.zeros((2, 3))
/// >>> scatter_nd_add(x, [[1, 2], [0, 0], [1, -1]], [5, 1, 2], out=x)
/// array([[1., 0., 0.],
///        [0., 0., 7.]])
#[pyfunction]
#[pyo3(signature = (x, index, updates, out=None))]
pub(crate) fn scatter_nd_add<'py>(
    x: &Array<'py>,
    index: &Array<'py>,
    updates: &Array<'py>,
    out: Option<&Array<'py>>,
) -> PyResult<Array<'py>> {
    update([x, index, updates], out, &demitasse::scatter_nd_add_in_place)
}

/// Return the gradients of `scatter_nd_add`'s `x` and `updates`, from `grad`, that of its result.
///
/// They are a copy of `grad`, and its named slices.
///
/// >>> scatter_nd_add_grad([[1]], [3.0, 4.0])
/// (array([3., 4.]), array([4.]))
#[pyfunction]
pub(crate) fn scatter_nd_add_grad<'py>(
    index: &Array<'py>,
    grad: &Array<'py>,
) -> PyResult<(Array<'py>, Array<'py>)> {
    gradients(index, grad, demitasse::scatter_nd_add_grad)
}

type InPlace<'a> =
    dyn Fn(TensorViewMut, TensorView, TensorView) -> demitasse::Result<()> + Sync + 'a;

fn update<'py>(
    [x, index, updates]: [&Array<'py>; 3],
    out: Option<&Array<'py>>,
    in_place: &InPlace,
) -> PyResult<Array<'py>> {
    let py = x.py();
    let ((x, updates), index) = (values(x, updates, out)?, integers(index)?);
    let work = index.len() + updates.len();
    let Some(out) = out else {
        let (source, index, updates) = (x.view()?, index.view()?, updates.view()?);
        return new_array(py, x.dtype(), x.shape(), work + x.len(), |mut y| {
            y.as_bytes_mut().copy_from_slice(source.as_bytes());
            in_place(y, index, updates)
        });
    };
    let is_in_place = check_out(out, &x)?;
    let work = if is_in_place { work } else { work + x.len() };
    write_out(out, [x], [index, updates], work, |[x], [index, updates], mut out| {
        let Some(x) = x else { return in_place(out, index, updates) };
        // `out` has to stay as it is until the index has been found valid.
        let mut y = x.to_tensor()?;
        in_place(y.view_mut(), index, updates)?;
        out.as_bytes_mut().copy_from_slice(y.as_bytes());
        Ok(())
    })
}

/// `x` and `updates`. Python's own numbers take the type of `out`, or else of the other one.
fn values<'py>(
    x: &Array<'py>,
    updates: &Array<'py>,
    out: Option<&Array<'py>>,
) -> PyResult<(Input<'py>, Input<'py>)> {
    let mut wanted = out.filter(|_| is_literal(x)).map(out_type).transpose()?;
    if is_literal(x) && wanted.is_none() {
        let given = Input::new(updates, "updates", None)?;
        let leads = !is_literal(updates) || (given.dtype().is_float() && given.len() > 0);
        wanted = leads.then_some(given.dtype());
    }
    let x = Input::new(x, "x", wanted)?;
    let updates = Input::new(updates, "updates", Some(x.dtype()))?;
    Ok((x, updates))
}

/// A list of bools stays as it is, to be refused: it looks like a mask.
fn integers<'py>(index: &Array<'py>) -> PyResult<Input<'py>> {
    let integers = Input::indices(index, "index", DType::I64)?;
    if is_literal(index) {
        let given = Input::new(index, "index", None)?;
        if given.dtype() == DType::Bool {
            return Ok(given);
        }
    }
    Ok(integers)
}

fn gradients<'py>(
    index: &Array<'py>,
    grad: &Array<'py>,
    compute: fn(TensorView, TensorView) -> demitasse::Result<(Tensor, Tensor)>,
) -> PyResult<(Array<'py>, Array<'py>)> {
    let py = grad.py();
    let (index, grad) = (integers(index)?, Input::new(grad, "grad", None)?);
    let (index, grad) = (index.view()?, grad.view()?);
    // Each entry of the index may copy a whole row.
    let row = grad.shape().iter().skip(1).product::<usize>();
    let work = index.len().saturating_mul(row).saturating_add(grad.len());
    let (dx, dupdates) = detach_if_long(py, work, || compute(index, grad))?;
    Ok((into_numpy(py, dx)?, into_numpy(py, dupdates)?))
}
