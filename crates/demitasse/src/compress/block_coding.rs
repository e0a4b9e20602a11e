//! Coding a matrix with one codebook of whole numbers, and a scale for each block of a row.

use demitasse_kernels::{Order, Precision, QuantMatrix, Scales, Scheme, Values};
use half::f16;

use super::codebook::{check_finite, fit_codebook};
use super::feedback::{Feedback, LANES};
use crate::context::Context;
use crate::error::{Result, bail, ensure};
use crate::formats::rewrite::{Coded, Scaling};
use crate::ops::Operand;
use crate::tensor::{DType, Tensor, TensorView};

/// The entries of a codebook of up to 16 lie within this distance of zero. Kernels without dot
/// products are slower on a wider span, and finer steps gain next to nothing.
pub(super) const REACH: f32 = 32.0;

/// The widest codes that have blocks.
pub(super) const MAX_BLOCK_BITS: u32 = 8;

/// Codes the rows of a matrix in blocks, as [`Compressor`](crate::Compressor) does a dense layer's.
///
/// Returns a float32 codebook, uint8 codes in the shape of `weights`, and float32 scales of shape
/// `[rows, blocks]`. A weight is `codebook[code] * scale`. `weights` is float32 and finite, its rows
/// are a multiple of 16 long, and `bits` is from 1 to 8. The entries are whole numbers times one power
/// of two, so that integer kernels can use them.
///
/// ```
/// let weights = demitasse::Tensor::new(&[2, 64], (0..128).map(|at| at as f32).collect())?;
/// let (codebook, codes, scales) = demitasse::encode_blocks(weights.view(), 4)?;
/// assert_eq!((codes.shape(), scales.shape()), (&[2, 64][..], &[2, 2][..]));
/// assert!(codebook.len() <= 16);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn encode_blocks(weights: TensorView, bits: u32) -> Result<(Tensor, Tensor, Tensor)> {
    ensure!(
        (1..=MAX_BLOCK_BITS).contains(&bits),
        Value,
        "bits is {bits}, but must be from 1 to 8 for blocks"
    );
    Operand::from(weights).require_dtype("the tensor of weights", &[DType::F32])?;
    let [rows, columns] = Operand::from(weights).dims("the tensor of weights")?;
    let Some(block) = block_length(columns, bits, None).filter(|_| rows > 0) else {
        bail!(
            Value,
            "the weights are {rows} by {columns}, but must have rows, of a multiple of 16"
        );
    };
    check_finite(weights.values())?;
    let coded =
        code_blocks(Context::current()?, Matrix::new(weights, 0), [bits as usize, block], None);
    let codes = Tensor::new(&[rows, columns], coded.packed_codes(8, 0))?;
    let scales = Tensor::new(&[rows, columns / block], coded.scales().collect())?;
    Ok((Tensor::vector(coded.codebook().to_vec()), codes, scales))
}

/// The length of a block in rows of `columns` weights, if one that the kernels take divides them. Wide
/// codes get longer blocks, which cost them little accuracy. A `span` sets the greatest length instead.
pub(super) fn block_length(columns: usize, bits: u32, span: Option<usize>) -> Option<usize> {
    let usual = if bits > 4 { 128 } else { 32 };
    let lengths = [128, 64, 32, 48, 16];
    let lengths =
        &lengths[lengths.partition_point(|&length| length > span.unwrap_or(usual).max(48))..];
    lengths
        .iter()
        .copied()
        .find(|&length| columns > 0 && columns.is_multiple_of(length) && bits <= MAX_BLOCK_BITS)
}

/// A tensor of two axes, either of which may count the rows.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    pub rows: usize,
    pub columns: usize,
    is_transposed: bool,
}

impl<'a> Matrix<'a> {
    pub(super) fn new(tensor: TensorView<'a>, axis: usize) -> Self {
        let (rows, columns) = (tensor.shape()[axis], tensor.shape()[1 - axis]);
        Self { values: tensor.values(), rows, columns, is_transposed: axis == 1 }
    }

