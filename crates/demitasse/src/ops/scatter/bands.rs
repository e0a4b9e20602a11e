//! Sharing a scatter among threads, each of which owns a band of the table's rows.

use demitasse_kernels::Band;

use super::addressing::Rows;
use crate::context::Context;

/// Every thread looks through all the row numbers, so one more pays only while it is left this
/// many bytes to move for each of them.
const MIN_BYTES_PER_ROW_NUMBER: usize = 16;

/// How many row numbers are sampled for each band, to give the bands equal work.
const SAMPLES_PER_BAND: usize = 128;

/// Cuts `table` into bands, and calls `work` on each.
pub(super) fn for_each_band<T: Send>(
    cx: Context,
    table: &mut [T],
    rows: &Rows,
    work: &(dyn Fn(Band<T>) + Sync),
) {
    let (numbers, width) = (rows.numbers(), rows.width);
    if numbers.is_empty() || width == 0 {
        return;
    }
    let row_bytes = width * size_of::<T>();
    let mut cx = cx.sized_for(numbers.len().saturating_mul(row_bytes) / 16);
    cx.threads = cx.threads.min(row_bytes / MIN_BYTES_PER_ROW_NUMBER).min(numbers.len());
    if cx.threads <= 1 {
        return work(Band { values: table, first: 0, width });
    }
    let step = numbers.len().div_ceil(SAMPLES_PER_BAND * cx.threads);
    let mut samples: Vec<u64> = numbers.iter().copied().step_by(step).collect();
    samples.sort_unstable();
    let cuts = (1..cx.threads).map(|band| samples[band * samples.len() / cx.threads] as usize);
    let ends = cuts.chain([table.len() / width]);
    let (mut rest, mut start) = (table, 0);
    let bands = ends.map(|end| {
        let first = std::mem::replace(&mut start, end);
        let (values, later) = std::mem::take(&mut rest).split_at_mut((end - first) * width);
        rest = later;
        Band { values, first, width }
    });
    cx.for_each(bands.filter(|band| !band.values.is_empty()), work);
}
