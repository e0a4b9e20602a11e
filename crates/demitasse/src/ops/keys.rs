//! The keys by which tables are read and sharded.

use demitasse_kernels::Keys;

use super::Operand;
use crate::error::Result;
use crate::tensor::{DType, TensorView};

pub(super) fn check_key_type(keys: &Operand) -> Result<()> {
    keys.require_dtype("keys", &[DType::I32, DType::I64])
}

pub(super) fn as_keys(keys: TensorView<'_>) -> Keys<'_> {
    match keys.dtype() {
        DType::I32 => Keys::I32(keys.values()),
        _ => Keys::I64(keys.values()),
    }
}
