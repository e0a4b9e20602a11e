//! Sixteen rows of a matrix, as a kernel reads them: each in one lane of a vector.

pub(crate) use super::codes::with_bits;
use super::codes::{Order, Plane};
use super::matrix::{List, QuantMatrix};
use super::scheme::{Scales, Values};
use crate::prefetch::prefetch_far;
use crate::simd::{LANES, Line, Target, Vector};

/// `N` strips that are read together, so that they share the branches on their scheme.
#[derive(Clone, Copy)]
pub(crate) struct Strips<'a, const N: usize> {
    matrix: &'a QuantMatrix,
    indices: [usize; N],
}

/// What the weights of one block share, in each row of a strip.
#[derive(Clone, Copy)]
pub(crate) struct Block<V> {
    pub scales: V,
    /// The offsets, if the scheme has those. Otherwise the zero points, which are 0 for a codebook.
    pub shifts: V,
}

impl QuantMatrix {
    /// An index past the last strip stands for the last.
    #[inline(always)]
    pub(crate) fn strips<const N: usize>(&self, mut indices: [usize; N]) -> Strips<'_, N> {
        debug_assert_eq!(self.order(), Order::Strips);
        indices.iter_mut().for_each(|index| *index = (*index).min(self.strip_count() - 1));
        Strips { matrix: self, indices }
    }

    /// The codes of `count` strips from the `first`, or of the last `count` if fewer are left.
    pub(crate) fn strip_codes(&self, first: usize, count: usize) -> &[Line] {
        let (end, len) = ((first + count).min(self.strip_count()), self.codes.strip_lines());
        &self.codes.lines()[end.saturating_sub(count) * len..end * len]
    }

    #[inline(always)]
    fn strip_count(&self) -> usize {
        self.shape()[0].div_ceil(LANES)
    }
}

impl<'a, const N: usize> Strips<'a, N> {
    #[inline(always)]
    pub(crate) fn codes(self) -> [&'a [Line]; N] {
        let (codes, mut each) = (&self.matrix.codes, [&[][..]; N]);
        for (own, index) in each.iter_mut().zip(self.indices) {
            *own = &codes.lines()[index * codes.strip_lines()..][..codes.strip_lines()];
        }
        each
    }

    /// Each block's scales, if those are just a float16.
    #[inline(always)]
    pub(crate) fn plain_scales(self) -> Option<[&'a [[u8; 2 * LANES]]; N]> {
        let (QuantMatrix { lists: [list, ..], unit, .. }, mut each) = (self.matrix, [&[][..]; N]);
        let is_plain = matches!(self.matrix.scheme().scales, Scales::Each(_)) && *unit == 1.0;
        let halves = list.numbers.halves().filter(|_| is_plain)?;
        for (own, index) in each.iter_mut().zip(self.indices) {
            *own = &halves[index * list.stride..][..list.stride];
        }
        Some(each)
    }

    /// A block's numbers, with both of their levels.
    #[inline(always)]
    pub(crate) fn block<T: Target>(self, target: T, block: usize) -> [Block<T::Vector>; N] {
        let (scheme, [scales, zero_points, offsets, ..]) =
            (self.matrix.scheme(), &self.matrix.lists);
        let scales = scales.numbers.load(target, self.places(scales, block));
        let shifts = match scheme.values {
            Values::Centered(zero_point) => [target.splat(zero_point); N],
            Values::ZeroPoints(_) => {
                zero_points.numbers.load(target, self.places(zero_points, block))
            }
            Values::Offsets => offsets.numbers.load(target, self.places(offsets, block)),
            Values::Codebook(_) | Values::F16 | Values::Bf16 => [target.zero(); N],
        };
        let mut blocks = zip(scales, shifts);
        if self.matrix.unit != 1.0 {
            blocks.iter_mut().for_each(|block| {
                block.scales = block.scales.mul_f32(target.splat(self.matrix.unit))
            });
        }
        if let Scales::TwoLevel { outer, .. } = scheme.scales {
            let outer = self.outer(target, (block * scheme.block) >> outer.trailing_zeros());
            for (block, outer) in blocks.iter_mut().zip(outer) {
                block.scales = block.scales.mul_f32(outer.scales);
                block.shifts = block.shifts.mul_f32(outer.shifts);
            }
        }
        blocks
    }

    /// With two levels, the inner scales of each block of a `pair`, as integers. Then in the two halves of each
    /// lane, their inner offsets or else their scales again. A row has an even number of blocks.
    #[inline(always)]
    pub(crate) fn inner<T: Target>(self, target: T, pair: usize) -> [[T::Vector; N]; 3] {
        let ([scales, _, offsets, ..], mut places) = (&self.matrix.lists, self.indices);
        places.iter_mut().for_each(|place| *place = *place * (scales.stride / 2) + pair);
        let [firsts, seconds] = scales.numbers.load_pairs(target, places);
        let joined = match self.matrix.scheme().values {
            Values::Offsets => join(offsets.numbers.load_pairs(target, places)),
            _ => join([firsts, seconds]),
        };
        [firsts, seconds, joined]
    }

    /// With two levels, the outer scales at this `index`, and the outer offsets or else ones.
    #[inline(always)]
    pub(crate) fn outer<T: Target>(self, target: T, index: usize) -> [Block<T::Vector>; N] {
        let [.., scales, offsets] = &self.matrix.lists;
        let scales = scales.numbers.load_halves(target, self.places(scales, index));
        match self.matrix.scheme().values {
            Values::Offsets => {
                zip(scales, offsets.numbers.load_halves(target, self.places(offsets, index)))
            }
            _ => zip(scales, [target.splat(1f32); N]),
        }
    }

    /// Which vectors of a list have the strips' numbers at this `index`.
    #[inline(always)]
    fn places(self, list: &List, index: usize) -> [usize; N] {
        let mut places = self.indices;
        places.iter_mut().for_each(|place| *place = *place * list.stride + index);
        places
    }
}

#[inline(always)]
fn zip<V: Copy, const N: usize>(scales: [V; N], shifts: [V; N]) -> [Block<V>; N] {
    let mut blocks = [Block { scales: scales[0], shifts: shifts[0] }; N];
    for (at, block) in blocks.iter_mut().enumerate() {
        *block = Block { scales: scales[at], shifts: shifts[at] };
    }
    blocks
}

/// The results are pinned, since the compiler would otherwise copy both halves to share this between branches.
#[inline(always)]
fn join<V: Vector, const N: usize>([mut lows, highs]: [[V; N]; 2]) -> [V; N] {
    for at in 0..N {
        lows[at] = lows[at].join_i16(highs[at]).pinned();
    }
    lows
}

/// Asks for the lines that lie some way ahead of these, since each is read only once.
#[inline(always)]
pub(crate) fn prefetch_after<T: Target>(lines: &[Line]) {
    for line in lines {
        prefetch_far(line.0.as_ptr().wrapping_add(T::Vector::STREAM_AHEAD));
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
