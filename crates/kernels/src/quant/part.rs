//! Filling some rows of a new matrix.

use std::ops::Range;

use super::codes::Format;
use super::numbers::{Precision, largest_magnitude};
use super::row::{LISTS, Row};
use super::scheme::Scheme;

/// Some rows of a matrix that is being made, which one thread can fill.
pub struct Part<'a> {
    pub(super) rows: Range<usize>,
    pub(super) scheme: &'a Scheme,
    pub(super) columns: usize,
    pub(super) format: Format,
    pub(super) codes: &'a mut [u8],
    pub(super) lists: [(Precision, &'a mut [u8]); LISTS],
    pub(super) extremes: &'a mut Extremes,
}

/// The range of what has been written.
#[derive(Clone, Copy)]
pub(super) struct Extremes {
    pub least_code: u16,
    /// Floats are ordered by their bits, apart from the sign.
    pub largest_code: u16,
    /// The largest magnitude in each list.
    pub numbers: [f32; LISTS],
}

impl Extremes {
    pub(super) const NONE: Self =
        Self { least_code: u16::MAX, largest_code: 0, numbers: [0.0; LISTS] };

    pub(super) fn merge(self, other: Self) -> Self {
        Self {
            least_code: self.least_code.min(other.least_code),
            largest_code: self.largest_code.max(other.largest_code),
            numbers: std::array::from_fn(|at| {
                largest_magnitude(&[self.numbers[at], other.numbers[at]])
            }),
        }
    }

    fn of(row: &Row, is_float: bool) -> Self {
        // The baseline's vectors can compare only signed numbers of 16 bits.
        const SIGN: u16 = 1 << 15;

        let mask = if is_float { !SIGN } else { u16::MAX };
        let signed = row.codes.iter().map(|code| (code & mask ^ SIGN) as i16);
        let (least, largest) = signed.fold((i16::MAX, i16::MIN), |(least, largest), code| {
            (least.min(code), largest.max(code))
        });
        let numbers = row.lists().map(|list| largest_magnitude(list));
        Self { least_code: least as u16 ^ SIGN, largest_code: largest as u16 ^ SIGN, numbers }
    }
}

impl Part<'_> {
    /// Which rows of the matrix it has.
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// Packs the rows that `unpack` writes, in order. Codes must fit their width and any codebook, and other
    /// numbers their precision.
    pub fn fill<E>(
        mut self,
        mut unpack: impl FnMut(usize, &mut Row) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut row, mut bytes) = (Row::new(self.scheme, self.columns), Vec::new());
        for index in self.rows() {
            unpack(index, &mut row)?;
            self.write(index - self.rows.start, &row, &mut bytes);
        }
        Ok(())
    }

    fn write(&mut self, index: usize, row: &Row, bytes: &mut Vec<u8>) {
        *self.extremes = self.extremes.merge(Extremes::of(row, self.scheme.is_float()));
        self.format.write(self.codes, index, &row.codes, bytes);
        let height = self.format.order.height();
        if self.scheme.is_shared() && index >= height {
            return;
        }
        for ((precision, list), numbers) in self.lists.iter_mut().zip(row.lists()) {
            precision.write(
                list,
                index / height * numbers.len() * height + index % height,
                height,
                numbers,
            );
        }
    }
}
