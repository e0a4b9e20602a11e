//! The loops around a microkernel.
//!
//! ```text
//! for each block of 64 or more filters        decoded now or by ranges, if they are kept as codes
//!     for each chunk of 48 to 144 rows         its sums stay in the first-level cache
//!         for each panel of the block
//!             for each range of steps          its weights stay in the second
//!                 for each tile                its accumulators stay in registers
//!         the epilogue
//! ```
//!
//! Weights that are kept as codes have two more ways: one for a lone row, and tables for many.

use std::ops::Range;

use super::epilogue::{Output, Sums};
use super::kernel::{Buffer, TABLE_ROWS, Tables};
use super::layout::{Layout, Panel};
use super::lone_row::LoneRow;
use super::packed::{BLOCK, MAX_TABLE_FILTERS, PackedWeights, Panels, Store};
use super::tile::{CHUNK, Job, Steps};
use crate::cpu::Isa;
use crate::quant::QuantMatrix;
use crate::simd::{LANES, Line};
use crate::strided::BlockMut;

/// The left side of a product: a row for each window on a packed input.
#[derive(Clone)]
pub(crate) struct Windows<'a> {
    pub input: &'a [u8],
    /// The cell at which each window starts, in ascending order.
    pub starts: &'a [usize],
    pub steps: &'a Steps,
    /// These three are as in [`Job`].
    pub live: Range<usize>,
    pub terms: &'a [i32],
    pub segment: usize,
}

/// Writes the products of the windows with some `panels` of the weights to `out`, whose first column
/// is the first panel's. Returns whether a NaN was given a level.
pub(crate) fn multiply(
    windows: &Windows,
    weights: &PackedWeights,
    mut panels: Range<usize>,
    [scratch, decoded]: [&mut Buffer; 2],
    mut out: Output,
) -> bool {
    let (layout, mut saw_nan, mut windows) = (&weights.layout, false, windows.clone());
    if let (Store::Codes(matrix, decoder), 1) = (&weights.store, layout.shape.taps()) {
        let filters =
            layout.panel(panels.start).filters.start..layout.panel(panels.end - 1).filters.end;
        let (input, cell_bytes) = (windows.input, weights.cell_bytes);
        let row = |start: usize| &input[start * cell_bytes..];
        if let Some(tables) = weights.tables.as_deref() {
            let rows = Vec::from_iter(windows.starts.iter().copied().map(row));
            let done;
            (done, saw_nan) = by_tables(tables, matrix, &rows, filters.clone(), decoded, &mut out);
            out.split_off_pixels(done);
            windows.starts = &windows.starts[done..];
        }
        if windows.starts.len() <= decoder.lone_rows() {
            let strips = filters.len().div_ceil(LANES);
            let sums = &mut scratch.reserve(strips)[..strips];
            for (index, &start) in windows.starts.iter().enumerate() {
                decoder.multiply_row(matrix, filters.start / LANES, row(start), decoded, sums);
                let (bytes, stride) = (bytemuck::cast_slice(sums), size_of_val(sums));
                let sums = Sums { bytes, stride, are_integers: false };
                saw_nan |= out.write(sums, index..index + 1, filters.clone());
            }
            return saw_nan;
        }
    }
    if let Some(saw_nan) = by_streams(&windows, weights, panels.clone(), scratch, &mut out) {
        return saw_nan;
    }
    let (windows, panel_bytes) = (&windows, layout.step.filters * size_of::<i32>());
    let stride = panel_bytes.max(BLOCK * size_of::<i32>());
    let chunks = chunks(windows.starts.len(), weights.chunk_rows(out.isa));
    while !panels.is_empty() {
        let (block, filters) = take_block(layout, &mut panels);
        let mut lines = weights.panels(block.clone(), chunks.len() == 1, decoded);
        for rows in chunks.clone() {
            out.prefetch(rows.clone(), filters.clone());
            let bytes = &mut scratch.reserve(rows.len() * stride)[..rows.len() * stride];
            let mut sums = BlockMut::new(bytes, stride);
            for panel in block.clone() {
                let mut sums = sums.split_off_columns(panel_bytes);
                sum_panel(
                    windows,
                    rows.clone(),
                    (weights, &mut lines),
                    panel,
                    sums.part(0, rows.len(), 0),
                );
                restore_centres(windows, rows.clone(), (weights, out.isa), panel, sums);
            }
            let are_integers = layout.encoding.is_some() && !layout.has_scales;
            let sums = Sums { bytes, stride, are_integers };
            saw_nan |= out.write(sums, rows, filters.clone());
        }
    }
    saw_nan
}

