//! Joining tensors along an axis, and cutting one apart.

use std::borrow::Cow;

use super::{around_axis, integers, with_optional};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::{Hoisted, Kind, List, Operand, Operator, Role, SampleRule, resolve_axis, single};
use crate::tensor::{Tensor, TensorType, TensorView, TensorViewMut};

#[derive(Debug)]
pub(crate) struct Concat {
    pub axis: i64,
}

impl Operator for Concat {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [first, others @ ..] = inputs else {
            bail!(Value, "there are no inputs to join");
        };
        let axis = resolve_axis(self.axis, first.rank())?;
        let mut joined = first.with_shape(first.shape);
        for (index, &Operand { dtype, shape, .. }) in (1..).zip(others) {
            ensure!(
                dtype == first.dtype,
                Type,
                "input {index} is {dtype}, but input 0 is {}",
                first.dtype
            );
            ensure!(
                shape.len() == first.rank()
                    && (0..shape.len())
                        .all(|other| other == axis || shape[other] == first.shape[other]),
                Value,
                "input {index} has shape {shape:?}, but must match {:?} on every axis but {axis}",
                first.shape
            );
            joined.shape[axis] = joined.shape[axis].saturating_add(shape[axis]);
        }
        single(joined)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let shape = outputs[0].shape();
        let axis = resolve_axis(self.axis, shape.len())?;
        let [_, len, inner] = around_axis(shape, axis);
        let (block, out) = (inner * inputs[0].dtype().size(), outputs[0].as_bytes_mut());
        // Every row would otherwise visit every empty input.
        let mut inputs = Cow::Borrowed(inputs);
        if inputs.iter().any(TensorView::is_empty) {
            inputs.to_mut().retain(|input| !input.is_empty());
        }
        cx.sized_for(out.len() / 16).for_each_share(out, len * block, |first, share| {
            for (row, mut out) in (first..).zip(share.chunks_mut(len * block)) {
                for input in inputs.iter() {
                    let (part, rest) = out.split_at_mut(input.shape()[axis] * block);
                    part.copy_from_slice(&input.as_bytes()[row * part.len()..][..part.len()]);
                    out = rest;
                }
            }
        });
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Concat { axis: self.axis }
    }

    fn before_transpose(&self, axes: &[usize], _: &[Option<&Tensor>]) -> Option<Hoisted> {
        Hoisted::along(self.axis, axes, |axis| Self { axis })
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        SampleRule::All.beyond_first(self.axis, inputs[0])
    }
}

/// Inputs: `x`, and optionally the parts' sizes. Without them, only the last part may be smaller.
#[derive(Debug)]
pub(crate) struct Split {
    pub axis: i64,
    /// At least 1.
    pub parts: usize,
}

impl Operator for Split {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (x, sizes) = with_optional(inputs)?;
        let axis = resolve_axis(self.axis, x.rank())?;
        let mut sizes =
            sizes.map(|sizes| integers(sizes, "split")).transpose()?.unwrap_or_default();
        let (total, parts) = (x.shape[axis], self.parts);
        if sizes.is_empty() {
            let size = total.div_ceil(parts) as i64;
            sizes.resize(parts - 1, size);
            sizes.push(total as i64 - size * (parts as i64 - 1));
        }
        let sum =
            sizes.iter().try_fold(0usize, |sum, &size| sum.checked_add(size.try_into().ok()?));
        ensure!(
            sizes.len() == parts && sum == Some(total),
            Value,
            "axis {axis} has size {total}, which cannot be split into {parts} parts of {sizes:?}"
        );
        let part = |&size: &i64| {
            let mut part = x.with_shape(x.shape);
            part.shape[axis] = size as usize;
            part
        };
        Ok(sizes.iter().map(part).collect())
    }

    fn run(&self, _: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let x = inputs[0];
        let axis = resolve_axis(self.axis, x.shape().len())?;
        let [_, len, inner] = around_axis(x.shape(), axis);
        let (block, mut start) = (inner * x.dtype().size(), 0);
        for output in outputs.iter_mut().filter(|output| !output.shape().contains(&0)) {
            let part = output.shape()[axis] * block;
            let rows = x.as_bytes().chunks(len * block);
            for (out, row) in output.as_bytes_mut().chunks_mut(part).zip(rows) {
                out.copy_from_slice(&row[start..][..part]);
            }
            start += part;
        }
        Ok(())
    }

    fn before_transpose(&self, axes: &[usize], _: &[Option<&Tensor>]) -> Option<Hoisted> {
        Hoisted::along(self.axis, axes, |axis| Self { axis, ..*self })
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        SampleRule::First.beyond_first(self.axis, inputs[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{evaluate, evaluate_one};

    #[test]
    fn joining_undoes_splitting() {
        let cx = Context::current().unwrap();
        let x = Tensor::new(&[2, 3, 2], (0..12i16).collect()).unwrap();
        let sizes = Tensor::vector(vec![1i64, 0, 2]);
        let parts = evaluate(cx, &Split { axis: 1, parts: 3 }, &[x.view(), sizes.view()]).unwrap();
        assert_eq!(parts[0].as_slice::<i16>().unwrap(), [0, 1, 6, 7]);
        let parts: Vec<_> = parts.iter().map(Tensor::view).collect();
        let joined = evaluate_one(cx, &Concat { axis: -2 }, &parts).unwrap();
        assert_eq!((joined.shape(), joined.as_bytes()), (x.shape(), x.as_bytes()));
        assert!(evaluate_one(cx, &Concat { axis: 0 }, &parts).is_err());
    }
}
