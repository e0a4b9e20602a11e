//! Any function from levels to levels.

use demitasse_kernels::{Isa, translate};

use crate::error::Result;
use crate::ops::elementwise::{Function, Tile, TileMut};
use crate::tensor::DType;

/// Replaces each byte by its entry.
#[derive(Debug)]
pub(crate) struct Table(pub [u8; 256]);

impl Function for Table {
    fn result_type(&self, _operands: &[DType]) -> Result<DType> {
        Ok(DType::U8)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        translate(isa, &self.0, operands[0].values(), out.values());
    }
}
