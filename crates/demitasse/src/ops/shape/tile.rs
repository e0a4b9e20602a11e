//! Repeating a whole tensor along its axes.

use super::{Expand, integers};
use crate::context::Context;
use crate::error::{Result, bail};
use crate::ops::{List, Operand, Operator, Role, exactly, single};
use crate::tensor::{Shape, TensorType, TensorView, TensorViewMut};

/// Inputs: `x`, and the number of copies along each axis.
#[derive(Debug)]
pub(crate) struct Tile;

impl Operator for Tile {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, repeats] = exactly(inputs)?;
        let repeats = integers(repeats, "repeats")?;
        let size = |(&size, &count): (&usize, &i64)| size.checked_mul(count.try_into().ok()?);
        match x.shape.iter().zip(&repeats).map(size).collect::<Option<Shape>>() {
            Some(shape) if repeats.len() == x.rank() => single(x.with_shape(&shape)),
            _ => bail!(
                Value,
                "repeats is {repeats:?}, but must hold a count for each axis of shape {:?}, neither negative nor too large",
                x.shape
            ),
        }
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, out) = (inputs[0], &mut outputs[0]);
        if out.shape().contains(&0) {
            return Ok(());
        }
        // This is a broadcast along a new axis in front of each of the old ones.
        let from: Shape = x.shape().iter().flat_map(|&size| [1, size]).collect();
        let sizes = x.shape().iter().zip(out.shape());
        let to: Shape = sizes.flat_map(|(&size, &tiled)| [tiled / size, size]).collect();
        let source = TensorView::from_bytes(x.dtype(), &from, x.as_bytes())?;
        let target = TensorViewMut::from_bytes(x.dtype(), &to, out.as_bytes_mut())?;
        Expand.run(cx, &[source], &mut [target])
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }
}
