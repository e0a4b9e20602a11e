//! Looking up codes of 5 to 8 bits, a quad at a time.
//!
//! Each sixteen entries are four tables, one for each byte of a float. A shuffle looks all of a quad's codes
//! up in a table, and their high bits choose which results stay. That takes longer with more entries, so
//! with narrow vectors the longest codebooks are read an entry at a time, straight into registers.

use crate::simd::{Line, TRANSPOSE_BYTES, Target, Vector, unrolled};

/// The entries that one shuffle chooses from.
const TABLE: usize = 16;

pub(super) struct LongCodebook {
    /// Padded with zeros, so that any byte is a valid index.
    entries: [f32; 256],
    tables: [[[u8; TABLE]; 4]; 256 / TABLE],
    /// How many of those are in use. With none, the entries are read.
    table_count: usize,
}

impl LongCodebook {
    #[inline(always)]
    pub(super) fn new<T: Target>(given: &[f32]) -> Self {
        let given = &given[..given.len().min(256)];
        let most_tables = match (T::Vector::HAS_SHUFFLE, T::Vector::REGISTERS) {
            (false, _) => 0,
            (true, 32..) => 16,
            (true, _) => 4,
        };
        let count = given.len().div_ceil(TABLE);
        let table_count = if count <= most_tables { count } else { 0 };
        let mut book = Self { entries: [0.0; 256], tables: Default::default(), table_count };
        book.entries[..given.len()].copy_from_slice(given);
        let parts = book.entries.as_chunks::<TABLE>().0;
        for (tables, entries) in book.tables[..table_count].iter_mut().zip(parts) {
            for (byte, table) in tables.iter_mut().enumerate() {
                for (out, entry) in table.iter_mut().zip(entries) {
                    *out = (entry.to_bits() >> (8 * byte)) as u8;
                }
            }
        }
        book
    }

    /// The entries of each of a `quad`'s four columns.
    #[inline(always)]
    pub(super) fn look_up<T: Target>(&self, target: T, quad: &Line) -> [T::Vector; 4] {
        match T::Vector::HAS_SHUFFLE && (T::Vector::REGISTERS >= 32 || self.table_count > 0) {
            true => self.shuffle(target, target.load(quad)),
            false => target.load_entries(&self.entries, quad),
        }
    }

    #[inline(always)]
    fn shuffle<T: Target>(&self, target: T, codes: T::Vector) -> [T::Vector; 4] {
        // This brings each column's codes together, which is the order that the zips below need.
        let (codes, nibble) =
            (codes.shuffle(target.splat_block(&TRANSPOSE_BYTES)), target.splat([15u8; 4]));
        let (low, mut bytes) = (codes.and(nibble), [target.zero(); 4]);
        unrolled!(byte in 0..4 => {
            bytes[byte] = target.splat_block(&self.tables[0][byte]).shuffle(low);
        });
        // Its top bit is set for as long as the code lies in this table or a later one.
        let mut reaches = codes.shr_u16(4).and(nibble).add_i8(target.splat([0x7fu8; 4]));
        for tables in self.tables.iter().take(self.table_count).skip(1) {
            unrolled!(byte in 0..4 => {
                let found = target.splat_block(&tables[byte]).shuffle(low);
                bytes[byte] = reaches.select_by_top_bit(found, bytes[byte]);
            });
            reaches = reaches.add_i8(target.splat([0xffu8; 4]));
        }
        let (lows, highs) = (bytes[0].zip::<1>(bytes[1]), bytes[2].zip::<1>(bytes[3]));
        let ([a, b], [c, d]) = (lows[0].zip::<2>(highs[0]), lows[1].zip::<2>(highs[1]));
        [a, b, c, d]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::Isa;
    use crate::simd::{LANES, Task, dispatch};
    use crate::testing::Random;

    struct LookUp<'a>(&'a [f32], &'a Line);

    impl Task for LookUp<'_> {
        type Output = [[f32; LANES]; 4];

        fn run<T: Target>(self, target: T) -> Self::Output {
            target.vectorize(
                #[inline(always)]
                || LongCodebook::new::<T>(self.0).look_up(target, self.1).map(Vector::cast),
            )
        }
    }

    #[test]
    fn every_level_finds_the_entries() {
        let mut random = Random(3);
        for len in [1, 16, 17, 32, 50, 64, 65, 128, 129, 255, 256] {
            let entries: Vec<f32> = (0..len).map(|_| random.float()).collect();
            let mut quad = Line(std::array::from_fn(|_| random.below(len) as u8));
            quad.0[5] = (len - 1) as u8;
            let expected = std::array::from_fn(|column| {
                std::array::from_fn(|lane| entries[usize::from(quad.0[4 * lane + column])])
            });
            for isa in Isa::supported() {
                assert_eq!(dispatch(isa, LookUp(&entries, &quad)), expected, "{isa:?}, {len}");
            }
        }
    }
}
