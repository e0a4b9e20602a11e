//! Operators whose rule about shapes comes from an importer, which cannot apply it itself because
//! it knows no shapes. Both vanish from a plan once shapes are known.

use std::fmt;

use crate::context::Context;
use crate::error::Result;
use crate::ops::{List, Operand, Operator, Role, single};
use crate::tensor::{Shape, Tensor, TensorType, TensorView, TensorViewMut};

type Rule<T> = Box<dyn Fn(&[Operand]) -> Result<T> + Send + Sync>;

/// Gives the first input the shape that a rule finds, or passes on the rule's refusal.
pub(crate) struct ReshapeBy(Rule<Shape>);

impl ReshapeBy {
    /// The rule must keep the number of elements.
    pub(crate) fn new(rule: impl Fn(&[Operand]) -> Result<Shape> + Send + Sync + 'static) -> Self {
        Self(Box::new(rule))
    }

    /// Leaves the first input as it is, provided that the inputs pass a check.
    pub(crate) fn check(check: impl Fn(&[Operand]) -> Result<()> + Send + Sync + 'static) -> Self {
        Self::new(move |inputs| check(inputs).map(|()| inputs[0].shape.into()))
    }
}

impl Operator for ReshapeBy {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        single(inputs[0].with_shape(&self.0(inputs)?))
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        outputs[0].as_bytes_mut().copy_from_slice(inputs[0].as_bytes());
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Reshape
    }
}

/// Gives the tensor that a rule makes from the inputs' types and shapes.
pub(crate) struct MeasureBy(Rule<Tensor>);

impl MeasureBy {
    pub(crate) fn new(rule: impl Fn(&[Operand]) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self(Box::new(rule))
    }
}

impl Operator for MeasureBy {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        single(self.0(inputs)?.view().tensor_type())
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let operands: List<Operand> = inputs.iter().map(|&input| input.into()).collect();
        outputs[0].as_bytes_mut().copy_from_slice(self.0(&operands)?.as_bytes());
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Measure
    }
}

impl fmt::Debug for ReshapeBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for MeasureBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
