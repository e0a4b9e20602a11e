//! A matrix as whole numbers times scales, which integer kernels sum exactly.

use std::cell::RefCell;
use std::ops::Range;

use demitasse_kernels::{Isa, Precision, QuantMatrix, ROUNDER, Scales, Scheme, Values};

use crate::ops::levels::{find_step, whole_multiple};

/// The largest magnitude of an integer weight: that of a byte less a zero point.
pub(super) const MAX_INTEGER: usize = 255;

/// Blocks must be a multiple of this for a kernel to sum them.
pub(super) const MIN_BLOCK: usize = 16;

/// The same weights with whole numbers in their codebook, if its entries are multiples of one step.
pub(crate) fn to_integer_weights(isa: Isa, matrix: QuantMatrix) -> QuantMatrix {
    let Some(entries) = matrix.scheme().codebook() else { return matrix };
    let Some(step) = find_step(isa, entries, i8::MIN.unsigned_abs().into()) else { return matrix };
    let multiples = Vec::from_iter(entries.iter().map(|&entry| whole_multiple(entry, step)));
    matrix.with_codebook(multiples, step)
}

/// Whether nothing but the numbers in its rows could keep a matrix from integer kernels. Each tap of a
/// filter has so many `channels`.
pub(crate) fn has_integer_scheme(matrix: &QuantMatrix, channels: usize) -> bool {
    let Scheme { block, ref values, .. } = *matrix.scheme();
    let is_byte = |entry: &f32| entry.fract() == 0.0 && entry.abs() <= MAX_INTEGER as f32;
    let has_integers = match values {
        Values::Centered(_) | Values::ZeroPoints(_) => true,
        Values::Codebook(entries) => {
            let (least, most) =
                entries.iter().fold((f32::MAX, f32::MIN), |(least, most), &entry| {
                    (least.min(entry), most.max(entry))
                });
            entries.iter().all(is_byte) && most - least <= MAX_INTEGER as f32
        }
        Values::Offsets | Values::F16 | Values::Bf16 => false,
    };
    let has_even_blocks = block.is_multiple_of(MIN_BLOCK) && channels.is_multiple_of(block);
    has_integers && (matrix.blocks() == 1 || has_even_blocks) && matrix.bound().is_finite()
}

/// Each value that occurs before the scales, from the least. `None` if one is not an integer weight.
pub(crate) fn integer_values(matrix: &QuantMatrix) -> Option<Vec<i16>> {
    let ([rows, columns], mut row, mut used) =
        (matrix.shape(), matrix.new_row(), IntegerSet::new());
    let (mut values, mut integers) = (vec![0.0; columns], vec![0; columns]);
    for index in 0..rows {
        matrix.read_row(index, &mut row);
        row.decode_values(matrix.scheme(), &mut values);
        to_integers(&values, &mut integers);
        let is_exact = |all, (&value, &integer): (&f32, &i16)| {
            all & (f32::from(integer) == value) & (value.abs() <= MAX_INTEGER as f32)
        };
        values.iter().zip(&integers).fold(true, is_exact).then(|| used.extend(&integers))?;
    }
    Some(used.values())
}

/// A function that writes any row before its scales, for a matrix that has [`integer_values`].
pub(crate) fn integer_rows(matrix: &QuantMatrix) -> impl Fn(usize, &mut [i16]) {
    let room = RefCell::new((matrix.new_row(), vec![0.0; matrix.shape()[1]]));
    move |index, out| {
        let (row, values) = &mut *room.borrow_mut();
        matrix.read_row(index, row);
        row.decode_values(matrix.scheme(), values);
        to_integers(values, out);
    }
}

fn to_integers(values: &[f32], out: &mut [i16]) {
    out.iter_mut().zip(values).for_each(|(out, value)| *out = (value + ROUNDER).to_bits() as i16);
}

/// Some columns out of each run of `period`, if a row is one block.
pub(crate) fn select_columns(
    matrix: &QuantMatrix,
    period: usize,
    kept: Range<usize>,
) -> Option<QuantMatrix> {
    let ([rows, columns], mut whole) = (matrix.shape(), matrix.new_row());
    // A codebook's unit is now in the scales, which may then need all of their bits.
    let scales = Scales::Each(Precision::F32);
    let scheme = (matrix.blocks() == 1).then(|| Scheme { scales, ..matrix.scheme().clone() })?;
    Some(QuantMatrix::new(
        [rows, columns / period * kept.len()],
        scheme,
        matrix.order(),
        |index, row| {
            matrix.read_row(index, &mut whole);
            for (codes, run) in row.codes.chunks_mut(kept.len()).zip(whole.codes.chunks(period)) {
                codes.copy_from_slice(&run[kept.clone()]);
            }
            row.scales.clone_from(&whole.scales);
            row.zero_points.clone_from(&whole.zero_points);
        },
    ))
}

/// A set of integer weights.
pub(crate) struct IntegerSet([bool; Self::SIZE]);

impl IntegerSet {
    pub(super) const SIZE: usize = 2 * (MAX_INTEGER + 1);

    /// A value's own place in an array of [`Self::SIZE`].
    pub(super) fn slot(value: i16) -> usize {
        value as usize % Self::SIZE
    }

    pub(crate) fn new() -> Self {
        Self([false; Self::SIZE])
    }

    pub(crate) fn extend(&mut self, values: &[i16]) {
        values.iter().for_each(|&value| self.0[Self::slot(value)] = true);
    }

    /// From the least.
    pub(crate) fn values(&self) -> Vec<i16> {
        let most = MAX_INTEGER as i16;
        (-most..=most).filter(|&value| self.0[Self::slot(value)]).collect()
    }
}
