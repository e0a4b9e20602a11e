//! Low-bit products by table lookup.
//!
//! A few channels of a pixel define a [table](super::tables) of every sum that weights could make
//! of them. A filter's digits for those channels are an index into it. So one shuffle and one
//! addition do up to six products for each of 64 filters.
//!
//! The sums are bytes for a segment of steps, then 16 bits wide until the tile stores them.

use std::marker::PhantomData;

use super::low_bit::LowBit;
use super::tables::Tables;
use crate::gemm::kernel::{Cost, Kernel, Method, PackedInput};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::Problem;
use crate::gemm::tile::Tile;
use crate::simd::{LANES, Line, Target, Vector};

/// A cell's bytes are added up in pieces of this many.
const PIECE: usize = 64;

/// `VECTORS` is four times `NR`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lookup<T, L, const NR: usize, const VECTORS: usize> {
    layout: Layout,
    operands: LowBit,
    /// How many steps a byte can take, whatever the input.
    segment: usize,
    types: PhantomData<(T, L)>,
}

impl<T: Target, L: Tables<T>, const NR: usize, const VECTORS: usize> Kernel
    for Lookup<T, L, NR, VECTORS>
{
    type Target = T;
    const NAME: &str = L::NAME;
    const METHOD: Method = Method::Lookup;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        const { assert!(VECTORS == 4 * NR) };
        let operands = LowBit::new(problem)?;
        let channels = L::IN_STEP * L::TERMS / operands.digits.bits();
        let largest = (channels * operands.digits.top * operands.encoding.span).max(1);
        let input_bytes = size_of::<L::Input>();
        let step = Step { filters: VECTORS * LANES, channels, input_bytes, lines: NR };
        let layout = Layout::new(problem, InputForm::Steps, step, Some(operands.encoding));
        let (max_depth, taps_alternate) =
            (i16::MAX as usize / largest, input_bytes >= size_of::<Line>());
        let layout = Layout { max_depth, taps_alternate, ..layout };
        let segment = usize::from(u8::MAX) / largest;
        (segment > 0).then_some(Self { layout, operands, segment, types: PhantomData })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        // Widening takes three operations, with their loads and stores.
        let step = (L::STEP_OPS + 5.0 / self.segment as f32) * NR as f32;
        Cost { step, finish: 18.0 * NR as f32, pack_input: L::WRITE_OPS }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        pack(&self.layout, self.operands, weights)
    }

    fn pack_input(&self, target: T, band: &[u8], cells: usize, packed: &mut PackedInput) {
        let heaviest = add_up_cells(target, self.operands, band, cells, packed);
        packed.segment = self.segment.max(self.segment_within(heaviest));
        write_tables::<T, L>(target, &self.layout, self.operands, band, cells, packed);
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, tile: &mut Tile<MR>) {
        // The bytes added up as pairs, and the odd ones alone. The first wraps, but subtracting the
        // second from it, shifted, leaves the even bytes' sums.
        let mut words = [[[target.zero(); 2]; NR]; MR];
        while tile.has_steps_left() {
            let mut bytes = [[target.zero(); NR]; MR];
            tile.take_steps(
                target,
                tile.segment,
                #[inline(always)]
                |tables: [&L::Input; MR], indices: &[Line; NR]| {
                    let indices = target.load_each(indices);
                    for (bytes, tables) in bytes.iter_mut().zip(tables) {
                        for (bytes, indices) in bytes.iter_mut().zip(indices) {
                            *bytes = L::step(target, *bytes, tables, indices);
                        }
                    }
                },
            );
            for (words, bytes) in words.iter_mut().zip(bytes) {
                for ([pairs, odd], bytes) in words.iter_mut().zip(bytes) {
                    (*pairs, *odd) = (pairs.add_i16(bytes), odd.add_i16(bytes.shr_u16(8)));
                }
            }
            if 3 * MR * NR + 4 > T::Vector::REGISTERS {
                // The words belong in memory. Left to itself, the compiler spills each of them twice.
                std::hint::black_box(&mut words);
            }
        }
        // One product picks every other word and scales it.
        let factor = self.operands.factor();
        let factors = [target.splat([factor, 0]), target.splat([0, factor])];
        tile.add_with_window_terms::<T, VECTORS>(
            target,
            #[inline(always)]
            |row, index| {
                let [pairs, odd] = words[row][index / 4];
                let words = if index % 2 == 0 { pairs.sub_i16(odd.shl_i16(8)) } else { odd };
                words.dot_i16(factors[index / 2 % 2])
            },
        );
    }
}

