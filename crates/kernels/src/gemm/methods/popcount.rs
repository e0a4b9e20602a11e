//! Products of 1-bit weights by counting bits.
//!
//! The input is split into bit planes. A step takes 32 channels of each plane, and counts the bits
//! that they share with each filter's digits. It needs no tables, so it wins where few filters would
//! share one, and its weights take one bit each.

use std::marker::PhantomData;

use super::low_bit::LowBit;
use crate::gemm::arch::vector::{LANES, Line, Popcount, Vector};
use crate::gemm::kernel::{Cost, Kernel, Method, PackedInput};
use crate::gemm::layout::{InputForm, Layout, Step, Weights};
use crate::gemm::problem::Problem;
use crate::gemm::tile::Tile;
use crate::strided::first_bytes;

const CHANNELS: usize = u32::BITS as usize;

#[derive(Clone, Copy, Debug)]
pub(crate) struct BitPlanes<T, const PLANES: usize, const NR: usize> {
    layout: Layout,
    operands: LowBit,
    target: PhantomData<T>,
}

impl<T: Popcount, const PLANES: usize, const NR: usize> Kernel for BitPlanes<T, PLANES, NR> {
    type Target = T;
    const NAME: &str = ["popcount", "popcount2"][PLANES - 1];
    const METHOD: Method = Method::Popcount;

    fn new(_: T, problem: &Problem) -> Option<Self> {
        let (operands, top) = (LowBit::new(problem)?, (1 << PLANES) - 1);
        let step =
            Step { filters: NR * LANES, channels: CHANNELS, input_bytes: 4 * PLANES, lines: NR };
        let layout = Layout::new(problem, InputForm::Steps, step, Some(operands.encoding));
        let layout = layout.no_deeper_than(T::CAPACITY / (8 * top));
        let fits = operands.digits.top == 1 && operands.encoding.span <= top;
        fits.then_some(Self { layout, operands, target: PhantomData })
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn cost(&self) -> Cost {
        Cost {
            step: (3 * PLANES * NR) as f32,
            finish: 3.0 * NR as f32,
            pack_input: 4.0 * PLANES as f32,
        }
    }

    fn pack_weights(&self, weights: Weights) -> Vec<Line> {
        pack(&self.layout, self.operands.digits.least as i16, weights)
    }

    fn pack_input(&self, target: T, band: &[u8], cells: usize, packed: &mut PackedInput) {
        self.operands.add_up_cells(target, band, cells, packed);
        let (channels, steps) = (self.operands.channels, self.layout.run_steps());
        let out = packed.reserve::<[u32; PLANES]>(cells * steps);
        // Where no step straddles two cells, the band is written as one.
        let joined = if channels.is_multiple_of(CHANNELS) { cells.max(1) } else { 1 };
        target.vectorize(
            #[inline(always)]
            || {
                for cell in (0..cells).step_by(joined) {
                    // Bits past the cell's end meet digits of zero.
                    let out =
                        &mut out[cell * steps..].as_chunks_mut().0[..(joined * steps).div_ceil(2)];
                    for (index, [first, second]) in out.iter_mut().enumerate() {
                        let bytes = first_bytes::<64>(&band[cell * channels + 64 * index..]);
                        for plane in 0..PLANES {
                            let bits = target.bit_plane(target.load(&bytes), plane);
                            (first[plane], second[plane]) =
                                (bits as u32, (bits >> CHANNELS) as u32);
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn tile<const MR: usize>(&self, target: T, mut tile: Tile<MR>) {
        let mut counts = [[target.zero(); NR]; MR];
        tile.for_each_step(
            target,
            #[inline(always)]
            |inputs: [&[[u8; 4]; PLANES]; MR], digits: &[Line; NR]| {
                let digits = target.load_each(digits);
                for (counts, planes) in counts.iter_mut().zip(inputs) {
                    for (plane, &bits) in planes.iter().enumerate() {
                        let bits = target.splat(bits);
                        for (counts, digits) in counts.iter_mut().zip(digits) {
                            *counts = target.count(*counts, bits.and(digits), plane);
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

fn pack(layout: &Layout, least: i16, weights: Weights) -> Vec<Line> {
    let bits =
        |weights: &[i16]| weights.iter().rfold(0, |bits, &w| bits << 1 | u32::from(w != least));
    layout.pack(weights.integers(), least, |filter| filter, bits)
}
