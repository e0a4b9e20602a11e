//! Levels straight from sums that are whole numbers.
//!
//! Such a sum reaches a threshold from some whole number on, its edge. A quantizer's thresholds are
//! evenly spaced, so some line passes each level between that level's edge and the number before it.
//! The level is then `trunc(sum * slope + intercept)`, with no comparison. Both forms only grow with
//! the sum, so checking the line on both sides of every edge proves them equal for all sums.

use fearless_simd::{f32x16, i32x16, prelude::*};

use super::{PerChannel, between};

/// The fields of a [`Line`] for each channel. The slope is NaN where no line is exact.
#[derive(Clone, Debug)]
pub(super) struct Shortcut([PerChannel; 4]);

impl Shortcut {
    /// Takes each channel's scale, bias and thresholds.
    pub(super) fn new(channels: impl Iterator<Item = (f32, f32, Vec<f32>)>) -> Self {
        let fits: Vec<[f32; 4]> = channels
            .map(|(scale, bias, row)| fit(scale, bias, &row).unwrap_or([f32::NAN; 4]))
            .collect();
        Self(std::array::from_fn(|field| PerChannel::new(fits.iter().map(|fit| fit[field]), 0.0)))
    }

    /// The lines of a vector of channels, if all of them have one.
    #[inline(always)]
    pub(super) fn line<S: Simd>(&self, simd: S, first: usize) -> Option<Line<S>> {
        let [slope, intercept, lowest, highest] = &self.0;
        let line = Line {
            slope: slope.load(simd, first),
            intercept: intercept.load(simd, first),
            lowest: lowest.load(simd, first),
            highest: highest.load(simd, first),
        };
        line.slope.is_finite().all_true().then_some(line)
    }
}

pub(super) struct Line<S: Simd> {
    slope: f32x16<S>,
    intercept: f32x16<S>,
    lowest: f32x16<S>,
    highest: f32x16<S>,
}

impl<S: Simd> Line<S> {
    #[inline(always)]
    pub(super) fn level(&self, sums: f32x16<S>) -> i32x16<S> {
        between(sums * self.slope + self.intercept, self.lowest, self.highest).to_int()
    }
}

/// The fields of a [`Line`] that counts the thresholds in `row` that `sum * scale + bias` reaches.
fn fit(scale: f32, bias: f32, row: &[f32]) -> Option<[f32; 4]> {
    let reached = |v: f32| row.iter().filter(|&&threshold| v >= threshold).count();
    let (lowest, highest) = match scale {
        0.0 => (reached(bias), reached(bias)),
        _ => (reached(f32::NEG_INFINITY), reached(f32::INFINITY)),
    };
    // With a negative scale, all of this is about the negated sum.
    let (steps, rate) = (&row[lowest..highest], scale.abs());
    let slope = match *steps {
        [] => return Some([0.0, 0.0, lowest as f32, highest as f32]),
        [_] => 1.0,
        [first, .., last] => rate * (steps.len() - 1) as f32 / (last - first),
    };
    let edge = |&threshold: &f32| {
        let (guess, reaches) =
            (((threshold - bias) / rate).ceil(), |sum| sum * rate + bias >= threshold);
        [guess, guess - 1.0, guess + 1.0]
            .into_iter()
            .find(|&sum| reaches(sum) && !reaches(sum - 1.0))
    };
    let edges: Vec<f32> = steps.iter().map(edge).collect::<Option<_>>()?;
    let levels = || edges.iter().zip(lowest + 1..).map(|(&edge, level)| (edge, level as f32));

    let (least, most) = levels().fold((f32::MIN, f32::MAX), |(least, most), (edge, level)| {
        (least.max(level - edge * slope), most.min(level - (edge - 1.0) * slope))
    });
    let intercept = least.midpoint(most);
    let line = |sum: f32| sum * slope + intercept;
    let is_exact = levels().all(|(edge, level)| line(edge) >= level && line(edge - 1.0) < level);
    is_exact.then_some([slope.copysign(scale), intercept, lowest as f32, highest as f32])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    fn assert_exact(scale: f32, bias: f32, row: &[f32], [slope, intercept, low, high]: [f32; 4]) {
        for sum in (-700..700).chain([i32::MIN, i32::MAX]).map(|sum| sum as f32) {
            let expected = row.iter().filter(|&&threshold| sum * scale + bias >= threshold).count();
            let actual = (sum * slope + intercept).clamp(low, high) as usize;
            assert_eq!(actual, expected, "{sum} * {scale} + {bias} against {row:?}");
        }
    }

    #[test]
    fn nearly_every_even_staircase_has_an_exact_line() {
        let (mut random, mut found) = (Random(1), 0);
        for steps in [1, 2, 3, 15].repeat(50) {
            let (scale, bias, gap) = (random.float(), random.float() * 9.0, 1.1 + random.float());
            let row: Vec<f32> = (0..steps).map(|step| gap * (step as f32 + 0.5)).collect();
            if let Some(line) = fit(scale, bias, &row) {
                assert_exact(scale, bias, &row, line);
                found += 1;
            }
        }
        assert!(found > 195, "{found}");
    }

    #[test]
    fn ties_pruned_filters_and_unreachable_levels_are_exact() {
        let (below, above) = (f32::NEG_INFINITY, f32::NAN);
        for row in [[-2.0, 0.0, 2.0], [below, 1.0, 5.0], [below, 0.0, above], [above; 3]] {
            for scale in [1.0, -1.0, 0.0, 0.25, -8.0] {
                assert_exact(scale, 0.0, &row, fit(scale, 0.0, &row).unwrap());
            }
        }
    }

    #[test]
    fn uneven_or_distant_thresholds_have_no_line() {
        assert!(fit(1.0, 0.0, &[0.0, 1.0, 50.0]).is_none());
        assert!(fit(1e-9, 0.0, &[1.0, 2.0, 3.0]).is_none());
        assert!(fit(1.0, 0.0, &[4.0, 4.0]).is_none());
    }
}
