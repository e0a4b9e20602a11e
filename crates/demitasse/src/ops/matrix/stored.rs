//! A float tensor that a file spells as codes and the operators that decode them.

use std::sync::Arc;

use super::PackedBits;
use super::quantized::{QuantizedMatrix, Values, affine};
use super::strides::{
    CODE, Digit, ORIGIN, Position, SCALE, advanced, by_axis, position, with_parameter,
};
use crate::context::Context;
use crate::error::Result;
use crate::ops::{Kind, List, Operand, Operator, evaluate_one, single};
use crate::tensor::{DType, Shape, Tensor, TensorType, TensorView, TensorViewMut, match_dtype};

/// It is never empty. As an operator, it takes no input and gives all of its values.
#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    shape: Shape,
    digits: Vec<Digit>,
    codes: PackedBits,
    origins: Origins,
    scales: Option<Arc<[f32]>>,
}

/// What a code is counted from.
#[derive(Clone, Debug)]
enum Origins {
    /// The code is a byte.
    ZeroPoints(Option<Arc<[i16]>>),
    /// One or more of them, each with `len` entries.
    Codebooks { entries: Arc<[f32]>, len: usize },
}

/// A constant that broadcasts against a stored tensor.
#[derive(Clone, Copy)]
pub(crate) struct Parameter<'a> {
    pub values: &'a Tensor,
    /// An axis along which each value serves a block of so many positions.
    pub blocks: Option<(usize, usize)>,
}

impl StoredTensor {
    /// The numbers in a tensor of bytes.
    pub(crate) fn of_bytes(bytes: &Tensor) -> Option<Self> {
        let is_bytes = matches!(bytes.dtype(), DType::I8 | DType::U8) && !bytes.is_empty();
        is_bytes.then(|| {
            Self::new(bytes.shape(), PackedBits::sharing(bytes, 8), Origins::ZeroPoints(None))
        })
    }

    /// `Gather(table, indices)`, if the table is a codebook, or lists the entries of one for the codes
    /// in each possible byte.
    pub(crate) fn of_entries(table: &Tensor, indices: &Tensor) -> Option<Self> {
        let (entries, (&rows, row_shape)) =
            (table.as_slice::<f32>().ok()?, table.shape().split_first()?);
        let largest = match_dtype!(indices.dtype(), T in [U8 u8, U16 u16] => {
            indices.view().values::<T>().iter().copied().max().map(usize::from)
        }, _ => None)?;
        let (bits, codebook) = match (row_shape.iter().product(), indices.dtype(), rows) {
            (1, dtype, _) if largest < rows => (8 * dtype.size(), entries[..=largest].to_vec()),
            (in_byte @ (2 | 4 | 8), DType::U8, 256) => {
                let bits = 8 / in_byte;
                let codebook: Vec<f32> =
                    entries.iter().step_by(in_byte).take(1 << bits).copied().collect();
                let code = |at: usize| ((at / in_byte) >> (at % in_byte * bits)) % (1 << bits);
                let unpacks = (0..entries.len())
                    .all(|at| entries[at].to_bits() == codebook[code(at)].to_bits());
                unpacks.then_some((bits, codebook))?
            }
            _ => return None,
        };
        let origins = Origins::Codebooks { len: codebook.len(), entries: codebook.into() };
        Some(Self::new(
            &[indices.shape(), row_shape].concat(),
            PackedBits::sharing(indices, bits as u32),
            origins,
        ))
    }

    fn new(shape: &[usize], codes: PackedBits, origins: Origins) -> Self {
        let digits = vec![Digit { size: shape.iter().product(), stride: [1, 0, 0] }];
        Self { shape: shape.into(), digits, codes, origins, scales: None }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// `shape` must have as many elements.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Self {
        Self { shape: shape.into(), ..self.clone() }
    }

    /// The first `len` elements of a vector.
    pub(crate) fn prefix(&self, len: usize) -> Option<Self> {
        let &[digit] = &by_axis(&self.digits, &self.shape)?.concat()[..] else { return None };
        let digits = vec![Digit { size: len, ..digit }];
        (len > 0).then(|| Self { digits, ..self.reshaped(&[len]) })
    }

