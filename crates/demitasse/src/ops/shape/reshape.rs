//! Operators that give the same elements another shape.

use super::{integers, marked_axes, with_optional};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::{Kind, List, Operand, Operator, Role, exactly, resolve_axis, single};
use crate::tensor::{Shape, TensorType, TensorView, TensorViewMut};

/// The rule by which an operator finds the new shape of its first input.
trait Rule {
    fn shape(&self, inputs: &[Operand]) -> Result<Shape>;

    fn kind(&self) -> Kind<'_> {
        Kind::Other
    }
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

            fn kind(&self) -> Kind<'_> {
                Rule::kind(self)
            }
        }
    )+};
}

reshapes!(ReshapeTo, Reshape, ReshapeLike, Flatten, Squeeze, Unsqueeze, AlongAxis);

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

/// Inputs: `x`, and the new sizes. One of them may be -1, for whatever is left.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reshape {
    /// Whether a size of 0 stands for the input's size on the same axis.
    pub zero_copies: bool,
}

impl Rule for Reshape {
    fn shape(&self, inputs: &[Operand]) -> Result<Shape> {
        let [x, sizes] = exactly(inputs)?;
        self.resolve(x, &integers(sizes, "the shape")?)
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Reshape(*self)
    }
}

impl Reshape {
    fn resolve(self, x: Operand, sizes: &[i64]) -> Result<Shape> {
        let resolved = || {
            let mut open = None;
            let size = |(axis, &size): (usize, &i64)| match size {
                -1 => open.replace(axis).is_none().then_some(1),
                0 if self.zero_copies => x.shape.get(axis).copied(),
                _ => usize::try_from(size).ok(),
            };
            let mut shape: Shape = sizes.iter().enumerate().map(size).collect::<Option<_>>()?;
            let mut len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size))?;
            if let Some(axis) = open {
                shape[axis] = x.len().checked_div(len)?;
                len *= shape[axis];
            }
            (len == x.len()).then_some(shape)
        };
        match resolved() {
            Some(shape) => Ok(shape),
            None => bail!(Value, "shape {:?} cannot become {sizes:?}", x.shape),
        }
    }
}

