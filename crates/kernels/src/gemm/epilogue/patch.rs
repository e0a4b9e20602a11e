//! The epilogue's loops. Each goes down some pixels, with a few vectors of channels' numbers in registers.

use std::ops::Range;

use bytemuck::Pod;

use super::estimate::Estimator;
use super::quantizer::{FEW, Quantizer, has_nan};
use super::requantize::Lines;
use super::terms::{Activation, Epilogue};
use crate::activations::Activations;
use crate::cpu::Isa;
use crate::prefetch::prefetch_far;
use crate::simd::{LANES, Target, Task, Vector, dispatch};
use crate::strided::{BlockMut, rows};

/// A row of 32-bit sums for each pixel.
#[derive(Clone, Copy)]
pub(crate) struct Sums<'a> {
    pub bytes: &'a [u8],
    /// The distance between rows, in bytes.
    pub stride: usize,
    /// If not, they are floats.
    pub are_integers: bool,
}

/// Some channels of consecutive pixels. The sums, the residual and the output start at the first of both.
pub(super) struct Patch<'a> {
    pub epilogue: &'a Epilogue,
    pub channels: Range<usize>,
    pub sums: Sums<'a>,
    /// At least the magnitude of any sum.
    pub largest_sum: f32,
    pub residual: Option<Activations<'a>>,
    /// The distance between pixels in the residual, in values.
    pub residual_stride: usize,
    pub out: BlockMut<'a>,
}

