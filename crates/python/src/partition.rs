//! Splitting keys among shards, and undoing that.

use demitasse::{DType, Tensor, TensorView};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};

use crate::arguments;
use crate::arrays::{Input, into_numpy, is_literal, new_array, new_arrays};
use crate::errors::{OrRaise, wrong_type};
use crate::gil::detach_if_long;

/// Splits keys among shards by `key % shards`. Gives a tuple `(keys, *extras)` for each shard.
///
/// Each shard keeps the keys' order. The shards' arrays for one argument are consecutive views of
/// one new array, their `base`, which is the form that an all-to-all exchange takes.
///
/// Args:
///     keys: int32 or int64, with at least one axis, read flat.
///     extras: arrays of any type, whose shapes start with that of `keys`.
///     shards: how many there are.
///     pack: whether to replace each key by `key // shards`, its row in its shard's table.
///
/// >>> partition([7, 4, -1], [0.1, 0.2, 0.3], shards=2, pack=True)
/// [(array([2]), array([0.2])), (array([ 3, -1]), array([0.1, 0.3]))]
#[pyfunction]
#[pyo3(signature = (keys, *extras, shards, pack=false))]
pub(crate) fn partition<'py>(
    keys: &Bound<'py, PyAny>,
    extras: &Bound<'py, PyTuple>,
    #[pyo3(from_py_with = arguments::shards)] shards: usize,
    pack: bool,
) -> PyResult<Vec<Bound<'py, PyTuple>>> {
    split(None, keys, extras, shards, pack)
}

/// Like `partition`, for 1-d keys that `lengths` cuts into consecutive bags.
///
/// Gives `(lengths, keys, *extras)` for each shard. Its lengths are int32, and say how many keys of
/// each bag it got.
///
/// >>> even, odd = lengths_partition([2, 1], [7, 4, 9], shards=2)
/// >>> odd
/// (array([1, 1], dtype=int32), array([7, 9]))
#[pyfunction]
#[pyo3(signature = (lengths, keys, *extras, shards, pack=false))]
pub(crate) fn lengths_partition<'py>(
    lengths: &Bound<'py, PyAny>,
    keys: &Bound<'py, PyAny>,
    extras: &Bound<'py, PyTuple>,
    #[pyo3(from_py_with = arguments::shards)] shards: usize,
    pack: bool,
) -> PyResult<Vec<Bound<'py, PyTuple>>> {
    split(Some(read_lengths(lengths, 1)?.view()), keys, extras, shards, pack)
}

fn split<'py>(
    lengths: Option<TensorView>,
    keys: &Bound<'py, PyAny>,
    extras: &Bound<'py, PyTuple>,
    shards: usize,
    pack: bool,
) -> PyResult<Vec<Bound<'py, PyTuple>>> {
    let py = keys.py();
    let mut inputs = vec![read_keys(keys)?];
    for (index, extra) in extras.iter().enumerate() {
        inputs.push(Input::new(&extra, format_args!("extra {index}"), None)?);
    }
    let views = inputs.iter().map(Input::view).collect::<PyResult<Vec<_>>>()?;
    let (keys, extras) = (views[0], &views[1..]);

    let by_bag = lengths.map(|lengths| (DType::I32, vec![shards, lengths.len()]));
    let by_key = views.iter().map(|input| {
        // An extra of another shape is refused, and so needs no room.
        let shape = input.shape().strip_prefix(keys.shape()).unwrap_or(&[0]);
        (input.dtype(), [&[keys.len()], shape].concat())
    });
    let types: Vec<_> = by_bag.into_iter().chain(by_key).collect();
    let work = types.iter().map(|(_, shape)| size(shape)).fold(0, usize::saturating_add);
    let (arrays, counts) = new_arrays(py, &types, work, |out| match lengths {
        Some(lengths) => {
            demitasse::lengths_partition_into(lengths, keys, extras, shards, pack, out)
        }
        None => demitasse::partition_into(keys, extras, shards, pack, out),
    })?;

    let (by_bag, by_key) = arrays.split_at(lengths.is_some().into());
    let mut start = 0;
    let tuples = counts.into_iter().enumerate().map(|(shard, count)| {
        let rows = PySlice::new(py, start, start + count.cast_signed(), 1);
        start += count.cast_signed();
        let parts = by_bag.iter().map(|array| array.get_item(shard));
        let parts = parts.chain(by_key.iter().map(|array| array.get_item(&rows)));
        PyTuple::new(py, parts.collect::<PyResult<Vec<_>>>()?)
    });
    tuples.collect()
}

