//! Packing a matrix of bytes that is known only when it is multiplied, as in a product of two activations.
//!
//! There is no time to look at its values, so the kernel must take any. A step has one or two words of
//! each filter. A word is two weights less their zero point, or else four that are
//! [centred](PackedWeights::centred) on 128.

use super::kernel::Method;
use super::list::candidates;
use super::packed::{PackedWeights, Store};
use super::problem::{Coding, FilterShape, Operands, Problem, WeightRange};
use crate::cpu::Isa;
use crate::simd::{LANES, Line, Target, Task, Vector, dispatch};

/// The weights of a dense layer, which are bytes less a zero point.
#[derive(Clone, Copy, Debug)]
pub struct ByteMatrix<'a> {
    /// That of a filter and a channel is at `filter * strides[0] + channel * strides[1]`.
    pub bytes: &'a [u8],
    /// The distances between neighbouring filters, and between channels.
    pub strides: [usize; 2],
    /// Whether the bytes are int8.
    pub is_signed: bool,
    /// One for each filter, or one for all. They are in the range of the bytes.
    pub zero_points: &'a [i32],
}

impl ByteMatrix<'_> {
    /// With more channels, a sum could overflow.
    pub const MAX_CHANNELS: usize = i32::MAX as usize / (255 * 255);
}

impl PackedWeights {
    /// Room for any [`ByteMatrix`] of this shape, against an input of unsigned bytes.
    pub(crate) fn for_bytes(isa: Isa, shape: FilterShape) -> Self {
        const BYTES: Coding = Coding { levels: 256, first: 0, gap: 1, pad: 0 };

        assert!(
            shape.taps() == 1 && shape.groups == 1 && shape.channels <= ByteMatrix::MAX_CHANNELS
        );
        let range = WeightRange::of(&[-128, 0, 1, 127]);
        let problem =
            Problem { shape, operands: Operands::Levels(BYTES, range), is_one_row: false };
        let plain = candidates(isa, problem).filter(|kernel| {
            let layout = kernel.layout();
            let weight_bytes = layout.step.lines * size_of::<Line>() / layout.step.filters;
            kernel.method() == Method::Integer
                && !layout.has_remainders
                && weight_bytes == layout.step.input_bytes
        });
        let kernel = plain
            .min_by(|a, b| a.cycles().multiply.total_cmp(&b.cycles().multiply))
            .expect("every CPU has a kernel for 16-bit weights");
        let lines = vec![Line([0; 64]); kernel.layout().lines()];
        Self::with_store(kernel, Store::Lines(lines))
    }

    /// Packs `matrix` into the room from [`Self::for_bytes`]. The sums will allow for `input_zero`.
    pub(crate) fn refill_bytes(&mut self, isa: Isa, matrix: ByteMatrix, input_zero: u8) {
        dispatch(isa, Refill { weights: self, matrix, input_zero });
    }
}

struct Refill<'a> {
    weights: &'a mut PackedWeights,
    matrix: ByteMatrix<'a>,
    input_zero: u8,
}

impl Task for Refill<'_> {
    type Output = ();

    fn run<T: Target>(self, target: T) {
        let step = self.weights.layout.step;
        target.vectorize(
            #[inline(always)]
            || match step.input_bytes / step.channels {
                1 => self.fill::<T, 4>(target),
                _ => self.fill::<T, 2>(target),
            },
        );
    }
}

