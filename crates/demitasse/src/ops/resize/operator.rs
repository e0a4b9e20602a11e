//! The operator that resizes an image.

use super::blend::{Blend, Keep};
use super::sampling::{Alignment, Filter, Nearest, Sampling};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::ops::shape::{Run, Transpose, filler_from, integers, listed_axes, rearrange};
use crate::ops::{Kind, List, Operand, Operator, Role, SampleRule, exactly, single};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut, match_dtype};

/// Inputs: the image, the region to crop, the scales and the sizes. One of the last two is empty.
#[derive(Clone, Debug)]
pub(crate) struct Resize {
    /// What would give the image the order in which `axes` and the other inputs count its axes.
    pub order: Transpose,
    pub method: Method,
    pub alignment: Alignment,
    pub aspect: Aspect,
    /// The axes that the other inputs speak of. Empty for all of them.
    pub axes: Vec<i64>,
    /// The value of positions outside a cropped input.
    pub outside: f32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Method {
    Nearest(Nearest),
    Blend(Filter),
}

/// How the sizes are met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Aspect {
    /// Exactly.
    Stretch,
    /// By the largest common scale that exceeds none of them.
    Fit,
    /// By the smallest common scale that reaches all of them.
    Cover,
}

impl Resize {
    /// The same on an image that has been transposed by `axes`, whose result is then transposed too.
    pub(crate) fn after_transpose(&self, axes: &[usize]) -> Result<Self> {
        let moved =
            |old: usize| axes.iter().position(|&axis| axis == old).expect("it is a permutation");
        let order = Transpose::Axes(self.order.axes(axes.len())?.into_iter().map(moved).collect());
        Ok(Self { order, ..self.clone() })
    }

    /// Into how many equal parts of the input's values every result divides, if that is so.
    pub(crate) fn parts(&self, inputs: &[Operand]) -> Option<usize> {
        let Method::Blend(Filter { cubic: None, .. }) = self.method else { return None };
        self.samplings(inputs)
            .ok()?
            .iter()
            .try_fold(1usize, |parts, axis| parts.checked_mul(axis.parts()?))
    }

    /// One sampling for each axis of the image.
    pub(super) fn samplings(&self, inputs: &[Operand]) -> Result<Vec<Sampling>> {
        let [x, region, scales, sizes] = exactly(inputs)?;
        let own_axis = self.order.axes(x.rank())?;
        let axes = listed_axes(&self.axes, x.rank(), x.rank())?;
        let before: Shape = axes.iter().map(|&axis| x.shape[own_axis[axis]]).collect();
        let targets = match (scales.len(), sizes.len()) {
            (count, 0) if count == axes.len() => by_scales(&before, &floats(scales, "scales")?)?,
            (0, count) if count == axes.len() => {
                self.by_sizes(&before, &integers(sizes, "sizes")?)?
            }
            (scales, sizes) => bail!(
                Value,
                "there are {scales} scales and {sizes} sizes, but must be {} of one and none of the other",
                axes.len()
            ),
        };
        let is_cropped = self.alignment == Alignment::Crop && region.len() > 0;
        let region = if is_cropped { floats(region, "roi")? } else { Vec::new() };
        ensure!(
            !is_cropped || region.len() == 2 * axes.len(),
            Value,
            "roi is {region:?}, but must have {} numbers",
            2 * axes.len()
        );

        let alignment = self.alignment;
        let kept = |&input: &usize| Sampling {
            input,
            output: input,
            scale: 1.0,
            region: [0.0, 1.0],
            alignment,
        };
        let mut samplings: Vec<_> = x.shape.iter().map(kept).collect();
        for (at, (&axis, (output, scale))) in axes.iter().zip(targets).enumerate() {
            let sampling = &mut samplings[own_axis[axis]];
            (sampling.output, sampling.scale) = (output, scale);
            if is_cropped {
                sampling.region = [region[at], region[axes.len() + at]];
            }
        }
        Ok(samplings)
    }

