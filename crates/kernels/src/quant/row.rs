//! One row of a matrix, unpacked.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::scheme::{Scales, Scheme, Values};

/// The codes of a row and the numbers of its blocks. Lists that its scheme lacks are empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// One for each weight.
    pub codes: Vec<u16>,
    /// One for each block. They start as 1.
    pub scales: Vec<f32>,
    /// One for each block, with [`Values::ZeroPoints`].
    pub zero_points: Vec<f32>,
    /// One for each block, with [`Values::Offsets`].
    pub offsets: Vec<f32>,
    /// With [`Scales::TwoLevel`], the factor of each run of `scales`.
    pub outer_scales: Vec<f32>,
    /// The same for `offsets`.
    pub outer_offsets: Vec<f32>,
}

impl Row {
    /// Room for a row of so many `columns`.
    pub fn new(scheme: &Scheme, columns: usize) -> Self {
        let [scales, zero_points, offsets, outer_scales, outer_offsets] =
            list_lengths(scheme, columns).map(|len| vec![1.0; len]);
        Self { codes: vec![0; columns], scales, zero_points, offsets, outer_scales, outer_offsets }
    }

    /// Writes the weights.
    pub fn decode(&self, scheme: &Scheme, out: &mut [f32]) {
        self.decode_values(scheme, out);
        for (block, out) in out.chunks_mut(scheme.block).enumerate() {
            let scale = self.scale(scheme, block);
            out.iter_mut().for_each(|out| *out *= scale);
            if scheme.values == Values::Offsets {
                let offset = with_outer(scheme, &self.offsets, &self.outer_offsets, block);
                out.iter_mut().for_each(|out| *out += offset);
            }
        }
    }

    /// Writes what the codes stand for, before their scales and any offsets.
    pub fn decode_values(&self, scheme: &Scheme, out: &mut [f32]) {
        let less = |codes: &[u16], out: &mut [f32], zero_point: f32| {
            out.iter_mut().zip(codes).for_each(|(out, &code)| *out = f32::from(code) - zero_point);
        };
        match &scheme.values {
            &Values::Centered(zero_point) => less(&self.codes, out, zero_point),
            Values::Offsets => less(&self.codes, out, 0.0),
            Values::ZeroPoints(_) => {
                let blocks = self.codes.chunks(scheme.block).zip(out.chunks_mut(scheme.block));
                for ((codes, out), &zero_point) in blocks.zip(&self.zero_points) {
                    less(codes, out, zero_point);
                }
            }
            Values::Codebook(entries) => {
                out.iter_mut()
                    .zip(&self.codes)
                    .for_each(|(out, &code)| *out = entries[usize::from(code)]);
            }
            Values::F16 => self.codes.reinterpret_cast::<f16>().convert_to_f32_slice(out),
            Values::Bf16 => self.codes.reinterpret_cast::<bf16>().convert_to_f32_slice(out),
        }
    }

    /// The scale of a block, with both of its levels.
    pub fn scale(&self, scheme: &Scheme, block: usize) -> f32 {
        with_outer(scheme, &self.scales, &self.outer_scales, block)
    }

    pub(super) fn lists(&self) -> [&Vec<f32>; LISTS] {
        [&self.scales, &self.zero_points, &self.offsets, &self.outer_scales, &self.outer_offsets]
    }

    pub(super) fn lists_mut(&mut self) -> [&mut Vec<f32>; LISTS] {
        let Self { scales, zero_points, offsets, outer_scales, outer_offsets, .. } = self;
        [scales, zero_points, offsets, outer_scales, outer_offsets]
    }
}

/// How many lists of numbers a row has.
pub(crate) const LISTS: usize = 5;

/// In the order of [`Row::lists`].
pub(super) fn list_lengths(scheme: &Scheme, columns: usize) -> [usize; LISTS] {
    let blocks = columns.div_ceil(scheme.block).max(1);
    let outer_blocks = scheme.outer().map_or(0, |outer| columns.div_ceil(outer));
    match scheme.values {
        Values::ZeroPoints(_) => [blocks, blocks, 0, outer_blocks, 0],
        Values::Offsets => [blocks, 0, blocks, outer_blocks, outer_blocks],
        _ => [blocks, 0, 0, outer_blocks, 0],
    }
}

fn with_outer(scheme: &Scheme, inner: &[f32], outer: &[f32], block: usize) -> f32 {
    match scheme.scales {
        Scales::TwoLevel { outer: len, .. } => inner[block] * outer[block * scheme.block / len],
        Scales::Shared | Scales::Each(_) => inner[block],
    }
}
