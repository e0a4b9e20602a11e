//! The loop that all methods share: a few pixels against one block of filters.

use fearless_simd::{dispatch, f32x16, i32x16, prelude::*, u8x64};
use fearless_simd_macros::simd;

use super::band::Band;
use super::filters::Filters;
use super::{Line, Sums};
use crate::stage::LANES;
use crate::{Axis, Isa};

/// The arithmetic of one method. Sums start narrow, in registers, and are widened in bursts.
pub(super) trait Arithmetic: Copy {
    /// The staged bytes that a step reads for one pixel.
    type Input: bytemuck::Pod;
    /// The sums of a block of filters over several bursts.
    type Wide<S: Simd>: Copy;
    /// The filters in a line of weights.
    const BLOCK: usize;
    /// Whether the narrow sums are final, and are the bits of floats or of integers.
    const NEVER_WIDENS: bool;
    /// Whether the sums are the bits of floats.
    const IS_FLOAT: bool = false;

    fn zero<S: Simd>(simd: S) -> Self::Wide<S>;

    /// Adds one step's products to the narrow sums.
    fn step<S: Simd>(narrow: u8x64<S>, input: &Self::Input, weights: u8x64<S>) -> u8x64<S>;

    fn widen<S: Simd>(wide: Self::Wide<S>, narrow: u8x64<S>) -> Self::Wide<S>;

    /// The sums of the block's `index`-th vector of filters.
    fn sums<S: Simd>(self, wide: Self::Wide<S>, index: usize) -> i32x16<S>;

    /// What every filter's sum gains from the window whose first tap is at `corner`.
    #[inline(always)]
    fn window_term(self, _band: &Band, _corner: usize) -> i32 {
        0
    }
}

/// Where a window's weights meet the band.
#[derive(Default)]
pub(super) struct Schedule {
    /// Each tap's distance from the first, in staged pixels.
    pub taps: Vec<usize>,
    runs: Vec<Run>,
    runs_in_pass: usize,
    burst: usize,
}

/// Steps whose inputs are contiguous.
#[derive(Clone, Copy)]
struct Run {
    /// The distance from the window's corner to the run's first pixel, in bytes.
    offset: usize,
    /// The steps of that pixel and the next ones that belong to earlier runs.
    skipped: usize,
    steps: usize,
}

impl Schedule {
    pub(super) fn plan(&mut self, [height, width]: [Axis; 2], filters: &Filters) {
        self.taps.clear();
        for row in 0..height.kernel {
            let start = row * height.dilation * width.span(width.output);
            self.taps.extend((0..width.kernel).map(|column| start + column * width.dilation));
        }

        let steps = filters.run_steps().max(1);
        let longest = steps.min(filters.pass);
        self.runs.clear();
        for tap in self.taps.iter().step_by(filters.shape.taps_in_run()) {
            let offset = tap * filters.staged_pixel_bytes();
            let piece = |skipped| Run {
                offset,
                skipped,
                steps: longest.min(filters.run_steps() - skipped),
            };
            self.runs.extend((0..steps).step_by(longest).map(piece));
        }
        self.runs_in_pass = filters.pass / longest;

        // Loops of one length are predicted best, so prefer a burst that divides the run.
        let limit = filters.burst.min(steps * self.taps.len());
        self.burst = match limit / steps {
            0 => (limit * 2 / 3 + 1..=limit)
                .rfind(|&burst| steps.is_multiple_of(burst))
                .unwrap_or(limit),
            runs => runs * steps,
        };
    }
}

/// A chunk of pixels against a panel of filters.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub band: &'a Band,
    pub schedule: &'a Schedule,
    pub filters: &'a Filters,
    pub group: usize,
    /// Counted within the group.
    pub first_filter: usize,
    pub filter_count: usize,
    pub corners: &'a [usize],
}

/// One block of filters over the runs that its wide sums can take.
struct Pass<'a> {
    band: &'a Band,
    pixel_bytes: usize,
    runs: &'a [Run],
    burst: usize,
    lines: &'a [Line],
    /// What the sums start from, in the first pass. Later ones add to what is stored.
    offsets: Option<&'a [i32]>,
    is_last: bool,
    /// The place of the block's first filter in the panel.
    column: usize,
}

