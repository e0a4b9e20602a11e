//! Bytes against bytes without a dot product: four channels a step, summed in pairs in 16 bits.

use std::marker::PhantomData;

use crate::gemm::encoding::Encoding;
use crate::gemm::kernel::{Cost, Kernel, Method};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::Problem;
use crate::gemm::tile::Tile;
use crate::simd::{LANES, Line, Target, Vector};

/// Longer segments gain too little to be worth the search.
const MAX_SEGMENT: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Int8<T, const NR: usize> {
    layout: Layout,
    /// How many steps can be summed in 16 bits, whatever the weights are.
    segment: usize,
    /// About how many the layer's own weights allow.
    likely_segment: usize,
    target: PhantomData<T>,
}

impl<T: Target, const NR: usize> Kernel for Int8<T, NR> {
    type Target = T;
    const NAME: &str = "int8";
    const METHOD: Method = Method::Integer;
    const HAS_SHORT_TILES: bool = true;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        /// With fewer steps before an overflow, storing the sums costs more than bytes save.
        const MIN_SEGMENT: usize = 8;

        let ((layout, segment), (_, weights)) = (layout(problem, NR)?, problem.operands.bytes()?);
        // A lane's positive weights grow by their mean magnitude in a step, and in places twice as fast.
        let growth = 2.0 * weights.typical.magnitude * layout.encoding?.span as f32;
        let likely_segment =
            ((f32::from(i16::MAX) / growth) as usize).min(MAX_SEGMENT).max(segment);
        (segment > 0 && likely_segment >= MIN_SEGMENT).then_some(Self {
            layout,
            segment,
            likely_segment,
            target: PhantomData,
        })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        let widening = 3.0 * NR as f32;
        let step = T::Vector::DOT_I8_OPS * NR as f32 + widening / self.likely_segment as f32;
        Cost { step, finish: 2.0 * NR as f32, pack_input: 0.0 }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        self.layout.pack_bytes::<4>(weights)
    }

    fn segment(&self, weights: &[Line]) -> Option<usize> {
        if self.segment >= MAX_SEGMENT.min(self.layout.steps()) {
            return Some(self.segment);
        }
        let span = self.layout.encoding.expect("the kernel takes levels").span;
        Some(longest_segment::<NR>(weights.as_chunks().0, MAX_SEGMENT, i16::MAX / span as i16))
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        // A tile that lies in the padding has no steps, but must still write its sums.
        loop {
            let mut pairs = [[target.zero(); NR]; MR];
            tile.take_steps(
                target,
                tile.segment,
                #[inline(always)]
                |inputs: [&[u8; 4]; MR], weights: &[Line; NR]| {
                    let weights = target.load_each(weights);
                    for (pairs, &input) in pairs.iter_mut().zip(inputs) {
                        let input = target.splat(input);
                        for (pairs, weights) in pairs.iter_mut().zip(weights) {
                            *pairs = pairs.accumulate_dot_i8(input, weights);
                        }
                    }
                },
            );
            tile.add::<T, NR>(
                target,
                #[inline(always)]
                |row, index| pairs[row][index].dot_i16(target.splat([1i16; 2])),
            );
            if !tile.has_steps_left() {
                break;
            }
        }
    }
}

/// The most steps, up to `segment`, over which no 16-bit lane's positive or negative weights ever add
/// up to more than `limit`. Trained weights are mostly small, so they allow several times as many steps
/// as the largest weights would.
fn longest_segment<const NR: usize>(steps: &[[Line; NR]], mut segment: usize, limit: i16) -> usize {
    // Each lane's positive and negative totals, over the last `segment` steps.
    let mut totals = [[[0i16; 2 * LANES]; 2]; NR];
    let mut add = |step: &[Line; NR], sign: i16| {
        let mut most = 0;
        for ([positive, negative], line) in totals.iter_mut().zip(step) {
            for (lane, pair) in bytemuck::cast_ref::<_, [i16; 2 * LANES]>(line).iter().enumerate() {
                let (a, b) = (pair << 8 >> 8, pair >> 8);
                positive[lane] += sign * (a.max(0) + b.max(0));
                negative[lane] -= sign * (a.min(0) + b.min(0));
                most = most.max(positive[lane].max(negative[lane]));
            }
        }
        most
    };
    for (index, step) in steps.iter().enumerate() {
        if let Some(oldest) = index.checked_sub(segment) {
            add(&steps[oldest], -1);
        }
        let mut most = add(step, 1);
        while most > limit {
            segment = segment.min(index + 1) - 1;
            most = add(&steps[index - segment], -1);
        }
    }
    segment
}

