//! A matrix of weights in the form that its kernel reads.

use std::ops::Range;
use std::sync::Arc;

use super::kernel::{AnyKernel, Buffer, Decoder, PackedInput, Tables};
use super::layout::{Layout, Rows, Step, Weights};
use super::remainders::Remainders;
use super::tile::CHUNK;
use crate::cpu::{Features, Isa};
use crate::quant::QuantMatrix;
use crate::simd::{LANES, Line};

/// The filters whose levels fill a cache line.
pub(crate) const BLOCK: usize = 64;

/// The filters that share one set of [`Tables`]. Their sums stay in the second-level cache.
pub(super) const MAX_TABLE_FILTERS: usize = 2560;

/// A kernel, and a matrix of weights that is packed for it.
pub(crate) struct PackedWeights {
    pub kernel: Arc<dyn AnyKernel>,
    pub layout: Layout,
    /// The layout's, which take too many divisions to find for each chunk.
    pub(super) steps: usize,
    pub(super) depth: usize,
    pub(super) cell_bytes: usize,
    pub(super) store: Store,
    pub(super) remainders: Option<Remainders>,
    /// For codes, what may take the place of tiles.
    pub tables: Option<Box<dyn Tables>>,
    /// Each panel's, if [`Kernel::segment`](super::kernel::Kernel::segment) gives any.
    pub(super) segments: Vec<usize>,
    /// For each panel, what the encoding's shift takes from each filter's sum. Without an encoding, all
    /// panels share the first's zeros.
    pub(super) filter_terms: Vec<Line>,
    /// What was taken from all of each filter's weights, so that they fit bytes. It is empty if they did.
    pub(super) centres: Vec<i32>,
}

pub(super) enum Store {
    /// As the microkernel reads them.
    Lines(Vec<Line>),
    /// Each block of filters is decoded when its turn comes.
    Codes(Arc<QuantMatrix>, Box<dyn Decoder>),
}

impl PackedWeights {
    pub(crate) fn new(kernel: Arc<dyn AnyKernel>, weights: Weights) -> Self {
        let (mut lines, layout) = (kernel.pack_weights(weights), kernel.layout());
        let remainders =
            layout.has_remainders.then(|| Remainders::take_from(&mut lines, &layout)).flatten();
        let panels = lines.chunks((layout.steps() * layout.step.lines).max(1));
        let segments = panels.map_while(|panel| kernel.segment(panel)).collect();
        let mut packed =
            Self { segments, remainders, ..Self::with_store(kernel, Store::Lines(lines)) };
        if let Some(encoding) =
            layout.encoding.filter(|encoding| encoding.shift != 0 && !layout.has_scales)
        {
            let mut row = vec![0; layout.shape.filter_len()];
            let panels =
                bytemuck::cast_slice_mut(&mut packed.filter_terms).chunks_mut(layout.step.filters);
            for (index, terms) in panels.enumerate() {
                for (term, filter) in terms.iter_mut().zip(layout.panel(index).filters) {
                    weights.integers()(filter, &mut row);
                    *term = encoding.shift.wrapping_mul(row.iter().copied().map(i32::from).sum());
                }
            }
        }
        packed
    }

    /// Weights that stay as codes, for a kernel that has a decoder. They have one group.
    pub(crate) fn of_codes(kernel: Arc<dyn AnyKernel>, matrix: Arc<QuantMatrix>) -> Self {
        let shape = kernel.layout().shape;
        assert!(shape.groups == 1 && matrix.suits_kernels());
        assert_eq!([shape.filters, shape.filter_len()], matrix.shape());
        let tables = kernel.tables(&matrix);
        let store = Store::Codes(matrix, kernel.decoder().expect("the kernel takes codes"));
        Self { tables, ..Self::with_store(kernel, store) }
    }

    pub(super) fn with_store(kernel: Arc<dyn AnyKernel>, store: Store) -> Self {
        let layout = kernel.layout();
        let panels_with_terms = if layout.encoding.is_some() { layout.panels() } else { 1 };
        Self {
            store,
            remainders: None,
            tables: None,
            segments: Vec::new(),
            kernel,
            layout,
            steps: layout.steps(),
            depth: layout.depth(),
            cell_bytes: layout.cell_bytes(),
            filter_terms: vec![Line([0; 64]); panels_with_terms * layout.step.filters / LANES],
            centres: Vec::new(),
        }
    }

    /// The memory that a thread decodes a block of filters into.
    pub(crate) fn decoded_bytes(&self) -> usize {
        match self.store {
            Store::Lines(_) => 0,
            Store::Codes(..) => {
                let panels = (BLOCK / self.layout.step.filters).min(self.layout.panels());
                let lines = match self.layout.decodes_in_ranges {
                    true => self.depth * self.layout.step.lines,
                    false => panels.saturating_mul(self.panel_lines()),
                };
                let filters = self.layout.shape.filters.min(MAX_TABLE_FILTERS);
                let for_tables =
                    self.tables.as_ref().map_or(0, |tables| tables.buffer_lines(filters));
                size_of::<Line>().saturating_mul(lines.max(for_tables))
            }
        }
    }

    /// The panels that are decoded together, if they can then serve several bands.
    pub(crate) fn reusable_panels(&self) -> Option<usize> {
        let is_whole = matches!(self.store, Store::Codes(..)) && !self.layout.decodes_in_ranges;
        is_whole.then(|| (BLOCK / self.layout.step.filters).max(1))
    }

