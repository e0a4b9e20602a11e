//! Finding the largest or the smallest elements along an axis.

use std::cmp::Ordering;

use demitasse_kernels::Poll;

use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::elementwise::Number;
use crate::ops::shape::{around_axis, integers};
use crate::ops::{List, Operand, Operator, SampleRule, exactly, resolve_axis, single};
use crate::tensor::{DType, TensorType, TensorView, TensorViewMut, match_dtype};

pub(crate) trait Ranked: Number {
    /// The value that loses to every other.
    const LOWEST: Self;
    /// The value that beats every other.
    const HIGHEST: Self;
}

macro_rules! ranked {
    ($lowest:ident, $highest:ident: $($type:ty),+) => {$(
        impl Ranked for $type {
            const LOWEST: Self = Self::$lowest;
            const HIGHEST: Self = Self::$highest;
        }
    )+};
}

ranked!(MIN, MAX: i8, u8, i16, u16, i32, u32, i64, u64);
ranked!(NEG_INFINITY, INFINITY: f32, f64);

/// NaN ranks above every number.
fn compare<T: Ranked>(a: T, b: T) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

pub(super) fn require_numbers(x: Operand) -> Result<()> {
    ensure!(
        !matches!(x.dtype, DType::Bool | DType::F16 | DType::BF16),
        Type,
        "the input is {}, but must be an integer type, float32 or float64",
        x.dtype
    );
    Ok(())
}

/// The position of the largest or the smallest element along `axis`, as int64. A NaN counts as
/// either, as in NumPy.
#[derive(Debug)]
pub(crate) struct ArgExtreme {
    pub axis: i64,
    pub largest: bool,
    /// Whether the axis stays, with size 1.
    pub keeps_axis: bool,
    pub last_tie_wins: bool,
}

impl ArgExtreme {
    fn rank<T: Ranked>(&self, a: T, b: T) -> Ordering {
        if self.largest || a.is_nan() || b.is_nan() { compare(a, b) } else { compare(b, a) }
    }
}

impl Operator for ArgExtreme {
    fn name(&self) -> &'static str {
        if self.largest { "ArgMax" } else { "ArgMin" }
    }

    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        require_numbers(x)?;
        let axis = resolve_axis(self.axis, x.rank())?;
        let extreme = if self.largest { "largest" } else { "smallest" };
        ensure!(x.shape[axis] > 0, Value, "axis {axis} is empty, so it has no {extreme} element");
        let mut positions = TensorType::new(DType::I64, x.shape);
        positions.shape[axis] = 1;
        if !self.keeps_axis {
            positions.shape.remove(axis);
        }
        single(positions)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let x = inputs[0];
        let [_, len, inner] = around_axis(x.shape(), resolve_axis(self.axis, x.shape().len())?);
        let needed = if self.last_tie_wins { Ordering::Equal } else { Ordering::Greater };
        cx.sized_for(x.len()).for_each_share(outputs[0].values::<i64>(), 1, |first, share| {
            match_dtype!(x.dtype(), T in numbers => for (at, out) in (first..).zip(share) {
                let lane = &x.values::<T>()[at / inner * len * inner + at % inner..];
                let mut best = lane[0];
                *out = 0;
                for position in 1..len {
                    if self.rank(lane[position * inner], best) >= needed {
                        (best, *out) = (lane[position * inner], position as i64);
                    }
                }
            });
        });
        Ok(())
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        SampleRule::First.beyond_first(self.axis, inputs[0])
    }
}

/// The `k` largest or smallest elements along `axis` in order, and their positions. Of equal
/// elements the earlier comes first. Inputs: `x` and `k`.
#[derive(Debug)]
pub(crate) struct TopK {
    pub axis: i64,
    pub largest: bool,
}

