//! A layer of packed integer weights whose input's zero point is known only when it runs.

use std::sync::Arc;

use demitasse_kernels::{
    Activation, Activations, Affine, Axis, Coding, Convolution, Epilogue, FilterShape, Filters,
    Isa, Outputs, Recipe, WeightRange, map1,
};

use super::Geometry;
use super::geometry::convolve;
use super::report::{Report, family};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::limits::Memory;
use crate::ops::matrix::WholeSet;
use crate::ops::{Kind, List, Operand, Operator, single};
use crate::tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut};

/// Inputs: bytes, their zero point, and the operand of each [`Fusion`] that has one.
#[derive(Clone, Debug)]
pub(crate) struct IntegerLayer {
    geometry: Geometry,
    shape: FilterShape,
    recipe: Recipe,
    filters: Arc<Filters>,
    /// The sum of each filter's weights.
    totals: Arc<[i32]>,
    pub fusion: Fusion,
}

/// How far the layer takes its sums. Each includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fusion {
    Integers,
    Floats,
    /// Times one number, or one for each filter.
    Scaled,
    /// Plus a bias: one number, or one for each filter.
    Biased,
    /// Plus a tensor of the output's shape.
    Added,
}

impl IntegerLayer {
    /// `row` writes a filter's weights, which span no more than a byte.
    pub(super) fn new(
        isa: Isa,
        memory: &mut Memory,
        (geometry, shape): (Geometry, FilterShape),
        row: &dyn Fn(usize, &mut [i16]),
    ) -> Result<Self> {
        const BYTES: Coding = Coding { levels: 256, first: 0, gap: 1, pad: 0 };

        let (mut weights, mut used) = (vec![0; shape.filter_len()], WholeSet::new());
        let total = |filter| {
            row(filter, &mut weights);
            used.extend(&weights);
            weights.iter().fold(0i32, |total, &weight| total.wrapping_add(weight.into()))
        };
        let totals = (0..shape.filters).map(total).collect();
        let Some(recipe) =
            Recipe::new(isa, shape, (WeightRange::of(&used.values()), None), BYTES, Outputs::Any)
        else {
            bail!(
                Unsupported,
                "a sum of {} products of these weights could overflow int32",
                weights.len()
            );
        };
        memory.take(recipe.bytes(), "packing the weights")?;
        let filters = Arc::new(recipe.pack(row, &|_, _| {}));
        Ok(Self { geometry, shape, recipe, filters, totals, fusion: Fusion::Integers })
    }

    pub(crate) fn at(&self, fusion: Fusion) -> Self {
        Self { fusion, ..self.clone() }
    }

    /// Fills `out` for an input of this `shape`, which has one zero point or one for each row.
    pub(super) fn multiply(
        &self,
        mut cx: Context,
        (input, zero_points): (TensorView, &[i32]),
        operands: &[TensorView],
        out: &mut TensorViewMut,
    ) -> Result<()> {
        // With its top bit flipped, a signed byte is 128 more as an unsigned one.
        let flip = if input.dtype() == DType::I8 { 0x80 } else { 0 };
        let zero_point = zero_points[0] + i32::from(flip);
        let (mut axes, _) = self.geometry.place(input.shape(), self.shape)?;
        let mut copy = None;
        if flip != 0 || axes.iter().any(|axis| axis.pad_before + axis.pad_after > 0) {
            copy = Some(self.padded(&mut cx, input, &mut axes, [flip, zero_point as u8])?);
        }
        let bytes = copy.as_ref().map_or(input.as_bytes(), Tensor::as_bytes);
        let epilogue = &self.epilogue(zero_point, operands);
        let residual = operands.get(2).map(|residual| Activations::Floats(residual.values()));
        let conv = Convolution {
            axes,
            input: Activations::Levels(bytes),
            filters: &self.filters,
            epilogue,
            residual,
        };
        convolve(cx, conv, out)?;
        if zero_points.len() > 1 {
            let rows = out.values::<i32>().chunks_mut(self.shape.filters);
            for (sums, own) in rows.zip(zero_points.iter().cycle()) {
                let gap = zero_points[0] - own;
                sums.iter_mut()
                    .zip(&*self.totals)
                    .for_each(|(sum, total)| *sum = sum.wrapping_add(gap.wrapping_mul(*total)));
            }
        }
        Ok(())
    }

