//! A constant tensor that stays as its codes, and the operators that decode it piece by piece.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::context::Context;
use crate::error::{Result, bail};
use crate::ops::shape::Gather;
use crate::ops::{List, Operand, Operator, evaluate_one, exactly, single};
use crate::tensor::{
    DType, Shape, Tensor, TensorType, TensorView, TensorViewMut, match_dtype, strides,
};

/// A float32 tensor whose values are looked up when they are needed. As an operator, it takes no
/// input and gives them all.
#[derive(Clone, Debug)]
pub(crate) struct Coded {
    /// For each code, the `1 << per_code_log2` consecutive values that it stands for.
    table: Tensor,
    per_code_log2: u32,
    /// uint8 or uint16.
    codes: Tensor,
    scales: Option<Tensor>,
    start: Position,
    /// Each axis's size, and the distance between neighbours along it.
    axes: SmallVec<[(usize, Position); 4]>,
}

/// An index into the decoded values, and one into the scales.
type Position = [usize; 2];

impl Coded {
    /// `Gather(table, codes)`, if that is valid and each code stands for a power of two of values.
    pub(crate) fn new(table: &Tensor, codes: &Tensor) -> Option<Self> {
        let (&entries, entry) = table.shape().split_first()?;
        let per_code: usize = entry.iter().product();
        let largest = match_dtype!(codes.dtype(), T in [U8 u8, U16 u16] => {
            codes.view().values::<T>().iter().copied().max().map(usize::from)
        }, _ => None)?;
        (table.dtype() == DType::F32 && per_code.is_power_of_two() && largest < entries).then(
            || Self {
                table: table.clone(),
                per_code_log2: per_code.ilog2(),
                codes: codes.clone(),
                scales: None,
                start: [0; 2],
                axes: in_order(&[codes.shape(), entry].concat()),
            },
        )
    }

    pub(crate) fn shape(&self) -> Shape {
        self.axes.iter().map(|axis| axis.0).collect()
    }

    /// The first values, in the given shape.
    pub(crate) fn prefix(&self, shape: &[usize]) -> Option<Self> {
        let is_in_order = self.scales.is_none() && self.axes == in_order(&self.shape());
        is_in_order.then(|| Self { axes: in_order(shape), ..self.clone() })
    }

    /// The product with `scales`, which broadcast to the tensor's shape.
    pub(crate) fn scaled(&self, scales: &Tensor) -> Option<Self> {
        if self.scales.is_some() || scales.dtype() != DType::F32 {
            return None;
        }
        let mut scaled = Self { scales: Some(scales.clone()), ..self.clone() };
        for (axis, own) in scaled.axes.iter_mut().rev().zip(in_order(scales.shape()).iter().rev()) {
            axis.1[1] = if own.0 == 1 { 0 } else { own.1[0] };
        }
        Some(scaled)
    }

    pub(crate) fn transposed(&self, axes: &[usize]) -> Self {
        Self { axes: axes.iter().map(|&axis| self.axes[axis]).collect(), ..self.clone() }
    }

    /// The width of a value's code.
    pub(crate) fn bits(&self) -> u32 {
        (8 * self.codes.dtype().size() as u32) >> self.per_code_log2
    }

    fn tensor_type(&self) -> TensorType {
        TensorType { dtype: DType::F32, shape: self.shape() }
    }

    fn narrowed(&self, axis: usize, range: Range<usize>) -> Self {
        let mut part = self.clone();
        part.start = advanced(self.start, self.axes[axis].1, range.start);
        part.axes[axis].0 = range.len();
        part
    }

