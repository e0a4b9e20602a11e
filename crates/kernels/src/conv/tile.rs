//! The loop that all methods share: a few pixels against one block of filters.

use fearless_simd::{dispatch, f32x16, i32x16, prelude::*, u8x64};
use fearless_simd_macros::simd;

use super::filters::Filters;
use super::schedule::{Run, Schedule};
use super::{Line, Sums};
use crate::Isa;
use crate::stage::LANES;

/// The arithmetic of one method. Sums start narrow, in registers, and are widened in bursts.
pub(super) trait Arithmetic: Copy {
    /// The staged bytes that a step reads for one pixel.
    type Input: bytemuck::Pod;
    /// The sums of a block of filters over several bursts.
    type Wide<S: Simd>: Copy;
    /// The filters in a line of weights.
    const BLOCK: usize;
    /// Whether a pass has several bursts. If not, the narrow sums are widened once, at its end.
    const WIDENS_OFTEN: bool;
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
    fn window_term(self, _window_sums: &[i32], _corner: usize) -> i32 {
        0
    }
}

/// A chunk of pixels against a panel of filters.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub staged: &'a [u8],
    pub window_sums: &'a [i32],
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
    staged: &'a [u8],
    window_sums: &'a [i32],
    pixel_bytes: usize,
    window_bytes: usize,
    runs: &'a [Run],
    lines: &'a [Line],
    /// What the sums start from, in the first pass. Later ones add to what is stored.
    offsets: Option<&'a [i32]>,
    is_last: bool,
    /// The place of the block's first filter in the panel.
    column: usize,
}

/// Leaves the job's sums, as floats, in the first rows of `sums`.
pub(super) fn accumulate<A: Arithmetic>(isa: Isa, arithmetic: A, job: Job, sums: &mut [Sums]) {
    let Job { staged, window_sums, schedule, filters, .. } = job;
    let group_filters = filters.shape.filters / filters.shape.groups;
    let blocks = group_filters.div_ceil(A::BLOCK);
    let block_steps = filters.lines.len() / (blocks * filters.shape.groups);
    for column in (0..job.filter_count).step_by(A::BLOCK) {
        let filter = job.first_filter + column;
        let mut lines = &filters.lines[(job.group * blocks + filter / A::BLOCK) * block_steps..];
        let mut offsets = Some(&filters.offsets[job.group * group_filters + filter..]);
        let mut passes = schedule.runs.split_inclusive(|run| run.ends_pass).peekable();
        while let Some(runs) = passes.next() {
            let pass = Pass {
                staged,
                window_sums,
                pixel_bytes: filters.staged_pixel_bytes(),
                window_bytes: schedule.window_bytes,
                runs,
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
        let mut wide = [A::zero(simd); P];
        multiply::<S, A, P>(simd, pass, corners, &mut wide);
        for pixel in 0..P {
            let window_term = arithmetic.window_term(pass.window_sums, corners[pixel]);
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
    wide: &mut [A::Wide<S>; P],
) {
    // The windows have one length, so one bounds check serves them all.
    let mut windows: [&[u8]; P] = [&[]; P];
    for pixel in 0..P {
        windows[pixel] = &pass.staged[corners[pixel] * pass.pixel_bytes..][..pass.window_bytes];
    }
    let zeros = [u8x64::splat(simd, 0); P];
    let (mut narrow, mut lines) = (zeros, pass.lines);
    for run in pass.runs {
        let weights;
        (weights, lines) = lines.split_at(run.steps);
        let mut inputs: [&[A::Input]; P] = [&[]; P];
        for pixel in 0..P {
            let bytes = &windows[pixel][run.offset..][..weights.len() * size_of::<A::Input>()];
            inputs[pixel] = &bytemuck::cast_slice(bytes)[..weights.len()];
        }
        for step in 0..weights.len() {
            let line = u8x64::load_array_ref(simd, &weights[step].0);
            for pixel in 0..P {
                narrow[pixel] = A::step(narrow[pixel], &inputs[pixel][step], line);
            }
        }
        if A::WIDENS_OFTEN && run.ends_burst {
            for pixel in 0..P {
                wide[pixel] = A::widen(wide[pixel], narrow[pixel]);
            }
            narrow = zeros;
            // The wide sums belong in memory. Left to itself, the compiler spills each of them twice.
            std::hint::black_box(&mut *wide);
        }
    }
    if !A::WIDENS_OFTEN {
        for pixel in 0..P {
            wide[pixel] = A::widen(wide[pixel], narrow[pixel]);
        }
    }
}
