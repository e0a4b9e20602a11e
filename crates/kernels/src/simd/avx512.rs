//! x86-64 with vectors of 512 bits.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::Pod;

use super::vector::{Dot, LANES, Permute, Popcount, Target, Vector, target};
use crate::cpu::Features;

target!(Avx512, "avx512bw", Zmm, [Features::SKYLAKE], ["avx512bw,avx512dq,avx512vl,bmi2,popcnt"]);
target!(
    Vnni,
    "avx512-vnni",
    Zmm,
    [Features::CASCADE_LAKE],
    ["avx512bw,avx512dq,avx512vl,bmi2,popcnt", "avx512vnni"]
);
target!(
    Vbmi,
    "avx512-vbmi",
    Zmm,
    [Features::SKYLAKE, Features::AVX512_VBMI],
    ["avx512bw,avx512dq,avx512vl,bmi2,popcnt", "avx512vbmi"]
);
target!(
    Vpopcnt,
    "avx512-vpopcntdq",
    Zmm,
    [Features::CASCADE_LAKE, Features::AVX512_VPOPCNTDQ],
    ["avx512bw,avx512dq,avx512vl,bmi2,popcnt", "avx512vnni,avx512vpopcntdq"]
);

#[derive(Clone, Copy)]
pub(crate) struct Zmm(__m512i);

/// Implements methods whose intrinsics need only what Skylake has. Each operand is cast to the
/// type that its intrinsic takes.
macro_rules! methods {
    ($($name:ident($own:ident $(, $other:ident)*) = $result:expr;)*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)*) -> Self {
            let $own = self.cast();
            $(let $other = $other.cast();)*
            // SAFETY: `self` exists, so the CPU has AVX-512 F, BW and DQ.
            Self(bytemuck::cast(unsafe { $result }))
        }
    )*};
}

macro_rules! shifts {
    ($($name:ident = $intrinsic:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, bits: u32) -> Self {
            // SAFETY: `self` exists, so the CPU has AVX-512 BW.
            Self(unsafe { $intrinsic(self.0, _mm_cvtsi32_si128(bits as i32)) })
        }
    )*};
}

impl Vector for Zmm {
    const CYCLES: f32 = 0.5;
    const REGISTERS: usize = 32;
    const HAS_WIDE_LOOKUPS: bool = true;

    #[inline(always)]
    unsafe fn load(bytes: &[u8; 64]) -> Self {
        Self(bytemuck::cast(*bytes))
    }

    #[inline(always)]
    unsafe fn load_widened(bytes: &[u8; LANES]) -> Self {
        // SAFETY: the caller knows that the CPU has AVX-512.
        Self(unsafe { _mm512_cvtepu8_epi32(bytemuck::cast(*bytes)) })
    }

    #[inline(always)]
    unsafe fn load_signed(bytes: &[u8; LANES]) -> Self {
        // SAFETY: the caller knows that the CPU has AVX-512.
        Self(unsafe { _mm512_cvtepi8_epi32(bytemuck::cast(*bytes)) })
    }

    #[inline(always)]
    unsafe fn load_halves(bytes: &[u8; 2 * LANES]) -> Self {
        // SAFETY: the caller knows that the CPU has AVX-512.
        Self(bytemuck::cast(unsafe { _mm512_cvtph_ps(bytemuck::cast(*bytes)) }))
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        // SAFETY: the caller knows that the CPU has AVX-512.
        Self(unsafe { _mm512_set1_epi32(word as i32) })
    }

    #[inline(always)]
    unsafe fn splat_block(block: &[u8; 16]) -> Self {
        // SAFETY: the caller knows that the CPU has AVX-512.
        Self(unsafe { _mm512_broadcast_i32x4(bytemuck::cast(*block)) })
    }

    #[inline(always)]
    fn cast<T: Pod>(self) -> T {
        bytemuck::cast(self.0)
    }

