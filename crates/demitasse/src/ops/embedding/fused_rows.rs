//! Packing rows as codes with a scale and a bias each, as PyTorch and Caffe2 do, and unpacking them.

use std::sync::Mutex;

use demitasse_kernels::{Bags, Isa, Keys, Poll, RowFormat, Table, encode_row, finite_range};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::table::{check_bits, packed_width};
use crate::context::{Context, lock};
use crate::error::{Result, bail, ensure};
use crate::ops::{List, Operand, Operator, evaluate_one, exactly, single};
use crate::tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut};

/// Packs each row of a float32 or float16 table as codes of 8, 4 or 2 `bits`, a scale and a bias.
///
/// The result is uint8, with the bytes of PyTorch's `embedding_bag_byte_prepack` and its kin. A row
/// lies along the last axis, and its codes must fill whole bytes. Values must be finite, and below 8
/// bits a row's least value and its scale must fit in float16.
///
/// ```
/// use demitasse::{Tensor, dequantize_rows, quantize_rows};
///
/// let table = Tensor::new(&[1, 4], vec![1.0f32, 2.1, 2.9, 4.0])?;
/// let packed = quantize_rows(table.view(), 2)?;
/// assert_eq!(packed.shape(), [1, 5]);
/// assert_eq!(dequantize_rows(packed.view(), 2)?.as_slice::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn quantize_rows(table: TensorView, bits: u32) -> Result<Tensor> {
    evaluate_one(Context::current()?, &QuantizeRows { bits }, &[table])
}

/// The float32 values of rows that [`quantize_rows`] or PyTorch has packed at so many `bits`.
pub fn dequantize_rows(packed: TensorView, bits: u32) -> Result<Tensor> {
    evaluate_one(Context::current()?, &DequantizeRows { bits }, &[packed])
}

#[derive(Debug)]
pub(crate) struct QuantizeRows {
    pub bits: u32,
}

impl Operator for QuantizeRows {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let ([table], bits) = (exactly(inputs)?, check_bits(self.bits)?);
        table.require_dtype("the table", &[DType::F16, DType::F32])?;
        let (shape, in_byte) = (table.shape, 8 / bits);
        let width = shape.last().copied().unwrap_or(0);
        ensure!(width > 0, Value, "the table has shape {shape:?}, but its rows must have values");
        ensure!(
            width.is_multiple_of(in_byte),
            Value,
            "the table has shape {shape:?}, but at {bits} bits its width must be a multiple of {in_byte}"
        );
        single(with_last(DType::U8, shape, width / in_byte + RowFormat::trailer_bytes(bits)))
    }

    /// A refusal may leave some rows written, since finding it first would read the table twice.
    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (table, out) = (inputs[0], &mut outputs[0]);
        let (width, row_bytes) = (last(table.shape()), last(out.shape()));
        let cx = match table.dtype() {
            DType::F16 if !table.is_empty() => cx.with_scratch(4 * width, "a row as float32")?,
            _ => cx,
        };
        let refusals = Mutex::new(Vec::new());
        cx.sized_for(table.len()).for_each_share(out.as_bytes_mut(), row_bytes, |first, out| {
            let mut widened = Vec::new();
            for (index, out) in (first..).zip(out.chunks_mut(row_bytes)) {
                let row = if table.dtype() == DType::F16 {
                    widened.resize(width, 0.0);
                    table.values::<f16>()[index * width..][..width]
                        .convert_to_f32_slice(&mut widened);
                    &widened
                } else {
                    &table.values()[index * width..][..width]
                };
                if let Err(error) = pack(cx.isa, row, index, self.bits as usize, out) {
                    return lock(&refusals).push((index, error));
                }
            }
        });
        let first = lock(&refusals).drain(..).min_by_key(|&(index, _)| index);
        first.map_or(Ok(()), |(_, error)| Err(error))
    }
}

/// Every rounding here decides some code, so the bytes equal PyTorch's only with these very steps.
fn pack(isa: Isa, row: &[f32], index: usize, bits: usize, out: &mut [u8]) -> Result<()> {
    let Some([least, greatest]) = finite_range(isa, row) else {
        let column = row.iter().position(|value| !value.is_finite()).unwrap_or(0);
        let value = row[column];
        bail!(Value, "row {index} of the table has {value} in column {column}, but must be finite");
    };
    let (codes, trailer) = out.split_at_mut(row.len() * bits / 8);
    let (bias, factor, fits) = if bits == 8 {
        let range = greatest - least;
        trailer.copy_from_slice([range / 255.0, least].map(f32::to_le_bytes).as_flattened());
        (least, 255.0 / (range + 1e-8), range.is_finite())
    } else {
        let bias = f16::from_f32(least);
        let scale = f16::from_f32((greatest - bias.to_f32()) / ((1 << bits) - 1) as f32);
        let scale = if scale.to_f32() == 0.0 { f16::ONE } else { scale };
        trailer.copy_from_slice([scale, bias].map(f16::to_le_bytes).as_flattened());
        (bias.to_f32(), scale.to_f32().recip(), bias.is_finite() && scale.is_finite())
    };
    ensure!(
        fits,
        Value,
        "row {index} of the table ranges from {least:?} to {greatest:?}, but at {bits} bits {}",
        match bits {
            8 => "their difference must fit in float32",
            _ => "its least value and its scale must fit in float16",
        }
    );
    encode_row(isa, row, [bias, factor], bits, codes);
    Ok(())
}

#[derive(Debug)]
pub(crate) struct DequantizeRows {
    pub bits: u32,
}

impl Operator for DequantizeRows {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let [packed] = exactly(inputs)?;
        single(with_last(DType::F32, packed.shape, packed_width(packed, self.bits)?))
    }

    /// Each row is looked up as a bag of its own, so a lookup sums exactly these values.
    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        const ROWS: usize = 256;

        let (packed, out) = (inputs[0], &mut outputs[0]);
        let (row_bytes, width) = (last(packed.shape()), last(out.shape()));
        let keys: [i32; ROWS] = std::array::from_fn(|key| key as i32);
        let offsets: [usize; ROWS + 1] = std::array::from_fn(|bag| bag);
        let (keys, format) = (Keys::I32(&keys), RowFormat::Fused { bits: self.bits as usize });
        let out = out.values::<f32>();
        cx.sized_for(out.len() / 4).for_each_share(out, width, |first, out| {
            for (first, out) in (first..).step_by(ROWS).zip(out.chunks_mut(ROWS * width)) {
                let (bytes, offsets) =
                    (&packed.as_bytes()[first * row_bytes..], &offsets[..=out.len() / width]);
                let bags = Bags { keys, offsets, weights: None, mean: false, width };
                let table = Table { bytes, format, padding: None };
                bags.pool_rows(cx.isa, &Poll::never(), &table, out, width);
            }
        });
        Ok(())
    }
}

fn last(shape: &[usize]) -> usize {
    shape[shape.len() - 1]
}

fn with_last(dtype: DType, shape: &[usize], size: usize) -> TensorType {
    TensorType::new(dtype, &[&shape[..shape.len() - 1], &[size]].concat())
}
