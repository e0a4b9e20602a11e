//! The first half of a 3-D convolution. The planes under a window become the channels of one image,
//! so the second half is a 2-D convolution, which takes each sum whole.

use demitasse_kernels::Axis;

use super::{Conv, Window};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::shape::integers;
use crate::ops::{List, Operand, Operator, Role, exactly, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

/// How many planes of zeros a 3-D convolution adds before and after its input.
/// Inputs: that input's shape, and the weights'.
#[derive(Debug)]
pub(crate) struct DepthPads(pub Conv);

impl DepthPads {
    /// Also checks that the input and the weights fit each other.
    pub(crate) fn find(&self, x: &[usize], weight_sizes: Operand) -> Result<[usize; 2]> {
        let [_, kernel @ .., in_group] = weights_shape(weight_sizes)?;
        let [depth, ..] = self.0.window.place_up_to::<3>(x, &kernel)?;
        let (channels, groups) = (x[4], self.0.groups);
        ensure!(
            groups > 0 && in_group.checked_mul(groups) == Some(channels),
            Value,
            "the input has {channels} channels, but the weights take {groups} groups of {in_group}"
        );
        Ok([depth.pad_before, depth.pad_after])
    }
}

impl Operator for DepthPads {
    fn infer(&self, _: &[Operand]) -> Result<List<TensorType>> {
        single(TensorType::new(DType::I64, &[2]))
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let pads = self.find(&sizes(inputs[0].into())?, inputs[1].into())?;
        outputs[0].values().copy_from_slice(&pads.map(|pad| pad as i64));
        Ok(())
    }
}

fn sizes(shape: Operand) -> Result<Shape> {
    Ok(integers(shape, "a shape")?.iter().map(|&size| size as usize).collect())
}

fn weights_shape(weight_sizes: Operand) -> Result<[usize; 5]> {
    match sizes(weight_sizes)?[..].try_into() {
        Ok(shape) => Ok(shape),
        Err(_) => {
            let rank = weight_sizes.len();
            bail!(Value, "the weights have rank {rank}, but those of a 3-D convolution have rank 5")
        }
    }
}

/// Inputs: a volume `[batch, depth, height, width, channels]` whose depth is already padded, and the
/// weights' shape. The result has a plane for each position of the window along the depth, with
/// the channels `[groups, taps, channels / groups]`.
#[derive(Debug)]
pub(crate) struct StackDepth {
    pub stride: usize,
    pub dilation: usize,
    /// It divides the channels, as [`DepthPads::find`] has checked.
    pub groups: usize,
}

impl StackDepth {
    /// How the window slides along the depth, and the result's shape.
    fn place(&self, inputs: &[Operand]) -> Result<(Axis, Shape)> {
        let [x, weight_sizes] = exactly(inputs)?;
        let [batch, depth, height, width, channels] = x.dims("the input")?;
        let taps = weights_shape(weight_sizes)?[1];
        let window = Window {
            strides: Shape::from_elem(self.stride, 1),
            dilations: Shape::from_elem(self.dilation, 1),
            ..Window::default()
        };
        let [axis] = window.place_up_to(&[batch, depth, channels], &[taps])?;
        // There are no more taps than planes, so this product is within the input's size.
        Ok((axis, [batch, axis.output, height, width, taps * channels][..].into()))
    }
}

impl Operator for StackDepth {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (_, shape) = self.place(inputs)?;
        single(inputs[0].with_shape(&shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, (depth, shape)) = (inputs[0], self.place(&[inputs[0].into(), inputs[1].into()])?);
        let (pixels, pixel_bytes) = (shape[2] * shape[3], x.shape()[4] * x.dtype().size());
        let (cell_bytes, stack_bytes) = (pixel_bytes / self.groups, depth.kernel * pixel_bytes);
        let out = outputs[0].as_bytes_mut();
        cx.sized_for(out.len() / 4).for_each_share(out, stack_bytes, |first, share| {
            for (position, stack) in (first..).zip(share.chunks_mut(stack_bytes)) {
                let (plane, pixel) = (position / pixels, position % pixels);
                let (image, z) = (plane / depth.output, plane % depth.output);
                for tap in 0..depth.kernel {
                    let source = (image * depth.input + depth.element(z, tap)) * pixels + pixel;
                    let cells = x.as_bytes()[source * pixel_bytes..].chunks(cell_bytes);
                    for (group, cell) in stack.chunks_mut(depth.kernel * cell_bytes).zip(cells) {
                        group[tap * cell_bytes..][..cell_bytes].copy_from_slice(cell);
                    }
                }
            }
        });
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }
}
