//! Spreading narrow values over the 32-bit lanes of a vector.

use crate::simd::{LANES, Target, half_to_f32};

/// The defaults are plain loops, which the compiler vectorizes as well as it can.
pub(super) trait Widen: Target {
    /// Two little-endian float16 values, each as float32 in every lane.
    #[inline(always)]
    fn splat_halves(self, [a, b, c, d]: [u8; 4]) -> [Self::Vector; 2] {
        let (first, second) = (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
        [self.splat(half_to_f32(first)), self.splat(half_to_f32(second))]
    }

    /// Puts each of the first codes of `bytes` in the low bits of a lane. The bits above it are
    /// arbitrary. `BITS` is 1, 2 or 4.
    #[inline(always)]
    fn spread<const BITS: usize>(self, bytes: &[u8]) -> Self::Vector {
        let (words, mut lanes) = (code_words::<BITS>(bytes), [0; LANES]);
        for (at, (lane, shift)) in lanes.iter_mut().zip(const { shifts(BITS) }).enumerate() {
            *lane = words[at / 8] >> shift;
        }
        self.load(&lanes)
    }
}

/// The word that has the first eight codes, and the one that has the next eight.
#[inline(always)]
fn code_words<const BITS: usize>(bytes: &[u8]) -> [u32; 2] {
    match BITS {
        1 => [u16::from_le_bytes(bytes.as_chunks().0[0]).into(); 2],
        2 => [u32::from_le_bytes(bytes.as_chunks().0[0]); 2],
        _ => {
            let words = bytes.as_chunks().0;
            [u32::from_le_bytes(words[0]), u32::from_le_bytes(words[1])]
        }
    }
}

/// Where each code starts in its word.
const fn shifts(bits: usize) -> [u32; LANES] {
    let (mut shifts, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        shifts[lane] = (lane * bits % 32) as u32;
        lane += 1;
    }
    shifts
}

#[cfg(target_arch = "aarch64")]
impl Widen for crate::simd::aarch64::Neon {}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl Widen for crate::simd::other::Plain {}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{Target, Widen, code_words, shifts};
    use crate::simd::avx2::Avx2;
    use crate::simd::avx512::Avx512;
    use crate::simd::sse::Sse2;

    impl Widen for Sse2 {}

    impl Widen for Avx2 {
        #[inline(always)]
        fn splat_halves(self, bytes: [u8; 4]) -> [Self::Vector; 2] {
            // SAFETY: `self` proves that the CPU has AVX2 and F16C.
            let (first, second) = unsafe {
                let pairs = _mm256_cvtph_ps(_mm_set1_epi32(i32::from_le_bytes(bytes)));
                (_mm256_moveldup_ps(pairs), _mm256_movehdup_ps(pairs))
            };
            [self.load(&[first; 2]), self.load(&[second; 2])]
        }

        #[inline(always)]
        fn spread<const BITS: usize>(self, bytes: &[u8]) -> Self::Vector {
            let [first, second] = code_words::<BITS>(bytes);
            let [low, high]: [__m256i; 2] = cast(const { shifts(BITS) });
            // SAFETY: `self` proves that the CPU has AVX2.
            self.load(&unsafe {
                [
                    _mm256_srlv_epi32(_mm256_set1_epi32(first as i32), low),
                    _mm256_srlv_epi32(_mm256_set1_epi32(second as i32), high),
                ]
            })
        }
    }

    impl Widen for Avx512 {
        #[inline(always)]
        fn splat_halves(self, bytes: [u8; 4]) -> [Self::Vector; 2] {
            // SAFETY: `self` proves that the CPU has AVX-512.
            let (first, second) = unsafe {
                let pairs = _mm512_cvtph_ps(_mm256_set1_epi32(i32::from_le_bytes(bytes)));
                (_mm512_moveldup_ps(pairs), _mm512_movehdup_ps(pairs))
            };
            [self.load(&first), self.load(&second)]
        }

        #[inline(always)]
        fn spread<const BITS: usize>(self, bytes: &[u8]) -> Self::Vector {
            let [first, second] = code_words::<BITS>(bytes);
            // SAFETY: `self` proves that the CPU has AVX-512.
            self.load(&unsafe {
                let words =
                    _mm512_mask_set1_epi32(_mm512_set1_epi32(first as i32), 0xff00, second as i32);
                _mm512_srlv_epi32(words, cast(const { shifts(BITS) }))
            })
        }
    }
}
