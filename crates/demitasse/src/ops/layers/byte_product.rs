//! Matrix products of bytes, where neither side is known before a run.

use demitasse_kernels::{
    Activation, Activations, ActivationsMut, Affine, Axis, ByteMatrix, Convolution, Epilogue,
    FilterShape, Filters, Poll,
};

use super::geometry::Geometry;
use super::integer_product::IntegerProduct;
use super::product::{batch_offset, permuted};
use super::report::Report;
use super::zero_point::{self, zero_points};
use crate::context::Context;
use crate::error::{Error, Result, Signal};
use crate::limits::Memory;
use crate::ops::elementwise::broadcast_shapes;
use crate::ops::levels::Thresholds;
use crate::ops::{Kind, List, Operand, Operator, exactly, single};
use crate::tensor::{DType, Shape, Tensor, TensorType, TensorView, TensorViewMut, strides};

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

/// Two batches of matrices.
pub(super) struct ByteProduct<'a> {
    left: TensorView<'a>,
    left_zero: i32,
    right: TensorView<'a>,
    right_zeros: Vec<i32>,
    /// These two are the right side's, after any transpose.
    shape: Shape,
    strides: Shape,
}

impl<'a> ByteProduct<'a> {
    /// Takes the inputs of an [`IntegerProduct`]. `None` if a side is empty or is a vector, if rows have their
    /// own zero points, or if a sum could overflow.
    pub(super) fn new(
        [left, left_zero, right, right_zero]: [TensorView<'a>; 4],
        axes: Option<&Shape>,
    ) -> Option<Self> {
        let (&[.., _, channels], [_, _, ..], &[left_zero]) =
            (left.shape(), right.shape(), &zero_points(left_zero)[..])
        else {
            return None;
        };
        let is_usual =
            !left.is_empty() && !right.is_empty() && channels <= ByteMatrix::MAX_CHANNELS;
        is_usual.then(|| Self {
            left,
            left_zero,
            right,
            right_zeros: zero_points(right_zero),
            shape: permuted(right.shape(), axes),
            strides: permuted(&strides(right.shape()), axes),
        })
    }

    /// Multiplies the sums by `scale`, unless the `activation` keeps them.
    pub(super) fn run(
        &self,
        mut cx: Context,
        scale: f32,
        activation: Activation,
        out: &mut TensorViewMut,
    ) -> Result<()> {
        let ([left_batch @ .., rows, _], [right_batch @ .., channels, filters], [.., down, across]) =
            (self.left.shape(), &self.shape[..], &self.strides[..])
        else {
            unreachable!("both sides are matrices")
        };
        let (shape, batch) =
            (FilterShape::dense(*filters, *channels), broadcast_shapes([left_batch, right_batch])?);
        let mut axes = [self.left.len() / channels, 1].map(Axis::pointwise);
        let (copy, left_zero) = zero_point::stage(
            &mut cx,
            (&Geometry::Dense, shape),
            self.left,
            self.left_zero,
            &mut axes,
        )?;
        let left = copy.as_ref().map_or(self.left.as_bytes(), Tensor::as_bytes);
        let epilogue = Epilogue::shared(*filters, Affine { scale, ..Affine::IDENTITY }, activation);
        let (dtype, left_strides) = (out.dtype(), strides(self.left.shape()));
        let (row_bytes, products) =
            (filters * dtype.size(), out.view().len().saturating_mul(*channels));
        let matrix = |index: usize| {
            let own = batch_offset(right_batch, &strides(right_batch), &batch, index);
            let zeros = &self.right_zeros[own * filters % self.right_zeros.len()..];
            let start = batch_offset(right_batch, &self.strides, &batch, index);
            let matrix = ByteMatrix {
                bytes: &self.right.as_bytes()[start..],
                strides: [*across, *down],
                is_signed: self.right.dtype() == DType::I8,
                zero_points: &zeros[..zeros.len().min(*filters)],
            };
            (own, matrix)
        };
        let cx =
            cx.with_scratch(Filters::packed_bytes(cx.isa, shape), "packing the right operand")?;
        let share = |mut row: usize, mut out: &mut [u8], poll: &Poll| {
            let (mut packed, mut held) = (Filters::for_bytes(cx.isa, shape), None);
            while !out.is_empty() && !poll.stops(channels * filters) {
                let (index, first) = (row / rows, row % rows);
                let (own, matrix) = matrix(index);
                if held.replace(own) != Some(own) {
                    packed.refill_bytes(matrix, left_zero as u8);
                }
                let count = (rows - first).min(out.len() / row_bytes);
                let (product, rest) = out.split_at_mut(count * row_bytes);
                let start =
                    batch_offset(left_batch, &left_strides, &batch, index) + first * channels;
                let conv = Convolution {
                    axes: [count, 1].map(Axis::pointwise),
                    input: Activations::Levels(&left[start..]),
                    filters: &packed,
                    epilogue: &epilogue,
                    residual: None,
                };
                let product = match dtype {
                    DType::F32 => ActivationsMut::Floats(bytemuck::cast_slice_mut(product)),
                    DType::I32 => ActivationsMut::Integers(bytemuck::cast_slice_mut(product)),
                    _ => ActivationsMut::Levels(product),
                };
                for share in conv.shares(1, 0, product) {
                    conv.run_until(share, poll);
                }
                (row, out) = (row + count, rest);
            }
        };
        // Each share packs the matrices that it meets, so shares stay few.
        let cx = cx.sized_for(products / 64).uncut();
        cx.for_each_share(out.as_bytes_mut(), row_bytes, |row, out| {
            cx.polling(|poll| share(row, out, poll))
        });
        Ok(())
    }
}