/// Multiplies the first `rows` by tables, as far as that pays. Tells how many it did, and whether a NaN was
/// given a level.
fn by_tables(
    tables: &dyn Tables,
    matrix: &QuantMatrix,
    rows: &[&[u8]],
    filters: Range<usize>,
    buffer: &mut Buffer,
    out: &mut Output,
) -> (usize, bool) {
    let width = filters.len().div_ceil(filters.len().div_ceil(MAX_TABLE_FILTERS));
    let least = tables.least_rows(width);
    let groups = rows.chunks(TABLE_ROWS).take_while(|rows| rows.len() >= least);
    let (width, mut saw_nan) = (width.next_multiple_of(BLOCK), false);
    for first in filters.clone().step_by(width) {
        let strips = first / LANES..filters.end.min(first + width).div_ceil(LANES);
        for (first_row, rows) in (0..).step_by(TABLE_ROWS).zip(groups.clone()) {
            tables.multiply(matrix, strips.clone(), rows, buffer, &mut |strips, lines, stride| {
                let (bytes, stride) = (bytemuck::cast_slice(lines), stride * size_of::<Line>());
                let own = strips.start * LANES..filters.end.min(strips.end * LANES);
                let sums = Sums { bytes, stride, are_integers: false };
                saw_nan |= out.write(sums, first_row..first_row + rows.len(), own);
            });
        }
    }
    (groups.map(<[_]>::len).sum(), saw_nan)
}

/// Multiplies a [lone row](super::lone_row), if there is just one and the kernel can. Tells whether a NaN was
/// given a level.
fn by_streams(
    windows: &Windows,
    weights: &PackedWeights,
    panels: Range<usize>,
    scratch: &mut Buffer,
    out: &mut Output,
) -> Option<bool> {
    /// The panels whose sums are held at once.
    const AT_ONCE: usize = 64;

    let (&[start], Store::Lines(lines), layout) = (windows.starts, &weights.store, &weights.layout)
    else {
        return None;
    };
    if layout.shape.groups > 1 || panels.len() < 3 {
        return None;
    }
    let (vectors, panel_lines) = (layout.step.filters / LANES, weights.steps * layout.step.lines);
    let mut saw_nan = false;
    for first in panels.clone().step_by(AT_ONCE) {
        let own = first..panels.end.min(first + AT_ONCE);
        let sums = &mut scratch.reserve(own.len() * vectors)[..own.len() * vectors];
        for (sums, panel) in sums.chunks_mut(vectors).zip(own.clone()) {
            sums.copy_from_slice(&weights.filter_terms(panel)[..vectors]);
        }
        let (input, lines) =
            (&windows.input[start * weights.cell_bytes..], &lines[first * panel_lines..]);
        weights
            .kernel
            .multiply_lone_row(LoneRow { input, steps: windows.steps, weights: lines, sums })
            .then_some(())?;
        for (sums, panel) in sums.chunks_mut(vectors).zip(own.clone()) {
            let stride = size_of_val(sums);
            let mut sums = BlockMut::new(bytemuck::cast_slice_mut(sums), stride);
            add_remainders(windows, 0..1, weights, panel, sums.part(0, 1, 0));
            restore_centres(windows, 0..1, (weights, out.isa), panel, sums);
        }
        let (bytes, stride) = (bytemuck::cast_slice(sums), size_of_val(sums));
        let filters = layout.panel(first).filters.start..layout.panel(own.end - 1).filters.end;
        saw_nan |= out.write(
            Sums { bytes, stride, are_integers: layout.encoding.is_some() },
            0..1,
            filters,
        );
    }
    Some(saw_nan)
}

