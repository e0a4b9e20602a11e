//! 64-bit Arm. The intrinsics for its dot products are not stable yet, so each is a line of assembly.

use std::arch::aarch64::{
    float32x4_t, int16x8_t, int32x4_t, uint8x16_t, uint16x8_t, vcombine_u8, vld1_u8, vpadalq_s16,
    vpaddlq_s16, vpaddq_s16, vtrn1q_u16, vuzp1q_s32, vuzp2q_s32,
};
use std::arch::asm;

use fearless_simd::{self as simd, f32x16, i32x16, prelude::*, u8x64, u32x16, u64x8};

use super::portable::{Backend, Portable};
use super::vector::{Dot, LANES, LongProduct, MatrixDot, Popcount, Target, Vector, target};
use crate::cpu::Features;

type NeonVector = Portable<simd::Neon>;

target!(Neon, "neon", NeonVector, [Features::NEON], ["neon"]);
target!(DotProd, "dotprod", NeonVector, [Features::NEON, Features::DOTPROD], ["neon,dotprod"]);
target!(I8mm, "i8mm", NeonVector, [Features::NEON, Features::I8MM], ["neon,i8mm"]);

impl Backend for simd::Neon {
    const CYCLES: f32 = 1.5;
    const REGISTERS: usize = 8;
    const DOT_I8_OPS: f32 = 2.5;

    #[inline(always)]
    unsafe fn assume() -> Self {
        // SAFETY: the caller knows that the CPU has it.
        unsafe { Self::assume_supported() }
    }

    #[inline(always)]
    fn load_widened(self, bytes: &[u8; LANES]) -> i32x16<Self> {
        spread::<0>(self, bytes)
    }

    #[inline(always)]
    fn load_signed(self, bytes: &[u8; LANES]) -> i32x16<Self> {
        spread::<3>(self, bytes) >> 24
    }