impl Patch<'_> {
    /// Writes the output. Returns whether a NaN was given a level.
    pub(super) fn finish(mut self, isa: Isa) -> bool {
        let saw_nan = self.channels.len() >= LANES && dispatch(isa, &mut self);
        saw_nan | (!self.channels.is_empty() && self.finish_narrow(isa))
    }

    /// The last channels do not fill a vector, so they are worked on in buffers where they do.
    fn finish_narrow(&mut self, isa: Isa) -> bool {
        const PIXELS: usize = 16;
        const ROW_BYTES: usize = LANES * size_of::<f32>();

        let (width, size) = (self.channels.len(), self.epilogue.value_bytes());
        let [mut sums, mut residual, mut out] = [[0f32; PIXELS * LANES]; 3];
        let mut saw_nan = false;
        for first in (0..self.out.rows()).step_by(PIXELS) {
            let pixels = PIXELS.min(self.out.rows() - first);
            let gather = |from: &[u8], stride: usize, size: usize, to: &mut [f32]| {
                let rows = bytemuck::cast_slice_mut(to).chunks_mut(LANES * size).take(pixels);
                for (to, pixel) in rows.zip(first..) {
                    to[..width * size].copy_from_slice(&from[pixel * stride..][..width * size]);
                }
            };
            gather(self.sums.bytes, self.sums.stride, size_of::<f32>(), &mut sums);
            if let Some((bytes, size)) = self.residual.map(Activations::as_bytes) {
                gather(bytes, self.residual_stride * size, size, &mut residual);
            }
            let results = &mut bytemuck::cast_slice_mut(&mut out)[..pixels * ROW_BYTES];
            let mut whole = Patch {
                epilogue: self.epilogue,
                channels: self.channels.start..self.channels.start + LANES,
                sums: Sums { bytes: bytemuck::cast_slice(&sums), stride: ROW_BYTES, ..self.sums },
                largest_sum: self.largest_sum,
                residual: self.residual.map(|kind| match kind {
                    Activations::Floats(_) => Activations::Floats(&residual),
                    Activations::Levels(_) => Activations::Levels(bytemuck::cast_slice(&residual)),
                }),
                residual_stride: LANES,
                out: BlockMut::new(results, ROW_BYTES),
            };
            saw_nan |= dispatch(isa, &mut whole);
            let mut part = self.out.part(first, pixels, 0);
            for (to, from) in part.iter_mut(width * size).zip(results.chunks(ROW_BYTES)) {
                to.copy_from_slice(&from[..width * size]);
            }
        }
        saw_nan
    }

    /// Leaves the first channels behind.
    #[inline(always)]
    pub(super) fn advance(&mut self, channels: usize) {
        self.channels.start += channels;
        self.sums.bytes = &self.sums.bytes[channels * size_of::<f32>()..];
        self.residual = self.residual.map(|residual| residual.skip(channels));
        self.out.split_off_columns(channels * self.epilogue.value_bytes());
    }

    /// Does `N` vectors of channels at a time, for as long as there are so many.
    #[inline(always)]
    fn clamp<T: Target, const N: usize>(&mut self, target: T, low: f32, high: f32) {
        let (low, high) = (target.splat(low), target.splat(high));
        while self.channels.len() >= N * LANES {
            self.map::<T, _, N>(
                target,
                #[inline(always)]
                |v| v.at_least_f32(low).at_most_f32(high).cast::<[u8; 64]>(),
            );
            self.advance(N * LANES);
        }
    }

    /// Does the first `N` vectors of channels by their exact lines, if there are such.
    #[inline(always)]
    fn requantize<T: Target, const N: usize>(&mut self, target: T, lines: &Lines) -> bool {
        if self.channels.len() < N * LANES {
            return false;
        }
        let Some(fit) = lines.load::<T, N>(target, self.channels.start) else { return false };
        let sums = rows::<[[u8; 64]; N]>(self.sums.bytes, self.sums.stride, self.out.rows());
        for (sums, out) in sums.zip(self.out.iter_mut(N * LANES)) {
            out.copy_from_slice(
                &fit.levels(target.load_each(sums)).cast::<[u8; 64]>()[..N * LANES],
            );
        }
        self.advance(N * LANES);
        true
    }

    /// Does some of the first channels without exact lines. Returns whether there was a NaN.
    fn compare<T: Target>(&mut self, target: T, quantizer: &Quantizer) -> bool {
        if quantizer.len() > FEW {
            let estimated = target.vectorize(
                #[inline(always)]
                || {
                    if let saw_nan @ Some(_) = self.estimate::<T, 4>(target, quantizer) {
                        return saw_nan;
                    }
                    if let saw_nan @ Some(_) = self.estimate::<T, 2>(target, quantizer) {
                        return saw_nan;
                    }
                    self.estimate::<T, 1>(target, quantizer)
                },
            );
            if let Some(saw_nan) = estimated {
                return saw_nan;
            }
        }
        let saw_nan = target.vectorize(
            #[inline(always)]
            || self.quantize(target, quantizer),
        );
        self.advance(LANES);
        saw_nan
    }

    /// Does the first vector of channels. Returns whether there was a NaN.
    #[inline(always)]
    fn quantize<T: Target>(&mut self, target: T, quantizer: &Quantizer) -> bool {
        let (first, mut largest) = (self.channels.start, target.zero());
        if let Some(few) = quantizer.few(target, first) {
            if self.sums.are_integers && !matches!(self.residual, Some(Activations::Floats(_))) {
                // Finite terms make no NaN of whole numbers.
                self.map::<T, _, 1>(
                    target,
                    #[inline(always)]
                    |v| few.level(v).low_bytes(),
                );
                return false;
            }
            self.map::<T, _, 1>(
                target,
                #[inline(always)]
                |v| {
                    largest = largest.max_i32(v.abs_f32());
                    few.level(v).low_bytes()
                },
            );
        } else {
            let ramp = quantizer.ramp(target, first);
            self.map::<T, _, 1>(
                target,
                #[inline(always)]
                |v| match ramp.estimate(target, v) {
                    (level, distance) if ramp.is_sure(distance) => level.low_bytes(),
                    (level, _) => {
                        largest = largest.max_i32(v.abs_f32());
                        quantizer.settle(target, first, v, level).low_bytes()
                    }
                },
            );
        }
        // The bits of magnitudes are ordered as they are, with NaN on top.
        has_nan(target, largest)
    }

    /// Does the first `N` vectors of channels by estimates, if they are good enough. Tells whether
    /// there was a NaN.
    #[inline(always)]
    fn estimate<T: Target, const N: usize>(
        &mut self,
        target: T,
        quantizer: &Quantizer,
    ) -> Option<bool> {
        let residual = match self.residual {
            _ if self.channels.len() < N * LANES => return None,
            Some(Activations::Floats(_)) => return None,
            Some(Activations::Levels(levels)) => Some(levels),
            None => None,
        };
        let (epilogue, first, sums) = (self.epilogue, self.channels.start, self.sums);
        let estimator = Estimator::<T, N>::new(target, epilogue, quantizer, first)?;
        let (count, mut saw_nan) = (self.out.rows(), false);
        let mut residuals =
            residual.map(|levels| rows::<[[u8; LANES]; N]>(levels, self.residual_stride, count));
        for (row, out) in
            rows::<[[u8; 64]; N]>(sums.bytes, sums.stride, count).zip(self.out.iter_mut(N * LANES))
        {
            let residual = residuals.as_mut().and_then(Iterator::next);
            let (mut floats, mut largest) = ([target.zero(); N], target.zero());
            for (floats, row) in floats.iter_mut().zip(row) {
                *floats = sums.floats(target, row);
                largest = largest.max_i32(floats.abs_f32());
            }
            if (sums.are_integers || largest.all_finite_f32())
                && let Some(levels) = estimator.levels(floats, residual)
            {
                out.copy_from_slice(&levels.cast::<[u8; 64]>()[..N * LANES]);
                continue;
            }
            saw_nan |= exact_row(
                target,
                epilogue,
                quantizer,
                first,
                (sums, row),
                residual.map(|levels| &levels[..]),
                out,
            );
        }
        self.advance(N * LANES);
        Some(saw_nan)
    }

    /// Stores `activate(v)` for the first `N` vectors of channels of each pixel.
    #[inline(always)]
    fn map<T: Target, R: Pod, const N: usize>(
        &mut self,
        target: T,
        mut activate: impl FnMut(T::Vector) -> R,
    ) {
        let (Self { epilogue, sums, residual_stride, .. }, count) = (&*self, self.out.rows());
        let (epilogue, sums, stride, first) =
            (*epilogue, *sums, *residual_stride, self.channels.start);
        let mut terms = [[target.zero(); 4]; N];
        for (terms, first) in terms.iter_mut().zip((first..).step_by(LANES)) {
            *terms = [
                epilogue.offset.load(target, first),
                epilogue.scale.load(target, first),
                epilogue.bias.load(target, first),
                epilogue.residual_scale.load(target, first),
            ];
        }
        let pixels = rows::<[[u8; 64]; N]>(sums.bytes, sums.stride, count)
            .zip(self.out.iter_mut(N * size_of::<R>()));
        macro_rules! for_each_pixel {
            ($residuals:expr $(, |$residual:ident| $floats:expr)?) => {
                for ((row, out), _residuals) in pixels.zip($residuals) {
                    let outs = out.chunks_exact_mut(size_of::<R>());
                    for (index, out) in outs.enumerate().take(N) {
                        let [offset, scale, bias, _residual_scale] = terms[index];
                        let sums = sums.offset_floats(target, &row[index], offset);
                        let v = sums.mul_f32(scale).add_f32(bias);
                        $(
                            let $residual = &_residuals[index];
                            let v = v.add_f32($floats.mul_f32(_residual_scale));
                        )?
                        out.copy_from_slice(bytemuck::bytes_of(&activate(v)));
                    }
                }
            };
        }
        match self.residual {
            None => for_each_pixel!(0..count),
            Some(Activations::Floats(values)) => {
                let values = rows::<[[u8; 64]; N]>(bytemuck::cast_slice(values), 4 * stride, count);
                for_each_pixel!(values, |floats| target.load(floats));
            }
            Some(Activations::Levels(levels)) => {
                let levels = rows::<[[u8; LANES]; N]>(levels, stride, count);
                for_each_pixel!(levels, |levels| target.load_widened(levels).i32_to_f32());
            }
        }
    }
}

