//! The few steps for which x86 needs code of its own.

use std::arch::asm;
use std::arch::x86_64::{__m256i, __m512i, _mm256_maddubs_epi16, _mm512_maddubs_epi16};

use fearless_simd::{i16x16, i16x32, prelude::*, u8x32, u8x64};

fearless_simd::kernel!(
    #[inline(always)]
    fn products_avx2(_token: Avx2, unsigned: __m256i, signed: __m256i) -> __m256i {
        _mm256_maddubs_epi16(unsigned, signed)
    }
);

fearless_simd::kernel!(
    #[inline(always)]
    fn products_avx512(_token: Avx512, unsigned: __m512i, signed: __m512i) -> __m512i {
        _mm512_maddubs_epi16(unsigned, signed)
    }
);

/// Does in one instruction what takes the portable form three.
#[inline(always)]
pub(super) fn byte_pair_products<S: Simd>(
    unsigned: u8x64<S>,
    signed: u8x64<S>,
) -> Option<i16x32<S>> {
    let simd = unsigned.simd;
    if let Some(token) = simd.level().as_avx512() {
        return Some(products_avx512(token, unsigned.into(), signed.into()).simd_into(simd));
    }
    let (token, unsigned, signed) = (simd.level().as_avx2()?, unsigned.split(), signed.split());
    let low: i16x16<S> = products_avx2(token, unsigned.0.into(), signed.0.into()).simd_into(simd);
    let high: i16x16<S> = products_avx2(token, unsigned.1.into(), signed.1.into()).simd_into(simd);
    Some(low.combine(high))
}

fearless_simd::kernel!(
    #[inline(always)]
    fn add_avx2(_token: Avx2, lane_bytes: usize, sums: __m256i, terms: __m256i) -> __m256i {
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

/// Adds integers on AVX2, and keeps each sum in its register. A tile uses all sixteen, and in an
/// unrolled loop the compiler reorders plain additions until it spills.
#[inline(always)]
pub(super) fn add_in_place<S: Simd>(
    lane_bytes: usize,
    sums: u8x64<S>,
    terms: u8x64<S>,
) -> Option<u8x64<S>> {
    let simd = sums.simd;
    let token = simd.level().as_avx2().filter(|_| S::u8s::LEN == 32)?;
    let (sums, terms) = (sums.split(), terms.split());
    let low: u8x32<S> = add_avx2(token, lane_bytes, sums.0.into(), terms.0.into()).simd_into(simd);
    let high: u8x32<S> = add_avx2(token, lane_bytes, sums.1.into(), terms.1.into()).simd_into(simd);
    Some(low.combine(high))
}
