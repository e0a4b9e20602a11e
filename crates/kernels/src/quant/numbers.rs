//! Lists of scales, zero points or offsets, each held in no more bits than its file gave it.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::prefetch::prefetch_far;
use crate::rounding::ROUNDER;
use crate::simd::{LANES, Target, Vector, half_to_f32};

/// How each number of a list is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// A whole number from 0 to 15.
    U4,
    /// A whole number from 0 to 255.
    U8,
    /// A whole number from -128 to 127.
    I8,
    /// A float16.
    F16,
    /// A float32.
    F32,
}

impl Precision {
    /// The least that holds each of the `numbers` exactly.
    pub fn of(numbers: impl IntoIterator<Item = f32, IntoIter: Clone>) -> Self {
        let numbers = numbers.into_iter();
        let holds_all = |precision: &Self| numbers.clone().all(|number| precision.holds(number));
        [Self::U4, Self::U8, Self::I8, Self::F16].into_iter().find(holds_all).unwrap_or(Self::F32)
    }

    fn holds(self, number: f32) -> bool {
        let held = match self {
            Self::U4 => f32::from((number as u8).min(15)),
            Self::U8 => f32::from(number as u8),
            Self::I8 => f32::from(number as i8),
            Self::F16 => f16::from_f32(number).to_f32(),
            Self::F32 => number,
        };
        held.to_bits() == number.to_bits()
    }

    /// Writes `numbers` in a list's `bytes` from `first` on, `stride` apart, where there are still zeros.
    pub(super) fn write(self, bytes: &mut [u8], first: usize, stride: usize, numbers: &[f32]) {
        let places = (0..).map(|index| first + index * stride).zip(numbers);
        // Rounding this way is quicker than a cast, which must saturate.
        let low_byte = |number: f32| (number + ROUNDER).to_bits() as u8;
        match self {
            Self::U4 => places.for_each(|(at, &number)| {
                let (byte, shift) = nibble(at);
                bytes[byte] |= low_byte(number) << shift;
            }),
            Self::U8 | Self::I8 => places.for_each(|(at, &number)| bytes[at] = low_byte(number)),
            Self::F16 => {
                let (mut halves, bytes) = ([f16::ZERO; 64], bytes.as_chunks_mut().0);
                let mut places = (first..).step_by(stride);
                for numbers in numbers.chunks(halves.len()) {
                    let halves = &mut halves[..numbers.len()];
                    halves.convert_from_f32_slice(numbers);
                    halves
                        .iter()
                        .zip(&mut places)
                        .for_each(|(half, at)| bytes[at] = half.to_ne_bytes());
                }
            }
            Self::F32 => {
                places.for_each(|(at, number)| bytes.as_chunks_mut().0[at] = number.to_ne_bytes());
            }
        }
    }

    pub(super) fn bytes(self, len: usize) -> usize {
        let bits = match self {
            Self::U4 => 4,
            Self::U8 | Self::I8 => 8,
            Self::F16 => 16,
            Self::F32 => 32,
        };
        len.div_ceil(2 * LANES).saturating_mul(2 * LANES * bits / 8)
    }
}

/// A list of numbers of one [`Precision`].
#[derive(Clone, Debug, PartialEq)]
pub struct Numbers {
    precision: Precision,
    /// With 4 bits, a vector's numbers are in the low halves of 16 bytes, and the next's in the high ones.
    bytes: Vec<u8>,
}

impl Numbers {
    /// Holds `numbers` in the least precision that is exact.
    pub fn new(numbers: &[f32]) -> Self {
        let mut list = Self::zeros(Precision::of(numbers.iter().copied()), numbers.len());
        list.precision.write(&mut list.bytes, 0, 1, numbers);
        list
    }

    pub(super) fn zeros(precision: Precision, len: usize) -> Self {
        Self { precision, bytes: vec![0; precision.bytes(len)] }
    }

    pub(super) fn parts(&mut self) -> (Precision, &mut [u8]) {
        (self.precision, &mut self.bytes)
    }

    #[inline(always)]
    pub(crate) fn get(&self, at: usize) -> f32 {
        let bytes = &self.bytes;
        match self.precision {
            Precision::U4 => {
                let (byte, shift) = nibble(at);
                f32::from(bytes[byte] >> shift & 15)
            }
            Precision::U8 => f32::from(bytes[at]),
            Precision::I8 => f32::from(bytes[at] as i8),
            Precision::F16 => half_to_f32(u16::from_ne_bytes(bytes.as_chunks().0[at])),
            Precision::F32 => f32::from_ne_bytes(bytes.as_chunks().0[at]),
        }
    }

