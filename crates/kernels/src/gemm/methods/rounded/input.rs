//! Rounding floats to signed bytes, with a scale for each step.
//!
//! A rounded step is its bytes, from -127 to 127, then the sum of each block's bytes if it has several
//! blocks, and then a [`Trailer`].

use bytemuck::{Pod, Zeroable};

use crate::gemm::kernel::PackedInput;
use crate::quant::MAX_SPAN;
use crate::rounding::ROUNDER;
use crate::simd::{LANES, Target, Vector};

/// The numbers of a step. They are bytes, so that they may lie at any address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Trailer {
    /// It is NaN if any of the floats was not finite.
    pub scale: [u8; 4],
    /// The sum of the bytes.
    pub total: [u8; 4],
    /// That sum times [`Rounding::shift`], as an integer.
    pub shifted: [u8; 4],
}

/// The shape of a rounded step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rounding {
    pub span: usize,
    /// How many sums of 16 bits follow the bytes.
    pub blocks: usize,
    /// What turns any byte of the weights into its value, if that is one whole number. Otherwise 0.
    pub shift: i32,
}

impl Rounding {
    #[inline(always)]
    pub(super) const fn step_bytes(self) -> usize {
        self.span + self.blocks * size_of::<i16>() + size_of::<Trailer>()
    }

    #[inline(always)]
    pub(super) fn trailer(self, step: &[u8]) -> &Trailer {
        bytemuck::from_bytes(&step[self.step_bytes() - size_of::<Trailer>()..self.step_bytes()])
    }

    /// The sums of the bytes of each block in a `pair`.
    #[inline(always)]
    pub(super) fn totals(self, step: &[u8], pair: usize) -> [u8; 4] {
        step[self.span..].as_chunks().0[pair]
    }

    /// Rounds so many `cells` of float `channels`. Each cell starts a new step.
    pub(super) fn round<T: Target>(
        self,
        target: T,
        band: &[u8],
        [cells, channels]: [usize; 2],
        packed: &mut PackedInput,
    ) {
        let len = cells * channels.div_ceil(self.span) * self.step_bytes();
        let mut out = packed.reserve(len)[..len].chunks_exact_mut(self.step_bytes());
        let (cells, float_bytes) =
            (band.chunks(channels * size_of::<f32>()).take(cells), self.span * size_of::<f32>());
        target.vectorize(
            #[inline(always)]
            || {
                for cell in cells {
                    for (floats, out) in cell.chunks(float_bytes).zip(&mut out) {
                        if floats.len() == float_bytes {
                            self.round_step(target, floats.as_chunks().0, out);
                            continue;
                        }
                        let mut padded = [0; MAX_SPAN * size_of::<f32>()];
                        padded[..floats.len()].copy_from_slice(floats);
                        self.round_step(target, padded[..float_bytes].as_chunks().0, out);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn round_step<T: Target>(self, target: T, floats: &[[u8; 4 * LANES]], out: &mut [u8]) {
        const TOP: f32 = i8::MAX as f32;

        // The bits of magnitudes are ordered as they are, with NaN on top.
        let mut largest = target.zero();
        for floats in floats {
            largest = largest.max_i32(target.load(floats).abs_f32());
        }
        let largest = largest.cast::<[i32; LANES]>().into_iter().fold(0, i32::max);
        // Below this, the factor would be infinite.
        let largest =
            f32::from_bits(largest.max((TOP * f32::MIN_POSITIVE).to_bits() as i32) as u32);
        let (factor, rounder) = (target.splat(TOP / largest), target.splat(ROUNDER));
        let (bytes, rest) = out.split_at_mut(self.span);
        let mut total = target.zero();
        for (bytes, floats) in bytes.as_chunks_mut().0.iter_mut().zip(floats) {
            // The rounded number is now in the lowest bits, and sums of such are right in those too.
            let rounded = target.load(floats).mul_f32(factor).add_f32(rounder);
            (*bytes, total) = (rounded.and(target.splat(0xff)).low_bytes(), total.add_i32(rounded));
        }
        let total = total.cast::<[i32; LANES]>().into_iter().fold(0, i32::wrapping_add) as i16;
        let (totals, trailer) = rest.split_at_mut(self.blocks * size_of::<i16>());
        let mut parts = bytes.as_chunks::<LANES>().0.iter();
        for out in totals.as_chunks_mut().0 {
            let parts = parts.by_ref().take(floats.len() / self.blocks);
            let sum =
                |part: &[u8; LANES]| part.iter().map(|&byte| i16::from(byte as i8)).sum::<i16>();
            *out = parts.map(sum).sum::<i16>().to_ne_bytes();
        }
        let scale = if largest.is_finite() { largest / TOP } else { f32::NAN };
        *bytemuck::from_bytes_mut(trailer) = Trailer {
            scale: scale.to_ne_bytes(),
            total: f32::from(total).to_ne_bytes(),
            shifted: (self.shift * i32::from(total)).to_ne_bytes(),
        };
    }
}
