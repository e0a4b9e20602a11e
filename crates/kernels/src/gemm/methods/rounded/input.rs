//! Rounding floats to signed bytes, with a scale for each step.
//!
//! A rounded step is its bytes, from -127 to 127, then the sum of each block's bytes if it has several
//! blocks, and then a [`Trailer`].

use std::hint::black_box;

use bytemuck::{Pod, Zeroable};

use crate::gemm::kernel::PackedInput;
use crate::quant::MAX_SPAN;
use crate::rounding::ROUNDER;
use crate::simd::{LANES, Target, Vector, transpose_blocks, unrolled};

/// How many steps are rounded together. They share the work across lanes, and the divisions.
const GROUP: usize = 4;

/// The numbers of a step. They are bytes, so that they may lie at any address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Trailer {
    /// It is NaN if any of the floats was not finite.
    pub scale: [u8; 4],
    /// The sum of the bytes.
    pub total: [u8; 4],
    /// That sum times [`Rounding::shift`], as an integer.
    pub shifted: [u8; 4],
}

/// The shape of a rounded step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rounding {
    pub span: usize,
    /// How many sums of 16 bits follow the bytes.
    pub blocks: usize,
    /// What turns any byte of the weights into its value, if that is one whole number. Otherwise 0.
    pub shift: i32,
}

impl Rounding {
    #[inline(always)]
    pub(super) const fn step_bytes(self) -> usize {
        self.span + self.blocks * size_of::<i16>() + size_of::<Trailer>()
    }

    #[inline(always)]
    pub(super) fn trailer(self, step: &[u8]) -> &Trailer {
        bytemuck::from_bytes(&step[self.step_bytes() - size_of::<Trailer>()..self.step_bytes()])
    }

    /// The sums of the bytes of each block in a `pair`.
    #[inline(always)]
    pub(super) fn totals(self, step: &[u8], pair: usize) -> [u8; 4] {
        step[self.span..].as_chunks().0[pair]
    }

