//! Reading a tensor's shape, and stretching a tensor to a shape.

use std::ops::Range;

use super::integers;
use crate::context::Context;
use crate::error::{Result, bail};
use crate::ops::elementwise::{broadcast_shapes, for_each_tile};
use crate::ops::{Kind, List, Operand, Operator, Role, exactly, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut, match_width};

/// The sizes of the axes `start..end`, as int64. Negative bounds count from the end, and both are clamped.
#[derive(Debug)]
pub(crate) struct ShapeOf {
    pub start: i64,
    pub end: i64,
}

impl ShapeOf {
    pub(crate) const WHOLE: Self = Self { start: 0, end: i64::MAX };

    fn axes(&self, rank: usize) -> Range<usize> {
        let rank = rank as i64;
        let place = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
        place(self.start)..place(self.end)
    }
}

impl Operator for ShapeOf {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        single(TensorType::new(DType::I64, &[self.axes(x.rank()).len()]))
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let shape = inputs[0].shape();
        for (out, axis) in outputs[0].values::<i64>().iter_mut().zip(self.axes(shape.len())) {
            *out = shape[axis] as i64;
        }
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Measure
    }

    fn kind(&self) -> Kind<'_> {
        if (self.start, self.end) == (0, i64::MAX) { Kind::Shape } else { Kind::Other }
    }
}

/// Inputs: `x`, and a shape against which it is broadcast.
#[derive(Debug)]
pub(crate) struct Expand;

impl Operator for Expand {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, sizes] = exactly(inputs)?;
        let sizes = integers(sizes, "the shape")?;
        let Ok(shape) = sizes.iter().map(|&size| size.try_into()).collect::<Result<Shape, _>>()
        else {
            bail!(Value, "the shape is {sizes:?}, but sizes cannot be negative");
        };
        single(x.with_shape(&broadcast_shapes([x.shape, &shape])?))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        for_each_tile(cx, &inputs[..1], &mut outputs[0], &|tiles, out| {
            match_width!(out.dtype, T => out.values::<T>().copy_from_slice(tiles[0].values()));
        });
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Expand
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::evaluate_one;
    use crate::tensor::Tensor;

    #[test]
    fn the_input_and_the_shape_both_stretch() {
        let cx = Context::current().unwrap();
        let (x, shape) = (Tensor::vector(vec![1u8, 2]), Tensor::vector(vec![3i64, 1]));
        let y = evaluate_one(cx, &Expand, &[x.view(), shape.view()]).unwrap();
        assert_eq!(y.as_bytes(), [1, 2, 1, 2, 1, 2]);
        let sizes = evaluate_one(cx, &ShapeOf { start: -9, end: 9 }, &[y.view()]).unwrap();
        assert_eq!(sizes.as_slice::<i64>().unwrap(), [3, 2]);
    }
}
