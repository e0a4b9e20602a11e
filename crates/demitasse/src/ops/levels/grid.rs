//! The values that levels stand for, and recovering such a grid from the values alone.

use demitasse_kernels::{Coding, Isa, Scaled, map1, map2};

use crate::error::Result;
use crate::ops::Kind;
use crate::ops::elementwise::{Function, Tile, TileMut};
use crate::tensor::DType;

/// How far a value may be from a multiple of the step, relative to itself: a few roundings.
const TOLERANCE: f32 = 4e-7;

/// Level `l` of channel `c` stands for `(first + l * gap) * steps[c]`. As a function, it turns
/// levels into those floats.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Grid {
    pub levels: usize,
    pub first: i32,
    pub gap: i32,
    /// Positive. There is one for each channel of the last axis, or one for all.
    pub steps: Vec<f32>,
}

impl Grid {
    pub(crate) const MAX_LEVELS: usize = 256;

    /// The smallest grid that holds the values of each channel, with one step if that will do.
    pub(crate) fn fit(isa: Isa, channels: &[Vec<f32>]) -> Option<Self> {
        // Half-integer zero points double the codes.
        let step = |values: &[f32]| find_step(isa, values, 2 * Self::MAX_LEVELS);
        let with_steps = |steps: Vec<f32>| {
            let codes = channels.iter().zip(steps.iter().cycle());
            let codes = codes.flat_map(|(values, &step)| {
                values.iter().map(move |&value| whole_multiple(value, step) as i32)
            });
            let (first, gap, levels) = lattice(codes)?;
            (levels <= Self::MAX_LEVELS).then_some(Self { levels, first, gap, steps })
        };
        let shared = step(&channels.concat()).and_then(|step| with_steps(vec![step]));
        shared.or_else(|| {
            with_steps(channels.iter().map(|values| step(values)).collect::<Option<_>>()?)
        })
    }

    pub(crate) fn step(&self, channel: usize) -> f32 {
        self.steps[channel % self.steps.len()]
    }

    pub(crate) fn value(&self, channel: usize, level: usize) -> f32 {
        (self.first + level as i32 * self.gap) as f32 * self.step(channel)
    }

    /// The level of one of the values that the grid was fitted to.
    pub(crate) fn level(&self, channel: usize, value: f32) -> usize {
        ((whole_multiple(value, self.step(channel)) as i32 - self.first) / self.gap) as usize
    }

    /// Every value, if all channels share them.
    pub(crate) fn shared_values(&self) -> Option<Vec<f32>> {
        (self.steps.len() == 1)
            .then(|| (0..self.levels).map(|level| self.value(0, level)).collect())
    }

    /// The codes as a kernel sees them in an image that is padded with `pad`, if that has a code.
    pub(crate) fn coding(&self, pad: Option<f32>) -> Option<Coding> {
        let code = |pad: f32| {
            let code = whole_multiple(pad, self.steps[0]);
            self.steps.iter().all(|&step| is_near(code * step, pad)).then_some(code as i32)
        };
        Some(Coding {
            levels: self.levels,
            first: self.first,
            gap: self.gap,
            pad: pad.map_or(Some(self.first), code)?,
        })
    }

    pub(crate) fn bits(&self) -> u32 {
        bits_for(self.levels)
    }
}

/// The bits that tell so many values apart, and at least 1.
pub(crate) fn bits_for(count: usize) -> u32 {
    count.max(2).next_power_of_two().ilog2()
}

/// Operands: the levels, and then the steps if the channels have their own.
impl Function for Grid {
    fn result_type(&self, _operands: &[DType]) -> Result<DType> {
        Ok(DType::F32)
    }

    fn apply(&self, isa: Isa, operands: &[Tile], out: TileMut) {
        let (&Self { first, gap, .. }, step) = (self, self.steps[0]);
        // Small whole numbers are exact as floats, whose products are quicker.
        let (first, gap, levels) = (first as f32, gap as f32, operands[0].values::<u8>());
        let code = move |level: u8| f32::from(level) * gap + first;
        match operands.get(1) {
            Some(steps) => {
                map2(isa, levels, steps.values(), out.values(), move |level, step: f32| {
                    code(level) * step
                })
            }
            None if gap == 1.0 => Scaled { levels, first, step }.dequantize(isa, out.values()),
            None => map1(isa, levels, out.values(), move |level| code(level) * step),
        }
    }