    /// Rounds so many `cells` of float `channels`. Each cell starts a new step.
    pub(super) fn round<T: Target>(
        self,
        target: T,
        band: &[u8],
        [cells, channels]: [usize; 2],
        packed: &mut PackedInput,
    ) {
        let len = cells * channels.div_ceil(self.span) * self.step_bytes();
        let out = &mut packed.reserve(len)[..len];
        // Cells that end with a whole step might as well be one.
        let cell_len = if channels.is_multiple_of(self.span) { cells * channels } else { channels };
        let cell_bytes = cell_len.div_ceil(self.span) * self.step_bytes();
        if len == 0 {
            return;
        }
        target.vectorize(
            #[inline(always)]
            || {
                for (cell, out) in
                    band.chunks(cell_len * size_of::<f32>()).zip(out.chunks_mut(cell_bytes))
                {
                    match self {
                        // The commonest step is so short that its loops would take most of the time.
                        Self { span: 32, blocks: 0, shift } => {
                            Self { span: 32, blocks: 0, shift }.round_cell(target, cell, out)
                        }
                        _ => self.round_cell(target, cell, out),
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn round_cell<T: Target>(self, target: T, floats: &[u8], out: &mut [u8]) {
        let (len, mut padded) = (GROUP * self.span * size_of::<f32>(), None);
        for (mut floats, out) in floats.chunks(len).zip(out.chunks_mut(GROUP * self.step_bytes())) {
            if floats.len() < len {
                let padded = padded.insert([0; GROUP * MAX_SPAN * size_of::<f32>()]);
                padded[..floats.len()].copy_from_slice(floats);
                floats = padded;
            }
            self.round_group(target, floats[..len].as_chunks().0, out);
        }
    }

    /// Writes as many steps of a group as `out` has.
    #[inline(always)]
    fn round_group<T: Target>(self, target: T, floats: &[[u8; 4 * LANES]], out: &mut [u8]) {
        const TOP: f32 = i8::MAX as f32;
        /// Below this, a factor would be infinite.
        const LEAST: i32 = (TOP * f32::MIN_POSITIVE).to_bits() as i32;

        let vectors = self.span / LANES;
        // The bits of magnitudes are ordered as they are, with NaN on top.
        let mut largest = [target.splat(LEAST); GROUP];
        unrolled!(step in 0..GROUP => {
            for floats in &floats[step * vectors..][..vectors] {
                largest[step] = largest[step].max_i32(target.load(floats).abs_f32());
            }
        });
        let largest: [f32; GROUP] = bytemuck::cast(fold_each(
            largest,
            #[inline(always)]
            |a, b| a.max_i32(b),
            i32::max,
        ));
        let (mut factors, mut scales) = (largest, largest);
        for step in 0..GROUP {
            factors[step] = TOP / largest[step];
            scales[step] = if largest[step].is_finite() { largest[step] / TOP } else { f32::NAN };
        }
        // This makes the compiler do the four divisions in one vector.
        let (factors, scales) = black_box((&factors, &scales));
        let rounders = (ROUNDER.to_bits() as i32).wrapping_mul(vectors as i32);
        let mut totals = [target.splat(rounders.wrapping_neg()); GROUP];
        unrolled!(step in 0..GROUP => {
            if let Some(out) = out.get_mut(step * self.step_bytes()..(step + 1) * self.step_bytes()) {
                let (bytes, rest) = out.split_at_mut(self.span);
                for (bytes, floats) in bytes.as_chunks_mut().0.iter_mut().zip(&floats[step * vectors..]) {
                    // This has the bits of the rounder plus the rounded number.
                    let rounded = target.load(floats).mul_f32(target.splat(factors[step])).add_f32(target.splat(ROUNDER));
                    *bytes = rounded.and(target.splat(0xff)).low_bytes();
                    totals[step] = totals[step].add_i32(rounded);
                }
                self.sum_blocks(bytes, rest);
            }
        });
        let totals = fold_each(
            totals,
            #[inline(always)]
            |a, b| a.add_i32(b),
            i32::wrapping_add,
        );
        unrolled!(step in 0..GROUP => {
            let end = (step + 1) * self.step_bytes();
            if let Some(trailer) = out.get_mut(end - size_of::<Trailer>()..end) {
                *bytemuck::from_bytes_mut(trailer) = Trailer {
                    scale: scales[step].to_ne_bytes(),
                    total: (totals[step] as f32).to_ne_bytes(),
                    shifted: self.shift.wrapping_mul(totals[step]).to_ne_bytes(),
                };
            }
        });
    }

    /// Writes the sum of each block of a step's `bytes` at the start of `out`.
    #[inline(always)]
    fn sum_blocks(self, bytes: &[u8], out: &mut [u8]) {
        let mut parts = bytes.as_chunks::<LANES>().0.iter();
        for out in &mut out.as_chunks_mut().0[..self.blocks] {
            let parts = parts.by_ref().take(self.span / LANES / self.blocks);
            let sum =
                |part: &[u8; LANES]| part.iter().map(|&byte| i16::from(byte as i8)).sum::<i16>();
            *out = parts.map(sum).sum::<i16>().to_ne_bytes();
        }
    }
}

/// Combines the lanes of each vector. `on_vectors` and `on_lanes` are the same operation.
#[inline(always)]
fn fold_each<V: Vector>(
    each: [V; GROUP],
    on_vectors: impl Fn(V, V) -> V,
    on_lanes: impl Fn(i32, i32) -> i32,
) -> [i32; GROUP] {
    let [a, b, c, d] = transpose_blocks(each);
    let [a, b, c, mut d]: [[i32; GROUP]; 4] = on_vectors(on_vectors(a, b), on_vectors(c, d)).cast();
    for at in 0..GROUP {
        d[at] = on_lanes(on_lanes(a[at], c[at]), on_lanes(b[at], d[at]));
    }
    d
}
