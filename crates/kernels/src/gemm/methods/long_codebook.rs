//! Looking up codes of 5 to 8 bits, a quad at a time.
//!
//! Entries are cut into tables that one instruction chooses from. A quad's codes are looked up in each, and
//! their high bits choose which results stay. With AVX-512 a table has half of each of 64 floats. Elsewhere it
//! has one byte of each of sixteen, so the longest codebooks are quicker read an entry at a time.

use crate::simd::{Line, TRANSPOSE_BYTES, Target, Vector, unrolled};

/// The entries that one shuffle chooses from.
const TABLE: usize = 16;

/// The most such tables that are quicker than reading the entries.
const MAX_TABLES: usize = 4;

pub(super) struct LongCodebook {
    /// Padded with zeros, so that any byte is a valid index.
    entries: [f32; 256],
    /// The entries' low 16 bits, and their high ones.
    words: [[u16; 256]; 2],
    tables: [[[u8; TABLE]; 4]; MAX_TABLES],
    /// How many of those the entries would fill.
    table_count: usize,
}

impl LongCodebook {
    #[inline(always)]
    pub(super) fn new<T: Target>(given: &[f32]) -> Self {
        let given = &given[..given.len().min(256)];
        let table_count = given.len().div_ceil(TABLE);
        let mut book = Self {
            entries: [0.0; 256],
            words: [[0; 256]; 2],
            tables: Default::default(),
            table_count,
        };
        book.entries[..given.len()].copy_from_slice(given);
        if T::Vector::HAS_WIDE_LOOKUPS {
            for (at, bits) in book.entries.iter().map(|entry| entry.to_bits()).enumerate() {
                (book.words[0][at], book.words[1][at]) = (bits as u16, (bits >> 16) as u16);
            }
            return book;
        }
        let parts = book.entries.as_chunks::<TABLE>().0;
        for (tables, entries) in book.tables.iter_mut().zip(parts) {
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
        // This brings each column's codes together, which is the order that the zips below need.
        let codes = target.load(quad).shuffle(target.splat_block(&TRANSPOSE_BYTES));
        let [lows, highs] = if T::Vector::HAS_WIDE_LOOKUPS {
            let [early, late] = codes.zip::<1>(codes);
            let (early, late) = (self.by_words(target, early), self.by_words(target, late));
            [[early[0], late[0]], [early[1], late[1]]]
        } else if T::Vector::HAS_SHUFFLE && self.table_count <= MAX_TABLES {
            let bytes = self.by_bytes(target, codes);
            [bytes[0].zip::<1>(bytes[1]), bytes[2].zip::<1>(bytes[3])]
        } else {
            return target.load_entries(&self.entries, quad);
        };
        let ([a, b], [c, d]) = (lows[0].zip::<2>(highs[0]), lows[1].zip::<2>(highs[1]));
        [a, b, c, d]
    }

    /// The low and the high words of the entries, for `codes` that are in both bytes of each word.
    #[inline(always)]
    fn by_words<T: Target>(&self, target: T, codes: T::Vector) -> [T::Vector; 2] {
        let (mut words, second_bits) = ([target.zero(); 2], codes.add_i8(codes));
        unrolled!(word in 0..2 => {
            let tables: &[[[u16; 32]; 2]; 4] = bytemuck::cast_ref(&self.words[word]);
            let mut found = [T::Vector::lookup_16(target.load_each(&tables[0]), codes); 4];
            words[word] = found[0];
            if self.table_count * TABLE > 64 {
                unrolled!(at in 0..3 => {
                    found[at + 1] = T::Vector::lookup_16(target.load_each(&tables[at + 1]), codes);
                });
                let low = second_bits.select_by_top_bit(found[1], found[0]);
                words[word] = codes.select_by_top_bit(second_bits.select_by_top_bit(found[3], found[2]), low);
            }
        });
        words
    }

    /// Each byte of the entries.
    #[inline(always)]
    fn by_bytes<T: Target>(&self, target: T, codes: T::Vector) -> [T::Vector; 4] {
        let nibble = target.splat([15u8; 4]);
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
        bytes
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
