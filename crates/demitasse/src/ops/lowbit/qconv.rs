//! The convolution of 2-bit activations with 1-bit weights.

use demitasse_kernels::{Order, Precision, QuantMatrix, Scales, Scheme, Values};

use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::layers::{Conv, Layer, Padding, Weights, Window};
use crate::ops::levels::{Grid, Thresholds, ToLevels};
use crate::ops::{Operand, Operator, check_out, evaluate_one};
use crate::tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut};

/// A convolution of 2-bit activations with 1-bit weights, from floats to floats.
///
/// The input is `[batch, height, width, channels]`. Each value becomes a level `q` from 0 to 3, by
/// the thresholds `offset`, `offset + step` and `offset + 2 * step`: a value on a threshold goes
/// up, and NaN becomes 3. Each weight becomes +1 if it is above zero, and otherwise -1. The result
/// is exactly the convolution of the two, padded with `q = 0`, plus the bias.
///
/// ```
/// use demitasse::{QConv, Tensor};
///
/// let weights = Tensor::new(&[1, 1, 2, 1], vec![0.3f32, -0.1])?;
/// let conv = QConv::builder(weights.view()).build()?;
/// let x = Tensor::new(&[1, 1, 3, 1], vec![2.9f32, 1.2, 0.4])?;
/// assert_eq!(conv.run(x.view())?.as_slice::<f32>()?, [3.0 - 1.0, 1.0 - 0.0]);
/// # Ok::<(), demitasse::Error>(())
/// ```
#[derive(Debug)]
pub struct QConv {
    quantizer: ToLevels,
    layer: Layer,
}

/// The settings of a [`QConv`].
#[derive(Clone, Debug)]
#[must_use]
pub struct QConvBuilder<'a> {
    weights: TensorView<'a>,
    bias: Option<TensorView<'a>>,
    conv: Conv,
    offset: f32,
    step: f32,
    l1_scale: bool,
}