impl TopK {
    fn select<T: Ranked>(
        &self,
        x: &[T],
        [len, k, inner]: [usize; 3],
        top: &mut [T],
        positions: &mut [i64],
        poll: &Poll,
    ) {
        let mut order = Vec::new();
        for at in 0..top.len() / k {
            let (slab, column) = (at / inner, at % inner);
            let value = |position: usize| x[(slab * len + position) * inner + column];
            let rank = |a: &usize, b: &usize| {
                let ascending = compare(value(*a), value(*b));
                if self.largest { ascending.reverse() } else { ascending }.then(a.cmp(b))
            };
            if poll.stops(4 * len) {
                return;
            }
            order.clear();
            order.extend(0..len);
            sort_until(order.select_nth_unstable_by(k - 1, rank).0, &rank, poll);
            for (place, &position) in order[..k].iter().enumerate() {
                let out = (slab * k + place) * inner + column;
                (top[out], positions[out]) = (value(position), position as i64);
            }
        }
    }
}

/// Sorts by halves, each of which takes linear time to split, so that a long sort can be stopped.
fn sort_until(order: &mut [usize], rank: &impl Fn(&usize, &usize) -> Ordering, poll: &Poll) {
    const MAX_AT_ONCE: usize = 1 << 18;

    if poll.stops(16 * order.len()) {
        return;
    }
    if order.len() <= MAX_AT_ONCE {
        return order.sort_unstable_by(rank);
    }
    let (low, _, high) = order.select_nth_unstable_by(order.len() / 2, rank);
    sort_until(low, rank, poll);
    sort_until(high, rank, poll);
}

impl Operator for TopK {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, k] = exactly(inputs)?;
        require_numbers(x)?;
        let axis = resolve_axis(self.axis, x.rank())?;
        let (mut top, size) = (x.with_shape(x.shape), x.shape[axis]);
        top.shape[axis] = match integers(k, "k")?.as_slice() {
            &[k] if (0..=size as i64).contains(&k) => k as usize,
            k => bail!(Value, "k is {k:?}, but must be one number from 0 to {size}"),
        };
        let positions = TensorType::new(DType::I64, &top.shape);
        Ok(smallvec::smallvec![top, positions])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, [top, positions]) = (inputs[0], outputs) else { unreachable!("infer gave two") };
        if top.shape().contains(&0) {
            return Ok(());
        }
        let axis = resolve_axis(self.axis, x.shape().len())?;
        let ([outer, len, inner], k) = (around_axis(x.shape(), axis), top.shape()[axis]);
        let cx = cx.sized_for(x.len().saturating_mul(4));
        let cx = cx.with_scratch(len.saturating_mul(size_of::<usize>()), "ranking the axis")?;
        let share = outer.div_ceil(cx.threads) * inner;
        match_dtype!(x.dtype(), T in numbers => {
            let outs = top.values::<T>().chunks_mut(share * k).zip(positions.values().chunks_mut(share * k));
            cx.for_each(x.values().chunks(share * len).zip(outs), |(x, (top, positions))| {
                cx.polling(|poll| self.select(x, [len, k, inner], top, positions, poll));
            });
        });
        Ok(())
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        SampleRule::First.beyond_first(self.axis, inputs[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::evaluate;
    use crate::tensor::Tensor;

    fn positions(op: impl Operator, inputs: &[TensorView]) -> Vec<i64> {
        let outputs = evaluate(Context::current().unwrap(), &op, inputs).unwrap();
        outputs.last().unwrap().as_slice().unwrap().to_vec()
    }

    #[test]
    fn nan_ranks_highest_and_ties_keep_their_order() {
        let x = Tensor::vector(vec![0.0, f32::NAN, 2.0, -0.0, 2.0, f32::NAN]);
        let k = Tensor::vector(vec![5i64]);
        let top = |largest| positions(TopK { axis: 0, largest }, &[x.view(), k.view()]);
        assert_eq!((top(true), top(false)), (vec![1, 5, 2, 4, 0], vec![0, 3, 2, 4, 1]));
        let max = |last_tie_wins| {
            positions(
                ArgExtreme { axis: 0, largest: true, keeps_axis: false, last_tie_wins },
                &[x.view()],
            )
        };
        assert_eq!((max(false), max(true)), (vec![1], vec![5]));
    }
}
