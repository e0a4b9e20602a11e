//! Levels straight from sums that are whole numbers.
//!
//! Such a sum reaches a threshold from some whole number on, its edge. A quantizer's thresholds are
//! evenly spaced, so some line passes each level between that level's edge and the number before it.
//! The level is then `trunc(sum * slope + intercept)`, with no comparison. Both forms only grow with
//! the sum, so checking the line on both sides of every edge proves them equal for all sums.
//! The check rounds both once and twice, so a CPU may fuse the product with the sum.

use super::per_channel::PerChannel;
use crate::simd::{LANES, Target, Vector};

/// The line of one channel, of some vectors of them, or of all.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fit<N> {
    /// NaN where no line is exact.
    slope: N,
    intercept: N,
    lowest: N,
    highest: N,
}

/// Every channel's line.
#[derive(Clone, Debug)]
pub(super) struct Lines {
    fit: Fit<PerChannel>,
    /// Up to this magnitude of a sum, every line's height fits 32 bits.
    pub largest_sum: f32,
}

impl Lines {
    /// Takes each channel's scale, bias and thresholds.
    pub(super) fn new(channels: impl Iterator<Item = (f32, f32, Vec<f32>)>) -> Self {
        let fits: Vec<_> = channels.map(|(scale, bias, row)| fit(scale, bias, &row)).collect();
        let field = |get: fn(Fit<f32>) -> f32| {
            PerChannel::new(fits.iter().map(|fit| fit.map_or(f32::NAN, get)), 0.0)
        };
        let fit = Fit {
            slope: field(|fit| fit.slope),
            intercept: field(|fit| fit.intercept),
            lowest: field(|fit| fit.lowest),
            highest: field(|fit| fit.highest),
        };
        let room = |fit: &Fit<f32>| (2e9 - fit.intercept.abs()) / fit.slope.abs();
        Self { fit, largest_sum: fits.iter().flatten().map(room).fold(f32::INFINITY, f32::min) }
    }

    /// The lines of `N` vectors of channels, if all of them have one.
    #[inline(always)]
    pub(super) fn load<T: Target, const N: usize>(
        &self,
        target: T,
        first: usize,
    ) -> Option<Fit<[T::Vector; N]>> {
        let zeros = [target.zero(); N];
        let mut fit = Fit { slope: zeros, intercept: zeros, lowest: zeros, highest: zeros };
        for index in 0..N {
            let first = first + index * LANES;
            fit.slope[index] = self.fit.slope.load(target, first);
            fit.intercept[index] = self.fit.intercept.load(target, first);
            fit.lowest[index] = self.fit.lowest.load(target, first).f32_to_i32();
            fit.highest[index] = self.fit.highest.load(target, first).f32_to_i32();
            if !fit.slope[index].all_finite_f32() {
                return None;
            }
        }
        Some(fit)
    }
}

impl<V: Vector, const N: usize> Fit<[V; N]> {
    /// The levels of integer sums, in the first `N * LANES` bytes.
    #[inline(always)]
    pub(super) fn levels(&self, mut sums: [V; N]) -> V {
        for (index, sums) in sums.iter_mut().enumerate() {
            let height = sums.i32_to_f32().mul_add_f32(self.slope[index], self.intercept[index]);
            *sums = height.f32_to_i32();
        }
        // The bounds cost less on bytes.
        narrow(sums).max_u8(narrow(self.lowest)).min_u8(narrow(self.highest))
    }
}

/// The lanes of up to four vectors, as the first bytes of one.
#[inline(always)]
pub(super) fn narrow<V: Vector, const N: usize>(vectors: [V; N]) -> V {
    V::narrow([vectors[0], vectors[1 % N], vectors[2 % N], vectors[3 % N]])
}

/// The line that counts the thresholds in `row` that `sum * scale + bias` reaches.
fn fit(scale: f32, bias: f32, row: &[f32]) -> Option<Fit<f32>> {
    let reached = |v: f32| row.iter().filter(|&&threshold| v >= threshold).count();
    let (lowest, highest) = match scale {
        0.0 => (reached(bias), reached(bias)),
        _ => (reached(f32::NEG_INFINITY), reached(f32::INFINITY)),
    };
    let line =
        |slope, intercept| Fit { slope, intercept, lowest: lowest as f32, highest: highest as f32 };
    // With a negative scale, all of this is about the negated sum.
    let (steps, rate) = (&row[lowest..highest], scale.abs());
    let slope = match *steps {
        [] => return Some(line(0.0, lowest as f32)),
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
    let heights = |sum: f32| [sum * slope + intercept, sum.mul_add(slope, intercept)];
    let is_exact = levels().all(|(edge, level)| {
        heights(edge).iter().all(|&at| at >= level)
            && heights(edge - 1.0).iter().all(|&at| at < level)
    });
    is_exact.then(|| line(slope.copysign(scale), intercept))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    fn assert_exact(scale: f32, bias: f32, row: &[f32], fit: Fit<f32>) {
        for sum in (-700..700).chain([i32::MIN, i32::MAX]).map(|sum| sum as f32) {
            let expected = row.iter().filter(|&&threshold| sum * scale + bias >= threshold).count();
            for height in [sum * fit.slope + fit.intercept, sum.mul_add(fit.slope, fit.intercept)] {
                let actual = height.clamp(fit.lowest, fit.highest) as usize;
                assert_eq!(actual, expected, "{sum} * {scale} + {bias} against {row:?}");
            }
        }
    }

    #[test]
    fn nearly_every_even_quantizer_has_an_exact_line() {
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
