//! A convolution of 2-bit activations with 1-bit weights, one bit-plane step at a time.
//!
//! These are plain loops on one thread. Use them to look inside a low-bit layer or to check another
//! implementation; `QConv` gives the results of [`conv`] much faster.
//!
//! Images are `[N, H, W, C]` and filters `[F, KH, KW, C]`. A *packed* tensor is uint8, with a bit
//! for each channel: channel `c` is bit `c % 8` of byte `c / 8` along the last axis, where bit 0 is
//! the lowest. Spare bits are 0.
//!
//! ```
//! use demitasse::{Tensor, bits};
//!
//! let x = Tensor::new(&[1, 1, 1, 3], vec![3.2f32, 0.9, 2.0])?; // levels 3, 1 and 2
//! let w = Tensor::new(&[1, 1, 1, 3], vec![0.7f32, -0.1, 0.4])?; // signs +, - and +
//! let [low, high] = bits::quantize_uniform(x.view(), 0.5, 1.0)?;
//! assert_eq!((low.as_bytes(), high.as_bytes()), (&[0b011][..], &[0b101][..]));
//!
//! let y = bits::conv(x.view(), w.view(), None, bits::Window::new(), 1)?;
//! assert_eq!(y.as_slice::<f32>()?, [3.0 - 1.0 + 2.0]);
//! # Ok::<(), demitasse::Error>(())
//! ```

use bytemuck::Pod;

use crate::error::{Result, bail, ensure};
use crate::ops::Operand;
use crate::tensor::{DType, Element, Shape, Tensor, TensorView};

/// How a filter moves over an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Window {
    stride: [usize; 2],
    padding: [usize; 4],
    dilation: [usize; 2],
}

impl Default for Window {
    fn default() -> Self {
        Self::new()
    }
}

impl Window {
    /// A stride and a dilation of 1, and no padding.
    pub fn new() -> Self {
        Self { stride: [1; 2], padding: [0; 4], dilation: [1; 2] }
    }

    /// Sets the step between positions, down and across.
    pub fn stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// Sets the padding at the top, left, bottom and right.
    pub fn padding(self, padding: [usize; 4]) -> Self {
        Self { padding, ..self }
    }

    /// Sets the step between a filter's taps, down and across.
    pub fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// The number of positions down and across.
    fn positions(self, image: [usize; 2], kernel: [usize; 2]) -> Result<[usize; 2]> {
        for (name, sizes) in
            [("kernel", kernel), ("stride", self.stride), ("dilation", self.dilation)]
        {
            ensure!(!sizes.contains(&0), Value, "the {name} is {sizes:?}, but cannot hold a 0");
        }
        let along = |axis: usize| {
            let padded = image[axis].checked_add(self.padding[axis]);
            let Some(padded) = padded.and_then(|size| size.checked_add(self.padding[axis + 2]))
            else {
                bail!(Value, "the padding is {:?}, which is too large to address", self.padding);
            };
            let reach = (kernel[axis] - 1).saturating_mul(self.dilation[axis]);
            ensure!(
                reach < padded,
                Value,
                "the kernel spans {} along spatial axis {axis}, but the padded input has only {padded}",
                reach.saturating_add(1)
            );
            Ok((padded - reach - 1) / self.stride[axis] + 1)
        };
        Ok([along(0)?, along(1)?])
    }

    /// The row or column that a tap reads at a position, unless it reads padding.
    fn source(self, axis: usize, position: usize, tap: usize, size: usize) -> Option<usize> {
        let padded = position * self.stride[axis] + tap * self.dilation[axis];
        padded.checked_sub(self.padding[axis]).filter(|&inside| inside < size)
    }
}

/// Quantizes float32 `x`, of rank 2 or more, to levels 0 to 3, and packs their low and high bits.
///
/// The thresholds are `offset`, `offset + step` and `offset + 2 * step`. A value's level is the
/// position of the first one that it is below, or else 3, as for NaN.
pub fn quantize_uniform(x: TensorView, offset: f32, step: f32) -> Result<[Tensor; 2]> {
    let thresholds = [offset, offset + step, offset + 2.0 * step];
    let level = |x: f32| thresholds.iter().position(|&threshold| x < threshold).unwrap_or(3);
    Ok([pack("x", x, |x| level(x) & 1 != 0)?, pack("x", x, |x| level(x) & 2 != 0)?])
}

