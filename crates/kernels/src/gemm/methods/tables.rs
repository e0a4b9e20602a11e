//! The tables of [`lookup`](super::lookup): their sizes, how they are written and how they are read.
//!
//! Each bit of an index selects a term, and its entry is the sum of the selected terms. With 1-bit
//! weights the terms are the channels' bytes `a0, a1, …`, and with 2-bit weights `a0, 2·a0, a1, 2·a1, …`.
//!
//! An entry is the sum of two halves, each with half of the terms. The halves of four tables are
//! computed in one vector, and then spread out by two shuffles. Multiplying the 16-bit lanes `[a, b]`
//! and `[b, _]` by `0x0101` and `0x0100` gives all four sums of two terms: `[a, a + b, 0, b]`.

use std::fmt::Debug;

use bytemuck::Pod;
use once_cell::race::OnceBox;

use crate::simd::{Line, Target, Vector};
use crate::strided::first_bytes;

/// A size of table, and the instruction that looks it up.
pub(crate) trait Tables<T: Target>: Copy + Debug + Send + Sync + 'static {
    const NAME: &str;
    /// The bits in an index.
    const TERMS: usize;
    /// How many tables a step reads. A byte of weights has an index for each.
    const IN_STEP: usize = 1;
    /// The operations for a vector of filters in a step, and for writing a step's tables.
    const STEP_OPS: f32;
    const WRITE_OPS: f32;
    /// A step's tables.
    type Input: Pod;
    /// The constants that [`Self::write`] keeps in registers.
    type Patterns: Copy;

    /// For weights of so many `bits`.
    fn patterns(target: T, bits: usize) -> Self::Patterns;

    /// Adds to each byte of `sums` the entries that the same byte of `indices` selects.
    fn step(target: T, sums: T::Vector, tables: &Self::Input, indices: T::Vector) -> T::Vector;

    /// Writes four tables, from the first of `bytes`. Where those end, zeros follow.
    fn write(target: T, patterns: Self::Patterns, bytes: &[u8], out: &mut [u8]);
}

/// Where the sums of two terms lie in their four bytes, by the bits that select the terms.
const PLACE: [usize; 4] = [2, 0, 3, 1];

/// Picks bytes from the input and multiplies them, as 16-bit lanes.
struct Terms {
    picks: Line,
    factors: Line,
}

impl Terms {
    /// Each four bytes get the sums of the two terms from `first_term(byte)` on.
    fn pairs(bits: usize, first_term: impl Fn(usize) -> usize) -> Self {
        let pick = |byte: usize| ((first_term(byte) + (byte % 4).min(1)) / bits) as u8;
        let factor = |byte: usize| [1, bits as u8, 0, bits as u8][byte % 4];
        Self { picks: Line(std::array::from_fn(pick)), factors: Line(std::array::from_fn(factor)) }
    }

    #[inline(always)]
    fn load<T: Target>(&self, target: T) -> [T::Vector; 2] {
        [target.load(&self.picks), target.load(&self.factors)]
    }
}

fn line(byte: impl Fn(usize) -> usize) -> Line {
    Line(std::array::from_fn(|at| byte(at) as u8))
}

/// Tables of 16 entries, for a byte shuffle.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tables16;

impl<T: Target> Tables<T> for Tables16 {
    const NAME: &str = "lookup16";
    const TERMS: usize = 4;
    const STEP_OPS: f32 = 2.0;
    const WRITE_OPS: f32 = 2.0;
    type Input = [u8; 16];
    type Patterns = [T::Vector; 4];

    #[inline(always)]
    fn step(target: T, sums: T::Vector, table: &[u8; 16], indices: T::Vector) -> T::Vector {
        sums.accumulate_i8(target.splat_block(table).shuffle(indices))
    }

    #[inline(always)]
    fn patterns(target: T, bits: usize) -> Self::Patterns {
        // A shuffle stays within 16 bytes, so a table's halves go where the table will be.
        static PAIRS: OnceBox<[Terms; 2]> = OnceBox::new();
        static SPREAD: OnceBox<[Line; 2]> = OnceBox::new();
        let pairs = PAIRS.get_or_init(|| {
            [1, 2].map(|bits| Terms::pairs(bits, |byte| byte / 16 * 4 + byte % 8 / 4 * 2)).into()
        });
        let spread = SPREAD.get_or_init(|| {
            [line(|byte| PLACE[byte % 4]), line(|byte| 4 + PLACE[byte / 4 % 4])].into()
        });

        let ([picks, factors], [low, high]) =
            (pairs[bits - 1].load(target), target.load_each(spread));
        [picks, factors, low, high]
    }

