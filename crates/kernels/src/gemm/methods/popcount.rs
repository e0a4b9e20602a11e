//! Products of binary and ternary weights by counting bits.
//!
//! A filter's part of a step is a 32-bit word, in which a channel has as many ones as its digit says:
//! 32 channels of binary weights, or 16 of ternary ones. The input is split into words of the same
//! form. It needs no tables, so it also wins where few filters would share one.
//!
//! | Levels of input | Its words | What is counted, for the weights' word `d` |
//! |---|---|---|
//! | 2 | `ones` | `d & ones` |
//! | 3, held as -1, 0 and 1 | `plus`, `minus` | `(d & plus) \| (!d & minus)`, which one instruction gives |
//! | 4 | `ones`, `twos` | `d & ones`, and twice `d & twos` |
//!
//! With three levels, the count exceeds the sum over the digits by the ones in `minus`.

use std::marker::PhantomData;

use super::low_bit::LowBit;
use crate::gemm::kernel::{Cost, Kernel, Method, PackedInput};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::{Digits, Problem};
use crate::gemm::tile::Tile;
use crate::simd::{LANES, Line, Popcount, Vector};
use crate::strided::first_bytes;

const BITS: usize = u32::BITS as usize;

/// For inputs of up to `LEVELS` levels, which take so many `WORDS`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BitPlanes<T, const LEVELS: usize, const WORDS: usize, const NR: usize> {
    layout: Layout,
    operands: LowBit,
    target: PhantomData<T>,
}

impl<T: Popcount, const LEVELS: usize, const WORDS: usize, const NR: usize> Kernel
    for BitPlanes<T, LEVELS, WORDS, NR>
{
    type Target = T;
    const NAME: &str = ["popcount2", "popcount3", "popcount4"][LEVELS - 2];
    const METHOD: Method = Method::Popcount;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        const { assert!(WORDS == LEVELS.div_ceil(2)) };
        let operands @ LowBit { digits, encoding, .. } = LowBit::new(problem)?;
        if digits.top > 2 || encoding.span >= LEVELS {
            return None;
        }
        let channels = BITS / digits.top;
        let step = Step { filters: NR * LANES, channels, input_bytes: 4 * WORDS, lines: NR };
        let encoding = if LEVELS == 3 { encoding.plus(-1) } else { encoding };
        let most_in_a_byte = if LEVELS == 4 { 3 * 8 } else { 8 };
        let layout = Layout::new(problem, InputForm::Steps, step, Some(encoding))
            .no_deeper_than(T::CAPACITY / most_in_a_byte);
        Some(Self { layout, operands, target: PhantomData })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        Cost {
            step: (3 * (LEVELS / 2) * NR) as f32,
            finish: 3.0 * NR as f32,
            pack_input: 4.0 * WORDS as f32,
        }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        pack(&self.layout, self.operands.digits, weights)
    }

    fn pack_input(&self, target: T, band: &[u8], cells: usize, packed: &mut PackedInput) {
        target.vectorize(
            #[inline(always)]
            || match self.operands.digits.top {
                1 => self.split::<2>(target, band, cells, packed),
                _ => self.split::<4>(target, band, cells, packed),
            },
        );
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        let mut counts = [[target.zero(); NR]; MR];
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[[u8; 4]; WORDS]; MR], digits: &[Line; NR]| {
                let digits = target.load_each(digits);
                for (counts, words) in counts.iter_mut().zip(inputs) {
                    let (first, last) = (target.splat(words[0]), target.splat(words[WORDS - 1]));
                    for (counts, digits) in counts.iter_mut().zip(digits) {
                        let bits = match LEVELS {
                            3 => target.select(digits, first, last),
                            _ => digits.and(first),
                        };
                        *counts = target.count(*counts, bits, 0);
                        if LEVELS == 4 {
                            *counts = target.count(*counts, digits.and(last), 1);
                        }
                    }
                }
            },
        );
        let factor = target.splat([self.operands.factor(), 0]);
        tile.add_with_window_terms::<T, NR>(
            target,
            #[inline(always)]
            |row, index| target.totals(counts[row][index]).dot_i16(factor),
        );
    }
}

impl<T: Popcount, const LEVELS: usize, const WORDS: usize, const NR: usize>
    BitPlanes<T, LEVELS, WORDS, NR>
{
    /// Writes each cell's words and its term. A vector of channels makes so many `STEPS`.
    #[inline(always)]
    fn split<const STEPS: usize>(
        &self,
        target: T,
        band: &[u8],
        cells: usize,
        packed: &mut PackedInput,
    ) {
        let LowBit { digits: Digits { least, gap, top }, encoding, channels } = self.operands;
        // What each one in the first and in the last word adds to a cell's term.
        let worth = [least, if LEVELS == 3 { -least - gap * top as i32 } else { 2 * least }];
        let steps = self.layout.run_steps();
        let (out, terms) = packed.reserve_with_terms::<[u32; WORDS]>(cells * steps, cells);
        for (cell, term) in terms.iter_mut().enumerate() {
            let mut sum = 0i32;
            for piece in 0..channels.div_ceil(64) {
                let bytes = target.load(&first_bytes::<64>(&band[cell * channels + 64 * piece..]));
                let inside = u64::MAX >> (64 * (piece + 1)).saturating_sub(channels);
                let last = target.bit_plane(bytes, 1) & inside;
                let first =
                    target.bit_plane(bytes, 0) & if LEVELS == 3 { inside ^ last } else { inside };
                // Steps past the cell's end are overwritten by the next cell's.
                let out = &mut out[cell * steps + piece * STEPS..][..STEPS];
                for (word, bits) in [first, last].into_iter().enumerate().take(WORDS) {
                    sum = sum.wrapping_add(bits.count_ones() as i32 * worth[word]);
                    for (step, out) in out.iter_mut().enumerate() {
                        let bits = (bits >> (64 / STEPS * step)) as u32;
                        out[word] = if STEPS == 2 { bits } else { (bits & 0xffff) * 0x1_0001 };
                    }
                }
            }
            *term = sum.wrapping_mul(encoding.unit);
        }
    }
}

fn pack(layout: &Layout, digits: Digits, weights: Weights) -> Vec<Line> {
    let table = digits.table();
    let word = |weights: &[i16]| {
        // A digit's second one goes in the upper half.
        let ones =
            |weight: i16| [0u32, 1, 0x1_0001, 0][usize::from(table[usize::from(weight as u8)] & 3)];
        weights.iter().rfold(0, |word, &weight| word << 1 | ones(weight))
    };
    layout.pack(weights.integers(), digits.least as i16, |filter| filter, word)
}
