//! Pointwise functions that end in levels, on thresholds that hold for every float.

use demitasse_kernels::{Expression, Isa, Scaled};

use super::Grid;
use super::thresholds::{Quantize, Thresholds};
use crate::error::Result;
use crate::ops::elementwise::{Function, Tile, TileMut};
use crate::tensor::DType;

/// The levels of a sum or a product. Operands: levels, and then levels or floats.
#[derive(Debug)]
pub(crate) struct CombineLevels {
    multiplies: bool,
    left: Grid,
    right: Option<Grid>,
    quantize: Quantize,
}

impl CombineLevels {
    /// Whether an operand may be on this grid.
    pub(crate) fn takes(grid: &Grid) -> bool {
        grid.steps.len() == 1 && grid.gap == 1
    }

    /// `None` if some result might have no level.
    pub(crate) fn new(
        multiplies: bool,
        left: &Grid,
        right: Option<&Grid>,
        thresholds: &Thresholds,
    ) -> Option<Self> {
        // Levels stand for finite floats, whose sum or product may overflow but is never NaN.
        let takes_nan = thresholds.takes_nan || right.is_some();
        let quantize = Quantize::new(&Thresholds { takes_nan, ..thresholds.clone() })?;
        Some(Self { multiplies, left: left.clone(), right: right.cloned(), quantize })
    }
}

impl Function for CombineLevels {
    fn result_type(&self, _operands: &[DType]) -> Result<DType> {
        Ok(DType::U8)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let scaled = |grid: &Grid, index: usize| Scaled {
            levels: operands[index].values(),
            first: grid.first as f32,
            step: grid.step(0),
        };
        let left = scaled(&self.left, 0);
        let expression = match (self.multiplies, &self.right) {
            (false, Some(right)) => Expression::Sum(left, scaled(right, 1)),
            (false, None) => Expression::SumWithFloats(left, operands[1].values()),
            (true, Some(right)) => Expression::Product(left, scaled(right, 1)),
            (true, None) => Expression::ProductWithFloats(left, operands[1].values()),
        };
        self.quantize.0.apply(isa, expression, out.values());
    }

    fn label(&self) -> &'static str {
        if self.multiplies { "MulLevels" } else { "AddLevels" }
    }
}