    fn epilogue(&self, zero_point: i32, operands: &[TensorView]) -> Epilogue {
        let terms = |at: usize, default: &'static [f32]| {
            operands.get(at).map_or(default, |terms| terms.values()).iter().copied().cycle()
        };
        let terms = terms(0, &[1.0]).zip(terms(1, &[0.0])).take(self.shape.filters);
        let terms: Vec<_> =
            terms.map(|(scale, bias)| Affine { scale, bias, residual_scale: 1.0 }).collect();
        let activation = if self.fusion == Fusion::Integers {
            Activation::KeepInteger
        } else {
            Activation::NONE
        };
        Epilogue::new(&terms, activation)
            .with_offsets(self.totals.iter().map(|total| total.wrapping_mul(-zero_point)))
    }

    /// The input with its bits flipped and its border in place, since packed filters pad with a byte
    /// that they have chosen. `axes` then have no padding.
    fn padded(
        &self,
        cx: &mut Context,
        input: TensorView,
        axes: &mut [Axis; 2],
        [flip, pad]: [u8; 2],
    ) -> Result<Tensor> {
        let [height, width] = *axes;
        *axes = axes.map(|axis| Axis {
            input: axis.pad_before + axis.input + axis.pad_after,
            pad_before: 0,
            pad_after: 0,
            ..axis
        });
        let images = if matches!(self.geometry, Geometry::Dense) { 1 } else { input.shape()[0] };
        let channels = self.shape.channels * self.shape.groups;
        let mut copy = cx.zeros(DType::U8, &[images, axes[0].input, axes[1].input, channels])?;
        let mut out = copy.view_mut();
        let out = out.as_bytes_mut();
        if matches!(self.geometry, Geometry::Dense) {
            map1(cx.isa, input.as_bytes(), out, move |byte| byte ^ flip);
            return Ok(copy);
        }
        out.fill(pad);
        for (index, row) in input.as_bytes().chunks((width.input * channels).max(1)).enumerate() {
            let down =
                index / height.input * axes[0].input + height.pad_before + index % height.input;
            let start = (down * axes[1].input + width.pad_before) * channels;
            map1(cx.isa, row, &mut out[start..][..row.len()], move |byte| byte ^ flip);
        }
        Ok(copy)
    }
}

/// Checks an input of bytes, and its zero point. Only a matrix product may have one for each row.
pub(super) fn check_input(input: Operand, zero_point: Operand, has_rows: bool) -> Result<()> {
    input.require_dtype("the input", &[DType::U8, DType::I8])?;
    if zero_point.is_absent() {
        return Ok(());
    }
    zero_point.require_dtype("the input's zero point", &[input.dtype])?;
    let is_by_row = match (input.shape, zero_point.shape) {
        ([.., rows, _], [len]) => rows == len,
        ([outer @ .., _], [own @ .., 1]) => outer == own,
        _ => false,
    };
    ensure!(
        zero_point.len() == 1 || has_rows && is_by_row,
        Value,
        "the input's zero point has shape {:?}, but must have one value, or one for each row of a matrix",
        zero_point.shape
    );
    Ok(())
}

/// The numbers in a tensor of bytes, or a zero if it is empty.
pub(super) fn zero_points(given: TensorView) -> Vec<i32> {
    let number =
        |&byte: &u8| if given.dtype() == DType::I8 { i32::from(byte as i8) } else { byte.into() };
    if given.is_empty() { vec![0] } else { given.as_bytes().iter().map(number).collect() }
}

impl Operator for IntegerLayer {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        check_input(inputs[0], inputs[1], matches!(self.geometry, Geometry::Dense))?;
        let dtype = if self.fusion == Fusion::Integers { DType::I32 } else { DType::F32 };
        single(TensorType { dtype, shape: self.geometry.place(inputs[0].shape, self.shape)?.1 })
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        self.multiply(cx, (inputs[0], &zero_points(inputs[1])), &inputs[2..], &mut outputs[0])
    }

    fn kind(&self) -> Kind<'_> {
        Kind::IntegerLayer(self)
    }

    fn report(&self, _: Memory, _: &[Option<&TensorType>]) -> Option<Report> {
        Some(Report {
            kernel: family(self.recipe.method()),
            microkernel: Some(self.recipe.name()),
            weight_bits: Some(8),
            activation_bits: Some(8),
            why_float: None,
        })
    }
}
