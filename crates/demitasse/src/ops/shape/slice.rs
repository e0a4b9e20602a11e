//! Taking evenly spaced positions along some axes.

use super::{Run, integers, listed_axes, rearrange};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{Hoisted, Kind, List, Operand, Operator, Role, SampleRule, exactly, single};
use crate::tensor::{Shape, Tensor, TensorType, TensorView, TensorViewMut};

/// Inputs: `x`, starts, ends, axes and steps. Empty axes are the first ones, and empty steps are 1.
/// A negative start or end counts from the end, and either is clamped to the axis.
#[derive(Debug)]
pub(crate) struct Slice;

#[derive(Clone, Copy)]
struct Stride {
    start: i64,
    step: i64,
    len: usize,
}

impl Stride {
    fn new(size: usize, start: i64, end: i64, step: i64) -> Self {
        let size = size as i64;
        let [start, end] = [start, end].map(|at| if at < 0 { at + size } else { at });
        let (start, distance) = if step > 0 || size == 0 {
            let start = start.clamp(0, size);
            (start, end.clamp(0, size) - start)
        } else {
            let start = start.clamp(0, size - 1);
            (start, start - end.clamp(-1, size - 1))
        };
        Self { start, step, len: (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize }
    }
}

/// What is taken along each axis of the input.
fn strides(inputs: &[Operand]) -> Result<Vec<Stride>> {
    let [x, starts, ends, axes, steps] = exactly(inputs)?;
    let (starts, ends) = (integers(starts, "starts")?, integers(ends, "ends")?);
    let axes = listed_axes(&integers(axes, "axes")?, starts.len(), x.rank())?;
    let mut steps = integers(steps, "steps")?;
    if steps.is_empty() {
        steps.resize(starts.len(), 1);
    }
    let lengths = [starts.len(), ends.len(), axes.len(), steps.len()];
    ensure!(
        lengths == [starts.len(); 4],
        Value,
        "starts, ends, axes and steps have lengths {lengths:?}, which must be equal"
    );
    ensure!(!steps.contains(&0), Value, "steps is {steps:?}, but no step may be 0");
    let mut strides: Vec<_> =
        x.shape.iter().map(|&len| Stride { start: 0, step: 1, len }).collect();
    for (at, &axis) in axes.iter().enumerate() {
        strides[axis] = Stride::new(x.shape[axis], starts[at], ends[at], steps[at]);
    }
    Ok(strides)
}

impl Operator for Slice {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let shape: Shape = strides(inputs)?.iter().map(|stride| stride.len).collect();
        single(inputs[0].with_shape(&shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let strides = strides(&inputs.iter().map(|&input| input.into()).collect::<List<_>>())?;
        rearrange(cx, inputs[0], &[], &mut outputs[0], |axis, position| {
            let Stride { start, step, len } = strides[axis];
            let source = Some((start + position as i64 * step) as usize);
            Run { source, len: if step == 1 { len - position } else { 1 } }
        });
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Slice
    }

    fn before_transpose(&self, axes: &[usize], constants: &[Option<&Tensor>]) -> Option<Hoisted> {
        let listed = constants[3]?.view().to_integers("axes").ok()?;
        let count = if listed.is_empty() { constants[1]?.len() } else { listed.len() };
        let listed = listed_axes(&listed, count, axes.len()).ok()?;
        (count > 0).then(|| Hoisted::listing(3, &listed, axes))
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        let is_whole =
            |first: &Stride| (first.start, first.step, first.len) == (0, 1, inputs[0].shape[0]);
        SampleRule::First
            .when(strides(inputs).is_ok_and(|strides| strides.first().is_some_and(is_whole)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::evaluate_one;

    fn slice(start: i64, end: i64, step: i64) -> Result<Vec<u8>> {
        let x = Tensor::new(&[2, 4], vec![0u8, 1, 2, 3, 4, 5, 6, 7])?;
        let [start, end, axis, step] = [start, end, -1, step].map(|n| Tensor::vector(vec![n]));
        let inputs = [&x, &start, &end, &axis, &step].map(Tensor::view);
        Ok(evaluate_one(Context::current()?, &Slice, &inputs)?.as_bytes().to_vec())
    }

    #[test]
    fn extreme_bounds_and_steps_are_clamped() {
        assert_eq!(slice(1, i64::MAX, 1).unwrap(), [1, 2, 3, 5, 6, 7]);
        assert_eq!(slice(i64::MAX, i64::MIN, -2).unwrap(), [3, 1, 7, 5]);
        assert_eq!(slice(-2, i64::MIN, i64::MIN).unwrap(), [2, 6]);
        assert_eq!(slice(i64::MIN, 4, i64::MAX).unwrap(), [0, 4]);
        assert!(slice(3, 1, 1).unwrap().is_empty());
    }

    #[test]
    fn a_step_of_zero_is_refused() {
        assert_eq!(slice(0, 1, 0).unwrap_err().to_string(), "steps is [0], but no step may be 0");
    }
}
