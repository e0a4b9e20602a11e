//! Operators that give the same elements another shape.

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{List, Operand, Operator, Role, exactly, single};
use crate::tensor::{Shape, TensorType, TensorView, TensorViewMut};

/// The rule by which an operator finds the new shape of its first input.
trait Rule: std::any::Any + std::fmt::Debug + Send + Sync {
    fn shape(&self, inputs: &[Operand]) -> Result<Shape>;
}

macro_rules! reshapes {
    ($($name:ty),+) => {$(
        impl Operator for $name {
            fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
                let shape = self.shape(inputs)?;
                single(inputs[0].with_shape(&shape))
            }

            fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
                outputs[0].as_bytes_mut().copy_from_slice(inputs[0].as_bytes());
                Ok(())
            }

            fn role(&self) -> Role<'_> {
                Role::Reshape
            }
        }
    )+};
}

reshapes!(ReshapeTo);

/// Gives a fixed shape. Once shapes are known, the passes turn every reshape into this one.
#[derive(Debug)]
pub(crate) struct ReshapeTo(pub Shape);

impl Rule for ReshapeTo {
    fn shape(&self, inputs: &[Operand]) -> Result<Shape> {
        let [x] = exactly(inputs)?;
        ensure!(
            x.len() == self.0.iter().product(),
            Value,
            "shape {:?} cannot become {:?}",
            x.shape,
            self.0
        );
        Ok(self.0.clone())
    }
}
