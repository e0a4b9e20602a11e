//! The output stage: what happens to a layer's sums on their way to memory.
//!
//! For a sum `s` of channel `c`, with `r` the matching element of an optional residual:
//!
//! ```text
//! v = s * scale[c] + bias[c] + r * residual_scale[c]
//! ```
//!
//! Then `v` is either clamped and stored as a float, or stored as its level on a [`Staircase`].
//! No product is fused with an addition, so every instruction set gives the same bits.

mod staircase;

use fearless_simd::{dispatch, f32x16, i32x16, prelude::*, u8x16};
use fearless_simd_macros::simd;

use self::staircase::Ramp;
pub use self::staircase::Staircase;
use crate::Isa;

/// Channels that are processed together.
pub(crate) const LANES: usize = 16;

/// Channels-last activations.
#[derive(Clone, Copy, Debug)]
pub enum Activations<'a> {
    /// Plain values.
    Floats(&'a [f32]),
    /// The numbers of a quantizer's levels, from 0.
    Levels(&'a [u8]),
}

/// Where an output stage writes. The kind must match its [`Activation`].
#[derive(Debug)]
pub enum ActivationsMut<'a> {
    /// For [`Activation::Clamp`].
    Floats(&'a mut [f32]),
    /// For [`Activation::Quantize`].
    Levels(&'a mut [u8]),
}

impl Activations<'_> {
    pub(crate) fn skip(self, count: usize) -> Self {
        match self {
            Self::Floats(values) => Self::Floats(&values[count..]),
            Self::Levels(values) => Self::Levels(&values[count..]),
        }
    }
}

impl ActivationsMut<'_> {
    fn skip(&mut self, count: usize) -> ActivationsMut<'_> {
        match self {
            Self::Floats(values) => ActivationsMut::Floats(&mut values[count..]),
            Self::Levels(values) => ActivationsMut::Levels(&mut values[count..]),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Floats(values) => values.len(),
            Self::Levels(values) => values.len(),
        }
    }
}

/// The last step of an output stage.
#[derive(Clone, Debug)]
pub enum Activation {
    /// Keeps a value between two bounds, and passes NaN on.
    Clamp(f32, f32),
    /// Replaces a value by its level. NaN gets level 0.
    Quantize(Staircase),
}

impl Activation {
    /// Changes nothing.
    pub const NONE: Self = Self::Clamp(f32::NEG_INFINITY, f32::INFINITY);
}

/// One number for each channel.
#[derive(Clone, Debug)]
pub(crate) struct PerChannel(Vec<f32>);

impl PerChannel {
    /// The spare values at the end let a whole vector be loaded from any channel.
    fn new(values: impl IntoIterator<Item = f32>, spare: f32) -> Self {
        Self(values.into_iter().chain([spare; LANES]).collect())
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, first: usize) -> f32x16<S> {
        f32x16::from_slice(simd, &self.0[first..first + LANES])
    }
}

/// Scales each channel's sums, adds a bias and any residual, and applies an [`Activation`].
#[derive(Clone, Debug)]
pub struct OutputStage {
    channels: usize,
    scale: PerChannel,
    bias: PerChannel,
    residual_scale: PerChannel,
    activation: Activation,
}

/// Some channels of consecutive pixels: a rectangle within a channels-last tensor.
#[derive(Clone, Copy)]
pub(crate) struct Patch<'a> {
    /// The patch's sums, from its first channel of its first pixel.
    pub sums: &'a [f32],
    /// The distance between pixels in `sums`.
    pub stride: usize,
    pub first_pixel: usize,
    pub pixels: usize,
    pub first_channel: usize,
    pub channels: usize,
    /// Whether the sums come from integers, and so are not NaN.
    pub are_numbers: bool,
}

impl Patch<'_> {
    /// Few enough pixels to stay in the cache while their channels are visited in turn, and a
    /// multiple of every tile's.
    pub(crate) const MAX_PIXELS: usize = 48;
}

impl OutputStage {
    /// Takes `[scale, bias, residual_scale]` for each channel.
    pub fn new(channels: &[[f32; 3]], activation: Activation) -> Self {
        let column = |index: usize| PerChannel::new(channels.iter().map(|terms| terms[index]), 0.0);
        let [scale, bias, residual_scale] = [0, 1, 2].map(column);
        Self { channels: channels.len(), scale, bias, residual_scale, activation }
    }

    /// Passes `values` through the stage, as if they were sums. They start at channel 0 and may
    /// end at any. Returns whether a NaN was given a level.
    pub fn apply(&self, isa: Isa, values: &[f32], mut out: ActivationsMut) -> bool {
        const PIXELS: usize = Patch::MAX_PIXELS;

        assert_eq!(values.len(), out.len());
        let stride = self.channels;
        let (whole, rest) = (values.len() / stride, values.len() % stride);
        let patches =
            (0..whole).step_by(PIXELS).map(|first| (first, PIXELS.min(whole - first), stride));
        let mut saw_nan = false;
        for (first_pixel, pixels, channels) in patches.chain([(whole, 1, rest)]) {
            let sums = &values[first_pixel * stride..];
            let patch = Patch {
                sums,
                stride,
                first_pixel,
                pixels,
                first_channel: 0,
                channels,
                are_numbers: false,
            };
            saw_nan |= self.finish(isa, patch, None, &mut out);
        }
        saw_nan
    }

