//! Dot products on vectors of 256 bits.

use std::arch::x86_64::*;

use super::avx2::{Ymm, halves, join};
use super::portable::Portable;
use super::vector::{Dot, LANES, Target, target};
use crate::cpu::Features;

target!(
    AvxVnni,
    "avx-vnni",
    Ymm,
    [Features::HASWELL, Features::AVX_VNNI],
    ["avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,lzcnt,movbe,popcnt,xsave", "avxvnni"]
);
#[cfg(test)]
target!(
    /// No emulator has AVX-VNNI, so tests run its code with AVX-512's encoding of the one instruction.
    AvxVnniByEvex,
    "avx-vnni by evex",
    Ymm,
    [Features::CASCADE_LAKE],
    ["avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,lzcnt,movbe,popcnt,xsave", "avx512vl,avx512vnni"]
);

macro_rules! dot {
    ($target:ty, $instruction:ident) => {
        impl Dot for $target {
            const IS_SIGNED: bool = false;

            #[inline(always)]
            fn dot(self, sums: Ymm, inputs: Ymm, weights: Ymm) -> Ymm {
                let ([a, b], [c, d], [e, f]) =
                    (halves(sums.0), halves(inputs.0), halves(weights.0));
                // SAFETY: `self` proves that the CPU has the instruction.
                let halves = unsafe { [$instruction(a, c, e), $instruction(b, d, f)] };
                Portable(join(sums.0.simd, halves))
            }

            #[inline(always)]
            fn zip_rows(self, rows: [&[u8; LANES]; 3]) -> Ymm {
                Portable::zip_rows(self.zero().0.simd, rows)
            }
        }
    };
}
dot!(AvxVnni, _mm256_dpbusd_avx_epi32);
#[cfg(test)]
dot!(AvxVnniByEvex, _mm256_dpbusd_epi32);