    /// The new size and the scale of each axis.
    fn by_sizes(&self, before: &[usize], sizes: &[i64]) -> Result<Vec<(usize, f64)>> {
        let pairs = before.iter().zip(sizes);
        ensure!(
            pairs.clone().all(|(&old, &new)| new == 0 || (new > 0 && old > 0)),
            Value,
            "sizes {before:?} cannot be resized to {sizes:?}"
        );
        let exact = pairs.map(|(&old, &new)| (new as usize, new as f64 / old as f64));
        let scales = exact.clone().map(|(_, scale)| scale);
        let scale = match self.aspect {
            Aspect::Stretch => return Ok(exact.collect()),
            Aspect::Fit => scales.fold(f64::INFINITY, f64::min),
            Aspect::Cover => scales.fold(0.0, f64::max),
        };
        Ok(before.iter().map(|&old| ((old as f64 * scale).round() as usize, scale)).collect())
    }
}

fn by_scales(before: &[usize], scales: &[f64]) -> Result<Vec<(usize, f64)>> {
    ensure!(
        scales.iter().all(|scale| scale.is_finite() && *scale > 0.0),
        Value,
        "scales is {scales:?}, but each must be positive and finite"
    );
    let target = |(&old, &scale): (&usize, &f64)| {
        // Exporters multiply in float32, where 10 * 0.7 reaches 7. It cannot count past 2^24, though.
        let size = old as f64 * scale;
        (if size < f64::from(1 << 24) { size as f32 as usize } else { size as usize }, scale)
    };
    Ok(before.iter().zip(scales).map(target).collect())
}

fn floats(list: Operand, name: &str) -> Result<Vec<f64>> {
    list.require_dtype(name, &[DType::F32, DType::F64])?;
    let list = list.values()?;
    Ok(match list.dtype() {
        DType::F32 => list.values::<f32>().iter().copied().map(f64::from).collect(),
        _ => list.values().to_vec(),
    })
}

impl Operator for Resize {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let shape: Shape = self.samplings(inputs)?.iter().map(|axis| axis.output).collect();
        if let Method::Blend(_) = self.method {
            inputs[0].require_dtype(
                "the image to interpolate",
                &[DType::F32, DType::F64, DType::U8, DType::I8, DType::I32],
            )?;
        }
        single(inputs[0].with_shape(&shape))
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (x, out) = (inputs[0], &mut outputs[0]);
        let samplings =
            self.samplings(&inputs.iter().map(|&input| input.into()).collect::<List<_>>())?;
        match self.method {
            _ if out.shape().contains(&0) => Ok(()),
            Method::Nearest(rule) => self.pick(cx, x, &samplings, rule, out),
            Method::Blend(filter) if !x.dtype().is_float() => {
                self.blend_integers(cx, x, &samplings, filter, out)
            }
            Method::Blend(filter) => self.blend(cx, x, &samplings, filter, out),
        }
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Resize(self)
    }

    fn role(&self) -> Role<'_> {
        match self.method {
            Method::Nearest(_) if self.alignment != Alignment::Crop => Role::Select,
            _ => Role::General,
        }
    }

    fn sample_rule(&self, inputs: &[Operand]) -> SampleRule {
        let is_kept = |first: &Sampling| first.is_identity() && self.aspect == Aspect::Stretch;
        SampleRule::First.when(
            self.samplings(inputs).is_ok_and(|samplings| samplings.first().is_some_and(is_kept)),
        )
    }
}

impl Resize {
    fn pick(
        &self,
        mut cx: Context,
        x: TensorView,
        samplings: &[Sampling],
        rule: Nearest,
        out: &mut TensorViewMut,
    ) -> Result<()> {
        // Every row reads the same columns, so each axis is worked out once. -1 is outside.
        let mut table = |sampling: &Sampling| {
            let mut table = cx.zeros(DType::I64, &[sampling.output])?;
            for (position, source) in table.view_mut().values::<i64>().iter_mut().enumerate() {
                *source = sampling.nearest(rule, position).map_or(-1, |pixel| pixel as i64);
            }
            Ok(table)
        };
        let tables =
            samplings.iter().map(|axis| (!axis.is_identity()).then(|| table(axis)).transpose());
        let tables = tables.collect::<Result<Vec<_>>>()?;
        let tables: Vec<_> =
            tables.iter().map(|table| Some(table.as_ref()?.view().values::<i64>())).collect();
        let filler = filler_from(self.outside, x.dtype());
        rearrange(cx, x, filler.as_bytes(), out, |axis, position| match tables[axis] {
            Some(table) => Run { source: table[position].try_into().ok(), len: 1 },
            None => Run { source: Some(position), len: samplings[axis].output - position },
        });
        Ok(())
    }

