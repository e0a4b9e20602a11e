//! The loop that all methods share: a few pixels against one block of filters.

use std::ops::Range;

use fearless_simd::{dispatch, f32x16, i32x16, prelude::*, u8x64};
use fearless_simd_macros::simd;

use super::arithmetic::Arithmetic;
use super::filters::Filters;
use super::schedule::{Run, Schedule, UNROLL};
use super::{Line, Sums};
use crate::Isa;
use crate::stage::LANES;

/// A chunk of pixels against a panel of filters.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub staged: &'a [u8],
    /// The staged bytes outside this range add nothing to any sum.
    pub live: &'a Range<usize>,
    pub window_terms: &'a [i32],
    pub schedule: &'a Schedule,
    pub filters: &'a Filters,
    pub group: usize,
    /// Counted within the group.
    pub first_filter: usize,
    pub filter_count: usize,
    pub corners: &'a [usize],
    /// Where in a pixel's sums the first filter's goes.
    pub first_lane: usize,
    /// Whether sums of integers are converted.
    pub gives_floats: bool,
}

/// One block of filters over the runs that its wide sums can take.
struct Pass<'a> {
    staged: &'a [u8],
    live: Range<usize>,
    window_terms: &'a [i32],
    pixel_bytes: usize,
    window_bytes: usize,
    runs: &'a [Run],
    lines: &'a [Line],
    /// What the sums start from, in the first pass. Later ones add to what is stored.
    offsets: &'a [i32],
    is_first: bool,
    gives_floats: bool,
    first_lane: usize,
}

