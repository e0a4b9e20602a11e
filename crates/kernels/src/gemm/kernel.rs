//! What a kernel must supply, and the form in which the driver holds one.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::layout::{InputForm, Layout, Weights};
use super::lone_row::LoneRow;
use super::problem::Problem;
use super::tile::{Job, Tile};
use crate::cpu::Isa;
use crate::quant::QuantMatrix;
use crate::simd::{Line, Target, Vector};

/// The family of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Table lookup, for 1- and 2-bit weights.
    Lookup,
    /// Counting bits, for binary and ternary weights.
    Popcount,
    /// Integer multiplication.
    Integer,
    /// One filter for each channel.
    Depthwise,
    /// Float multiplication.
    Float,
    /// Integer multiplication, of floats that are rounded to 8 bits a block at a time.
    Rounded,
}

/// One way to multiply, on one target. It owns its selection, its packing and its microkernel.
pub(crate) trait Kernel: Copy + Debug + Send + Sync + 'static {
    type Target: Target;
    const NAME: &str;
    /// What follows the name, if the kernel has several forms.
    const VARIANT: &str = "";
    const METHOD: Method;
    /// Whether up to five rows that are left over get one tile. That takes more code, and pays where
    /// the weights are so large that each pass over them costs nearly as much as a whole tile.
    const HAS_SHORT_TILES: bool = false;

    /// `None` if this kernel cannot do the problem exactly.
    fn new(target: Self::Target, problem: &Problem) -> Option<Self>;

    fn layout(&self) -> Layout;

    /// The kernel that costs least is chosen.
    fn cost(&self) -> Cost;

    fn pack_weights(&self, weights: Weights) -> Vec<Line>;

    /// How many steps the kernel's narrowest accumulators can take on a panel's packed weights, with any
    /// input. A kernel whose limit depends on the input sets [`PackedInput::segment`] instead.
    fn segment(&self, _weights: &[Line]) -> Option<usize> {
        None
    }

    /// How this kernel reads weights that stay as codes, if it can.
    fn decoder(&self, _target: Self::Target) -> Option<Box<dyn Decoder>> {
        None
    }

    /// A way to multiply this `matrix` that may be quicker for many rows. It gives the same bits.
    fn tables(&self, _: Isa, _matrix: &QuantMatrix) -> Option<Box<dyn Tables>> {
        None
    }

    /// Rewrites a band of `cells` cells in the form that the steps read, if that is not the band's own.
    fn pack_input(&self, _target: Self::Target, _band: &[u8], _cells: usize, _: &mut PackedInput) {}

    /// Gives the same bits as tiles would. Returns false, having done nothing, if the kernel has no such loop.
    fn multiply_lone_row(&self, _target: Self::Target, _: LoneRow) -> bool {
        false
    }

    /// The microkernel. Mark it, and all that it calls, `#[inline(always)]`.
    fn tile<const MR: usize>(&self, target: Self::Target, tile: &mut Tile<MR>);
}

/// A kernel's two ways through a [`QuantMatrix`]. They give the same bits.
pub(crate) trait Decoder: Send + Sync {
    /// For many rows: writes some `steps` of the panel of these `strips` as the microkernel reads them. Those
    /// are all of its steps, unless the layout [decodes in ranges](Layout::decodes_in_ranges).
    fn decode(
        &self,
        matrix: &QuantMatrix,
        strips: Range<usize>,
        steps: Range<usize>,
        out: &mut [Line],
    );

    /// For one packed row: writes its sums with the strips from `first` on, decoding in registers.
    fn multiply_row(
        &self,
        matrix: &QuantMatrix,
        first: usize,
        input: &[u8],
        buffer: &mut Buffer,
        sums: &mut [Line],
    );

    /// Up to so many rows are quicker one by one than in tiles.
    fn lone_rows(&self) -> usize {
        1
    }
}

/// How many rows tables take in one pass over 1-bit or ternary weights.
pub const TABLE_ROWS: usize = 32;

/// Takes some strips, their sums, and the lines from each row of those to the next.
pub(crate) type WriteSums<'a> = &'a mut dyn FnMut(Range<usize>, &[Line], usize);

/// Multiplying up to [`TABLE_ROWS`] packed rows at once, by tables of their sums.
pub(crate) trait Tables: Send + Sync {
    /// The fewest rows for which that is quicker than tiles, against so many `filters`.
    fn least_rows(&self, filters: usize) -> usize;

    /// The scratch for so many `filters`.
    fn buffer_lines(&self, filters: usize) -> usize;

