//! Arrays, between NumPy and the library. All of the crate's `unsafe` is in this module.
//!
//! The library reads memory that is C-contiguous, aligned and in the machine's byte order. Such an
//! array is borrowed, and NumPy copies any other. As with NumPy's own functions, a caller must not
//! write to an array, or resize it, while another thread has passed it to a call.

mod foreign;
mod input;
mod ndarray;
mod out;
mod small;

use std::ffi::c_int;
use std::{ptr, slice};

use demitasse::{DType, Tensor, TensorViewMut};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescrMethods, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

pub(crate) use self::input::{Input, is_literal};
use self::ndarray::{NdArray, data};
pub(crate) use self::out::{check_out, out_type, write_out};
pub(crate) use self::small::write_out_if_small;
use crate::dtypes;
use crate::errors::OrRaise;
use crate::gil::detach_if_long;
use crate::once::Once;

/// A new array, of which `fill` must write every element. `work` is as for [`detach_if_long`].
pub(crate) fn new_array<'py>(
    py: Python<'py>,
    dtype: DType,
    shape: &[usize],
    work: usize,
    fill: impl FnOnce(TensorViewMut) -> demitasse::Result<()> + Send,
) -> PyResult<Bound<'py, PyAny>> {
    let mut array = Unshared(allocate(py, dtype, shape)?);
    let bytes = array.bytes();
    detach_if_long(py, work, || fill(TensorViewMut::from_bytes(dtype, shape, bytes)?))?;
    Ok(array.0.into_any())
}

/// Like [`new_array`], for several arrays. Also gives what `fill` returns.
pub(crate) fn new_arrays<'py, T: Send>(
    py: Python<'py>,
    types: &[(DType, Vec<usize>)],
    work: usize,
    fill: impl FnOnce(&mut [TensorViewMut]) -> demitasse::Result<T> + Send,
) -> PyResult<(Vec<Bound<'py, PyAny>>, T)> {
    let arrays = types.iter().map(|(dtype, shape)| allocate(py, *dtype, shape).map(Unshared));
    let mut arrays = arrays.collect::<PyResult<Vec<_>>>()?;
    let views = arrays.iter_mut().zip(types);
    let views = views
        .map(|(array, (dtype, shape))| TensorViewMut::from_bytes(*dtype, shape, array.bytes()));
    let mut views = views.collect::<demitasse::Result<Vec<_>>>().or_raise()?;
    let result = detach_if_long(py, work, || fill(&mut views))?;
    Ok((arrays.into_iter().map(|array| array.0.into_any()).collect(), result))
}

/// An array from [`allocate`] that nothing else has seen yet.
struct Unshared<'py>(NdArray<'py>);

impl Unshared<'_> {
    fn bytes(&mut self) -> &mut [u8] {
        match self.0.len() * self.0.dtype().itemsize() {
            0 => &mut [],
            // SAFETY: the array is initialized, contiguous and of this size, and only `self` can reach it.
            len => unsafe { slice::from_raw_parts_mut(data(&self.0), len) },
        }
    }
}

/// A new array, whose bytes are initialized but arbitrary.
fn allocate<'py>(py: Python<'py>, dtype: DType, shape: &[usize]) -> PyResult<NdArray<'py>> {
    static EMPTY: Once<PyAny> = Once::new();
    let arguments = (PyTuple::new(py, shape)?, dtypes::to_numpy(py, dtype)?);
    let array: NdArray = EMPTY
        .get_or_make(py, || py.import("numpy")?.getattr("empty"))?
        .call1(arguments)?
        .cast_into()?;
    // SAFETY: the array is new, contiguous and of this size.
    unsafe { initialize(data(&array), array.len() * array.dtype().itemsize()) };
    Ok(array)
}

/// Gives values to bytes that were never written, since Rust allows no reference to such bytes.
/// Writing zeros to all of them would add half to the time of a simple operator.
///
/// # Safety
///
/// `start` must be valid for writing `len` bytes.
unsafe fn initialize(start: *mut u8, len: usize) {
    /// The smallest page of any system.
    const PAGE: usize = 4096;

    if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) || len <= PAGE {
        // SAFETY: the caller's promise.
        return unsafe { start.write_bytes(0, len) };
    }
    // An allocator may have told the system that it can drop a page until that is next written.
    for at in (0..len).step_by(PAGE).chain([len - 1]) {
        // SAFETY: `at` is below `len`.
        unsafe { start.add(at).write_volatile(0) };
    }
    // SAFETY: the caller's promise.
    unsafe { count_as_written(start, len) };
}

/// Assembly that is given a pointer counts as having written whatever the bytes then hold, even if
/// it has no instruction. A caller's `out` needs this, since it may come from `numpy.empty`.
///
/// # Safety
///
/// `start` must be valid for writing `len` bytes.
unsafe fn count_as_written(start: *mut u8, len: usize) {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction, and the bytes may be written.
    unsafe {
        std::arch::asm!("/* {} {} */", in(reg) start, in(reg) len, options(nostack, preserves_flags));
    }
    let _ = (start, len);
}

/// The `base` of an array whose memory the library allocated.
#[pyclass(frozen, module = "demitasse._native")]
struct Memory {
    _tensor: Tensor,
}

/// A writable array over the tensor's memory, which is copied only if another tensor shares it.
pub(crate) fn into_numpy(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    let descr = dtypes::to_numpy(py, tensor.dtype())?;
    let mut shape: SmallVec<[isize; 6]> =
        tensor.shape().iter().map(|&size| size.cast_signed()).collect();
    let rank = c_int::try_from(shape.len())?;
    let data = tensor.view_mut().as_bytes_mut().as_mut_ptr();
    let memory = Bound::new(py, Memory { _tensor: tensor })?;
    // SAFETY: `data` holds a C-contiguous array of this shape and type. It is on the heap, and
    // nothing reads it through `memory`, its one owner. The call takes over the reference to `descr`,
    // and returns a new reference or null.
    let array = unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descr.into_dtype_ptr(),
            rank,
            shape.as_mut_ptr(),
            ptr::null_mut(),
            data.cast(),
            NPY_ARRAY_WRITEABLE,
            ptr::null_mut(),
        );
        Bound::from_owned_ptr_or_err(py, array)?
    };
    // SAFETY: `array` is an array without a base. The call takes over the reference to `memory`.
    match unsafe {
        PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), memory.into_ptr())
    } {
        0 => Ok(array),
        _ => Err(PyErr::fetch(py)),
    }
}