/// Takes the first panels away, as far as their filters follow each other and fit a block.
fn take_block(layout: &Layout, panels: &mut Range<usize>) -> (Range<usize>, Range<usize>) {
    let (first, mut filters) = (panels.start, layout.panel(panels.start).filters);
    panels.start += 1;
    while panels.start < panels.end
        && filters.len() == (panels.start - first) * layout.step.filters
        && filters.len() + layout.step.filters <= BLOCK
    {
        filters.end = layout.panel(panels.start).filters.end;
        panels.start += 1;
    }
    (first..panels.start, filters)
}

/// Cuts some rows into chunks. A few left over join the last, since each reads all the weights.
fn chunks(rows: usize, len: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = rows.saturating_sub(CHUNK / 4).div_ceil(len).max(1);
    (0..count).map(move |at| at * len..if at + 1 == count { rows } else { (at + 1) * len })
}

/// Fills `sums` with the products of some `rows` and one panel.
pub(crate) fn sum_panel(
    windows: &Windows,
    rows: Range<usize>,
    (weights, panels): (&PackedWeights, &mut Panels),
    panel: usize,
    mut sums: BlockMut,
) {
    let PackedWeights { steps, depth, .. } = *weights;
    for first in (0..).map(|part| part * depth).take_while(|&first| first < steps.max(1)) {
        let range = first..steps.min(first + depth);
        let lines = weights.for_range(panels, panel, range.clone());
        weights.kernel.multiply(job(
            windows,
            rows.clone(),
            (weights, panel),
            (range, lines),
            sums.part(0, rows.len(), 0),
        ));
    }
    add_remainders(windows, rows, weights, panel, sums);
}

/// The work of some `rows` on a range of a panel's steps, with the lines that [`PackedWeights::for_range`] gives.
fn job<'a>(
    windows: &Windows<'a>,
    rows: Range<usize>,
    (weights, panel): (&'a PackedWeights, usize),
    (depth, [lines, upcoming]): (Range<usize>, [&'a [Line]; 2]),
    sums: BlockMut<'a>,
) -> Job<'a> {
    let (group, cell_bytes) = (weights.layout.panel(panel).group, weights.cell_bytes);
    Job {
        input: &windows.input[group * cell_bytes..],
        cell_bytes,
        rows: rows.len(),
        windows: &windows.starts[rows],
        steps: windows.steps,
        live: if weights.layout.has_scales { 0..usize::MAX } else { windows.live.clone() },
        depth,
        weights: lines,
        upcoming,
        filter_terms: weights.filter_terms(panel),
        window_terms: windows.terms.get(group..).unwrap_or_default(),
        segment: *weights.segments.get(panel).unwrap_or(&windows.segment),
        sums,
    }
}

/// Adds to the `sums` of some rows and one panel the products with any remainders of its weights.
fn add_remainders(
    windows: &Windows,
    rows: Range<usize>,
    weights: &PackedWeights,
    panel: usize,
    sums: BlockMut,
) {
    if let Some((again @ [_, ..], lines)) = weights.remainders.as_ref().map(|all| all.of(panel)) {
        let windows =
            Windows { steps: &windows.steps.select(again), live: 0..usize::MAX, ..*windows };
        let steps = (1..1 + again.len(), [lines, lines]);
        weights.kernel.multiply(job(&windows, rows, (weights, panel), steps, sums));
    }
}

/// Adds to the `sums` of some rows and one panel whatever centring the weights took from them.
fn restore_centres(
    windows: &Windows,
    rows: Range<usize>,
    (weights, isa): (&PackedWeights, Isa),
    panel: usize,
    mut sums: BlockMut,
) {
    if !weights.is_centred() {
        return;
    }
    let Panel { group, filters } = weights.layout.panel(panel);
    let centres = &weights.centres[filters];
    isa.vectorize(
        #[inline(always)]
        || {
            for (sums, &start) in sums.iter_mut(size_of_val(centres)).zip(&windows.starts[rows]) {
                let window = windows.terms[group + start];
                for (sum, centre) in
                    bytemuck::cast_slice_mut::<u8, i32>(sums).iter_mut().zip(centres)
                {
                    *sum = sum.wrapping_add(centre.wrapping_mul(window));
                }
            }
        },
    );
}