/// Widens each step's pairs at once. That takes 7-bit weights against any bytes, and wider ones with their
/// [remainders](crate::gemm::remainders).
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Int8Widening<T, const NR: usize> {
    layout: Layout,
    /// About what share of the steps are taken twice.
    repeated: f32,
    target: PhantomData<T>,
}

#[cfg(target_arch = "x86_64")]
impl<T: Target, const NR: usize> Kernel for Int8Widening<T, NR> {
    type Target = T;
    const NAME: &str = "int8-widening";
    const METHOD: Method = Method::Integer;
    const HAS_SHORT_TILES: bool = true;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        let ((layout, segment), (_, weights)) = (layout(problem, NR)?, problem.operands.bytes()?);
        let (has_remainders, pairs) = (segment == 0, 2 * NR * LANES);
        let repeated = if has_remainders {
            1.0 - (1.0 - weights.typical.large_pairs).powi(pairs as i32)
        } else {
            0.0
        };
        Some(Self { layout: Layout { has_remainders, ..layout }, repeated, target: PhantomData })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        Cost {
            step: (T::Vector::DOT_I8_OPS + 1.0) * (1.0 + self.repeated) * NR as f32,
            ..Cost::default()
        }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        self.layout.pack_bytes::<4>(weights)
    }

    fn multiply_lone_row(&self, target: T, row: crate::gemm::lone_row::LoneRow) -> bool {
        row.sum::<T, NR>(
            target,
            #[inline(always)]
            |sums, input, weights| {
                sums.accumulate_dot_i16(
                    target.splat(input).dot_i8(weights),
                    target.splat([1i16; 2]),
                )
            },
        );
        true
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        let (mut sums, ones) = (tile.resume::<T, NR>(target), target.splat([1i16; 2]));
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[u8; 4]; MR], weights: &[Line; NR]| {
                let weights = target.load_each(weights);
                for (sums, &input) in sums.iter_mut().zip(inputs) {
                    let input = target.splat(input);
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = sum.accumulate_dot_i16(input.dot_i8(weights), ones);
                    }
                }
            },
        );
        tile.store(sums);
    }
}

/// The layout for panels of so many `vectors`, and how many steps can be summed in 16 bits.
fn layout(problem: &Problem, vectors: usize) -> Option<(Layout, usize)> {
    let (input, weights) = problem.operands.bytes()?;
    let encoding = Encoding::unsigned(input)?;
    let segment = i16::MAX as usize / (2 * weights.largest * encoding.span).max(1);
    let step = Step { filters: vectors * LANES, channels: 4, input_bytes: 4, lines: vectors };
    Some((Layout::new(problem, InputForm::Values, step, Some(encoding)), segment))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn a_segment_is_the_longest_that_never_overflows() {
        let mut random = Random(7);
        for case in 0..60 {
            let (len, limit, least) = (case * 3, 16 + random.below(150) as i16, case as i8 % 9);
            let mut weight = |_| (random.below(8) as i8 - least) as u8;
            let steps: Vec<[Line; 2]> = (0..len)
                .map(|_| [(); 2].map(|()| Line(std::array::from_fn(&mut weight))))
                .collect();
            let fits = |steps: &[[Line; 2]], lane: usize, sign: i16| {
                let pairs =
                    steps.iter().map(|step| step[lane / 32].0.as_chunks::<2>().0[lane % 32]);
                pairs.flatten().map(|byte| (sign * i16::from(byte as i8)).max(0)).sum::<i16>()
                    <= limit
            };
            let is_safe = |&segment: &usize| {
                let mut runs = (0..len).map(|start| &steps[start..len.min(start + segment)]);
                runs.all(|run| (0..64).all(|lane| fits(run, lane, 1) && fits(run, lane, -1)))
            };
            let expected = (1..=24).take_while(is_safe).last();
            assert_eq!(Some(longest_segment(&steps, 24, limit)), expected, "case {case}");
        }
    }
}
