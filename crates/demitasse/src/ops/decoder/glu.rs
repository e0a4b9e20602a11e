//! Gated linear units.

use super::columns::Columns;
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{List, Operand, Operator, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// The function that a gate passes through.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Gate {
    Silu,
    /// In its form with `tanh`.
    Gelu,
    Sigmoid,
    SquaredRelu,
}

/// `function(gates) * values`, on some columns of two matrices, which may be one.
#[derive(Debug)]
pub(crate) struct Glu {
    pub function: Gate,
    pub gates: Columns,
    pub values: Columns,
}

impl Operator for Glu {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [gates, values] = exactly(inputs)?;
        let gates = [self.gates.check("the gate", gates)?, self.gates.len];
        let values = [self.values.check("the gated matrix", values)?, self.values.len];
        ensure!(gates == values, Value, "the gate has shape {gates:?}, but must have {values:?}");
        single(TensorType::new(DType::F32, &values))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (out, isa) = (outputs[0].values::<f32>(), cx.isa);
        cx.sized_for(out.len()).for_each_share(out, self.values.len, |first, out| {
            for (row, out) in (first..).zip(out.chunks_mut(self.values.len)) {
                let (gates, values) =
                    (self.gates.of(inputs[0], row), self.values.of(inputs[1], row));
                match self.function {
                    Gate::Silu => demitasse_kernels::swish(isa, gates, out),
                    Gate::Gelu => demitasse_kernels::gelu_tanh(isa, gates, out),
                    Gate::Sigmoid => demitasse_kernels::sigmoid(isa, gates, out),
                    Gate::SquaredRelu => demitasse_kernels::map1(isa, gates, out, |gate: f32| {
                        if gate < 0.0 { 0.0 } else { gate * gate }
                    }),
                }
                isa.vectorize(
                    #[inline(always)]
                    || out.iter_mut().zip(values).for_each(|(out, value)| *out *= value),
                );
            }
        });
        Ok(())
    }
}
