//! Sums, means, products and extremes over whole axes.
//!
//! Floats are summed as float64 and integers as 128 bits, so that a long sum does not drift and a
//! mean does not overflow.

use demitasse_kernels::reduce;

use super::ranking::{Ranked, require_numbers};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::elementwise::Number;
use crate::ops::shape::{Transpose, integers, listed_axes, marked_axes, with_optional};
use crate::ops::{
    Hoisted, Kind, List, Operand, Operator, Role, SampleRule, evaluate_one, exactly, single,
};
use crate::tensor::{DType, Shape, Tensor, TensorType, TensorView, TensorViewMut, match_dtype};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reduction {
    /// Integers wrap.
    Sum,
    /// Integers round toward zero.
    Mean,
    /// A NaN wins. The maximum of nothing is the type's lowest value.
    Max,
    /// A NaN wins. The minimum of nothing is the type's highest value.
    Min,
    /// Integers wrap.
    Product,
}

impl Reduction {
    /// Whether the result is a sum, or a sum over its number of terms.
    pub(crate) fn adds(self) -> bool {
        matches!(self, Self::Sum | Self::Mean)
    }

    /// Whether the result is one of the elements.
    fn selects(self) -> bool {
        matches!(self, Self::Max | Self::Min)
    }

    fn check(self, x: Operand, len: usize) -> Result<()> {
        if !(self.selects() && x.dtype == DType::Bool) {
            require_numbers(x)?;
        }
        let is_defined = len > 0 || self != Self::Mean || x.dtype.is_float();
        ensure!(is_defined, Value, "the mean of no integers is not defined");
        Ok(())
    }

    /// Reduces the middle axis of `x`, taken as `[outer, len, inner]`.
    fn apply(self, cx: Context, x: TensorView, len: usize, inner: usize, out: &mut TensorViewMut) {
        let (cx, isa) = (cx.sized_for(x.len() / 4), cx.isa);
        let dtype = if x.dtype() == DType::Bool { DType::U8 } else { x.dtype() };
        let divisor = if self == Self::Mean { len } else { 1 };
        macro_rules! fold {
            ($class:ident, $T:ident => $($rule:expr),+) => {
                match_dtype!(dtype, $T in $class => cx.for_each_share(out.values::<$T>(), 1, |first, out| {
                    reduce(isa, (x.values::<$T>(), len, inner), (first, out), $($rule),+);
                }))
            };
        }
        match self {
            Self::Max => fold!(numbers, T => T::LOWEST, |x| x, T::larger, |max| max),
            // The highest byte is not the usual spelling of true.
            Self::Min if x.dtype() == DType::Bool && len == 0 => out.as_bytes_mut().fill(1),
            Self::Min => fold!(numbers, T => T::HIGHEST, |x| x, T::smaller, |min| min),
            Self::Product if dtype.is_float() => {
                fold!(floats, T => 1.0, f64::from, |a, b| a * b, |product| product as T);
            }
            Self::Product => fold!(integers, T => T::ONE, |x| x, T::times, |product| product),
            _ if dtype.is_float() => {
                fold!(floats, T => 0.0, f64::from, |a, b| a + b, |sum| (sum / divisor as f64) as T);
            }
            _ => {
                fold!(integers, T => 0, i128::from, |a, b| a + b, |sum| (sum / divisor as i128) as T)
            }
        }
    }
}

/// Inputs: `x`, and optionally the axes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduce {
    pub reduction: Reduction,
    /// Whether the reduced axes stay, with size 1.
    pub keeps_axes: bool,
    /// Whether naming no axes reduces all of them, rather than none.
    pub defaults_to_all: bool,
}

impl Reduce {
    /// Which axes are reduced, and how many elements go into each result.
    fn reduced(&self, x: Operand, axes: Option<Operand>) -> Result<(Vec<bool>, usize)> {
        let axes = axes.map(|axes| integers(axes, "axes")).transpose()?.unwrap_or_default();
        let mut is_reduced = marked_axes(&axes, x.rank())?;
        if axes.is_empty() {
            is_reduced.fill(self.defaults_to_all);
        }
        let len =
            (0..x.rank()).filter(|&axis| is_reduced[axis]).map(|axis| x.shape[axis]).product();
        Ok((is_reduced, len))
    }

    /// The sizes of the axes that are reduced.
    pub(crate) fn reduced_sizes(&self, inputs: &[Operand]) -> Result<Shape> {
        let (x, axes) = with_optional(inputs)?;
        let sizes = x.shape.iter().zip(self.reduced(x, axes)?.0);
        Ok(sizes.filter_map(|(&size, is_reduced)| is_reduced.then_some(size)).collect())
    }

    /// Calls `fold` with the input as `[outer, len, inner]`, and with `len` and `inner`.
    pub(crate) fn arrange(
        &self,
        cx: Context,
        inputs: &[TensorView],
        fold: impl FnOnce(TensorView, usize, usize),
    ) -> Result<()> {
        let (x, axes) = with_optional(inputs)?;
        let (is_reduced, len) = self.reduced(x.into(), axes.map(Operand::from))?;
        // The kernel wants the reduced axes side by side, so any others among them move ahead.
        let end = is_reduced.iter().rposition(|&is_reduced| is_reduced).map_or(0, |last| last + 1);
        let mut order: Shape = (0..is_reduced.len()).collect();
        order[..end].sort_by_key(|&axis| is_reduced[axis]);
        let grouped = match order.is_sorted() {
            true => None,
            false => Some(evaluate_one(cx, &Transpose::Axes(order), &[x])?),
        };
        fold(
            grouped.as_ref().map_or(x, |grouped| grouped.view()),
            len,
            x.shape()[end..].iter().product(),
        );
        Ok(())
    }
}

