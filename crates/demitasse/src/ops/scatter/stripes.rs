//! Sharing a scatter among threads, each of which owns a stripe of the table's rows.

use demitasse_kernels::Stripe;

use super::addressing::Rows;
use crate::context::Context;

/// Every thread looks through all the row numbers, so one more pays only while it is left this
/// many bytes to move for each of them.
const MIN_BYTES_PER_ROW_NUMBER: usize = 16;

/// How many row numbers are sampled for each stripe, to give the stripes equal work.
const SAMPLES_PER_STRIPE: usize = 128;

/// Cuts `table` into stripes, and calls `work` on each.
pub(super) fn for_each_stripe<T: Send>(
    cx: Context,
    table: &mut [T],
    rows: &Rows,
    work: &(dyn Fn(Stripe<T>) + Sync),
) {
    let (numbers, width) = (rows.numbers(), rows.width);
    if numbers.is_empty() || width == 0 {
        return;
    }
    let row_bytes = width * size_of::<T>();
    let mut cx = cx.sized_for(numbers.len().saturating_mul(row_bytes) / 16);
    cx.threads = cx.threads.min(row_bytes / MIN_BYTES_PER_ROW_NUMBER).min(numbers.len());
    if cx.threads <= 1 {
        return work(Stripe { values: table, first: 0, width });
    }
    let step = numbers.len().div_ceil(SAMPLES_PER_STRIPE * cx.threads);
    let mut samples: Vec<u64> = numbers.iter().copied().step_by(step).collect();
    samples.sort_unstable();
    let cuts = (1..cx.threads).map(|stripe| samples[stripe * samples.len() / cx.threads] as usize);
    let ends = cuts.chain([table.len() / width]);
    let (mut rest, mut start) = (table, 0);
    let stripes = ends.map(|end| {
        let first = std::mem::replace(&mut start, end);
        let (values, later) = std::mem::take(&mut rest).split_at_mut((end - first) * width);
        rest = later;
        Stripe { values, first, width }
    });
    cx.for_each(stripes.filter(|stripe| !stripe.values.is_empty()), work);
}