impl<T, L, const NR: usize, const VECTORS: usize> Lookup<T, L, NR, VECTORS> {
    /// How many steps a byte can take if no piece of a cell adds up to more than `heaviest`. Real
    /// codes are mostly small, so this is about twice what the largest possible ones would allow.
    fn segment_within(&self, heaviest: usize) -> usize {
        let (LowBit { digits, channels, .. }, step) = (self.operands, self.layout.step.channels);
        // Each segment must start where a piece does, also after the tile has stored its sums.
        let is_aligned = !self.layout.taps_alternate
            && channels.is_multiple_of(PIECE)
            && PIECE.is_multiple_of(step)
            && self.layout.depth().is_multiple_of(PIECE / step);
        let pieces = usize::from(u8::MAX) / (heaviest * digits.top).max(1);
        if is_aligned { pieces * PIECE / step } else { 0 }
    }
}

fn pack(layout: &Layout, operands: LowBit, weights: Weights) -> Vec<Line> {
    let (table, bits) = (operands.digits.table(), operands.digits.bits());
    let index = |weights: &[i16]| {
        weights.iter().rfold(0, |index, &weight| index << bits | table[usize::from(weight as u8)])
    };
    // Widening splits even lanes from odd ones twice, and this order leaves the filters consecutive.
    let slot = |filter: usize| filter / 64 * 64 + filter % LANES * 4 + filter % 64 / LANES;
    layout.pack(weights.integers(), operands.digits.least as i16, slot, index)
}

fn write_tables<T: Target, L: Tables<T>>(
    target: T,
    layout: &Layout,
    LowBit { digits, channels, .. }: LowBit,
    band: &[u8],
    cells: usize,
    packed: &mut PackedInput,
) {
    let (cell_bytes, cell_tables) = (layout.cell_bytes(), layout.run_steps() * L::IN_STEP);
    let out = packed.reserve::<u8>(cells * cell_bytes);
    // Where no step straddles two cells, the band is written as one.
    let joined = if channels.is_multiple_of(layout.step.channels) { cells.max(1) } else { 1 };
    target.vectorize(
        #[inline(always)]
        || {
            let patterns = L::patterns(target, digits.bits());
            let (read, written) = (4 * L::TERMS / digits.bits(), 4 << L::TERMS);
            let len = (joined * cell_tables).div_ceil(4) * written;
            // Tables past a cell's end are overwritten by the next cell's.
            for cell in (0..cells).step_by(joined) {
                let (bytes, out) = (&band[cell * channels..], &mut out[cell * cell_bytes..][..len]);
                for (index, out) in out.chunks_exact_mut(written).enumerate() {
                    L::write(target, patterns, &bytes[index * read..], out);
                }
            }
        },
    );
}

/// Gives each cell its part of `least · A`. Returns the largest sum of a whole piece.
fn add_up_cells<T: Target>(
    target: T,
    LowBit { digits, encoding, channels }: LowBit,
    band: &[u8],
    cells: usize,
    packed: &mut PackedInput,
) -> usize {
    let factor = digits.least * encoding.unit;
    packed.cell_terms.resize(cells, 0);
    target.vectorize(
        #[inline(always)]
        || {
            let mut heaviest = 0;
            let cells = band.chunks_exact(channels.max(1)).filter(|_| channels > 0);
            for (term, cell) in packed.cell_terms.iter_mut().zip(cells) {
                let (pieces, rest) = cell.as_chunks::<PIECE>();
                let mut sum = 0;
                for piece in pieces {
                    let piece = target.load(piece).sum_u8();
                    (sum, heaviest) = (sum + piece, heaviest.max(piece));
                }
                if !rest.is_empty() {
                    sum += rest.iter().map(|&byte| u32::from(byte)).sum::<u32>();
                }
                *term = (sum as i32).wrapping_mul(factor);
            }
            heaviest as usize
        },
    )
}
