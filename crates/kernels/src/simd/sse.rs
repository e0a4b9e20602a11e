//! x86-64 with vectors of 128 bits.

use fearless_simd::{self as simd, f32x16, prelude::*, u8x64};

use super::portable::{Backend, Portable, widen_halves};
use super::vector::{LANES, target};
use crate::cpu::Features;

target!(Sse2, "sse2", Portable<simd::Sse2>, [Features::SSE2], []);
target!(Sse42, "sse4.2", Portable<simd::Sse4_2>, [Features::NEHALEM], ["sse4.2,cmpxchg16b,popcnt"]);

impl Backend for simd::Sse2 {
    const CYCLES: f32 = 1.8;
    const REGISTERS: usize = 4;
    const HAS_SHUFFLE: bool = false;

    #[inline(always)]
    unsafe fn assume() -> Self {
        // SAFETY: the caller knows that the CPU has it.
        unsafe { Self::assume_supported() }
    }

    // Each of these two is hundreds of instructions, and inlining them everywhere makes the build slow.
    #[inline(never)]
    fn load_halves(self, bytes: &[u8; 2 * LANES]) -> f32x16<Self> {
        widen_halves(self, bytes)
    }

    #[inline(never)]
    fn shuffle(table: u8x64<Self>, indices: u8x64<Self>) -> u8x64<Self> {
        table.swizzle_dyn_within_blocks(indices)
    }
}

impl Backend for simd::Sse4_2 {
    const CYCLES: f32 = 1.7;
    const REGISTERS: usize = 4;

    #[inline(always)]
    unsafe fn assume() -> Self {
        // SAFETY: the caller knows that the CPU has it.
        unsafe { Self::assume_supported() }
    }
}
