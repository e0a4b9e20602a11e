//! A few rows of the product against one panel: what a microkernel is given to work on.

use std::ops::Range;

use bytemuck::Pod;

use super::layout::Layout;
use crate::prefetch::prefetch_far;
use crate::simd::{Line, Target, Vector, unrolled};
use crate::strided::BlockMut;

/// About how many rows a job has, unless its weights are decoded for it. It is a multiple of every tile's height.
pub(crate) const CHUNK: usize = 48;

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
    /// Takes the offset of each of the layout's runs, which lie in `rows` rows of the input.
    pub(crate) fn set(&mut self, layout: &Layout, runs: impl Iterator<Item = usize>, rows: usize) {
        let (input_bytes, steps) = (layout.step.input_bytes, layout.steps());
        self.offsets.clear();
        self.offsets.resize(steps, 0);
        self.reach = if steps == 0 { 0 } else { input_bytes };
        for (run, mut offset) in runs.enumerate() {
            for step in layout.steps_of(run) {
                self.offsets[step] = offset;
                offset = offset.saturating_add(input_bytes);
            }
            self.reach = self.reach.max(if steps == 0 { 0 } else { offset });
        }
        (self.input_bytes, self.in_row) = (input_bytes, steps / rows);
    }

    /// The `chosen` ones, after one that is never taken.
    pub(super) fn select(&self, chosen: &[usize]) -> Self {
        let offsets =
            Vec::from_iter([0].into_iter().chain(chosen.iter().map(|&step| self.offsets[step])));
        Self { in_row: offsets.len(), offsets, ..*self }
    }

    pub(crate) fn offsets(&self) -> &[usize] {
        &self.offsets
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
    /// The panel's weights, for all steps, or else for those that are taken if they were decoded by ranges.
    pub weights: &'a [Line],
    /// The weights that the tiles fetch as they go, since a network's seldom stay in the cache.
    pub upcoming: &'a [Line],
    /// How many rows share that work.
    pub rows: usize,
    /// What each filter's sum starts from.
    pub filter_terms: &'a [Line],
    /// If the kernel gave cells a term, that of the window at each cell.
    pub window_terms: &'a [i32],
    /// What the kernel chose when it packed the input or the weights.
    pub segment: usize,
    pub sums: BlockMut<'a>,
}

impl Job<'_> {
    /// Gives `body` as many whole tiles as there are, and leaves the rows after them.
    #[inline(always)]
    pub(crate) fn take_tiles<const MR: usize>(&mut self, mut body: impl FnMut(&mut Tile<MR>)) {
        let Self { input, cell_bytes, steps, weights, filter_terms, window_terms, segment, .. } =
            *self;
        let (live, depth) = (self.live.clone(), self.depth.clone());
        let (&[first, ..], &[.., last]) = (self.windows, self.windows) else { return };
        assert!(last.saturating_mul(cell_bytes).saturating_add(steps.reach) <= input.len());
        // With the ends swapped, these are the steps that are live for every window.
        let always_live = steps.within(&live, last * cell_bytes, first * cell_bytes);
        let skips_nothing = always_live.len() == steps.offsets.len();

        let tiles;
        (tiles, self.windows) = self.windows.as_chunks::<MR>();
        let mut sums = self.sums.split_off_rows(tiles.len() * MR);
        let mut upcoming = self.upcoming.as_ptr().cast();
        let upcoming_step = size_of_val(self.upcoming) / depth.len().max(1);
        for windows in tiles {
            let mut inputs = [input.as_ptr(); MR];
            for (input, &window) in inputs.iter_mut().zip(windows) {
                *input = input.wrapping_add(window.min(last) * cell_bytes);
            }
            let mut left = depth.clone();
            if !skips_nothing {
                let live =
                    steps.within(&live, windows[0] * cell_bytes, windows[MR - 1] * cell_bytes);
                left.start = left.start.max(live.start);
                left.end = left.end.min(live.end).max(left.start);
            }
            let mut tile = Tile {
                inputs,
                steps,
                left,
                weights,
                is_first: depth.start == 0,
                filter_terms,
                windows,
                window_terms,
                segment,
                upcoming,
                upcoming_step,
                rows: self.rows,
                sums: sums.split_off_rows(MR),
            };
            body(&mut tile);
            upcoming = tile.upcoming;
        }
    }
}

