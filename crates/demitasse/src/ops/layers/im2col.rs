//! Gathering each window into a row. Followed by a constant matrix, it becomes a `Layer` instead.

use super::Window;
use crate::context::Context;
use crate::error::{Result, bail};
use crate::ops::{Kind, List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Turns `[batch, height, width, channels]` into `[batch, rows, columns, taps * channels]`.
#[derive(Debug)]
pub(crate) struct Im2Col {
    pub window: Window,
    pub kernel: [usize; 2],
    pub pad: f32,
}

impl Im2Col {
    /// The pixels in a window, if they can be counted.
    pub(crate) fn taps(&self) -> Option<usize> {
        self.kernel[0].checked_mul(self.kernel[1])
    }
}

impl Operator for Im2Col {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        x.require_dtype("the input", &[DType::F32])?;
        let [.., channels] = x.dims::<4>("the input")?;
        let axes = self.window.place(x.shape, &self.kernel)?;
        let Some(row) = channels.checked_mul(self.kernel[0] * self.kernel[1]) else {
            bail!(
                Memory,
                "a {:?} window of {channels} channels is too large to address",
                self.kernel
            );
        };
        single(x.with_shape(&Window::output_shape(x.shape, &axes, row)))
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, channels) = (inputs[0].values::<f32>(), inputs[0].shape()[3]);
        let [height, width] = self.window.place(inputs[0].shape(), &self.kernel)?;
        let out = outputs[0].values::<f32>();
        out.fill(self.pad);
        for (pixel, row) in
            out.chunks_mut((height.kernel * width.kernel * channels).max(1)).enumerate()
        {
            let (line, column) = (pixel / width.output, pixel % width.output);
            let (image, line) = (line / height.output, line % height.output);
            for i in height.taps_inside(line) {
                for j in width.taps_inside(column) {
                    let from = (image * height.input + height.element(line, i)) * width.input
                        + width.element(column, j);
                    row[(i * width.kernel + j) * channels..][..channels]
                        .copy_from_slice(&x[from * channels..][..channels]);
                }
            }
        }
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Im2Col(self)
    }
}