    fn decode(&self, start: Position, axes: &[(usize, Position)], out: &mut [f32]) {
        match *axes {
            _ if out.is_empty() => {}
            [] => self.decode(start, &[(1, [0; 2])], out),
            [(_, step)] => {
                let (table, shift) = (self.table.view().values::<f32>(), self.per_code_log2);
                let scales =
                    self.scales.as_ref().map_or(&[1f32][..], |scales| scales.view().values());
                match_dtype!(self.codes.dtype(), T in [U8 u8, U16 u16] => {
                    let codes = self.codes.view().values::<T>();
                    for (index, out) in out.iter_mut().enumerate() {
                        let [at, scale] = advanced(start, step, index);
                        let entry = (usize::from(codes[at >> shift]) << shift) + (at & ((1 << shift) - 1));
                        *out = table[entry] * scales[scale];
                    }
                });
            }
            [(size, step), ref inner @ ..] => {
                for (index, out) in out.chunks_mut(out.len() / size).enumerate() {
                    self.decode(advanced(start, step, index), inner, out);
                }
            }
        }
    }
}

fn in_order(shape: &[usize]) -> SmallVec<[(usize, Position); 4]> {
    shape.iter().zip(strides(shape)).map(|(&size, stride)| (size, [stride, 0])).collect()
}

fn advanced(start: Position, step: Position, count: usize) -> Position {
    [start[0] + step[0] * count, start[1] + step[1] * count]
}

impl Operator for Coded {
    fn infer(&self, _: &[Operand]) -> Result<List<TensorType>> {
        single(self.tensor_type())
    }

    fn run(&self, _: Context, _: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        self.decode(self.start, &self.axes, outputs[0].values());
        Ok(())
    }
}

/// `Gather` along the first axis of a coded table. It decodes only the rows that its input names.
#[derive(Debug)]
pub(crate) struct CodedRows(pub Coded);

impl Operator for CodedRows {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [indices] = exactly(inputs)?;
        Gather { axis: 0 }.infer(&[(&self.0.tensor_type()).into(), indices])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (Self(table), indices) = (self, inputs[0].to_integers("indices")?);
        let ((rows, step), row_axes) = (table.axes[0], &table.axes[1..]);
        let size = rows as i64;
        if let Some(at) = indices.iter().position(|index| !(-size..size).contains(index)) {
            bail!(Index, "indices[{at}] is {}, but axis 0 has size {size}", indices[at]);
        }
        let (out, row_len) =
            (outputs[0].values::<f32>(), row_axes.iter().map(|axis| axis.0).product());
        cx.sized_for(out.len()).for_each_share(out, row_len, |first, out| {
            for (out, index) in out.chunks_mut(row_len).zip(&indices[first..]) {
                table.decode(
                    advanced(table.start, step, index.rem_euclid(size) as usize),
                    row_axes,
                    out,
                );
            }
        });
        Ok(())
    }
}

/// A convolution or a matrix product whose weights are decoded a tile of filters at a time.
#[derive(Debug)]
pub(crate) struct CodedLayer {
    /// Takes an input and weights, and gives one value for each filter along its last axis.
    pub layer: Arc<dyn Operator>,
    pub weights: Coded,
    /// The axis of the weights that counts the filters, if they can be split along it.
    pub filter_axis: Option<usize>,
}

impl Operator for CodedLayer {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [x] = exactly(inputs)?;
        self.layer.infer(&[x, (&self.weights.tensor_type()).into()])
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        /// As many filters as the kernel takes at once.
        const TILE: usize = 64;

        let Some(axis) = self.filter_axis else {
            let weights = evaluate_one(cx, &self.weights, &[])?;
            return self.layer.run(cx, &[inputs[0], weights.view()], outputs);
        };
        let (filters, out) = (self.weights.axes[axis].0, outputs[0].values::<f32>());
        for first in (0..filters).step_by(TILE) {
            let tile = first..filters.min(first + TILE);
            let weights = evaluate_one(cx, &self.weights.narrowed(axis, tile.clone()), &[])?;
            let part = evaluate_one(cx, &*self.layer, &[inputs[0], weights.view()])?;
            for (out, part) in
                out.chunks_mut(filters).zip(part.view().values::<f32>().chunks(tile.len()))
            {
                out[tile.clone()].copy_from_slice(part);
            }
        }
        Ok(())
    }
}
