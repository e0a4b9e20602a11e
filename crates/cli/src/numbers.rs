//! Reading and writing the elements of a tensor whose type is known only at run time.

use anyhow::{Result, bail};
use bytemuck::{bytes_of, pod_read_unaligned as read};
use demitasse::{DType, Tensor};
use half::{bf16, f16};

/// An element of any type, held exactly.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Number {
    Bool(bool),
    Integer(i128),
    Float(f64),
}

impl Number {
    pub(crate) fn to_f64(self) -> f64 {
        match self {
            Self::Bool(value) => f64::from(value),
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    fn read(dtype: DType, bytes: &[u8]) -> Self {
        match dtype {
            DType::Bool => Self::Bool(bytes[0] != 0),
            DType::I8 => Self::Integer(read::<i8>(bytes).into()),
            DType::U8 => Self::Integer(read::<u8>(bytes).into()),
            DType::I16 => Self::Integer(read::<i16>(bytes).into()),
            DType::U16 => Self::Integer(read::<u16>(bytes).into()),
            DType::I32 => Self::Integer(read::<i32>(bytes).into()),
            DType::U32 => Self::Integer(read::<u32>(bytes).into()),
            DType::I64 => Self::Integer(read::<i64>(bytes).into()),
            DType::U64 => Self::Integer(read::<u64>(bytes).into()),
            DType::F16 => Self::Float(read::<f16>(bytes).into()),
            DType::BF16 => Self::Float(read::<bf16>(bytes).into()),
            DType::F32 => Self::Float(read::<f32>(bytes).into()),
            DType::F64 => Self::Float(read(bytes)),
            _ => unreachable!("every type of the library is listed"),
        }
    }

    /// Stores the number as an element of `dtype`, unless that is of another kind or too narrow.
    /// Floats are rounded.
    pub(crate) fn write(self, dtype: DType, element: &mut [u8]) -> Option<()> {
        let mut store = |bytes: &[u8]| element.copy_from_slice(bytes);
        match (self, dtype) {
            (Self::Integer(value), DType::I8) => store(bytes_of(&i8::try_from(value).ok()?)),
            (Self::Integer(value), DType::U8) => store(bytes_of(&u8::try_from(value).ok()?)),
            (Self::Integer(value), DType::I16) => store(bytes_of(&i16::try_from(value).ok()?)),
            (Self::Integer(value), DType::U16) => store(bytes_of(&u16::try_from(value).ok()?)),
            (Self::Integer(value), DType::I32) => store(bytes_of(&i32::try_from(value).ok()?)),
            (Self::Integer(value), DType::U32) => store(bytes_of(&u32::try_from(value).ok()?)),
            (Self::Integer(value), DType::I64) => store(bytes_of(&i64::try_from(value).ok()?)),
            (Self::Integer(value), DType::U64) => store(bytes_of(&u64::try_from(value).ok()?)),
            (Self::Float(value), DType::F16) => store(bytes_of(&f16::from_f64(value))),
            (Self::Float(value), DType::BF16) => store(bytes_of(&bf16::from_f32(value as f32))),
            (Self::Float(value), DType::F32) => store(bytes_of(&(value as f32))),
            (Self::Float(value), DType::F64) => store(bytes_of(&value)),
            _ => return None,
        }
        let stored = Self::read(dtype, element).to_f64();
        (stored.is_finite() == self.to_f64().is_finite()).then_some(())
    }
}

pub(crate) fn is_integer(dtype: DType) -> bool {
    !dtype.is_float() && dtype != DType::Bool
}

/// The elements, in row-major order.
pub(crate) fn numbers(tensor: &Tensor) -> impl Iterator<Item = Number> {
    let dtype = tensor.dtype();
    tensor.as_bytes().chunks_exact(dtype.size()).map(move |bytes| Number::read(dtype, bytes))
}

/// A tensor of these values, or an error if one of them does not fit the type.
pub(crate) fn collect(
    dtype: DType,
    shape: &[usize],
    values: impl Iterator<Item = Number>,
) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(dtype, shape)?;
    let mut view = tensor.view_mut();
    let elements = view.as_bytes_mut().chunks_exact_mut(dtype.size());
    for (index, (element, value)) in elements.zip(values).enumerate() {
        if value.write(dtype, element).is_none() {
            bail!("element {index} is {value}, which does not fit in {dtype}");
        }
    }
    Ok(tensor)
}

/// Floats show five significant digits.
impl std::fmt::Display for Number {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) if value == 0.0 || !value.is_finite() => write!(f, "{value}"),
            Self::Float(value) => match value.abs().log10().floor() as i32 {
                exponent @ -3..=4 => write!(f, "{value:.*}", (4 - exponent) as usize),
                _ => write!(f, "{value:.4e}"),
            },
        }
    }
}
