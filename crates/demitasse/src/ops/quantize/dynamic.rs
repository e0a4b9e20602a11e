//! Choosing a tensor's scale and zero point from its own range.

use demitasse_kernels::Isa;

use crate::context::Context;
use crate::error::Result;
use crate::ops::{Hoisted, List, Operand, Operator, exactly};
use crate::tensor::{DType, Shape, Tensor, TensorType, TensorView, TensorViewMut};

/// Outputs: the scale and the uint8 zero point that span zero and all of the input, apart from NaN.
#[derive(Debug)]
pub(crate) struct DynamicRange;

impl Operator for DynamicRange {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        x.require_dtype("the input", &[DType::F32])?;
        Ok([DType::F32, DType::U8].map(|dtype| TensorType::new(dtype, &[])).into_iter().collect())
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        const TOP: f32 = u8::MAX as f32;

        let (least, most) = extremes(cx.isa, inputs[0].values());
        let scale = if most == least { 1.0 } else { (most - least) / TOP };
        outputs[0].values()[0] = scale;
        outputs[1].values()[0] = (-least / scale).round_ties_even() as u8;
        Ok(())
    }

    fn before_transpose(&self, _: &[usize], _: &[Option<&Tensor>]) -> Option<Hoisted> {
        Some(Hoisted { op: None, listed: None, axes: Shape::new() })
    }
}

fn extremes(isa: Isa, values: &[f32]) -> (f32, f32) {
    const LANES: usize = 32;

    let lesser = |a: f32, &b: &f32| if b < a { b } else { a };
    let greater = |a: f32, &b: &f32| if b > a { b } else { a };
    let (blocks, tail) = values.as_chunks::<LANES>();
    let (least, most) = isa.vectorize(
        #[inline(always)]
        || {
            let (mut least, mut most) = ([0.0; LANES], [0.0; LANES]);
            for block in blocks {
                for (lane, value) in block.iter().enumerate() {
                    (least[lane], most[lane]) =
                        (lesser(least[lane], value), greater(most[lane], value));
                }
            }
            (least, most)
        },
    );
    (least.iter().chain(tail).fold(0.0, lesser), most.iter().chain(tail).fold(0.0, greater))
}
