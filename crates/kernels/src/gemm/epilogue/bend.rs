//! The epilogue's loop for a [`Bend`].

use super::patch::Patch;
use super::terms::Bend;
use crate::activations::Activations;
use crate::simd::{LANES, Target, Vector};
use crate::strided::rows;

impl Patch<'_> {
    /// Does all the whole vectors of channels.
    #[inline(always)]
    pub(super) fn bend<T: Target>(&mut self, target: T, bend: &Bend) {
        let (epilogue, zero) = (self.epilogue, target.zero());
        while self.channels.len() >= LANES {
            let (first, sums, residual) = (self.channels.start, self.sums, self.residual);
            let (offset, scale) =
                (epilogue.offset.load(target, first), epilogue.scale.load(target, first));
            let (bias, slope) = (epilogue.bias.load(target, first), bend.slope.load(target, first));
            let (last_scale, last_bias) =
                (bend.scale.load(target, first), bend.bias.load(target, first));
            let residual_scale = epilogue.residual_scale.load(target, first);
            let pixels = rows::<[u8; 64]>(sums.bytes, sums.stride, self.out.rows())
                .zip(self.out.iter_mut(size_of::<[f32; LANES]>()));
            for (pixel, (row, out)) in pixels.enumerate() {
                let at = pixel * self.residual_stride;
                let added = match residual {
                    None => zero,
                    Some(Activations::Floats(values)) => target.load(vector_at(values, at)),
                    Some(Activations::Levels(levels)) => {
                        target.load_widened(vector_at(levels, at)).i32_to_f32()
                    }
                };
                let added = added.mul_f32(residual_scale);
                let mut v = sums.offset_floats(target, row, offset).mul_f32(scale).add_f32(bias);
                if !bend.precedes_residual {
                    v = v.add_f32(added);
                }
                // One of the two terms is zero.
                v = v.at_least_f32(zero).add_f32(v.at_most_f32(zero).mul_f32(slope));
                v = v.mul_f32(last_scale).add_f32(last_bias);
                if bend.precedes_residual {
                    v = v.add_f32(added);
                }
                out.copy_from_slice(&v.cast::<[u8; 64]>());
            }
            self.advance(LANES);
        }
    }
}

#[inline(always)]
fn vector_at<N>(values: &[N], at: usize) -> &[N; LANES] {
    values[at..].first_chunk().expect("the residual has the output's shape")
}

#[cfg(test)]
mod tests {
    use super::super::{Activation, Affine, Epilogue, Output, Sums};
    use super::*;
    use crate::activations::ActivationsMut;
    use crate::cpu::Isa;
    use crate::testing::Random;

    #[test]
    fn every_level_bends_as_a_plain_loop_does() {
        const PIXELS: usize = 19;

        let mut random = Random(2);
        for (channels, case) in
            [1, 16, 37].into_iter().flat_map(|len| (0..6).map(move |case| (len, case)))
        {
            let mut floats = |len| Vec::from_iter((0..len).map(|_| random.float()));
            let [scale, bias, residual_scale, slope, last_scale, last_bias] =
                [channels; 6].map(&mut floats);
            let (sums, is_late) = (floats(PIXELS * channels), case % 2 == 1);
            let levels = Vec::from_iter((0..sums.len()).map(|at| (at * 7 % 5) as u8));
            let values = Vec::from_iter(levels.iter().map(|&level| f32::from(level)));
            let residual =
                [None, Some(Activations::Floats(&values)), Some(Activations::Levels(&levels))]
                    [case / 2];
            let result = |(at, sum): (usize, &f32)| {
                let c = at % channels;
                let added = residual.map_or(0.0, |_| values[at] * residual_scale[c]);
                let (early, late) = if is_late { (0.0, added) } else { (added, 0.0) };
                let v = sum * scale[c] + bias[c] + early;
                (if v < 0.0 { v * slope[c] } else { v }) * last_scale[c] + last_bias[c] + late
            };
            let expected = Vec::from_iter(sums.iter().enumerate().map(result));
            let terms = |c: usize| Affine {
                scale: scale[c],
                bias: bias[c],
                residual_scale: residual_scale[c],
            };
            let bend = Bend::new(&slope, &last_scale, &last_bias, is_late);
            let epilogue = Epilogue::new(
                &Vec::from_iter((0..channels).map(terms)),
                Activation::Bend(bend.into()),
            );
            for isa in Isa::supported() {
                let mut out = vec![9.0; sums.len()];
                let sums = Sums {
                    bytes: bytemuck::cast_slice(&sums),
                    stride: 4 * channels,
                    are_integers: false,
                };
                Output::new(
                    isa,
                    &epilogue,
                    f32::INFINITY,
                    residual,
                    ActivationsMut::Floats(&mut out),
                )
                .write(sums, 0..PIXELS, 0..channels);
                assert_eq!(out, expected, "{isa:?}, {channels} channels, case {case}");
            }
        }
    }
}