    #[inline(always)]
    fn load_halves(self, bytes: &[u8; 2 * LANES]) -> f32x16<Self> {
        let mut floats: [[float32x4_t; 2]; 2] = bytemuck::Zeroable::zeroed();
        for ([low, high], halves) in
            floats.iter_mut().zip(bytemuck::cast::<_, [uint8x16_t; 2]>(*bytes))
        {
            // SAFETY: `self` proves that the CPU has the instructions, which change only their results.
            unsafe {
                asm!(
                    "fcvtl {0:v}.4s, {2:v}.4h",
                    "fcvtl2 {1:v}.4s, {2:v}.8h",
                    out(vreg) *low, lateout(vreg) *high, in(vreg) halves,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
        }
        f32x16::load_array(self, bytemuck::cast(floats))
    }

    #[inline(always)]
    fn pinned(vector: u8x64<Self>) -> u8x64<Self> {
        let [mut a, mut b, mut c, mut d]: [uint8x16_t; 4] = Portable(vector).cast();
        // SAFETY: there is no instruction.
        unsafe {
            asm!(
                "/* {:v} {:v} {:v} {:v} */",
                inout(vreg) a, inout(vreg) b, inout(vreg) c, inout(vreg) d,
                options(nomem, nostack, preserves_flags),
            );
        }
        u8x64::load_array(vector.simd, bytemuck::cast([a, b, c, d]))
    }

    // The compiler's shift and insertion would overwrite an operand, which must then be copied first.
    #[inline(always)]
    fn join_i16(low: u32x16<Self>, high: u32x16<Self>) -> u32x16<Self> {
        let [mut joined, highs]: [[uint16x8_t; 4]; 2] =
            bytemuck::cast([low.to_array(), high.to_array()]);
        for (joined, high) in joined.iter_mut().zip(highs) {
            // SAFETY: the vectors exist, so the CPU has NEON.
            *joined = unsafe { vtrn1q_u16(*joined, high) };
        }
        u32x16::load_array(low.simd, bytemuck::cast(joined))
    }

    // No instruction adds the pairs, and imitating one takes twice as many as this, and spills.
    #[inline(always)]
    fn dot_i16(a: u8x64<Self>, b: u8x64<Self>) -> i32x16<Self> {
        let (a, b): (i32x16<Self>, i32x16<Self>) = (a.bitcast(), b.bitcast());
        (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)
    }
}

/// Puts each byte at one `PLACE` of a 32-bit lane, among zeros. Widening shifts would take twice as many
/// instructions, and have only half of the units.
#[inline(always)]
fn spread<const PLACE: usize>(neon: simd::Neon, bytes: &[u8; LANES]) -> i32x16<simd::Neon> {
    let mut lanes: [uint8x16_t; 4] = bytemuck::cast(
        const {
            let (mut indices, mut lane) = ([[u8::MAX; 4]; LANES], 0);
            while lane < LANES {
                (indices[lane][PLACE], lane) = (lane as u8, lane + 1);
            }
            indices
        },
    );
    for lanes in &mut lanes {
        // The compiler would turn the intrinsic back into shifts.
        // SAFETY: `neon` proves that the CPU has the instruction, which changes only its result.
        unsafe {
            asm!(
                "tbl {0:v}.16b, {{{1:v}.16b}}, {2:v}.16b",
                lateout(vreg) *lanes, in(vreg) bytemuck::cast::<_, uint8x16_t>(*bytes), in(vreg) *lanes,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
    }
    i32x16::load_array(neon, bytemuck::cast(lanes))
}

impl LongProduct for Neon {
    #[inline(always)]
    fn dot_two<const IS_NARROW: bool>(
        self,
        sums: Option<NeonVector>,
        quads: [([u8; 4], NeonVector); 2],
    ) -> NeonVector {
        #[inline]
        #[target_feature(enable = "neon")]
        fn add<const IS_NARROW: bool>(
            sums: Option<int32x4_t>,
            [a, b, c, d]: [uint8x16_t; 4],
        ) -> int32x4_t {
            let (low, high): (int16x8_t, int16x8_t);
            // From intrinsics, the compiler moves each high half down before it multiplies, and spills.
            // SAFETY: the CPU has the instructions, which change only their results.
            unsafe {
                asm!(
                    "smull {0:v}.8h, {2:v}.8b, {3:v}.8b",
                    "smull2 {1:v}.8h, {2:v}.16b, {3:v}.16b",
                    "smlal {0:v}.8h, {4:v}.8b, {5:v}.8b",
                    "smlal2 {1:v}.8h, {4:v}.16b, {5:v}.16b",
                    out(vreg) low, out(vreg) high, in(vreg) a, in(vreg) b, in(vreg) c, in(vreg) d,
                    options(nomem, nostack, preserves_flags),
                );
            }
            let accumulate = |sums: Option<int32x4_t>, pairs: int16x8_t| match sums {
                Some(sums) => vpadalq_s16(sums, pairs),
                None => vpaddlq_s16(pairs),
            };
            // Each filter has four neighbouring sums of two products. Narrow ones can be added in 16 bits.
            if IS_NARROW {
                return accumulate(sums, vpaddq_s16(low, high));
            }
            let [low, high]: [int32x4_t; 2] = bytemuck::cast([low, high]);
            let sums = accumulate(sums, bytemuck::cast(vuzp1q_s32(low, high)));
            accumulate(Some(sums), bytemuck::cast(vuzp2q_s32(low, high)))
        }
        let [(a, b), (c, d)] = quads;
        let (a, c): ([uint8x16_t; 4], [uint8x16_t; 4]) =
            (self.splat(a).cast(), self.splat(c).cast());
        let (b, d): ([uint8x16_t; 4], [uint8x16_t; 4]) = (b.cast(), d.cast());
        let mut out: [int32x4_t; 4] = sums.unwrap_or(self.zero()).cast();
        for (at, out) in out.iter_mut().enumerate() {
            // SAFETY: `self` proves that the CPU has the feature.
            *out = unsafe { add::<IS_NARROW>(sums.and(Some(*out)), [a[at], b[at], c[at], d[at]]) };
        }
        self.load(&out).pinned()
    }
}

impl Dot for DotProd {
    const IS_SIGNED: bool = true;

    #[inline(always)]
    fn dot(self, sums: NeonVector, inputs: NeonVector, weights: NeonVector) -> NeonVector {
        #[inline]
        #[target_feature(enable = "dotprod")]
        fn sdot(mut sums: uint8x16_t, weights: uint8x16_t, inputs: uint8x16_t) -> uint8x16_t {
            // SAFETY: the CPU has the instruction, which changes only `sums`.
            unsafe {
                asm!(
                    "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                    inout(vreg) sums, in(vreg) weights, in(vreg) inputs,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        let mut sums: [uint8x16_t; 4] = sums.cast();
        let (inputs, weights): ([uint8x16_t; 4], [uint8x16_t; 4]) = (inputs.cast(), weights.cast());
        for index in 0..sums.len() {
            // SAFETY: `self` proves that the CPU has the feature.
            sums[index] = unsafe { sdot(sums[index], weights[index], inputs[index]) };
        }
        self.load(&sums)
    }

    // On older cores, clearing a register occupies the unit that multiplies, and a load does not.
    #[inline(always)]
    fn zero_sums(self) -> NeonVector {
        static ZEROS: [u128; 1] = [0];
        let mut sums: [uint8x16_t; 4] = bytemuck::Zeroable::zeroed();
        // The reads are volatile so that the compiler keeps them as loads.
        // SAFETY: the pointer is to 16 aligned bytes.
        sums.fill_with(|| unsafe { ZEROS.as_ptr().cast::<uint8x16_t>().read_volatile() });
        self.load(&sums)
    }

    #[inline(always)]
    fn zip_rows(self, rows: [&[u8; LANES]; 3]) -> NeonVector {
        Portable::zip_rows(self.zero().0.simd, rows)
    }

    #[inline(always)]
    fn dot_splat(self, sums: NeonVector, inputs: [u8; 4], weights: NeonVector) -> NeonVector {
        // SAFETY: `self` proves that the CPU has the feature.
        self.each_register(
            sums,
            weights,
            #[inline(always)]
            |sums, weights| unsafe { sdot_first(sums, weights, f32::from_ne_bytes(inputs)) },
        )
    }

    #[inline(always)]
    fn dot_quad(
        self,
        sums: NeonVector,
        (quads, at): (&[[u8; 4]; 4], usize),
        weights: NeonVector,
    ) -> NeonVector {
        let quads = bytemuck::cast(*quads);
        // SAFETY: `self` proves that the CPU has the feature.
        self.each_register(
            sums,
            weights,
            #[inline(always)]
            |sums, weights| unsafe {
                match at {
                    0 => sdot_lane::<0>(sums, weights, quads),
                    1 => sdot_lane::<1>(sums, weights, quads),
                    2 => sdot_lane::<2>(sums, weights, quads),
                    _ => sdot_lane::<3>(sums, weights, quads),
                }
            },
        )
    }
}

impl DotProd {
    #[inline(always)]
    fn each_register(
        self,
        sums: NeonVector,
        weights: NeonVector,
        dot: impl Fn(uint8x16_t, uint8x16_t) -> uint8x16_t,
    ) -> NeonVector {
        let (mut sums, weights): ([uint8x16_t; 4], [uint8x16_t; 4]) = (sums.cast(), weights.cast());
        for (sums, weights) in sums.iter_mut().zip(weights) {
            *sums = dot(*sums, weights);
        }
        self.load(&sums)
    }
}

/// One form of the instruction repeats a quad of inputs itself.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot_lane<const LANE: usize>(
    mut sums: uint8x16_t,
    weights: uint8x16_t,
    quads: uint8x16_t,
) -> uint8x16_t {
    // SAFETY: the CPU has the instruction, which changes only `sums`.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sums, in(vreg) weights, in(vreg) quads, const LANE,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// The same for a lone quad, which as a float needs no instruction to fill the other lanes.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot_first(mut sums: uint8x16_t, weights: uint8x16_t, quad: f32) -> uint8x16_t {
    // SAFETY: as above.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[0]",
            inout(vreg) sums, in(vreg) weights, in(vreg) quad,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl MatrixDot for I8mm {
    #[inline(always)]
    fn dot_2x8(self, sums: NeonVector, inputs: [&[u8; 8]; 2], weights: NeonVector) -> NeonVector {
        #[inline]
        #[target_feature(enable = "i8mm")]
        fn usmmla(mut sums: uint8x16_t, inputs: uint8x16_t, weights: uint8x16_t) -> uint8x16_t {
            // SAFETY: the CPU has the instruction, which changes only `sums`.
            unsafe {
                asm!(
                    "usmmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
                    inout(vreg) sums, in(vreg) inputs, in(vreg) weights,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: `self` proves that the CPU has NEON, and each input has eight bytes.
        let inputs =
            unsafe { vcombine_u8(vld1_u8(inputs[0].as_ptr()), vld1_u8(inputs[1].as_ptr())) };
        let (mut sums, weights): ([uint8x16_t; 4], [uint8x16_t; 4]) = (sums.cast(), weights.cast());
        for (sums, weights) in sums.iter_mut().zip(weights) {
            // SAFETY: `self` proves that the CPU has the feature.
            *sums = unsafe { usmmla(*sums, inputs, weights) };
        }
        self.load(&sums)
    }

    #[inline(always)]
    fn split_rows(self, [low, high]: [NeonVector; 2]) -> [NeonVector; 2] {
        let (first, second) =
            low.0.bitcast::<u64x8<_>>().deinterleave(high.0.bitcast::<u64x8<_>>());
        [Portable(first.bitcast()), Portable(second.bitcast())]
    }
}

impl Popcount for Neon {
    const CAPACITY: usize = u8::MAX as usize;

    #[inline(always)]
    fn count(self, counts: NeonVector, bits: NeonVector, plane: usize) -> NeonVector {
        let (mut counts, ones): ([uint8x16_t; 4], [uint8x16_t; 4]) =
            (counts.cast(), Portable(bits.0.count_ones() << plane as u32).cast());
        for (counts, ones) in counts.iter_mut().zip(ones) {
            // With plain additions, the compiler does all of a step's counting first, and spills.
            // SAFETY: `self` proves that the CPU has the instruction, which changes only `counts`.
            unsafe {
                asm!(
                    "add {0:v}.16b, {0:v}.16b, {1:v}.16b",
                    inout(vreg) *counts, in(vreg) ones,
                    options(nomem, nostack, preserves_flags),
                );
            }
        }
        self.load(&counts)
    }

    #[inline(always)]
    fn select(self, mask: NeonVector, ones: NeonVector, zeros: NeonVector) -> NeonVector {
        Portable((mask.0 & ones.0) | (!mask.0 & zeros.0))
    }

    #[inline(always)]
    fn totals(self, counts: NeonVector) -> NeonVector {
        Portable(counts.0.pairwise_widening_add().pairwise_widening_add().bitcast())
    }

    #[inline(always)]
    fn bit_plane(self, bytes: NeonVector, plane: usize) -> u64 {
        (bytes.0 & (1 << plane)).simd_ne(0).to_bitmask()
    }
}
