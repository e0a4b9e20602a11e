//! The `out` argument, which may have any layout and may overlap the inputs.

use std::{array, slice};

use demitasse::{DType, TensorView, TensorViewMut};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::input::{Input, element_type, is_clean};
use super::ndarray::{NdArray, call_numpy, data, is_writable};
use super::{allocate, count_as_written, foreign};
use crate::errors::{OrRaise, wrong_type};
use crate::gil::detach_if_long;
use crate::once::intern;

/// Has `fill` write a result to `out`, as if every input had been copied first, and returns `out`.
///
/// `fill` gets the views of `reusable`, those of `others`, and one of `out`'s own type and shape,
/// which it must check. One of `reusable` comes as `None` if `out` is that very array, and so holds
/// its values. Otherwise `fill` must write every element. It must write nothing if it fails.
/// `work` is as for [`detach_if_long`].
///
/// All of a call's inputs must pass through here: taking them by value proves that no view of them
/// is alive beside the view of `out`.
pub(crate) fn write_out<'py, const M: usize, const N: usize>(
    out: &Bound<'py, PyAny>,
    reusable: [Input<'py>; M],
    mut others: [Input<'py>; N],
    work: usize,
    fill: impl FnOnce([Option<TensorView>; M], [TensorView; N], TensorViewMut) -> demitasse::Result<()>
    + Send,
) -> PyResult<Bound<'py, PyAny>> {
    let py = out.py();
    if let Some(resolved) = foreign::resolved(out)? {
        write_out(&resolved, reusable, others, work, fill)?;
        return out.call_method1(intern!(py, "copy_"), (resolved,));
    }
    let target = writable_array(out)?;
    let dtype = element_type(&target, &"out")?;
    let shape: SmallVec<[usize; 6]> = target.shape().into();
    let is_direct = is_clean(&target, dtype);
    let buffer = if is_direct {
        target.clone()
    } else {
        if overlaps_itself(&shape, target.strides(), dtype.size()) {
            let message = "out has elements that share memory, but each must have its own";
            return Err(PyValueError::new_err(message));
        }
        allocate(py, dtype, &shape)?
    };
    let result = Input { dtype, shape, data: data(&buffer), owner: buffer };

    let mut reusable = reusable.map(|input| (!input.is_same_as(&result)).then_some(input));
    for input in reusable.iter_mut().flatten().chain(&mut others) {
        // Copying the input, and not `out`, keeps a small update of a large table cheap.
        if input.overlaps(&result) {
            input.move_to_a_copy()?;
        }
    }
    let reusable = try_map(&reusable, |input| input.as_ref().map(Input::view).transpose())?;
    let others = try_map(&others, Input::view)?;
    let bytes = match result.addresses().len() {
        0 => &mut [],
        // SAFETY: `result` owns a writable, contiguous array of this size, which no input overlaps.
        len => unsafe {
            count_as_written(result.data.cast_mut(), len);
            slice::from_raw_parts_mut(result.data.cast_mut(), len)
        },
    };
    let view = TensorViewMut::from_bytes(dtype, &result.shape, bytes).or_raise()?;
    detach_if_long(py, work, || fill(reusable, others, view))?;
    if !is_direct {
        call_numpy(py, "copyto", (target, result.owner))?;
    }
    Ok(out.clone())
}

/// The type of `out`, which must be a writable array.
pub(crate) fn out_type(out: &Bound<'_, PyAny>) -> PyResult<DType> {
    element_type(&writable_array(out)?, &"out")
}

/// Refuses an `out` that differs from `like` in type or shape, and tells whether it is `like` itself.
pub(crate) fn check_out(out: &Bound<'_, PyAny>, like: &Input) -> PyResult<bool> {
    let array = writable_array(out)?;
    let (dtype, shape) = (element_type(&array, &"out")?, array.shape());
    if dtype != like.dtype {
        return Err(PyTypeError::new_err(format!(
            "out is {dtype}, but the result is {}",
            like.dtype
        )));
    }
    if shape != like.shape() {
        let message = format!("out has shape {shape:?}, but the result has shape {:?}", like.shape);
        return Err(PyValueError::new_err(message));
    }
    Ok(data(&array).cast_const() == like.data)
}

impl Input<'_> {
    fn is_same_as(&self, other: &Self) -> bool {
        self.data == other.data && self.dtype == other.dtype && self.shape == other.shape
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.addresses(), other.addresses());
        ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }

    fn move_to_a_copy(&mut self) -> PyResult<()> {
        let copy = allocate(self.owner.py(), self.dtype, &self.shape)?;
        let bytes = self.view()?.as_bytes();
        // SAFETY: `copy` is a new array of the same type and shape.
        unsafe { data(&copy).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.data = data(&copy);
        self.owner = copy;
        Ok(())
    }
}

fn writable_array<'py>(out: &Bound<'py, PyAny>) -> PyResult<NdArray<'py>> {
    let array = match out.cast::<PyUntypedArray>() {
        Ok(array) => array.clone(),
        Err(_) if out.hasattr(intern!(out.py(), "__dlpack__"))? => {
            foreign::for_writing(foreign::resolved(out)?.as_ref().unwrap_or(out), &"out")?
        }
        Err(_) => return Err(wrong_type("out", out, "an array")),
    };
    if !is_writable(&array) {
        return Err(PyValueError::new_err("out is read-only, but must be writable"));
    }
    Ok(array)
}

/// Whether two elements of an array, each `size` bytes wide, have a byte in common.
fn overlaps_itself(shape: &[usize], strides: &[isize], size: usize) -> bool {
    if shape.contains(&0) {
        return false;
    }
    let axes = strides.iter().map(|stride| stride.unsigned_abs()).zip(shape.iter().copied());
    let mut axes: Vec<(usize, usize)> = axes.filter(|&(_, len)| len > 1).collect();
    axes.sort_unstable();
    // Slicing and transposing give axes that each step over the whole span of the finer ones.
    let (mut span, mut count, mut is_nested) = (size, 1usize, true);
    for &(stride, len) in &axes {
        is_nested &= stride >= span;
        span = span.saturating_add(stride.saturating_mul(len - 1));
        count = count.saturating_mul(len);
        if count > span / size {
            return true;
        }
    }
    if is_nested {
        return false;
    }
    let mut offsets = vec![0usize];
    for (stride, len) in axes {
        let along =
            |start: usize| (0..len).map(move |i| start.wrapping_add(i.wrapping_mul(stride)));
        offsets = offsets.into_iter().flat_map(along).collect();
    }
    offsets.sort_unstable();
    offsets.windows(2).any(|pair| pair[1] - pair[0] < size)
}

fn try_map<'a, T, U: Copy, const N: usize>(
    items: &'a [T; N],
    convert: impl Fn(&'a T) -> PyResult<U>,
) -> PyResult<[U; N]> {
    let converted = items.iter().map(convert).collect::<PyResult<SmallVec<[U; 4]>>>()?;
    Ok(array::from_fn(|index| converted[index]))
}
