//! One-dimensional k-means, without iterating from a guess.
//!
//! In one dimension a cluster is a run of the sorted values. The values are first cut into many
//! more runs than clusters, the *atoms*. With a price on each cluster, one pass of dynamic
//! programming finds the cheapest way to join atoms, and a search finds the price that buys the
//! wanted number. The result is optimal among clusters made of atoms, and so optimal outright if
//! there are no more distinct values than atoms.

use std::collections::BinaryHeap;

/// Moving every boundary to the edge of an atom then adds under 1% to the squared error.
const ATOMS_PER_CLUSTER: usize = 16;
const MIN_ATOMS: usize = 1 << 10;
const MAX_ATOMS: usize = 1 << 19;

/// The search for a price usually ends within ten rounds.
const MAX_ROUNDS: usize = 64;

/// The means of at most `count` clusters of finite values, in ascending order.
pub(super) fn centroids(sorted: &[f32], count: usize) -> Vec<f32> {
    let atoms = atoms(sorted, (count * ATOMS_PER_CLUSTER).clamp(MIN_ATOMS, MAX_ATOMS));
    if atoms.len() <= count {
        return atoms.iter().map(|atom| atom.mean as f32).collect();
    }
    runs(&atoms, &best_cuts(&atoms, count)).map(|run| run.mean as f32).collect()
}

/// Neighbouring values. Keeping a mean, not sums of powers, stays accurate beside large outliers.
#[derive(Clone, Copy, Default)]
struct Run {
    len: f64,
    mean: f64,
    /// The sum of the squared distances from the mean.
    error: f64,
}

impl Run {
    fn of(values: &[f32]) -> Self {
        let (len, first) = (values.len() as f64, f64::from(values[0]));
        let (mut sum, mut squares) = (0.0, 0.0);
        for &value in values {
            let offset = f64::from(value) - first;
            sum += offset;
            squares += offset * offset;
        }
        Self { len, mean: first + sum / len, error: (squares - sum * sum / len).max(0.0) }
    }

    fn join(self, other: Self) -> Self {
        let (len, gap) = (self.len + other.len, other.mean - self.mean);
        let shift = gap * (other.len / len);
        let error = self.error + other.error + gap * shift * self.len;
        Self { len, mean: self.mean + shift, error }
    }
}

/// Halves the run that may have the largest error, until there are `most` or each holds one value.
fn atoms(sorted: &[f32], most: usize) -> Vec<Run> {
    let ends = |start: usize, end: usize| (f64::from(sorted[start]), f64::from(sorted[end - 1]));
    let entry = |start, end| {
        let (low, high) = ends(start, end);
        // Floats that are not negative are ordered like their bits.
        (((high - low) * (high - low) * (end - start) as f64).to_bits(), start, end)
    };
    let mut heap = BinaryHeap::from_iter((!sorted.is_empty()).then(|| entry(0, sorted.len())));
    while heap.len() < most
        && let Some(&(1.., start, end)) = heap.peek()
    {
        let (low, high) = ends(start, end);
        let is_low = |&value: &f32| f64::from(value) < low.midpoint(high);
        let middle = start + sorted[start..end].partition_point(is_low);
        heap.pop();
        heap.extend([entry(start, middle), entry(middle, end)]);
    }
    let mut entries = heap.into_vec();
    entries.sort_unstable_by_key(|&(_, start, _)| start);
    entries.into_iter().map(|(_, start, end)| Run::of(&sorted[start..end])).collect()
}

fn runs(atoms: &[Run], cuts: &[usize]) -> impl Iterator<Item = Run> {
    cuts.windows(2).filter_map(|ends| atoms[ends[0]..ends[1]].iter().copied().reduce(Run::join))
}

struct Clustering {
    /// The first atom of each cluster, and then the number of atoms.
    cuts: Vec<usize>,
    error: f64,
}

impl Clustering {
    fn new(atoms: &[Run], cuts: Vec<usize>) -> Self {
        Self { error: runs(atoms, &cuts).map(|run| run.error).sum(), cuts }
    }

    fn count(&self) -> usize {
        self.cuts.len() - 1
    }

