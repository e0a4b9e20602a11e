//! Sharing a budget of bits among tensors.

/// No tensor is widened beyond this.
const WIDEST: u32 = 8;

/// Wider codes and the scales of blocks may together add this fraction to the codes that were asked for.
const ALLOWANCE: u64 = 8;

/// This fraction goes to wider codes even if the scales have taken it all.
const LEAST_ALLOWANCE: u64 = 64;

/// The bits to spend on wider codes for tensors of these lengths, beside so many `scale_bits`.
pub(super) fn spare(lens: &[usize], bits: u32, scale_bits: u64) -> u64 {
    let total = lens.iter().map(|&len| len as u64 * u64::from(bits)).sum::<u64>();
    (total / ALLOWANCE).saturating_sub(scale_bits).max(total / LEAST_ALLOWANCE)
}

/// Widths for tensors of these lengths, when nothing says that one matters more than another.
/// That favours the small ones, for which more bits cost least.
pub(super) fn by_size(lens: &[usize], bits: u32, spare: u64) -> Vec<u32> {
    widen(lens, &vec![1.0; lens.len()], bits, spare)
}

/// Widths that take no more bits than those of [`by_size`]. `harms` has the squared error that each
/// tensor causes in the model's outputs at `bits` bits.
pub(super) fn by_harm(lens: &[usize], harms: &[f64], bits: u32, spare: u64) -> Vec<u32> {
    let plain = by_size(lens, bits, spare);
    let spare = lens.iter().zip(&plain).map(|(&len, &width)| len as u64 * u64::from(width - bits));
    let chosen = widen(lens, harms, bits, spare.sum());
    let total = |widths: &[u32]| -> f64 {
        harms.iter().zip(widths).map(|(harm, width)| harm * share_left(width - bits)).sum()
    };
    // A greedy choice can strand bits that the plain one uses.
    if total(&chosen) < total(&plain) { chosen } else { plain }
}

/// Spends `spare` bits, each time on the step to a next stored width that gains most for each bit.
fn widen(lens: &[usize], harms: &[f64], bits: u32, mut spare: u64) -> Vec<u32> {
    let mut widths = vec![bits; lens.len()];
    loop {
        let step = |(index, &width): (usize, &u32)| {
            let wider = (width + 1).next_power_of_two();
            let cost = lens[index] as u64 * u64::from(wider - width);
            let gain = || harms[index] * (share_left(width - bits) - share_left(wider - bits));
            (wider <= WIDEST && cost <= spare).then(|| (gain() / cost as f64, index, wider, cost))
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

    fn by_size(lens: &[usize], bits: u32) -> Vec<u32> {
        super::by_size(lens, bits, spare(lens, bits, 0))
    }

    #[test]
    fn small_tensors_are_widened_first() {
        assert_eq!(by_size(&[8000, 100, 1000, 500], 4), [4, 8, 4, 8]);
        assert_eq!(by_size(&[8000, 10, 500], 1), [1, 8, 2]);
        assert_eq!(by_size(&[8000, 100], 8), [8, 8]);
    }

    #[test]
    fn harm_moves_bits_without_adding_any() {
        assert_eq!(by_harm(&[8000, 300, 700, 400], &[1.0, 1.0, 9.0, 1.0], 4, 4700), [4, 4, 8, 4]);
    }
}