/// Packs a bit that is set where float32 `weights`, of rank 2 or more, are above 0.
pub fn quantize_sign(weights: TensorView) -> Result<Tensor> {
    pack("weights", weights, |weight| weight > 0.0)
}

/// For each packed filter, the sum of its bits read as -1 and +1, spare ones included, as float32.
pub fn sign_sums(filters: TensorView) -> Result<Tensor> {
    reduce_filters("filters", filters, |filter| sign_sum(filter) as f32)
}

/// For each filter of float32 `weights`, its L1 norm divided by its size.
pub fn mean_magnitudes(weights: TensorView) -> Result<Tensor> {
    reduce_filters("weights", weights, |filter: &[f32]| {
        let norm: f64 = filter.iter().map(|&weight| f64::from(weight.abs())).sum();
        (norm / filter.len() as f64) as f32
    })
}

/// Surrounds each packed image with zero bytes. `padding` is the top, left, bottom and right.
pub fn pad(x: TensorView, padding: [usize; 4]) -> Result<Tensor> {
    im2col(x, [1, 1], Window::new().padding(padding))
}

/// Lays out each window of a packed image as a row, by kernel row, kernel column and byte.
///
/// The result is `[N, OH, OW, KH * KW * bytes]`, with zero bytes for padding.
pub fn im2col(x: TensorView, kernel: [usize; 2], window: Window) -> Result<Tensor> {
    let [images, height, width, bytes] = dims("x", x, DType::U8)?;
    let [down, across] = window.positions([height, width], kernel)?;
    let shape = [images, down, across, kernel[0], kernel[1], bytes];
    let rows = tabulate(&shape, |at| {
        let [image, y, x_at, tap_y, tap_x, byte] = unravel(at, shape);
        match (window.source(0, y, tap_y, height), window.source(1, x_at, tap_x, width)) {
            (Some(row), Some(column)) => {
                x.as_bytes()[((image * height + row) * width + column) * bytes + byte]
            }
            _ => 0,
        }
    })?;
    rows.reshape(&[images, down, across, kernel[0] * kernel[1] * bytes])
}

/// Convolves a packed image with packed filters, reading each bit as -1 or +1, and adds `bias`.
///
/// Padding is zero bytes, so it stands for -1, and each spare bit adds 1. The result is float32
/// `[N, OH, OW, F]`.
pub fn binary_conv(
    x: TensorView,
    filters: TensorView,
    bias: Option<TensorView>,
    window: Window,
) -> Result<Tensor> {
    let sums = signed_products(x, filters, window)?;
    let (values, count) = (sums.as_slice::<i64>()?, filters.shape()[0]);
    let bias = bias.map(|bias| per_filter("bias", bias, count)).transpose()?;
    tabulate(sums.shape(), |at| add_bias(values[at] as f32, bias, at % count))
}

/// Turns the [`binary_conv`] of each plane, made without a bias, into the convolution of the levels.
///
/// The result is `1.5 * sign_sums + 0.5 * low + high + bias`, with the filters on the last axis.
/// Spare bits and padding cancel.
pub fn unify(
    low: TensorView,
    high: TensorView,
    sign_sums: TensorView,
    bias: Option<TensorView>,
) -> Result<Tensor> {
    let (shape, other) = (low.shape(), high.shape());
    ensure!(shape == other, Value, "low has shape {shape:?}, but high has shape {other:?}");
    let Some(&count) = shape.last() else {
        bail!(Value, "low is a scalar, but must have an axis of filters");
    };
    let (low, high) = (values::<f32>("low", low)?, values::<f32>("high", high)?);
    let sums = per_filter("sign_sums", sign_sums, count)?;
    let bias = bias.map(|bias| per_filter("bias", bias, count)).transpose()?;
    tabulate(shape, |at| {
        let sum = level_sum(low[at].into(), high[at].into(), sums[at % count].into());
        add_bias(sum, bias, at % count)
    })
}