/// Undoes `partition`: row `i` of the result is the next unused row of `parts[keys[i] % len(parts)]`.
///
/// Args:
///     keys: int32 or int64, 1-d, and not packed.
///     parts: an array for each shard, with a row for each of its keys. They have one type and one
///         shape of row.
///
/// >>> gather_by_key([7, 4, -1], [[40], [70, 10]])
/// array([70, 40, 10])
#[pyfunction]
pub(crate) fn gather_by_key<'py>(
    keys: &Bound<'py, PyAny>,
    parts: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = keys.py();
    let (keys, parts) = (read_keys(keys)?, read_parts(parts)?);
    let (keys, parts) =
        (keys.view()?, parts.iter().map(Input::view).collect::<PyResult<Vec<_>>>()?);
    let Some(first) = parts.first() else {
        return Err(PyValueError::new_err("parts is empty, but must have an array for each shard"));
    };
    let shape = with_rows(first.shape(), keys.len());
    new_array(py, first.dtype(), &shape, size(&shape).max(keys.len()), |out| {
        demitasse::gather_by_key_into(keys, &parts, out)
    })
}

/// The gradient of each part of `gather_by_key`: the rows of `grad`, split as the keys are.
///
/// >>> gather_by_key_grad([7, 4, -1], [0.1, 0.2, 0.3], shards=2)
/// [array([0.2]), array([0.1, 0.3])]
#[pyfunction]
#[pyo3(signature = (keys, grad, *, shards))]
pub(crate) fn gather_by_key_grad<'py>(
    keys: &Bound<'py, PyAny>,
    grad: &Bound<'py, PyAny>,
    #[pyo3(from_py_with = arguments::shards)] shards: usize,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let py = keys.py();
    let (keys, grad) = (read_keys(keys)?, Input::new(grad, "grad", None)?);
    let (keys, grad) = (keys.view()?, grad.view()?);
    let work = keys.len() + grad.len();
    let parts = detach_if_long(py, work, || demitasse::gather_by_key_grad(keys, grad, shards))?;
    parts.into_iter().map(|part| into_numpy(py, part)).collect()
}

fn read_keys<'py>(keys: &Bound<'py, PyAny>) -> PyResult<Input<'py>> {
    Input::new(keys, "keys", Some(DType::I64))
}

/// The library takes int32, but NumPy and PyTorch count in int64, so that is narrowed.
/// The lengths go table by table. If there are several `tables`, an error names the one at fault.
pub(crate) fn read_lengths(lengths: &Bound<'_, PyAny>, tables: usize) -> PyResult<Tensor> {
    let lengths = Input::new(lengths, "lengths", Some(DType::I64))?;
    let lengths = lengths.view()?;
    if lengths.dtype() != DType::I64 {
        return lengths.to_tensor().or_raise();
    }
    let narrow = lengths.as_slice::<i64>().or_raise()?.iter().enumerate().map(|(bag, &length)| {
        i32::try_from(length).map_err(|_| {
            let table = match tables {
                0 | 1 => String::new(),
                _ => format!("tables[{}]: ", bag * tables / lengths.len()),
            };
            PyValueError::new_err(format!(
                "{table}lengths[{bag}] is {length}, but must fit in int32"
            ))
        })
    });
    Tensor::new(lengths.shape(), narrow.collect::<PyResult<_>>()?).or_raise()
}

fn read_parts<'py>(parts: &Bound<'py, PyAny>) -> PyResult<Vec<Input<'py>>> {
    let objects =
        parts.try_iter().map_err(|_| wrong_type("parts", parts, "a sequence of arrays"))?;
    let objects = objects.collect::<PyResult<Vec<_>>>()?;
    let read = |index, wanted| Input::new(&objects[index], format_args!("part {index}"), wanted);
    let mut inputs =
        (0..objects.len()).map(|index| read(index, None)).collect::<PyResult<Vec<_>>>()?;
    // Lists take the type of the first array. Among lists alone, an empty one has no type of its own.
    let of_array = objects.iter().position(|part| !is_literal(part)).map(|at| inputs[at].dtype());
    let dtype = of_array.or_else(|| inputs.iter().find(|part| part.len() > 0).map(Input::dtype));
    for (index, part) in inputs.iter_mut().enumerate() {
        if (of_array.is_some() || part.len() == 0) && is_literal(&objects[index]) {
            *part = read(index, dtype)?;
        }
    }
    Ok(inputs)
}

/// `shape`, with another size for its first axis.
pub(crate) fn with_rows(shape: &[usize], rows: usize) -> Vec<usize> {
    std::iter::once(rows).chain(shape.iter().skip(1).copied()).collect()
}

pub(crate) fn size(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}
