//! Replacing each byte by its entry in a table of 256.
//!
//! A shuffle reads only 16 entries, or 64 with VBMI. So each part of the table is looked up by a
//! byte's low bits, and then each of its high bits halves the candidates.

use crate::cpu::Isa;
use crate::simd::{Target, Task, Vector, dispatch};

/// Sets `out[i] = table[bytes[i]]`.
pub fn translate(isa: Isa, table: &[u8; 256], bytes: &[u8], out: &mut [u8]) {
    assert_eq!(bytes.len(), out.len());
    let ((bytes, rest), (out, out_rest)) = (bytes.as_chunks(), out.as_chunks_mut());
    out_rest.iter_mut().zip(rest).for_each(|(out, &byte)| *out = table[usize::from(byte)]);
    let translation = Translation { table, bytes, out };
    #[cfg(target_arch = "x86_64")]
    if let Some(target) = crate::simd::avx512::Vbmi::new(isa) {
        return translation.by_permutes(target);
    }
    dispatch(isa, translation);
}

struct Translation<'a> {
    table: &'a [u8; 256],
    bytes: &'a [[u8; 64]],
    out: &'a mut [[u8; 64]],
}

impl Translation<'_> {
    #[cfg(target_arch = "x86_64")]
    fn by_permutes<T: crate::simd::Permute>(self, target: T) {
        target.vectorize(
            #[inline(always)]
            || {
                let [a, b, c, d] = target.load_each::<[u8; 64], 4>(bytemuck::cast_ref(self.table));
                for (bytes, out) in self.bytes.iter().zip(self.out) {
                    let x = target.load(bytes);
                    let low = by_bit(x, 6, target.permute(a, x), target.permute(b, x));
                    let high = by_bit(x, 6, target.permute(c, x), target.permute(d, x));
                    *out = by_bit(x, 7, low, high).cast();
                }
            },
        );
    }
}

impl Task for Translation<'_> {
    type Output = ();

    fn run<T: Target>(self, target: T) {
        target.vectorize(
            #[inline(always)]
            || {
                let [a, b, c, d] = bytemuck::cast_ref(self.table);
                for (bytes, out) in self.bytes.iter().zip(self.out) {
                    let x = target.load(bytes);
                    let low = by_bit(x, 6, among_64(target, a, x), among_64(target, b, x));
                    let high = by_bit(x, 6, among_64(target, c, x), among_64(target, d, x));
                    *out = by_bit(x, 7, low, high).cast();
                }
            },
        );
    }
}

/// Looks up the low six bits of each byte.
#[inline(always)]
fn among_64<T: Target>(target: T, [a, b, c, d]: &[[u8; 16]; 4], x: T::Vector) -> T::Vector {
    let at = x.and(target.splat([15u8; 4]));
    let low = by_bit(x, 4, target.splat_block(a).shuffle(at), target.splat_block(b).shuffle(at));
    let high = by_bit(x, 4, target.splat_block(c).shuffle(at), target.splat_block(d).shuffle(at));
    by_bit(x, 5, low, high)
}

#[inline(always)]
fn by_bit<V: Vector>(x: V, bit: u32, clear: V, set: V) -> V {
    x.shl_i16(7 - bit).select_by_top_bit(set, clear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_gets_its_entry() {
        let table = std::array::from_fn(|byte| (byte * 73 + 11) as u8);
        for isa in Isa::supported() {
            for len in [0, 1, 63, 64, 65, 700] {
                let bytes: Vec<u8> = (0..len).map(|at| (at * 37 + at / 256) as u8).collect();
                let mut out = vec![0; len];
                translate(isa, &table, &bytes, &mut out);
                let expected = bytes.iter().map(|&byte| table[usize::from(byte)]);
                assert!(out.into_iter().eq(expected), "{isa:?}, length {len}");
            }
        }
    }
}
