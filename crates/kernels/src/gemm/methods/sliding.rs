//! Depthwise layers on the CPU's dot product.
//!
//! Each lane holds one channel of a column of three pixels, so one instruction does three taps.
//! Making a column costs more than that, but the next window needs most of the same ones. So this
//! kernel has no tile of independent rows: it slides along them, and keeps the columns in registers.
//! A taller filter takes a pass for every three of its rows.

use std::sync::Arc;

use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{AnyKernel, Cost, Cycles, Entry, Method, PackedInput, cycles};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::Problem;
use crate::gemm::tile::Job;
use crate::simd::{Dot, LANES, Line, Vector};

/// The pixels in a column.
const ROWS: usize = 3;

/// For filters that are `WIDTH` taps wide, and `NR` vectors of channels at a time.
pub(crate) const fn sliding<T: Dot, const WIDTH: usize, const NR: usize>() -> Entry {
    Entry {
        runs_on: |isa| T::new(isa).is_some(),
        new: |isa, problem| Some(Arc::new(Sliding::<T, WIDTH, NR>::new(T::new(isa)?, problem)?)),
    }
}

#[derive(Debug)]
struct Sliding<T, const WIDTH: usize, const NR: usize> {
    target: T,
    layout: Layout,
}

impl<T: Dot, const WIDTH: usize, const NR: usize> Sliding<T, WIDTH, NR> {
    fn new(target: T, problem: &Problem) -> Option<Self> {
        const { assert!(NR * LANES <= size_of::<Line>()) };
        let ((input, _), shape) = (problem.operands.bytes()?, problem.shape);
        let encoding =
            if T::IS_SIGNED { Encoding::signed(input) } else { Encoding::unsigned(input) };
        let step = Step { filters: NR * LANES, channels: 1, input_bytes: NR * LANES, lines: 1 };
        let layout = Layout::new(problem, InputForm::Depthwise, step, Some(encoding?));
        (shape.is_depthwise() && shape.kernel[1] == WIDTH && !shape.is_dilated)
            .then_some(Self { target, layout: layout.no_deeper_than(ROWS * WIDTH) })
    }

    #[inline(always)]
    fn zip(&self, rows: [&[[u8; LANES]; NR]; ROWS]) -> [T::Vector; NR] {
        let mut column = [self.target.zero(); NR];
        for (index, vector) in column.iter_mut().enumerate() {
            *vector = self.target.zip_rows([&rows[0][index], &rows[1][index], &rows[2][index]]);
        }
        column
    }

    /// The weights of a pass, by column. Rows that it lacks are zeros.
    #[inline(always)]
    fn weights(&self, taps: &[Line]) -> [[T::Vector; NR]; WIDTH] {
        let mut columns = [[self.target.zero(); NR]; WIDTH];
        for (column, weights) in columns.iter_mut().enumerate() {
            let tap = |row: usize| taps.get(row * WIDTH + column).unwrap_or(&Line([0; 64]));
            *weights = self.zip([vectors(&tap(0).0), vectors(&tap(1).0), vectors(&tap(2).0)]);
        }
        columns
    }

    #[inline(always)]
    fn slide(&self, mut job: Job) {
        let (target, pixel_bytes) = (self.target, self.layout.shape.groups);
        let weights = self.weights(&job.weights[job.depth.clone()]);
        let starts: [_; NR] =
            target.load_each(job.filter_terms.first_chunk().expect("the panel has NR vectors"));
        // A row that the pass lacks may be any other, since its weights are zeros.
        let offsets = &job.steps.offsets()[job.depth.clone()];
        let row = |row: usize| &job.input[*offsets.get(row * WIDTH).unwrap_or(&offsets[0])..];
        let len = row(0).len().min(row(1).len()).min(row(2).len());
        let (top, middle, bottom) = (&row(0)[..len], &row(1)[..len], &row(2)[..len]);

        let is_first = job.depth.start == 0;
        let mut columns = [[target.zero(); NR]; WIDTH];
        let mut windows =
            job.windows.iter().zip(job.sums.iter_mut(NR * size_of::<Line>())).peekable();
        // Computes a window, whose last `$new` columns are not yet in `columns`. Gives its position.
        macro_rules! take {
            ($window:expr, $new:expr) => {{
                let (&window, stored) = $window;
                for index in 0..WIDTH {
                    let at = window + index * pixel_bytes;
                    columns[index] = match columns.get(index + $new) {
                        Some(&kept) => kept,
                        None => self.zip([
                            vectors(&top[at..]),
                            vectors(&middle[at..]),
                            vectors(&bottom[at..]),
                        ]),
                    };
                }
                let stored: &mut [[u8; 64]; NR] = bytemuck::from_bytes_mut(stored);
                let starts = if is_first { starts } else { target.load_each(stored) };
                *stored = self.sum(starts, &columns, &weights);
                window
            }};
        }
        while let Some(first) = windows.next() {
            let mut last = take!(first, WIDTH);
            // Takes the next window, if it is so many pixels on.
            macro_rules! slide {
                ($pixels:expr) => {
                    match windows.next_if(|&(&next, _)| next == last + $pixels * pixel_bytes) {
                        Some(next) => {
                            last = take!(next, $pixels);
                            true
                        }
                        None => false,
                    }
                };
            }
            // After three turns, three columns are back in their registers without being moved.
            while slide!(1) && slide!(1) && slide!(1) {}
            while slide!(2) {}
        }
    }

    #[inline(always)]
    fn sum(
        &self,
        mut sums: [T::Vector; NR],
        columns: &[[T::Vector; NR]; WIDTH],
        weights: &[[T::Vector; NR]; WIDTH],
    ) -> [[u8; 64]; NR] {
        let mut out = [[0; 64]; NR];
        for index in 0..NR {
            for (inputs, weights) in columns.iter().zip(weights) {
                sums[index] = self.target.dot(sums[index], inputs[index], weights[index]);
            }
            out[index] = sums[index].cast();
        }
        out
    }
}

#[inline(always)]
fn vectors<const NR: usize>(bytes: &[u8]) -> &[[u8; LANES]; NR] {
    bytemuck::from_bytes(&bytes[..NR * LANES])
}

impl<T: Dot, const WIDTH: usize, const NR: usize> AnyKernel for Sliding<T, WIDTH, NR> {
    fn name(&self) -> String {
        format!("depthwise-dot{WIDTH} 1x{} {}", NR * LANES, T::NAME)
    }

    fn method(&self) -> Method {
        Method::Depthwise
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cycles(&self) -> Cycles {
        /// The operations that make a column.
        const ZIP: f32 = 4.0;

        let columns = self.layout.shape.stride[1].min(WIDTH) as f32;
        let finish = NR as f32 * (T::OPS * WIDTH as f32 + ZIP * columns);
        cycles(self.layout, Cost { finish, ..Cost::default() }, usize::MAX, T::Vector::CYCLES)
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        self.layout.pack_bytes::<1>(weights)
    }

    fn pack_input(&self, _: &[u8], _: usize, _: &mut PackedInput) {}

    fn multiply(&self, job: Job) {
        self.target.vectorize(
            #[inline(always)]
            || self.slide(job),
        );
    }
}
