//! A few rows of the product against one panel: what a microkernel is given to work on.

use std::ops::Range;

use bytemuck::Pod;

use super::arch::vector::{Line, Target, Vector};
use crate::strided::BlockMut;

/// Where each step finds its input, in bytes from the start of a window. With this list, any
/// kernel size, stride or dilation is one flat loop, and no patches are gathered.
#[derive(Default)]
pub(crate) struct Steps {
    offsets: Vec<usize>,
    /// How many bytes a step may read.
    input_bytes: usize,
    /// No step reads this far.
    reach: usize,
    /// How many of them lie in one row of the input.
    in_row: usize,
}

impl Steps {
    /// Lists `run_steps` consecutive steps from each of `runs`, which lie in `rows` rows of the input.
    pub(crate) fn set(
        &mut self,
        runs: impl Iterator<Item = usize>,
        run_steps: usize,
        input_bytes: usize,
        rows: usize,
    ) {
        self.offsets.clear();
        for run in runs {
            self.offsets.extend((0..run_steps).map(|step| run + step * input_bytes));
        }
        let last = self.offsets.iter().max();
        self.reach = last.map_or(0, |last| last.saturating_add(input_bytes));
        (self.input_bytes, self.in_row) = (input_bytes, self.offsets.len() / rows);
    }

    /// The steps that read within `live` for some window from `first` to `last`.
    #[inline(always)]
    fn within(&self, live: &Range<usize>, first: usize, last: usize) -> Range<usize> {
        let (mut start, mut end) = (0, self.offsets.len());
        while start < end && last + self.offsets[start] < live.start {
            start += self.in_row;
        }
        while start < end && first + self.offsets[end - self.in_row] >= live.end {
            end -= self.in_row;
        }
        start..end
    }
}

/// Some rows against one panel, for some of the steps.
pub(crate) struct Job<'a> {
    /// The packed input, from the panel's group on.
    pub input: &'a [u8],
    pub cell_bytes: usize,
    /// The cell at which each row's window starts, in ascending order.
    pub windows: &'a [usize],
    pub steps: &'a Steps,
    /// The rows of the input outside these bytes add nothing to any sum.
    pub live: Range<usize>,
    /// The steps to take. Unless they start at 0, `sums` has the earlier ones' result.
    pub depth: Range<usize>,
    /// The panel's weights, for all steps.
    pub weights: &'a [Line],
    /// What each filter's sum starts from.
    pub filter_terms: &'a [Line],
    /// If the kernel gave cells a term, that of the window at each cell.
    pub window_terms: &'a [i32],
    /// What the kernel chose when it packed the input.
    pub segment: usize,
    pub sums: BlockMut<'a>,
}

impl Job<'_> {
    /// The tile that starts at row `first`.
    #[inline(always)]
    pub(crate) fn tile<const MR: usize>(&mut self, first: usize) -> Tile<'_, MR> {
        let windows: &[usize; MR] = self.windows[first..].first_chunk().expect("the rows exist");
        let mut inputs = [&self.input[..0]; MR];
        for (input, window) in inputs.iter_mut().zip(windows) {
            *input = &self.input[window * self.cell_bytes..][..self.steps.reach];
        }
        let [top, bottom] = [windows[0], windows[MR - 1]].map(|cell| cell * self.cell_bytes);
        let live = self.steps.within(&self.live, top, bottom);
        let start = live.start.max(self.depth.start);
        Tile {
            inputs,
            steps: self.steps,
            left: start..live.end.min(self.depth.end).max(start),
            weights: self.weights,
            is_first: self.depth.start == 0,
            filter_terms: self.filter_terms,
            windows,
            window_terms: self.window_terms,
            segment: self.segment,
            sums: self.sums.part(first, MR, 0),
        }
    }
}

/// `MR` rows of a [`Job`].
pub(crate) struct Tile<'a, const MR: usize> {
    /// Each is as long as the steps reach.
    inputs: [&'a [u8]; MR],
    steps: &'a Steps,
    left: Range<usize>,
    weights: &'a [Line],
    is_first: bool,
    filter_terms: &'a [Line],
    windows: &'a [usize; MR],
    window_terms: &'a [i32],
    /// As in [`Job`].
    pub segment: usize,
    sums: BlockMut<'a>,
}

impl<'a, const MR: usize> Tile<'a, MR> {
    #[inline(always)]
    pub(crate) fn has_steps_left(&self) -> bool {
        !self.left.is_empty()
    }

