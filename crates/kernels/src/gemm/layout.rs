//! Where a kernel finds its operands, and the packing of weights to match.
//!
//! The input is a grid of cells, each with one group's channels of one pixel. A step consumes a few
//! channels of one cell, against all the filters of a panel. Packed weights are ordered by panel
//! and then by step, so a tile reads them from start to end.

use std::iter::StepBy;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::encoding::Encoding;
use super::problem::{FilterShape, Problem};
use crate::heap::ask_for_huge_pages;
use crate::simd::Line;

/// Fills a slice with one filter's weights, in the order height, width, channel.
pub(crate) type Rows<'a, W> = &'a dyn Fn(usize, &mut [W]);

/// Unpacked weights, of the kind that the problem's operands name.
#[derive(Clone, Copy)]
pub(crate) enum Weights<'a> {
    Floats(Rows<'a, f32>),
    /// Floats of a dense layer, and the distances between neighbouring filters and between channels.
    Matrix(&'a [f32], [usize; 2]),
    Integers(Rows<'a, i16>),
    /// Integers, and the scale of each block.
    Blocks(Rows<'a, i16>, Rows<'a, f32>),
}

impl<'a> Weights<'a> {
    pub(crate) fn floats(self) -> Rows<'a, f32> {
        let Self::Floats(rows) = self else { panic!("the kernel was chosen for floats") };
        rows
    }

    pub(crate) fn integers(self) -> Rows<'a, i16> {
        let Self::Integers(rows) = self else { panic!("the kernel was chosen for integers") };
        rows
    }
}

/// How a kernel's packed input holds the channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InputForm {
    /// One value for each. A step may straddle pixels, so that an image's three colours waste little.
    Values,
    /// A cell is a whole number of steps.
    Steps,
    /// One value for each, and a step takes one from each of the panel's groups.
    Depthwise,
}

/// What one step of a kernel consumes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    /// The filters in a panel: NR.
    pub filters: usize,
    /// The weights of each filter.
    pub channels: usize,
    /// The packed input of each pixel.
    pub input_bytes: usize,
    /// The packed weights.
    pub lines: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub shape: FilterShape,
    pub form: InputForm,
    pub step: Step,
    /// How the band holds levels, if the input is levels.
    pub encoding: Option<Encoding>,
    /// The most steps before a tile must store its sums.
    pub max_depth: usize,
    /// Whether the taps of a kernel row take turns, a step each. Neighbouring windows then read the
    /// same input at about the same time, which keeps a large packed form in the first-level cache.
    pub taps_alternate: bool,
    /// Whether each step scales its own sum, and allows for the encoding's shift. Its sums are floats.
    pub has_scales: bool,
    /// Whether codes are decoded a range of steps at a time, just before each chunk of rows reads those.
    pub decodes_in_ranges: bool,
    /// Whether the kernel cannot take a large pair of weights, which leaves a [remainder](super::remainders).
    pub has_remainders: bool,
}

/// Filters that a tile computes together.
pub(crate) struct Panel {
    /// The first, or only, group that they read.
    pub group: usize,
    pub filters: Range<usize>,
}

impl Layout {
    pub(crate) fn new(
        problem: &Problem,
        form: InputForm,
        step: Step,
        encoding: Option<Encoding>,
    ) -> Self {
        /// Half of a small second-level cache.
        const CACHED_LINES: usize = (128 << 10) / size_of::<Line>();

        let max_depth = if problem.is_one_row { usize::MAX } else { CACHED_LINES / step.lines };
        Self {
            shape: problem.shape,
            form,
            step,
            encoding,
            max_depth,
            taps_alternate: false,
            has_scales: false,
            decodes_in_ranges: false,
            has_remainders: false,
        }
    }

    /// For steps that scale their own sums, and whose weights are decoded. A range of those never leaves
    /// the first-level cache, which makes it quicker to decode them for each chunk than to keep them.
    pub(crate) fn of_decoded(problem: &Problem, step: Step) -> Self {
        const CACHED_LINES: usize = (20 << 10) / size_of::<Line>();

        let layout = Self {
            has_scales: true,
            decodes_in_ranges: true,
            ..Self::new(problem, InputForm::Steps, step, None)
        };
        layout.no_deeper_than((CACHED_LINES / step.lines).max(1))
    }