/// `MR` rows of a [`Job`].
pub(crate) struct Tile<'a, const MR: usize> {
    /// Each can be read as far as the steps reach.
    inputs: [*const u8; MR],
    steps: &'a Steps,
    left: Range<usize>,
    weights: &'a [Line],
    upcoming: *const u8,
    /// The upcoming bytes for each of the job's steps.
    upcoming_step: usize,
    rows: usize,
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

    /// Like [`Self::for_each_step`], for a step that has time to fetch two lines. A job of few rows then
    /// still fetches all the upcoming weights, and does not wait for memory when it comes to them.
    #[inline(always)]
    pub(crate) fn for_each_long_step<T: Target, I: Pod, const LINES: usize>(
        &mut self,
        _: T,
        step: impl FnMut([&'a I; MR], &'a [Line; LINES]),
    ) {
        self.walk::<T, I, LINES, true>(usize::MAX, step);
    }

    /// Like [`Self::for_each_step`], for steps of so many bytes of input and decoded lines of each of `N`
    /// strips. `step` also gets the float sums, which it may keep in registers if it `has_room`. The tile
    /// first asks for its share of the upcoming codes.
    #[inline(always)]
    pub(crate) fn for_each_decoded_step<T: Target, const N: usize>(
        &mut self,
        target: T,
        [input_bytes, lines]: [usize; 2],
        has_room: bool,
        mut step: impl FnMut([&'a [u8]; MR], &'a [[Line; N]], &mut FloatSums<T, MR, N>),
    ) {
        const MAX_FETCHED: usize = 32 * size_of::<Line>();

        assert!(input_bytes <= self.steps.input_bytes);
        let Self { inputs, steps, weights, upcoming, is_first, .. } = *self;
        let taken = std::mem::take(&mut self.left);
        let share = (self.upcoming_step * taken.len() * MR / self.rows).min(MAX_FETCHED);
        (0..share)
            .step_by(size_of::<Line>())
            .for_each(|at| prefetch_far(upcoming.wrapping_add(at)));
        self.upcoming = upcoming.wrapping_add(share);

        let mut rows = self.stored::<N>();
        let stored = std::array::from_fn(|_| rows.next().expect("a tile has MR rows"));
        let mut sums = FloatSums { target, stored, held: [[target.zero(); N]; MR], has_room };
        if is_first && !has_room {
            sums.stored.iter_mut().for_each(|sums| **sums = [[0; 64]; N]);
        } else if !is_first && has_room {
            unrolled!(row in 0..MR => { sums.held[row] = target.load_each(sums.stored[row]) });
        }
        let weights = weights.as_chunks().0[..taken.len() * lines].chunks_exact(lines);
        for (&offset, weights) in steps.offsets[taken].iter().zip(weights) {
            // SAFETY: as in `walk`.
            let read = |input: *const u8| unsafe {
                std::slice::from_raw_parts(input.add(offset), input_bytes)
            };
            step(inputs.map(read), weights, &mut sums);
        }
        if has_room {
            unrolled!(row in 0..MR => {
                unrolled!(strip in 0..N => { sums.stored[row][strip] = sums.held[row][strip].cast() });
            });
        }
    }

    /// Like [`Self::for_each_step`], for at most `count` steps.
    #[inline(always)]
    pub(crate) fn take_steps<T: Target, I: Pod, const LINES: usize>(
        &mut self,
        _: T,
        count: usize,
        step: impl FnMut([&'a I; MR], &'a [Line; LINES]),
    ) {
        self.walk::<T, I, LINES, false>(count, step);
    }

    #[inline(always)]
    fn walk<T: Target, I: Pod, const LINES: usize, const IS_LONG: bool>(
        &mut self,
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
            // SAFETY: `Steps::set` put `reach` at least `input_bytes` past every offset,
            // `take_tiles` checked that the input goes that far from the last window, and started no
            // row after it.
            // `I` takes any bytes at any address.
            inputs.map(|input| unsafe { &*input.add(offset).cast::<I>() })
        };
        // Codes are far shorter than their weights. Fetching past their end may reach pages that are
        // not mapped, where each request walks the page tables again, at up to twice the layer's time.
        let step_pace = if IS_LONG {
            (self.upcoming_step.min(LINES * size_of::<Line>()) * MR) as u32 / self.rows as u32
        } else {
            0
        };
        let mut fetch = |weights: &[[Line; LINES]]| {
            if MR == 1 {
                // A lone row takes each line once, so it asks for its own.
                for line in weights.as_flattened() {
                    prefetch_far(line.0.as_ptr().wrapping_add(T::Vector::STREAM_AHEAD));
                }
            } else if IS_LONG {
                let pace = (weights.len() * step_pace as usize).min(2 * size_of::<Line>());
                prefetch_far(self.upcoming);
                prefetch_far(self.upcoming.wrapping_add(pace / 2));
                self.upcoming = self.upcoming.wrapping_add(pace);
            } else {
                // At this pace, a chunk's tiles fetch as much as each of them reads.
                prefetch_far(self.upcoming);
                let pace = (size_of_val(weights) * MR).div_ceil(CHUNK);
                self.upcoming = self.upcoming.wrapping_add(pace);
            }
        };
        if const { T::Vector::UNROLLS && MR > 2 && LINES < 6 } {
            let (turns, other_turns);
            ((turns, offsets), (other_turns, weights)) = (offsets.as_chunks(), weights.as_chunks());
            for (&[a, b, c, d], turn @ [e, f, g, h]) in turns.iter().zip(other_turns) {
                fetch(turn);
                step(read(a), e);
                step(read(b), f);
                step(read(c), g);
                step(read(d), h);
            }
        }
        for (&offset, weights) in offsets.iter().zip(weights) {
            fetch(std::slice::from_ref(weights));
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
    pub(crate) fn store<V: Vector, const N: usize>(&mut self, sums: [[V; N]; MR]) {
        for (sums, stored) in sums.into_iter().zip(self.stored::<N>()) {
            for (sums, stored) in sums.into_iter().zip(stored) {
                *stored = sums.cast();
            }
        }
    }

    /// Adds `sums(row, index)` to each of the `N` vectors of integer sums that each row has so far.
    #[inline(always)]
    pub(crate) fn add<T: Target, const N: usize>(
        &mut self,
        target: T,
        sums: impl Fn(usize, usize) -> T::Vector,
    ) {
        self.add_terms::<T, N, false>(target, sums);
    }

    /// Like [`Self::add`], for a kernel that gives cells a term.
    #[inline(always)]
    pub(crate) fn add_with_window_terms<T: Target, const N: usize>(
        &mut self,
        target: T,
        sums: impl Fn(usize, usize) -> T::Vector,
    ) {
        self.add_terms::<T, N, true>(target, sums);
    }

    #[inline(always)]
    fn add_terms<T: Target, const N: usize, const HAS_WINDOW_TERMS: bool>(
        &mut self,
        target: T,
        sums: impl Fn(usize, usize) -> T::Vector,
    ) {
        let Self { windows, window_terms, .. } = *self;
        let is_first = std::mem::take(&mut self.is_first);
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

/// A tile's sums in floats, either held in registers or left where they are stored.
pub(crate) struct FloatSums<'a, T: Target, const MR: usize, const N: usize> {
    target: T,
    stored: [&'a mut [[u8; 64]; N]; MR],
    held: [[T::Vector; N]; MR],
    has_room: bool,
}

impl<T: Target, const MR: usize, const N: usize> FloatSums<'_, T, MR, N> {
    #[inline(always)]
    pub(crate) fn get(&self, row: usize, strip: usize) -> T::Vector {
        if self.has_room {
            self.held[row][strip]
        } else {
            self.target.load(&self.stored[row][strip])
        }
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, row: usize, strip: usize, sums: T::Vector) {
        match self.has_room {
            true => self.held[row][strip] = sums,
            false => self.stored[row][strip] = sums.cast(),
        }
    }
}
