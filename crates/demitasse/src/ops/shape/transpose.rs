//! Permuting axes.

use bytemuck::Pod;
use demitasse_kernels::{Isa, interleave};
use smallvec::SmallVec;

use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::{Kind, List, Operand, Operator, Role, SampleRule, exactly, resolve_axis, single};
use crate::tensor::{Shape, TensorType, TensorView, TensorViewMut, match_width, strides};

/// Permutes the axes. Only `Axes` fixes the rank, so importers need not know it.
#[derive(Clone, Debug)]
pub(crate) enum Transpose {
    /// Axis `i` of the output is axis `self.0[i]` of the input.
    Axes(Shape),
    Reverse,
    /// Moves one axis and keeps the order of the others. Negative axes count from the end.
    Move {
        from: i64,
        to: i64,
    },
    /// Like `Move`, but leaves a tensor of this rank as it is.
    MoveExceptAtRank {
        rank: usize,
        from: i64,
        to: i64,
    },
}

impl Transpose {
    pub(crate) const CHANNELS_LAST: Self = Self::Move { from: 1, to: -1 };
    pub(crate) const CHANNELS_FIRST: Self = Self::Move { from: -1, to: 1 };

    /// For each axis of the output, the axis of the input.
    pub(crate) fn axes(&self, rank: usize) -> Result<Shape> {
        Ok(match self {
            Self::Axes(axes) => {
                let is_permutation =
                    axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
                ensure!(
                    is_permutation,
                    Value,
                    "{axes:?} is not a permutation of the input's {rank} axes"
                );
                axes.clone()
            }
            Self::Reverse => (0..rank).rev().collect(),
            &Self::MoveExceptAtRank { rank: exempt, .. } if rank == exempt => (0..rank).collect(),
            &Self::Move { from, to } | &Self::MoveExceptAtRank { from, to, .. } => {
                let mut axes: Shape = (0..rank).collect();
                let moved = axes.remove(resolve_axis(from, rank)?);
                axes.insert(resolve_axis(to, rank)?, moved);
                axes
            }
        })
    }
}

impl Operator for Transpose {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        let shape = self.axes(x.rank())?.iter().map(|&axis| x.shape[axis]).collect();
        single(TensorType { dtype: x.dtype, shape })
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let x = inputs[0];
        let strides = strides(x.shape());
        let mut walk = Walk::new();
        for axis in self.axes(strides.len())? {
            let (size, stride) = (x.shape()[axis], strides[axis]);
            match walk.last_mut() {
                _ if size == 1 => {}
                Some(outer) if outer.1 == size * stride => *outer = (outer.0 * size, stride),
                _ => walk.push((size, stride)),
            }
        }
        walk.insert_many(0, std::iter::repeat_n((1, 1), 2usize.saturating_sub(walk.len())));
        let cx = cx.sized_for(x.len() / 2);
        match_width!(x.dtype(), T => {
            let (values, (size, stride)) = (x.values::<T>(), walk[0]);
            let slab = x.len() / size.max(1);
            cx.for_each_share(outputs[0].values(), slab, |first, out| {
                let mut walk = walk.clone();
                walk[0].0 = out.len() / slab;
                gather(cx.isa, &walk, &values[first * stride..], out);
            });
        });
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        Role::Select
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Transpose(self)
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        SampleRule::First
            .when(self.axes(inputs[0].rank()).is_ok_and(|axes| axes.first() == Some(&0)))
    }
}

/// The output's axes from the outermost, as a size and a stride in the input. There are at least two.
type Walk = SmallVec<[(usize, usize); 6]>;

fn gather<T: Pod>(isa: Isa, walk: &[(usize, usize)], values: &[T], out: &mut [T]) {
    /// The side of a block whose cache lines stay loaded while it is transposed.
    const BLOCK: usize = 64;

    let &[(rows, row_stride), (columns, column_stride)] = walk else {
        for (index, slab) in out.chunks_mut(out.len() / walk[0].0).enumerate() {
            gather(isa, &walk[1..], &values[index * walk[0].1..], slab);
        }
        return;
    };
    if column_stride == 1 {
        for (row, out) in out.chunks_mut(columns).enumerate() {
            out.copy_from_slice(&values[row * row_stride..][..columns]);
        }
    } else if (columns, row_stride) == (3, 1) {
        interleave(isa, [0, 1, 2].map(|column| &values[column * column_stride..]), out);
    } else if columns < 8 {
        // Few columns would make for a short inner loop.
        for (block, out) in out.chunks_mut(BLOCK * BLOCK * columns).enumerate() {
            for column in 0..columns {
                let values = &values[block * BLOCK * BLOCK * row_stride + column * column_stride..];
                for (row, out) in out.chunks_exact_mut(columns).enumerate() {
                    out[column] = values[row * row_stride];
                }
            }
        }
    } else {
        for first in (0..columns).step_by(BLOCK) {
            for row in 0..rows {
                let values = &values[row * row_stride + first * column_stride..];
                let out = &mut out[row * columns..][first..columns.min(first + BLOCK)];
                for (column, out) in out.iter_mut().enumerate() {
                    *out = values[column * column_stride];
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::evaluate_one;
    use crate::tensor::Tensor;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn every_element_lands_at_its_permuted_position(
            (shape, axes) in prop::collection::vec(prop::sample::select(vec![0, 1, 2, 3, 9, 70]), 0..5)
                .prop_flat_map(|shape| (Just((0..shape.len()).collect::<Vec<_>>()).prop_shuffle(), Just(shape)))
                .prop_map(|(axes, shape)| (shape, axes)),
        ) {
            let len: usize = shape.iter().product();
            prop_assume!(len < 400_000);
            let x = Tensor::new(&shape, (0..len as u32).collect()).unwrap();
            let cx = Context { threads: 3, ..Context::current().unwrap() };
            let y = evaluate_one(cx, &Transpose::Axes(axes.as_slice().into()), &[x.view()]).unwrap();
            let (from, to) = (strides(&shape), strides(y.shape()));
            for (at, &value) in y.as_slice::<u32>().unwrap().iter().enumerate() {
                let source = axes.iter().zip(&to).map(|(&axis, stride)| at / stride % shape[axis] * from[axis]);
                prop_assert_eq!(value as usize, source.sum::<usize>());
            }
        }
    }
}
