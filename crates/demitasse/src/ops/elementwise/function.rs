//! The trait of an elementwise function: a type rule and a loop.

use std::borrow::Cow;
use std::fmt::Debug;

use demitasse_kernels::Isa;

use super::tile::{Tile, TileMut};
use crate::context::Context;
use crate::error::Result;
use crate::ops::Kind;
use crate::ops::name::short_type_name;
use crate::tensor::{DType, TensorView};

pub(crate) trait Function: Debug + Send + Sync + 'static {
    /// Checks the operands' number and types, and gives the result's type.
    fn result_type(&self, operands: &[DType]) -> Result<DType>;

    /// Whether some values are refused, where the result is of this type. Such a function needs
    /// its whole operands, so it is not fused.
    fn is_partial(&self, _result: DType) -> bool {
        false
    }

    /// Refuses the values for which a partial function is not defined, before anything is written.
    fn check(&self, _cx: Context, _operands: &[TensorView]) -> Result<()> {
        Ok(())
    }

    /// Computes one tile of the result.
    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut);

    /// Whether the result, exactly as computed, never rises or never falls as this operand grows
    /// and the others stay fixed. Such functions can fold into a layer's thresholds.
    fn is_monotone_in(&self, _operand: usize, _dtype: DType) -> bool {
        false
    }

    /// What `inspect` calls the function.
    fn label(&self) -> &'static str {
        short_type_name::<Self>()
    }

    /// The same, unless the function is made of others.
    fn contents(&self) -> Cow<'static, str> {
        self.label().into()
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Other
    }
}
