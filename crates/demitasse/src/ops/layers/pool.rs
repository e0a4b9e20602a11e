//! The maximum or the average of each window of an image.

use demitasse_kernels::{Axis, Pool};

use super::Window;
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::limits::MAX_OVERLAP;
use crate::ops::elementwise::Number;
use crate::ops::reduce::Ranked;
use crate::ops::{Kind, List, Operand, Operator, Role, SampleRule, exactly, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut, match_dtype};

/// The padding never wins, and a NaN always does.
#[derive(Debug)]
pub(crate) struct MaxPool {
    pub kernel: Shape,
    pub window: Window,
}

impl Operator for MaxPool {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        x.require_dtype("the image", &[DType::I8, DType::U8, DType::F32, DType::F64])?;
        infer(x, &self.window, &self.kernel, false)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let x = inputs[0];
        let (cx, pool, row_len) = prepare(cx, x, &self.window, &self.kernel, false)?;
        match_dtype!(x.dtype(), T in [I8 i8, U8 u8, F32 f32, F64 f64] => {
            cx.for_each_share(outputs[0].values(), row_len, |first, out| {
                cx.polling(|poll| {
                    pool.fold((cx.isa, poll), x.values(), (first, out), T::LOWEST, T::larger, |max, _| max);
                });
            });
        });
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }

    fn kind(&self) -> Kind<'_> {
        Kind::MaxPool
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}

#[derive(Debug)]
pub(crate) struct AveragePool {
    pub kernel: Shape,
    pub window: Window,
    /// Whether the padding counts, as zeros.
    pub counts_padding: bool,
    /// Whether what a last window covers beyond the padding counts too.
    pub counts_overhang: bool,
}

impl AveragePool {
    /// What every window's sum is divided by, if that is the same for all.
    pub(crate) fn divisor(&self) -> Option<usize> {
        let is_even = (self.counts_overhang || !self.window.rounds_up)
            && (self.counts_padding || !self.window.may_pad())
            // Such a window's size depends on the image's rank.
            && !self.window.serves_1d;
        self.kernel
            .iter()
            .try_fold(1usize, |area, &side| area.checked_mul(side))
            .filter(|_| is_even)
    }
}

impl Operator for AveragePool {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        x.require_dtype("the image", &[DType::F32, DType::F64])?;
        infer(x, &self.window, &self.kernel, self.counts_padding)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let x = inputs[0];
        let (cx, pool, row_len) = prepare(cx, x, &self.window, &self.kernel, self.counts_padding)?;
        let whole = self.divisor().filter(|_| self.counts_overhang);
        match_dtype!(x.dtype(), T in floats => {
            cx.for_each_share(outputs[0].values::<T>(), row_len, |first, out| {
                let mean = |sum, size| sum / whole.unwrap_or(size) as T;
                cx.polling(|poll| {
                    pool.fold((cx.isa, poll), x.values(), (first, out), 0.0, |a, b| a + b, mean);
                });
            });
        });
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::AveragePool(self)
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}

fn infer(
    x: Operand,
    window: &Window,
    kernel: &[usize],
    counts_padding: bool,
) -> Result<List<TensorType>> {
    let axes = window.place(x.shape, window.fit(kernel, x.shape, 1))?;
    let overlap = overlap(axes);
    ensure!(
        overlap <= MAX_OVERLAP,
        Value,
        "windows of kernel {kernel:?} read each element {overlap} times, but the limit is {MAX_OVERLAP}"
    );
    ensure!(
        counts_padding || !axes.iter().any(has_empty_window),
        Value,
        "a window of kernel {kernel:?} covers only padding, which has no value"
    );
    single(x.with_shape(&Window::output_shape(x.shape, &axes, x.shape[x.rank() - 1])))
}

/// The reads for each pixel of the input or the output, whichever is larger. The kernel first merges
/// the rows under a window, and then slides along the result.
fn overlap([rows, columns]: [Axis; 2]) -> usize {
    let taps = |axis: Axis| axis.kernel.min(axis.input) as f64;
    let (input, output) = (columns.input as f64, columns.output as f64);
    let reads = rows.output as f64 * (taps(rows) * input + taps(columns) * output);
    (reads / (rows.input as f64 * input).max(rows.output as f64 * output).max(1.0)) as usize
}

