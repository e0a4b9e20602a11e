//! Growing or cropping a tensor at the ends of its axes.

use super::{Run, filler_from, integers, listed_axes, rearrange};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::{Hoisted, Kind, List, Operand, Operator, Role, SampleRule, exactly, single};
use crate::tensor::{DType, Shape, Tensor, TensorType, TensorView, TensorViewMut};

/// Inputs: `x`; the pads before each axis and then those after each; the constant; and the axes.
/// An empty constant is zero, and empty axes are all of them. Negative pads crop, before any pad is added.
#[derive(Debug)]
pub(crate) struct Pad {
    pub mode: PadMode,
}

/// What the new positions hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PadMode {
    Constant,
    /// The mirror image, without repeating the edge.
    Reflect,
    Edge,
    Wrap,
}

/// One axis of the output: `before` new positions, `kept` ones from `start` of the input, then new ones.
#[derive(Clone, Copy)]
struct Margins {
    before: usize,
    start: usize,
    kept: usize,
    total: usize,
}

impl Pad {
    fn margins(&self, inputs: &[Operand]) -> Result<Vec<Margins>> {
        let [x, pads, _, axes] = exactly(inputs)?;
        let pads = integers(pads, "pads")?;
        let axes = listed_axes(&integers(axes, "axes")?, x.rank(), x.rank())?;
        let count = axes.len();
        ensure!(
            pads.len() == 2 * count,
            Value,
            "pads is {pads:?}, but must have {} numbers",
            2 * count
        );
        let whole = |&size: &usize| Margins { before: 0, start: 0, kept: size, total: size };
        let mut margins: Vec<_> = x.shape.iter().map(whole).collect();
        for (at, &axis) in axes.iter().enumerate() {
            let size = x.shape[axis] as i128;
            let (before, after) = (i128::from(pads[at]), i128::from(pads[count + at]));
            let Ok(total) = usize::try_from(before + size + after) else {
                bail!(
                    Value,
                    "axis {axis} has size {size}, which pads {before} and {after} do not fit"
                );
            };
            let kept = (size + before.min(0) + after.min(0)).max(0) as usize;
            ensure!(
                kept > 0 || total == 0 || self.mode == PadMode::Constant,
                Value,
                "axis {axis} has no elements left to pad it with"
            );
            let (before, start) = (before.max(0) as usize, (-before).max(0) as usize);
            margins[axis] = Margins { before: before.min(total), start, kept, total };
        }
        Ok(margins)
    }

    /// The padding before and after each axis, if all that this does is add zeros to floats.
    pub(crate) fn added_zeros(&self, inputs: &[Operand]) -> Option<Vec<[usize; 2]>> {
        let constant = inputs.get(2)?.values().ok()?;
        let is_zero = constant.is_empty() || constant.as_slice::<f32>().ok()? == [0.0];
        let added = |(margins, &size): (Margins, &usize)| {
            (margins.kept == size).then(|| [margins.before, margins.total - margins.before - size])
        };
        let margins =
            self.margins(inputs).ok().filter(|_| self.mode == PadMode::Constant && is_zero)?;
        margins.into_iter().zip(inputs[0].shape).map(added).collect()
    }

    fn run_at(&self, Margins { before, start, kept, total }: Margins, position: usize) -> Run {
        let offset = position as isize - before as isize;
        if let Ok(offset) = usize::try_from(offset)
            && offset < kept
        {
            return Run { source: Some(start + offset), len: kept - offset };
        }
        match self.mode {
            PadMode::Constant => {
                Run { source: None, len: if offset < 0 { before } else { total } - position }
            }
            PadMode::Edge => Run::one(if offset < 0 { start } else { start + kept - 1 }),
            PadMode::Wrap => Run::one(start + offset.rem_euclid(kept as isize) as usize),
            PadMode::Reflect => {
                let period = (2 * kept - 2).max(1);
                let phase = offset.unsigned_abs() % period;
                Run::one(start + phase.min(period - phase))
            }
        }
    }
}

impl Operator for Pad {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x, _, constant, _] = exactly(inputs)?;
        // Where the constant is an attribute, it is float32 whatever the input's width.
        let fits =
            constant.dtype == x.dtype || (constant.dtype == DType::F32 && x.dtype.is_float());
        ensure!(
            constant.len() <= 1,
            Value,
            "the constant has shape {:?}, but must be a scalar",
            constant.shape
        );
        ensure!(
            fits || constant.len() == 0,
            Type,
            "the constant is {}, but the input is {}",
            constant.dtype,
            x.dtype
        );
        let shape: Shape = self.margins(inputs)?.iter().map(|margins| margins.total).collect();
        single(x.with_shape(&shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, constant) = (inputs[0], inputs[2]);
        let margins =
            self.margins(&inputs.iter().map(|&input| input.into()).collect::<List<_>>())?;
        let filler = match constant.as_slice::<f32>() {
            Ok(&[value]) => filler_from(value, x.dtype()),
            _ => constant.to_tensor()?,
        };
        rearrange(cx, x, filler.as_bytes(), &mut outputs[0], |axis, position| {
            self.run_at(margins[axis], position)
        });
        Ok(())
    }

    fn role(&self) -> Role<'_> {
        if self.mode == PadMode::Constant { Role::General } else { Role::Select }
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Pad(self)
    }

    fn before_transpose(&self, axes: &[usize], constants: &[Option<&Tensor>]) -> Option<Hoisted> {
        let listed = constants[3]?.view().to_integers("axes").ok()?;
        Some(Hoisted::listing(3, &listed_axes(&listed, axes.len(), axes.len()).ok()?, axes))
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        let is_whole = |first: &Margins| [first.kept, first.total] == [inputs[0].shape[0]; 2];
        SampleRule::First
            .when(self.margins(inputs).is_ok_and(|margins| margins.first().is_some_and(is_whole)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::evaluate_one;

    fn pad(mode: PadMode, pads: [i64; 2]) -> Result<Vec<u8>> {
        let (x, pads) = (Tensor::vector(vec![1u8, 2, 3]), Tensor::vector(pads.to_vec()));
        let (constant, axes) = (Tensor::scalar(9u8), Tensor::vector(Vec::<i64>::new()));
        let inputs = [&x, &pads, &constant, &axes].map(Tensor::view);
        Ok(evaluate_one(Context::current()?, &Pad { mode }, &inputs)?.as_bytes().to_vec())
    }

    #[test]
    fn pads_may_be_longer_than_the_axis() {
        assert_eq!(pad(PadMode::Constant, [4, 1]).unwrap(), [9, 9, 9, 9, 1, 2, 3, 9]);
        assert_eq!(pad(PadMode::Edge, [4, 1]).unwrap(), [1, 1, 1, 1, 1, 2, 3, 3]);
        assert_eq!(pad(PadMode::Reflect, [4, 1]).unwrap(), [1, 2, 3, 2, 1, 2, 3, 2]);
        assert_eq!(pad(PadMode::Wrap, [4, 1]).unwrap(), [3, 1, 2, 3, 1, 2, 3, 1]);
    }

    #[test]
    fn negative_pads_crop_first() {
        assert_eq!(pad(PadMode::Wrap, [-1, 2]).unwrap(), [2, 3, 2, 3]);
        assert_eq!(pad(PadMode::Constant, [3, -4]).unwrap(), [9, 9]);
        assert!(pad(PadMode::Edge, [3, -4]).is_err());
        assert!(pad(PadMode::Constant, [i64::MIN, 0]).is_err());
        assert!(pad(PadMode::Constant, [i64::MAX, i64::MAX]).is_err());
    }
}