/// Leaves the job's sums in the first rows of `sums`.
pub(super) fn accumulate<A: Arithmetic>(isa: Isa, arithmetic: A, job: Job, sums: &mut [Sums]) {
    let Job { staged, window_terms, schedule, filters, .. } = job;
    let group_filters = filters.shape.filters / filters.shape.groups;
    let blocks = group_filters.div_ceil(A::BLOCK);
    let block_steps = schedule.runs.last().map_or(0, |run| run.first_step + run.steps);
    for runs in schedule.runs.chunk_by(|_, next| !next.starts_pass) {
        let last = runs[runs.len() - 1];
        for block in 0..job.filter_count.div_ceil(A::BLOCK) {
            let filter = job.first_filter + block * A::BLOCK;
            let pass = Pass {
                staged,
                live: job.live.clone(),
                window_terms,
                pixel_bytes: filters.staged_pixel_bytes(),
                window_bytes: schedule.window_bytes,
                runs,
                lines: &filters.lines[(job.group * blocks + filter / A::BLOCK) * block_steps..],
                offsets: &filters.offsets[job.group * group_filters + filter..],
                is_first: !runs[0].starts_pass,
                gives_floats: job.gives_floats && last.first_step + last.steps == block_steps,
                first_lane: job.first_lane + block * A::BLOCK,
            };
            dispatch!(isa.level, simd => cover(simd, arithmetic, &pass, job.corners, sums));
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
    let mut done = 0;
    if const { !A::IS_FOR_ONE_PIXEL } {
        done = match S::u8s::LEN {
            64 => tiles::<S, A, 8>(simd, arithmetic, pass, corners, sums),
            32 => tiles::<S, A, 6>(simd, arithmetic, pass, corners, sums),
            _ if cfg!(target_arch = "aarch64") => {
                tiles::<S, A, 4>(simd, arithmetic, pass, corners, sums)
            }
            _ => 0,
        };
        done += tiles::<S, A, 2>(simd, arithmetic, pass, &corners[done..], &mut sums[done..]);
    }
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
        // The usual cases get code of their own, without branches.
        match [pass.is_first, pass.gives_floats] {
            [true, true] => store(simd, arithmetic, pass, [true, true], corners, &wide, sums),
            [true, false] => store(simd, arithmetic, pass, [true, false], corners, &wide, sums),
            flags => store(simd, arithmetic, pass, flags, corners, &wide, sums),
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
    let step_bytes = size_of::<A::Input>();
    // The windows have one length, so one bounds check serves them all.
    let mut windows: [&[u8]; P] = [&[]; P];
    for pixel in 0..P {
        windows[pixel] = &pass.staged[corners[pixel] * pass.pixel_bytes..][..pass.window_bytes];
    }
    let zeros = [u8x64::splat(simd, 0); P];
    let mut narrow = zeros;
    let mut runs = live_runs(pass, [corners[0], corners[P - 1]], step_bytes);
    while let Some(run) = runs.split_off_first() {
        let lines = &pass.lines[run.first_step..][..run.steps];
        let mut inputs: [&[A::Input]; P] = [&[]; P];
        for pixel in 0..P {
            let bytes = &windows[pixel][run.offset..][..lines.len() * step_bytes];
            inputs[pixel] = &bytemuck::cast_slice(bytes)[..lines.len()];
        }
        // Unrolling has been timed, and kept from spilling, only with AVX2.
        let done = match S::u8s::LEN {
            32 => take_steps::<S, A, P, UNROLL>(simd, &mut narrow, &inputs, lines, 0),
            _ => 0,
        };
        take_steps::<S, A, P, 1>(simd, &mut narrow, &inputs, lines, done);
        if A::WIDENS_OFTEN && runs.first().is_none_or(|next| next.starts_burst) {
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

/// The runs that do not lie wholly in the padding above or below the image, for any window from the
/// `first` corner to the `last`.
#[inline(always)]
fn live_runs<'a>(pass: &Pass<'a>, [first, last]: [usize; 2], step_bytes: usize) -> &'a [Run] {
    let mut runs = pass.runs;
    while let [run, rest @ ..] = runs
        && last * pass.pixel_bytes + run.offset + run.steps * step_bytes <= pass.live.start
    {
        runs = rest;
    }
    while let [rest @ .., run] = runs
        && first * pass.pixel_bytes + run.offset >= pass.live.end
    {
        runs = rest;
    }
    runs
}

/// Takes `N` steps in a turn, from `first_turn` on, and returns how many steps are then done.
#[inline(always)]
fn take_steps<S: Simd, A: Arithmetic, const P: usize, const N: usize>(
    simd: S,
    narrow: &mut [u8x64<S>; P],
    inputs: &[&[A::Input]; P],
    lines: &[Line],
    first_turn: usize,
) -> usize {
    let (turns, _) = lines.as_chunks::<N>();
    #[expect(clippy::needless_range_loop, reason = "one index needs no bounds checks")]
    for turn in first_turn..turns.len() {
        for (step, line) in turns[turn].iter().enumerate() {
            let weights = u8x64::load_array_ref(simd, &line.0);
            for pixel in 0..P {
                let input = &inputs[pixel].as_chunks::<N>().0[turn][step];
                narrow[pixel] = A::step(narrow[pixel], input, weights);
            }
        }
    }
    turns.len() * N
}

#[inline(always)]
fn store<S: Simd, A: Arithmetic, const P: usize>(
    simd: S,
    arithmetic: A,
    pass: &Pass,
    [is_first, gives_floats]: [bool; 2],
    corners: &[usize; P],
    wide: &[A::Wide<S>; P],
    sums: &mut [Sums; P],
) {
    let offsets = pass.offsets[..A::BLOCK].as_chunks::<LANES>().0;
    for pixel in 0..P {
        let window_term = if A::HAS_WINDOW_TERM { pass.window_terms[corners[pixel]] } else { 0 };
        let stored = &mut sums[pixel].0[pass.first_lane..][..A::BLOCK];
        for (index, stored) in stored.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            let mut sum = arithmetic.sums(wide[pixel], index);
            if !A::IS_FLOAT {
                sum += match is_first {
                    true => i32x16::load_array_ref(simd, &offsets[index]) + window_term,
                    false => i32x16::load_array_ref(simd, stored),
                };
                if gives_floats {
                    sum = sum.to_float::<f32x16<S>>().bitcast();
                }
            }
            sum.store_array(stored);
        }
    }
}
