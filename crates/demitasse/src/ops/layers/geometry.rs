//! How a layer's weights meet its input, and how its convolution is spread over threads.

use std::sync::atomic::{AtomicBool, Ordering};

use demitasse_kernels::{ActivationsMut, Axis, Convolution, FilterShape};

use super::{Padding, Window};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, Shape, TensorViewMut};

/// The most padded input values that one row of the output may read beyond its input's own size.
/// Huge pads with strides to match would otherwise take any amount of memory for a tiny result.
const MAX_BORDER: usize = 1 << 26;

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a layer has one")]
pub(crate) enum Geometry {
    /// A product with each row along the input's last axis.
    Dense,
    /// A convolution with a kernel of `rank` axes, over an image that is padded with `pad`.
    Sliding { window: Window, rank: usize, pad: f32 },
}

impl Geometry {
    /// The value that some window may read outside the image, if any may.
    pub(crate) fn pad(&self) -> Option<f32> {
        match self {
            Self::Sliding { window, pad, .. } => window.may_pad().then_some(*pad),
            Self::Dense => None,
        }
    }

    /// The same result from an image that lacks the zeros `added` before and after each of its axes.
    pub(super) fn absorbing(&self, added: &[[usize; 2]]) -> Option<Self> {
        let (Self::Sliding { window, rank, pad: 0.0 }, [[0, 0], spatial @ .., [0, 0]]) =
            (self, added)
        else {
            return None;
        };
        let Padding::Explicit(own) = &window.padding else { return None };
        let sides = (0..2).flat_map(|side| spatial.iter().map(move |added| added[side]));
        let pads = sides.enumerate().map(|(index, added)| added + own.get(index).unwrap_or(&0));
        let window = Window { padding: Padding::Explicit(pads.collect()), ..window.clone() };
        window.check(&[1, 1][..*rank]).ok()?;
        Some(Self::Sliding { window, rank: *rank, pad: 0.0 })
    }

    /// The kernel's axes, and the output's shape.
    pub(crate) fn place(
        &self,
        input: &[usize],
        filters: FilterShape,
    ) -> Result<([Axis; 2], Shape)> {
        let Some((&channels, outer)) = input.split_last() else {
            bail!(Value, "the input is a scalar, but must have an axis of channels");
        };
        let needed = filters.channels * filters.groups;
        ensure!(
            channels == needed,
            Value,
            "the input has {channels} channels, but the weights take {needed}"
        );
        match self {
            Self::Dense => {
                let axes = [outer.iter().product(), 1].map(Axis::pointwise);
                Ok((axes, outer.iter().copied().chain([filters.filters]).collect()))
            }
            Self::Sliding { window, rank, .. } => {
                let axes @ [height, width] = window.place(input, &filters.kernel[2 - rank..])?;
                let row = [
                    height.span(1).max(height.stride),
                    width.span(width.output.max(1)),
                    channels + 1,
                ];
                let read = row.into_iter().fold(1, usize::saturating_mul);
                let own = height.input * width.input * (channels + 1);
                ensure!(
                    read.saturating_sub(own) <= MAX_BORDER,
                    Memory,
                    "one row of the output spans {read} padded values, but the limit is {MAX_BORDER} more than the image has"
                );
                Ok((axes, Window::output_shape(input, &axes, filters.filters)))
            }
        }
    }
}

/// Computes a convolution's whole output, of floats, integers or levels. Tells whether a NaN was given a level.
pub(super) fn convolve(
    cx: Context,
    conv: Convolution,
    out: &mut TensorViewMut,
) -> Result<AtomicBool> {
    let (len, saw_nan) = (out.shape().iter().product::<usize>(), AtomicBool::new(false));
    if len == 0 {
        return Ok(saw_nan);
    }
    let cx = cx.sized_for(conv.nanos(len / conv.filters.shape().filters));
    let what = if conv.filters.are_codes() {
        "packing the input and the decoded weights"
    } else {
        "the padded input"
    };
    let cx = cx.with_scratch(conv.scratch_bytes(), what)?;
    let out = match out.dtype() {
        DType::F32 => ActivationsMut::Floats(out.values()),
        DType::I32 => ActivationsMut::Integers(out.values()),
        _ => ActivationsMut::Levels(out.values()),
    };
    cx.for_each(conv.shares(cx.threads, 0, out), |share| {
        if cx.polling(|poll| conv.run_until(share, poll)) {
            saw_nan.store(true, Ordering::Relaxed);
        }
    });
    Ok(saw_nan)
}