    /// Calls `write` with some of the `strips` at a time.
    fn multiply(
        &self,
        matrix: &QuantMatrix,
        strips: Range<usize>,
        rows: &[&[u8]],
        buffer: &mut Buffer,
        write: WriteSums,
    );
}

/// The work for one row, in operations on vectors.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    /// For a step against one panel.
    pub step: f32,
    /// For turning a panel's accumulators into its sums.
    pub finish: f32,
    /// For packing one step's input.
    pub pack_input: f32,
}

/// A buffer that is aligned to a cache line, and has room after its contents for a step that overruns.
#[derive(Default)]
pub(crate) struct Buffer {
    lines: Vec<Line>,
    /// While decoded weights are kept from one band to the next, the panels that it has.
    pub kept_panels: Option<Range<usize>>,
}

impl Buffer {
    pub(crate) const SPARE_BYTES: usize = 4 * size_of::<Line>();

    /// At least `len` elements and the spare bytes, with stale contents.
    pub(crate) fn reserve<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let lines = (len * size_of::<T>() + Self::SPARE_BYTES).div_ceil(size_of::<Line>());
        if self.lines.len() < lines {
            self.lines.resize(lines, Line::zeroed());
        }
        bytemuck::cast_slice_mut(&mut self.lines[..lines])
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.lines)
    }
}

/// What [`Kernel::pack_input`] makes of a band.
#[derive(Default)]
pub(crate) struct PackedInput {
    buffer: Buffer,
    is_written: bool,
    /// What each cell adds to every sum whose window has it, if the kernel needs that.
    pub cell_terms: Vec<i32>,
    /// How many steps the kernel's narrowest accumulators can take on this band.
    pub segment: usize,
}

impl PackedInput {
    /// Forgets the last band.
    pub(crate) fn clear(&mut self) {
        self.is_written = false;
        self.cell_terms.clear();
        self.segment = 0;
    }

    /// Room for the packed input, as [`Buffer::reserve`] gives it.
    pub(crate) fn reserve<T: Pod>(&mut self, len: usize) -> &mut [T] {
        self.is_written = true;
        self.buffer.reserve(len)
    }

    /// The same, and room for the terms of some `cells`.
    pub(crate) fn reserve_with_terms<T: Pod>(
        &mut self,
        len: usize,
        cells: usize,
    ) -> (&mut [T], &mut [i32]) {
        self.is_written = true;
        self.cell_terms.resize(cells, 0);
        (self.buffer.reserve(len), &mut self.cell_terms)
    }

    /// What the steps read, if the kernel was given `band`.
    pub(crate) fn bytes<'a>(&'a self, band: &'a [u8]) -> &'a [u8] {
        if self.is_written { self.buffer.bytes() } else { band }
    }
}

/// Roughly how many cycles the parts of a layer take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cycles {
    /// For the sums of one output pixel.
    pub multiply: f32,
    /// For packing one pixel of the input.
    pub pack_input: f32,
    /// For reading all the weights once.
    pub weights: f32,
}

/// A [`Kernel`] with its target and its tile's height, whatever their types.
pub(crate) trait AnyKernel: Debug + Send + Sync {
    /// Such as `dot 6x64 avx512-vnni`: the step, the tile's pixels and filters, and the target.
    fn name(&self) -> String;
    fn method(&self) -> Method;
    fn layout(&self) -> Layout;
    fn cycles(&self) -> Cycles;
    fn pack_weights(&self, weights: Weights) -> Vec<Line>;
    fn pack_input(&self, band: &[u8], cells: usize, packed: &mut PackedInput);
    fn multiply(&self, job: Job);

    fn multiply_lone_row(&self, _: LoneRow) -> bool {
        false
    }

    fn segment(&self, _weights: &[Line]) -> Option<usize> {
        None
    }

    fn decoder(&self) -> Option<Box<dyn Decoder>> {
        None
    }

    fn tables(&self, _matrix: &QuantMatrix) -> Option<Box<dyn Tables>> {
        None
    }
}

/// A row in the list of kernels.
pub(crate) struct Entry {
    pub runs_on: fn(Isa) -> bool,
    pub new: fn(Isa, &Problem) -> Option<Arc<dyn AnyKernel>>,
}

/// Kernel `K` with tiles of `MR` rows.
pub(crate) const fn tiled<K: Kernel, const MR: usize>() -> Entry {
    Entry {
        runs_on: |isa| K::Target::new(isa).is_some(),
        new: |isa, problem| {
            let target = K::Target::new(isa)?;
            let (kernel, is_one_row) = (K::new(target, problem)?, problem.is_one_row);
            Some(Arc::new(Tiled::<K, MR> { isa, target, kernel, is_one_row }))
        },
    }
}

