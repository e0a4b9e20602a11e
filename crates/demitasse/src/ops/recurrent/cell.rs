//! What a kind of recurrent layer supplies, and what it gets for one step.

use std::fmt::Debug;

use demitasse_kernels::Poll;

use crate::context::Context;
use crate::error::Result;
use crate::ops::Operand;
use crate::ops::layers::Packed;
use crate::tensor::TensorView;

/// How many buffers a step may use as it likes.
pub(super) const SPARES: usize = 4;

pub(crate) trait Cell: Debug + Send + Sync + 'static {
    fn name(&self) -> &'static str;

    fn gates(&self) -> usize;

    /// How many vectors pass from a step to the next. The first is the hidden state.
    fn states(&self) -> usize {
        1
    }

    /// Checks the types of the inputs that only this cell has, for so many `units`.
    fn check_types(&self, _parameters: &[Operand], _units: usize) -> Result<()> {
        Ok(())
    }

    /// Checks their values, before anything is written.
    fn check_values(&self, _parameters: &[TensorView]) -> Result<()> {
        Ok(())
    }

    /// Updates the `states`, which follow one another. A state or a spare is `[sequences, units]`.
    fn advance(&self, step: &TimeStep, states: &mut [f32], spares: [&mut [f32]; SPARES]);
}

/// One time step of some sequences, on one thread.
pub(crate) struct TimeStep<'a> {
    pub(super) cx: Context<'a>,
    pub(super) poll: &'a Poll<'a>,
    pub(super) units: usize,
    /// The products with the input, as `[gates, sequences, units]`.
    pub(super) projected: &'a [f32],
    /// For each gate, the weights of the hidden state.
    pub(super) weights: &'a [Packed],
    /// `[gates, units]`, or empty.
    pub(super) bias: &'a [f32],
    pub(super) parameters: &'a [TensorView<'a>],
}

impl TimeStep<'_> {
    /// A gate's input: both of its products, and then its bias.
    pub(super) fn sum(&self, gate: usize, hidden: &[f32], out: &mut [f32]) {
        self.multiply(gate, hidden, out);
        self.add_projected(gate, out);
        self.add_bias(gate, out);
    }

    pub(super) fn multiply(&self, gate: usize, hidden: &[f32], out: &mut [f32]) {
        self.weights[gate].multiply(hidden, out, self.poll);
    }

    pub(super) fn add_projected(&self, gate: usize, out: &mut [f32]) {
        update(out, &self.projected[gate * out.len()..], |sum, term| sum + term);
    }

    pub(super) fn add_bias(&self, gate: usize, out: &mut [f32]) {
        let bias = self.bias.get(gate * self.units..).unwrap_or_default();
        out.chunks_mut(self.units).for_each(|row| update(row, bias, |sum, term| sum + term));
    }
}

/// Combines each of `values` with the element of `others` at its place.
pub(super) fn update(values: &mut [f32], others: &[f32], combine: impl Fn(f32, f32) -> f32) {
    values.iter_mut().zip(others).for_each(|(value, &other)| *value = combine(*value, other));
}
