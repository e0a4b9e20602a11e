//! Rules for shapes that are stricter than NumPy's, or older.

use super::broadcast_shapes;
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::{List, Operand, Operator, Role, exactly, single};
use crate::tensor::{Shape, TensorType, TensorView, TensorViewMut};

/// Checks the shape of `x` against that of `other`, and gives `x` in the shape in which NumPy's
/// broadcasting does what the rule means. Inputs: `x`, `other`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fit {
    /// The shapes are equal.
    Shape,
    /// The sizes are equal, and `x` takes the shape of `other`.
    Size,
    /// `other` broadcasts to the shape of `x`, so that the result could overwrite `x`.
    Result,
    /// Legacy broadcasting. `x` is one value, or it matches the axes of `other` from `axis`, by
    /// default the last ones. Only its leading and trailing 1s are stretched.
    Legacy { axis: Option<i64> },
}

impl Operator for Fit {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, other] = exactly(inputs)?;
        let (own, theirs) = (x.shape, other.shape);
        single(match *self {
            Self::Shape => {
                ensure!(own == theirs, Value, "shapes {theirs:?} and {own:?} must be equal");
                x.with_shape(own)
            }
            Self::Size => {
                ensure!(
                    x.len() == other.len(),
                    Value,
                    "shapes {theirs:?} and {own:?} must hold the same number of elements"
                );
                x.with_shape(theirs)
            }
            Self::Result => {
                let result = broadcast_shapes([own, theirs])?;
                ensure!(
                    *result == *own,
                    Value,
                    "the result has shape {result:?}, so it cannot overwrite an input of shape {own:?}"
                );
                x.with_shape(own)
            }
            Self::Legacy { .. } if x.len() == 1 => x.with_shape(&[]),
            Self::Legacy { axis } => x.with_shape(&align(own, theirs, axis)?),
        })
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        outputs[0].as_bytes_mut().copy_from_slice(inputs[0].as_bytes());
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Reshape
    }
}

fn align(own: &[usize], other: &[usize], axis: Option<i64>) -> Result<Shape> {
    let Some(spare) = other.len().checked_sub(own.len()) else {
        bail!(
            Value,
            "shape {own:?} has more axes than {other:?}, so a legacy broadcast cannot stretch it"
        );
    };
    let axis = axis.unwrap_or(spare as i64);
    ensure!(
        (0..=spare as i64).contains(&axis),
        Value,
        "axis is {axis}, but must be from 0 to {spare} for shape {own:?} to lie within {other:?}"
    );
    let axis = axis as usize;
    let start = own.iter().take_while(|&&size| size == 1).count();
    let end = own.iter().rposition(|&size| size != 1).map_or(start, |last| last + 1);
    ensure!(
        own[start..end] == other[axis + start..axis + end],
        Value,
        "shape {own:?} does not match {other:?} from axis {axis}: a legacy broadcast stretches only leading and trailing 1s"
    );
    Ok(own.iter().copied().chain(std::iter::repeat_n(1, spare - axis)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_outer_ones_are_stretched() {
        let aligned =
            |own: &[usize], axis| align(own, &[2, 3, 4, 5], axis).ok().map(Shape::into_vec);
        assert_eq!(aligned(&[4, 5], None).unwrap(), [4, 5]);
        assert_eq!(aligned(&[1, 3, 1], Some(0)).unwrap(), [1, 3, 1, 1]);
        assert_eq!(aligned(&[3, 1, 5], None), None);
        assert_eq!(aligned(&[4, 5], Some(-2)), None);
        assert_eq!(aligned(&[1, 2, 3, 4, 5], None), None);
    }
}