    /// Calls `visit` with the number and the values of each of the `rows`.
    pub(super) fn for_each_row(
        self,
        rows: std::ops::Range<usize>,
        mut visit: impl FnMut(usize, &[f32]),
    ) {
        let mut buffer = Vec::new();
        for first in rows.clone().step_by(LANES) {
            let part = self.read(first, LANES.min(rows.end - first), &mut buffer);
            (first..).zip(part.chunks(self.columns)).for_each(|(row, values)| visit(row, values));
        }
    }

    fn read<'b>(self, first: usize, count: usize, buffer: &'b mut Vec<f32>) -> &'b [f32]
    where
        'a: 'b,
    {
        if !self.is_transposed {
            return &self.values[first * self.columns..][..count * self.columns];
        }
        buffer.resize(count * self.columns, 0.0);
        for (column, values) in self.values.chunks(self.rows).enumerate() {
            for (row, &value) in values[first..][..count].iter().enumerate() {
                buffer[row * self.columns + column] = value;
            }
        }
        buffer
    }

    fn get(self, row: usize, column: usize) -> f32 {
        self.values[if self.is_transposed {
            column * self.rows + row
        } else {
            row * self.columns + column
        }]
    }
}

/// The most memory that [`code_blocks`] takes on so many `threads`.
pub(super) fn bytes_to_code(matrix: Matrix, [bits, block]: [usize; 2], threads: usize) -> usize {
    let len = matrix.rows * matrix.columns;
    let rows = threads * 3 * LANES * matrix.columns;
    len * (bits.next_power_of_two() + bits) / 8
        + size_of::<f32>() * (2 * len / block + rows + 2 * len.min(SAMPLES))
}

/// Takes finite weights, the width of a code and the length of a block. With `feedback`, each code
/// makes up for the errors of the others in its row.
pub(super) fn code_blocks(
    cx: Context,
    matrix: Matrix,
    [bits, block]: [usize; 2],
    feedback: Option<&Feedback>,
) -> Coded {
    let Matrix { rows, columns, is_transposed, .. } = matrix;
    let (book, blocks, cx) = (
        WholeCodebook::fit(matrix, bits, block),
        columns / block,
        cx.sized_for(20 * rows * columns),
    );
    let mut scales = vec![0.0; rows * blocks];
    let ones = vec![1.0; columns];
    let importance = feedback.map_or(&ones[..], Feedback::importance);
    cx.for_each_share(&mut scales, blocks, |first, scales| {
        matrix.for_each_row(first..first + scales.len() / blocks, |row, values| {
            let parts = values.chunks(block).zip(importance.chunks(block));
            for (scale, (values, importance)) in
                scales[(row - first) * blocks..].iter_mut().zip(parts)
            {
                *scale = book.best_scale(values, importance);
            }
        });
    });
    let unit = round_to_halves(&mut scales);

    let width = bits.next_power_of_two();
    let (row_bytes, factor) = (columns * width / 8, unit.unwrap_or(1.0));
    let mut bytes = vec![0u8; rows * row_bytes];
    cx.for_each(bytes.chunks_mut(LANES * row_bytes).enumerate(), |(index, bytes)| {
        let (first, count, mut buffer) = (index * LANES, bytes.len() / row_bytes, Vec::new());
        let values = matrix.read(first, count, &mut buffer);
        let mut round = |row: usize, column: usize, value: f32| {
            let scale = scales[(first + row) * blocks + column / block] * factor;
            let code = book.nearest(value / scale);
            bytes[row * row_bytes + column * width / 8] |= code << (column * width % 8);
            book.entries[usize::from(code)] * scale
        };
        match feedback {
            Some(feedback) => feedback.round(cx.isa, values, round),
            None => {
                for (row, values) in values.chunks(columns).enumerate() {
                    values
                        .iter()
                        .enumerate()
                        .for_each(|(column, &value)| _ = round(row, column, value));
                }
            }
        }
    });
    let precision = if unit.is_some() { Precision::F16 } else { Precision::F32 };
    let values = Values::Codebook(book.entries.iter().map(|entry| entry * factor).collect());
    let scheme = Scheme { bits, block, scales: Scales::Each(precision), values };
    let matrix = QuantMatrix::new([rows, columns], scheme, Order::Rows, |index, row| {
        row.scales.copy_from_slice(&scales[index * blocks..][..blocks]);
        for (at, code) in (index * row_bytes * 8..).step_by(width).zip(&mut row.codes) {
            *code = u16::from(bytes[at / 8] >> (at % 8)) & ((1 << width) - 1);
        }
    });
    let shape = if is_transposed { [columns, rows] } else { [rows, columns] };
    Coded { matrix, shape: shape[..].into(), scaling: Scaling::Blocks { is_transposed } }
}