    fn label(&self) -> &'static str {
        "FromLevels"
    }

    fn kind(&self) -> Kind<'_> {
        Kind::FromLevels(self)
    }
}

/// The least of some whole numbers, the largest gap that reaches them all from it, and how many
/// numbers that spacing has up to the greatest.
pub(crate) fn lattice(codes: impl Iterator<Item = i32> + Clone) -> Option<(i32, i32, usize)> {
    fn gcd(a: i32, b: i32) -> i32 {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    let (least, greatest) = (codes.clone().min()?, codes.clone().max()?);
    let gap = codes.fold(0, |gap, code| gcd(code - least, gap)).max(1);
    Some((least, gap, ((greatest - least) / gap + 1) as usize))
}

/// The whole number nearest to `value / step`, where that is below 2²².
#[inline(always)]
pub(crate) fn whole_multiple(value: f32, step: f32) -> f32 {
    /// Adding this rounds away a small float's fraction, with no library call on any CPU.
    const ROUNDER: f32 = (3 << 22) as f32;
    value / step + ROUNDER - ROUNDER
}

#[inline(always)]
fn is_near(candidate: f32, value: f32) -> bool {
    (candidate - value).abs() <= TOLERANCE * value.abs()
}

/// The largest step of which every value is a whole multiple, of at most `max_code` steps.
pub(crate) fn find_step(isa: Isa, values: &[f32], max_code: usize) -> Option<f32> {
    /// Some value that `fits` fails for. Whole chunks are tested, so that they vectorize.
    #[inline(always)]
    fn misfit(values: &[f32], fits: impl Fn(f32) -> bool) -> Option<f32> {
        for chunk in values.chunks(256) {
            if !chunk.iter().fold(true, |all, &value| all & fits(value)) {
                return chunk.iter().copied().find(|&value| !fits(value));
            }
        }
        None
    }

    isa.vectorize(
        #[inline(always)]
        || {
            // The bits of magnitudes are ordered as they are, with NaN on top.
            let largest = f32::from_bits(
                values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)),
            );
            if largest == 0.0 || !largest.is_finite() {
                return (largest == 0.0).then_some(1.0);
            }
            // The value that ruled out one step usually rules out the next.
            let mut witness = largest;
            for step in (1..=max_code).map(|code| largest / code as f32) {
                let fits = |value: f32| is_near(whole_multiple(value, step) * step, value);
                if !fits(witness) {
                    continue;
                }
                let Some(value) = misfit(values, fits) else {
                    // A quantizer's own scale gives its values exactly, and is at most a rounding away.
                    for near in [step, step.next_up(), step.next_down()] {
                        if misfit(values, |value| whole_multiple(value, near) * near == value)
                            .is_none()
                        {
                            return Some(near);
                        }
                    }
                    return Some(step);
                };
                witness = value;
            }
            None
        },
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::context::Context;

    fn fit(channels: &[Vec<f32>]) -> Option<Grid> {
        Grid::fit(Context::current().unwrap().isa, channels)
    }

    #[test]
    fn the_three_two_bit_grids_and_the_bipolar_one_are_told_apart() {
        for (codes, expected) in [
            (vec![0, 1, 2, 3], (4, 0, 1)),
            (vec![-1, 0, 1], (3, -1, 1)),
            (vec![-2, -1, 0, 1], (4, -2, 1)),
            (vec![-1, 1], (2, -1, 2)),
        ] {
            let grid = fit(&[codes.iter().map(|&code| code as f32 * 0.3).collect()]).unwrap();
            assert_eq!(((grid.levels, grid.first, grid.gap), grid.steps), (expected, vec![0.3]));
        }
    }

    #[test]
    fn channels_with_unrelated_scales_get_their_own_steps() {
        let steps = [0.731, std::f32::consts::PI];
        assert_eq!(fit(&steps.map(|step| vec![0.0, step, 2.0 * step])).unwrap().steps, steps);
    }

    #[test]
    fn values_off_any_grid_have_none() {
        for odd in [std::f32::consts::E, f32::NAN, f32::INFINITY] {
            assert_eq!(fit(&[vec![0.0, 1.0, odd]]), None);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn a_quantizers_values_come_back_exactly(scale in 1e-6f32..1e3, first in -128..1i32, levels in 2..=256i32) {
            let values: Vec<f32> = (first..first + levels).map(|code| code as f32 * scale).collect();
            prop_assert_eq!(fit(std::slice::from_ref(&values)).unwrap().shared_values().unwrap(), values);
        }
    }
}
