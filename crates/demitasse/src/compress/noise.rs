//! Estimating what the rounding of a layer's input does to its output.
//!
//! Noise is the squared error of the output, as a share of its square. A channel counts by its *gain*, the sum
//! of the squares of the weights that read it. Each sample counts alike, however large its values are.

/// So many leading bits of a float pick its bin, which makes sixteen bins of an octave.
const BIN_BITS: u32 = 13;
/// A range is cut by at most twelve octaves.
const MAX_CUT_BINS: usize = 12 * 16;

/// The values of a convolution's input, for rounding to fixed levels.
pub(super) struct Histogram {
    gains: Vec<f32>,
    /// What each channel is multiplied by before it is rounded.
    factors: Vec<f32>,
    bins: Vec<f32>,
    /// The least and the greatest value, with zero.
    range: [f32; 2],
    /// For each channel, the sums of 1, of the values, of their squares, and of each sample's largest.
    moments: Vec<[f64; 4]>,
    samples: usize,
}

impl Histogram {
    pub(super) const BYTES: usize = size_of::<f32>() << BIN_BITS;

    pub(super) fn new(gains: &[f32], factors: Option<&[f32]>) -> Self {
        let factors = factors.map_or_else(|| vec![1.0; gains.len()], <[f32]>::to_vec);
        Self {
            gains: gains
                .iter()
                .zip(&factors)
                .map(|(gain, factor)| gain / (factor * factor))
                .collect(),
            moments: vec![[0.0; 4]; gains.len()],
            factors,
            bins: vec![0.0; 1 << BIN_BITS],
            range: [0.0; 2],
            samples: 0,
        }
    }

    /// Takes one sample, a channel after another.
    pub(super) fn add(&mut self, image: &[f32]) {
        let planes = || image.chunks((image.len() / self.gains.len()).max(1)).zip(&self.factors);
        let moments = Vec::from_iter(planes().map(|(plane, factor)| {
            plane.iter().map(|value| f64::from(value * factor)).fold([0.0f64; 4], |sums, value| {
                [sums[0] + 1.0, sums[1] + value, sums[2] + value * value, sums[3].max(value.abs())]
            })
        }));
        let energy: f64 =
            moments.iter().zip(&self.gains).map(|(own, &gain)| own[2] * f64::from(gain)).sum();
        if !(energy as f32).recip().is_normal() {
            return;
        }
        self.samples += 1;
        let mut counts = vec![0.0f64; self.bins.len()];
        for ((plane, factor), &gain) in planes().zip(&self.gains) {
            for value in plane.iter().filter(|&&value| value != 0.0).map(|value| value * factor) {
                counts[(value.to_bits() >> (u32::BITS - BIN_BITS)) as usize] += f64::from(gain);
                self.range = [self.range[0].min(value), self.range[1].max(value)];
            }
        }
        self.bins.iter_mut().zip(counts).for_each(|(bin, count)| *bin += (count / energy) as f32);
        for (total, own) in self.moments.iter_mut().zip(moments) {
            total.iter_mut().zip(own).for_each(|(total, own)| *total += own / energy);
        }
    }

    /// Whether there are too few distinct values to tell a range. Signs and masks are like that.
    pub(super) fn is_discrete(&self) -> bool {
        self.bins.iter().filter(|&&bin| bin > 0.0).count() <= 2
    }

    /// Whether there were enough samples to tell each channel's own size.
    pub(super) fn knows_channels(&self) -> bool {
        self.samples >= 4
    }