impl Refill<'_> {
    /// For words of `N` weights.
    #[inline(always)]
    fn fill<T: Target, const N: usize>(self, target: T) {
        let Self {
            weights: PackedWeights { layout, steps, store, filter_terms, centres, .. },
            matrix,
            input_zero,
        } = self;
        let Store::Lines(lines) = store else { panic!("the weights are not a matrix") };
        let (FilterShape { filters, channels, .. }, step) = (layout.shape, layout.step);
        let (words, strips) = (step.channels / N, step.filters / LANES);
        let shift = layout.encoding.expect("the kernel takes levels").shift;
        // With its top bit flipped, a signed byte is 128 more as an unsigned one.
        let flip = if matrix.is_signed { 0x80u8 } else { 0 };
        let last_zero = matrix.zero_points.len() - 1;
        let zero_of = |filter: usize| matrix.zero_points[filter.min(last_zero)] + i32::from(flip);
        centres.clear();
        if N == 4 && (0..=last_zero).any(|filter| zero_of(filter) != 128) {
            centres.extend((0..filters).map(|filter| 128 - zero_of(filter)));
        }
        for (strip, first) in (0..filters).step_by(LANES).enumerate() {
            // A copy, since a lookup for each lane would become a gather.
            let mut zeros = [matrix.zero_points[last_zero]; LANES];
            let own = &matrix.zero_points[first.min(last_zero)..last_zero.min(first + LANES)];
            zeros[..own.len()].copy_from_slice(own);
            let zeros = target.load(&zeros).add_i32(target.splat(i32::from(flip)));
            let (zero_pairs, ones) = (zeros.join_i16(zeros), target.splat([1i16; 2]));
            let start = strip / strips * *steps * step.lines + strip % strips * words;
            let mut totals = target.zero();
            for (word, channel) in (0..channels).step_by(N).enumerate() {
                let count = N.min(channels - channel);
                let bytes = matrix.words::<T, N>(
                    target,
                    [first, channel],
                    [LANES.min(filters - first), count],
                );
                let mut weights = match N {
                    4 => bytes.add_i8(target.splat([flip ^ 0x80; 4])),
                    _ => bytes.add_i8(target.splat([flip, 0, flip, 0])).sub_i16(zero_pairs),
                };
                if count < N {
                    weights = weights.and(target.splat((1u32 << (32 / N * count)) - 1));
                }
                let pairs = if N == 4 { target.splat([1u8; 4]).dot_i8(weights) } else { weights };
                totals = totals.add_i32(pairs.dot_i16(ones));
                if words == 1 {
                    lines[start + word * step.lines] = weights.cast();
                    continue;
                }
                let step = &mut lines[start + word / words * step.lines..][..words];
                let places = bytemuck::cast_slice_mut::<_, u32>(step).chunks_exact_mut(words);
                for (place, own) in places.zip(weights.cast::<[u32; LANES]>()) {
                    place[word % words] = own;
                }
            }
            // The input's zero point meets the true weights, and the encoding's shift the packed ones.
            let centres = zeros.mul_i32(target.splat(-1)).add_i32(target.splat(128));
            let moved = centres.mul_i32(target.splat(if N == 4 { channels as i32 } else { 0 }));
            let for_zero = totals.add_i32(moved).mul_i32(target.splat(-i32::from(input_zero)));
            filter_terms[strip] = totals.mul_i32(target.splat(shift)).add_i32(for_zero).cast();
        }
    }
}

impl ByteMatrix<'_> {
    /// A word in each lane, with the bytes of `N` channels spread evenly over it. They start at a filter
    /// and a channel, and only so many of each exist.
    #[inline(always)]
    fn words<T: Target, const N: usize>(
        self,
        target: T,
        [filter, channel]: [usize; 2],
        [filters, channels]: [usize; 2],
    ) -> T::Vector {
        let [across, down] = self.strides;
        let bytes = &self.bytes[filter * across + channel * down..];
        if across == 1 && filters == LANES {
            let mut words = target.zero();
            for at in 0..N {
                let row = bytes[at.min(channels - 1) * down..].first_chunk();
                let row = target.load_widened(row.expect("the matrix has these filters"));
                words = words.or(row.shl_i32((32 / N * at) as u32));
            }
            return words;
        }
        let mut words = [0u32; LANES];
        if down == 1 && channels == N {
            for (lane, word) in words.iter_mut().enumerate() {
                let mut own = [0; 4];
                own[..N].copy_from_slice(&bytes[lane.min(filters - 1) * across..][..N]);
                *word = u32::from_le_bytes(own);
            }
            let words = target.load(&words);
            return match N {
                4 => words,
                _ => words.or(words.shl_i32(8)).and(target.splat(0x00ff_00ff)),
            };
        }
        for (lane, word) in words[..filters].iter_mut().enumerate() {
            for at in 0..channels {
                *word |= u32::from(bytes[lane * across + at * down]) << (32 / N * at);
            }
        }
        target.load(&words)
    }
}