impl QConv {
    /// Starts from float32 weights of shape `[filters, height, width, channels / groups]`.
    pub fn builder(weights: TensorView<'_>) -> QConvBuilder<'_> {
        let conv = Conv { window: Window::default(), groups: 1 };
        QConvBuilder { weights, bias: None, conv, offset: 0.5, step: 1.0, l1_scale: false }
    }

    /// The shape of the result for an input of the given shape.
    pub fn output_shape(&self, input: &[usize]) -> Result<[usize; 4]> {
        let levels = TensorType::new(DType::U8, input);
        crate::tensor::byte_count(levels.dtype, input)?;
        Operand::from(&levels).dims::<4>("the input")?;
        Operand::from(&self.layer.infer(&[(&levels).into()])?[0]).dims("the output")
    }

    /// Convolves a float32 input.
    pub fn run(&self, x: TensorView) -> Result<Tensor> {
        let mut out = Tensor::zeros(DType::F32, &self.output_shape(x.shape())?)?;
        self.run_into(x, out.view_mut())?;
        Ok(out)
    }

    /// Like [`run`](Self::run), into a float32 tensor of the [`output_shape`](Self::output_shape).
    pub fn run_into(&self, x: TensorView, out: TensorViewMut) -> Result<()> {
        self.run_on(Context::current()?, x, out)
    }

    fn run_on(&self, cx: Context, x: TensorView, out: TensorViewMut) -> Result<()> {
        let shape = self.output_shape(x.shape())?;
        check_out(&out, &TensorType::new(DType::F32, &shape))?;
        self.convolve(cx, x, &mut [out])
    }

    /// The one output must be of the right type and shape.
    pub(super) fn convolve(
        &self,
        cx: Context,
        x: TensorView,
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let levels = evaluate_one(cx, &self.quantizer, &[x])?;
        self.layer.run(cx, &[levels.view()], outputs)
    }

    /// The two steps of the convolution.
    pub(crate) fn into_parts(self) -> (ToLevels, Layer) {
        (self.quantizer, self.layer)
    }
}

impl<'a> QConvBuilder<'a> {
    /// Adds a float32 bias, with one value for each filter.
    pub fn bias(self, bias: TensorView<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The distance between windows, down and across. The default is 1.
    pub fn stride(mut self, stride: [usize; 2]) -> Self {
        self.conv.window.strides = stride[..].into();
        self
    }

    /// The padding at the top, left, bottom and right. The default is none.
    pub fn padding(mut self, padding: [usize; 4]) -> Self {
        self.conv.window.padding = Padding::Explicit(padding[..].into());
        self
    }

    /// The distance between a window's taps, down and across. The default is 1.
    pub fn dilation(mut self, dilation: [usize; 2]) -> Self {
        self.conv.window.dilations = dilation[..].into();
        self
    }

    /// Splits the channels and the filters into groups that see only each other. The default is 1.
    pub fn groups(mut self, groups: usize) -> Self {
        self.conv.groups = groups;
        self
    }

    /// The quantizer's first threshold. The default is 0.5.
    pub fn offset(self, offset: f32) -> Self {
        Self { offset, ..self }
    }

    /// The distance between the quantizer's thresholds. The default is 1.
    pub fn step(self, step: f32) -> Self {
        Self { step, ..self }
    }

    /// Whether to multiply each filter's sums by the mean magnitude of its weights, before the
    /// bias is added. By default, the size of the weights has no effect.
    pub fn l1_scale(self, l1_scale: bool) -> Self {
        Self { l1_scale, ..self }
    }

    pub(super) fn with_conv(self, conv: Conv) -> Self {
        Self { conv, ..self }
    }

    /// Checks the settings and packs the weights.
    pub fn build(self) -> Result<QConv> {
        self.build_for(Context::current()?)
    }

    fn build_for(self, cx: Context) -> Result<QConv> {
        let weights = Operand::from(self.weights);
        let [filters, ..] = weights.dims::<4>("the tensor of weights")?;
        let (geometry, shape) = self.conv.layout(weights)?;
        self.conv.window.check(&shape.kernel)?;
        let bias = match self.bias {
            Some(bias) => {
                Operand::from(bias).require_dtype("the bias", &[DType::F32])?;
                ensure!(
                    bias.shape() == [filters],
                    Value,
                    "the bias has shape {:?}, but there are {filters} filters",
                    bias.shape()
                );
                bias.values::<f32>()
            }
            None => &[],
        };
        let Self { offset, step, .. } = self;
        ensure!(
            offset.is_finite() && step.is_finite(),
            Value,
            "offset is {offset} and step is {step}, but both must be finite"
        );

        // A kernel gives NaN level 0, and here it must be 3. So the level counts the thresholds above
        // a value, which makes it `3 - q`.
        let mut highest = offset;
        let mut row = [offset, offset + step, offset + 2.0 * step].map(|threshold| {
            highest = highest.max(threshold);
            (-highest).next_up()
        });
        row.reverse();
        let quantizer = ToLevels::new(Thresholds {
            rows: vec![row.into()],
            signs: vec![-1.0],
            takes_nan: true,
            reach: f32::INFINITY,
        });
        let grid = Grid { levels: 4, first: 3, gap: -1, steps: vec![1.0] };

        let (values, len) = (self.weights.values::<f32>(), shape.filter_len());
        let mean_magnitude = |filter: usize| {
            let total: f64 =
                values[filter * len..][..len].iter().map(|&weight| f64::from(weight.abs())).sum();
            (total / len.max(1) as f64) as f32
        };
        let (scales, signs) =
            (Scales::Each(Precision::F32), Values::Codebook(vec![-1.0, 1.0].into()));
        let scheme = Scheme { bits: 1, block: usize::MAX, scales, values: signs };
        let signs = QuantMatrix::new([filters, len], scheme, Order::Rows, |filter, row| {
            row.scales[0] = if self.l1_scale { mean_magnitude(filter) } else { 1.0 };
            let weights = &values[filter * len..];
            row.codes
                .iter_mut()
                .zip(weights)
                .for_each(|(code, &weight)| *code = (weight > 0.0).into());
        });
        let Ok(layer) =
            Layer::new(geometry, Weights::codes(cx.isa, shape, 0.0, signs.into())).on_levels(&grid)
        else {
            bail!(Value, "a filter has {len} weights, which is too many to sum in 32 bits");
        };
        Ok(QConv { quantizer, layer: layer.with_bias(bias).prepare(&mut { cx.memory }, None)? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::bits;

    fn tensor(shape: &[usize], pool: &[f32], salt: usize) -> Tensor {
        let value = |at: usize| pool[(at * at / 7 + at * salt) % pool.len()];
        Tensor::new(shape, (0..shape.iter().product()).map(value).collect()).unwrap()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn the_kernel_equals_the_bit_plane_routines(
            pool in prop::collection::vec(prop_oneof![
                3 => -1.0f32..4.0,
                1 => select(vec![0.5, 1.5, 2.5, 1.5f32.next_down(), 0.0, -0.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY]),
            ], 101),
            [images, groups, channels, filters] in [0..3usize, 1..3, 1..70, 0..70],
            (size, kernel) in ([5..8usize, 5..8], [1..4usize, 1..4]),
            (stride, dilation, padding) in ([1..3usize, 1..3], [1..3usize, 1..3], [0..3usize, 0..3, 0..3, 0..3]),
        ) {
            let x = tensor(&[images, size[0], size[1], groups * channels], &pool, 1);
            let weights = tensor(&[groups * filters, kernel[0], kernel[1], channels], &pool, 2);
            let bias = tensor(&[groups * filters], &[0.1, -7.3, 0.0, 1e6], 3);
            let window = bits::Window::new().stride(stride).dilation(dilation).padding(padding);
            let expected = bits::conv(x.view(), weights.view(), Some(bias.view()), window, groups).unwrap();

            let builder = QConv::builder(weights.view()).bias(bias.view()).groups(groups);
            let builder = builder.stride(stride).dilation(dilation).padding(padding);
            for cx in Context::all() {
                let conv = builder.clone().build_for(cx).unwrap();
                let mut actual = tensor(expected.shape(), &[f32::NAN], 0);
                conv.run_on(cx, x.view(), actual.view_mut()).unwrap();
                prop_assert!(actual.as_bytes() == expected.as_bytes(), "{:?}", cx);
            }
        }
    }

    #[test]
    fn the_options_move_the_thresholds_and_scale_the_sums() {
        let weights = Tensor::new(&[1, 1, 1, 2], vec![0.5f32, -1.0]).unwrap();
        let conv =
            QConv::builder(weights.view()).offset(-1.0).step(0.25).l1_scale(true).build().unwrap();
        let x = Tensor::new(&[1, 1, 2, 2], vec![-0.5f32, -1.0, -1.1, -0.75]).unwrap();
        assert_eq!(
            conv.run(x.view()).unwrap().as_slice::<f32>().unwrap(),
            [(3.0 - 1.0) * 0.75, -2.0 * 0.75]
        );
    }
}