/// The levels of a row whose estimates are in doubt. It is compiled apart, to leave the usual path
/// its registers. Tells whether there was a NaN.
#[inline(always)]
fn exact_row<T: Target>(
    target: T,
    epilogue: &Epilogue,
    quantizer: &Quantizer,
    first: usize,
    (sums, row): (Sums, &[[u8; 64]]),
    residual: Option<&[[u8; LANES]]>,
    out: &mut [u8],
) -> bool {
    target.vectorize(
        #[inline(always)]
        || {
            let mut saw_nan = false;
            for (index, (row, out)) in row.iter().zip(out.as_chunks_mut().0).enumerate() {
                let first = first + index * LANES;
                let scaled = sums.floats(target, row).mul_f32(epilogue.scale.load(target, first));
                let mut v = scaled.add_f32(epilogue.bias.load(target, first));
                if let Some(residual) = residual {
                    let residual = target.load_widened(&residual[index]).i32_to_f32();
                    v = v.add_f32(residual.mul_f32(epilogue.residual_scale.load(target, first)));
                }
                let (levels, is_nan) = quantizer.levels(target, first, v);
                *out = levels.low_bytes();
                saw_nan |= is_nan;
            }
            saw_nan
        },
    )
}

impl Sums<'_> {
    #[inline(always)]
    fn floats<T: Target>(&self, target: T, row: &[u8; 64]) -> T::Vector {
        self.offset_floats(target, row, target.zero())
    }

    #[inline(always)]
    pub(super) fn offset_floats<T: Target>(
        &self,
        target: T,
        row: &[u8; 64],
        offset: T::Vector,
    ) -> T::Vector {
        /// Floats may be a whole tensor, which comes from memory.
        const AHEAD: usize = 4096;

        if self.are_integers {
            return target.load(row).add_i32(offset).i32_to_f32();
        }
        prefetch_far(row.as_ptr().wrapping_add(AHEAD));
        target.load(row)
    }
}

