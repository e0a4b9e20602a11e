//! What a kind of recurrent layer supplies, and what it gets for one step.

use std::fmt::Debug;

use demitasse_kernels::Isa;

use super::product::Product;
use crate::context::Context;
use crate::error::Result;
use crate::ops::Operand;
use crate::ops::levels::Grid;
use crate::tensor::TensorView;

/// How many buffers a step may use as it likes.
pub(super) const SPARES: usize = 4;

/// The cells with ONNX's default activations, no clip, no peepholes and no coupled gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PlainCell {
    Rnn,
    Gru { resets_product: bool },
    Lstm,
}

pub(crate) trait Cell: Debug + Send + Sync + 'static {
    fn name(&self) -> &'static str;

    fn gates(&self) -> usize;

    /// How many of the gates, from the first, multiply the hidden state as the last step left it. They
    /// share one product. Any further gate has [its own](TimeStep::multiply_late).
    fn early_gates(&self) -> usize {
        self.gates()
    }

    /// Which plain cell it is, as long as it gets no parameters.
    fn as_plain(&self) -> Option<PlainCell> {
        None
    }

    /// A grid with one step that holds every hidden state that it makes, if the known parameters show one.
    fn hidden_grid(&self, _isa: Isa, _parameters: &[Option<TensorView>]) -> Option<Grid> {
        None
    }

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
    fn advance(
        &self,
        step: &TimeStep,
        states: &mut [f32],
        spares: [&mut [f32]; SPARES],
    ) -> Result<()>;
}

/// One time step of some sequences.
pub(crate) struct TimeStep<'a> {
    pub(super) cx: Context<'a>,
    pub(super) units: usize,
    /// For each sequence, the products with the input, as `[gates, units]`.
    pub(super) projected: &'a [&'a [f32]],
    /// The products with the hidden state, as `[sequences, early gates, units]`.
    pub(super) products: &'a [f32],
    pub(super) late_product: Option<&'a Product>,
    /// `[gates, units]`.
    pub(super) bias: &'a [f32],
    pub(super) parameters: &'a [TensorView<'a>],
}

impl TimeStep<'_> {
    /// An early gate's input: both of its products, and then its bias.
    pub(super) fn sum(&self, gate: usize, out: &mut [f32]) {
        self.combine(gate, gate, out, |_, product, projected, bias| product + projected + bias);
    }

    /// The same for the gate after the early ones, which multiplies `input`.
    pub(super) fn multiply_late(&self, gate: usize, input: &[f32], out: &mut [f32]) -> Result<()> {
        self.late_product.expect("the cell has a late gate").multiply(self.cx, input, None, out)?;
        self.combine(gate, 0, out, |product, _, projected, bias| product + projected + bias);
        Ok(())
    }

    /// Updates each of `values` by a `formula` of itself, the product of the `early` gate with the state,
    /// and the product of `gate` with the input, and its bias.
    pub(super) fn combine(
        &self,
        gate: usize,
        early: usize,
        values: &mut [f32],
        formula: impl Fn(f32, f32, f32, f32) -> f32,
    ) {
        let (units, stride) = (self.units, self.products.len() / self.projected.len());
        let bias = &self.bias[gate * units..][..units];
        self.cx.isa.vectorize_narrow(
            #[inline(always)]
            || {
                for (row, projected) in self.projected.iter().enumerate() {
                    let values = &mut values[row * units..][..units];
                    let products = &self.products[row * stride + early * units..][..units];
                    let terms = products.iter().zip(&projected[gate * units..][..units]).zip(bias);
                    for (value, ((&product, &projected), &bias)) in values.iter_mut().zip(terms) {
                        *value = formula(*value, product, projected, bias);
                    }
                }
            },
        );
    }
}

/// Combines each of `values` with the element of `others` at its place.
pub(super) fn update(values: &mut [f32], others: &[f32], combine: impl Fn(f32, f32) -> f32) {
    values.iter_mut().zip(others).for_each(|(value, &other)| *value = combine(*value, other));
}
