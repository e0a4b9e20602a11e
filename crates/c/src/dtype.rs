//! Element types. They are plain numbers, since C may pass a value that no Rust enum has.

use engine::DType;

/// The type of a tensor's elements. The numbers are ONNX's.
pub type DemitasseType = i32;

/// The model leaves the type open.
pub const DEMITASSE_ANY_TYPE: DemitasseType = 0;
/// `float`
pub const DEMITASSE_FLOAT32: DemitasseType = 1;
/// `uint8_t`
pub const DEMITASSE_UINT8: DemitasseType = 2;
/// `int8_t`
pub const DEMITASSE_INT8: DemitasseType = 3;
/// `uint16_t`
pub const DEMITASSE_UINT16: DemitasseType = 4;
/// `int16_t`
pub const DEMITASSE_INT16: DemitasseType = 5;
/// `int32_t`
pub const DEMITASSE_INT32: DemitasseType = 6;
/// `int64_t`
pub const DEMITASSE_INT64: DemitasseType = 7;
/// One byte, 0 or 1
pub const DEMITASSE_BOOL: DemitasseType = 9;
/// IEEE half precision
pub const DEMITASSE_FLOAT16: DemitasseType = 10;
/// `double`
pub const DEMITASSE_FLOAT64: DemitasseType = 11;
/// `uint32_t`
pub const DEMITASSE_UINT32: DemitasseType = 12;
/// `uint64_t`
pub const DEMITASSE_UINT64: DemitasseType = 13;
/// The upper half of a `float`
pub const DEMITASSE_BFLOAT16: DemitasseType = 16;

const TYPES: &[(DemitasseType, DType)] = &[
    (DEMITASSE_FLOAT32, DType::F32),
    (DEMITASSE_UINT8, DType::U8),
    (DEMITASSE_INT8, DType::I8),
    (DEMITASSE_UINT16, DType::U16),
    (DEMITASSE_INT16, DType::I16),
    (DEMITASSE_INT32, DType::I32),
    (DEMITASSE_INT64, DType::I64),
    (DEMITASSE_BOOL, DType::Bool),
    (DEMITASSE_FLOAT16, DType::F16),
    (DEMITASSE_FLOAT64, DType::F64),
    (DEMITASSE_UINT32, DType::U32),
    (DEMITASSE_UINT64, DType::U64),
    (DEMITASSE_BFLOAT16, DType::BF16),
];

pub(crate) fn from_code(code: DemitasseType) -> Option<DType> {
    TYPES.iter().find(|entry| entry.0 == code).map(|entry| entry.1)
}

pub(crate) fn to_code(dtype: DType) -> DemitasseType {
    TYPES.iter().find(|entry| entry.1 == dtype).map_or(DEMITASSE_ANY_TYPE, |entry| entry.0)
}