    #[inline(always)]
    fn write(target: T, [picks, factors, low, high]: Self::Patterns, bytes: &[u8], out: &mut [u8]) {
        let halves = target.splat_block(&first_bytes(bytes)).shuffle(picks).mul_i16(factors);
        out.copy_from_slice(&halves.shuffle(low).add_i8(halves.shuffle(high)).cast::<[u8; 64]>());
    }
}

/// Two of [`Tables16`] in a step, with an index in each half of a byte. With one row, no other pixel
/// shares a line of weights, so a large layer waits for memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PairedTables16;

impl<T: Target> Tables<T> for PairedTables16 {
    const NAME: &str = "lookup16-paired";
    const TERMS: usize = 4;
    const IN_STEP: usize = 2;
    const STEP_OPS: f32 = 7.0;
    const WRITE_OPS: f32 = 4.0;
    type Input = [[u8; 16]; 2];
    type Patterns = [T::Vector; 4];

    #[inline(always)]
    fn step(target: T, sums: T::Vector, tables: &Self::Input, indices: T::Vector) -> T::Vector {
        let nibble = target.splat([15u8; 4]);
        let sums = Tables16::step(target, sums, &tables[0], indices.and(nibble));
        Tables16::step(target, sums, &tables[1], indices.shr_u16(4).and(nibble))
    }

    #[inline(always)]
    fn patterns(target: T, bits: usize) -> Self::Patterns {
        Tables16::patterns(target, bits)
    }

    #[inline(always)]
    fn write(target: T, patterns: Self::Patterns, bytes: &[u8], out: &mut [u8]) {
        Tables16::write(target, patterns, bytes, out);
    }
}

/// Tables of 64 entries, for a permutation of a whole vector.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tables64;

#[cfg(target_arch = "x86_64")]
impl<T: crate::simd::Permute> Tables<T> for Tables64 {
    const NAME: &str = "lookup64";
    const TERMS: usize = 6;
    const STEP_OPS: f32 = 2.0;
    const WRITE_OPS: f32 = 6.0;
    type Input = [u8; 64];
    type Patterns = ([[T::Vector; 2]; 2], [T::Vector; 8]);

    #[inline(always)]
    fn step(target: T, sums: T::Vector, table: &[u8; 64], indices: T::Vector) -> T::Vector {
        sums.accumulate_i8(target.permute(target.load(table), indices))
    }

    #[inline(always)]
    fn patterns(target: T, bits: usize) -> Self::Patterns {
        // A half has eight bytes: the sums of a pair of terms, and then the same with a third. The
        // first half has terms 0, 1 and 2, and the second 4, 5 and 3, so no pair splits a weight.
        static TERMS: OnceBox<[[Terms; 2]; 2]> = OnceBox::new();
        static SPREAD: OnceBox<[[Line; 2]; 4]> = OnceBox::new();
        let terms = TERMS.get_or_init(|| {
            [1, 2]
                .map(|bits| {
                    let third = |byte: usize| byte / 16 * 6 + 2 + byte / 8 % 2;
                    let factor = |byte| {
                        if matches!(byte % 8, 4 | 6) { 1 << (third(byte) % bits) } else { 0 }
                    };
                    let thirds =
                        Terms { picks: line(|byte| third(byte) / bits), factors: line(factor) };
                    [Terms::pairs(bits, |byte| byte / 16 * 6 + byte / 8 % 2 * 4), thirds]
                })
                .into()
        });
        let spread = SPREAD.get_or_init(|| {
            [0, 16, 32, 48]
                .map(|start| {
                    let low = line(|entry| start + PLACE[entry % 4] + entry / 4 % 2 * 4);
                    [low, line(|entry| start + 8 + PLACE[entry / 16] + entry / 8 % 2 * 4)]
                })
                .into()
        });

        let ([pairs, thirds], spread) =
            (&terms[bits - 1], bytemuck::cast_ref::<_, [Line; 8]>(spread));
        ([pairs.load(target), thirds.load(target)], target.load_each(spread))
    }

    #[inline(always)]
    fn write(target: T, (terms, spread): Self::Patterns, bytes: &[u8], out: &mut [u8]) {
        let (bytes, mut halves) = (target.load(&first_bytes::<64>(bytes)), target.zero());
        for [picks, factors] in terms {
            halves = halves.add_i8(target.permute(bytes, picks).mul_i16(factors));
        }
        for (out, &[low, high]) in out.as_chunks_mut::<64>().0.iter_mut().zip(spread.as_chunks().0)
        {
            *out = target.permute(halves, low).add_i8(target.permute(halves, high)).cast();
        }
    }
}
