//! Sixteen rows of a matrix, as a kernel reads them: each in one lane of a vector.

pub(crate) use super::codes::with_bits;
use super::codes::{Order, Plane};
use super::matrix::{List, QuantMatrix};
use super::scheme::{Scales, Values};
use crate::prefetch::prefetch_far;
use crate::simd::{LANES, Line, Target, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Strip<'a> {
    matrix: &'a QuantMatrix,
    index: usize,
    pub codes: &'a [Line],
}

/// What the weights of one block share, in each row of a strip.
#[derive(Clone, Copy)]
pub(crate) struct Block<V> {
    pub scales: V,
    /// The offsets, if the scheme has those. Otherwise the zero points, which are 0 for a codebook.
    pub shifts: V,
}

impl QuantMatrix {
    /// Past the last strip, this is the last.
    #[inline(always)]
    pub(crate) fn strip(&self, index: usize) -> Strip<'_> {
        debug_assert_eq!(self.order(), Order::Strips);
        let (index, len) = (index.min(self.strips() - 1), self.codes.strip_lines());
        Strip { matrix: self, index, codes: &self.codes.lines[index * len..][..len] }
    }

    /// The codes of `count` strips from the `first`, or of the last `count` if fewer are left.
    pub(crate) fn strip_codes(&self, first: usize, count: usize) -> &[Line] {
        let (end, len) = ((first + count).min(self.strips()), self.codes.strip_lines());
        &self.codes.lines[end.saturating_sub(count) * len..end * len]
    }

    #[inline(always)]
    fn strips(&self) -> usize {
        self.shape()[0].div_ceil(LANES)
    }
}

impl Strip<'_> {
    #[inline(always)]
    pub(crate) fn block<T: Target>(self, target: T, block: usize) -> Block<T::Vector> {
        let (scheme, [scales, zero_points, offsets, outer_scales, outer_offsets]) =
            (self.matrix.scheme(), &self.matrix.lists);
        let mut scales = self.load(target, scales, block);
        let mut shifts = match scheme.values {
            Values::Centered(zero_point) => target.splat(zero_point),
            Values::ZeroPoints(_) => self.load(target, zero_points, block),
            Values::Offsets => self.load(target, offsets, block),
            Values::Codebook(_) | Values::F16 | Values::Bf16 => target.zero(),
        };
        if self.matrix.unit != 1.0 {
            scales = scales.mul_f32(target.splat(self.matrix.unit));
        }
        if let Scales::TwoLevel { outer, .. } = scheme.scales {
            let outer = (block * scheme.block) >> outer.trailing_zeros();
            scales = scales.mul_f32(self.load(target, outer_scales, outer));
            if let Values::Offsets = scheme.values {
                shifts = shifts.mul_f32(self.load(target, outer_offsets, outer));
            }
        }
        Block { scales, shifts }
    }

    #[inline(always)]
    fn load<T: Target>(self, target: T, list: &List, at: usize) -> T::Vector {
        list.numbers.load(target, self.index * list.stride + at)
    }
}

/// Asks for the lines that lie a page ahead of these, since each is read only once.
#[inline(always)]
pub(crate) fn prefetch_after(lines: &[Line]) {
    const AHEAD: usize = 4096;

    for line in lines {
        prefetch_far(line.0.as_ptr().wrapping_add(AHEAD));
    }
}

/// The codes of one quad of a `unit`, a byte each. The unit has a line for each bit of a code.
#[inline(always)]
pub(crate) fn quad<T: Target>(target: T, unit: &[Line], quad: usize) -> T::Vector {
    let [whole, planes @ ..] = Plane::all(unit.len());
    if whole.bits > 0 {
        return target.load(&unit[quad]);
    }
    let mut codes = target.zero();
    for plane in planes {
        if plane.bits > 0 {
            let (line, shift) = plane.place(quad);
            let moved = match shift.checked_sub(plane.low) {
                Some(right) => target.load(&unit[line]).shr_u16(right as u32),
                None => target.load(&unit[line]).shl_i16((plane.low - shift) as u32),
            };
            codes = codes.or(moved.and(target.splat(plane.mask() << plane.low)));
        }
    }
    codes
}
