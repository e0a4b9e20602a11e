//! Scales and zero points that each serve a block of positions along an axis.

use std::num::NonZeroUsize;

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::shape::around_axis;
use crate::ops::{Kind, List, Operand, Operator, exactly, resolve_axis, single};
use crate::tensor::{Shape, TensorType, TensorView, TensorViewMut, match_width};

/// Repeats each entry of a parameter over its block. The last block may be short. Inputs: the
/// parameter, then the tensor whose shape it takes.
#[derive(Debug)]
pub(crate) struct RepeatOverBlocks {
    pub axis: i64,
    pub block: NonZeroUsize,
}

impl Operator for RepeatOverBlocks {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [parameter, x] = exactly(inputs)?;
        let axis = resolve_axis(self.axis, x.rank())?;
        let mut wanted = Shape::from_slice(x.shape);
        wanted[axis] = wanted[axis].div_ceil(self.block.get());
        ensure!(
            *parameter.shape == *wanted,
            Value,
            "a parameter has shape {:?}, but must have {wanted:?} for blocks of {} on axis {axis} of {:?}",
            parameter.shape,
            self.block,
            x.shape
        );
        single(parameter.with_shape(x.shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [parameter, x] = exactly(inputs)?;
        let [_, len, inner] = around_axis(x.shape(), resolve_axis(self.axis, x.shape().len())?);
        let (cx, block) = (cx.sized_for(x.len() / 2), self.block.get().min(len));
        match_width!(parameter.dtype(), T => cx.for_each_share(outputs[0].values::<T>(), len * inner, |first, share| {
            let entries = parameter.values::<T>().chunks(inner).skip(first * len.div_ceil(block));
            let blocks = share.chunks_mut(len * inner).flat_map(|slab| slab.chunks_mut(block * inner));
            for (block, entry) in blocks.zip(entries) {
                match *entry {
                    [entry] => block.fill(entry),
                    _ => block.chunks_mut(inner).for_each(|row| row.copy_from_slice(entry)),
                }
            }
        }));
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::RepeatOverBlocks(self)
    }
}
