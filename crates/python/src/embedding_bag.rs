//! Pooled lookups.

use demitasse::{DType, Pooling, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arrays::{Input, into_numpy, is_literal, new_array};
use crate::gil::detach_if_long;
use crate::partition::{read_lengths, size, with_rows};

/// Looks keys up in a table, and gives one row for each bag of keys. An empty bag gives zeros.
///
/// Args:
///     table: float32 or float64, with rows of any shape.
///     keys: int32 or int64, 1-d. One that is negative or past the last row raises IndexError.
///     lengths: int32 or int64, 1-d. They cut the keys into consecutive bags.
///     weights: a factor for each key, with mode "sum".
///     mode: "sum" or "mean".
///
/// >>> embedding_bag([[1.0], [10.0], [100.0]], keys=[2, 0, 1], lengths=[2, 0, 1])
/// array([[101.],
///        [  0.],
///        [ 10.]], dtype=float32)
#[pyfunction]
#[pyo3(signature = (table, keys, lengths, weights=None, *, mode="sum"))]
pub(crate) fn embedding_bag<'py>(
    table: &Bound<'py, PyAny>,
    keys: &Bound<'py, PyAny>,
    lengths: &Bound<'py, PyAny>,
    weights: Option<&Bound<'py, PyAny>>,
    mode: &str,
) -> PyResult<Bound<'py, PyAny>> {
    let py = table.py();
    let lookup = Lookup::new(table, keys, lengths, weights)?;
    let (table, keys, lengths) = (lookup.table.view()?, lookup.keys.view()?, lookup.lengths.view());
    let pooling = lookup.pooling(mode)?;
    new_array(py, table.dtype(), &with_rows(table.shape(), lengths.len()), lookup.work(), |out| {
        demitasse::embedding_bag_into(table, keys, lengths, pooling, out)
    })
}

/// The gradients of `embedding_bag`'s table and of its weights, or None if there are no weights.
///
/// `grad` has the shape of the result. With `sparse`, the table's gradient has a row for each key,
/// so its cost does not depend on the table's size. Adding each row at its key gives the dense form.
///
/// >>> embedding_bag_grad([2.0, 3.0, 5.0], [2, 2], [2], grad=[10.0], weights=[1.0, 0.5])
/// (array([ 0.,  0., 15.], dtype=float32), array([50., 50.], dtype=float32))
#[pyfunction]
#[pyo3(signature = (table, keys, lengths, grad, weights=None, *, mode="sum", sparse=false))]
pub(crate) fn embedding_bag_grad<'py>(
    table: &Bound<'py, PyAny>,
    keys: &Bound<'py, PyAny>,
    lengths: &Bound<'py, PyAny>,
    grad: &Bound<'py, PyAny>,
    weights: Option<&Bound<'py, PyAny>>,
    mode: &str,
    sparse: bool,
) -> PyResult<(Bound<'py, PyAny>, Option<Bound<'py, PyAny>>)> {
    let py = table.py();
    let lookup = Lookup::new(table, keys, lengths, weights)?;
    let grad = Input::new(grad, "grad", Some(lookup.table.dtype()))?;
    let (table, keys, lengths) = (lookup.table.view()?, lookup.keys.view()?, lookup.lengths.view());
    let (pooling, grad) = (lookup.pooling(mode)?, grad.view()?);
    let work = if sparse { lookup.work() } else { lookup.work().max(table.len()) };
    let (of_table, of_weights) = detach_if_long(py, work, || {
        if sparse {
            demitasse::embedding_bag_sparse_grad(table, keys, lengths, pooling, grad)
        } else {
            demitasse::embedding_bag_grad(table, keys, lengths, pooling, grad)
        }
    })?;
    Ok((into_numpy(py, of_table)?, of_weights.map(|grad| into_numpy(py, grad)).transpose()?))
}

/// The arguments that the lookup and its gradient share.
struct Lookup<'py> {
    table: Input<'py>,
    keys: Input<'py>,
    lengths: Tensor,
    weights: Option<Input<'py>>,
}

impl<'py> Lookup<'py> {
    fn new(
        table: &Bound<'py, PyAny>,
        keys: &Bound<'py, PyAny>,
        lengths: &Bound<'py, PyAny>,
        weights: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        let table = Input::new(table, "table", is_literal(table).then_some(DType::F32))?;
        let weights = weights.map(|weights| Input::new(weights, "weights", Some(table.dtype())));
        let (keys, lengths) = (Input::indices(keys, "keys", DType::I64)?, read_lengths(lengths)?);
        Ok(Self { table, keys, lengths, weights: weights.transpose()? })
    }

    fn pooling(&self, mode: &str) -> PyResult<Pooling<'_>> {
        let rule = match (mode, &self.weights) {
            ("sum", None) => return Ok(Pooling::Sum),
            ("sum", Some(weights)) => return weights.view().map(Pooling::WeightedSum),
            ("mean", None) => return Ok(Pooling::Mean),
            ("mean", Some(_)) => r#""sum" if there are weights"#,
            _ => r#""sum" or "mean""#,
        };
        Err(PyValueError::new_err(format!("mode is {mode:?}, but must be {rule}")))
    }

    /// The elements of the rows that are read and written.
    fn work(&self) -> usize {
        size(&with_rows(self.table.shape(), self.keys.len() + self.lengths.len()))
    }
}