fn has_empty_window(axis: &Axis) -> bool {
    // Of the windows that start after the leading padding, the last is the first to run out of input.
    let leading = axis.pad_before.div_ceil(axis.stride).min(axis.output);
    (0..leading).chain(axis.output.checked_sub(1)).any(|at| axis.taps_inside(at).is_empty())
}

/// The threads that the work deserves, the kernel, and the length of a row of the output.
fn prepare<'a>(
    cx: Context<'a>,
    x: TensorView,
    window: &Window,
    kernel: &[usize],
    counts_padding: bool,
) -> Result<(Context<'a>, Pool, usize)> {
    let kernel = window.fit(kernel, x.shape(), 1);
    let (axes, channels) = (window.place(x.shape(), kernel)?, x.shape()[x.shape().len() - 1]);
    let passes = axes[0].kernel.div_ceil(axes[0].stride) + axes[1].kernel.div_ceil(axes[1].stride);
    let cx = cx.sized_for((x.as_bytes().len() / 64).saturating_mul(passes));
    Ok((cx, Pool { axes, channels, counts_padding }, axes[1].output * channels))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::evaluate_one;
    use crate::ops::layers::Padding;
    use crate::tensor::Tensor;

    /// The elements under the window of output `at`, and how many of its taps are on the padded image.
    fn under(x: &[u8], [rows, columns]: [Axis; 2], channels: usize, at: usize) -> (Vec<u8>, usize) {
        let padded = |axis: Axis, position: usize| {
            let taps =
                (0..axis.kernel).map(move |tap| position * axis.stride + tap * axis.dilation);
            taps.filter(move |&tap| tap < axis.pad_before + axis.input + axis.pad_after)
                .map(move |tap| tap.checked_sub(axis.pad_before).filter(|&tap| tap < axis.input))
        };
        let (pixel, channel) = (at / channels, at % channels);
        let (row, column) = (pixel / columns.output, pixel % columns.output);
        let top = row / rows.output * rows.input;
        let taps = padded(rows, row % rows.output).flat_map(|i| {
            padded(columns, column)
                .map(move |j| Some(x[((top + i?) * columns.input + j?) * channels + channel]))
        });
        (taps.clone().flatten().collect(), taps.count())
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(80))]

        #[test]
        fn pools_match_a_naive_loop(
            image in [3..8usize, 3..8],
            channels in prop::sample::select(vec![1, 3, 8, 13, 32, 45]),
            (kernel, strides, dilations) in ([1..4usize, 1..4], [1..4usize, 1..4], [1..3usize, 1..3]),
            pads in [0..3usize, 0..3, 0..3, 0..3],
            (rounds_up, counts_padding) in any::<(bool, bool)>(),
        ) {
            let (shape, kernel) = ([2, image[0], image[1], channels], Shape::from_slice(&kernel));
            let padding = Padding::Explicit(pads[..].into());
            let window = Window { strides: strides[..].into(), dilations: dilations[..].into(), padding, rounds_up, serves_1d: false };
            let Ok(axes) = window.place(&shape, &kernel) else { return Ok(()) };
            let levels: Vec<u8> = (0..shape.iter().product()).map(|i: usize| (i * i % 251) as u8).collect();
            let floats = Tensor::new(&shape, levels.iter().map(|&level| f32::from(level)).collect()).unwrap();
            let len = 2 * axes[0].output * axes[1].output * channels;
            let windows: Vec<_> = (0..len).map(|at| under(&levels, axes, channels, at)).collect();
            let maxima: Option<Vec<u8>> = windows.iter().map(|(values, _)| values.iter().copied().max()).collect();
            let averages: Option<Vec<f32>> = windows.iter().map(|(values, padded)| {
                let size = if counts_padding { *padded } else { values.len() };
                (size > 0).then(|| values.iter().map(|&value| f32::from(value)).sum::<f32>() / size as f32)
            }).collect();

            let max = MaxPool { kernel: kernel.clone(), window: window.clone() };
            let average = AveragePool { kernel, window, counts_padding, counts_overhang: false };
            for cx in Context::all() {
                let y = evaluate_one(cx, &max, &[TensorView::new(&shape, &levels).unwrap()]).ok();
                prop_assert_eq!(y.as_ref().map(Tensor::as_bytes), maxima.as_deref());
                let y = evaluate_one(cx, &average, &[floats.view()]).ok();
                prop_assert_eq!(y.as_ref().map(|y| y.as_slice::<f32>().unwrap()), averages.as_deref());
            }
        }
    }
}
