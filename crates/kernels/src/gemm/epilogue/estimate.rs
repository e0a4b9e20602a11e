//! Levels of a whole row of sums at once, for quantizers with too many thresholds for an exact line.
//!
//! The epilogue's terms and the quantizer's [`Ramp`] merge into one line, whose height is taken in
//! fixed point: the level in the upper 16 bits, and a fraction in the lower. The line is lowered by
//! the most that it can be off, so a level is right unless its fraction is within twice that of 1.

use super::quantizer::{Quantizer, Ramp};
use super::requantize::narrow;
use super::terms::Epilogue;
use crate::simd::{LANES, Target, Vector};

/// One level, in fixed point.
const ONE: f32 = 65536.0;

/// With a wider margin, most rows would have a value in doubt.
const MAX_MARGIN: f32 = 1.0 / 256.0;

/// The merged lines of `N` vectors of channels.
pub(super) struct Estimator<T: Target, const N: usize> {
    target: T,
    slope: [T::Vector; N],
    residual_slope: [T::Vector; N],
    intercept: [T::Vector; N],
    /// As bytes.
    lowest: T::Vector,
    highest: T::Vector,
    /// Fractions below this are sure.
    limit: T::Vector,
}

impl<T: Target, const N: usize> Estimator<T, N> {
    /// For the channels from `first` on. `None` if too many estimates would be in doubt.
    #[inline(always)]
    pub(super) fn new(
        target: T,
        epilogue: &Epilogue,
        quantizer: &Quantizer,
        first: usize,
    ) -> Option<Self> {
        let (zeros, half, one) = ([target.zero(); N], target.splat(0.5f32), target.splat(ONE));
        let [mut slope, mut residual_slope, mut intercept, mut lowest, mut highest] = [zeros; 5];
        let mut margin = target.zero();
        for index in 0..N {
            let first = first + index * LANES;
            let ramp: Ramp<T::Vector> = quantizer.ramp(target, first);
            let moved = epilogue.bias.load(target, first).mul_f32(ramp.slope);
            let added = epilogue.residual_scale.load(target, first).mul_f32(ramp.slope);
            slope[index] = epilogue.scale.load(target, first).mul_f32(ramp.slope).mul_f32(one);
            residual_slope[index] = added.mul_f32(one);
            intercept[index] = moved.add_f32(ramp.intercept);
            (lowest[index], highest[index]) = (ramp.lowest.f32_to_i32(), ramp.highest.f32_to_i32());

            // Near a threshold, this line and the plain formula have at most 16 roundings between
            // them, of numbers no larger than this.
            let largest = (moved.abs_f32().add_f32(ramp.intercept.abs_f32()))
                .add_f32(added.abs_f32().mul_f32(target.splat(f32::from(u8::MAX))))
                .add_f32(ramp.highest.add_f32(target.splat(1f32)));
            let error = largest.mul_f32(target.splat(8.0 * f32::EPSILON));
            let own = half.sub_f32(ramp.tolerance).add_f32(error).add_f32(target.splat(1.0 / ONE));
            if !own.all_below_f32(target.splat(MAX_MARGIN)) || !slope[index].all_finite_f32() {
                return None;
            }
            margin = margin.at_least_f32(own);
        }
        for intercept in &mut intercept {
            *intercept = intercept.add_f32(half.sub_f32(margin)).mul_f32(one);
        }
        let limit = one.sub_f32(margin.mul_f32(target.splat(2.0 * ONE)));
        let (lowest, highest) = (narrow(lowest), narrow(highest));
        Some(Self { target, slope, residual_slope, intercept, lowest, highest, limit })
    }

    /// The levels of sums that are not NaN, in the first `N * LANES` bytes, if all are sure.
    #[inline(always)]
    pub(super) fn levels(
        &self,
        mut sums: [T::Vector; N],
        residual: Option<&[[u8; LANES]; N]>,
    ) -> Option<T::Vector> {
        let Self { target, .. } = *self;
        let (low, high) = (target.splat(0.5 * ONE), target.splat(255.5 * ONE));
        let mut fractions = target.zero();
        for (index, sums) in sums.iter_mut().enumerate() {
            let mut start = self.intercept[index];
            if let Some(residual) = residual {
                let residual = target.load_widened(&residual[index]).i32_to_f32();
                start = residual.mul_add_f32(self.residual_slope[index], start);
            }
            let height = sums.mul_add_f32(self.slope[index], start);
            let fixed = height.at_least_f32(low).at_most_f32(high).f32_to_i32();
            fractions = fractions.max_i32(fixed.and(target.splat(0xffff)));
            // A product with 0 and 1 moves each lane's upper half down.
            *sums = fixed.dot_i16(target.splat([0i16, 1]));
        }
        let levels = narrow(sums).max_u8(self.lowest).min_u8(self.highest);
        fractions.i32_to_f32().all_below_f32(self.limit).then_some(levels)
    }
}

impl<T: Target> Estimator<T, 1> {
    /// The same lines for each of `N` vectors.
    #[inline(always)]
    pub(super) fn repeated<const N: usize>(self) -> Estimator<T, N> {
        let Self {
            target,
            slope: [slope],
            residual_slope: [residual_slope],
            intercept: [intercept],
            lowest,
            highest,
            limit,
        } = self;
        Estimator {
            target,
            slope: [slope; N],
            residual_slope: [residual_slope; N],
            intercept: [intercept; N],
            lowest,
            highest,
            limit,
        }
    }
}