/// Convolves the levels of float32 `x` with the signs of float32 `weights`, and adds `bias`.
///
/// Levels are those of [`quantize_uniform`] with an offset of 0.5 and a step of 1, and padding is
/// level 0. The channels and the filters are split into `groups` equal runs, so `weights` is
/// `[F, KH, KW, C / groups]`. The result is float32 `[N, OH, OW, F]`.
pub fn conv(
    x: TensorView,
    weights: TensorView,
    bias: Option<TensorView>,
    window: Window,
    groups: usize,
) -> Result<Tensor> {
    let [images, height, width, channels] = dims("x", x, DType::F32)?;
    let [count, kernel_height, kernel_width, depth] = dims("weights", weights, DType::F32)?;
    ensure!(
        groups > 0 && count.is_multiple_of(groups),
        Value,
        "the number of groups is {groups}, but must be positive and divide the {count} filters"
    );
    ensure!(
        depth.checked_mul(groups) == Some(channels),
        Value,
        "x has {channels} channels, but the weights take {groups} groups of {depth}"
    );
    let bias = bias.map(|bias| per_filter("bias", bias, count)).transpose()?;
    let [down, across] = window.positions([height, width], [kernel_height, kernel_width])?;
    let mut y = Tensor::zeros(DType::F32, &[images, down, across, count])?;
    if y.is_empty() {
        return Ok(y);
    }

    let (mut out, in_group) = (y.view_mut(), count / groups);
    for group in 0..groups {
        let [low, high] = quantize_uniform(part(x, 3, group, groups)?.view(), 0.5, 1.0)?;
        let filters = quantize_sign(part(weights, 0, group, groups)?.view())?;
        let sums = reduce_filters("filters", filters.view(), sign_sum)?;
        let low = signed_products(low.view(), filters.view(), window)?;
        let high = signed_products(high.view(), filters.view(), window)?;
        let sums = sums.as_slice::<i64>()?;
        let planes = low.as_slice::<i64>()?.iter().zip(high.as_slice::<i64>()?);
        for (at, (&low, &high)) in planes.enumerate() {
            let sum = level_sum(low as f64, high as f64, sums[at % in_group] as f64);
            let filter = group * in_group + at % in_group;
            out.values()[at / in_group * count + filter] = add_bias(sum, bias, filter);
        }
    }
    Ok(y)
}

/// A level whose bits read `l` and `h`, as -1 or +1, is `(l + 1) / 2 + (h + 1)`.
fn level_sum(low: f64, high: f64, sign_sum: f64) -> f32 {
    (1.5 * sign_sum + 0.5 * low + high) as f32
}

fn add_bias(sum: f32, bias: Option<&[f32]>, filter: usize) -> f32 {
    bias.map_or(sum, |bias| sum + bias[filter])
}

fn sign_sum(bytes: &[u8]) -> i64 {
    bytes.iter().map(|byte| 2 * i64::from(byte.count_ones()) - 8).sum()
}

/// [`binary_conv`] without the bias, as int64.
fn signed_products(x: TensorView, filters: TensorView, window: Window) -> Result<Tensor> {
    let [count, kernel_height, kernel_width, bytes] = dims("filters", filters, DType::U8)?;
    let [.., given] = dims::<4>("x", x, DType::U8)?;
    ensure!(given == bytes, Value, "x has {given} bytes of channels, but the filters have {bytes}");
    let rows = im2col(x, [kernel_height, kernel_width], window)?;
    let [images, down, across, len] = dims("rows", rows.view(), DType::U8)?;
    tabulate(&[images, down, across, count], |at| {
        let row = &rows.as_bytes()[at / count * len..][..len];
        let filter = &filters.as_bytes()[at % count * len..][..len];
        let products = row.iter().zip(filter).map(|(x, w)| 8 - 2 * i64::from((x ^ w).count_ones()));
        products.sum::<i64>()
    })
}

