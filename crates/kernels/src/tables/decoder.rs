//! Turning a vector's worth of a row into floats, for each format.

use super::format::{BlockScales, RowFormat};
use super::widen::Widen;
use crate::prefetch::prefetch;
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
        } else if T::Vector::HAS_LOOKUP_32 {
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

/// [`BlockScales`], with the distance from one row's to the next's.
#[derive(Clone, Copy)]
pub(super) struct Scales<'a> {
    values: &'a [f32],
    stride: usize,
}

impl<'a> Scales<'a> {
    pub(super) fn new(BlockScales { values, block }: BlockScales<'a>, width: usize) -> Self {
        let blocks = width / block;
        Self { values, stride: if values.len() > blocks { blocks } else { 0 } }
    }

    #[inline(always)]
    fn position(self, key: usize, block: usize) -> usize {
        key * self.stride + block
    }
}

#[derive(Clone, Copy)]
pub(super) struct Affine<'a> {
    /// 128 for signed bytes, or else 0. Adding it to a byte gives an unsigned one.
    pub offset: i32,
    pub zero_points: &'a [i16],
    pub scales: Scales<'a>,
}

impl<T: Widen> Decoder<T> for Affine<'_> {
    const BITS: usize = 8;
    /// The scale, and the negated zero point of the unsigned bytes.
    type Shared = [T::Vector; 2];

    #[inline(always)]
    fn prefetch(&self, key: usize, block: usize) {
        prefetch(self.scales.values, self.scales.position(key, block));
        prefetch(self.zero_points, self.scales.position(key, block));
    }

    #[inline(always)]
    fn shared(&self, target: T, _: &[u8], key: usize, block: usize) -> Self::Shared {
        let at = self.scales.position(key, block);
        let zero_point = i32::from(self.zero_points[at]) + self.offset;
        [target.splat(self.scales.values[at]), target.splat(-zero_point)]
    }

    #[inline(always)]
    fn decode(&self, target: T, [scale, shift]: Self::Shared, bytes: &[u8]) -> T::Vector {
        let mut unsigned: [u8; LANES] = *first(bytes);
        for byte in &mut unsigned {
            *byte ^= self.offset as u8;
        }
        target.load_widened(&unsigned).add_i32(shift).i32_to_f32().mul_f32(scale)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Codebook<'a, const BITS: usize> {
    entries: &'a [f32; 256],
    /// For narrow codes, the entry for each pattern of a lane's low four bits.
    by_pattern: [f32; LANES],
    scales: Scales<'a>,
}

impl<'a, const BITS: usize> Codebook<'a, BITS> {
    pub(super) fn new(entries: &'a [f32; 256], scales: Scales<'a>) -> Self {
        let by_pattern = std::array::from_fn(|pattern| entries[pattern % (1 << BITS)]);
        Self { entries, by_pattern, scales }
    }
}

impl<T: Widen, const BITS: usize> Decoder<T> for Codebook<'_, BITS> {
    const BITS: usize = BITS;
    /// The scale.
    type Shared = T::Vector;

    #[inline(always)]
    fn prefetch(&self, key: usize, block: usize) {
        prefetch(self.scales.values, self.scales.position(key, block));
    }

    #[inline(always)]
    fn shared(&self, target: T, _: &[u8], key: usize, block: usize) -> T::Vector {
        target.splat(self.scales.values[self.scales.position(key, block)])
    }

    #[inline(always)]
    fn decode(&self, target: T, scale: T::Vector, bytes: &[u8]) -> T::Vector {
        if BITS < 8 {
            let entries = target.load(&self.by_pattern);
            return entries.lookup_32(target.spread::<BITS>(bytes)).mul_f32(scale);
        }
        let mut entries = [0.0; LANES];
        for (entry, &code) in entries.iter_mut().zip(first::<LANES>(bytes)) {
            // This keeps the lookups from becoming a gather, which is slower on many CPUs.
            keep_loop_scalar();
            *entry = self.entries[usize::from(code)];
        }
        target.load(&entries).mul_f32(scale)
    }
}
