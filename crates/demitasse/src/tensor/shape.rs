//! Shapes, and a tensor's type without its values.

use std::fmt;

use smallvec::SmallVec;

use super::DType;
use crate::error::{Result, bail, ensure};
use crate::limits::{MAX_EMPTY_SPAN, MAX_RANK, Memory};

pub(crate) type Shape = SmallVec<[usize; 6]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TensorType {
    pub dtype: DType,
    pub shape: Shape,
}

impl TensorType {
    pub(crate) fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: Shape::from_slice(shape) }
    }

    /// Checks a type that a model declares or implies.
    pub(crate) fn check(&self) -> Result<()> {
        if byte_count(self.dtype, &self.shape)? == 0 {
            let span: usize = self.shape.iter().filter(|&&size| size != 0).product();
            ensure!(
                span <= MAX_EMPTY_SPAN,
                Value,
                "a tensor of {self} is empty, and its other axes span {span} values, but the limit is {MAX_EMPTY_SPAN}"
            );
        }
        Ok(())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

/// The bytes that a tensor takes.
///
/// Every tensor and every inferred type passes this check, which leaves out empty axes. So the
/// product of any of a shape's sizes fits in an `isize`, and needs no further checking.
pub(crate) fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    let rank = shape.len();
    ensure!(rank <= MAX_RANK, Value, "a tensor has {rank} axes, but the limit is {MAX_RANK}");
    let mut sizes = shape.iter().filter(|&&size| size != 0);
    match sizes.try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size)) {
        Some(bytes) if isize::try_from(bytes).is_ok() => {
            Ok(if shape.contains(&0) { 0 } else { bytes })
        }
        _ => bail!(Memory, "a tensor of {dtype} {shape:?} is too large to address"),
    }
}

/// Counts a tensor against `memory`, or refuses it. Gives its bytes.
pub(crate) fn reserve(memory: &mut Memory, dtype: DType, shape: &[usize]) -> Result<usize> {
    let bytes = byte_count(dtype, shape)?;
    memory.take(bytes, format_args!("a tensor of {dtype} {shape:?}")).map(|()| bytes)
}

/// The distance, in elements, between neighbours along each axis.
pub(crate) fn strides(shape: &[usize]) -> Shape {
    let mut strides = Shape::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis];
    }
    strides
}
