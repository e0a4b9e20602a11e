//! Any other architecture, in plain code.

use super::portable::{Backend, Portable};
use super::vector::target;

target!(Plain, "portable", Portable<fearless_simd::Fallback>, [], []);

impl Backend for fearless_simd::Fallback {
    const CYCLES: f32 = 4.0;
    const REGISTERS: usize = 0;
    const HAS_SHUFFLE: bool = false;
    const EXTREMES_KEEP_NAN: bool = false;

    unsafe fn assume() -> Self {
        Self::new()
    }
}