    /// Writes one patch of `out`, whose shape `residual` has. Returns whether a NaN was given a level.
    pub(crate) fn finish(
        &self,
        isa: Isa,
        patch: Patch,
        residual: Option<Activations>,
        out: &mut ActivationsMut,
    ) -> bool {
        let mut saw_nan = false;
        for offset in (0..patch.channels).step_by(LANES) {
            let (first_channel, width) = (patch.first_channel + offset, patch.channels - offset);
            let at = patch.first_pixel * self.channels + first_channel;
            let strip = Strip {
                first_channel,
                pixels: patch.pixels,
                sums: &patch.sums[offset..],
                sums_stride: patch.stride,
                residual: residual.map(|residual| residual.skip(at)),
                stride: self.channels,
                are_numbers: patch.are_numbers && !matches!(residual, Some(Activations::Floats(_))),
            };
            saw_nan |= match width {
                LANES.. => self.finish_strip(isa, &strip, out.skip(at)),
                _ => self.finish_narrow_strip(isa, &strip, width, out.skip(at)),
            };
        }
        saw_nan
    }

    fn finish_strip(&self, isa: Isa, strip: &Strip, out: ActivationsMut) -> bool {
        match (&self.activation, out) {
            (&Activation::Clamp(low, high), ActivationsMut::Floats(out)) => {
                dispatch!(isa.level, simd => clamp(simd, self, strip, [low, high], out));
                false
            }
            (Activation::Quantize(stairs), ActivationsMut::Levels(out)) => {
                dispatch!(isa.level, simd => quantize(simd, self, strip, stairs, out))
            }
            _ => panic!("the output does not match the activation"),
        }
    }

    /// The last channels do not fill a vector, so they are worked on in buffers where they do.
    fn finish_narrow_strip(
        &self,
        isa: Isa,
        strip: &Strip,
        width: usize,
        out: ActivationsMut,
    ) -> bool {
        fn copy<T: Copy>(
            from: &[T],
            to: &mut [T],
            strides: [usize; 2],
            [pixels, width]: [usize; 2],
        ) {
            for pixel in 0..pixels {
                to[pixel * strides[1]..][..width]
                    .copy_from_slice(&from[pixel * strides[0]..][..width]);
            }
        }
        const LEN: usize = Patch::MAX_PIXELS * LANES;

        let (size, [gather, scatter]) =
            ([strip.pixels, width], [[strip.stride, LANES], [LANES, strip.stride]]);
        let (mut sums, mut floats, mut levels) = ([0.0; LEN], [0.0; LEN], [0; LEN]);
        copy(strip.sums, &mut sums, [strip.sums_stride, LANES], size);
        let residual = match strip.residual {
            None => None,
            Some(Activations::Floats(values)) => {
                copy(values, &mut floats, gather, size);
                Some(Activations::Floats(&floats))
            }
            Some(Activations::Levels(values)) => {
                copy(values, &mut levels, gather, size);
                Some(Activations::Levels(&levels))
            }
        };
        let whole = Strip { sums: &sums, sums_stride: LANES, residual, stride: LANES, ..*strip };
        let saw_nan;
        match out {
            ActivationsMut::Floats(out) => {
                let mut results = [0.0; LEN];
                saw_nan = self.finish_strip(isa, &whole, ActivationsMut::Floats(&mut results));
                copy(&results, out, scatter, size);
            }
            ActivationsMut::Levels(out) => {
                let mut results = [0; LEN];
                saw_nan = self.finish_strip(isa, &whole, ActivationsMut::Levels(&mut results));
                copy(&results, out, scatter, size);
            }
        }
        saw_nan
    }
}

/// One vector of channels, for consecutive pixels. Each slice starts at the first of both.
#[derive(Clone, Copy)]
struct Strip<'a> {
    first_channel: usize,
    pixels: usize,
    sums: &'a [f32],
    sums_stride: usize,
    residual: Option<Activations<'a>>,
    /// The distance between pixels in the residual and in the output.
    stride: usize,
    /// Whether nothing can be NaN.
    are_numbers: bool,
}

#[simd]
fn clamp<S: Simd>(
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
        |v| {
            let raised = v.simd_lt(low).select(low, v);
            raised.simd_gt(high).select(high, raised).to_array()
        },
    );
}