    /// Blends in float64. As in ONNX Runtime, a plain linear blend rounds toward zero, and others to nearest.
    fn blend_integers(
        &self,
        mut cx: Context,
        x: TensorView,
        samplings: &[Sampling],
        filter: Filter,
        out: &mut TensorViewMut,
    ) -> Result<()> {
        /// More than the error of the weights, so that a flat area keeps its value.
        const SLACK: f64 = 1e-5;
        let (mut wide, mut blended) =
            (cx.zeros(DType::F64, x.shape())?, cx.zeros(DType::F64, out.shape())?);
        let shift = if filter.cubic.is_none() && !filter.antialiases { SLACK } else { 0.5 };
        match_dtype!(x.dtype(), T in [U8 u8, I8 i8, I32 i32] => {
            wide.view_mut().values::<f64>().iter_mut().zip(x.values::<T>()).for_each(|(out, &x)| *out = x.into());
            self.blend(cx, wide.view(), samplings, filter, &mut blended.view_mut())?;
            for (out, &value) in out.values::<T>().iter_mut().zip(blended.view().values::<f64>()) {
                *out = (value + shift.copysign(value)) as T;
            }
        });
        Ok(())
    }

    fn blend(
        &self,
        cx: Context,
        x: TensorView,
        samplings: &[Sampling],
        filter: Filter,
        out: &mut TensorViewMut,
    ) -> Result<()> {
        match_dtype!(x.dtype(), T in floats => {
            let (weight, outside) = (&|_: &Sampling, weight: f64| weight as T, self.outside as T);
            Blend { samplings, filter, weight, outside }.run(cx, x, &Keep, out.values())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::evaluate_one;
    use crate::tensor::Tensor;

    const LINEAR: Method =
        Method::Blend(Filter { cubic: None, antialiases: false, drops_outside: false });

    fn resize(method: Method, alignment: Alignment, row: &[f32], scale: f32) -> Result<Vec<f32>> {
        let order = Transpose::CHANNELS_FIRST;
        let op = Resize {
            order,
            method,
            alignment,
            aspect: Aspect::Stretch,
            axes: vec![2],
            outside: 0.0,
        };
        let x = Tensor::new(&[1, row.len(), 1], row.to_vec())?;
        let (scales, none) = (Tensor::vector(vec![scale]), Tensor::vector(Vec::<f32>::new()));
        let y =
            evaluate_one(Context::current()?, &op, &[&x, &none, &scales, &none].map(Tensor::view))?;
        Ok(y.as_slice()?.to_vec())
    }

    #[test]
    fn blending_holds_the_edges_and_keeps_infinities_apart() {
        assert_eq!(
            resize(LINEAR, Alignment::HalfPixel, &[0.0, 4.0], 2.0).unwrap(),
            [0.0, 1.0, 3.0, 4.0]
        );
        let infinite = resize(LINEAR, Alignment::Corners, &[1.0, f32::INFINITY], 1.5).unwrap();
        assert_eq!(infinite, [1.0, f32::INFINITY, f32::INFINITY]);
    }

    #[test]
    fn a_rounded_scale_picks_the_pixels_that_were_meant() {
        let row: Vec<f32> = (0..10u8).map(f32::from).collect();
        let floor =
            |scale| resize(Method::Nearest(Nearest::Floor), Alignment::Asymmetric, &row, scale);
        assert_eq!(floor(0.6).unwrap(), [0.0, 1.0, 3.0, 5.0, 6.0, 8.0]);
        assert_eq!(floor(0.7).unwrap().len(), 7);
        assert!([0.0, -1.0, f32::NAN, f32::MAX].into_iter().all(|scale| floor(scale).is_err()));
    }
}