    /// The range in which so many evenly spaced `levels` make the least noise, and that noise.
    pub(super) fn best_range(&self, levels: usize) -> ([f32; 2], f64) {
        let middle = |bin: usize| {
            f32::from_bits((2 * bin as u32 + 1) << (u32::BITS - BIN_BITS - 1))
                .clamp(self.range[0], self.range[1])
        };
        let bins = self.bins.iter().enumerate().filter(|bin| *bin.1 > 0.0);
        let bins =
            Vec::from_iter(bins.map(|(bin, &weight)| (f64::from(middle(bin)), f64::from(weight))));
        let error = |range: &[f32; 2]| -> f64 {
            let [least, most] = range.map(f64::from);
            let step = (most - least) / (levels - 1) as f64;
            // Zero is a level, which moves both ends.
            let least = (least / step).round() * step;
            let most = least + step * (levels - 1) as f64;
            let square = |value: f64| match value - value.clamp(least, most) {
                0.0 if value.abs() < step / 2.0 => value * value,
                beyond => beyond * beyond + step * step / 12.0,
            };
            bins.iter().map(|&(value, weight)| weight * square(value)).sum()
        };
        let mut best = self.range;
        // An outlier on one side hides what a cut of the other would gain, so both are cut first.
        for sides in [[true, true], [false, true], [true, false], [false, true], [true, false]] {
            let cut = |bins: usize| {
                let factor = (-(bins as f32) / 16.0).exp2();
                [0, 1].map(|side| if sides[side] { self.range[side] * factor } else { best[side] })
            };
            let ranges =
                (0..MAX_CUT_BINS).map(cut).chain([best]).filter(|[least, most]| least < most);
            best = ranges
                .map(|range| (error(&range), range))
                .min_by(|a, b| a.0.total_cmp(&b.0))
                .map_or(best, |found| found.1);
        }
        // Few samples understate the range, so it is widened.
        let best = best.map(|end| end * (1.0 + 1.5 / self.samples as f32));
        // A channel's mean tells the next layer nothing, so only its variance is signal.
        let variances =
            self.moments.iter().map(|[count, sum, squares, _]| squares - sum * sum / count);
        let signal: f64 =
            variances.zip(&self.gains).map(|(variance, &gain)| variance * f64::from(gain)).sum();
        (best, error(&best) / signal.max(f64::MIN_POSITIVE))
    }

    /// Factors that bring the channels to like sizes. The weights must make up for them, which is free if
    /// each channel `has_own_filters`. Otherwise the input and the weights meet halfway.
    pub(super) fn evening_factors(&self, has_own_filters: bool) -> Vec<f32> {
        /// A channel that is almost zero in the samples may be large in other inputs.
        const MAX_RISE: f64 = 8.0;

        let factor = |([count, .., peaks], &gain): (&[f64; 4], &f32)| match has_own_filters {
            true => count / peaks,
            false => (f64::from(gain).sqrt() * count / peaks).sqrt(),
        };
        let factors = Vec::from_iter(self.moments.iter().zip(&self.gains).map(factor));
        let mut sorted =
            Vec::from_iter(factors.iter().copied().filter(|factor| factor.is_normal()));
        sorted.sort_by(f64::total_cmp);
        let median = sorted.get(sorted.len() / 2).copied().unwrap_or(1.0);
        let bounded = |factor: &f64| {
            if factor.is_normal() { (factor / median).clamp(1e-6, MAX_RISE) as f32 } else { 1.0 }
        };
        factors.iter().map(bounded).collect()
    }
}

/// The rows of a dense layer's input, for rounding to bytes with a scale for each span of a row.
pub(super) struct SpanNoise {
    gains: Vec<f32>,
    sums: [f64; Self::SPANS.len()],
    rows: usize,
}

impl SpanNoise {
    pub(super) const SPANS: [usize; 3] = [32, 64, 128];

    pub(super) fn new(gains: &[f32]) -> Self {
        Self { gains: gains.to_vec(), sums: [0.0; _], rows: 0 }
    }

    pub(super) fn add(&mut self, rows: &[f32]) {
        let square = |value: f32| f64::from(value) * f64::from(value);
        for row in rows.chunks_exact(self.gains.len()) {
            let energy: f64 = row
                .iter()
                .zip(&self.gains)
                .map(|(&value, &gain)| square(value) * f64::from(gain))
                .sum();
            if energy == 0.0 {
                continue;
            }
            for (sum, span) in self.sums.iter_mut().zip(Self::SPANS) {
                for (values, gains) in row.chunks(span).zip(self.gains.chunks(span)) {
                    let rounding =
                        square(demitasse_kernels::largest_magnitude(values) / 127.0) / 12.0;
                    let errors = values
                        .iter()
                        .zip(gains)
                        .map(|(&value, &gain)| square(value).min(rounding) * f64::from(gain));
                    *sum += errors.sum::<f64>() / energy;
                }
            }
            self.rows += 1;
        }
    }

    /// The noise for each of the [`Self::SPANS`].
    pub(super) fn noises(&self) -> [f64; Self::SPANS.len()] {
        self.sums.map(|sum| sum / self.rows.max(1) as f64)
    }
}