    methods! {
        and(a, b) = _mm512_and_si512(a, b);
        or(a, b) = _mm512_or_si512(a, b);
        times_sign_i8(a, signs) = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), a);
        add_i8(a, b) = _mm512_add_epi8(a, b);
        min_u8(a, b) = _mm512_min_epu8(a, b);
        max_u8(a, b) = _mm512_max_epu8(a, b);
        add_i16(a, b) = _mm512_add_epi16(a, b);
        sub_i16(a, b) = _mm512_sub_epi16(a, b);
        mul_i16(a, b) = _mm512_mullo_epi16(a, b);
        add_i32(a, b) = _mm512_add_epi32(a, b);
        mul_i32(a, b) = _mm512_mullo_epi32(a, b);
        max_i32(a, b) = _mm512_max_epi32(a, b);
        join_i16(low, high) = _mm512_mask_blend_epi16(0xaaaa_aaaa, low, _mm512_slli_epi32::<16>(high));
        shuffle(table, indices) = _mm512_shuffle_epi8(table, indices);
        select_by_top_bit(bits, set, clear) = _mm512_mask_blend_epi8(_mm512_movepi8_mask(bits), clear, set);
        lookup_32(table, indices) = _mm512_permutexvar_epi32(indices, table);
        dot_i8(a, b) = _mm512_maddubs_epi16(a, b);
        dot_i16(a, b) = _mm512_madd_epi16(a, b);
        accumulate_i8(sums, terms) = _mm512_add_epi8(sums, terms);
        accumulate_i16(sums, terms) = _mm512_add_epi16(sums, terms);
        accumulate_dot_i8(sums, a, b) = _mm512_add_epi16(sums, _mm512_maddubs_epi16(a, b));
        accumulate_dot_i16(sums, a, b) = _mm512_add_epi32(sums, _mm512_madd_epi16(a, b));
        add_f32(a, b) = _mm512_add_ps(a, b);
        sub_f32(a, b) = _mm512_sub_ps(a, b);
        mul_f32(a, b) = _mm512_mul_ps(a, b);
        mul_add_f32(a, b, c) = _mm512_fmadd_ps(a, b, c);
        at_least_f32(a, bound) = _mm512_max_ps(bound, a);
        at_most_f32(a, bound) = _mm512_min_ps(bound, a);
        i32_to_f32(a) = _mm512_cvtepi32_ps(a);
        f32_to_i32(a) = _mm512_cvttps_epi32(a);
        count_if_reached(counts, values, thresholds) = {
            let reached = _mm512_cmp_ps_mask::<_CMP_GE_OQ>(values, thresholds);
            _mm512_mask_add_epi32(counts, reached, counts, _mm512_set1_epi32(1))
        };
    }

    shifts! {
        shl_i16 = _mm512_sll_epi16;
        shl_i32 = _mm512_sll_epi32;
        shr_i16 = _mm512_sra_epi16;
        shr_u16 = _mm512_srl_epi16;
    }

    #[inline(always)]
    fn lookup_16([first, second]: [Self; 2], indices: Self) -> Self {
        // SAFETY: the vectors exist, so the CPU has AVX-512 BW.
        Self(unsafe { _mm512_permutex2var_epi16(first.0, indices.0, second.0) })
    }

    #[inline(always)]
    fn shr_u32(self, bits: u32) -> Self {
        // SAFETY: `self` exists, so the CPU has AVX-512.
        Self(unsafe { _mm512_srlv_epi32(self.0, _mm512_set1_epi32(bits as i32)) })
    }

    #[inline(always)]
    fn pinned(self) -> Self {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn pin(mut vector: __m512i) -> __m512i {
            // SAFETY: there is no instruction.
            unsafe {
                asm!("/* {} */", inout(zmm_reg) vector, options(nomem, nostack, preserves_flags))
            };
            vector
        }
        // SAFETY: `self` exists, so the CPU has AVX-512.
        Self(unsafe { pin(self.0) })
    }

    #[inline(always)]
    fn sum_u8(self) -> u32 {
        // SAFETY: `self` exists, so the CPU has AVX-512 BW.
        unsafe { _mm512_reduce_add_epi64(_mm512_sad_epu8(self.0, _mm512_setzero_si512())) as u32 }
    }

    #[inline(always)]
    fn widen_i16(self) -> [Self; 2] {
        // SAFETY: `self` exists, so the CPU has AVX-512.
        unsafe {
            let (low, high) =
                (_mm512_castsi512_si256(self.0), _mm512_extracti64x4_epi64::<1>(self.0));
            [Self(_mm512_cvtepi16_epi32(low)), Self(_mm512_cvtepi16_epi32(high))]
        }
    }

    #[inline(always)]
    fn zip<const BYTES: usize>(self, other: Self) -> [Self; 2] {
        let (a, b) = (self.0, other.0);
        // SAFETY: `self` exists, so the CPU has AVX-512 BW.
        unsafe {
            match BYTES {
                1 => [Self(_mm512_unpacklo_epi8(a, b)), Self(_mm512_unpackhi_epi8(a, b))],
                2 => [Self(_mm512_unpacklo_epi16(a, b)), Self(_mm512_unpackhi_epi16(a, b))],
                _ => [Self(_mm512_unpacklo_epi32(a, b)), Self(_mm512_unpackhi_epi32(a, b))],
            }
        }
    }

    #[inline(always)]
    fn narrow([a, b, c, d]: [Self; 4]) -> Self {
        // SAFETY: the vectors exist, so the CPU has AVX-512 BW.
        Self(unsafe {
            let (low, high) = (_mm512_packs_epi32(a.0, b.0), _mm512_packs_epi32(c.0, d.0));
            // The packs work within 128-bit blocks.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            _mm512_permutexvar_epi32(order, _mm512_packus_epi16(low, high))
        })
    }

    #[inline(always)]
    fn low_bytes(self) -> [u8; LANES] {
        // SAFETY: `self` exists, so the CPU has AVX-512.
        bytemuck::cast(unsafe { _mm512_cvtepi32_epi8(self.0) })
    }

    #[inline(always)]
    fn all_below_f32(self, bounds: Self) -> bool {
        // SAFETY: `self` exists, so the CPU has AVX-512.
        unsafe { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.cast(), bounds.cast()) == u16::MAX }
    }
}