    /// Asks for the number at `at`, which may be past the end.
    #[inline(always)]
    pub(crate) fn prefetch(&self, at: usize) {
        let offset = at.wrapping_mul(self.precision.bytes(2 * LANES)) / (2 * LANES);
        prefetch_far(self.bytes.as_ptr().wrapping_add(offset));
    }

    /// The sixteen numbers from `LANES * index` on, for each of some `indices`.
    #[inline(always)]
    pub(super) fn load<T: Target, const N: usize>(
        &self,
        target: T,
        indices: [usize; N],
    ) -> [T::Vector; N] {
        let mut vectors = [target.zero(); N];
        match self.precision {
            Precision::F16 => vectors = self.load_halves(target, indices),
            Precision::F32 => {
                for (vector, index) in vectors.iter_mut().zip(indices) {
                    *vector = target.load::<[u8; 64]>(self.chunk(index));
                }
            }
            _ => {
                let [firsts, seconds] = self.load_pairs(target, indices.map(|index| index / 2));
                for (at, vector) in vectors.iter_mut().enumerate() {
                    *vector = if indices[at].is_multiple_of(2) { firsts[at] } else { seconds[at] }
                        .i32_to_f32();
                }
            }
        }
        vectors
    }

    /// The same, for a list of float16.
    #[inline(always)]
    pub(super) fn load_halves<T: Target, const N: usize>(
        &self,
        target: T,
        indices: [usize; N],
    ) -> [T::Vector; N] {
        let mut vectors = [target.zero(); N];
        for (vector, index) in vectors.iter_mut().zip(indices) {
            *vector = target.load_halves(self.chunk(index));
        }
        vectors
    }

    /// For a list of whole numbers, the two vectors from `2 * LANES * index` on, as integers.
    #[inline(always)]
    pub(super) fn load_pairs<T: Target, const N: usize>(
        &self,
        target: T,
        indices: [usize; N],
    ) -> [[T::Vector; N]; 2] {
        let (mut firsts, mut seconds) = ([target.zero(); N], [target.zero(); N]);
        let each = firsts.iter_mut().zip(&mut seconds).zip(indices);
        macro_rules! bytes {
            ($load:ident) => {
                for ((first, second), index) in each {
                    let [a, b]: &[[u8; LANES]; 2] =
                        bytemuck::cast_ref(self.chunk::<{ 2 * LANES }>(index));
                    (*first, *second) = (target.$load(a), target.$load(b));
                }
            };
        }
        match self.precision {
            Precision::U4 => {
                for ((first, second), index) in each {
                    let both = target.load_widened(self.chunk(index));
                    (*first, *second) = (both.and(target.splat(15)), both.shr_u32(4));
                }
            }
            Precision::I8 => bytes!(load_signed),
            _ => bytes!(load_widened),
        }
        [firsts, seconds]
    }

    #[inline(always)]
    fn chunk<const BYTES: usize>(&self, index: usize) -> &[u8; BYTES] {
        with_prefetch(&self.bytes.as_chunks().0[index])
    }

    /// The vectors of a list of float16.
    #[inline(always)]
    pub(super) fn halves(&self) -> Option<&[[u8; 2 * LANES]]> {
        (self.precision == Precision::F16).then(|| self.bytes.as_chunks().0)
    }
}

/// Asks for the numbers that follow these, since each is read only once.
#[inline(always)]
pub(crate) fn with_prefetch<const BYTES: usize>(numbers: &[u8; BYTES]) -> &[u8; BYTES] {
    const AHEAD: usize = 512;

    prefetch_far(numbers.as_ptr().wrapping_add(AHEAD));
    numbers
}

/// The byte that has a number of 4 bits, and its shift.
#[inline(always)]
fn nibble(at: usize) -> (usize, usize) {
    (at / (2 * LANES) * LANES + at % LANES, at / LANES % 2 * 4)
}

/// The largest magnitude among `values`, or NaN if one is.
pub fn largest_magnitude(values: &[f32]) -> f32 {
    // The bits of magnitudes are ordered as they are, with NaN on top.
    f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)))
}
