//! Sharing a budget of bits among tensors.

use crate::formats::rewrite::stored_bits;

/// A tensor that may get wider codes.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub len: usize,
    /// The widest codes that its kernel takes.
    pub widest: u32,
}

/// The bits to spend on wider codes for tensors of these lengths, beside so many `scale_bits`. Together
/// they add a tenth to the codes. If the layers' inputs are rounded too, an eighth makes up for that.
pub(super) fn spare(lens: &[usize], bits: u32, scale_bits: u64, rounds: bool) -> u64 {
    /// In a small model, this much goes to wider codes whatever the scales take.
    const FEW_BITS: u64 = 1 << 15;

    let total = lens.iter().map(|&len| len as u64 * u64::from(bits)).sum::<u64>();
    let least = (total / 64).max(FEW_BITS.min(total / 8));
    (total / if rounds { 8 } else { 10 }).saturating_sub(scale_bits).max(least)
}

/// Widths for the tensors, when nothing says that one matters more than another. That favours the small
/// ones, for which more bits cost least.
pub(super) fn by_size(tensors: &[Candidate], bits: u32, spare: u64) -> Vec<u32> {
    widen(tensors, &vec![1.0; tensors.len()], bits, spare)
}

/// The same, where `harms` has the squared error that each
/// tensor causes in the model's outputs at `bits` bits.
pub(super) fn by_harm(tensors: &[Candidate], harms: &[f64], bits: u32, spare: u64) -> Vec<u32> {
    let plain = by_size(tensors, bits, spare);
    let chosen = widen(tensors, harms, bits, spare);
    let total = |widths: &[u32]| -> f64 {
        harms.iter().zip(widths).map(|(harm, width)| harm * share_left(width - bits)).sum()
    };
    // A greedy choice can strand bits that the plain one uses.
    if total(&chosen) < total(&plain) { chosen } else { plain }
}

/// Spends `spare` bits, each time on the step to a next stored width that gains most for each bit.
fn widen(tensors: &[Candidate], harms: &[f64], bits: u32, mut spare: u64) -> Vec<u32> {
    let mut widths = vec![bits; tensors.len()];
    loop {
        let step = |(index, &width): (usize, &u32)| {
            let Candidate { len, widest } = tensors[index];
            let wider = stored_bits(width + 1, len).min(widest);
            let cost = len as u64 * u64::from(wider.checked_sub(width).filter(|&more| more > 0)?);
            let gain = harms[index] * (share_left(width - bits) - share_left(wider - bits));
            (cost <= spare).then_some((gain / cost as f64, index, wider, cost))
        };
        let best = widths.iter().enumerate().filter_map(step).max_by(|a, b| a.0.total_cmp(&b.0));
        let Some((_, index, wider, cost)) = best else { return widths };
        widths[index] = wider;
        spare -= cost;
    }
}

/// Each further bit leaves about a quarter of the squared error.
fn share_left(extra_bits: u32) -> f64 {
    f64::from(1u32 << (2 * extra_bits)).recip()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidates(lens: &[usize]) -> Vec<Candidate> {
        lens.iter().map(|&len| Candidate { len, widest: 8 }).collect()
    }

    fn by_size(lens: &[usize], bits: u32) -> Vec<u32> {
        super::by_size(&candidates(lens), bits, spare(lens, bits, 0, false))
    }

    #[test]
    fn small_tensors_are_widened_first() {
        assert_eq!(by_size(&[8000, 100, 1000, 500], 4), [4, 8, 4, 8]);
        assert_eq!(by_size(&[8000, 10, 500], 1), [1, 8, 2]);
        assert_eq!(by_size(&[8000, 100], 8), [8, 8]);
    }

    #[test]
    fn large_tensors_are_widened_a_bit_at_a_time() {
        assert_eq!(by_size(&[800_000, 200_000], 4), [4, 6]);
    }

    #[test]
    fn harm_moves_the_spare_bits() {
        assert_eq!(
            by_harm(&candidates(&[8000, 300, 700, 400]), &[1.0, 1.0, 9.0, 1.0], 4, 2800),
            [4, 4, 8, 4]
        );
    }
}
