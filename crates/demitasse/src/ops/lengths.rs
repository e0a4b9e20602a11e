//! Lengths, which cut a list of keys into consecutive bags.

use crate::error::{Result, bail, ensure};

/// Where each bag starts, and then where the last one ends, which must be at `keys`.
pub(super) fn offsets(lengths: &[i32], keys: usize) -> Result<Vec<usize>> {
    let mut offsets = Vec::with_capacity(lengths.len() + 1);
    let mut total = 0usize;
    offsets.push(total);
    for (bag, &length) in lengths.iter().enumerate() {
        let Ok(length) = usize::try_from(length) else {
            bail!(Value, "lengths[{bag}] is {length}, but must not be negative");
        };
        total = total.saturating_add(length);
        offsets.push(total);
    }
    ensure!(total == keys, Value, "the lengths add up to {total}, but there are {keys} keys");
    Ok(offsets)
}

/// Cuts the bags into at most about `count` runs with similar numbers of keys. Gives each run's
/// first bag, and its offsets.
pub(super) fn runs(offsets: &[usize], count: usize) -> impl Iterator<Item = (usize, &[usize])> {
    let bags = offsets.len() - 1;
    let keys_per_run = offsets[bags] / count + 1;
    let mut next = 0;
    std::iter::from_fn(move || {
        let first = next;
        next +=
            offsets[first..bags].partition_point(|&start| start < offsets[first] + keys_per_run);
        (first < bags).then(|| (first, &offsets[first..=next]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_length_is_checked_and_the_total_does_not_wrap() {
        let message = |lengths: &[i32]| offsets(lengths, 0).unwrap_err().to_string();
        assert_eq!(message(&[2, -2]), "lengths[1] is -2, but must not be negative");
        assert_eq!(
            message(&[i32::MAX, i32::MAX, 2]),
            "the lengths add up to 4294967296, but there are 0 keys"
        );
    }

    #[test]
    fn runs_cover_every_bag_once() {
        let halves: Vec<_> = runs(&[0, 0, 9, 10, 12, 12], 2).collect();
        assert_eq!(halves, [(0, &[0, 0, 9][..]), (2, &[9, 10, 12, 12])]);
        assert_eq!(runs(&[0, 0, 0], 3).collect::<Vec<_>>(), [(0, &[0, 0, 0][..])]);
        assert_eq!(runs(&[0], 3).count(), 0);
    }
}
