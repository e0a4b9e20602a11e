//! A product of two int8 activations, with its scale and any quantizer after it.

use demitasse_kernels::{Activation, ByteMatrix};

use super::byte_product::ByteProduct;
use super::integer_product::IntegerProduct;
use super::product::permuted;
use super::report::Report;
use crate::context::Context;
use crate::error::{Error, Result, Signal};
use crate::limits::Memory;
use crate::ops::levels::Thresholds;
use crate::ops::{Kind, List, Operand, Operator, exactly, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

/// An [`IntegerProduct`] of matrices, in floats. It has a fifth input, which is one scale for all the sums.
/// The left side has one zero point.
#[derive(Clone, Debug)]
pub(crate) struct ScaledProduct {
    /// A transpose that the right side has yet to go through. Packing does that.
    axes: Option<Shape>,
    /// A quantizer for the results, and what they are first multiplied by.
    levels: Option<(Activation, f32)>,
}

impl ScaledProduct {
    /// Sums over more channels could overflow.
    pub(crate) const MAX_CHANNELS: usize = ByteMatrix::MAX_CHANNELS;

    pub(crate) fn new(axes: Option<Shape>) -> Self {
        Self { axes, levels: None }
    }

    /// This product, giving levels, if the `thresholds` hold for all that it can give with this `scale`.
    pub(crate) fn then_quantize(&self, thresholds: &Thresholds, scale: f32) -> Option<Self> {
        let holds = scale.abs() * (u32::MAX as f32) < thresholds.reach;
        let levels = || Some((thresholds.activation(1), thresholds.sign(0)));
        (holds && thresholds.rows.len() == 1).then(|| Self { levels: levels(), ..self.clone() })
    }
}

impl Operator for ScaledProduct {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [left, left_zero, right, right_zero, _] = exactly(inputs)?;
        let right = right.with_shape(&permuted(right.shape, self.axes.as_ref()));
        let sums = IntegerProduct(None).infer(&[left, left_zero, (&right).into(), right_zero])?;
        let dtype = if self.levels.is_some() { DType::U8 } else { DType::F32 };
        single(TensorType::new(dtype, &sums[0].shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [left, left_zero, right, right_zero, scale] = exactly(inputs)?;
        let operands = [left, left_zero, right, right_zero];
        let Some(product) = ByteProduct::new(operands, self.axes.as_ref()) else {
            // Only open sizes can lead here, and the file's own operators take any.
            return Err(Error::from_signal(Signal::HasNoLevel));
        };
        let (activation, sign) = self.levels.clone().unwrap_or((Activation::NONE, 1.0));
        product.run(cx, scale.values::<f32>()[0] * sign, activation, &mut outputs[0])
    }

    fn name(&self) -> &'static str {
        "IntegerProduct"
    }

    fn kind(&self) -> Kind<'_> {
        Kind::ScaledProduct(self)
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        Some(Report::bytes())
    }
}
