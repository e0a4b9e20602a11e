//! Picking positions along an axis by index.

use super::around_axis;
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::{Kind, List, Operand, Operator, Role, SampleRule, exactly, resolve_axis, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, match_dtype, match_width};

/// Inputs: `x`, and indices, whose axes take the place of `axis`. Negative ones count from the end.
#[derive(Debug)]
pub(crate) struct Gather {
    pub axis: i64,
}

impl Operator for Gather {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, indices] = exactly(inputs)?;
        indices.require_dtype("indices", &[DType::I32, DType::I64])?;
        let axis = resolve_axis(self.axis, x.rank())?;
        single(x.with_shape(&[&x.shape[..axis], indices.shape, &x.shape[axis + 1..]].concat()))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, indices) = (inputs[0], inputs[1]);
        let axis = resolve_axis(self.axis, x.shape().len())?;
        match_dtype!(indices.dtype(), I in [I32 i32, I64 i64] => {
            check_indices(indices.values::<I>(), axis, x.shape()[axis], true)?;
            gather(cx, x, axis, indices.values::<I>(), indices.len(), &mut outputs[0]);
        });
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Gather { axis: self.axis }
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        match resolve_axis(self.axis, inputs[0].rank()) {
            Ok(0) => SampleRule::These([false, true][..].into()),
            _ => SampleRule::First,
        }
    }
}

/// Refuses an index outside an axis of `size`. With `wraps`, negative ones count from the end.
pub(crate) fn check_indices<I: Copy + Into<i64>>(
    indices: &[I],
    axis: usize,
    size: usize,
    wraps: bool,
) -> Result<()> {
    let allowed = if wraps { -(size as i64) } else { 0 }..size as i64;
    let Some(at) = indices.iter().position(|&index| !allowed.contains(&index.into())) else {
        return Ok(());
    };
    let index: i64 = indices[at].into();
    ensure!(wraps || index >= 0, Index, "indices[{at}] is {index}, but must not be negative");
    bail!(Index, "indices[{at}] is {index}, but axis {axis} has size {size}")
}

/// Each position on the axes before `axis` takes the next `per_slab` of the checked `indices`,
/// which start over when they run out.
pub(super) fn gather<I: Copy + Into<i64> + Sync>(
    cx: Context,
    x: TensorView,
    axis: usize,
    indices: &[I],
    per_slab: usize,
    out: &mut TensorViewMut,
) {
    let [_, len, inner] = around_axis(x.shape(), axis);
    let cx = cx.sized_for(out.as_bytes_mut().len() / 8);
    match_width!(x.dtype(), T => cx.for_each_share(out.values::<T>(), inner, |first, share| {
        let values = x.values::<T>();
        let (mut slab, mut taken, mut at) = (first / per_slab, first % per_slab, first % indices.len());
        for out in share.chunks_mut(inner) {
            let index: i64 = indices[at].into();
            let row = slab * len + if index < 0 { index + len as i64 } else { index } as usize;
            match out {
                [out] => *out = values[row],
                _ => out.copy_from_slice(&values[row * inner..][..inner]),
            }
            (slab, taken) = if taken + 1 == per_slab { (slab + 1, 0) } else { (slab, taken + 1) };
            at = if at + 1 == indices.len() { 0 } else { at + 1 };
        }
    }));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::ops::evaluate_one;
    use crate::tensor::Tensor;

    fn columns(indices: Vec<i32>) -> Result<Tensor> {
        let (x, indices) = (Tensor::new(&[2, 3], (0..6u8).collect())?, Tensor::vector(indices));
        evaluate_one(Context::current()?, &Gather { axis: 1 }, &[x.view(), indices.view()])
    }

    #[test]
    fn negative_indices_count_from_the_end() {
        assert_eq!(columns(vec![-1, 0, -3]).unwrap().as_bytes(), [2, 0, 0, 5, 3, 3]);
        assert_eq!(columns(vec![]).unwrap().shape(), [2, 0]);
    }

    #[test]
    fn an_index_out_of_range_is_refused() {
        let error = columns(vec![0, -4]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Index);
        assert_eq!(error.to_string(), "indices[1] is -4, but axis 1 has size 3");
    }
}
