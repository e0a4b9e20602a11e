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

mod shortcut;
mod staircase;
mod strip;

use std::sync::OnceLock;

use fearless_simd::{dispatch, f32x16, prelude::*};

use self::shortcut::Shortcut;
pub use self::staircase::Staircase;
use self::strip::{Strip, clamp, quantize};
use crate::{Activations, ActivationsMut, Isa};

/// Channels that are processed together.
pub(crate) const LANES: usize = 16;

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
    /// For a quantizer, once it has been given sums of integers.
    shortcut: OnceLock<Shortcut>,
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
    /// Whether the sums come from integers.
    pub are_whole: bool,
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
        let shortcut = OnceLock::new();
        Self { channels: channels.len(), scale, bias, residual_scale, activation, shortcut }
    }

    fn shortcut(&self, stairs: &Staircase) -> &Shortcut {
        let terms = |channel| (self.scale.0[channel], self.bias.0[channel], stairs.row(channel));
        self.shortcut.get_or_init(|| Shortcut::new((0..self.channels).map(terms)))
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
                are_whole: false,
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
                are_whole: patch.are_whole && !matches!(residual, Some(Activations::Floats(_))),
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

/// Keeps `v` between two bounds, and passes NaN on.
#[inline(always)]
fn between<S: Simd>(v: f32x16<S>, low: f32x16<S>, high: f32x16<S>) -> f32x16<S> {
    // These CPUs' `max` and `min` pass on a NaN in their second operand. The portable ones drop it.
    if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
        high.min(low.max(v))
    } else {
        v.simd_ne(v).select(v, high.min(low.max(v)))
    }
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
