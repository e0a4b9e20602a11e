//! How a band holds an input's codes, one in each byte.

use super::problem::Coding;

/// A byte stands for the code `shift + unit * byte`. So a true sum is `unit` times the sum over the
/// bytes, plus `shift` times the sum of the filter's weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Encoding {
    /// Level `l` has the byte `first + l * gap`, modulo 256.
    pub first: u8,
    pub gap: u8,
    pub pad: u8,
    /// The distance from the least byte to the greatest.
    pub span: usize,
    /// Whether some bytes are read as negative.
    pub is_signed: bool,
    pub shift: i32,
    pub unit: i32,
}

impl Encoding {
    /// Bytes from 0 up. `None` if the codes span more than a byte.
    pub(crate) fn unsigned(coding: Coding) -> Option<Self> {
        Self::new(coding, 1)
    }

    /// Like [`Self::unsigned`], but bipolar codes become 0 and 1 unless they are padded with zeros.
    pub(crate) fn compact(coding: Coding) -> Option<Self> {
        let are_all_alike = coding.gap % 2 == 0 && coding.pad.wrapping_sub(coding.first) % 2 == 0;
        Self::new(coding, if are_all_alike { 2 } else { 1 })
    }

    /// Bytes that are read as signed.
    pub(crate) fn signed(coding: Coding) -> Option<Self> {
        let unsigned = Self::unsigned(coding)?;
        // Codes that fit stay as they are, so that padding with zeros can be skipped.
        let least = unsigned.shift.clamp(i8::MIN.into(), i32::from(i8::MAX) - unsigned.span as i32);
        Some(Self { is_signed: least < 0, ..unsigned.plus(least) })
    }

    /// The same codes, with `amount` added to every byte.
    pub(crate) fn plus(self, amount: i32) -> Self {
        Self {
            first: self.first.wrapping_add(amount as u8),
            pad: self.pad.wrapping_add(amount as u8),
            shift: self.shift.wrapping_sub(amount * self.unit),
            ..self
        }
    }

    fn new(Coding { levels, first, gap, pad }: Coding, unit: i32) -> Option<Self> {
        let last = first.checked_add(gap.checked_mul(i32::try_from(levels).ok()? - 1)?)?;
        let shift = first.min(last).min(pad);
        let byte = |code: i32| u8::try_from(code.checked_sub(shift)? / unit).ok();
        let span = byte(first.max(last).max(pad))?.into();
        Some(Self {
            first: byte(first)?,
            gap: (gap / unit) as u8,
            pad: byte(pad)?,
            span,
            is_signed: false,
            shift,
            unit,
        })
    }

    /// At least the magnitude of any code.
    pub(crate) fn reach(self) -> usize {
        self.span * self.unit as usize + self.shift.unsigned_abs() as usize
    }

    /// Whether each level is its own byte.
    pub(crate) fn keeps_levels(self) -> bool {
        (self.first, self.gap) == (0, 1)
    }
}
