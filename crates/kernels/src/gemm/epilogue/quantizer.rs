//! Finding a value's level: how many of its channel's thresholds it has reached.
//!
//! Up to three thresholds are simply compared. More of them usually lie close to a straight line,
//! so the level is estimated as `round(v * slope + intercept)`. Let `e` be the farthest that the
//! line, at threshold `k`, strays from `k - 0.5`. The estimate only grows with `v`, so where it is
//! within `0.5 - e` of a whole number, `v` lies between the right two thresholds. Any other vector
//! is compared with the thresholds themselves, so the result is always exact.

use super::per_channel::PerChannel;
use crate::simd::{LANES, Target, Vector};

pub(super) const FEW: usize = 3;

/// Each channel's thresholds.
#[derive(Clone, Debug)]
pub struct Quantizer {
    /// At least `FEW` of them.
    thresholds: Vec<PerChannel>,
    ramp: Ramp<PerChannel>,
}

impl Quantizer {
    /// Takes an ascending row of at most 255 thresholds for each channel, or one for all. The rows
    /// have one length. A row may start with -∞, which every number reaches, and end with NaN, which
    /// none does.
    pub fn new(rows: &[impl AsRef<[f32]>]) -> Self {
        let steps = rows.first().map_or(0, |row| row.as_ref().len());
        assert!(
            steps <= usize::from(u8::MAX) && rows.iter().all(|row| row.as_ref().len() == steps)
        );
        let column =
            |step| rows.iter().map(move |row| row.as_ref().get(step).copied().unwrap_or(f32::NAN));
        let fits: Vec<Ramp<f32>> = rows.iter().map(|row| fit(row.as_ref())).collect();
        let field =
            |get: fn(&Ramp<f32>) -> f32| PerChannel::new(fits.iter().map(get), get(&fit(&[])));
        Self {
            thresholds: (0..steps.max(FEW))
                .map(|step| PerChannel::new(column(step), f32::NAN))
                .collect(),
            ramp: Ramp {
                slope: field(|fit| fit.slope),
                intercept: field(|fit| fit.intercept),
                lowest: field(|fit| fit.lowest),
                highest: field(|fit| fit.highest),
                tolerance: field(|fit| fit.tolerance),
            },
        }
    }

    /// Whether a value's level takes a few operations to find, as it does unless there are many
    /// thresholds at uneven distances.
    pub fn is_quick(row: &[f32]) -> bool {
        /// So many take about as long to compare with as a float quantizer takes.
        const SOME: usize = 15;

        row.len() <= SOME || fit(row).tolerance > 0.49
    }

    /// How many thresholds a channel has.
    pub(super) fn len(&self) -> usize {
        self.thresholds.len()
    }

    /// One channel's thresholds.
    pub(super) fn row(&self, channel: usize) -> Vec<f32> {
        self.thresholds.iter().map(|column| column.get(channel)).collect()
    }

    /// The thresholds of a vector of channels, if there are few enough to keep in registers.
    #[inline(always)]
    pub(super) fn few<T: Target>(&self, target: T, first: usize) -> Option<Few<T>> {
        let [a, b, c] = self.thresholds.as_slice() else { return None };
        Some(Few(target, [a.load(target, first), b.load(target, first), c.load(target, first)]))
    }

    #[inline(always)]
    pub(super) fn ramp<T: Target>(&self, target: T, first: usize) -> Ramp<T::Vector> {
        Ramp {
            slope: self.ramp.slope.load(target, first),
            intercept: self.ramp.intercept.load(target, first),
            lowest: self.ramp.lowest.load(target, first),
            highest: self.ramp.highest.load(target, first),
            tolerance: self.ramp.tolerance.load(target, first),
        }
    }

    /// The levels of a vector of channels, by the ramp if that is sure. Tells whether there is a NaN.
    #[inline(always)]
    pub(super) fn levels<T: Target>(
        &self,
        target: T,
        first: usize,
        v: T::Vector,
    ) -> (T::Vector, bool) {
        let ramp = self.ramp(target, first);
        match ramp.estimate(target, v) {
            (levels, distance) if ramp.is_sure(distance) => (levels, false),
            (levels, _) => (self.settle(target, first, v, levels), has_nan(target, v.abs_f32())),
        }
    }

