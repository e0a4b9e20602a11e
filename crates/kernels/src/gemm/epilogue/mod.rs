//! The epilogue: what happens to a layer's sums on their way to memory.
//!
//! For a sum `s` of channel `c`, with `r` the matching element of an optional residual:
//!
//! ```text
//! v = (s + offset[c]) * scale[c] + bias[c] + r * residual_scale[c]
//! ```
//!
//! Then `v` is either clamped or [bent](Bend) and stored as a float, or stored as its level on a [`Quantizer`].
//! Only integer sums have an offset, which is usually 0.
//! No product here is fused with an addition, so every instruction set gives the same bits.

mod bend;
mod estimate;
mod patch;
mod per_channel;
mod pointwise;
mod quantizer;
mod requantize;
mod terms;

use std::ops::Range;

use self::patch::Patch;
pub(crate) use self::patch::Sums;
pub use self::pointwise::{Expression, Scaled, SharedQuantizer};
pub use self::quantizer::Quantizer;
pub use self::terms::{Activation, Affine, Bend, Epilogue};
use crate::activations::{Activations, ActivationsMut};
use crate::cpu::Isa;
use crate::prefetch::prefetch_row;
use crate::strided::BlockMut;

/// A rectangle of a layer's output, and the epilogue that fills it.
#[derive(Debug)]
pub(crate) struct Output<'a> {
    pub isa: Isa,
    epilogue: &'a Epilogue,
    largest_sum: f32,
    /// From channel 0 of the rectangle's first pixel on.
    residual: Option<Activations<'a>>,
    first_channel: usize,
    block: BlockMut<'a>,
}

impl<'a> Output<'a> {
    /// All the whole pixels of `out`, whose shape `residual` has.
    pub(crate) fn new(
        isa: Isa,
        epilogue: &'a Epilogue,
        largest_sum: f32,
        residual: Option<Activations<'a>>,
        out: ActivationsMut<'a>,
    ) -> Self {
        let block =
            BlockMut::new(epilogue.bytes_of(out), epilogue.channels * epilogue.value_bytes());
        Self { isa, epilogue, largest_sum, residual, first_channel: 0, block }
    }

    pub(crate) fn pixels(&self) -> usize {
        self.block.rows()
    }

    /// Takes the first pixels away.
    pub(crate) fn split_off_pixels(&mut self, pixels: usize) -> Self {
        let taken = Self { block: self.block.split_off_rows(pixels), ..*self };
        self.residual =
            self.residual.map(|residual| residual.skip(pixels * self.epilogue.channels));
        taken
    }

    /// Takes away the channels before `end`.
    pub(crate) fn split_off_channels(&mut self, end: usize) -> Self {
        let bytes = (end - self.first_channel) * self.epilogue.value_bytes();
        let taken = Self { block: self.block.split_off_columns(bytes), ..*self };
        self.first_channel = end;
        taken
    }

    /// Asks for the memory that [`Self::write`] will fill, if the pixels lie too far apart for the
    /// hardware to do so.
    pub(crate) fn prefetch(&mut self, pixels: Range<usize>, channels: Range<usize>) {
        const FAR_BYTES: usize = 2048;

        let size = self.epilogue.value_bytes();
        if self.epilogue.channels * size >= FAR_BYTES && pixels.len() > 1 {
            let column = (channels.start - self.first_channel) * size;
            let mut part = self.block.part(pixels.start, pixels.len(), column);
            part.iter_mut(channels.len() * size).for_each(|row| prefetch_row(row, 0, row.len()));
        }
    }

    /// Writes some pixels, counted from the rectangle's first, and some of the layer's channels.
    /// Returns whether a NaN was given a level.
    pub(crate) fn write(
        &mut self,
        sums: Sums,
        pixels: Range<usize>,
        channels: Range<usize>,
    ) -> bool {
        let Self { epilogue, first_channel, .. } = *self;
        let column = (channels.start - first_channel) * epilogue.value_bytes();
        let first = pixels.start * epilogue.channels + channels.start;
        let patch = Patch {
            epilogue,
            sums,
            largest_sum: self.largest_sum,
            residual: self.residual.map(|residual| residual.skip(first)),
            residual_stride: epilogue.channels,
            out: self.block.part(pixels.start, pixels.len(), column),
            channels,
        };
        patch.finish(self.isa)
    }
}

impl Epilogue {
    /// Passes `values` through the epilogue, as if they were sums. They start at channel 0 and may
    /// end at any. Returns whether a NaN was given a level.
    pub fn apply(&self, isa: Isa, values: &[f32], out: ActivationsMut) -> bool {
        /// Few enough values to stay in the cache while their channels are visited in turn.
        const AT_ONCE: usize = 4096;

        let (out, size) = (self.bytes_of(out), self.value_bytes());
        assert_eq!(values.len() * size, out.len());
        let whole = values.len() - values.len() % self.channels;
        let (len, mut saw_nan) =
            (AT_ONCE.max(16 * self.channels) / self.channels * self.channels, false);
        let parts = (0..whole).step_by(len).map(|start| start..whole.min(start + len));
        for part in
            parts.chain(std::iter::once(whole..values.len())).filter(|part| !part.is_empty())
        {
            let channels = self.channels.min(part.len());
            let out = BlockMut::new(&mut out[part.start * size..part.end * size], channels * size);
            let (bytes, stride) =
                (bytemuck::cast_slice(&values[part]), channels * size_of::<f32>());
            let sums = Sums { bytes, stride, are_integers: false };
            let patch = Patch {
                epilogue: self,
                sums,
                largest_sum: f32::INFINITY,
                residual: None,
                residual_stride: 0,
                out,
                channels: 0..channels,
            };
            saw_nan |= patch.finish(isa);
        }
        saw_nan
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
            channels in 1..120usize,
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

            let epilogue = Epilogue::new(&vec![Affine::IDENTITY; channels], Activation::Quantize(Quantizer::new(&rows)));
            for isa in Isa::supported() {
                let mut levels = vec![99; values.len()];
                prop_assert!(!epilogue.apply(isa, &values, ActivationsMut::Levels(&mut levels)));
                prop_assert_eq!(&levels, &expected, "{:?}", isa);
            }
        }
    }

    #[test]
    fn nan_gets_level_zero_and_is_reported() {
        for (isa, steps) in Isa::supported().into_iter().flat_map(|isa| [(isa, 2), (isa, 9)]) {
            let quantizer = Quantizer::new(&[(0..steps).map(|k| k as f32).collect::<Vec<_>>()]);
            let epilogue = Epilogue::new(&[Affine::IDENTITY], Activation::Quantize(quantizer));
            let mut levels = [9; 2];
            assert!(epilogue.apply(isa, &[1.5, f32::NAN], ActivationsMut::Levels(&mut levels)));
            assert_eq!(levels, [2, 0]);
        }
    }

    #[test]
    fn a_clamp_passes_nan_on() {
        for isa in Isa::supported() {
            let epilogue = Epilogue::new(
                &[Affine { scale: 2.0, bias: 1.0, residual_scale: 0.0 }],
                Activation::Clamp(0.0, 6.0),
            );
            let mut out = [9.0; 4];
            epilogue.apply(isa, &[-1.0, 1.0, 3.0, f32::NAN], ActivationsMut::Floats(&mut out));
            assert_eq!(out[..3], [0.0, 3.0, 6.0]);
            assert!(out[3].is_nan());
        }
    }
}