/// Returns whether there was a NaN.
#[simd]
fn quantize<S: Simd>(
    simd: S,
    stage: &OutputStage,
    strip: &Strip,
    stairs: &Staircase,
    out: &mut [u8],
) -> bool {
    let mut saw_nan = false;
    match stairs.few(simd, strip.first_channel) {
        Some(few) if strip.are_numbers => map_strip(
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
    let Strip { first_channel, pixels, sums, sums_stride, residual: None, stride, .. } = *strip
    else {
        return false;
    };
    let Some(ramp) =
        ramp.before(stage.scale.load(simd, first_channel), stage.bias.load(simd, first_channel))
    else {
        return false;
    };
    // Distances are not negative, so their bits are ordered as they are, with NaN on top.
    let mut farthest = i32x16::splat(simd, 0);
    for pixel in 0..pixels {
        let (level, distance) =
            ramp.estimate(f32x16::from_slice(simd, &sums[pixel * sums_stride..][..LANES]));
        farthest = farthest.max(distance.bitcast::<i32x16<S>>());
        out[pixel * stride..][..LANES].copy_from_slice(&narrow(level));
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
    let Strip { first_channel, pixels, sums, sums_stride, stride, .. } = *strip;
    let (scale, bias) =
        (stage.scale.load(simd, first_channel), stage.bias.load(simd, first_channel));
    let residual_scale = stage.residual_scale.load(simd, first_channel);
    // Each kind of residual gets a loop of its own.
    macro_rules! for_each_pixel {
        ($at:ident $(=> $residual:expr)?) => {
            for pixel in 0..pixels {
                let $at = pixel * stride;
                let sum = f32x16::from_slice(simd, &sums[pixel * sums_stride..][..LANES]);
                out[$at..][..LANES].copy_from_slice(&activate(sum * scale + bias $(+ $residual * residual_scale)?));
            }
        };
    }
    match strip.residual {
        None => for_each_pixel!(at),
        Some(Activations::Floats(values)) => {
            for_each_pixel!(at => f32x16::from_slice(simd, &values[at..][..LANES]))
        }
        Some(Activations::Levels(levels)) => {
            for_each_pixel!(at => widen(u8x16::from_slice(simd, &levels[at..][..LANES])))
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{Random, seeded};

    proptest! {
        #![proptest_config(seeded(60))]

        #[test]
        fn a_level_counts_the_thresholds_at_or_below_the_value(
            channels in 1..40usize,
            steps in prop::sample::select(vec![0, 1, 3, 4, 15, 255]),
            jitter in prop::sample::select(vec![0.0, 1e-6, 0.05, 3.0]),
            seed: u64,
        ) {
            let mut random = Random(seed);
            let rows: Vec<Vec<f32>> = (0..channels).map(|_| {
                let (start, gap) = (random.float() * 50.0, random.float().abs() + 0.01);
                let mut row: Vec<f32> = (0..steps).map(|k| start + gap * (k as f32 + jitter * random.float())).collect();
                row.sort_by(f32::total_cmp);
                if steps > 0 && random.below(4) == 0 {
                    row[..random.below(steps)].fill(f32::NEG_INFINITY);
                    row[random.below(steps)..].fill(f32::NAN);
                }
                row
            }).collect();
            // Mostly values on a threshold or next to one.
            let values: Vec<f32> = (0..channels * 70 + 5).map(|at| {
                let edge = rows[at % channels].get(random.below(steps + 1)).copied().filter(|edge| edge.is_finite());
                let anywhere = random.float() * 100.0;
                let edge = edge.unwrap_or([f32::INFINITY, f32::NEG_INFINITY, f32::MAX][random.below(3)]);
                [edge, edge.next_down(), edge.next_up(), anywhere][random.below(4)]
            }).collect();
            let count = |(at, value): (usize, &f32)| rows[at % channels].iter().filter(|&edge| value >= edge).count() as u8;
            let expected: Vec<u8> = values.iter().enumerate().map(count).collect();

            let stage = OutputStage::new(&vec![[1.0, 0.0, 0.0]; channels], Activation::Quantize(Staircase::new(&rows)));
            for isa in Isa::supported() {
                let mut levels = vec![99; values.len()];
                prop_assert!(!stage.apply(isa, &values, ActivationsMut::Levels(&mut levels)));
                prop_assert_eq!(&levels, &expected, "{:?}", isa);
            }
        }
    }

    #[test]
    fn nan_gets_level_zero_and_is_reported() {
        for (isa, steps) in Isa::supported().into_iter().flat_map(|isa| [(isa, 2), (isa, 9)]) {
            let stairs = Staircase::new(&[(0..steps).map(|k| k as f32).collect::<Vec<_>>()]);
            let stage = OutputStage::new(&[[1.0, 0.0, 0.0]], Activation::Quantize(stairs));
            let mut levels = [9; 2];
            assert!(stage.apply(isa, &[1.5, f32::NAN], ActivationsMut::Levels(&mut levels)));
            assert_eq!(levels, [2, 0]);
        }
    }

    #[test]
    fn a_clamp_passes_nan_on() {
        for isa in Isa::supported() {
            let stage = OutputStage::new(&[[2.0, 1.0, 0.0]], Activation::Clamp(0.0, 6.0));
            let mut out = [9.0; 4];
            stage.apply(isa, &[-1.0, 1.0, 3.0, f32::NAN], ActivationsMut::Floats(&mut out));
            assert_eq!(out[..3], [0.0, 3.0, 6.0]);
            assert!(out[3].is_nan());
        }
    }
}