impl Operator for Reduce {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (x, axes) = with_optional(inputs)?;
        let (is_reduced, len) = self.reduced(x, axes)?;
        self.reduction.check(x, len)?;
        let size = |(&size, is_reduced)| match is_reduced {
            true => self.keeps_axes.then_some(1),
            false => Some(size),
        };
        single(x.with_shape(&x.shape.iter().zip(is_reduced).filter_map(size).collect::<Shape>()))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        self.arrange(cx, inputs, |x, len, inner| {
            self.reduction.apply(cx, x, len, inner, &mut outputs[0])
        })
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Reduce(self)
    }

    fn before_transpose(&self, axes: &[usize], constants: &[Option<&Tensor>]) -> Option<Hoisted> {
        let listed = constants.get(1).copied()??.view().to_integers("axes").ok()?;
        let listed =
            listed_axes(&listed, 0, axes.len()).ok().filter(|listed| !listed.is_empty())?;
        let mut hoisted = Hoisted::listing(1, &listed, axes);
        if !self.keeps_axes {
            let kept =
                || (0..axes.len()).filter(|axis| !listed.contains(axis)).map(|axis| axes[axis]);
            hoisted.axes =
                kept().map(|axis| kept().filter(|&other| other < axis).count()).collect();
        }
        Some(hoisted)
    }

    fn role(&self) -> Role<'_> {
        if self.reduction.selects() { Role::Select } else { Role::General }
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        let reduced = self.reduced(inputs[0], inputs.get(1).copied());
        SampleRule::First
            .when(reduced.is_ok_and(|(is_reduced, _)| is_reduced.first() == Some(&false)))
    }
}

/// Reduces each channel of an image, of any number of dimensions, to one pixel.
#[derive(Debug)]
pub(crate) struct GlobalPool(pub Reduction);

impl Operator for GlobalPool {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        ensure!(
            x.rank() >= 2,
            Value,
            "the image has shape {:?}, but needs a batch and channels",
            x.shape
        );
        let mut pooled = x.with_shape(x.shape);
        let spatial = &mut pooled.shape[1..x.rank() - 1];
        ensure!(
            !spatial.contains(&0),
            Value,
            "the image is {spatial:?}, so it has no pixels to pool"
        );
        self.0.check(x, spatial.iter().product())?;
        spatial.fill(1);
        single(pooled)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let [_, spatial @ .., channels] = inputs[0].shape() else {
            unreachable!("the rank was checked")
        };
        self.0.apply(cx, inputs[0], spatial.iter().product(), *channels, &mut outputs[0]);
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        if self.0.selects() { Role::Select } else { Role::General }
    }

    fn kind(&self) -> Kind<'_> {
        Kind::GlobalPool(self.0)
    }

    fn sample_rule(&self, _: &[Operand]) -> SampleRule {
        SampleRule::First
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tensor::strides;

    fn over(cx: Context, reduction: Reduction, x: &Tensor, axes: Vec<i64>) -> Tensor {
        let op = Reduce { reduction, keeps_axes: true, defaults_to_all: false };
        evaluate_one(cx, &op, &[x.view(), Tensor::vector(axes).view()]).unwrap()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(100))]

        #[test]
        fn sums_match_a_naive_loop(
            axes in prop::collection::vec((prop::sample::select(vec![0, 1, 2, 3, 17, 300]), any::<bool>()), 0..5),
        ) {
            let shape: Vec<usize> = axes.iter().map(|axis| axis.0).collect();
            prop_assume!(shape.iter().map(|&size| size.max(1)).product::<usize>() < 20_000);
            let values: Vec<f32> = (0..shape.iter().product()).map(|i: usize| (i % 97) as f32).collect();
            let kept: Vec<usize> = axes.iter().map(|&(size, is_reduced)| if is_reduced { 1 } else { size }).collect();
            let (mut sums, strides) = (vec![0.0; kept.iter().product()], strides(&shape));
            for (at, value) in values.iter().enumerate() {
                sums[kept.iter().zip(&strides).fold(0, |out, (size, stride)| out * size + at / stride % size)] += value;
            }
            let x = Tensor::new(&shape, values).unwrap();
            let reduced: Vec<i64> = (0..).zip(&axes).filter(|(_, axis)| axis.1).map(|(at, _)| at).collect();
            for cx in Context::all() {
                let y = over(cx, Reduction::Sum, &x, reduced.clone());
                prop_assert_eq!((y.shape(), y.as_slice::<f32>().unwrap()), (&kept[..], &sums[..]));
            }
        }
    }

    #[test]
    fn a_long_mean_neither_drifts_nor_overflows() {
        let cx = Context::current().unwrap();
        let floats = Tensor::new(&[200_000, 2], vec![0.1f32; 400_000]).unwrap();
        assert_eq!(
            over(cx, Reduction::Mean, &floats, vec![0]).as_slice::<f32>().unwrap(),
            [0.1; 2]
        );
        let integers = Tensor::vector(vec![i64::MAX; 40]);
        assert_eq!(
            over(cx, Reduction::Mean, &integers, vec![0]).as_slice::<i64>().unwrap(),
            [i64::MAX]
        );
    }
}
