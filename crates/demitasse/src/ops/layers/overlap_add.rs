//! The second half of a transposed convolution. The first is a pointwise one, which turns each pixel
//! into a patch, so the products run on the usual kernels and none is spent on an inserted zero.

use super::window::settings;
use super::{Padding, Window};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::shape::{PixelBlock, integers};
use crate::ops::{Kind, List, Operand, Operator, SampleRule, exactly, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

/// Leaves room to add a kernel and padding without overflow.
const MAX_SIZE: usize = usize::MAX / 4;

/// Lays the patches a stride apart, and sums them where they overlap. Padding crops the result.
///
/// Inputs: an image whose channels are `[groups, kernel.., filters / groups]`, and the kernel's sizes.
#[derive(Debug)]
pub(crate) struct OverlapAdd {
    pub window: Window,
    pub groups: usize,
    /// Positions to add at the far end of each axis. Empty for none.
    pub output_padding: Shape,
    /// The size of each spatial axis of the result, which then sets the padding. Empty if not given.
    pub output_sizes: Shape,
}

/// Along one axis, tap `t` of pixel `p` lands on `p * stride + t * dilation - cropped`.
#[derive(Clone, Copy)]
struct Spread {
    input: usize,
    output: usize,
    kernel: usize,
    stride: usize,
    dilation: usize,
    cropped: usize,
}

impl Spread {
    const NONE: Self = Self { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, cropped: 0 };

    /// Adds one row of taps of a row of `patches` to `out`, which has the positions from `start` on.
    #[inline(always)]
    fn add_row(
        self,
        patches: &[f32],
        [taps, filters, in_group]: [usize; 3],
        (start, out): (usize, &mut [f32]),
    ) {
        let wanted = start + self.cropped..start + self.cropped + out.len() / filters;
        let first =
            wanted.start.saturating_sub((self.kernel - 1) * self.dilation).div_ceil(self.stride);
        // Going backwards gives each position its terms in the order of their taps.
        for pixel in (first..self.input.min(wanted.end.div_ceil(self.stride))).rev() {
            for tap in 0..self.kernel {
                let at = pixel * self.stride + tap * self.dilation;
                if !wanted.contains(&at) {
                    continue;
                }
                let (mut from, mut to) =
                    (pixel * taps * filters + tap * in_group, (at - wanted.start) * filters);
                let end = to + filters;
                while to < end {
                    let terms = &patches[from..][..in_group];
                    out[to..][..in_group]
                        .iter_mut()
                        .zip(terms)
                        .for_each(|(sum, term)| *sum += term);
                    (from, to) = (from + taps * in_group, to + in_group);
                }
            }
        }
    }

    /// Each pixel that reaches `position`, with its tap.
    fn sources(self, position: usize) -> impl Iterator<Item = (usize, usize)> {
        let at = position + self.cropped;
        let first_tap = at.saturating_sub((self.input - 1) * self.stride).div_ceil(self.dilation);
        (first_tap..self.kernel.min(at / self.dilation + 1)).filter_map(move |tap| {
            let start = at - tap * self.dilation;
            start.is_multiple_of(self.stride).then_some((start / self.stride, tap))
        })
    }
}

impl OverlapAdd {
    /// The block that each patch fills, if patches only lie side by side, in an image of any size.
    pub(crate) fn as_blocks(&self, inputs: &[Operand]) -> Option<PixelBlock> {
        let ([_, height, width], shape) = self.place(inputs).ok()?;
        let side = height.kernel;
        let is_tiled = |axis: Spread| {
            [axis.kernel, axis.stride, axis.dilation, axis.cropped, axis.output]
                == [side, side, 1, 0, axis.input * side]
        };
        let is_plain = shape.len() == 4
            && side <= PixelBlock::MAX_SIDE
            && self.groups == 1
            && self.output_sizes.is_empty();
        (is_plain && is_tiled(height) && is_tiled(width))
            .then_some(PixelBlock { side, channel_major: false })
    }

    /// The depth, the height and the width, of which an image may have only the last, and the result's shape.
    fn place(&self, inputs: &[Operand]) -> Result<([Spread; 3], Shape)> {
        let [patches, kernel] = exactly(inputs)?;
        let kernel: Shape = integers(kernel, "the kernel")?.iter().map(|&k| k as usize).collect();
        let (rank, given) = (kernel.len(), &self.output_sizes);
        ensure!(
            matches!(rank, 1..=3) && patches.rank() == rank + 2,
            Value,
            "the input has rank {} and the kernel is {kernel:?}, but both must be 1-D, 2-D or 3-D alike",
            patches.rank()
        );
        ensure!(
            given.is_empty() || given.len() == rank,
            Value,
            "output_shape is {given:?}, but must have {rank} numbers"
        );
        let kernel = settings("kernel", &kernel, rank, 1)?;
        let strides = settings("strides", &self.window.strides, rank, 1)?;
        let dilations = settings("dilations", &self.window.dilations, rank, 1)?;
        let added = settings("output_padding", &self.output_padding, rank, 0)?;

        let (mut axes, mut shape) = ([Spread::NONE; 3], Shape::from_slice(patches.shape));
        for (index, axis) in axes[3 - rank..].iter_mut().enumerate() {
            let (input, kernel, stride, dilation) =
                (shape[1 + index], kernel[index], strides[index], dilations[index]);
            let Some(scaled @ 1..) = input.checked_mul(stride).filter(|&size| size <= MAX_SIZE)
            else {
                bail!(
                    Value,
                    "spatial axis {index} has size {input}, but times the stride that must be from 1 to {MAX_SIZE}"
                );
            };
            let whole = scaled - stride + (kernel - 1) * dilation + 1 + added[index];
            let centred = |output: usize, odd_goes_first: bool| {
                (output, (whole.saturating_sub(output) + usize::from(odd_goes_first)) / 2)
            };
            let (output, cropped) = match (&self.window.padding, given.get(index)) {
                (&Padding::Same { odd_goes_first }, size) => {
                    centred(*size.unwrap_or(&scaled), odd_goes_first)
                }
                (_, Some(&size)) => centred(size, true),
                (Padding::Explicit(pads) | Padding::RoundingUp(pads), None) => {
                    let pads = settings("pads", pads, 2 * rank, 0)?;
                    let Some(output) = whole.checked_sub(pads[index] + pads[rank + index]) else {
                        bail!(
                            Value,
                            "pads is {pads:?}, but spatial axis {index} has only {whole} positions to crop"
                        );
                    };
                    (output, pads[index])
                }
            };
            *axis = Spread { input, output, kernel, stride, dilation, cropped };
            shape[1 + index] = output;
        }
        shape[rank + 1] /= kernel.iter().product::<usize>();
        Ok((axes, shape))
    }
}

impl Operator for OverlapAdd {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (_, shape) = self.place(inputs)?;
        inputs[0].require_dtype("the input", &[DType::F32])?;
        single(inputs[0].with_shape(&shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let ([depth, height, width], shape) = self.place(&[inputs[0].into(), inputs[1].into()])?;
        let (patches, filters) = (inputs[0].values::<f32>(), shape[shape.len() - 1]);
        let (taps, in_group) = (depth.kernel * height.kernel * width.kernel, filters / self.groups);
        // Each row tries every tap down, though the stride rules most of them out.
        let lines = shape[..shape.len() - 2].iter().product::<usize>();
        let tries = lines.saturating_mul(depth.kernel * height.kernel);
        let cx = cx.sized_for(tries.saturating_add((patches.len() + outputs[0].view().len()) / 4));
        cx.for_each_share(outputs[0].values::<f32>(), filters, |first, mut share| {
            share.fill(0.0);
            for line in first / width.output.. {
                let start = first.saturating_sub(line * width.output);
                let len = share.len().min((width.output - start) * filters);
                let Some(out @ [_, ..]) = share.split_off_mut(..len) else { return };
                let (plane, y) = (line / height.output, line % height.output);
                let (image, z) = (plane / depth.output, plane % depth.output);
                // Rows of the input, and of the kernel, are counted on from one plane to the next.
                let rows = depth.sources(z).flat_map(|(plane, tap)| {
                    let first_row = (image * depth.input + plane) * height.input;
                    height
                        .sources(y)
                        .map(move |(row, i)| (first_row + row, tap * height.kernel + i))
                });
                for (row, i) in rows {
                    let patches = &patches
                        [row * width.input * taps * filters + i * width.kernel * in_group..];
                    cx.isa.vectorize_narrow(
                        #[inline(always)]
                        || width.add_row(patches, [taps, filters, in_group], (start, &mut *out)),
                    );
                }
            }
        });
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::OverlapAdd(self)
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}
