//! The cells that ONNX defines, with their gates in its order.

use std::sync::Arc;

use super::cell::{Cell, PlainCell, SPARES, TimeStep, update};
use crate::error::{Result, ensure};
use crate::ops::Operand;
use crate::ops::elementwise::{Function, clamp, map_floats};
use crate::tensor::DType;

/// What a gate applies to its sum.
#[derive(Clone, Debug)]
pub(crate) struct Activation {
    /// From float32 to float32, and not partial.
    pub function: Arc<dyn Function>,
    /// The largest magnitude that the sum is clipped to first, if any.
    pub clip: Option<f32>,
    /// Whether it is ONNX's default in its place, without a clip.
    pub is_default: bool,
}

impl Activation {
    fn apply(&self, step: &TimeStep, sums: &mut [f32], out: &mut [f32]) {
        if let Some(limit) = self.clip {
            sums.iter_mut().for_each(|sum| *sum = clamp(*sum, -limit, limit));
        }
        map_floats(step.cx.isa, &*self.function, sums, out);
    }
}

/// One gate, whose result is the state.
#[derive(Debug)]
pub(crate) struct Rnn(pub Activation);

impl Cell for Rnn {
    fn name(&self) -> &'static str {
        "RNN"
    }

    fn gates(&self) -> usize {
        1
    }

    fn as_plain(&self) -> Option<PlainCell> {
        self.0.is_default.then_some(PlainCell::Rnn)
    }

    fn advance(
        &self,
        step: &TimeStep,
        hidden: &mut [f32],
        [sums, ..]: [&mut [f32]; SPARES],
    ) -> Result<()> {
        step.sum(0, sums);
        self.0.apply(step, sums, hidden);
        Ok(())
    }
}

/// The gates are update, reset and candidate.
#[derive(Debug)]
pub(crate) struct Gru {
    pub gate: Activation,
    pub candidate: Activation,
    /// Whether the reset gate scales the state's product and bias, as in PyTorch, and not the state.
    pub resets_product: bool,
}

impl Cell for Gru {
    fn name(&self) -> &'static str {
        "GRU"
    }

    fn gates(&self) -> usize {
        3
    }

    fn early_gates(&self) -> usize {
        if self.resets_product { 3 } else { 2 }
    }

    fn as_plain(&self) -> Option<PlainCell> {
        let is_plain = self.gate.is_default && self.candidate.is_default;
        is_plain.then_some(PlainCell::Gru { resets_product: self.resets_product })
    }

    fn advance(
        &self,
        step: &TimeStep,
        hidden: &mut [f32],
        spares: [&mut [f32]; SPARES],
    ) -> Result<()> {
        let [sums, kept, reset, candidate] = spares;
        for (gate, out) in [&mut *kept, &mut *reset].into_iter().enumerate() {
            step.sum(gate, sums);
            self.gate.apply(step, sums, out);
        }
        if self.resets_product {
            step.combine(2, 2, reset, |reset, product, projected, bias| {
                (product + bias) * reset + projected
            });
            self.candidate.apply(step, reset, candidate);
        } else {
            update(reset, hidden, |reset, hidden| reset * hidden);
            step.multiply_late(2, reset, sums)?;
            self.candidate.apply(step, sums, candidate);
        }
        for ((hidden, kept), candidate) in hidden.iter_mut().zip(&*kept).zip(&*candidate) {
            *hidden = (1.0 - kept) * candidate + kept * *hidden;
        }
        Ok(())
    }
}

/// The gates are input, output, forget and candidate. It may have one parameter: the peephole
/// weights of the first three, by which they see the cell state.
#[derive(Debug)]
pub(crate) struct Lstm {
    pub gate: Activation,
    pub candidate: Activation,
    /// Of the cell state, on its way out. ONNX Runtime does not clip that.
    pub output: Activation,
    /// Whether the forget gate is 1 less the input gate.
    pub is_coupled: bool,
}

impl Cell for Lstm {
    fn name(&self) -> &'static str {
        "LSTM"
    }

    fn gates(&self) -> usize {
        4
    }

    fn states(&self) -> usize {
        2
    }

    fn as_plain(&self) -> Option<PlainCell> {
        let are_default =
            self.gate.is_default && self.candidate.is_default && self.output.is_default;
        (are_default && !self.is_coupled).then_some(PlainCell::Lstm)
    }

    fn check_types(&self, parameters: &[Operand], units: usize) -> Result<()> {
        let Some(peepholes) = parameters.first() else { return Ok(()) };
        peepholes.require_dtype("the tensor of peephole weights", &[DType::F32])?;
        let (given, needed) = (peepholes.shape, [3 * units]);
        ensure!(
            given == needed,
            Value,
            "a direction's peephole weights have shape {given:?}, but must have {needed:?}"
        );
        Ok(())
    }

    fn advance(
        &self,
        step: &TimeStep,
        states: &mut [f32],
        spares: [&mut [f32]; SPARES],
    ) -> Result<()> {
        let [sums, input, other, _] = spares;
        let (hidden, cell) = states.split_at_mut(sums.len());
        let open = |gate: usize, cell: &[f32], sums: &mut [f32], out: &mut [f32]| {
            step.sum(gate, sums);
            if let Some(peepholes) = step.parameters.first() {
                let weights = peepholes.values::<f32>()[gate * step.units..][..step.units].iter();
                for ((sum, cell), weight) in sums.iter_mut().zip(cell).zip(weights.cycle()) {
                    *sum += weight * cell;
                }
            }
            self.gate.apply(step, sums, out);
        };

        open(0, cell, sums, input);
        if self.is_coupled {
            update(cell, input, |cell, input| cell * (1.0 - input));
        } else {
            open(2, cell, sums, other);
            update(cell, other, |cell, forget| cell * forget);
        }
        step.sum(3, sums);
        self.candidate.apply(step, sums, other);
        update(other, input, |candidate, input| candidate * input);
        update(cell, other, |kept, added| kept + added);

        open(1, cell, sums, other);
        map_floats(step.cx.isa, &*self.output.function, cell, hidden);
        update(hidden, other, |value, output| value * output);
        Ok(())
    }
}
