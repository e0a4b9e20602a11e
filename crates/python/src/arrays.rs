//! Arrays, between NumPy and the library. All of the crate's `unsafe` is here.
//!
//! The library reads memory that is C-contiguous, aligned and in the machine's byte order. Such an
//! array is borrowed, and NumPy copies any other. As with NumPy's own functions, a caller must not
//! write to an array, or resize it, while another thread has passed it to a call.

use std::ffi::c_int;
use std::fmt::Display;
use std::{ptr, slice};

use demitasse::{DType, Tensor, TensorView, TensorViewMut};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple};
use smallvec::SmallVec;

use crate::dtypes;
use crate::errors::OrRaise;

type NdArray<'py> = Bound<'py, PyUntypedArray>;

/// An argument, in memory that the library can read.
pub(crate) struct Input<'py> {
    _owner: NdArray<'py>,
    dtype: DType,
    /// A copy, since Python code that reshapes the array in place frees NumPy's.
    shape: SmallVec<[usize; 6]>,
    data: *const u8,
}

impl<'py> Input<'py> {
    /// Takes whatever `numpy.asarray` takes. `name` is for messages.
    ///
    /// Floats of any width are rounded to a `wanted` float type, and Python's own numbers and lists
    /// take a `wanted` type that can hold them. Any other mismatch is left for the library to refuse.
    pub(crate) fn new(
        object: &Bound<'py, PyAny>,
        name: impl Display,
        wanted: Option<DType>,
    ) -> PyResult<Self> {
        let py = object.py();
        let mut array = match object.cast::<PyUntypedArray>() {
            Ok(array) => array.clone(),
            Err(_) => call_numpy(py, "asarray", (object,))?.cast_into()?,
        };
        let descr = array.dtype();
        let Some(given) = dtypes::from_numpy(&descr) else {
            let rule = "must hold bools, integers, or floats of at most 64 bits";
            return Err(PyTypeError::new_err(format!("{name} has dtype {descr}, but {rule}")));
        };
        let adapts = |&wanted: &DType| match (dtypes::is_float(given), dtypes::is_float(wanted)) {
            (true, true) => true,
            (true, false) => is_literal(object) && array.is_empty(),
            (false, _) => is_literal(object),
        };
        let dtype = wanted.filter(|&wanted| wanted != given).filter(adapts).unwrap_or(given);

        let is_clean = array.is_c_contiguous()
            && descr.is_native_byteorder() != Some(false)
            && data(&array).addr().is_multiple_of(given.size());
        if dtype != given || !is_clean {
            // A subclass could override `astype`, so it is called on a plain array.
            let plain = call_numpy(py, "asarray", (&array,))?;
            let arguments = (dtypes::to_numpy(py, dtype)?, intern!(py, "C"));
            array = plain.call_method1(intern!(py, "astype"), arguments)?.cast_into()?;
            let must_be_exact = dtype != given && !dtypes::is_float(dtype);
            if must_be_exact && !call_numpy(py, "array_equal", (&array, plain))?.is_truthy()? {
                let message = format!("{name} has a value that {dtype} cannot hold");
                return Err(PyValueError::new_err(message));
            }
        }
        Ok(Self { dtype, shape: array.shape().into(), data: data(&array), _owner: array })
    }

    pub(crate) fn view(&self) -> PyResult<TensorView<'_>> {
        let len = self.shape.iter().product::<usize>() * self.dtype.size();
        let bytes = if len == 0 {
            &[]
        } else {
            // SAFETY: `new` saw a contiguous array of this shape and type at `data`, and
            // `_owner` keeps its memory alive.
            unsafe { slice::from_raw_parts(self.data, len) }
        };
        TensorView::from_bytes(self.dtype, &self.shape, bytes).or_raise()
    }
}

/// A new array, from `numpy.empty`. `fill` runs without the GIL, and must write every element.
pub(crate) fn new_array<'py>(
    py: Python<'py>,
    dtype: DType,
    shape: &[usize],
    fill: impl FnOnce(TensorViewMut) -> demitasse::Result<()> + Send,
) -> PyResult<Bound<'py, PyAny>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let arguments = (PyTuple::new(py, shape)?, dtypes::to_numpy(py, dtype)?);
    let array: NdArray = EMPTY.import(py, "numpy", "empty")?.call1(arguments)?.cast_into()?;
    let bytes = match array.len() * array.dtype().itemsize() {
        0 => &mut [],
        // SAFETY: the array is contiguous and of this size, and nothing else has seen it yet.
        len => unsafe { slice::from_raw_parts_mut(data(&array), len) },
    };
    py.detach(|| fill(TensorViewMut::from_bytes(dtype, shape, bytes)?)).or_raise()?;
    Ok(array.into_any())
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

fn data(array: &NdArray<'_>) -> *mut u8 {
    // SAFETY: `array` is a live array object, and the thread is attached to Python.
    unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() }
}

/// Whether `object` is made of Python's own numbers, which have no width.
fn is_literal(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyInt>()
        || object.is_instance_of::<PyFloat>()
}

fn call_numpy<'py>(
    py: Python<'py>,
    function: &str,
    arguments: impl pyo3::call::PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    py.import(intern!(py, "numpy"))?.call_method1(function, arguments)
}
