//! Where a run's tokens are in their sequence.

use crate::context::Context;
use crate::error::Result;
use crate::ops::state::{NodeStates, Stateful, refuse_stateless_run};
use crate::ops::{List, Operand, Operator, Role, exactly, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut};

/// Takes no input, and gives the position of the run's first token, as an int64 vector of one element.
#[derive(Debug)]
pub(crate) struct Position;

impl Operator for Position {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [] = exactly(inputs)?;
        single(TensorType::new(DType::I64, &[1]))
    }

    fn run(&self, _: Context, _: &[TensorView], _: &mut [TensorViewMut]) -> Result<()> {
        refuse_stateless_run()
    }

    fn role(&self) -> Role<'_> {
        Role::Stateful(self)
    }
}

impl Stateful for Position {
    fn advance(
        &self,
        _: Context,
        states: &mut NodeStates,
        _: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        outputs[0].values()[0] = states.len as i64;
        Ok(())
    }
}
