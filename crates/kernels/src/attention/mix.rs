//! What attention has summed over some of the keys, in a form that can take more.

/// The denominator of a softmax over some keys, as `sum * exp(max)`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Total {
    pub max: f32,
    pub sum: f32,
}

impl Total {
    /// Of no keys, or only of those whose score is -∞.
    pub(super) const EMPTY: Self = Self { max: f32::NEG_INFINITY, sum: 0.0 };
    /// Of weights that are already divided by their sum.
    pub(super) const ONE: Self = Self { max: 0.0, sum: 1.0 };

    /// What terms that are relative to `self.max` are multiplied by, to be relative to a greater `max`.
    pub(super) fn factor(self, max: f32) -> f32 {
        /// Smaller factors could make subnormal products, which are very slow on Intel CPUs.
        const LEAST_EXPONENT: f32 = -69.0;
        match self.max - max {
            0.0 => 1.0,
            ..LEAST_EXPONENT => 0.0,
            exponent => exponent.exp(),
        }
    }

    /// Takes in `other`, and gives the factors for the terms of `self` and for those of `other`.
    pub(super) fn merge(&mut self, other: Self) -> [f32; 2] {
        if other.sum == 0.0 {
            return [1.0, 0.0];
        }
        if self.sum == 0.0 {
            *self = other;
            return [0.0, 1.0];
        }
        let max = self.max.max(other.max);
        let factors = [self.factor(max), other.factor(max)];
        *self = Self { max, sum: self.sum * factors[0] + other.sum * factors[1] };
        factors
    }
}

/// For each of some queries, a weighted sum of values and the total of its weights.
#[derive(Clone, Debug, Default)]
pub struct Mix {
    pub(super) totals: Vec<Total>,
    sums: Vec<f32>,
    width: usize,
}

impl Mix {
    /// Starts again with no keys.
    pub(super) fn reset(&mut self, queries: usize, width: usize) {
        self.width = width;
        self.totals.clear();
        self.totals.resize(queries, Total::EMPTY);
        self.sums.clear();
        self.sums.resize(queries * width, 0.0);
    }

    /// Takes in one query's `sums` over further keys.
    pub(super) fn add(&mut self, query: usize, total: Total, sums: &[f32]) {
        if total.sum != 0.0 {
            let [old, new] = self.totals[query].merge(total);
            for (own, other) in self.sums[query * self.width..][..self.width].iter_mut().zip(sums) {
                *own = *own * old + other * new;
            }
        }
    }

    /// Takes in the same queries' mix of the next tile. The bits are those of one call for both.
    pub fn merge(&mut self, next: &Self) {
        assert_eq!((self.totals.len(), self.width), (next.totals.len(), next.width));
        for (query, (&total, sums)) in
            next.totals.iter().zip(next.sums.chunks(next.width)).enumerate()
        {
            self.add(query, total, sums);
        }
    }

    /// Writes a row for each query. That of a query whose keys are all masked is filled with `masked`.
    pub fn write(&self, masked: f32, out: &mut [f32]) {
        assert_eq!(out.len(), self.sums.len());
        for (query, total) in self.totals.iter().enumerate() {
            let row = query * self.width..(query + 1) * self.width;
            let (sums, out, factor) = (&self.sums[row.clone()], &mut out[row], total.sum.recip());
            if total.sum == 0.0 {
                out.fill(masked);
            } else {
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * factor);
            }
        }
    }
}
