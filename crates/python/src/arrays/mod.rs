//! Arrays, between NumPy and the library. All of the crate's `unsafe` is in this module.
//!
//! The library reads memory that is C-contiguous, aligned and in the machine's byte order. Such an
//! array is borrowed, and NumPy copies any other. As with NumPy's own functions, a caller must not
//! write to an array, or resize it, while another thread has passed it to a call.

mod foreign;
mod out;
mod overflow;
mod small;

use std::ffi::c_int;
use std::fmt::Display;
use std::ops::Range;
use std::{ptr, slice};

use demitasse::{DType, Tensor, TensorView, TensorViewMut};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple};
use smallvec::SmallVec;

pub(crate) use self::out::{check_out, out_type, write_out};
pub(crate) use self::small::write_out_if_small;
use crate::dtypes;
use crate::errors::OrRaise;
use crate::gil::detach_if_long;
use crate::once::{Once, intern};

type NdArray<'py> = Bound<'py, PyUntypedArray>;

/// An argument, in memory that the library can read.
pub(crate) struct Input<'py> {
    owner: NdArray<'py>,
    dtype: DType,
    /// A copy, since Python code that reshapes the array in place frees NumPy's.
    shape: SmallVec<[usize; 6]>,
    data: *const u8,
}

impl<'py> Input<'py> {
    /// Takes whatever `numpy.asarray` or `numpy.from_dlpack` takes. `name` is for messages.
    ///
    /// Floats of any width are rounded to a `wanted` float type, and Python's own numbers and lists
    /// take a `wanted` type. A number that it cannot hold is refused. Any other mismatch is left for
    /// the library to refuse.
    pub(crate) fn new(
        object: &Bound<'py, PyAny>,
        name: impl Display,
        wanted: Option<DType>,
    ) -> PyResult<Self> {
        Self::read(object, &name, wanted, PyValueError::new_err)
    }

    /// Like [`new`](Self::new), for positions. One that `wanted` cannot hold is out of range.
    pub(crate) fn indices(object: &Bound<'py, PyAny>, name: &str, wanted: DType) -> PyResult<Self> {
        Self::read(object, &name, Some(wanted), PyIndexError::new_err)
    }

    fn read(
        object: &Bound<'py, PyAny>,
        name: &dyn Display,
        wanted: Option<DType>,
        exception: fn(String) -> PyErr,
    ) -> PyResult<Self> {
        let py = object.py();
        let cannot_hold = |dtype| exception(format!("{name} has a value that {dtype} cannot hold"));
        let mut array = as_array(object, name)?;
        if let Some(wanted) = wanted
            && has_wide_integers(object, &array, wanted)?
        {
            // A narrower float comes later, once the numbers are known to fit it.
            let wide = if wanted.is_float() { DType::F64 } else { wanted };
            array = match call_numpy(py, "asarray", (object, dtypes::to_numpy(py, wide)?)) {
                Err(error) if error.is_instance_of::<PyOverflowError>(py) => {
                    return Err(cannot_hold(wanted));
                }
                converted => converted?.cast_into()?,
            };
            // NumPy 1 wraps a negative integer around, where NumPy 2 refuses it.
            let exact = call_numpy(py, "asarray", (object, "O"))?;
            if !wanted.is_float() && !call_numpy(py, "array_equal", (&array, exact))?.is_truthy()? {
                return Err(cannot_hold(wanted));
            }
        }
        let given = element_type(&array, name)?;
        let adapts = |&wanted: &DType| match (given.is_float(), wanted.is_float()) {
            (true, true) => true,
            (true, false) => is_literal(object) && array.is_empty(),
            (false, _) => is_literal(object),
        };
        let dtype = wanted.filter(|&wanted| wanted != given).filter(adapts).unwrap_or(given);

        if dtype != given || !is_clean(&array, given) {
            // A subclass could override `astype`, so it is called on a plain array.
            let plain = call_numpy(py, "asarray", (&array,))?;
            overflow::check(&plain, name, given, dtype)?;
            let arguments = (dtypes::to_numpy(py, dtype)?, intern!(py, "C"));
            array = plain.call_method1(intern!(py, "astype"), arguments)?.cast_into()?;
            let must_be_exact = dtype != given && !dtype.is_float();
            if must_be_exact && !call_numpy(py, "array_equal", (&array, plain))?.is_truthy()? {
                return Err(cannot_hold(dtype));
            }
        }
        Ok(Self { dtype, shape: array.shape().into(), data: data(&array), owner: array })
    }