/// Does all the whole vectors of channels, and tells whether a NaN was given a level.
impl Task for &mut Patch<'_> {
    type Output = bool;

    fn run<T: Target>(self, target: T) -> bool {
        let (epilogue, mut saw_nan) = (self.epilogue, false);
        match &epilogue.activation {
            &Activation::Clamp(low, high) => target.vectorize(
                #[inline(always)]
                || {
                    // A pixel's vectors are written together: an unaligned one straddles two lines.
                    self.clamp::<T, 4>(target, low, high);
                    self.clamp::<T, 1>(target, low, high);
                },
            ),
            Activation::Bend(bend) => target.vectorize(
                #[inline(always)]
                || self.bend(target, bend),
            ),
            Activation::KeepInteger => target.vectorize(
                #[inline(always)]
                || {
                    while self.channels.len() >= LANES {
                        let offset = epilogue.offset.load(target, self.channels.start);
                        let sums =
                            rows::<[u8; 64]>(self.sums.bytes, self.sums.stride, self.out.rows());
                        for (row, out) in sums.zip(self.out.iter_mut(size_of::<[i32; LANES]>())) {
                            out.copy_from_slice(
                                &target.load(row).add_i32(offset).cast::<[u8; 64]>(),
                            );
                        }
                        self.advance(LANES);
                    }
                },
            ),
            Activation::Quantize(quantizer) => {
                let has_lines = self.sums.are_integers && self.residual.is_none();
                let lines = has_lines
                    .then(|| epilogue.lines(quantizer))
                    .flatten()
                    .filter(|lines| self.largest_sum <= lines.largest_sum);
                while self.channels.len() >= LANES {
                    let is_done = lines.is_some_and(|lines| {
                        target.vectorize(
                            #[inline(always)]
                            || {
                                let fills_line = T::Vector::REGISTERS >= 16;
                                (fills_line && self.requantize::<T, 4>(target, lines))
                                    || self.requantize::<T, 2>(target, lines)
                                    || self.requantize::<T, 1>(target, lines)
                            },
                        )
                    });
                    if !is_done {
                        saw_nan |= self.compare(target, quantizer);
                    }
                }
            }
        }
        saw_nan
    }
}
