//! Decoding a [`QuantMatrix`] to bytes, half a unit at a time.

use crate::gemm::byte_values::ByteValues;
use crate::quant::strip::{Block, Strips, prefetch_after, quad};
use crate::quant::{QUADS, QuantMatrix, with_prefetch};
use crate::simd::{LANES, Line, Target, Vector, unrolled};

/// The quads in half a unit. Every block is made of such halves.
pub(super) const HALF: usize = QUADS / 2;

/// How many strips one row reads at once. Memory serves two long streams faster than one.
pub(super) const STREAMS: usize = 2;

/// How a kernel wants the weights.
#[derive(Clone, Copy, Debug)]
pub(super) struct ByteReader<T> {
    pub target: T,
    pub values: ByteValues,
    /// Whether the bytes will be read as signed.
    pub is_signed: bool,
}

impl<T: Target> ByteReader<T> {
    /// What each byte is XORed with: 0x80 if it must be 128 less to fit a signed one.
    #[inline(always)]
    fn flip(self) -> u8 {
        if self.is_signed && self.values.largest > i8::MAX as u8 { 0x80 } else { 0 }
    }

    /// What is added to a byte to give its value, apart from any block's own zero point.
    #[inline(always)]
    pub(super) fn shift(self) -> f32 {
        f32::from(self.flip()) - self.values.zero_point
    }

    /// The same, if it is one whole number for all blocks.
    pub(super) fn whole_shift(self) -> Option<i32> {
        self.values.whole_zero_point().map(|_| self.shift() as i32)
    }

    /// The scales and the shifts of one block's bytes.
    #[inline(always)]
    pub(super) fn block<const N: usize>(
        self,
        strips: Strips<N>,
        block: usize,
    ) -> [Block<T::Vector>; N] {
        let (Self { target, values, .. }, shift) = (self, self.target.splat(self.shift()));
        let mut blocks = strips.block(target, block);
        if values.unit != 1.0 {
            blocks
                .iter_mut()
                .for_each(|block| block.scales = block.scales.mul_f32(target.splat(values.unit)));
        }
        if values.has_zero_points {
            blocks.iter_mut().for_each(|block| block.shifts = shift.sub_f32(block.shifts));
        } else if !values.has_offsets {
            blocks.iter_mut().for_each(|block| block.shifts = shift);
        }
        blocks
    }

    /// A way to get [`Self::block`] for each block in turn.
    #[inline(always)]
    pub(super) fn blocks<const N: usize>(self, strips: Strips<'_, N>) -> Blocks<'_, T, N> {
        let plain_scales = strips
            .plain_scales()
            .filter(|_| !self.values.has_zero_points && !self.values.has_offsets);
        Blocks { reader: self, strips, plain_scales, unit: self.values.unit, shift: self.shift() }
    }

    #[inline(always)]
    pub(super) fn bytes<const BITS: usize, const N: usize>(
        self,
        strips: Strips<'_, N>,
    ) -> Bytes<'_, T, BITS, N> {
        let table = self.values.table.unwrap_or_default().map(|byte| byte ^ self.flip());
        let units = strips.codes().map(|lines| lines.as_chunks().0);
        Bytes { reader: self, table: self.target.splat_block(&table), units }
    }
}

/// The blocks of `N` strips.
pub(super) struct Blocks<'a, T, const N: usize> {
    reader: ByteReader<T>,
    strips: Strips<'a, N>,
    /// The scales, if a float16 is all that a block has. That is usual, and takes no further branch.
    plain_scales: Option<[&'a [[u8; 2 * LANES]]; N]>,
    unit: f32,
    shift: f32,
}

impl<T: Target, const N: usize> Blocks<'_, T, N> {
    /// Calls `visit` with each strip's number and its `block`.
    #[inline(always)]
    pub(super) fn visit(&self, block: usize, mut visit: impl FnMut(usize, Block<T::Vector>)) {
        let target = self.reader.target;
        if let Some(plain_scales) = &self.plain_scales {
            unrolled!(strip in 0..N => {
                let scales = target.load_halves(with_prefetch(&plain_scales[strip][block])).mul_f32(target.splat(self.unit));
                visit(strip, Block { scales, shifts: target.splat(self.shift) });
            });
        } else {
            let blocks = self.reader.block(self.strips, block);
            unrolled!(strip in 0..N => { visit(strip, blocks[strip]) });
        }
    }
}