    /// The levels of a vector of channels whose `estimates` are in doubt.
    #[inline(always)]
    pub(super) fn settle<T: Target>(
        &self,
        target: T,
        first: usize,
        v: T::Vector,
        estimates: T::Vector,
    ) -> T::Vector {
        /// With fewer, it is quicker to compare every lane with all of them.
        const MANY: usize = 32;

        let is_close = target.zero().all_below_f32(self.ramp.tolerance.load(target, first));
        if self.thresholds.len() >= MANY && is_close {
            return target.load(&self.step_to_levels(first, v.cast(), estimates.cast()));
        }
        let mut level = target.zero();
        for threshold in &self.thresholds {
            level = level.count_if_reached(v, threshold.load(target, first));
        }
        level
    }

    /// Moves each level up or down until its value lies between its thresholds.
    #[inline(never)]
    fn step_to_levels(
        &self,
        first: usize,
        values: [f32; LANES],
        mut levels: [u32; LANES],
    ) -> [u32; LANES] {
        for ((level, value), channel) in levels.iter_mut().zip(values).zip(first..) {
            let reaches = |step: u32| {
                self.thresholds
                    .get(step as usize)
                    .is_some_and(|threshold| value >= threshold.get(channel))
            };
            while *level > 0 && !reaches(*level - 1) {
                *level -= 1;
            }
            while reaches(*level) {
                *level += 1;
            }
        }
        levels
    }
}

/// Takes magnitudes.
#[inline(always)]
pub(super) fn has_nan<T: Target>(target: T, magnitudes: T::Vector) -> bool {
    !target.splat(-1f32).all_below_f32(magnitudes)
}

pub(super) struct Few<T: Target>(T, [T::Vector; FEW]);

impl<T: Target> Few<T> {
    #[inline(always)]
    pub(super) fn level(&self, v: T::Vector) -> T::Vector {
        let Self(target, [a, b, c]) = *self;
        target.zero().count_if_reached(v, a).count_if_reached(v, b).count_if_reached(v, c)
    }
}

/// A line through the thresholds: of one channel, of a vector of them, or of all.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ramp<N> {
    pub slope: N,
    pub intercept: N,
    pub lowest: N,
    pub highest: N,
    pub tolerance: N,
}

impl<V: Vector> Ramp<V> {
    /// The estimated level, and how far the line is from it.
    #[inline(always)]
    pub(super) fn estimate<T: Target<Vector = V>>(&self, target: T, v: V) -> (V, V) {
        // Adding this rounds a small float to a whole number, which it leaves in the low bits.
        let rounder = target.splat((1 << 23) as f32);
        let line = v.mul_f32(self.slope).add_f32(self.intercept);
        let line = line.at_least_f32(self.lowest).at_most_f32(self.highest);
        let shifted = line.add_f32(rounder);
        (shifted.and(target.splat(0xff)), line.sub_f32(shifted.sub_f32(rounder)).abs_f32())
    }

    /// Whether estimates that were at most this far from the line are right. NaN never is.
    #[inline(always)]
    pub(super) fn is_sure(&self, distance: V) -> bool {
        distance.all_below_f32(self.tolerance)
    }
}

/// The ramp through one channel's thresholds.
fn fit(row: &[f32]) -> Ramp<f32> {
    let lowest = row.iter().take_while(|&&threshold| threshold == f32::NEG_INFINITY).count();
    let highest = row.iter().take_while(|threshold| !threshold.is_nan()).count();
    let steps = &row[lowest..highest];
    let (first, slope) = match *steps {
        [] => {
            return Ramp {
                slope: 0.0,
                intercept: 0.0,
                lowest: lowest as f32,
                highest: highest as f32,
                tolerance: 0.5,
            };
        }
        [only] => (only, 1.0),
        [first, .., last] => (first, (steps.len() - 1) as f32 / (last - first)),
    };
    let intercept = lowest as f32 + 0.5 - first * slope;
    let stray = |(threshold, below): (&f32, usize)| {
        (threshold * slope + intercept - (below as f32 + 0.5)).abs()
    };
    let farthest = steps.iter().zip(lowest..).map(stray).max_by(f32::total_cmp).unwrap_or(0.0);
    // The margin covers the rounding of this subtraction. If no line fits, no lane is ever sure.
    let tolerance = 0.5 - farthest - 1e-6;
    Ramp { slope, intercept, lowest: lowest as f32, highest: highest as f32, tolerance }
}