    pub(crate) fn transposed(&self, axes: &[usize]) -> Option<Self> {
        let own = by_axis(&self.digits, &self.shape)?;
        let digits = axes.iter().flat_map(|&axis| &own[axis]).copied().collect();
        Some(Self {
            shape: axes.iter().map(|&axis| self.shape[axis]).collect(),
            digits,
            ..self.clone()
        })
    }

    /// Bytes, less zero points that are whole numbers in their own range.
    pub(crate) fn less(&self, zero_points: Parameter) -> Option<Self> {
        let (Origins::ZeroPoints(None), None) = (&self.origins, &self.scales) else { return None };
        let range = if self.codes.is_signed() { -128.0..=127.0 } else { 0.0..=255.0 };
        let whole = |number: f64| {
            (range.contains(&number) && number.fract() == 0.0).then_some(number as i16)
        };
        let numbers = match_dtype!(zero_points.values.dtype(), T in [I8 i8, U8 u8, I32 i32, F32 f32] => {
            zero_points.values.view().values::<T>().iter().map(|&number| whole(number.into())).collect::<Option<_>>()
        }, _ => None)?;
        let digits = self.digits_with(ORIGIN, zero_points)?;
        Some(Self { digits, origins: Origins::ZeroPoints(Some(numbers)), ..self.clone() })
    }

    pub(crate) fn times(&self, scales: Parameter) -> Option<Self> {
        let digits = self.digits_with(SCALE, scales).filter(|_| self.scales.is_none())?;
        Some(Self { digits, scales: Some(scales.values.as_slice().ok()?.into()), ..self.clone() })
    }

    /// The result of a pointwise operator, such as a quantizer, whose operands are constant but for
    /// this tensor, which is `None` among them. It gets a codebook for each set of parameters, if that
    /// takes little memory.
    pub(crate) fn mapped(
        &self,
        cx: Context,
        op: &dyn Operator,
        operands: &[Option<&Tensor>],
    ) -> Option<Self> {
        let Origins::Codebooks { len: entries, .. } = self.origins else { return None };
        let own = by_axis(&self.digits, &self.shape)?;
        let varies = |(axis, digits): (usize, &Vec<Digit>)| {
            let size_in = |operand: &&Tensor| {
                operand.shape().iter().rev().nth(self.shape.len() - 1 - axis).copied()
            };
            digits.iter().any(Digit::has_parameters)
                || operands.iter().flatten().filter_map(size_in).any(|size| size > 1)
        };
        let is_varied: Vec<bool> = own.iter().enumerate().map(varies).collect();
        let sets: Shape = self
            .shape
            .iter()
            .zip(&is_varied)
            .map(|(&size, &varies)| if varies { size } else { 1 })
            .collect();
        let count: usize = sets.iter().product();
        if count > 1 && count.checked_mul(entries)? > self.shape.iter().product::<usize>() / 4 {
            return None;
        }

        // With the entries along a first axis, the operands broadcast as they did.
        let varied: Vec<Digit> = own
            .iter()
            .zip(&is_varied)
            .filter(|axis| *axis.1)
            .flat_map(|axis| axis.0)
            .copied()
            .collect();
        let value = |at: usize| self.value((at / count) as u16, position(&varied, at % count));
        let table = Tensor::new(
            &[&[entries], &sets[..]].concat(),
            (0..entries * count).map(value).collect(),
        )
        .ok()?;
        let views: List<TensorView> =
            operands.iter().map(|operand| operand.unwrap_or(&table).view()).collect();
        let results = evaluate_one(cx, op, &views).ok()?;
        let results = results.as_slice::<f32>().ok()?;
        let by_set = (0..count * entries).map(|at| results[at % entries * count + at / entries]);
        let origins = Origins::Codebooks { entries: by_set.collect(), len: entries };
        let digits = with_parameter(
            &with_parameter(&self.digits, &self.shape, SCALE, &[])?,
            &self.shape,
            ORIGIN,
            &sets,
        )?;
        Some(Self { digits, origins, scales: None, ..self.clone() })
    }

    /// Writes the elements from `first` on.
    pub(crate) fn decode(&self, first: usize, out: &mut [f32]) {
        self.for_each_run(first, out, |mut at, stride, out| {
            self.codes.read(at[CODE], stride[CODE], out, |out, code| {
                *out = self.value(code, at);
                at = advanced(at, stride, 1);
            });
        });
    }

