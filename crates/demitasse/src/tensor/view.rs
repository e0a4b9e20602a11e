//! Tensors in borrowed memory.

use std::fmt;

use bytemuck::Pod;

use super::{DType, Element, Numeric, Tensor, TensorType, byte_count, match_dtype};
use crate::error::{Result, bail, ensure};

/// A contiguous, row-major tensor in memory that someone else owns.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    pub(super) dtype: DType,
    pub(super) shape: &'a [usize],
    pub(super) bytes: &'a [u8],
}

/// A [`TensorView`] that can be written to.
pub struct TensorViewMut<'a> {
    pub(super) dtype: DType,
    pub(super) shape: &'a [usize],
    pub(super) bytes: &'a mut [u8],
}

impl<'a> TensorView<'a> {
    /// Views `values` in the given shape.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a [T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// Views elements that are aligned to their size and in the machine's byte order.
    #[inline]
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self> {
        check_memory(dtype, shape, bytes)?;
        Ok(Self { dtype, shape, bytes })
    }

    /// A view with no values behind it, for an operator that reads only types.
    pub(crate) fn hollow(of: &'a TensorType) -> Self {
        Self { dtype: of.dtype, shape: &of.shape, bytes: &[] }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The elements, in the machine's byte order.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The elements, or an error if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        ensure!(self.dtype == T::DTYPE, Type, "the tensor is {}, not {}", self.dtype, T::DTYPE);
        match bytemuck::checked::try_cast_slice(self.bytes) {
            Ok(values) => Ok(values),
            Err(_) if self.bytes.is_empty() => Ok(&[]),
            Err(_) => bail!(Value, "a bool tensor holds a byte that is neither 0 nor 1"),
        }
    }

    /// A copy that owns its memory.
    pub fn to_tensor(&self) -> Result<Tensor> {
        Tensor::from_bytes(self.dtype, self.shape, self.bytes)
    }

    /// The elements as a type that the caller has matched to `dtype`, or to its width.
    pub(crate) fn values<T: Pod>(&self) -> &'a [T] {
        debug_assert_eq!(size_of::<T>(), self.dtype.size());
        cast(self.bytes)
    }

    /// The elements of a tensor of any integer type, such as a shape or a list of axes.
    pub(crate) fn to_integers(self, name: &str) -> Result<Vec<i64>> {
        fn widen<T: Copy + TryInto<i64>>(values: &[T]) -> Vec<i64> {
            values.iter().map(|&value| value.try_into().unwrap_or(i64::MAX)).collect()
        }
        match_dtype!(self.dtype, T in integers => Ok(widen(self.values::<T>())),
            _ => bail!(Type, "{name} is {}, but must be of an integer type", self.dtype))
    }

    pub(crate) fn tensor_type(&self) -> TensorType {
        TensorType::new(self.dtype, self.shape)
    }
}

impl<'a> TensorViewMut<'a> {
    /// Views `values` in the given shape.
    pub fn new<T: Numeric>(shape: &'a [usize], values: &'a mut [T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice_mut(values))
    }

    /// Views elements that are aligned to their size and in the machine's byte order.
    #[inline]
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a mut [u8]) -> Result<Self> {
        check_memory(dtype, shape, bytes)?;
        Ok(Self { dtype, shape, bytes })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    pub(crate) fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.dtype, shape: self.shape, bytes: self.bytes }
    }

    /// The elements, in the machine's byte order.
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        self.bytes
    }

    /// The elements as a type that the caller has matched to `dtype`, or to its width.
    pub(crate) fn values<T: Pod>(&mut self) -> &mut [T] {
        debug_assert_eq!(size_of::<T>(), self.dtype.size());
        cast_mut(self.bytes)
    }
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

impl fmt::Debug for TensorViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

/// Reinterprets a tensor's bytes. An empty slice may have any address.
pub(crate) fn cast<T: Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

/// Like [`cast`], for writing.
pub(crate) fn cast_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

pub(super) fn check_size(dtype: DType, shape: &[usize], bytes: usize) -> Result<()> {
    let needed = byte_count(dtype, shape)?;
    ensure!(
        bytes == needed,
        Value,
        "a tensor of {dtype} {shape:?} takes {needed} bytes, but {bytes} were given"
    );
    Ok(())
}

fn check_memory(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
    check_size(dtype, shape, bytes.len())?;
    ensure!(
        bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(dtype.size()),
        Value,
        "the memory of a {dtype} tensor must be aligned to {} bytes",
        dtype.size()
    );
    Ok(())
}