    /// The clustering with the least sum of its error and of `price` for each cluster.
    fn cheapest(atoms: &[Run], price: f64) -> Self {
        // For each prefix of the atoms: its least cost, and where its last cluster then starts.
        let mut best = vec![(0.0, 0); atoms.len() + 1];
        for end in 1..=atoms.len() {
            let mut run = atoms[end - 1];
            let mut least = (best[end - 1].0 + run.error, end - 1);
            // A longer prefix never starts its last cluster earlier.
            for start in (best[end - 1].1..end - 1).rev() {
                run = run.join(atoms[start]);
                let cost = best[start].0 + run.error;
                if cost < least.0 {
                    least = (cost, start);
                }
            }
            best[end] = (least.0 + price, least.1);
        }
        let earlier = |&cut: &usize| (cut > 0).then(|| best[cut].1);
        let mut cuts = Vec::from_iter(std::iter::successors(Some(atoms.len()), earlier));
        cuts.reverse();
        Self::new(atoms, cuts)
    }
}

/// The cuts of the best `count` clusters, which must be fewer than the atoms.
fn best_cuts(atoms: &[Run], count: usize) -> Vec<usize> {
    let mut few = Clustering::new(atoms, vec![0, atoms.len()]);
    let mut many = Clustering::new(atoms, (0..=atoms.len()).collect());
    let (mut guess, mut stride) = (Some(first_price(atoms, count)), 1.0);
    let mut has_overshot = false;
    for _ in 0..MAX_ROUNDS {
        if count - few.count() <= count / 1024 {
            break;
        }
        // At this price the two cost the same, so whatever is cheaper lies between them.
        let even = (few.error - many.error) / (many.count() - few.count()) as f64;
        let price = guess.unwrap_or(even);
        let found = Clustering::cheapest(atoms, price);
        let (is_few, ratio) = (found.count() <= count, found.count() as f64 / count as f64);
        has_overshot |= is_few;
        if few.count() < found.count() && found.count() < many.count() {
            *(if is_few { &mut few } else { &mut many }) = found;
            // For a smooth density, the price falls with the cube of the count.
            guess = Some(price * ratio * ratio * ratio);
        } else if !has_overshot {
            // `even` would be far too high, and a pass takes longer the larger its clusters are.
            stride *= 1.5;
            guess = Some(price * stride);
        } else if guess.take().is_none() {
            break;
        }
    }
    // Where no price gives the count, it is best to start like `many` and end like `few`.
    let (extra, few, many) = (count - few.count(), few.cuts, many.cuts);
    let switch = (1..few.len()).find(|&cut| many[cut + extra] <= few[cut]);
    let switch = switch.expect("the last cut of `few` is the end");
    [&many[..switch + extra], &few[switch..]].concat()
}

/// About what one more cluster saves, from the median error of clusters with equally many atoms.
fn first_price(atoms: &[Run], count: usize) -> f64 {
    let cuts = Vec::from_iter(
        (0..=count as u64).map(|cut| (cut * atoms.len() as u64 / count as u64) as usize),
    );
    let mut errors = Vec::from_iter(runs(atoms, &cuts).map(|run| run.error).filter(|&e| e > 0.0));
    errors.sort_unstable_by(f64::total_cmp);
    errors.get(errors.len() / 2).map_or(0.0, |median| 2.0 * median)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn error_of(values: &[f32], centroids: &[f32]) -> f64 {
        let nearest = |&value: &f32| {
            let distances =
                centroids.iter().map(|&mean| (f64::from(value) - f64::from(mean)).abs());
            distances.fold(f64::INFINITY, f64::min).powi(2)
        };
        values.iter().map(nearest).sum()
    }

    /// Tries every start for every cluster.
    fn least_error(sorted: &[f32], count: usize) -> f64 {
        let mut least = vec![f64::INFINITY; sorted.len() + 1];
        least[0] = 0.0;
        for _ in 0..count {
            for end in (1..=sorted.len()).rev() {
                let cost = |start: usize| least[start] + Run::of(&sorted[start..end]).error;
                least[end] = (0..end).map(cost).fold(least[end], f64::min);
            }
        }
        least[sorted.len()]
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn few_values_are_clustered_optimally(
            values in prop::collection::vec(-12i16..12, 1..40),
            power in 1..4,
            count in 2usize..12,
        ) {
            let mut values = Vec::from_iter(values.iter().map(|&v| f32::from(v).powi(power)));
            values.sort_by(f32::total_cmp);
            let found = centroids(&values, count);
            prop_assert!(found.len() <= count);
            prop_assert!(error_of(&values, &found) <= least_error(&values, count) * 1.000_01);
        }
    }

    #[test]
    fn a_huge_outlier_costs_one_cluster() {
        let mut values = Vec::from_iter((0..3000).map(|value| value as f32));
        values.push(f32::MAX);
        let found = centroids(&values, 4);
        assert_eq!(found[3], f32::MAX);
        assert!(
            error_of(&values, &found) < error_of(&values[..3000], &[499.5, 1499.5, 2499.5]) * 1.001
        );
    }
}
