//! Rounding floats to signed bytes, with a scale for each step.

use bytemuck::{Pod, Zeroable};

use super::to_bytes::{QUADS, channel_order};
use crate::gemm::block_matrix::STEP;
use crate::rounding::ROUNDER;
use crate::simd::{LANES, Target, Vector};

/// One step of one row. Its floats are bytes, so that it may lie at any address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RoundedStep {
    /// From -127 to 127.
    pub quads: [[u8; 4]; QUADS],
    pub scale: [u8; 4],
    /// Minus the sum of the bytes: what a zero point is multiplied by. It is NaN if any of the floats
    /// was not finite.
    pub correction: [u8; 4],
}

/// Rounds `cells` of so many `channels`, to meet codes of so many `bits`. Each starts a new step.
pub(super) fn round_cells<T: Target>(
    target: T,
    cells: &[u8],
    channels: usize,
    bits: usize,
    out: &mut [RoundedStep],
) {
    const STEP_BYTES: usize = STEP * size_of::<f32>();

    let order = channel_order(bits);
    let cells = cells.chunks(channels * size_of::<f32>());
    target.vectorize(
        #[inline(always)]
        || {
            let order = target.splat_block(&order);
            for (cell, out) in cells.zip(out.chunks_mut(channels.div_ceil(STEP))) {
                let (steps, rest) = cell.as_chunks::<STEP_BYTES>();
                for (floats, out) in steps.iter().zip(&mut *out) {
                    *out = round(target, floats, order);
                }
                if let Some(out) = out.get_mut(steps.len()) {
                    let mut padded = [0; STEP_BYTES];
                    padded[..rest.len()].copy_from_slice(rest);
                    *out = round(target, &padded, order);
                }
            }
        },
    );
}

#[inline(always)]
fn round<T: Target>(target: T, floats: &[u8; 4 * STEP], order: T::Vector) -> RoundedStep {
    const TOP: f32 = i8::MAX as f32;

    let [low, high] = target.load_each(bytemuck::cast_ref::<_, [[u8; 4 * LANES]; 2]>(floats));
    let largest = low.abs_f32().max_i32(high.abs_f32()).fold_f32(|a, b| if a > b { a } else { b });
    // Below this, the factor would be infinite.
    let largest = if largest > TOP * f32::MIN_POSITIVE { largest } else { TOP * f32::MIN_POSITIVE };
    let (factor, rounder, byte) =
        (target.splat(TOP / largest), target.splat(ROUNDER), target.splat(0xff));
    let (low, high) = (low.mul_f32(factor).add_f32(rounder), high.mul_f32(factor).add_f32(rounder));
    let correction = rounder.sub_f32(low).add_f32(rounder.sub_f32(high)).fold_f32(|a, b| a + b);
    let (low, high) = (low.and(byte), high.and(byte));
    let [quads, _] = T::Vector::narrow([low, high, low, high]).shuffle(order).cast::<[_; 2]>();
    RoundedStep {
        quads,
        scale: (largest / TOP).to_ne_bytes(),
        correction: correction.to_ne_bytes(),
    }
}