#[derive(Debug)]
struct Tiled<K: Kernel, const MR: usize> {
    isa: Isa,
    target: K::Target,
    kernel: K,
    is_one_row: bool,
}

impl<K: Kernel, const MR: usize> Tiled<K, MR> {
    fn take_tiles<const ROWS: usize>(&self, job: &mut Job) {
        if job.windows.len() >= ROWS {
            self.target.vectorize(
                #[inline(always)]
                || {
                    job.take_tiles::<ROWS>(
                        #[inline(always)]
                        |tile| self.kernel.tile(self.target, tile),
                    )
                },
            );
        }
    }
}

impl<K: Kernel, const MR: usize> AnyKernel for Tiled<K, MR> {
    fn name(&self) -> String {
        let Layout { step, has_scales, .. } = self.layout();
        let depth = if has_scales { format!("x{}", step.channels) } else { String::new() };
        format!("{}{} {MR}x{}{depth} {}", K::NAME, K::VARIANT, step.filters, K::Target::NAME)
    }

    fn method(&self) -> Method {
        K::METHOD
    }

    fn layout(&self) -> Layout {
        self.kernel.layout()
    }

    fn cycles(&self) -> Cycles {
        let rows = if self.is_one_row { 1 } else { MR };
        cycles(self.layout(), self.kernel.cost(), rows, <K::Target as Target>::Vector::CYCLES)
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        self.kernel.pack_weights(weights)
    }

    fn segment(&self, weights: &[Line]) -> Option<usize> {
        self.kernel.segment(weights)
    }

    fn pack_input(&self, band: &[u8], cells: usize, packed: &mut PackedInput) {
        self.kernel.pack_input(self.target, band, cells, packed);
    }

    fn decoder(&self) -> Option<Box<dyn Decoder>> {
        self.kernel.decoder(self.target)
    }

    fn tables(&self, matrix: &QuantMatrix) -> Option<Box<dyn Tables>> {
        self.kernel.tables(self.isa, matrix)
    }

    fn multiply_lone_row(&self, row: LoneRow) -> bool {
        self.kernel.multiply_lone_row(self.target, row)
    }

    fn multiply(&self, mut job: Job) {
        let all = job.windows;
        if const { K::HAS_SHORT_TILES && MR > 5 } && all.len() % MR == 1 && all.len() > MR {
            // A tile of one row is bound by latency, so the last `MR + 1` rows make shorter tiles instead.
            let (whole, last) = all.split_at(all.len() - MR - 1);
            job.windows = whole;
            self.take_tiles::<MR>(&mut job);
            job.windows = &last[..4];
            self.take_tiles::<4>(&mut job);
            job.windows = &last[4..];
        }
        self.take_tiles::<MR>(&mut job);
        if const { K::HAS_SHORT_TILES && MR > 5 } {
            self.take_tiles::<5>(&mut job);
        }
        if const { K::HAS_SHORT_TILES && MR > 4 } {
            self.take_tiles::<4>(&mut job);
        }
        if const { K::HAS_SHORT_TILES && MR > 3 } {
            self.take_tiles::<3>(&mut job);
        }
        if const { MR > 2 } {
            self.take_tiles::<2>(&mut job);
        }
        if const { MR > 1 } {
            self.take_tiles::<1>(&mut job);
        }
    }
}

/// For tiles of some `rows`, on a target whose operations take `op_cycles`.
pub(crate) fn cycles(layout: Layout, cost: Cost, rows: usize, op_cycles: f32) -> Cycles {
    /// A load has a unit of its own, but takes a slot in the pipeline.
    const LOAD: f32 = 0.25;
    /// Fewer weights than this stay in the second-level cache from one run to the next.
    const CACHED_LINES: usize = (256 << 10) / size_of::<Line>();

    let (steps, lines) = (layout.steps() as f32, layout.lines());
    let input_loads = layout.step.input_bytes.div_ceil(size_of::<Line>()) as f32;
    let step = cost.step + LOAD * (input_loads + layout.step.lines as f32 / rows as f32);
    let stores = layout.steps().div_ceil(layout.max_depth).max(1) as f32;
    let panel = steps * step + stores * (cost.finish + layout.step.filters as f32 / 16.0);
    let pixel_steps = match layout.form {
        InputForm::Depthwise => layout.panels() as f32,
        _ => layout.pixel_bytes() as f32 / layout.step.input_bytes as f32,
    };
    Cycles {
        multiply: layout.panels() as f32 * panel * op_cycles,
        pack_input: pixel_steps * cost.pack_input * op_cycles,
        weights: lines as f32 * if lines < CACHED_LINES { 1.5 } else { 5.0 },
    }
}
