//! Pooled lookups.

use demitasse::{DType, EmbeddingTable, Pooling, Tensor};
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::arguments;
use crate::arrays::{Input, into_numpy, is_literal, new_array};
use crate::errors::wrong_type;
use crate::gil::detach_if_long;
use crate::partition::{read_lengths, size, with_rows};

/// Looks keys up in a table, and gives one row for each bag of keys. An empty bag gives zeros.
///
/// The result is float32, unless the table is float64. A C-contiguous table is read in place, and
/// only where the keys point, so one that is mapped from a file may be larger than memory.
///
/// Args:
///     table: float16, float32 or float64, with rows of any shape; or packed rows, with `bits`.
///     keys: int32 or int64, 1-d. One that is negative or past the last row raises IndexError.
///     lengths: int32 or int64, 1-d. They cut the keys into consecutive bags.
///     weights: a factor for each key, with mode "sum".
///     mode: "sum" or "mean".
///     bits: 8, 4 or 2, for a table that `quantize_rows` or PyTorch has packed.
///     padding_idx: a key that is left out of its bags, and out of their lengths in a mean. A
///         negative one counts from the end.
///
/// >>> embedding_bag([[1.0], [10.0], [100.0]], keys=[2, 0, 1], lengths=[2, 0, 1])
/// array([[101.],
///        [  0.],
///        [ 10.]], dtype=float32)
#[pyfunction]
#[pyo3(signature = (table, keys, lengths, weights=None, *, mode="sum", bits=None, padding_idx=None))]
pub(crate) fn embedding_bag<'py>(
    table: &Bound<'py, PyAny>,
    keys: &Bound<'py, PyAny>,
    lengths: &Bound<'py, PyAny>,
    weights: Option<&Bound<'py, PyAny>>,
    mode: &str,
    bits: Option<&Bound<'py, PyAny>>,
    padding_idx: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = table.py();
    let (bits, padding_idx) = (optional(bits, arguments::bits)?, optional(padding_idx, read_key)?);
    let table = Table::new(table, "table", bits, padding_idx)?;
    let request = Request::new(keys, lengths, weights, table.sum_type(), 1)?;
    let (keys, lengths) = (request.keys.view()?, request.lengths.view());
    let (pooling, work) = (request.pooling(mode)?, request.work(table.row_len()));
    let rows = table.rows.view()?;
    let shape = with_rows(rows.shape(), lengths.len());
    if bits.is_none() && padding_idx.is_none() {
        return new_array(py, table.sum_type(), &shape, work, |out| {
            demitasse::embedding_bag_into(rows, keys, lengths, pooling, out)
        });
    }
    let tables = [table.view()?];
    let sums = detach_if_long(py, work, || {
        let sums = demitasse::embedding_bags(&tables, keys, lengths, pooling)?;
        if bits.is_some() { Ok(sums) } else { sums.reshape(&shape) }
    })?;
    into_numpy(py, sums)
}

/// Looks keys up in several tables, and gives one row for each bag, with the tables' sums side by side.
///
/// The arguments are those of `embedding_bag`. `keys`, `lengths` and `weights` go table by table, as
/// in TorchRec: first all the bags of the first table, then as many of the second, and so on. The
/// tables may differ in width and in type, but all or none must be float64. `bits` and `padding_idx`
/// are each one value for all the tables, or a sequence with a value or None for each.
///
/// >>> users, items = [[1.0], [10.0]], [[2.0, 3.0]]
/// >>> embedding_bags([users, items], keys=[0, 1, 1, 0], lengths=[2, 1, 0, 1])
/// array([[11.,  0.,  0.],
///        [10.,  2.,  3.]], dtype=float32)
#[pyfunction]
#[pyo3(signature = (tables, keys, lengths, weights=None, *, mode="sum", bits=None, padding_idx=None))]
pub(crate) fn embedding_bags<'py>(
    tables: &Bound<'py, PyAny>,
    keys: &Bound<'py, PyAny>,
    lengths: &Bound<'py, PyAny>,
    weights: Option<&Bound<'py, PyAny>>,
    mode: &str,
    bits: Option<&Bound<'py, PyAny>>,
    padding_idx: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = tables.py();
    let tables = read_tables(tables, bits, padding_idx)?;
    let dtype = tables.first().map_or(DType::F32, Table::sum_type);
    let request = Request::new(keys, lengths, weights, dtype, tables.len())?;
    let (keys, lengths, pooling) =
        (request.keys.view()?, request.lengths.view(), request.pooling(mode)?);
    let work = request.work(tables.iter().map(Table::row_len).max().unwrap_or(0));
    let mut views = Vec::with_capacity(tables.len());
    for table in &tables {
        views.push(table.view()?);
    }
    let look_up = || demitasse::embedding_bags(&views, keys, lengths, pooling);
    into_numpy(py, detach_if_long(py, work, look_up)?)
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
    let table = Table::new(table, "table", None, None)?;
    let request = Request::new(keys, lengths, weights, table.sum_type(), 1)?;
    let grad = Input::new(grad, "grad", Some(table.rows.dtype()))?;
    let work = request.work(table.row_len()).max(if sparse { 0 } else { table.rows.len() });
    let (table, keys, lengths) = (table.rows.view()?, request.keys.view()?, request.lengths.view());
    let (pooling, grad) = (request.pooling(mode)?, grad.view()?);
    let (of_table, of_weights) = detach_if_long(py, work, || {
        if sparse {
            demitasse::embedding_bag_sparse_grad(table, keys, lengths, pooling, grad)
        } else {
            demitasse::embedding_bag_grad(table, keys, lengths, pooling, grad)
        }
    })?;
    Ok((into_numpy(py, of_table)?, of_weights.map(|grad| into_numpy(py, grad)).transpose()?))
}

