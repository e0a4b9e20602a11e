//! Convolution in float, as a file has it. Where the weights are constant, a `Layer` takes its place.

use demitasse_kernels::{Activations, Convolution, Epilogue, FilterShape, Filters};

use super::geometry::convolve;
use super::report::{Report, WhyFloat};
use super::{Geometry, Window};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::limits::Memory;
use crate::ops::{Kind, List, Operand, Operator, SampleRule, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// The most weights that an empty tensor of them may have along its other axes. Packing takes time
/// and memory for each filter, tap and channel, which only the weights' own size would bound.
const MAX_EMPTY_EXTENT: usize = 1 << 20;

/// Inputs: an image, and weights of shape `[filters, kernel.., channels / groups]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conv {
    pub window: Window,
    pub groups: usize,
}

impl Conv {
    /// Checks the weights, and tells how they apply.
    pub(crate) fn layout(&self, weights: Operand) -> Result<(Geometry, FilterShape)> {
        weights.require_dtype("the tensor of weights", &[DType::F32])?;
        let (filters, kernel, channels) = match *weights.shape {
            [filters, width, channels] => (filters, [1, width], channels),
            [filters, height, width, channels] => (filters, [height, width], channels),
            _ => bail!(
                Value,
                "the weights have rank {}, but those of a 1-D or 2-D convolution have rank 3 or 4; \
                 a 3-D one must be ONNX's, and state its kernel_shape if its weights are computed",
                weights.rank()
            ),
        };
        let groups = self.groups;
        ensure!(!kernel.contains(&0), Value, "the kernel is {kernel:?}, but must not be empty");
        let extent = weights.shape.iter().map(|&size| size.max(1)).fold(1, usize::saturating_mul);
        ensure!(
            !weights.shape.contains(&0) || extent <= MAX_EMPTY_EXTENT,
            Value,
            "the weights are empty, and their other axes span {extent} values, but the limit is {MAX_EMPTY_EXTENT}"
        );
        ensure!(
            groups > 0 && filters.is_multiple_of(groups) && channels.checked_mul(groups).is_some(),
            Value,
            "{filters} filters cannot be split into {groups} groups"
        );
        let is_dilated = self.window.dilations.last().is_some_and(|&dilation| dilation > 1);
        let stride = match *self.window.fit(&self.window.strides, weights.shape, 1) {
            [across] => [1, across],
            [down, across] => [down, across],
            _ => [1, 1],
        };
        let geometry =
            Geometry::Sliding { window: self.window.clone(), rank: weights.rank() - 2, pad: 0.0 };
        Ok((geometry, FilterShape { filters, kernel, channels, groups, stride, is_dilated }))
    }
}

impl Operator for Conv {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, weights] = exactly(inputs)?;
        x.require_dtype("the input", &[DType::F32])?;
        let (geometry, shape) = self.layout(weights)?;
        single(x.with_shape(&geometry.place(x.shape, shape)?.1))
    }

    fn run(
        &self,
        mut cx: Context,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let [x, weights] = exactly(inputs)?;
        if outputs[0].shape().contains(&0) {
            return Ok(());
        }
        let (geometry, shape) = self.layout(weights.into())?;
        cx.memory.take(Filters::packed_bytes(cx.isa, shape), "packing the weights")?;
        let (values, len) = (weights.values::<f32>(), shape.filter_len());
        let conv = Convolution {
            axes: geometry.place(x.shape(), shape)?.0,
            input: Activations::Floats(x.values()),
            filters: &Filters::from_floats(cx.isa, shape, 0.0, &|filter, out| {
                out.copy_from_slice(&values[filter * len..][..len]);
            }),
            epilogue: &Epilogue::identity(shape.filters),
            residual: None,
        };
        convolve(cx, conv, &mut outputs[0]).map(drop)
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Conv(self)
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        Some(Report::float(WhyFloat::Variable))
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}
