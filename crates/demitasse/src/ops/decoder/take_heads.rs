//! From a projection to the heads that attention reads, in one pass.

use super::columns::Columns;
use super::rotary::{Angles, Pairs};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::normalize::rms_norm;
use crate::ops::{List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Copies heads out of each row of a matrix, and may normalize and then rotate each. To rotate, it also
/// takes cosines and sines with a row for each of its own.
#[derive(Debug)]
pub(crate) struct TakeHeads {
    /// The first head.
    pub head: Columns,
    pub count: usize,
    /// From the start of one head to that of the next.
    pub stride: usize,
    pub norm: Option<HeadNorm>,
    pub pairing: Option<Pairs>,
}

/// An RMS norm, whose gain all heads share.
#[derive(Debug)]
pub(crate) struct HeadNorm {
    pub gain: Vec<f32>,
    pub epsilon: f32,
}

impl TakeHeads {
    fn head(&self, index: usize) -> Columns {
        Columns { first: self.head.first + index * self.stride, ..self.head }
    }
}

impl Operator for TakeHeads {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let rows = self.head(self.count - 1).check("the projection", inputs[0])?;
        if self.pairing.is_some() {
            let [_, cos, sin] = exactly(inputs)?;
            Angles::check([cos, sin], 2, self.head.len)?;
            let known = cos.shape[0];
            ensure!(known == rows, Value, "there are {rows} tokens, but angles for {known}");
        }
        single(TensorType::new(DType::F32, &[rows, self.count * self.head.len]))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (out, width) = (outputs[0].values::<f32>(), self.head.len);
        let angles = self.pairing.map(|pairing| Angles::new([inputs[1], inputs[2]], pairing));
        cx.sized_for(out.len() / 2).for_each_share(out, self.count * width, |first, out| {
            cx.isa.vectorize_narrow(
                #[inline(always)]
                || {
                    for (row, out) in (first..).zip(out.chunks_mut(self.count * width)) {
                        for (index, out) in out.chunks_mut(width).enumerate() {
                            let head = self.head(index).of(inputs[0], row);
                            match &self.norm {
                                Some(norm) => rms_norm(head, norm.epsilon, Some(&norm.gain), out),
                                None => out.copy_from_slice(head),
                            }
                            if let Some(angles) = angles {
                                angles.rotate(row, None, out);
                            }
                        }
                    }
                },
            );
        });
        Ok(())
    }
}