/// The codes of `N` strips, as bytes.
pub(super) struct Bytes<'a, T: Target, const BITS: usize, const N: usize> {
    reader: ByteReader<T>,
    table: T::Vector,
    units: [&'a [[Line; BITS]]; N],
}

impl<T: Target, const BITS: usize, const N: usize> Bytes<'_, T, BITS, N> {
    /// Calls `visit` with each strip's number, and a way to get the quads of its `half`.
    #[inline(always)]
    pub(super) fn half(&self, half: usize, mut visit: impl FnMut(usize, Quads<T, BITS>)) {
        let Self { reader, table, units } = *self;
        // The two branches differ only in their constants.
        if half.is_multiple_of(2) {
            unrolled!(strip in 0..N => {
                let unit = &units[strip][half / 2];
                prefetch_after::<T>(unit);
                visit(strip, Quads { reader, table, unit, first: 0 });
            });
        } else {
            unrolled!(strip in 0..N => {
                visit(strip, Quads { reader, table, unit: &units[strip][half / 2], first: HALF });
            });
        }
    }
}

impl<T: Target, const BITS: usize> Bytes<'_, T, BITS, 1> {
    /// Writes the quads of a `unit` as one `strip` of a panel.
    #[inline(always)]
    pub(super) fn store_unit<const NR: usize>(
        &self,
        unit: usize,
        out: &mut [[Line; NR]; QUADS],
        strip: usize,
    ) {
        unrolled!(at in 0..2 => {
            self.half(2 * unit + at, #[inline(always)] |_, quads| quads.store(&mut out.as_chunks_mut().0[at], strip));
        });
    }
}

/// Half a unit of one strip.
#[derive(Clone, Copy)]
pub(super) struct Quads<'a, T: Target, const BITS: usize> {
    reader: ByteReader<T>,
    table: T::Vector,
    unit: &'a [Line; BITS],
    first: usize,
}

impl<T: Target, const BITS: usize> Quads<'_, T, BITS> {
    /// The quad at this `index` and the next.
    #[inline(always)]
    pub(super) fn pair(self, index: usize) -> [T::Vector; 2] {
        let (reader, first) = (self.reader, self.first + index);
        let [a, b] =
            [quad(reader.target, self.unit, first), quad(reader.target, self.unit, first + 1)];
        if BITS == 8 && reader.is_signed {
            let flip = reader.target.splat([reader.flip(); 4]);
            [a.add_i8(flip), b.add_i8(flip)]
        } else if BITS <= 4 && reader.values.table.is_some() {
            [self.table.shuffle(a), self.table.shuffle(b)]
        } else {
            [a, b]
        }
    }

    /// Writes the quads as one `strip` of a panel.
    #[inline(always)]
    pub(super) fn store<const NR: usize>(self, out: &mut [[Line; NR]; HALF], strip: usize) {
        let ([a, b], [c, d]) = (self.pair(0), self.pair(2));
        (out[0][strip], out[1][strip], out[2][strip], out[3][strip]) =
            (a.cast(), b.cast(), c.cast(), d.cast());
    }
}

/// Fills `out`, which has the sums of the strips from the `first` on, by calling `sums` for `N` of
/// them at a time.
#[inline(always)]
pub(super) fn for_each_stream<V: Vector, const N: usize>(
    matrix: &QuantMatrix,
    first: usize,
    out: &mut [Line],
    mut sums: impl FnMut(Strips<N>) -> [V; N],
) {
    let len = out.len().div_ceil(N);
    for index in 0..len {
        let places = std::array::from_fn(|stream| (index + stream * len).min(out.len() - 1));
        for (place, sums) in
            places.into_iter().zip(sums(matrix.strips(places.map(|at| first + at))))
        {
            out[place] = sums.cast();
        }
    }
}

/// The block that a `step` lies in, if blocks have so many `steps`.
#[inline(always)]
pub(super) fn block_of(step: usize, steps: usize) -> usize {
    if steps <= 2 { step >> (steps / 2) } else { step / steps }
}
