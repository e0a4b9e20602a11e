//! Exact products of bytes, as a file has them. Where the weights are constant, a [`Layer`] takes
//! their place.

use demitasse_kernels::{Activation, FilterShape, Isa};

use super::byte_product::ByteProduct;
use super::product::batch_offset;
use super::report::Report;
use super::zero_point::{check_input, zero_points};
use super::{Conv, Geometry, Layer, MatMul, Weights};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::limits::Memory;
use crate::ops::elementwise::broadcast_shapes;
use crate::ops::{Kind, List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, strides};

/// A [`Conv`] or else a [`MatMul`] in int32. Inputs: the input, its zero point, the weights and theirs,
/// which may have one value for each filter. A zero point may be [absent](Operand::is_absent).
#[derive(Debug)]
pub(crate) struct IntegerProduct(pub Option<Conv>);

impl IntegerProduct {
    /// The layer for constant weights, unless they are empty or are not one matrix.
    pub(crate) fn pack(
        &self,
        isa: Isa,
        memory: &mut Memory,
        weights: TensorView,
        zero_point: TensorView,
    ) -> Result<Option<Layer>> {
        self.check_weights(weights.into(), zero_point.into())?;
        let is_plain = !weights.is_empty() && (self.0.is_some() || weights.shape().len() == 2);
        is_plain
            .then(|| self.layer(isa, memory, (weights, &zero_points(zero_point)), 0))
            .transpose()
    }

    /// The layer for the matrix at `index` among the weights.
    fn layer(
        &self,
        isa: Isa,
        memory: &mut Memory,
        (weights, zero_points): (TensorView, &[i32]),
        index: usize,
    ) -> Result<Layer> {
        let (geometry, shape) = self.layout(weights.shape())?;
        let bytes = &weights.as_bytes()[index * shape.filters * shape.filter_len()..];
        let [across, down] =
            if self.0.is_some() { [shape.filter_len(), 1] } else { [1, shape.filters] };
        let flip = if weights.dtype() == DType::I8 { 0x80 } else { 0 };
        let weights = Weights::bytes(isa, memory, shape, &|filter, out| {
            let zero_point =
                zero_points[(index * shape.filters + filter) % zero_points.len()] as i16;
            for (out, byte) in out.iter_mut().zip(bytes[filter * across..].iter().step_by(down)) {
                *out = i16::from(byte ^ flip) - i16::from(flip) - zero_point;
            }
        })?;
        Ok(Layer::new(geometry, weights))
    }

    fn layout(&self, weights: &[usize]) -> Result<(Geometry, FilterShape)> {
        match (&self.0, weights) {
            (Some(conv), _) => conv.layout((&TensorType::new(DType::F32, weights)).into()),
            (None, &[.., rows, filters]) => {
                Ok((Geometry::Dense, FilterShape::dense(filters, rows)))
            }
            (None, _) => Ok((Geometry::Dense, FilterShape::dense(1, weights.iter().product()))),
        }
    }

    fn check_weights(&self, weights: Operand, zero_point: Operand) -> Result<()> {
        weights.require_dtype("the tensor of weights", &[DType::U8, DType::I8])?;
        let filters = self.layout(weights.shape)?.1.filters;
        if zero_point.is_absent() {
            return Ok(());
        }
        zero_point.require_dtype("the weights' zero point", &[weights.dtype])?;
        let is_by_filter = match (weights.shape, zero_point.shape) {
            (_, &[len]) => len == filters,
            ([batch @ .., _, _], [own @ .., 1, len]) => {
                self.0.is_none() && *len == filters && (batch == own || own.is_empty())
            }
            _ => false,
        };
        ensure!(
            zero_point.len() == 1 || is_by_filter,
            Value,
            "the weights' zero point has shape {:?}, but must have one value, or one for each of {filters} filters",
            zero_point.shape
        );
        Ok(())
    }
}

impl Operator for IntegerProduct {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [input, input_zero, weights, weights_zero] = exactly(inputs)?;
        check_input(input, input_zero, self.0.is_none())?;
        self.check_weights(weights, weights_zero)?;
        let floats = [input, weights].map(|operand| TensorType::new(DType::F32, operand.shape));
        let floats = floats.each_ref().map(Operand::from);
        let result =
            self.0.as_ref().map_or_else(|| MatMul.infer(&floats), |conv| conv.infer(&floats))?;
        single(TensorType::new(DType::I32, &result[0].shape))
    }

    fn run(
        &self,
        mut cx: Context,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let ([input, input_zero, weights, weights_zero], out) = (exactly(inputs)?, &mut outputs[0]);
        if weights.is_empty() || out.shape().contains(&0) {
            out.values::<i32>().fill(0);
            return Ok(());
        }
        if self.0.is_none()
            && let Some(product) =
                ByteProduct::new([input, input_zero, weights, weights_zero], None)
        {
            return product.run(cx, 1.0, Activation::KeepInteger, out);
        }
        let (input_zeros, weights_zeros) = (zero_points(input_zero), zero_points(weights_zero));
        if self.0.is_some() || weights.shape().len() <= 2 {
            let layer = self.layer(cx.isa, &mut cx.memory, (weights, &weights_zeros), 0)?;
            return layer.run_on_bytes(cx, (input, &input_zeros), &[], out);
        }
        let [(left, matrix), (right, _)] = [input, weights]
            .map(|operand| operand.shape().split_at(operand.shape().len().saturating_sub(2)));
        let (batch, len) = (broadcast_shapes([left, right])?, matrix.iter().product::<usize>());
        let (rows, filters) = (len / matrix[matrix.len() - 1], weights.shape()[right.len() + 1]);
        let matrix_at = |sizes, index| batch_offset(sizes, &strides(sizes), &batch, index);
        for (index, out) in out.values::<i32>().chunks_mut(rows * filters).enumerate() {
            cx.check_stop()?;
            let (mut cx, own) = (cx, matrix_at(left, index));
            let layer = self.layer(
                cx.isa,
                &mut cx.memory,
                (weights, &weights_zeros),
                matrix_at(right, index),
            )?;
            let part = TensorView::from_bytes(
                input.dtype(),
                matrix,
                &input.as_bytes()[own * len..][..len],
            )?;
            let zeros = &input_zeros[own * rows % input_zeros.len()..];
            layer.run_on_bytes(
                cx,
                (part, zeros),
                &[],
                &mut TensorViewMut::new(&[rows, filters], out)?,
            )?;
        }
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::IntegerProduct(self)
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        Some(Report::bytes())
    }
}
