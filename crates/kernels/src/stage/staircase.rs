//! Finding a value's level: how many of its channel's thresholds it has reached.
//!
//! Up to three thresholds are simply compared. More of them usually lie close to a straight line,
//! so the level is estimated as `round(v * slope + intercept)`. Let `e` be the farthest that the
//! line, at threshold `k`, strays from `k - 0.5`. The estimate only grows with `v`, so where it is
//! within `0.5 - e` of a whole number, `v` lies between the right two thresholds. Any other vector
//! is compared with every threshold, and the result is always exact.

use fearless_simd::{f32x16, i32x16, prelude::*};

use super::{PerChannel, between};

const FEW: usize = 3;

/// Each channel's thresholds.
#[derive(Clone, Debug)]
pub struct Staircase {
    /// At least `FEW` of them.
    thresholds: Vec<PerChannel>,
    /// The fields of a [`Ramp`].
    ramp: [PerChannel; 5],
}

impl Staircase {
    /// Takes an ascending row of at most 255 thresholds for each channel, all of one length. A row
    /// may start with -∞, which every number reaches, and end with NaN, which none does.
    pub fn new(rows: &[impl AsRef<[f32]>]) -> Self {
        let steps = rows.first().map_or(0, |row| row.as_ref().len());
        assert!(
            steps <= usize::from(u8::MAX) && rows.iter().all(|row| row.as_ref().len() == steps)
        );
        let column =
            |step| rows.iter().map(move |row| row.as_ref().get(step).copied().unwrap_or(f32::NAN));
        let fits: Vec<[f32; 5]> = rows.iter().map(|row| fit(row.as_ref())).collect();
        let spare = fit(&[]);
        Self {
            thresholds: (0..steps.max(FEW))
                .map(|step| PerChannel::new(column(step), f32::NAN))
                .collect(),
            ramp: std::array::from_fn(|field| {
                PerChannel::new(fits.iter().map(|fit| fit[field]), spare[field])
            }),
        }
    }

    /// One channel's thresholds.
    pub(super) fn row(&self, channel: usize) -> Vec<f32> {
        self.thresholds.iter().map(|column| column.0[channel]).collect()
    }

    /// The thresholds of a vector of channels, if there are few enough to keep in registers.
    #[inline(always)]
    pub(super) fn few<S: Simd>(&self, simd: S, first: usize) -> Option<Few<S>> {
        let [a, b, c] = self.thresholds.as_slice() else { return None };
        Some(Few([a.load(simd, first), b.load(simd, first), c.load(simd, first)]))
    }

    #[inline(always)]
    pub(super) fn ramp<S: Simd>(&self, simd: S, first: usize) -> Ramp<S> {
        let [slope, intercept, lowest, highest, tolerance] = &self.ramp;
        Ramp {
            slope: slope.load(simd, first),
            intercept: intercept.load(simd, first),
            lowest: lowest.load(simd, first),
            highest: highest.load(simd, first),
            tolerance: tolerance.load(simd, first),
        }
    }

    #[inline(always)]
    pub(super) fn count<S: Simd>(&self, simd: S, first: usize, v: f32x16<S>) -> i32x16<S> {
        let mut level = i32x16::splat(simd, 0);
        for threshold in &self.thresholds {
            level -= reaches(v, threshold.load(simd, first));
        }
        level
    }
}

/// -1 where `v` reaches the threshold, and 0 elsewhere.
#[inline(always)]
fn reaches<S: Simd>(v: f32x16<S>, threshold: f32x16<S>) -> i32x16<S> {
    v.simd_ge(threshold).to_vector()
}

pub(super) struct Few<S: Simd>([f32x16<S>; FEW]);

impl<S: Simd> Few<S> {
    #[inline(always)]
    pub(super) fn level(&self, v: f32x16<S>) -> i32x16<S> {
        -(reaches(v, self.0[0]) + reaches(v, self.0[1]) + reaches(v, self.0[2]))
    }
}

pub(super) struct Ramp<S: Simd> {
    slope: f32x16<S>,
    intercept: f32x16<S>,
    lowest: f32x16<S>,
    highest: f32x16<S>,
    tolerance: f32x16<S>,
}

impl<S: Simd> Ramp<S> {
    /// The estimated level, and how far the line is from it.
    #[inline(always)]
    pub(super) fn estimate(&self, v: f32x16<S>) -> (i32x16<S>, f32x16<S>) {
        /// Adding this rounds a small float to a whole number, which it leaves in the low bits.
        const ROUNDER: f32 = (1 << 23) as f32;

        let line = between(v * self.slope + self.intercept, self.lowest, self.highest);
        let shifted = line + ROUNDER;
        (shifted.bitcast::<i32x16<S>>() & 0xff, (line - (shifted - ROUNDER)).abs())
    }

    /// Whether estimates that were at most this far from the line are right. NaN never is.
    #[inline(always)]
    pub(super) fn is_sure(&self, distance: f32x16<S>) -> bool {
        distance.simd_lt(self.tolerance).all_true()
    }

    /// The ramp for `x` in place of `x * scale + bias`, if so few values would be in doubt that a
    /// whole strip can be checked at once.
    #[inline(always)]
    pub(super) fn before(&self, scale: f32x16<S>, bias: f32x16<S>) -> Option<Self> {
        // Either way there are at most four roundings, of numbers no larger than this.
        let largest = (bias * self.slope).abs() + self.intercept.abs() + self.highest + 1.0;
        let tolerance = self.tolerance - largest * (8.0 * f32::EPSILON);
        let (slope, intercept) = (scale * self.slope, bias * self.slope + self.intercept);
        let is_tight = tolerance.simd_gt(0.4995) & slope.is_finite();
        is_tight.all_true().then_some(Self { slope, intercept, tolerance, ..*self })
    }
}

/// The fields of a [`Ramp`] through one channel's thresholds.
fn fit(row: &[f32]) -> [f32; 5] {
    let lowest = row.iter().take_while(|&&threshold| threshold == f32::NEG_INFINITY).count();
    let highest = row.iter().take_while(|threshold| !threshold.is_nan()).count();
    let steps = &row[lowest..highest];
    let (first, slope) = match *steps {
        [] => (0.0, 0.0),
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
    [slope, intercept, lowest as f32, highest as f32, tolerance]
}
