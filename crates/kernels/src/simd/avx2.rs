//! x86-64 with vectors of 256 bits.

use std::arch::asm;
use std::arch::x86_64::*;

use fearless_simd::{
    self as simd, f32x16, i8x64, i16x16, i16x32, i32x16, prelude::*, u8x32, u8x64,
};

use super::portable::{Backend, Portable};
use super::vector::{LANES, Line, target};
use crate::cpu::Features;

pub(super) type Ymm = Portable<simd::Avx2>;

target!(
    Avx2,
    "avx2",
    Ymm,
    [Features::HASWELL],
    ["avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,lzcnt,movbe,popcnt,xsave"]
);

impl Backend for simd::Avx2 {
    const CYCLES: f32 = 0.75;
    const REGISTERS: usize = 8;
    const DOT_I8_OPS: f32 = 2.0;
    const UNROLLS: bool = true;

    #[inline(always)]
    unsafe fn assume() -> Self {
        // SAFETY: the caller knows that the CPU has it.
        unsafe { Self::assume_supported() }
    }

    #[inline(always)]
    fn accumulate<V: SimdInt<Self, ByteVector = u8x64<Self>>>(
        sums: u8x64<Self>,
        terms: V,
    ) -> u8x64<Self> {
        let (token, lane_bytes) = (sums.simd, size_of::<V::Element>());
        let ([a, b], [c, d]) = (halves(sums), halves(terms.to_bytes()));
        join(token, [add_in_place(token, lane_bytes, a, c), add_in_place(token, lane_bytes, b, d)])
    }

    #[inline(always)]
    fn accumulate_product(sums: f32x16<Self>, a: f32x16<Self>, b: f32x16<Self>) -> f32x16<Self> {
        let (token, sums) = (sums.simd, halves(sums.bitcast()));
        let (a, b) = (halves(a.bitcast()), halves(b.bitcast()));
        let low = add_product_in_place(token, sums[0], a[0], b[0]);
        join(token, [low, add_product_in_place(token, sums[1], a[1], b[1])]).bitcast()
    }

    #[inline(always)]
    fn load_halves(self, bytes: &[u8; 2 * LANES]) -> f32x16<Self> {
        let [low, high] = bytemuck::cast(*bytes);
        join(self, [widen_halves(self, low), widen_halves(self, high)]).bitcast()
    }

    #[inline(always)]
    fn entries(self, entries: &[f32; 256], quad: &Line) -> [[f32; LANES]; 4] {
        let [low, high]: &[[u32; 8]; 2] = bytemuck::cast_ref(quad);
        let ([a, b, c, d], [e, f, g, h]) =
            (blend_entries(self, entries, low), blend_entries(self, entries, high));
        bytemuck::cast([a, e, b, f, c, g, d, h])
    }

    #[inline(always)]
    fn times_sign(bytes: i8x64<Self>, signs: i8x64<Self>) -> i8x64<Self> {
        let (token, [a, b], [c, d]) =
            (bytes.simd, halves(bytes.bitcast()), halves(signs.bitcast()));
        join(token, [with_signs(token, a, c), with_signs(token, b, d)]).bitcast()
    }

    #[inline(always)]
    fn dot_i8(unsigned: u8x64<Self>, signed: u8x64<Self>) -> i16x32<Self> {
        let (token, [a, b], [c, d]) = (signed.simd, halves(unsigned), halves(signed));
        let low: i16x16<Self> = byte_products(token, a, c).simd_into(token);
        low.combine(byte_products(token, b, d))
    }

    #[inline(always)]
    fn lookup_32(table: u8x64<Self>, indices: u8x64<Self>) -> u8x64<Self> {
        let (token, table, [low, high]) = (table.simd, halves(table), halves(indices));
        join(token, [lookup_words(token, table, low), lookup_words(token, table, high)])
    }

    #[inline(always)]
    fn zip<const BYTES: usize>(a: u8x64<Self>, b: u8x64<Self>) -> [u8x64<Self>; 2] {
        let (token, [a, b], [c, d]) = (a.simd, halves(a), halves(b));
        let (first, second) = (unpack(token, BYTES, a, c), unpack(token, BYTES, b, d));
        [join(token, [first[0], second[0]]), join(token, [first[1], second[1]])]
    }

    #[inline(always)]
    fn narrow(low: i32x16<Self>, high: i32x16<Self>) -> u8x32<Self> {
        pack(low.simd, halves(low.bitcast()), halves(high.bitcast())).simd_into(low.simd)
    }
}

#[inline(always)]
pub(super) fn halves(vector: u8x64<simd::Avx2>) -> [__m256i; 2] {
    let (low, high) = vector.split();
    [low.into(), high.into()]
}

#[inline(always)]
pub(super) fn join(token: simd::Avx2, [low, high]: [__m256i; 2]) -> u8x64<simd::Avx2> {
    u8x32::simd_from(token, low).combine(high)
}

simd::kernel!(
    #[inline(always)]
    fn widen_halves(_token: Avx2, halves: __m128i) -> __m256i {
        _mm256_castps_si256(_mm256_cvtph_ps(halves))
    }
);

