//! Finding the codes of weights that a file gives only as floats.

use demitasse_kernels::{Isa, Order, Precision, QuantMatrix, Scales, Scheme, Values, map1};

use super::integers::{IntegerSet, MAX_INTEGER, MIN_BLOCK};
use crate::ops::levels::{bits_for, find_step, whole_multiple};

/// Writes a row of floats.
type Rows<'a> = &'a dyn Fn(usize, &mut [f32]);

/// The longest block that is looked for, short of a whole row.
const MAX_BLOCK: usize = 256;

/// A matrix of integer weights with these rows, if each is made of multiples of one step, or else if each
/// of its blocks is. A block divides `channels`.
pub(crate) fn search(
    isa: Isa,
    shape @ [rows, columns]: [usize; 2],
    channels: usize,
    order: Order,
    row: Rows,
) -> Option<QuantMatrix> {
    let blocks = (MIN_BLOCK..=MAX_BLOCK).rev().filter(|&block| {
        block.is_multiple_of(MIN_BLOCK) && channels.is_multiple_of(block) && block < columns
    });
    let mut blocks = std::iter::once(columns).chain(blocks).filter(|_| rows * columns > 0);
    Some(
        blocks
            .find_map(|block| BlockSteps::new(isa, shape, block, row))?
            .encode(isa, shape, order, row),
    )
}

/// What a first reading of the rows has found.
struct BlockSteps {
    block: usize,
    /// 0 for a block of zeros. Its codes do not matter, so a pruned filter leaves bipolar weights bipolar.
    steps: Vec<f32>,
    /// The least multiple in each block.
    least: Vec<i16>,
    /// The most that a block's multiples are apart.
    spread: u16,
    used: Vec<i16>,
}

impl BlockSteps {
    fn new(isa: Isa, [rows, columns]: [usize; 2], block: usize, row: Rows) -> Option<Self> {
        let (mut steps, mut least, mut spread) = (Vec::new(), Vec::new(), 0);
        let (mut floats, mut multiples, mut used) =
            (vec![0.0; columns], vec![0; block], IntegerSet::new());
        for index in 0..rows {
            row(index, &mut floats);
            for floats in floats.chunks(block) {
                let step =
                    step_of_signs(isa, floats).or_else(|| find_step(isa, floats, MAX_INTEGER))?;
                divide(isa, floats, step, &mut multiples);
                let (low, high) =
                    (multiples.iter().copied().min()?, multiples.iter().copied().max()?);
                spread = spread.max(u8::try_from(high - low).ok()?);
                let is_dead = (low, high) == (0, 0);
                used.extend(if is_dead { &[] } else { &multiples });
                steps.push(if is_dead { 0.0 } else { step });
                least.push(low);
            }
        }
        Some(Self { block, steps, least, spread: spread.into(), used: used.values() })
    }

    /// Takes the narrower of a codebook of the multiples in use, and a zero point for each block.
    fn encode(
        mut self,
        isa: Isa,
        shape @ [_, columns]: [usize; 2],
        order: Order,
        row: Rows,
    ) -> QuantMatrix {
        if self.used.is_empty() {
            self.used.push(0);
        }
        let width = |count: usize| bits_for(count).next_power_of_two();
        let (by_codebook, by_zero_points) =
            (width(self.used.len()), width(usize::from(self.spread) + 1));
        let has_codebook = by_codebook <= by_zero_points.min(4);
        let mut places = [0; IntegerSet::SIZE];
        self.used
            .iter()
            .zip(0..)
            .for_each(|(&multiple, place)| places[IntegerSet::slot(multiple)] = place);

        let (mut floats, mut multiples) = (vec![0.0; columns], vec![0; self.block]);
        let (bits, values) = match has_codebook {
            true => {
                (by_codebook, Values::Codebook(self.used.iter().copied().map(f32::from).collect()))
            }
            false => (
                by_zero_points,
                Values::ZeroPoints(Precision::of(self.least.iter().map(|least| f32::from(-least)))),
            ),
        };
        let scales = Scales::Each(Precision::of(self.steps.iter().copied()));
        let scheme = Scheme { bits: bits as usize, block: self.block, scales, values };
        QuantMatrix::new(shape, scheme, order, |index, out| {
            row(index, &mut floats);
            let first = index * (columns / self.block);
            out.scales.copy_from_slice(&self.steps[first..][..columns / self.block]);
            out.zero_points
                .iter_mut()
                .zip(&self.least[first..])
                .for_each(|(out, least)| *out = f32::from(-least));
            let blocks = floats.chunks(self.block).zip(out.codes.chunks_mut(self.block));
            for (block, (floats, out)) in (first..).zip(blocks) {
                let (step, least) = (self.steps[block], self.least[block]);
                divide(isa, floats, if step == 0.0 { 1.0 } else { step }, &mut multiples);
                let pairs = out.iter_mut().zip(&multiples);
                match has_codebook {
                    true => {
                        pairs.for_each(|(out, &multiple)| *out = places[IntegerSet::slot(multiple)])
                    }
                    false => pairs.for_each(|(out, multiple)| *out = (multiple - least) as u16),
                }
            }
        })
    }
}