fn pack(name: &str, tensor: TensorView, is_set: impl Fn(f32) -> bool) -> Result<Tensor> {
    let values = values::<f32>(name, tensor)?;
    let mut shape = Shape::from_slice(tensor.shape());
    let [_, .., last] = shape.as_mut_slice() else {
        bail!(Value, "{name} has shape {shape:?}, but must have rank 2 or more");
    };
    let (channels, bytes) = (*last, last.div_ceil(8));
    *last = bytes;
    tabulate(&shape, |at| {
        let position = &values[at / bytes * channels..][..channels];
        let bits = position[at % bytes * 8..].iter().take(8).enumerate();
        bits.map(|(bit, &value)| u8::from(is_set(value)) << bit).sum::<u8>()
    })
}

/// One number for each position on the first axis.
fn reduce_filters<T: Element, R: Element + Pod>(
    name: &str,
    filters: TensorView,
    reduce: impl Fn(&[T]) -> R,
) -> Result<Tensor> {
    let values = values::<T>(name, filters)?;
    let &[count, _, ..] = filters.shape() else {
        bail!(Value, "{name} has shape {:?}, but must have rank 2 or more", filters.shape());
    };
    let len = filters.shape()[1..].iter().product::<usize>();
    tabulate(&[count], |filter| reduce(&values[filter * len..][..len]))
}

/// Part `index` of a float32 tensor that is cut along `axis` into `parts` equal ones.
fn part(tensor: TensorView, axis: usize, index: usize, parts: usize) -> Result<Tensor> {
    let mut shape = Shape::from_slice(tensor.shape());
    shape[axis] /= parts;
    let run: usize = shape[axis..].iter().product();
    tabulate(&shape, |at| tensor.values::<f32>()[(at / run * parts + index) * run + at % run])
}

/// A tensor whose elements are a function of their row-major position.
fn tabulate<T: Element + Pod>(shape: &[usize], element: impl Fn(usize) -> T) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(T::DTYPE, shape)?;
    for (at, out) in tensor.view_mut().values().iter_mut().enumerate() {
        *out = element(at);
    }
    Ok(tensor)
}

/// The coordinates of a row-major position.
fn unravel<const RANK: usize>(mut at: usize, shape: [usize; RANK]) -> [usize; RANK] {
    let mut coordinates = [0; RANK];
    for (coordinate, size) in coordinates.iter_mut().zip(shape).rev() {
        (at, *coordinate) = (at / size, at % size);
    }
    coordinates
}

fn values<'a, T: Element>(name: &str, tensor: TensorView<'a>) -> Result<&'a [T]> {
    Operand::from(tensor).require_dtype(name, &[T::DTYPE])?;
    tensor.as_slice()
}

fn dims<const RANK: usize>(name: &str, tensor: TensorView, dtype: DType) -> Result<[usize; RANK]> {
    Operand::from(tensor).require_dtype(name, &[dtype])?;
    Operand::from(tensor).dims(name)
}

