//! Scales with which the weights of a 3×3 layer fit bytes after the transforms of Winograd's method.

use demitasse_kernels::largest_magnitude;

/// The widest inputs that fit too.
pub(super) const INPUT_BITS: u32 = 6;
/// A transform adds up to nine weights, so any within this distance of zero fit.
pub(super) const SAFE_REACH: u8 = 14;
/// What the sums may come to before rounding, which can add almost 1 to each weight.
const MAX_SUM: f32 = 118.0;

/// How far from zero the whole weights lie at this width.
pub(super) fn reach(bits: u32) -> u8 {
    if bits <= 5 { SAFE_REACH } else { ((1 << (bits - 1)) - 1).min(MAX_SUM as u8) }
}

/// The weight of a filter that is to become `reach`. Any beyond it are clipped.
pub(super) fn scale(filter: &[f32], reach: u8) -> f32 {
    let (peak, top) = (largest_magnitude(filter), f32::from(reach));
    if reach > SAFE_REACH {
        // Nine weights are seldom all large, so the filter's own sums allow finer steps.
        return peak.max(largest_sum(filter) * top / MAX_SUM);
    }
    let error = |scale: f32| {
        let error = |weight: &f32| {
            weight / peak - (weight / scale * top).round().clamp(-top, top) / top * scale / peak
        };
        filter.iter().map(error).map(|error| error * error).sum::<f32>()
    };
    let scales = [1.0, 0.9, 0.8, 0.7, 0.6].map(|share| (error(share * peak), share * peak));
    scales.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map_or(peak, |best| best.1)
}

fn largest_sum(filter: &[f32]) -> f32 {
    let along = |[a, b, c]: [f32; 3]| [a, a + b + c, a - b + c, c];
    let sums = filter.as_chunks::<9>().0.iter().flat_map(|taps| {
        let rows = [0, 3, 6].map(|first| along([taps[first], taps[first + 1], taps[first + 2]]));
        (0..4).flat_map(move |column| along(rows.map(|row| row[column])))
    });
    sums.fold(0.0, |largest, sum| sum.abs().max(largest))
}
