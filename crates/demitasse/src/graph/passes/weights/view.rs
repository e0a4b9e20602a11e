//! A float tensor that a file spells as codes and the operators that decode them.

use std::sync::Arc;

use demitasse_kernels::{Order, Precision, QuantMatrix, Scales, Scheme, Values};
use half::{bf16, f16};

use super::strides::{
    CODE, Digit, Position, SCALE, VALUES, advanced, by_axis, position, with_parameter,
};
use crate::context::Context;
use crate::error::Result;
use crate::limits::Memory;
use crate::ops::levels::bits_for;
use crate::ops::{List, Operator, evaluate_one};
use crate::tensor::{DType, Shape, Tensor, TensorView, match_dtype};

/// A file's own tensors, with strides into them. It is never empty.
#[derive(Clone, Debug)]
pub(super) struct CodeView {
    shape: Shape,
    digits: Vec<Digit>,
    /// Codes of `bits` each. A byte's first is in its lowest bits.
    codes: Tensor,
    bits: usize,
    meaning: Meaning,
    scales: Option<Arc<[f32]>>,
}

/// What a code stands for, before its scale.
#[derive(Clone, Debug)]
enum Meaning {
    /// The number that it is in its tensor, less any zero point.
    Number { zero_points: Option<Arc<[i16]>> },
    /// An entry of one of these, which each have `len`.
    Codebooks { entries: Arc<[f32]>, len: usize },
}

/// A constant that broadcasts against a view.
#[derive(Clone, Copy)]
pub(super) struct Parameter<'a> {
    pub values: &'a Tensor,
    /// An axis along which each value serves a block of so many positions.
    pub blocks: Option<(usize, usize)>,
}

impl CodeView {
    /// The numbers in a tensor of bytes, or of floats of 16 bits.
    pub(super) fn of_numbers(tensor: &Tensor) -> Option<Self> {
        let is_narrow = matches!(tensor.dtype(), DType::I8 | DType::U8 | DType::F16 | DType::BF16);
        let (bits, meaning) = (8 * tensor.dtype().size(), Meaning::Number { zero_points: None });
        (is_narrow && !tensor.is_empty()).then(|| Self::new(tensor.shape(), tensor, bits, meaning))
    }

    /// `Gather(table, indices)`, if the table is a codebook, or lists the entries of one for the codes
    /// in each possible byte.
    pub(super) fn of_entries(table: &Tensor, indices: &Tensor) -> Option<Self> {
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
        let meaning = Meaning::Codebooks { len: codebook.len(), entries: codebook.into() };
        Some(Self::new(&[indices.shape(), row_shape].concat(), indices, bits, meaning))
    }

