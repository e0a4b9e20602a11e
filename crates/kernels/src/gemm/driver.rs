//! The loops around a microkernel.
//!
//! ```text
//! for each block of 64 or more filters
//!     for each chunk of about 48 rows          its sums stay in the first-level cache
//!         for each panel of the block
//!             for each range of steps          its weights stay in the second
//!                 for each tile                its accumulators stay in registers
//!         the epilogue
//! ```

use std::ops::Range;
use std::sync::Arc;

use super::arch::vector::{LANES, Line};
use super::epilogue::{Output, Sums};
use super::kernel::{AnyKernel, Buffer, PackedInput};
use super::layout::{Layout, Panel, Rows, Weights};
use super::tile::{CHUNK, Job, Steps};
use crate::cpu::Isa;
use crate::strided::BlockMut;

/// The filters whose levels fill a cache line.
const BLOCK: usize = 64;

/// A kernel, and a matrix of weights that is packed for it.
pub(crate) struct PackedWeights {
    pub kernel: Arc<dyn AnyKernel>,
    pub layout: Layout,
    /// The layout's, which take too many divisions to find for each chunk.
    steps: usize,
    depth: usize,
    cell_bytes: usize,
    lines: Vec<Line>,
    /// For each panel, what the encoding's shift takes from each filter's sum.
    filter_terms: Vec<Line>,
    /// What was taken from all of each filter's weights, so that they fit bytes. It is empty if they did.
    centres: Vec<i32>,
}

impl PackedWeights {
    pub(crate) fn new(kernel: Arc<dyn AnyKernel>, weights: Weights) -> Self {
        let layout = kernel.layout();
        let mut filter_terms = vec![Line([0; 64]); layout.panels() * layout.step.filters / LANES];
        if let Some(encoding) =
            layout.encoding.filter(|encoding| encoding.shift != 0 && !layout.has_scales)
        {
            let mut row = vec![0; layout.shape.filter_len()];
            let panels =
                bytemuck::cast_slice_mut(&mut filter_terms).chunks_mut(layout.step.filters);
            for (index, terms) in panels.enumerate() {
                for (term, filter) in terms.iter_mut().zip(layout.panel(index).filters) {
                    weights.integers()(filter, &mut row);
                    *term = encoding.shift.wrapping_mul(row.iter().copied().map(i32::from).sum());
                }
            }
        }
        Self {
            lines: kernel.pack_weights(weights),
            kernel,
            layout,
            steps: layout.steps(),
            depth: layout.depth(),
            cell_bytes: layout.cell_bytes(),
            filter_terms,
            centres: Vec::new(),
        }
    }

    /// Packs weights that a zero point has moved out of a byte's range, for a kernel that gives cells
    /// no term. Each filter is moved back, and its sums gain that distance times the window's sum.
    pub(crate) fn centred(kernel: Arc<dyn AnyKernel>, rows: Rows<i16>) -> Self {
        let centre = |row: &[i16]| row.iter().min().map_or(0, |least| least - i16::from(i8::MIN));
        let shape = kernel.layout().shape;
        let mut row = vec![0; shape.filter_len()];
        let centre_of = |filter| {
            rows(filter, &mut row);
            centre(&row).into()
        };
        let centres: Vec<i32> = (0..shape.filters).map(centre_of).collect();
        let centred = |filter, out: &mut [i16]| {
            rows(filter, out);
            out.iter_mut().for_each(|weight| *weight -= centres[filter] as i16);
        };
        let packed = Self::new(kernel, Weights::Integers(&centred));
        Self { centres, ..packed }
    }

    /// Takes other float weights of the same shape, which are laid out as for [`Layout::copy_matrix`].
    pub(crate) fn refill(&mut self, values: &[f32], strides: [usize; 2]) {
        self.layout.copy_matrix(values, strides, &mut self.lines);
    }