    pub(crate) fn no_deeper_than(self, steps: usize) -> Self {
        Self { max_depth: self.max_depth.min(steps), ..self }
    }

    pub(crate) fn cell_bytes(&self) -> usize {
        let Step { filters, channels, input_bytes, .. } = self.step;
        match self.form {
            InputForm::Values => self.shape.channels * (input_bytes / channels),
            InputForm::Steps => self.shape.channels.div_ceil(channels) * input_bytes,
            InputForm::Depthwise => input_bytes / filters,
        }
    }

    pub(crate) fn pixel_bytes(&self) -> usize {
        self.shape.groups * self.cell_bytes()
    }

    /// Whether a step can read past the last pixel. What it finds there does not reach the output.
    pub(crate) fn overruns(&self) -> bool {
        match self.form {
            InputForm::Values => !self.shape.channels.is_multiple_of(self.step.channels),
            InputForm::Steps => false,
            InputForm::Depthwise => !self.shape.groups.is_multiple_of(self.step.filters),
        }
    }

    /// How many taps lie side by side in the input, and are read as one run of steps.
    pub(crate) fn run_taps(&self) -> usize {
        let FilterShape { kernel, groups, is_dilated, .. } = self.shape;
        if self.form == InputForm::Values && groups == 1 && !is_dilated { kernel[1] } else { 1 }
    }

    /// The steps in a run. The last may reach past the run, with weights that add nothing.
    pub(crate) fn run_steps(&self) -> usize {
        (self.run_taps() * self.shape.channels).div_ceil(self.step.channels)
    }

    /// Where the steps of a run come among all of a window's.
    pub(crate) fn steps_of(&self, run: usize) -> StepBy<Range<usize>> {
        let together = if self.taps_alternate { self.shape.kernel[1] } else { 1 };
        let len = together * self.run_steps();
        (run / together * len + run % together..(run / together + 1) * len).step_by(together)
    }

    /// The steps in a window: the depth of the matrix product.
    pub(crate) fn steps(&self) -> usize {
        self.shape.taps() / self.run_taps() * self.run_steps()
    }

    /// How many steps a tile takes at a time, in ranges that are about even.
    pub(crate) fn depth(&self) -> usize {
        /// Any power of two up to this divides a range, if it is not limited to less.
        const ROUND: usize = 32;

        let steps = self.steps().max(1);
        let even = steps.div_ceil(steps.div_ceil(self.max_depth)).next_multiple_of(ROUND);
        even.min(self.max_depth)
    }

    pub(crate) fn panels(&self) -> usize {
        let FilterShape { filters, groups, .. } = self.shape;
        match self.form {
            InputForm::Depthwise => filters.div_ceil(self.step.filters),
            _ => groups * (filters / groups).div_ceil(self.step.filters),
        }
    }

    pub(crate) fn panel(&self, index: usize) -> Panel {
        let (FilterShape { filters, groups, .. }, width) = (self.shape, self.step.filters);
        let (group, first, end) = match self.form {
            InputForm::Depthwise => (index * width, index * width, filters),
            _ if groups == 1 => (0, index * width, filters),
            _ => {
                let group_filters = filters / groups;
                let panels = group_filters.div_ceil(width);
                let start = index / panels * group_filters;
                (index / panels, start + index % panels * width, start + group_filters)
            }
        };
        Panel { group, filters: first..end.min(first + width) }
    }

    /// The size of the packed weights.
    pub(crate) fn lines(&self) -> usize {
        self.panels().saturating_mul(self.steps()).saturating_mul(self.step.lines)
    }

    pub(crate) fn packed_bytes(&self) -> usize {
        self.lines().saturating_mul(size_of::<Line>())
    }

    /// Room for the packed weights. A lone row reads them a fifth faster from huge pages.
    fn zeros(&self) -> Vec<Line> {
        let mut lines = Vec::with_capacity(self.lines());
        ask_for_huge_pages(lines.spare_capacity_mut());
        lines.resize(self.lines(), Line::zeroed());
        lines
    }