impl Dot for Vnni {
    const IS_SIGNED: bool = false;
    // One on a Xeon, and two on Zen and on Intel's laptops.
    const OPS: f32 = 1.4;

    #[inline(always)]
    fn dot(self, sums: Zmm, inputs: Zmm, weights: Zmm) -> Zmm {
        // SAFETY: `self` proves that the CPU has VNNI.
        Zmm(unsafe { _mm512_dpbusd_epi32(sums.0, inputs.0, weights.0) })
    }

    #[inline(always)]
    fn zip_rows(self, [a, b, c]: [&[u8; LANES]; 3]) -> Zmm {
        let (a, b, c) = (bytemuck::cast(*a), bytemuck::cast(*b), bytemuck::cast(*c));
        // SAFETY: `self` proves that the CPU has AVX-512 BW.
        Zmm(unsafe {
            let rows = _mm512_inserti32x4::<2>(_mm512_zextsi256_si512(_mm256_set_m128i(b, a)), c);
            // Transposes the words of the four blocks, and then the bytes within each block.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            let bytes = self.splat_block(&[0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]);
            _mm512_shuffle_epi8(_mm512_permutexvar_epi32(opaque(order), rows), opaque(bytes.0))
        })
    }
}

/// Hides a shuffle's pattern from the compiler, which would replace two shuffles by six.
#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut pattern: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe {
        asm!("/* {} */", inout(zmm_reg) pattern, options(pure, nomem, nostack, preserves_flags))
    };
    pattern
}

impl Permute for Vbmi {
    #[inline(always)]
    fn permute(self, table: Zmm, indices: Zmm) -> Zmm {
        // SAFETY: `self` proves that the CPU has VBMI.
        Zmm(unsafe { _mm512_permutexvar_epi8(indices.0, table.0) })
    }

    // Skylake has this instruction too, but takes twice as long.
    #[inline(always)]
    fn permute_words(self, table: Zmm, indices: Zmm) -> Zmm {
        // SAFETY: `self` proves that the CPU has AVX-512 BW.
        Zmm(unsafe { _mm512_permutexvar_epi16(indices.0, table.0) })
    }
}

impl Popcount for Vpopcnt {
    // A lane's total must fit the 16 bits that the kernel scales.
    const CAPACITY: usize = i16::MAX as usize / 4;

    #[inline(always)]
    fn count(self, counts: Zmm, bits: Zmm, plane: usize) -> Zmm {
        // SAFETY: `self` proves that the CPU has VPOPCNTDQ and VNNI.
        Zmm(unsafe {
            let ones = _mm512_popcnt_epi32(bits.0);
            match plane {
                0 => _mm512_add_epi32(counts.0, ones),
                // This scales and adds in one instruction.
                _ => _mm512_dpbusd_epi32(counts.0, ones, self.splat(1 << plane).0),
            }
        })
    }

    #[inline(always)]
    fn select(self, mask: Zmm, ones: Zmm, zeros: Zmm) -> Zmm {
        // SAFETY: `self` proves that the CPU has AVX-512.
        Zmm(unsafe { _mm512_ternarylogic_epi32::<0xca>(mask.0, ones.0, zeros.0) })
    }

    #[inline(always)]
    fn totals(self, counts: Zmm) -> Zmm {
        counts
    }

    #[inline(always)]
    fn bit_plane(self, bytes: Zmm, plane: usize) -> u64 {
        // SAFETY: `self` proves that the CPU has AVX-512 BW.
        unsafe { _mm512_test_epi8_mask(bytes.0, _mm512_set1_epi8(1 << plane)) }
    }
}