fn per_filter<'a>(name: &str, vector: TensorView<'a>, count: usize) -> Result<&'a [f32]> {
    let shape = vector.shape();
    ensure!(shape == [count], Value, "{name} has shape {shape:?}, but there are {count} filters");
    values(name, vector)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn zeros(shape: &[usize]) -> Tensor {
        Tensor::zeros(DType::F32, shape).unwrap()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(100))]

        #[test]
        fn conv_is_a_convolution_of_levels_with_signs(
            (groups, depth, kernel) in (1..3usize, 0..11usize, [1..3usize, 1..3]),
            (stride, dilation, padding) in ([1..3usize, 1..3], [1..3usize, 1..3], [0..3usize, 0..3, 0..3, 0..3]),
            pool in prop::collection::vec(-2..6i8, 97),
        ) {
            let level = |at: usize| pool[at % 97].clamp(0, 3);
            let sign = |at: usize| if pool[at * 5 % 97] > 1 { 1 } else { -1 };
            let (channels, count) = (groups * depth, groups * 2);
            let x = tabulate(&[2, 3, 4, channels], |at| f32::from(pool[at % 97])).unwrap();
            let w = tabulate(&[count, kernel[0], kernel[1], depth], |at| f32::from(pool[at * 5 % 97] - 1)).unwrap();
            let bias = tabulate(&[count], |at| at as f32 / 4.0).unwrap();
            let window = Window::new().stride(stride).dilation(dilation).padding(padding);
            let y = conv(x.view(), w.view(), Some(bias.view()), window, groups).unwrap();

            for (at, &actual) in y.as_slice::<f32>().unwrap().iter().enumerate() {
                let [image, down, across, filter] = unravel(at, y.shape().try_into().unwrap());
                let mut expected = filter as f32 / 4.0;
                let taps = kernel[0] * kernel[1] * depth;
                for tap in 0..taps {
                    let [i, j, c] = unravel(tap, [kernel[0], kernel[1], depth]);
                    let row = (down * stride[0] + i * dilation[0]).wrapping_sub(padding[0]);
                    let column = (across * stride[1] + j * dilation[1]).wrapping_sub(padding[1]);
                    if row < 3 && column < 4 {
                        let from = ((image * 3 + row) * 4 + column) * channels + filter / 2 * depth + c;
                        expected += f32::from(level(from) * sign(filter * taps + tap));
                    }
                }
                prop_assert_eq!(actual, expected);
            }
        }
    }

    #[test]
    fn a_threshold_goes_up_and_nan_is_the_top_level() {
        let x = Tensor::new(&[1, 5], vec![0.49, 0.5, 1.5, 2.5, f32::NAN]).unwrap();
        let [low, high] = quantize_uniform(x.view(), 0.5, 1.0).unwrap();
        assert_eq!([low.as_bytes(), high.as_bytes()], [[0b11010], [0b11100]]);
    }

    #[test]
    fn zero_and_nan_weights_are_negative_like_spare_bits() {
        let weights = Tensor::new(&[1, 4], vec![0.0, -0.0, f32::NAN, 1e-9]).unwrap();
        let filters = quantize_sign(weights.view()).unwrap();
        assert_eq!(filters.as_bytes(), [0b1000]);
        assert_eq!(sign_sums(filters.view()).unwrap().as_slice::<f32>().unwrap(), [-6.0]);
    }

    #[test]
    fn every_image_is_padded() {
        let x = Tensor::new(&[2, 1, 1, 1], vec![7u8, 9]).unwrap();
        assert_eq!(pad(x.view(), [1, 0, 0, 1]).unwrap().as_bytes(), [0, 0, 7, 0, 0, 0, 9, 0]);
    }

    #[test]
    fn no_images_or_no_filters_give_an_empty_result() {
        for (images, count) in [(0, 2), (2, 0)] {
            let (x, weights) = (zeros(&[images, 3, 3, 5]), zeros(&[count, 2, 2, 5]));
            let y = conv(x.view(), weights.view(), None, Window::new(), 1).unwrap();
            assert_eq!(y.shape(), [images, 2, 2, count]);
        }
    }

    #[test]
    fn mismatches_are_refused() {
        let refusal = |weights: &[usize], bias, window| {
            let (x, weights, bias) = (zeros(&[1, 3, 3, 5]), zeros(weights), zeros(&[bias]));
            conv(x.view(), weights.view(), Some(bias.view()), window, 1).unwrap_err().to_string()
        };
        let (plain, fits) = (Window::new(), &[2, 3, 3, 5]);
        assert!(refusal(&[2, 3, 3, 7], 2, plain).starts_with("x has 5 channels"));
        assert!(refusal(&[2, 3, 5], 2, plain).ends_with("must have rank 4"));
        assert!(refusal(&[2, 4, 3, 5], 2, plain).starts_with("the kernel spans 4"));
        assert!(refusal(fits, 1, plain).starts_with("bias has shape [1]"));
        assert!(refusal(fits, 2, plain.stride([1, 0])).starts_with("the stride is [1, 0]"));
        assert!(refusal(fits, 2, plain.padding([usize::MAX; 4])).ends_with("too large to address"));
        assert!(refusal(fits, 2, plain.dilation([usize::MAX; 2])).starts_with("the kernel spans"));
    }
}