    /// Rewrites a band of some `cells` in the form that the kernel's steps read.
    pub(crate) fn pack_input(&self, isa: Isa, band: &[u8], cells: usize, packed: &mut PackedInput) {
        packed.clear();
        self.kernel.pack_input(band, cells, packed);
        let Some(encoding) = self.layout.encoding.filter(|_| !self.centres.is_empty()) else {
            return;
        };
        let channels = self.layout.shape.channels;
        // With its top bit flipped, a signed byte is 128 more as an unsigned one.
        let flip = if encoding.is_signed { 0x80 } else { 0 };
        let shifted =
            (encoding.shift - i32::from(flip) * encoding.unit).wrapping_mul(channels as i32);
        packed.cell_terms.resize(cells, 0);
        isa.vectorize_narrow(
            #[inline(always)]
            || {
                for (term, cell) in packed.cell_terms.iter_mut().zip(band.chunks(channels)) {
                    let bytes: i32 = cell.iter().map(|&byte| i32::from(byte ^ flip)).sum();
                    *term = bytes * encoding.unit + shifted;
                }
            },
        );
    }

    /// Adds to the `sums` of some rows and one panel what centring the weights took from them.
    fn restore_centres(
        &self,
        isa: Isa,
        windows: &Windows,
        rows: Range<usize>,
        panel: usize,
        mut sums: BlockMut,
    ) {
        let Panel { group, filters } = self.layout.panel(panel);
        let centres = &self.centres[filters];
        isa.vectorize(
            #[inline(always)]
            || {
                for (sums, &start) in sums.iter_mut(size_of_val(centres)).zip(&windows.starts[rows])
                {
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
}

/// The left side of a product: a row for each window on a packed input.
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
    scratch: &mut Buffer,
    mut out: Output,
) -> bool {
    let (layout, mut saw_nan) = (&weights.layout, false);
    let panel_bytes = layout.step.filters * size_of::<i32>();
    let stride = panel_bytes.max(BLOCK * size_of::<i32>());
    while !panels.is_empty() {
        let (block, filters) = take_block(layout, &mut panels);
        for rows in chunks(windows.starts.len()) {
            let bytes = &mut scratch.reserve(rows.len() * stride)[..rows.len() * stride];
            let mut sums = BlockMut::new(bytes, stride);
            for panel in block.clone() {
                let mut sums = sums.split_off_columns(panel_bytes);
                sum_panel(windows, rows.clone(), weights, panel, sums.part(0, rows.len(), 0));
                if !weights.centres.is_empty() {
                    weights.restore_centres(out.isa, windows, rows.clone(), panel, sums);
                }
            }
            let are_integers = layout.encoding.is_some() && !layout.has_scales;
            let sums = Sums { bytes, stride, are_integers };
            saw_nan |= out.write(sums, rows, filters.clone());
        }
    }
    saw_nan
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
fn chunks(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.saturating_sub(CHUNK / 4).div_ceil(CHUNK).max(1);
    (1..=count).map(move |end| (end - 1) * CHUNK..if end == count { rows } else { end * CHUNK })
}

/// Fills `sums` with the products of some `rows` and one panel.
pub(crate) fn sum_panel(
    windows: &Windows,
    rows: Range<usize>,
    weights: &PackedWeights,
    panel: usize,
    mut sums: BlockMut,
) {
    let PackedWeights { ref layout, steps, depth, cell_bytes, .. } = *weights;
    let group = layout.panel(panel).group;
    for first in (0..).map(|part| part * depth).take_while(|&first| first < steps.max(1)) {
        let end = steps.min(first + depth);
        // The next job's weights follow these. The last job has only its own to ask for.
        let [own, next] = [first, end].map(|step| (panel * steps + step) * layout.step.lines);
        let upcoming = &weights.lines[if next < weights.lines.len() { next } else { own }..];
        weights.kernel.multiply(Job {
            input: &windows.input[group * cell_bytes..],
            cell_bytes,
            windows: &windows.starts[rows.clone()],
            steps: windows.steps,
            live: if layout.has_scales { 0..usize::MAX } else { windows.live.clone() },
            depth: first..end,
            weights: &weights.lines[panel * steps * layout.step.lines..],
            upcoming,
            rows: rows.len(),
            filter_terms: &weights.filter_terms[panel * layout.step.filters / LANES..],
            window_terms: windows.terms.get(group..).unwrap_or_default(),
            segment: windows.segment,
            sums: sums.part(0, rows.len(), 0),
        });
    }
}