/// The magnitude of scaled signs that were computed as for training, as in `scale * sign(w) - w + w`. Each is
/// then off by a rounding of `w`, which may be some hundred times the scale.
fn step_of_signs(isa: Isa, floats: &[f32]) -> Option<f32> {
    const TOLERANCE: f32 = 128.0 * f32::EPSILON;

    let magnitudes = floats.iter().map(|value| value.abs()).filter(|&value| value != 0.0);
    let first = magnitudes.clone().next()?;
    let is_near = |value: f32| (value - first).abs() <= TOLERANCE * first;
    // Nearly every other row fails among its first values, and exact signs have a quicker test.
    magnitudes.clone().take(MIN_BLOCK).all(is_near).then_some(())?;
    if let exact @ Some(_) = find_step(isa, floats, 1) {
        return exact;
    }
    magnitudes.clone().all(is_near).then_some(())?;
    // Most have not been moved at all.
    let mut magnitudes = Vec::from_iter(magnitudes);
    let middle = magnitudes.len() / 2;
    Some(*magnitudes.select_nth_unstable_by(middle, f32::total_cmp).1)
        .filter(|step| step.is_normal())
}

fn divide(isa: Isa, floats: &[f32], step: f32, multiples: &mut [i16]) {
    map1(isa, floats, multiples, move |value| whole_multiple(value, step) as i16);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::context::Context;
    use crate::ops::quant::integer_values;

    fn search(values: &[f32], columns: usize) -> Option<QuantMatrix> {
        let row = |index: usize, out: &mut [f32]| {
            out.copy_from_slice(&values[index * columns..][..columns])
        };
        let (isa, shape) = (Context::current().unwrap().isa, [values.len() / columns, columns]);
        let matrix = super::search(isa, shape, columns, Order::Strips, &row)?;
        let mut decoded = vec![0.0; values.len()];
        decoded.chunks_mut(columns).enumerate().for_each(|(row, out)| matrix.decoder()(row, out));
        assert_eq!(decoded, values);
        Some(matrix)
    }

    #[test]
    fn each_row_has_its_own_step() {
        let matrix = search(&[0.1, -0.1, 0.1, -0.7, 0.7, 0.7], 3).unwrap();
        assert_eq!((matrix.scheme().bits, integer_values(&matrix)), (1, Some(vec![-1, 1])));
        assert_eq!([0, 1].map(|row| matrix.scale(row, 0)), [0.1, 0.7]);
    }

    #[test]
    fn a_pruned_filter_keeps_weights_bipolar() {
        let matrix = search(&[0.0, 0.0, -0.5, 0.5], 2).unwrap();
        assert_eq!(integer_values(&matrix), Some(vec![-1, 1]));
        assert_eq!([0, 1].map(|row| matrix.scale(row, 0)), [0.0, 0.5]);
    }

    #[test]
    fn a_row_may_span_a_byte_around_any_zero_point() {
        for row in [[-128.0, 127.0], [-1.0, 254.0], [-255.0, -1.0]] {
            assert_eq!(
                integer_values(&search(&row, 2).unwrap()).unwrap(),
                row.map(|value| value as i16)
            );
        }
        assert!(search(&[-128.0, 129.0], 2).is_none());
        assert!(search(&[0.123_456, 0.777_123, -0.314_159], 3).is_none());
    }

    #[test]
    fn blocks_are_as_long_as_their_steps_allow() {
        let value = |at: usize| (at % 16) as f32 - (5 + at / 32) as f32;
        let values: Vec<f32> = (0..192).map(|at| value(at) * ((at / 32 + 2) as f32).ln()).collect();
        let matrix = search(&values, 96).unwrap();
        assert_eq!((matrix.scheme().block, matrix.scheme().bits), (32, 4));
    }
}
