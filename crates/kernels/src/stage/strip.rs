//! The output stage's loops, each over one vector of channels with its numbers in registers.

use fearless_simd::{f32x16, i32x16, prelude::*, u8x16};
use fearless_simd_macros::simd;

use super::staircase::Ramp;
use super::{LANES, OutputStage, Staircase, between};
use crate::Activations;
use crate::strided::{rows, rows_mut};

/// One vector of channels, for consecutive pixels. Each slice starts at the first of both.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    pub first_channel: usize,
    pub pixels: usize,
    pub sums: &'a [f32],
    pub sums_stride: usize,
    pub residual: Option<Activations<'a>>,
    /// The distance between pixels in the residual and in the output.
    pub stride: usize,
    /// Whether the sums and the residual come from integers, and so are not NaN.
    pub are_whole: bool,
}

impl<'a> Strip<'a> {
    /// Each pixel's sums, and its place in `out`.
    #[inline(always)]
    fn pixels<'b, T>(
        &self,
        out: &'b mut [T],
    ) -> impl Iterator<Item = (&'a [f32; LANES], &'b mut [T; LANES])> {
        rows(self.sums, self.sums_stride, self.pixels).zip(rows_mut(out, self.stride, self.pixels))
    }
}

#[simd]
pub(super) fn clamp<S: Simd>(
    simd: S,
    stage: &OutputStage,
    strip: &Strip,
    [low, high]: [f32; 2],
    out: &mut [f32],
) {
    let (low, high) = (f32x16::splat(simd, low), f32x16::splat(simd, high));
    map_strip(
        simd,
        stage,
        strip,
        out,
        #[inline(always)]
        |v| between(v, low, high).to_array(),
    );
}

/// Returns whether there was a NaN.
#[simd]
pub(super) fn quantize<S: Simd>(
    simd: S,
    stage: &OutputStage,
    strip: &Strip,
    stairs: &Staircase,
    out: &mut [u8],
) -> bool {
    if let Strip { are_whole: true, residual: None, .. } = strip
        && let Some(line) = stage.shortcut(stairs).line(simd, strip.first_channel)
    {
        for (sums, out) in strip.pixels(out) {
            *out = narrow(line.level(f32x16::load_array_ref(simd, sums)));
        }
        return false;
    }
    let mut saw_nan = false;
    match stairs.few(simd, strip.first_channel) {
        Some(few) if strip.are_whole => map_strip(
            simd,
            stage,
            strip,
            out,
            #[inline(always)]
            |v| narrow(few.level(v)),
        ),
        Some(few) => {
            let mut nans = i32x16::splat(simd, 0);
            map_strip(
                simd,
                stage,
                strip,
                out,
                #[inline(always)]
                |v| {
                    nans |= v.simd_ne(v).to_vector();
                    narrow(few.level(v))
                },
            );
            saw_nan = nans.simd_ne(0).any_true();
        }
        None => {
            let ramp = stairs.ramp(simd, strip.first_channel);
            if quantize_at_once(simd, stage, strip, &ramp, out) {
                return false;
            }
            map_strip(
                simd,
                stage,
                strip,
                out,
                #[inline(always)]
                |v| match ramp.estimate(v) {
                    (level, distance) if ramp.is_sure(distance) => narrow(level),
                    _ => {
                        saw_nan |= v.simd_ne(v).any_true();
                        narrow(stairs.count(simd, strip.first_channel, v))
                    }
                },
            );
        }
    }
    saw_nan
}

/// Estimates a whole strip's levels straight from its sums, and tells whether all of them are sure.
#[inline(always)]
fn quantize_at_once<S: Simd>(
    simd: S,
    stage: &OutputStage,
    strip: &Strip,
    ramp: &Ramp<S>,
    out: &mut [u8],
) -> bool {
    let Strip { first_channel, residual: None, .. } = *strip else { return false };
    let Some(ramp) =
        ramp.before(stage.scale.load(simd, first_channel), stage.bias.load(simd, first_channel))
    else {
        return false;
    };
    // Distances are not negative, so their bits are ordered as they are, with NaN on top.
    let mut farthest = i32x16::splat(simd, 0);
    for (sums, out) in strip.pixels(out) {
        let (level, distance) = ramp.estimate(f32x16::load_array_ref(simd, sums));
        farthest = farthest.max(distance.bitcast::<i32x16<S>>());
        *out = narrow(level);
    }
    ramp.is_sure(farthest.bitcast())
}

/// Stores `activate(v)` for each pixel of a strip.
#[inline(always)]
fn map_strip<S: Simd, T: Copy>(
    simd: S,
    stage: &OutputStage,
    strip: &Strip,
    out: &mut [T],
    mut activate: impl FnMut(f32x16<S>) -> [T; LANES],
) {
    let Strip { first_channel, pixels, stride, .. } = *strip;
    let (scale, bias) =
        (stage.scale.load(simd, first_channel), stage.bias.load(simd, first_channel));
    let residual_scale = stage.residual_scale.load(simd, first_channel);
    match strip.residual {
        None => {
            for (sums, out) in strip.pixels(out) {
                *out = activate(f32x16::load_array_ref(simd, sums) * scale + bias);
            }
        }
        Some(Activations::Floats(values)) => {
            for ((sums, out), values) in strip.pixels(out).zip(rows(values, stride, pixels)) {
                let residual = f32x16::load_array_ref(simd, values) * residual_scale;
                *out = activate(f32x16::load_array_ref(simd, sums) * scale + bias + residual);
            }
        }
        Some(Activations::Levels(levels)) => {
            for ((sums, out), levels) in strip.pixels(out).zip(rows(levels, stride, pixels)) {
                let residual = widen(u8x16::load_array_ref(simd, levels)) * residual_scale;
                *out = activate(f32x16::load_array_ref(simd, sums) * scale + bias + residual);
            }
        }
    }
}

#[inline(always)]
fn widen<S: Simd>(levels: u8x16<S>) -> f32x16<S> {
    i32x16::load_array(levels.simd, levels.to_array().map(i32::from)).to_float()
}

#[inline(always)]
fn narrow<S: Simd>(levels: i32x16<S>) -> [u8; LANES] {
    let (low, high) = levels.split();
    let (low, high) = low.relaxed_narrow(high).cast_unsigned().split();
    low.relaxed_narrow(high).to_array()
}