    fn new(shape: &[usize], codes: &Tensor, bits: usize, meaning: Meaning) -> Self {
        let digits = vec![Digit { size: shape.iter().product(), stride: [1, 0, 0] }];
        Self { shape: shape.into(), digits, codes: codes.clone(), bits, meaning, scales: None }
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// `shape` must have as many elements.
    pub(super) fn reshaped(&self, shape: &[usize]) -> Self {
        Self { shape: shape.into(), ..self.clone() }
    }

    /// The first `len` elements of a vector.
    pub(super) fn prefix(&self, len: usize) -> Option<Self> {
        let &[digit] = &by_axis(&self.digits, &self.shape)?.concat()[..] else { return None };
        let digits = vec![Digit { size: len, ..digit }];
        (len > 0).then(|| Self { digits, ..self.reshaped(&[len]) })
    }

    pub(super) fn transposed(&self, axes: &[usize]) -> Option<Self> {
        let own = by_axis(&self.digits, &self.shape)?;
        let digits = axes.iter().flat_map(|&axis| &own[axis]).copied().collect();
        Some(Self {
            shape: axes.iter().map(|&axis| self.shape[axis]).collect(),
            digits,
            ..self.clone()
        })
    }

    /// Bytes, less zero points that are whole numbers in their own range.
    pub(super) fn less(&self, zero_points: Parameter) -> Option<Self> {
        let (Meaning::Number { zero_points: None }, None, 8) =
            (&self.meaning, &self.scales, self.bits)
        else {
            return None;
        };
        let range = if self.codes.dtype() == DType::I8 { -128.0..=127.0 } else { 0.0..=255.0 };
        let whole = |number: f64| {
            (range.contains(&number) && number.fract() == 0.0).then_some(number as i16)
        };
        let numbers = match_dtype!(zero_points.values.dtype(), T in [I8 i8, U8 u8, I32 i32, F32 f32] => {
            zero_points.values.view().values::<T>().iter().map(|&number| whole(number.into())).collect::<Option<_>>()
        }, _ => None)?;
        let digits = self.digits_with(VALUES, zero_points)?;
        Some(Self {
            digits,
            meaning: Meaning::Number { zero_points: Some(numbers) },
            ..self.clone()
        })
    }

    pub(super) fn times(&self, scales: Parameter) -> Option<Self> {
        let digits = self
            .digits_with(SCALE, scales)
            .filter(|_| self.scales.is_none() && !self.is_float())?;
        Some(Self { digits, scales: Some(scales.values.as_slice().ok()?.into()), ..self.clone() })
    }

    /// The result of a pointwise operator, such as a quantizer, whose operands are constant but for
    /// this tensor, which is `None` among them. It gets a codebook for each set of parameters, if that
    /// takes little memory.
    pub(super) fn mapped(
        &self,
        cx: Context,
        op: &dyn Operator,
        operands: &[Option<&Tensor>],
    ) -> Option<Self> {
        let Meaning::Codebooks { len: entries, .. } = self.meaning else { return None };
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
        let meaning = Meaning::Codebooks { entries: by_set.collect(), len: entries };
        let digits = with_parameter(
            &with_parameter(&self.digits, &self.shape, SCALE, &[])?,
            &self.shape,
            VALUES,
            &sets,
        )?;
        Some(Self { digits, meaning, scales: None, ..self.clone() })
    }

    pub(super) fn has_scaled_codebook(&self) -> bool {
        matches!(self.meaning, Meaning::Codebooks { .. }) && self.scales.is_some()
    }

    /// Whether the codes are floats.
    pub(super) fn is_float(&self) -> bool {
        matches!(self.codes.dtype(), DType::F16 | DType::BF16)
    }

    /// Writes the elements from `first` on.
    pub(super) fn decode(&self, first: usize, out: &mut [f32]) {
        self.for_each_run(first, out, |mut at, stride, out| {
            self.read(at[CODE], stride[CODE], out, |out, code| {
                *out = self.value(code, at);
                at = advanced(at, stride, 1);
            });
        });
    }

    /// The elements as so many `rows`, which must fit in `memory`. `None` if they have several codebooks,
    /// or nearly a scale each.
    pub(super) fn to_matrix(
        &self,
        memory: Memory,
        rows: usize,
        order: Order,
    ) -> Result<Option<QuantMatrix>> {
        /// How many rows are read together, so that those of a transposed tensor use all of a cache line.
        const BAND: usize = 32;

        let columns = self.shape.iter().product::<usize>() / rows;
        let Some((scheme, least)) = self.scheme([rows, columns]) else { return Ok(None) };
        memory.check(
            QuantMatrix::bytes_for([rows, columns], &scheme, order),
            "packing the weights",
        )?;
        let is_along = self
            .digits
            .iter()
            .rfind(|digit| digit.size > 1)
            .is_none_or(|last| last.stride[CODE] == 1);
        let (height, width) = if is_along { (1, columns) } else { (BAND.min(rows), 2 * BAND) };
        let (block, mut band) = (scheme.block, vec![0; height * columns]);
        Ok(Some(QuantMatrix::new([rows, columns], scheme, order, |index, row| {
            if index.is_multiple_of(height) {
                self.read_band(
                    index * columns,
                    [columns, width],
                    &mut band[..height.min(rows - index) * columns],
                );
            }
            let codes = row.codes.iter_mut().zip(&band[index % height * columns..]);
            codes.for_each(|(out, &code)| *out = (code ^ self.flip()) - least);
            for number in 0..row.scales.len() {
                let at = position(&self.digits, index * columns + number * block);
                row.scales[number] = self.scale(at);
                if let Some(zero_point) = row.zero_points.get_mut(number) {
                    *zero_point = self.moved(self.zero_point(at), least);
                }
            }
        })))
    }

    /// The scheme of a matrix of this shape, and what is taken from each code to make it narrower.
    fn scheme(&self, [rows, columns]: [usize; 2]) -> Option<(Scheme, u16)> {
        /// A scale and a zero point take more memory than this many codes.
        const MIN_BLOCK: usize = 4;

        let [down, across] = &by_axis(&self.digits, &[rows, columns])?[..] else { return None };
        let within_block = across.iter().rev().take_while(|digit| !digit.has_parameters());
        let block: usize = within_block.map(|digit| digit.size).product();
        let scales = match down.iter().any(Digit::has_parameters) {
            true if block < MIN_BLOCK.min(columns) => return None,
            true => Scales::Each(Precision::of(
                self.scales.as_deref().unwrap_or(&[1.0]).iter().copied(),
            )),
            false => Scales::Shared,
        };
        let (mut bits, mut least) = (self.bits, 0);
        let values = match (&self.meaning, self.codes.dtype()) {
            (Meaning::Codebooks { entries, len }, _) if entries.len() > *len => return None,
            (Meaning::Codebooks { entries, len }, _) => {
                // Narrower codes were widened to bytes, by the file or in joining their parts.
                let needed = bits_for(*len) as usize;
                if bits == 8 && (block * needed).is_multiple_of(8) {
                    bits = needed;
                }
                Values::Codebook(entries.to_vec().into())
            }
            (_, DType::F16) => Values::F16,
            (_, DType::BF16) => Values::Bf16,
            (Meaning::Number { zero_points }, _) => {
                // Narrower integers were widened to bytes, by the file or by its importer.
                let bytes = self.codes.as_bytes().iter().map(|byte| byte ^ self.flip() as u8);
                let (low, high) =
                    bytes.fold((u8::MAX, 0), |(low, high), byte| (low.min(byte), high.max(byte)));
                let holds =
                    |bits: &usize| (high - low) >> bits == 0 && (block * bits).is_multiple_of(8);
                (bits, least) =
                    [1, 2, 4].into_iter().find(holds).map_or((8, 0), |bits| (bits, low.into()));
                let zero_points = zero_points.as_deref().unwrap_or(&[0]);
                match zero_points.iter().all(|&each| each == zero_points[0]) {
                    true => Values::Centered(self.moved(zero_points[0], least)),
                    false => Values::ZeroPoints(Precision::of(
                        zero_points.iter().map(|&each| self.moved(each, least)),
                    )),
                }
            }
        };
        Some((Scheme { bits, block, scales, values }, least))
    }

    /// With its top bit flipped, a signed byte is 128 more as an unsigned one.
    fn flip(&self) -> u16 {
        if self.codes.dtype() == DType::I8 { 0x80 } else { 0 }
    }

    /// A zero point, for codes that are flipped and count from `least`.
    fn moved(&self, zero_point: i16, least: u16) -> f32 {
        f32::from(zero_point) + f32::from(self.flip()) - f32::from(least)
    }

    /// Reads the codes of some rows of so many `columns`, from element `first` on, `width` columns at a time.
    fn read_band(&self, first: usize, [columns, width]: [usize; 2], band: &mut [u16]) {
        for start in (0..columns).step_by(width) {
            for (row, codes) in band.chunks_mut(columns).enumerate() {
                let codes = &mut codes[start..columns.min(start + width)];
                self.for_each_run(first + row * columns + start, codes, |at, stride, codes| {
                    self.read(at[CODE], stride[CODE], codes, |out, code| *out = code);
                });
            }
        }
    }

    /// Calls `write` with each element of `out` and a code: the one at `first`, and then those that
    /// follow at distances of `stride`.
    #[inline(always)]
    fn read<T>(
        &self,
        first: usize,
        stride: usize,
        out: &mut [T],
        mut write: impl FnMut(&mut T, u16),
    ) {
        let (bytes, bits) = (self.codes.as_bytes(), self.bits);
        if (bits, stride) == (8, 1) {
            return out
                .iter_mut()
                .zip(&bytes[first..])
                .for_each(|(out, &code)| write(out, code.into()));
        }
        let places = out.iter_mut().enumerate().map(|(index, out)| (out, first + index * stride));
        if bits == 16 {
            return places
                .for_each(|(out, at)| write(out, u16::from_ne_bytes(bytes.as_chunks().0[at])));
        }
        let mask = (1 << bits) - 1;
        places.for_each(|(out, at)| {
            write(out, u16::from(bytes[at * bits / 8]) >> (at * bits % 8) & mask)
        });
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
        let unscaled = match (&self.meaning, self.codes.dtype()) {
            (Meaning::Codebooks { entries, len }, _) => {
                entries[at[VALUES] * len + usize::from(code)]
            }
            (_, DType::F16) => f16::from_bits(code).to_f32(),
            (_, DType::BF16) => bf16::from_bits(code).to_f32(),
            (_, DType::I8) => f32::from(i16::from(code as i8) - self.zero_point(at)),
            _ => f32::from(code as i16 - self.zero_point(at)),
        };
        unscaled * self.scale(at)
    }

    #[inline(always)]
    fn zero_point(&self, at: Position) -> i16 {
        match &self.meaning {
            Meaning::Number { zero_points: Some(zero_points) } => zero_points[at[VALUES]],
            _ => 0,
        }
    }

    #[inline(always)]
    fn scale(&self, at: Position) -> f32 {
        self.scales.as_ref().map_or(1.0, |scales| scales[at[SCALE]])
    }
}