    /// The array that is read, which is the argument itself unless that had to be converted.
    pub(crate) fn array(&self) -> Bound<'py, PyAny> {
        self.owner.clone().into_any()
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn addresses(&self) -> Range<usize> {
        self.data.addr()..self.data.addr() + self.len() * self.dtype.size()
    }

    pub(crate) fn view(&self) -> PyResult<TensorView<'_>> {
        let len = self.addresses().len();
        let bytes = if len == 0 {
            &[]
        } else {
            // SAFETY: `new` saw a contiguous array of this shape and type at `data`, and
            // `owner` keeps its memory alive.
            unsafe { slice::from_raw_parts(self.data, len) }
        };
        TensorView::from_bytes(self.dtype, &self.shape, bytes).or_raise()
    }
}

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

fn as_array<'py>(object: &Bound<'py, PyAny>, name: &dyn Display) -> PyResult<NdArray<'py>> {
    let py = object.py();
    if let Ok(array) = object.cast::<PyUntypedArray>() {
        return Ok(array.clone());
    }
    if !is_literal(object) && object.hasattr(intern!(py, "__dlpack__"))? {
        if let Some(resolved) = foreign::resolved(object)? {
            return as_array(&resolved, name);
        }
        let shared = foreign::from_dlpack(object, name);
        // What cannot be shared may still know how to convert itself.
        if shared.is_ok() || !object.hasattr(intern!(py, "__array__"))? {
            return shared;
        }
    }
    static AS_ARRAY: Once<PyAny> = Once::new();
    Ok(AS_ARRAY
        .get_or_make(py, || py.import("numpy")?.getattr("asarray"))?
        .call1((object,))?
        .cast_into()?)
}

/// Whether `object` is made of Python's integers, which `guess` does not hold well enough to give
/// `wanted`. NumPy makes objects or floats of those that it finds no one 64-bit type for.
fn has_wide_integers(
    object: &Bound<'_, PyAny>,
    guess: &NdArray<'_>,
    wanted: DType,
) -> PyResult<bool> {
    if !is_literal(object) || wanted == DType::Bool {
        return Ok(false);
    }
    let kind = guess.dtype().kind();
    if kind != b'O' && (kind != b'f' || wanted.is_float()) {
        return Ok(false);
    }
    let elements = call_numpy(object.py(), "asarray", (object, "O"))?.getattr("flat")?;
    for element in elements.try_iter()? {
        if !element?.is_instance_of::<PyInt>() {
            return Ok(false);
        }
    }
    Ok(true)
}

fn element_type(array: &NdArray<'_>, name: &dyn Display) -> PyResult<DType> {
    let descr = array.dtype();
    dtypes::from_numpy(&descr).ok_or_else(|| {
        let rule = "must hold bools, integers, or floats of at most 64 bits";
        PyTypeError::new_err(format!("{name} has dtype {descr}, but {rule}"))
    })
}

/// Whether the library can use the array's memory as it is.
fn is_clean(array: &NdArray<'_>, dtype: DType) -> bool {
    array.is_c_contiguous()
        && array.dtype().is_native_byteorder() != Some(false)
        && data(array).addr().is_multiple_of(dtype.size())
}

fn is_writable(array: &NdArray<'_>) -> bool {
    // SAFETY: `array` is a live array object, and the thread is attached to Python.
    let flags = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).flags };
    flags & NPY_ARRAY_WRITEABLE != 0
}

fn data(array: &NdArray<'_>) -> *mut u8 {
    // SAFETY: `array` is a live array object, and the thread is attached to Python.
    unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() }
}

/// Whether `object` is made of Python's own numbers, which have no width.
pub(crate) fn is_literal(object: &Bound<'_, PyAny>) -> bool {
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
