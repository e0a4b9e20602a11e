//! The angles by which a run's tokens turn, at their place in the sequence.

use crate::context::Context;
use crate::error::Result;
use crate::ops::state::{NodeStates, Stateful, refuse_stateless_run};
use crate::ops::{List, Operand, Operator, Role, exactly};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Takes a vector with an element for each token, and gives cosines and sines, `[tokens, pairs]`. No table
/// is kept, since a context may have hundreds of thousands of positions.
#[derive(Debug)]
pub(crate) struct RotaryAngles {
    /// How far each pair turns from one position to the next.
    pub frequencies: Vec<f64>,
    /// What both outputs are multiplied by.
    pub magnitude: f64,
}

impl Operator for RotaryAngles {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [tokens] = exactly(inputs)?;
        let table = TensorType::new(DType::F32, &[tokens.len(), self.frequencies.len()]);
        Ok(smallvec::smallvec![table.clone(), table])
    }

    fn run(&self, _: Context, _: &[TensorView], _: &mut [TensorViewMut]) -> Result<()> {
        refuse_stateless_run()
    }

    fn role(&self) -> Role<'_> {
        Role::Stateful(self)
    }
}

impl Stateful for RotaryAngles {
    fn advance(
        &self,
        _: Context,
        states: &mut NodeStates,
        _: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let [cos, sin] = outputs else { unreachable!("`infer` names two outputs") };
        let angles = (states.len..)
            .flat_map(|position| self.frequencies.iter().map(move |step| position as f64 * step));
        for ((cos, sin), angle) in cos.values().iter_mut().zip(sin.values()).zip(angles) {
            let (sine, cosine) = libm::sincos(angle);
            [*cos, *sin] = [cosine, sine].map(|value| (value * self.magnitude) as f32);
        }
        Ok(())
    }
}