struct Table<'py> {
    rows: Input<'py>,
    bits: Option<u32>,
    padding_idx: Option<i64>,
}

impl<'py> Table<'py> {
    fn new(
        rows: &Bound<'py, PyAny>,
        name: impl std::fmt::Display,
        bits: Option<u32>,
        padding_idx: Option<i64>,
    ) -> PyResult<Self> {
        let of_literal = if bits.is_some() { DType::U8 } else { DType::F32 };
        Ok(Self {
            rows: Input::new(rows, name, is_literal(rows).then_some(of_literal))?,
            bits,
            padding_idx,
        })
    }

    fn view(&self) -> PyResult<EmbeddingTable<'_>> {
        let rows = self.rows.view()?;
        let table =
            self.bits.map_or(EmbeddingTable::new(rows), |bits| EmbeddingTable::packed(rows, bits));
        Ok(self.padding_idx.map_or(table, |key| table.padding_idx(key)))
    }

    fn sum_type(&self) -> DType {
        if self.rows.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
    }

    /// The stored elements of a row.
    fn row_len(&self) -> usize {
        size(self.rows.shape().get(1..).unwrap_or_default())
    }
}

fn read_tables<'py>(
    tables: &Bound<'py, PyAny>,
    bits: Option<&Bound<'py, PyAny>>,
    padding_idx: Option<&Bound<'py, PyAny>>,
) -> PyResult<Vec<Table<'py>>> {
    let objects =
        tables.try_iter().map_err(|_| wrong_type("tables", tables, "a sequence of arrays"))?;
    // The rows of one table would each pass for a table.
    if !is_literal(tables) && tables.getattr("ndim").and_then(|rank| rank.lt(3)).unwrap_or(false) {
        return Err(wrong_type("tables", tables, "a sequence of arrays"));
    }
    let objects = objects.collect::<PyResult<Vec<_>>>()?;
    let bits = for_each_table(bits, "bits", objects.len(), arguments::bits)?;
    let paddings = for_each_table(padding_idx, "padding_idx", objects.len(), read_key)?;
    let mut tables = Vec::with_capacity(objects.len());
    for (at, rows) in objects.iter().enumerate() {
        tables.push(Table::new(rows, format_args!("tables[{at}]"), bits[at], paddings[at])?);
    }
    Ok(tables)
}

/// Reads a setting that is the same for `count` tables, or a sequence with one for each.
fn for_each_table<T: Copy>(
    setting: Option<&Bound<'_, PyAny>>,
    name: &str,
    count: usize,
    read: fn(&Bound<'_, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<Option<T>>> {
    // Asking an integer for its length would raise an exception, which is slow.
    let sequence = setting.filter(|setting| !setting.is_instance_of::<PyInt>());
    let Some((sequence, Ok(len))) = sequence.map(|sequence| (sequence, sequence.len())) else {
        return Ok(vec![optional(setting, read)?; count]);
    };
    if len != count {
        let message = format!("{name} has length {len}, but there are {count} tables");
        return Err(PyValueError::new_err(message));
    }
    (0..count).map(|index| optional(Some(&sequence.get_item(index)?), read)).collect()
}

fn optional<T>(
    object: Option<&Bound<'_, PyAny>>,
    read: fn(&Bound<'_, PyAny>) -> PyResult<T>,
) -> PyResult<Option<T>> {
    object.filter(|object| !object.is_none()).map(read).transpose()
}

fn read_key(key: &Bound<'_, PyAny>) -> PyResult<i64> {
    key.extract().map_err(|error: PyErr| match error.is_instance_of::<PyOverflowError>(key.py()) {
        true => PyIndexError::new_err(format!("padding_idx is {key}, but must fit in int64")),
        false => wrong_type("padding_idx", key, "an integer"),
    })
}

/// What is looked up.
struct Request<'py> {
    keys: Input<'py>,
    lengths: Tensor,
    weights: Option<Input<'py>>,
}

impl<'py> Request<'py> {
    /// `dtype` is that of the sums, and `tables` is how many tables share the lengths.
    fn new(
        keys: &Bound<'py, PyAny>,
        lengths: &Bound<'py, PyAny>,
        weights: Option<&Bound<'py, PyAny>>,
        dtype: DType,
        tables: usize,
    ) -> PyResult<Self> {
        let weights = weights.map(|weights| Input::new(weights, "weights", Some(dtype)));
        let (keys, lengths) =
            (Input::indices(keys, "keys", DType::I64)?, read_lengths(lengths, tables)?);
        Ok(Self { keys, lengths, weights: weights.transpose()? })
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
    fn work(&self, row_len: usize) -> usize {
        row_len.saturating_mul(self.keys.len() + self.lengths.len())
    }
}