    /// The rows in a chunk. Weights that are decoded for each get longer ones, as far as the rows stay in the
    /// second-level cache, which is large only on CPUs with AVX-512.
    pub(crate) fn chunk_rows(&self, isa: Isa) -> usize {
        const ROOM: usize = 384 << 10;

        let is_longer = self.layout.decodes_in_ranges && isa.has(Features::AVX512_BW);
        CHUNK * if is_longer { (ROOM / CHUNK / self.cell_bytes.max(1)).clamp(1, 3) } else { 1 }
    }

    pub(crate) fn is_centred(&self) -> bool {
        !self.centres.is_empty()
    }

    /// What the sums of a panel start from.
    pub(super) fn filter_terms(&self, panel: usize) -> &[Line] {
        &self.filter_terms
            [self.layout.encoding.map_or(0, |_| panel) * self.layout.step.filters / LANES..]
    }

    fn panel_lines(&self) -> usize {
        self.steps * self.layout.step.lines
    }

    /// For weights that are not codes.
    pub(crate) fn all_panels(&self) -> Panels<'_> {
        let Store::Lines(lines) = &self.store else { panic!("the weights must be decoded") };
        Panels {
            lines: PanelLines::Ready(lines),
            first: 0,
            count: self.layout.panels(),
            next_codes: None,
        }
    }

    /// The weights of some `panels`, which are decoded into `buffer` if they are codes. With
    /// `is_one_pass`, each panel is finished before the next is read.
    pub(crate) fn panels<'a>(
        &'a self,
        panels: Range<usize>,
        is_one_pass: bool,
        buffer: &'a mut Buffer,
    ) -> Panels<'a> {
        let Store::Codes(matrix, decoder) = &self.store else { return self.all_panels() };
        let (step, len) = (self.layout.step, self.panel_lines());
        let strips = step.filters / LANES;
        let lines = if self.layout.decodes_in_ranges {
            PanelLines::OneRange(buffer.reserve(self.depth * step.lines))
        } else if is_one_pass && buffer.kept_panels.is_none() {
            PanelLines::OnePanel(buffer.reserve(len))
        } else {
            let kept =
                buffer.kept_panels.as_mut().map(|kept| std::mem::replace(kept, panels.clone()));
            let lines = buffer.reserve(panels.len() * len);
            let missing = if kept == Some(panels.clone()) { 0..0 } else { panels.clone() };
            for (panel, lines) in missing.zip(lines.chunks_mut(len)) {
                decoder.decode(matrix, panel * strips..(panel + 1) * strips, 0..self.steps, lines);
            }
            PanelLines::Ready(lines)
        };
        let next_codes = Some(matrix.strip_codes(panels.end * strips, panels.len() * strips));
        Panels { lines, first: panels.start, count: panels.len(), next_codes }
    }

    /// The weights for a `range` of a panel's steps, and those that its tiles should fetch as they go. The
    /// former start with the panel's first step, or with the range's if it is decoded now.
    pub(super) fn for_range<'a>(
        &self,
        panels: &'a mut Panels,
        panel: usize,
        range: Range<usize>,
    ) -> [&'a [Line]; 2] {
        let Step { filters, lines: step_lines, .. } = self.layout.step;
        let [start, own, next] = [0, range.start, range.end]
            .map(|step| ((panel - panels.first) * self.steps + step) * step_lines);
        // Each job asks for as large a part of the next codes as it has of these panels.
        let next_codes = panels.next_codes.map(|codes| {
            let all = (panels.count * self.panel_lines()) as u64;
            let [from, to] = [own, next].map(|at| (at as u64 * codes.len() as u64 / all) as usize);
            &codes[from..to]
        });
        match (&mut panels.lines, &self.store) {
            // The next job's weights follow these. The last job has only its own to ask for.
            (PanelLines::Ready(lines), _) => [
                &lines[start..],
                next_codes.unwrap_or(&lines[if next < lines.len() { next } else { own }..]),
            ],
            (PanelLines::OneRange(room), Store::Codes(matrix, decoder)) => {
                decoder.decode(
                    matrix,
                    panel * filters / LANES..(panel + 1) * filters / LANES,
                    range,
                    room,
                );
                [room, next_codes.unwrap_or_default()]
            }
            (PanelLines::OnePanel(room), Store::Codes(matrix, decoder)) => {
                if range.start == 0 {
                    let strips = panel * filters / LANES..(panel + 1) * filters / LANES;
                    decoder.decode(matrix, strips, 0..self.steps, room);
                }
                [room, next_codes.unwrap_or_default()]
            }
            (_, Store::Lines(_)) => unreachable!("only codes are decoded"),
        }
    }

    /// Packs weights that a zero point has moved out of a byte's range, for a kernel that gives cells
    /// no term. Each filter is moved back no further than it must be, and its sums gain that distance
    /// times the window's sum.
    pub(crate) fn centred(kernel: Arc<dyn AnyKernel>, rows: Rows<i16>) -> Self {
        let centre = |row: &[i16]| {
            let (least, most) = row
                .iter()
                .fold((0, 0), |(least, most), &weight| (weight.min(least), weight.max(most)));
            (least - i16::from(i8::MIN)).min(0) + (most - i16::from(i8::MAX)).max(0)
        };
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
        let Store::Lines(lines) = &mut self.store else { panic!("the weights are not a matrix") };
        self.layout.copy_matrix(values, strides, lines);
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
}

/// Neighbouring panels, as the microkernel reads them.
pub(crate) struct Panels<'a> {
    lines: PanelLines<'a>,
    first: usize,
    count: usize,
    /// If they are codes, those that will be next.
    next_codes: Option<&'a [Line]>,
}

enum PanelLines<'a> {
    Ready(&'a [Line]),
    /// Where each range of steps is decoded in its turn.
    OneRange(&'a mut [Line]),
    /// Where each panel is decoded in its turn, which then stays in a nearer cache than a block would.
    OnePanel(&'a mut [Line]),
}
