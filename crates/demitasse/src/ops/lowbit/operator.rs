//! [`QConv`] as a node of a graph, whose weights may change from one run to the next.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use demitasse_kernels::Filters;

use super::QConv;
use crate::context::Context;
use crate::error::{Result, bail};
use crate::limits::Memory;
use crate::ops::layers::{Conv, Report};
use crate::ops::{Kind, List, Operand, Operator};
use crate::tensor::{Tensor, TensorType, TensorView, TensorViewMut};

/// Inputs: an image, weights, and optionally a bias. Where the last two are constant, a quantizer
/// and a `Layer` take its place.
#[derive(Debug)]
pub(crate) struct QConvOperator {
    conv: Conv,
    latest: ArcSwapOption<Packed>,
}

#[derive(Debug)]
struct Packed {
    /// A copy of the weights and the bias. Comparing is much quicker than packing.
    parameters: List<Tensor>,
    conv: QConv,
}

impl QConvOperator {
    pub(crate) fn new(conv: Conv) -> Self {
        Self { conv, latest: ArcSwapOption::empty() }
    }

    /// Packs the inputs that follow the image.
    pub(crate) fn pack(&self, memory: &mut Memory, parameters: &[TensorView]) -> Result<QConv> {
        let (_, shape) = self.conv.layout(parameters[0].into())?;
        memory
            .take(Filters::packed_bytes(Context::current()?.isa, shape), "packing the weights")?;
        let mut builder = QConv::builder(parameters[0]).with_conv(self.conv.clone());
        if let Some(&bias) = parameters.get(1) {
            builder = builder.bias(bias);
        }
        builder.build()
    }

    fn packed(&self, mut memory: Memory, parameters: &[TensorView]) -> Result<Arc<Packed>> {
        let is_same = |(kept, given): (&Tensor, &TensorView)| {
            kept.view().tensor_type() == given.tensor_type() && kept.as_bytes() == given.as_bytes()
        };
        if let Some(latest) = self.latest.load_full()
            && latest.parameters.iter().zip(parameters).all(is_same)
        {
            return Ok(latest);
        }
        let packed = Arc::new(Packed {
            conv: self.pack(&mut memory, parameters)?,
            parameters: parameters.iter().map(TensorView::to_tensor).collect::<Result<_>>()?,
        });
        self.latest.store(Some(Arc::clone(&packed)));
        Ok(packed)
    }
}

impl Operator for QConvOperator {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (&[x, weights] | &[x, weights, _]) = inputs else {
            bail!(Value, "the number of inputs is {}, but must be 2 or 3", inputs.len());
        };
        x.dims::<4>("the input")?;
        self.conv.infer(&[x, weights])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        self.packed(cx.memory, &inputs[1..])?.conv.convolve(cx, inputs[0], outputs)
    }

    fn name(&self) -> &'static str {
        "QConv"
    }

    fn kind(&self) -> Kind<'_> {
        Kind::QConv(self)
    }

    fn report(&self, mut memory: Memory, inputs: &[Option<&TensorType>]) -> Option<Report> {
        let weights =
            Tensor::zeros_within(&mut memory, inputs[1]?.dtype, &inputs[1]?.shape).ok()?;
        self.pack(&mut memory, &[weights.view()]).ok()?.into_parts().1.report(memory, inputs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::layers::Window;

    #[test]
    fn weights_are_packed_again_only_when_they_change() {
        let op = QConvOperator::new(Conv { window: Window::default(), groups: 1 });
        let pack = |weight: f32, bias: f32| {
            let weights = Tensor::new(&[1, 1, 1, 1], vec![weight]).unwrap();
            op.packed(Memory::UNLIMITED, &[weights.view(), Tensor::vector(vec![bias]).view()])
                .unwrap()
        };
        let packings = [pack(1.0, 0.0), pack(1.0, 0.0), pack(-1.0, 0.0), pack(-1.0, 2.0)];
        let are_shared = packings.windows(2).map(|pair| Arc::ptr_eq(&pair[0], &pair[1]));
        assert!(are_shared.eq([true, false, false]));
    }
}