/// A [`Reshape`] whose new sizes are numbers, or are read from the shapes of its inputs.
#[derive(Debug)]
pub(crate) struct ReshapeLike {
    pub reshape: Reshape,
    pub sizes: Vec<Size>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Size {
    Number(i64),
    Of { input: usize, axis: i64 },
}

impl Rule for ReshapeLike {
    fn shape(&self, inputs: &[Operand]) -> Result<Shape> {
        let number = |&size: &Size| match size {
            Size::Number(number) => Ok(number),
            Size::Of { input, axis } => {
                Ok(inputs[input].shape[resolve_axis(axis, inputs[input].rank())?] as i64)
            }
        };
        self.reshape
            .resolve(inputs[0], &self.sizes.iter().map(number).collect::<Result<List<_>>>()?)
    }
}

/// Makes a matrix, whose rows run over the axes before `axis` and whose columns over the rest.
#[derive(Debug)]
pub(crate) struct Flatten {
    pub axis: i64,
}

impl Rule for Flatten {
    fn shape(&self, inputs: &[Operand]) -> Result<Shape> {
        let [x] = exactly(inputs)?;
        let is_past_last = self.axis == x.rank() as i64;
        let axis = if is_past_last { x.rank() } else { resolve_axis(self.axis, x.rank())? };
        Ok([&x.shape[..axis], &x.shape[axis..]].iter().map(|part| part.iter().product()).collect())
    }
}

/// Removes axes of size 1. Inputs: `x`, and the axes unless all such are meant.
#[derive(Debug)]
pub(crate) struct Squeeze;

impl Rule for Squeeze {
    fn shape(&self, inputs: &[Operand]) -> Result<Shape> {
        let (x, axes) = with_optional(inputs)?;
        let axes = axes.map(|axes| integers(axes, "axes")).transpose()?.unwrap_or_default();
        if axes.is_empty() {
            return Ok(x.shape.iter().copied().filter(|&size| size != 1).collect());
        }
        let sizes = x.shape.iter().copied().zip(marked_axes(&axes, x.rank())?);
        ensure!(
            sizes.clone().all(|(size, is_removed)| size == 1 || !is_removed),
            Value,
            "axes {axes:?} of shape {:?} must have size 1",
            x.shape
        );
        Ok(sizes.filter_map(|(size, is_removed)| (!is_removed).then_some(size)).collect())
    }
}

/// Inserts axes of size 1. Inputs: `x`, and their positions in the output.
#[derive(Debug)]
pub(crate) struct Unsqueeze;

impl Rule for Unsqueeze {
    fn shape(&self, inputs: &[Operand]) -> Result<Shape> {
        let [x, axes] = exactly(inputs)?;
        let axes = integers(axes, "axes")?;
        let mut sizes = x.shape.iter().copied();
        let is_new = marked_axes(&axes, x.rank() + axes.len())?.into_iter();
        Ok(is_new.filter_map(|is_new| if is_new { Some(1) } else { sizes.next() }).collect())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Unsqueeze
    }
}

/// Lines a parameter up with one axis of a tensor. Inputs: the parameter, then that tensor.
///
/// A vector takes the tensor's rank, with size 1 on every other axis. A single element becomes a
/// scalar, whatever the axis.
#[derive(Debug)]
pub(crate) struct AlongAxis {
    pub axis: i64,
}

impl Rule for AlongAxis {
    fn shape(&self, inputs: &[Operand]) -> Result<Shape> {
        let [parameter, x] = exactly(inputs)?;
        if parameter.len() == 1 {
            return Ok(Shape::new());
        }
        let axis = resolve_axis(self.axis, x.rank())?;
        ensure!(
            parameter.shape == [x.shape[axis]],
            Value,
            "a parameter has shape {:?}, but must have one value, or one for each position on axis {axis} of {:?}",
            parameter.shape,
            x.shape
        );
        let mut shape = Shape::from_elem(1, x.rank());
        shape[axis] = x.shape[axis];
        Ok(shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::{DType, Tensor};

    fn apply(rule: impl Rule, shape: &[usize], list: &[i64]) -> Option<Vec<usize>> {
        let (x, list) = (TensorType::new(DType::U8, shape), Tensor::vector(list.to_vec()));
        rule.shape(&[(&x).into(), list.view().into()]).ok().map(Shape::into_vec)
    }

    #[test]
    fn a_reshape_fills_in_one_size() {
        let reshape = |shape, sizes| apply(Reshape { zero_copies: true }, shape, sizes);
        assert_eq!(reshape(&[2, 3, 4], &[0, -1]).unwrap(), [2, 12]);
        for sizes in [&[-1, -1][..], &[5, -1], &[-2, 12], &[1, 1, 24, 0], &[1 << 62, 1 << 62, -1]] {
            assert_eq!(reshape(&[2, 3, 4], sizes), None, "{sizes:?}");
        }
        assert_eq!(reshape(&[0, 3], &[0, -1]), None);
        assert_eq!(apply(Reshape { zero_copies: false }, &[0, 3], &[3, 0]).unwrap(), [3, 0]);
    }

    #[test]
    fn only_axes_of_size_one_come_and_go() {
        assert_eq!(apply(Unsqueeze, &[2, 3], &[-1, 0]).unwrap(), [1, 2, 3, 1]);
        assert_eq!(apply(Unsqueeze, &[2, 3], &[-1, 3]), None);
        assert_eq!(apply(Squeeze, &[1, 2, 1], &[-1]).unwrap(), [1, 2]);
        assert_eq!(apply(Squeeze, &[1, 2, 1], &[]).unwrap(), [2]);
        assert_eq!(apply(Squeeze, &[1, 2, 1], &[1]), None);
    }

    #[test]
    fn a_parameter_must_match_its_axis() {
        let along = |len| {
            let [parameter, x] = [&[len][..], &[2, 3, 4]].map(|of| TensorType::new(DType::F32, of));
            AlongAxis { axis: 1 }.shape(&[(&parameter).into(), (&x).into()]).map(Shape::into_vec)
        };
        assert_eq!(along(3).unwrap(), [1, 3, 1]);
        assert!(along(1).unwrap().is_empty());
        assert!(along(4).is_err());
    }
}