simd::kernel!(
    #[inline(always)]
    fn with_signs(_token: Avx2, bytes: __m256i, signs: __m256i) -> __m256i {
        _mm256_sign_epi8(bytes, signs)
    }
);

simd::kernel!(
    #[inline(always)]
    fn byte_products(_token: Avx2, unsigned: __m256i, signed: __m256i) -> __m256i {
        _mm256_maddubs_epi16(unsigned, signed)
    }
);

simd::kernel!(
    #[inline(always)]
    fn pack(_token: Avx2, low: [__m256i; 2], high: [__m256i; 2]) -> __m256i {
        let low = _mm256_packs_epi32(low[0], low[1]);
        let bytes = _mm256_packus_epi16(low, _mm256_packs_epi32(high[0], high[1]));
        // The packs work within 128-bit blocks.
        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
    }
);

simd::kernel!(
    #[inline(always)]
    fn lookup_words(_token: Avx2, table: [__m256i; 2], indices: __m256i) -> __m256i {
        let low = _mm256_castsi256_ps(_mm256_permutevar8x32_epi32(table[0], indices));
        let high = _mm256_castsi256_ps(_mm256_permutevar8x32_epi32(table[1], indices));
        let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(indices));
        _mm256_castps_si256(_mm256_blendv_ps(low, high, is_high))
    }
);

simd::kernel!(
    #[inline(always)]
    fn unpack(_token: Avx2, lane_bytes: usize, a: __m256i, b: __m256i) -> [__m256i; 2] {
        match lane_bytes {
            1 => [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)],
            2 => [_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)],
            _ => [_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)],
        }
    }
);

// A load that fills a register and a blend are quicker than a gather, and than the insertions that the
// compiler would turn them into.
simd::kernel!(
    #[inline(always)]
    fn blend_entries(_token: Avx2, entries: &[f32; 256], words: &[u32; 8]) -> [__m256; 4] {
        let [mut a, mut b, mut c, mut d] = [_mm256_setzero_ps(); 4];
        macro_rules! entry {
            ($byte:literal, $column:literal, $lane:literal) => {
                concat!(
                    "movzx {code:e}, {word:",
                    $byte,
                    "}\n",
                    "vbroadcastss {entry}, dword ptr [{entries} + 4 * {code}]\n",
                    "vblendps {",
                    $column,
                    "}, {",
                    $column,
                    "}, {entry}, 1 << ",
                    $lane,
                    "\n",
                )
            };
        }
        macro_rules! lanes {
            ($($lane:literal)*) => {
                // SAFETY: the token proves that the CPU has the instructions. They read the eight words, and
                // the entries that bytes name.
                unsafe {
                    asm!(
                        $(
                            concat!("mov {word:e}, dword ptr [{words} + 4 * ", $lane, "]"),
                            entry!("l", "a", $lane),
                            entry!("h", "b", $lane),
                            "shr {word:e}, 16",
                            entry!("l", "c", $lane),
                            entry!("h", "d", $lane),
                        )*
                        entries = in(reg) entries.as_ptr(),
                        words = in(reg) words.as_ptr(),
                        word = out(reg_abcd) _,
                        code = out(reg_abcd) _,
                        entry = out(ymm_reg) _,
                        a = inout(ymm_reg) a,
                        b = inout(ymm_reg) b,
                        c = inout(ymm_reg) c,
                        d = inout(ymm_reg) d,
                        options(pure, readonly, nostack),
                    )
                }
            };
        }
        lanes!(0 1 2 3 4 5 6 7);
        [a, b, c, d]
    }
);

// A tile uses all sixteen registers, and in an unrolled loop the compiler reorders plain additions
// until it spills.
simd::kernel!(
    #[inline(always)]
    fn add_in_place(_token: Avx2, lane_bytes: usize, sums: __m256i, terms: __m256i) -> __m256i {
        let mut sums = sums;
        macro_rules! add {
            ($mnemonic:literal) => {
                // SAFETY: the token proves that the CPU has the instruction, which changes only `sums`.
                unsafe {
                    asm!(
                        concat!($mnemonic, " {0}, {0}, {1}"),
                        inout(ymm_reg) sums,
                        in(ymm_reg) terms,
                        options(nomem, nostack, preserves_flags),
                    )
                }
            };
        }
        match lane_bytes {
            1 => add!("vpaddb"),
            2 => add!("vpaddw"),
            _ => add!("vpaddd"),
        }
        sums
    }
);

// The same for floats, where the compiler would spill by loading several inputs early.
simd::kernel!(
    #[inline(always)]
    fn add_product_in_place(_token: Avx2, sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
        let mut sums = sums;
        // SAFETY: the token proves that the CPU has the instruction, which changes only `sums`.
        unsafe {
            asm!(
                "vfmadd231ps {0}, {1}, {2}",
                inout(ymm_reg) sums,
                in(ymm_reg) a,
                in(ymm_reg) b,
                options(nomem, nostack, preserves_flags),
            );
        }
        sums
    }
);
