//! Rounding floats to signed bytes, with a scale for each step.
//!
//! A rounded step is its bytes, from -127 to 127, and then a [`Trailer`].

use bytemuck::{Pod, Zeroable};

use crate::quant::MAX_SPAN;
use crate::rounding::ROUNDER;
use crate::simd::{LANES, Target, Vector};

/// The floats of a step. They are bytes, so that they may lie at any address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Trailer {
    pub scale: [u8; 4],
    /// The sum of the bytes. It is NaN if any of the floats was not finite.
    pub total: [u8; 4],
}

/// The size of a step of `span` channels.
pub(super) const fn step_bytes(span: usize) -> usize {
    span + size_of::<Trailer>()
}

/// Rounds `cells` of so many float `channels`, in steps of `span`. Each cell starts a new step.
pub(super) fn round_cells<T: Target>(
    target: T,
    cells: &[u8],
    channels: usize,
    span: usize,
    out: &mut [u8],
) {
    let (cells, float_bytes) = (cells.chunks(channels * size_of::<f32>()), span * size_of::<f32>());
    target.vectorize(
        #[inline(always)]
        || {
            let mut out = out.chunks_exact_mut(step_bytes(span));
            for cell in cells {
                for (floats, out) in cell.chunks(float_bytes).zip(&mut out) {
                    if floats.len() == float_bytes {
                        round(target, floats.as_chunks().0, out);
                        continue;
                    }
                    let mut padded = [0; MAX_SPAN * size_of::<f32>()];
                    padded[..floats.len()].copy_from_slice(floats);
                    round(target, padded[..float_bytes].as_chunks().0, out);
                }
            }
        },
    );
}

#[inline(always)]
fn round<T: Target>(target: T, floats: &[[u8; 4 * LANES]], out: &mut [u8]) {
    const TOP: f32 = i8::MAX as f32;

    let mut largest = target.zero();
    for floats in floats {
        largest = largest.max_i32(target.load(floats).abs_f32());
    }
    let largest = largest.fold_f32(|a, b| if a > b { a } else { b });
    // Below this, the factor would be infinite.
    let largest = if largest > TOP * f32::MIN_POSITIVE { largest } else { TOP * f32::MIN_POSITIVE };
    let (factor, rounder, mut total) =
        (target.splat(TOP / largest), target.splat(ROUNDER), target.zero());
    let (bytes, trailer) = out.as_chunks_mut::<LANES>();
    for (bytes, floats) in bytes.iter_mut().zip(floats) {
        let rounded = target.load(floats).mul_f32(factor).add_f32(rounder);
        total = total.add_f32(rounded.sub_f32(rounder));
        *bytes = rounded.and(target.splat(0xff)).low_bytes();
    }
    let total = total.fold_f32(|a, b| a + b);
    *bytemuck::from_bytes_mut(trailer) =
        Trailer { scale: (largest / TOP).to_ne_bytes(), total: total.to_ne_bytes() };
}
