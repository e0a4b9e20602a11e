//! Caffe2's gather, in which each position on the outer axes may have indices of its own.

use super::gather::{check_indices, gather};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{List, Operand, Operator, Role, exactly, resolve_axis, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, match_dtype};

/// Inputs: `x`, and indices, whose axes take the place of `axis`. If that axis is empty, the result
/// is `x`, so that an empty batch passes through. An empty result reads no index.
#[derive(Debug)]
pub(crate) struct OuterGather {
    pub axis: i64,
    /// Whether the indices start with the axes of `x` before `axis`, which then appear only once.
    pub matches_outer: bool,
    /// Whether a negative index counts from the end. If not, it is refused.
    pub wraps: bool,
}

impl Operator for OuterGather {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, indices] = exactly(inputs)?;
        indices.require_dtype("indices", &[DType::I32, DType::I64])?;
        let axis = resolve_axis(self.axis, x.rank())?;
        if x.shape[axis] == 0 {
            return single(x.with_shape(x.shape));
        }
        let (outer, inner) = (&x.shape[..axis], &x.shape[axis + 1..]);
        if !self.matches_outer {
            return single(x.with_shape(&[outer, indices.shape, inner].concat()));
        }
        ensure!(axis > 0, Value, "the axis is 0, but must be a later one with match_outer");
        ensure!(
            indices.shape.starts_with(outer),
            Value,
            "indices has shape {:?}, but must start with {outer:?} with match_outer",
            indices.shape
        );
        single(x.with_shape(&[indices.shape, inner].concat()))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, indices, out) = (inputs[0], inputs[1], &mut outputs[0]);
        if out.shape().contains(&0) {
            return Ok(());
        }
        let axis = resolve_axis(self.axis, x.shape().len())?;
        let per_slab =
            indices.shape()[if self.matches_outer { axis } else { 0 }..].iter().product();
        match_dtype!(indices.dtype(), I in [I32 i32, I64 i64] => {
            check_indices(indices.values::<I>(), axis, x.shape()[axis], self.wraps)?;
            gather(cx, x, axis, indices.values::<I>(), per_slab, out);
        });
        Ok(())
    }

    fn name(&self) -> &'static str {
        "Gather"
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }
}