/// Leaves the job's sums, as floats, in the first rows of `sums`.
pub(super) fn accumulate<A: Arithmetic>(isa: Isa, arithmetic: A, job: Job, sums: &mut [Sums]) {
    let Job { band, schedule, filters, .. } = job;
    let group_filters = filters.shape.filters / filters.shape.groups;
    let blocks = group_filters.div_ceil(A::BLOCK);
    let block_steps = filters.lines.len() / (blocks * filters.shape.groups);
    for column in (0..job.filter_count).step_by(A::BLOCK) {
        let filter = job.first_filter + column;
        let mut lines = &filters.lines[(job.group * blocks + filter / A::BLOCK) * block_steps..];
        let mut offsets = Some(&filters.offsets[job.group * group_filters + filter..]);
        let mut passes = schedule.runs.chunks(schedule.runs_in_pass).peekable();
        while let Some(runs) = passes.next() {
            let pass = Pass {
                band,
                pixel_bytes: filters.staged_pixel_bytes(),
                runs,
                burst: schedule.burst,
                lines,
                offsets: offsets.take(),
                is_last: passes.peek().is_none(),
                column,
            };
            dispatch!(isa.level, simd => cover(simd, arithmetic, &pass, job.corners, sums));
            lines = &lines[runs.iter().map(|run| run.steps).sum()..];
        }
    }
}

/// Covers the pixels with the tallest tiles whose sums fit in the registers, and then with shorter ones.
#[inline(always)]
fn cover<S: Simd, A: Arithmetic>(
    simd: S,
    arithmetic: A,
    pass: &Pass,
    corners: &[usize],
    sums: &mut [Sums],
) {
    let mut done = match S::u8s::LEN {
        64 => tiles::<S, A, 8>(simd, arithmetic, pass, corners, sums),
        32 => tiles::<S, A, 6>(simd, arithmetic, pass, corners, sums),
        _ if cfg!(target_arch = "aarch64") => {
            tiles::<S, A, 4>(simd, arithmetic, pass, corners, sums)
        }
        _ => 0,
    };
    done += tiles::<S, A, 2>(simd, arithmetic, pass, &corners[done..], &mut sums[done..]);
    tiles::<S, A, 1>(simd, arithmetic, pass, &corners[done..], &mut sums[done..]);
}

/// Computes as many whole tiles of `P` pixels as there are, and returns how many pixels that is.
#[simd]
fn tiles<S: Simd, A: Arithmetic, const P: usize>(
    simd: S,
    arithmetic: A,
    pass: &Pass,
    corners: &[usize],
    sums: &mut [Sums],
) -> usize {
    let (tiles, _) = corners.as_chunks::<P>();
    for (corners, sums) in tiles.iter().zip(sums.as_chunks_mut::<P>().0) {
        let wide = multiply::<S, A, P>(simd, pass, corners);
        for pixel in 0..P {
            let window_term = arithmetic.window_term(pass.band, corners[pixel]);
            let stored = sums[pixel].0[pass.column..][..A::BLOCK].as_chunks_mut::<LANES>().0;
            for (index, stored) in stored.iter_mut().enumerate() {
                let mut sum = arithmetic.sums(wide[pixel], index);
                if !A::IS_FLOAT {
                    sum += match pass.offsets {
                        Some(offsets) => {
                            i32x16::from_slice(simd, &offsets[..A::BLOCK][index * LANES..][..LANES])
                                + window_term
                        }
                        None => i32x16::load_array_ref(simd, stored),
                    };
                    if pass.is_last {
                        sum = sum.to_float::<f32x16<S>>().bitcast();
                    }
                }
                sum.store_array(stored);
            }
        }
    }
    tiles.len() * P
}

#[inline(always)]
fn multiply<S: Simd, A: Arithmetic, const P: usize>(
    simd: S,
    pass: &Pass,
    corners: &[usize; P],
) -> [A::Wide<S>; P] {
    let (staged, zero) = (pass.band.bytes(), u8x64::splat(simd, 0));
    let (mut wide, mut narrow) = ([A::zero(simd); P], [zero; P]);
    let (mut lines, mut room) = (pass.lines, pass.burst);
    for run in pass.runs {
        let weights;
        (weights, lines) = lines.split_at(run.steps);
        let mut inputs: [&[A::Input]; P] = [&[]; P];
        for pixel in 0..P {
            let start = corners[pixel] * pass.pixel_bytes
                + run.offset
                + run.skipped * size_of::<A::Input>();
            let bytes = &staged[start..][..run.steps * size_of::<A::Input>()];
            inputs[pixel] = &bytemuck::cast_slice(bytes)[..weights.len()];
        }
        let mut done = 0;
        while done < weights.len() {
            if !A::NEVER_WIDENS && room == 0 {
                for pixel in 0..P {
                    wide[pixel] = A::widen(wide[pixel], narrow[pixel]);
                }
                (narrow, room) = ([zero; P], pass.burst);
            }
            let end = if A::NEVER_WIDENS { weights.len() } else { weights.len().min(done + room) };
            for step in done..end {
                let line = u8x64::load_array_ref(simd, &weights[step].0);
                for pixel in 0..P {
                    narrow[pixel] = A::step(narrow[pixel], &inputs[pixel][step], line);
                }
            }
            room = room.wrapping_sub(end - done);
            done = end;
        }
    }
    for pixel in 0..P {
        wide[pixel] = A::widen(wide[pixel], narrow[pixel]);
    }
    wide
}
