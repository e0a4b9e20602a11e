//! Matrix products of bytes, where neither side is known before a run.

use demitasse_kernels::{
    Activation, Activations, ActivationsMut, Affine, Axis, ByteMatrix, Convolution, Epilogue,
    FilterShape, Filters, Poll,
};

use super::geometry::Geometry;
use super::product::{batch_offset, permuted};
use super::zero_point::{self, zero_points};
use crate::context::Context;
use crate::error::Result;
use crate::ops::elementwise::broadcast_shapes;
use crate::tensor::{DType, Shape, Tensor, TensorView, TensorViewMut, strides};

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
    /// Takes the inputs of an `IntegerProduct`. `None` if a side is empty or is a vector, if rows have their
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
