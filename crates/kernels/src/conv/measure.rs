//! Looking at a layer's own weights, which are mostly far smaller than their width allows.

use super::winograd::bytes::{self, CENTRE, POINTS};
use crate::gemm::problem::{FilterShape, Typical, WeightRange, is_large_pair};

/// How many filters stand for all of them in an estimate.
const SAMPLES: usize = 32;

/// Larger weights nearly never fit bytes at Winograd's points.
const MAX_FOR_POINTS: usize = 40;

impl WeightRange {
    /// This range, with what lets a layer take quicker kernels. `rows` writes a filter's weights.
    pub fn measured(self, shape: FilterShape, rows: &dyn Fn(usize, &mut [i16])) -> Self {
        let has_points = bytes::applies(shape) && self.largest <= MAX_FOR_POINTS;
        let (mut row, mut points) = (
            vec![0; shape.filter_len()],
            vec![0; if has_points { POINTS * shape.channels } else { 0 }],
        );
        let mut read = |filter, visit: &mut dyn FnMut(&[i16], &[i16])| {
            rows(filter, &mut row);
            if has_points {
                bytes::evaluate(&row, &mut points);
            }
            visit(&row, &points);
        };
        let [mut own, mut at_points] = [Typical { magnitude: 0.0, large_pairs: 0.0 }; 2];
        let samples = (0..shape.filters).step_by(shape.filters.div_ceil(SAMPLES).max(1));
        for filter in samples.clone() {
            read(filter, &mut |row, points| {
                add_sample(&mut own, row, samples.len());
                add_sample(
                    &mut at_points,
                    points.chunks(shape.channels.max(1)).nth(CENTRE).unwrap_or_default(),
                    samples.len(),
                );
            });
        }
        let (mut largest, fits) =
            (9 * self.largest, |largest| has_points && largest <= i8::MAX as usize);
        if has_points && !fits(largest) {
            largest = 0;
            for filter in 0..shape.filters {
                read(filter, &mut |_, points| {
                    largest = points
                        .iter()
                        .fold(largest, |most, weight| most.max(weight.unsigned_abs().into()));
                });
            }
        }
        Self { typical: own, at_points: fits(largest).then_some((largest, at_points)), ..self }
    }
}

/// Adds one filter out of so many `samples`.
fn add_sample(typical: &mut Typical, weights: &[i16], samples: usize) {
    let total: u64 = weights.iter().map(|weight| u64::from(weight.unsigned_abs())).sum();
    let large = weights.as_chunks().0.iter().filter(|&&pair| is_large_pair(pair)).count();
    typical.magnitude = typical.magnitude.max(total as f32 / weights.len().max(1) as f32);
    typical.large_pairs += large as f32 / ((weights.len() / 2).max(1) * samples) as f32;
}
