//! Arguments, converted where need be to arrays that the library can read.

use std::fmt::Display;
use std::ops::Range;
use std::slice;

use demitasse::{DType, TensorView};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple};
use smallvec::SmallVec;

use super::foreign;
use super::ndarray::{NdArray, call_numpy, data};
use crate::dtypes;
use crate::errors::OrRaise;
use crate::once::{Once, intern};

/// An argument, in memory that the library can read.
pub(crate) struct Input<'py> {
    pub(super) owner: NdArray<'py>,
    pub(super) dtype: DType,
    /// A copy, since Python code that reshapes the array in place frees NumPy's.
    pub(super) shape: SmallVec<[usize; 6]>,
    pub(super) data: *const u8,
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
            check_overflow(&plain, name, given, dtype)?;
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

    pub(super) fn addresses(&self) -> Range<usize> {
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

pub(super) fn element_type(array: &NdArray<'_>, name: &dyn Display) -> PyResult<DType> {
    let descr = array.dtype();
    dtypes::from_numpy(&descr).ok_or_else(|| {
        let rule = "must hold bools, integers, or floats of at most 64 bits";
        PyTypeError::new_err(format!("{name} has dtype {descr}, but {rule}"))
    })
}

/// Whether the library can use the array's memory as it is.
pub(super) fn is_clean(array: &NdArray<'_>, dtype: DType) -> bool {
    array.is_c_contiguous()
        && array.dtype().is_native_byteorder() != Some(false)
        && data(array).addr().is_multiple_of(dtype.size())
}

/// Whether `object` is made of Python's own numbers, which have no width.
pub(crate) fn is_literal(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyInt>()
        || object.is_instance_of::<PyFloat>()
}

/// Refuses an array of the type `given` with a finite number that would be infinite as `wanted`.
fn check_overflow(
    array: &Bound<'_, PyAny>,
    name: &dyn Display,
    given: DType,
    wanted: DType,
) -> PyResult<()> {
    let limit = least_overflow(wanted);
    if least_overflow(given) <= limit && given.is_float() || limit.is_infinite() {
        return Ok(());
    }
    let overflows = |(_, value): &(usize, f64)| value.is_finite() && value.abs() >= limit;
    let found = if given == DType::F32 {
        let input = Input::new(array, name, None)?;
        let values = input.view()?.as_slice::<f32>().or_raise()?;
        values.iter().map(|&value| f64::from(value)).enumerate().find(overflows)
    } else {
        let wide = call_numpy(array.py(), "asarray", (array, "float64"))?;
        let input = Input::new(&wide, name, None)?;
        input.view()?.as_slice::<f64>().or_raise()?.iter().copied().enumerate().find(overflows)
    };
    found.map_or(Ok(()), |(index, value)| {
        let message = format!("element {index} is {value:e}, which does not fit in {wanted}");
        Err(PyValueError::new_err(format!("{name}: {message}")))
    })
}

/// The least magnitude that rounds to infinity: half a step beyond the largest number.
fn least_overflow(dtype: DType) -> f64 {
    let (largest_exponent, precision) = match dtype {
        DType::F16 => (15, 11),
        DType::BF16 => (127, 8),
        DType::F32 => (127, 24),
        _ => return f64::INFINITY,
    };
    (2.0 - 0.5f64.powi(precision)) * 2f64.powi(largest_exponent)
}