/// How many weights a codebook is fitted to.
const SAMPLES: usize = 1 << 18;

/// A codebook of ascending whole numbers. A block's largest weight, with its sign, is near the first.
struct WholeCodebook {
    entries: Vec<f32>,
    reach: f32,
    /// The nearest entry for each half step from `-reach` up.
    nearest: Vec<u8>,
}

impl WholeCodebook {
    /// Above 4 bits, even spacing loses little, and decodes without a lookup.
    fn fit(matrix: Matrix, bits: usize, block: usize) -> Self {
        let reach = if bits > 4 { (1 << (bits - 1)) as f32 } else { REACH };
        let mut entries = Vec::from_iter((0..1 << bits).map(|code| code as f32 - reach));
        if bits <= 4 {
            let (blocks, mut samples) = (matrix.columns / block, Vec::new());
            // An even step could meet the same block of every row.
            let step = (matrix.rows * matrix.columns / SAMPLES) | 1;
            for index in (0..matrix.rows * blocks).step_by(step) {
                let columns = index % blocks * block..(index % blocks + 1) * block;
                let values =
                    Vec::from_iter(columns.map(|column| matrix.get(index / blocks, column)));
                let peak = peak(&values);
                samples.extend(
                    values.iter().filter(|_| peak != 0.0).map(|value| value / peak * -reach),
                );
            }
            samples.push(-reach);
            entries = fit_codebook(&samples, bits as u32)
                .into_iter()
                .map(|entry| entry.round() + 0.0)
                .collect();
            entries.dedup();
        }
        let nearest = |half: usize| {
            let value = half as f32 / 2.0 + 0.25 - reach;
            entries.windows(2).filter(|pair| pair[0].midpoint(pair[1]) < value).count() as u8
        };
        Self { nearest: (0..=4 * reach as usize).map(nearest).collect(), entries, reach }
    }

    #[inline]
    fn nearest(&self, value: f32) -> u8 {
        self.nearest[(((value + self.reach) * 2.0) as u16 as usize).min(self.nearest.len() - 1)]
    }

    /// Tries a few scales around the one that the peak gives, and fits each to the codes that it leads to.
    fn best_scale(&self, values: &[f32], importance: &[f32]) -> f32 {
        let (peak, mut best) = (peak(values), (0.0, -1.0));
        if peak == 0.0 {
            return 0.0;
        }
        // In units of the peak, so that no square overflows or vanishes.
        let (gap, first) = (
            (self.entries[self.entries.len().min(2) - 1] - self.entries[0]).min(8.0),
            self.entries[0],
        );
        for stretch in [0.0, -0.25, 0.25, 0.5] {
            let (top, mut along, mut length) = (first - stretch * gap, 0.0, 0.0);
            for (value, importance) in values.iter().zip(importance) {
                let value = value / peak;
                let entry = self.entries[usize::from(self.nearest(value * top))];
                along += importance * entry * value;
                length += importance * entry * entry;
            }
            if along * along / length > best.1 {
                best = (along / length, along * along / length);
            }
        }
        best.0 * peak
    }
}

/// The value of the largest magnitude.
fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, &value| if value.abs() > peak.abs() { value } else { peak })
}

/// Turns the scales into float16 numbers, and gives the power of two that they were divided by. It leaves
/// them if more than a few are too small beside the largest.
fn round_to_halves(scales: &mut [f32]) -> Option<f32> {
    let largest = peak(scales).abs();
    let unit = Some(f32::from_bits(largest.to_bits() & f32::INFINITY.to_bits()) / 16384.0)
        .filter(|unit| unit.is_normal())?;
    let least = unit * f16::MIN_POSITIVE.to_f32();
    let tiny = scales.iter().filter(|&&scale| scale != 0.0 && scale.abs() < least).count();
    (tiny <= scales.len() / 16).then(|| {
        scales.iter_mut().for_each(|scale| *scale = f16::from_f32(*scale / unit).to_f32());
        unit
    })
}