    /// The elements as so many `rows`. `None` if they have several codebooks, or nearly a scale each.
    pub(crate) fn to_matrix(&self, rows: usize) -> Option<QuantizedMatrix> {
        /// A scale and a zero point take more memory than this many codes.
        const MIN_BLOCK: usize = 4;

        let columns = self.shape.iter().product::<usize>() / rows;
        let [down, across] = &by_axis(&self.digits, &[rows, columns])?[..] else { return None };
        let block: usize = across
            .iter()
            .rev()
            .take_while(|digit| !digit.has_parameters())
            .map(|digit| digit.size)
            .product();
        let distinct_rows = if down.iter().any(Digit::has_parameters) { rows } else { 1 };
        if distinct_rows > 1 && block < MIN_BLOCK.min(columns) {
            return None;
        }
        let starts =
            (0..distinct_rows * columns).step_by(block).map(|at| position(&self.digits, at));
        let values = match &self.origins {
            Origins::Codebooks { entries, len } if entries.len() > *len => return None,
            Origins::Codebooks { entries, .. } => Values::Codebook(entries.to_vec()),
            Origins::ZeroPoints(_) => Values::Affine {
                is_signed: self.codes.is_signed(),
                zero_points: starts.clone().map(|at| self.zero_point(at)).collect(),
            },
        };
        let mut sizes = self.digits.iter().rev().filter(|digit| digit.size > 1);
        let is_in_order = sizes.try_fold(1, |stride, digit| {
            (digit.stride[CODE] == stride).then(|| stride * digit.size)
        });
        let codes = match is_in_order {
            Some(_) => self.codes.clone(),
            None => PackedBits::from_rows(self.codes.bits(), [rows, columns], |row, out| {
                self.for_each_run(row * columns, out, |at, stride, out| {
                    self.codes.read(at[CODE], stride[CODE], out, |out, code| *out = code);
                });
            }),
        };
        let scales = starts.map(|at| self.scale(at)).collect();
        Some(QuantizedMatrix { rows, columns, codes, block, scales, values })
    }

    fn digits_with(
        &self,
        array: usize,
        Parameter { values, blocks }: Parameter,
    ) -> Option<Vec<Digit>> {
        let (mut shape, mut own) = (self.shape.clone(), Shape::from_slice(values.shape()));
        if let Some((axis, block)) = blocks {
            let block =
                Some(block.min(shape[axis])).filter(|&block| shape[axis].is_multiple_of(block))?;
            shape[axis] /= block;
            shape.insert(axis + 1, block);
            own.insert(axis + 1, 1);
        }
        with_parameter(&self.digits, &shape, array, &own)
    }

    /// Cuts `out`, which has the elements from `first` on, into runs along the last digit. `visit` gets
    /// each one's start and stride.
    fn for_each_run<T>(
        &self,
        mut first: usize,
        mut out: &mut [T],
        visit: impl Fn(Position, Position, &mut [T]),
    ) {
        let last = self.digits.last().copied().unwrap_or(Digit { size: 1, stride: [0; 3] });
        while !out.is_empty() {
            let len = out.len().min(last.size - first % last.size);
            visit(
                position(&self.digits, first),
                last.stride,
                out.split_off_mut(..len).expect("there are so many"),
            );
            first += len;
        }
    }

    #[inline(always)]
    fn value(&self, code: u16, at: Position) -> f32 {
        let unscaled = match &self.origins {
            Origins::ZeroPoints(_) => affine(code, self.codes.is_signed(), self.zero_point(at)),
            Origins::Codebooks { entries, len } => entries[at[ORIGIN] * len + usize::from(code)],
        };
        unscaled * self.scale(at)
    }

    #[inline(always)]
    fn zero_point(&self, at: Position) -> i16 {
        match &self.origins {
            Origins::ZeroPoints(Some(zero_points)) => zero_points[at[ORIGIN]],
            _ => 0,
        }
    }

    #[inline(always)]
    fn scale(&self, at: Position) -> f32 {
        self.scales.as_ref().map_or(1.0, |scales| scales[at[SCALE]])
    }
}

impl Operator for StoredTensor {
    fn infer(&self, _: &[Operand]) -> Result<List<TensorType>> {
        single(TensorType::new(DType::F32, &self.shape))
    }

    fn run(&self, _: Context, _: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        self.decode(0, outputs[0].values());
        Ok(())
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Stored(self)
    }
}