    /// Calls `step` with each row's input and the weights, for all the steps that are left.
    #[inline(always)]
    pub(crate) fn for_each_step<T: Target, I: Pod, const LINES: usize>(
        &mut self,
        target: T,
        step: impl FnMut([&'a I; MR], &'a [Line; LINES]),
    ) {
        self.take_steps(target, usize::MAX, step);
    }

    /// Like [`Self::for_each_step`], for at most `count` steps.
    #[inline(always)]
    pub(crate) fn take_steps<T: Target, I: Pod, const LINES: usize>(
        &mut self,
        _: T,
        count: usize,
        mut step: impl FnMut([&'a I; MR], &'a [Line; LINES]),
    ) {
        const { assert!(align_of::<I>() == 1) };
        assert!(size_of::<I>() <= self.steps.input_bytes);
        let taken = self.left.start..self.left.start + count.min(self.left.len());
        self.left.start = taken.end;
        let mut offsets = &self.steps.offsets[taken.clone()];
        let mut weights = &self.weights.as_chunks::<LINES>().0[taken];
        let inputs = self.inputs;
        let read = |offset: usize| {
            // SAFETY: `Steps::set` put `reach` at least `input_bytes` past every offset, each input
            // is that long, and `I` takes any bytes at any address.
            inputs.map(|input| unsafe { &*input.as_ptr().add(offset).cast::<I>() })
        };
        if const { T::Vector::UNROLLS && MR > 2 } {
            let (turns, other_turns);
            ((turns, offsets), (other_turns, weights)) = (offsets.as_chunks(), weights.as_chunks());
            for (&[a, b, c, d], [e, f, g, h]) in turns.iter().zip(other_turns) {
                step(read(a), e);
                step(read(b), f);
                step(read(c), g);
                step(read(d), h);
            }
        }
        for (&offset, weights) in offsets.iter().zip(weights) {
            step(read(offset), weights);
        }
    }

    /// The sums so far, for a microkernel that can go on from them.
    #[inline(always)]
    pub(crate) fn resume<T: Target, const N: usize>(&mut self, target: T) -> [[T::Vector; N]; MR] {
        let mut sums = [self.filter_terms::<T, N>(target); MR];
        if !self.is_first {
            for (sums, stored) in sums.iter_mut().zip(self.stored::<N>()) {
                *sums = target.load_each(stored);
            }
        }
        sums
    }

    /// Stores sums that came from [`Self::resume`].
    #[inline(always)]
    pub(crate) fn store<V: Vector, const N: usize>(mut self, sums: [[V; N]; MR]) {
        for (sums, stored) in sums.into_iter().zip(self.stored::<N>()) {
            for (sums, stored) in sums.into_iter().zip(stored) {
                *stored = sums.cast();
            }
        }
    }

    /// Adds `sums(row, index)` to each of the `N` vectors of integer sums that each row has so far.
    #[inline(always)]
    pub(crate) fn add<T: Target, const N: usize>(
        self,
        target: T,
        sums: impl Fn(usize, usize) -> T::Vector,
    ) {
        self.add_terms::<T, N, false>(target, sums);
    }

    /// Like [`Self::add`], for a kernel that gives cells a term.
    #[inline(always)]
    pub(crate) fn add_with_window_terms<T: Target, const N: usize>(
        self,
        target: T,
        sums: impl Fn(usize, usize) -> T::Vector,
    ) {
        self.add_terms::<T, N, true>(target, sums);
    }

    #[inline(always)]
    fn add_terms<T: Target, const N: usize, const HAS_WINDOW_TERMS: bool>(
        mut self,
        target: T,
        sums: impl Fn(usize, usize) -> T::Vector,
    ) {
        let Self { is_first, windows, window_terms, .. } = self;
        let filter_terms = self.filter_terms::<T, N>(target);
        let mut rows = self.stored::<N>();
        // A loop would not be unrolled, and would move the microkernel's sums to memory.
        macro_rules! rows {
            ($($row:literal)*) => {$(
                if const { $row < MR } && let Some(stored) = rows.next() {
                    let mut start = filter_terms;
                    if !is_first {
                        start = target.load_each(stored);
                    } else if HAS_WINDOW_TERMS {
                        let term = target.splat(window_terms[windows[$row % MR]]);
                        for start in &mut start {
                            *start = start.add_i32(term);
                        }
                    }
                    for index in 0..N {
                        stored[index] = start[index].add_i32(sums($row, index)).cast();
                    }
                }
            )*};
        }
        const { assert!(MR <= 12) };
        rows!(0 1 2 3 4 5 6 7 8 9 10 11);
    }

    #[inline(always)]
    fn filter_terms<T: Target, const N: usize>(&self, target: T) -> [T::Vector; N] {
        target.load_each(self.filter_terms.first_chunk().expect("the panel has N vectors"))
    }

    #[inline(always)]
    fn stored<const N: usize>(&mut self) -> impl Iterator<Item = &mut [[u8; 64]; N]> {
        self.sums.iter_mut(N * size_of::<Line>()).map(bytemuck::from_bytes_mut)
    }
}
