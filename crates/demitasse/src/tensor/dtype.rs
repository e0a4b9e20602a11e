//! Element types.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit};

/// The type of a tensor's elements. It is displayed under NumPy's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant is named after its type")]
pub enum DType {
    Bool,
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    BF16,
}

impl DType {
    /// The bytes that one element takes.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether it is float16, bfloat16, float32 or float64.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether it is a float of 16 bits, which operators move and cast, but do not compute with.
    pub(crate) fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bool => "bool",
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I16 => "int16",
            Self::U16 => "uint16",
            Self::I32 => "int32",
            Self::U32 => "uint32",
            Self::I64 => "int64",
            Self::U64 => "uint64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
        })
    }
}

/// A Rust type that a tensor can hold: `bool`, `f32`, `f64`, or an integer of 8 to 64 bits.
pub trait Element: sealed::Sealed {
    /// The matching tensor type.
    const DTYPE: DType;
}

/// An [`Element`] for which any bytes are a value: all but `bool`.
pub trait Numeric: Element + sealed::AnyBytes {}

mod sealed {
    pub trait Sealed: super::NoUninit + super::CheckedBitPattern + Send + Sync {}
    pub trait AnyBytes: bytemuck::Pod {}
}

macro_rules! numeric {
    ($($type:ty),+) => {$(
        impl sealed::AnyBytes for $type {}
        impl Numeric for $type {}
    )+};
}

numeric!(i8, u8, i16, u16, i32, u32, i64, u64, f32, f64);

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(
    bool => Bool, i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64,
    u64 => U64, f32 => F32, f64 => F64
);

/// Evaluates `$body` with `$T` as the Rust type of `$dtype`, if that is in the given class:
/// `floats` (f32, f64), `integers`, `numbers` (both), or a list such as `[I32 i32, I64 i64]`.
/// Any other type evaluates `$otherwise`, or is a bug if that is left out.
macro_rules! match_dtype {
    ($dtype:expr, $T:ident in floats => $($rest:tt)+) => {
        $crate::tensor::match_dtype!($dtype, $T in [F32 f32, F64 f64] => $($rest)+)
    };
    ($dtype:expr, $T:ident in integers => $($rest:tt)+) => {
        $crate::tensor::match_dtype!($dtype, $T in [
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64
        ] => $($rest)+)
    };
    ($dtype:expr, $T:ident in numbers => $($rest:tt)+) => {
        $crate::tensor::match_dtype!($dtype, $T in [
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, F32 f32, F64 f64
        ] => $($rest)+)
    };
    ($dtype:expr, $T:ident in $types:tt => $body:expr) => {
        $crate::tensor::match_dtype!($dtype, $T in $types => $body, _ => unreachable!("the type was checked"))
    };
    ($dtype:expr, $T:ident in [$($variant:ident $type:ty),+] => $body:expr, _ => $otherwise:expr) => {
        match $dtype {
            $($crate::tensor::DType::$variant => {
                type $T = $type;
                $body
            })+
            _ => $otherwise,
        }
    };
}

/// Evaluates `$body` with `$T` as the unsigned integer that is as wide as `$dtype`, for code that
/// moves elements without reading them.
macro_rules! match_width {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype.size() {
            1 => {
                type $T = u8;
                $body
            }
            2 => {
                type $T = u16;
                $body
            }
            4 => {
                type $T = u32;
                $body
            }
            _ => {
                type $T = u64;
                $body
            }
        }
    };
}

pub(crate) use {match_dtype, match_width};
