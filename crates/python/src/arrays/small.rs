//! Calls on arrays so small that preparing them would take longer than the work.

use std::ops::Range;
use std::slice;

use demitasse::{DType, TensorView, TensorViewMut};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use super::count_as_written;
use super::ndarray::{NdArray, data, is_writable};
use crate::dtypes;
use crate::gil::LONG;

/// Does what [`write_out`](super::write_out) does with reusable inputs, if all are small arrays that
/// the library can use as they are and none overlaps `out`. Otherwise does nothing, and gives `None`.
#[inline]
pub(crate) fn write_out_if_small<const N: usize>(
    out: &Bound<'_, PyAny>,
    inputs: [&Bound<'_, PyAny>; N],
    fill: impl FnOnce([Option<TensorView>; N], TensorViewMut) -> demitasse::Result<()> + Send,
) -> Option<demitasse::Result<()>> {
    let out = Small::new(out).filter(|out| is_writable(out.array))?;
    let mut views = [None; N];
    for (view, input) in views.iter_mut().zip(inputs) {
        let input = Small::new(input)?;
        let (ours, theirs) = (input.addresses(), out.addresses());
        if ours == theirs && input.dtype == out.dtype && input.array.shape() == out.array.shape() {
            continue;
        }
        if ours.start < theirs.end && theirs.start < ours.end {
            return None;
        }
        // SAFETY: the array is contiguous and of this size, and no Python code runs before the return.
        let bytes = unsafe { slice::from_raw_parts(data(input.array), input.bytes) };
        *view = Some(TensorView::from_bytes(input.dtype, input.array.shape(), bytes).ok()?);
    }
    // SAFETY: as above. The array is writable too, and none of `views` overlaps it.
    let bytes = unsafe {
        count_as_written(data(out.array), out.bytes);
        slice::from_raw_parts_mut(data(out.array), out.bytes)
    };
    Some(fill(views, TensorViewMut::from_bytes(out.dtype, out.array.shape(), bytes).ok()?))
}

/// A contiguous array in the machine's byte order, with a few elements but at least one.
struct Small<'a, 'py> {
    array: &'a NdArray<'py>,
    dtype: DType,
    bytes: usize,
}

impl<'a, 'py> Small<'a, 'py> {
    #[inline]
    fn new(object: &'a Bound<'py, PyAny>) -> Option<Self> {
        let array = object.cast::<PyUntypedArray>().ok()?;
        let (descr, len) = (array.dtype(), array.len());
        let dtype = dtypes::from_numpy(&descr)?;
        let is_plain = array.is_c_contiguous() && descr.is_native_byteorder() != Some(false);
        (is_plain && (1..LONG).contains(&len)).then(|| Self {
            array,
            dtype,
            bytes: len * dtype.size(),
        })
    }

    fn addresses(&self) -> Range<usize> {
        let start = data(self.array).addr();
        start..start + self.bytes
    }
}
