//! Dense, row-major tensors.

mod dtype;
mod shape;
mod storage;
mod view;

use std::fmt;
use std::sync::Arc;

pub use dtype::{DType, Element, Numeric};
pub(crate) use dtype::{match_dtype, match_width};
pub(crate) use shape::{Shape, TensorType, byte_count, reserve, strides};
pub(crate) use storage::Storage;
pub use view::{TensorView, TensorViewMut};
pub(crate) use view::{cast, cast_mut};

use crate::error::{Result, bail};
use crate::limits::Memory;

/// A contiguous, row-major tensor. Clones share their memory until one of them is written to.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    /// A reused buffer may be longer than the tensor.
    storage: Arc<Storage>,
}

impl Tensor {
    /// Takes `values`, without copying them, as a tensor of the given shape.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self> {
        view::check_size(T::DTYPE, shape, size_of_val(values.as_slice()))?;
        Ok(Self::with_storage(T::DTYPE, shape, Arc::new(Storage::from_vec(values))))
    }

    /// A tensor of zeros, or an error if it does not fit in memory.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = byte_count(dtype, shape)?;
        let Some(storage) = Storage::zeros(dtype.size(), bytes / dtype.size()) else {
            bail!(
                Memory,
                "a tensor of {dtype} {shape:?} needs {bytes} bytes, which are not available"
            );
        };
        Ok(Self::with_storage(dtype, shape, Arc::new(storage)))
    }

    /// Like [`zeros`](Self::zeros), counted against `memory`.
    pub(crate) fn zeros_within(memory: &mut Memory, dtype: DType, shape: &[usize]) -> Result<Self> {
        reserve(memory, dtype, shape)?;
        Self::zeros(dtype, shape)
    }

    /// Copies elements that are in the machine's byte order, at any alignment.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        view::check_size(dtype, shape, bytes.len())?;
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.view_mut().bytes.copy_from_slice(bytes);
        Ok(tensor)
    }

    pub(crate) fn scalar<T: Element>(value: T) -> Self {
        Self::with_storage(T::DTYPE, &[], Arc::new(Storage::from_vec(vec![value])))
    }

    pub(crate) fn vector<T: Element>(values: Vec<T>) -> Self {
        Self::with_storage(T::DTYPE, &[values.len()], Arc::new(Storage::from_vec(values)))
    }

    /// `storage` must be of the type's width, and long enough.
    pub(crate) fn with_storage(dtype: DType, shape: &[usize], storage: Arc<Storage>) -> Self {
        Self { dtype, shape: Shape::from_slice(shape), storage }
    }

    /// Whether writing would have to copy the memory first, because a clone uses it.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.storage) > 1
    }

    /// The tensor's memory, unless a clone still uses it.
    pub(crate) fn into_storage(self) -> Option<Arc<Storage>> {
        (!self.is_shared()).then_some(self.storage)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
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
    pub fn as_bytes(&self) -> &[u8] {
        &self.storage.bytes()[..self.len() * self.dtype.size()]
    }

    /// The elements, or an error if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view().as_slice()
    }

    /// The same elements, not copied, in another shape of the same size.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        view::check_size(self.dtype, shape, self.as_bytes().len())?;
        Ok(Self::with_storage(self.dtype, shape, Arc::clone(&self.storage)))
    }

    /// Borrows the tensor.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.dtype, shape: &self.shape, bytes: self.as_bytes() }
    }

    /// Borrows the tensor for writing, after copying it if a clone shares its memory.
    pub fn view_mut(&mut self) -> TensorViewMut<'_> {
        let len = self.len() * self.dtype.size();
        let bytes = &mut Arc::make_mut(&mut self.storage).bytes_mut()[..len];
        TensorViewMut { dtype: self.dtype, shape: &self.shape, bytes }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn the_values_must_fill_the_shape() {
        let error = Tensor::new(&[2, 3], vec![0f32; 5]).unwrap_err();
        assert_eq!(
            error.to_string(),
            "a tensor of float32 [2, 3] takes 24 bytes, but 20 were given"
        );
    }

    #[test]
    fn a_shape_that_overflows_is_refused_even_if_empty() {
        for shape in [[1 << 40, 1 << 40, 1], [1 << 40, 0, 1 << 40]] {
            assert_eq!(Tensor::zeros(DType::U8, &shape).unwrap_err().kind(), ErrorKind::Memory);
        }
    }

    #[test]
    fn writing_leaves_clones_alone() {
        let original = Tensor::vector(vec![1i32, 2]);
        let mut clone = original.clone();
        clone.view_mut().values::<i32>()[0] = 9;
        assert_eq!(original.as_slice::<i32>().unwrap(), [1, 2]);
        assert_eq!(clone.as_slice::<i32>().unwrap(), [9, 2]);
    }

    #[test]
    fn misaligned_memory_is_refused_unless_empty() {
        let words = [0u32; 2];
        let odd = &bytemuck::cast_slice::<_, u8>(&words)[1..];
        assert!(TensorView::from_bytes(DType::F32, &[1], &odd[..4]).is_err());
        let empty = TensorView::from_bytes(DType::F32, &[0], &odd[..0]).unwrap();
        assert!(empty.as_slice::<f32>().unwrap().is_empty());
    }
}