    /// Packs the weights. `encode` makes one filter's part of a step from that step's weights, among
    /// which `filler` stands for those that do not exist. `slot` places a panel's filter in the step.
    #[inline]
    pub(crate) fn pack<W: Copy, T: Pod>(
        &self,
        rows: Rows<W>,
        filler: W,
        slot: impl Fn(usize) -> usize,
        encode: impl Fn(&[W]) -> T,
    ) -> Vec<Line> {
        let mut lines = self.zeros();
        if lines.is_empty() {
            return lines;
        }
        let (run_len, step) = (self.run_taps() * self.shape.channels, self.step);
        let padded_len = self.run_steps() * step.channels;
        let mut row = vec![filler; self.shape.filter_len()];
        let mut padded =
            vec![filler; if padded_len > run_len { self.steps() * step.channels } else { 0 }];
        let mut starts = vec![0; self.steps()];
        let in_order = (0..self.shape.taps() / self.run_taps()).flat_map(|run| self.steps_of(run));
        in_order.enumerate().for_each(|(index, place)| starts[place] = index * step.channels);
        for (index, lines) in lines.chunks_exact_mut(self.steps() * step.lines).enumerate() {
            let slots: &mut [T] = bytemuck::cast_slice_mut(lines);
            for (column, filter) in self.panel(index).filters.enumerate() {
                rows(filter, &mut row);
                for (run, padded) in
                    row.chunks_exact(run_len).zip(padded.chunks_exact_mut(padded_len))
                {
                    padded[..run_len].copy_from_slice(run);
                }
                let (weights, slot) =
                    (if padded.is_empty() { &row } else { &padded }, slot(column));
                let steps = slots.chunks_exact_mut(step.lines * size_of::<Line>() / size_of::<T>());
                for (slots, &start) in steps.zip(&starts) {
                    slots[slot] = encode(&weights[start..][..step.channels]);
                }
            }
        }
        lines
    }

    /// Packs float weights, one of each filter in a step.
    pub(crate) fn pack_floats(&self, weights: Weights) -> Vec<Line> {
        let Weights::Matrix(values, strides) = weights else {
            return self.pack(weights.floats(), 0.0, |filter| filter, |weights| weights[0]);
        };
        let mut lines = self.zeros();
        self.copy_matrix(values, strides, &mut lines);
        lines
    }

    /// Writes packed float weights, where that of a filter and a channel is at `filter * across +
    /// channel * down`. What the places of filters that do not exist get does not matter.
    pub(crate) fn copy_matrix(
        &self,
        values: &[f32],
        [across, down]: [usize; 2],
        lines: &mut [Line],
    ) {
        let (width, steps) = (self.step.filters, self.steps());
        let panels = bytemuck::cast_slice_mut::<_, f32>(lines).chunks_mut((steps * width).max(1));
        for (first, panel) in (0..).step_by(width).zip(panels) {
            let (values, filters) =
                (&values[first * across..], width.min(self.shape.filters - first));
            if across == 1 {
                for (channel, step) in panel.chunks_exact_mut(width).enumerate() {
                    step[..filters].copy_from_slice(&values[channel * down..][..filters]);
                }
                continue;
            }
            // Four filters at a time make whole stores, and read few lines by turns.
            for filter in (0..filters).step_by(4) {
                let starts = [0, 1, 2, 3].map(|next| (filter + next).min(filters - 1) * across);
                let rows = starts.map(|start| &values[start..][..(steps - 1) * down + 1]);
                for (channel, step) in panel.chunks_exact_mut(width).enumerate() {
                    step[filter..filter + 4].copy_from_slice(&rows.map(|row| row[channel * down]));
                }
            }
        }
    }

    /// Packs integer weights as signed bytes, `N` of each filter in a step.
    pub(crate) fn pack_bytes<const N: usize>(&self, weights: Weights) -> Vec<Line> {
        let encode = |weights: &[i16]| std::array::from_fn::<_, N, _>(|at| weights[at] as i8);
        self.pack(weights.integers(), 0, |filter| filter, encode)
    }
}
