//! Turning a vector's worth of a row into floats, for each format.

use super::format::{BlockScales, RowFormat, ZeroPoints};
use super::widen::Widen;
use crate::simd::{LANES, Vector};
use crate::vectorizer::keep_loop_scalar;

pub(super) trait Decoder<T: Widen>: Copy {
    /// The bits of a stored value.
    const BITS: usize;
    /// The bytes that follow the values in a row.
    const TRAILER: usize = 0;
    /// Whether a product with a weight may be added without being rounded first.
    const MAY_FUSE: bool = true;

    /// What all the values of one block of one row share.
    type Shared: Copy;

    /// Asks for whatever [`Self::shared`] reads outside the row.
    #[inline(always)]
    fn prefetch(&self, _key: usize, _block: usize) {}

    /// `trailer` is the last [`Self::TRAILER`] bytes of the row.
    fn shared(&self, target: T, trailer: &[u8], key: usize, block: usize) -> Self::Shared;

    /// The first values in `bytes`.
    fn decode(&self, target: T, shared: Self::Shared, bytes: &[u8]) -> T::Vector;
}

#[inline(always)]
fn first<const N: usize>(bytes: &[u8]) -> &[u8; N] {
    &bytes.as_chunks().0[0]
}

#[derive(Clone, Copy)]
pub(super) struct Floats;

impl<T: Widen> Decoder<T> for Floats {
    const BITS: usize = 32;
    // Training relies on float32 sums that are the same on every CPU.
    const MAY_FUSE: bool = false;
    type Shared = ();

    #[inline(always)]
    fn shared(&self, _: T, _: &[u8], _: usize, _: usize) {}

    #[inline(always)]
    fn decode(&self, target: T, (): (), bytes: &[u8]) -> T::Vector {
        target.load(first::<64>(bytes))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Halves;

impl<T: Widen> Decoder<T> for Halves {
    const BITS: usize = 16;
    type Shared = ();

    #[inline(always)]
    fn shared(&self, _: T, _: &[u8], _: usize, _: usize) {}

    #[inline(always)]
    fn decode(&self, target: T, (): (), bytes: &[u8]) -> T::Vector {
        target.load_halves(first(bytes))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Fused<const BITS: usize>;

impl<T: Widen, const BITS: usize> Decoder<T> for Fused<BITS> {
    const BITS: usize = BITS;
    const TRAILER: usize = RowFormat::trailer_bytes(BITS);
    /// The scale and the bias.
    type Shared = [T::Vector; 2];

    #[inline(always)]
    fn shared(&self, target: T, trailer: &[u8], _: usize, _: usize) -> Self::Shared {
        let words = trailer.as_chunks().0;
        if BITS < 8 {
            return target.splat_halves(words[0]);
        }
        [target.splat(f32::from_le_bytes(words[0])), target.splat(f32::from_le_bytes(words[1]))]
    }

    #[inline(always)]
    fn decode(&self, target: T, [scale, bias]: Self::Shared, bytes: &[u8]) -> T::Vector {
        let mask = target.splat((1u32 << BITS) - 1);
        let codes = if BITS == 8 {
            target.load_widened(first(bytes))
        } else if T::Vector::HAS_WIDE_LOOKUPS {
            // The compiler computes these values once for the row.
            let patterns = target.load(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]);
            let values = patterns.and(mask).i32_to_f32().mul_add_f32(scale, bias);
            return values.lookup_32(target.spread::<BITS>(bytes));
        } else {
            target.spread::<BITS>(bytes).and(mask)
        };
        codes.i32_to_f32().mul_add_f32(scale, bias)
    }
}

impl BlockScales<'_> {
    #[inline(always)]
    fn position(self, key: usize, block: usize) -> usize {
        key * self.stride + block
    }
}

#[derive(Clone, Copy)]
pub(super) struct Affine<'a, const BITS: usize> {
    /// 128 for signed bytes, or else 0. Adding it to a byte gives an unsigned one.
    pub offset: u8,
    pub zero_points: ZeroPoints<'a>,
    pub scales: BlockScales<'a>,
}

impl<T: Widen, const BITS: usize> Decoder<T> for Affine<'_, BITS> {
    const BITS: usize = BITS;
    /// The scale, and the zero point of the unsigned codes.
    type Shared = [T::Vector; 2];

    #[inline(always)]
    fn prefetch(&self, key: usize, block: usize) {
        self.scales.values.prefetch(self.scales.position(key, block));
        if let ZeroPoints::Each(zero_points) = self.zero_points {
            zero_points.prefetch(self.scales.position(key, block));
        }
    }

    #[inline(always)]
    fn shared(&self, target: T, _: &[u8], key: usize, block: usize) -> Self::Shared {
        let at = self.scales.position(key, block);
        let zero_point = match self.zero_points {
            ZeroPoints::Shared(zero_point) => zero_point,
            ZeroPoints::Each(zero_points) => zero_points.get(at),
        };
        [
            target.splat(self.scales.values.get(at)),
            target.splat(zero_point + f32::from(self.offset)),
        ]
    }

    #[inline(always)]
    fn decode(&self, target: T, [scale, zero_point]: Self::Shared, bytes: &[u8]) -> T::Vector {
        let codes = if BITS == 8 {
            let mut unsigned: [u8; LANES] = *first(bytes);
            for byte in &mut unsigned {
                *byte ^= self.offset;
            }
            target.load_widened(&unsigned)
        } else {
            target.spread::<BITS>(bytes).and(target.splat((1u32 << BITS) - 1))
        };
        codes.i32_to_f32().sub_f32(zero_point).mul_f32(scale)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Codebook<'a, const BITS: usize> {
    entries: &'a [f32],
    /// For narrow codes, the entry for each pattern of a lane's low four bits.
    by_pattern: [f32; LANES],
    scales: BlockScales<'a>,
}

impl<'a, const BITS: usize> Codebook<'a, BITS> {
    pub(super) fn new(entries: &'a [f32], scales: BlockScales<'a>) -> Self {
        let by_pattern = std::array::from_fn(|pattern| entry(entries, pattern % (1 << BITS)));
        Self { entries, by_pattern, scales }
    }
}

/// Lanes past the end of a row may have any code.
#[inline(always)]
fn entry(entries: &[f32], code: usize) -> f32 {
    entries.get(code).copied().unwrap_or(0.0)
}

impl<T: Widen, const BITS: usize> Decoder<T> for Codebook<'_, BITS> {
    const BITS: usize = BITS;
    /// The scale.
    type Shared = T::Vector;

    #[inline(always)]
    fn prefetch(&self, key: usize, block: usize) {
        self.scales.values.prefetch(self.scales.position(key, block));
    }

    #[inline(always)]
    fn shared(&self, target: T, _: &[u8], key: usize, block: usize) -> T::Vector {
        target.splat(self.scales.values.get(self.scales.position(key, block)))
    }

    #[inline(always)]
    fn decode(&self, target: T, scale: T::Vector, bytes: &[u8]) -> T::Vector {
        if BITS < 8 {
            let entries = target.load(&self.by_pattern);
            return entries.lookup_32(target.spread::<BITS>(bytes)).mul_f32(scale);
        }
        let mut values = [0.0; LANES];
        for (value, &code) in values.iter_mut().zip(first::<LANES>(bytes)) {
            // This keeps the lookups from becoming a gather, which is slower on many CPUs.
            keep_loop_scalar();
            *value = entry(self.entries, code.into());
        }
        target.load(&values).mul_f32(scale)
    }
}
