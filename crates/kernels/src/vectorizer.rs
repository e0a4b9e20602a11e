//! Steering the compiler's loop vectorizer.

use fearless_simd::{Simd, dispatch};

use crate::Isa;

impl Isa {
    /// Like [`Self::vectorize`], with vectors of at most 256 bits, for loops over a tensor's rows.
    ///
    /// Rows are often short and seldom start on a cache line. Nearly every 512-bit access then
    /// straddles two lines, and more of the row is left to the loop's tail.
    #[inline(always)]
    pub fn vectorize_narrow<R>(self, body: impl FnOnce() -> R) -> R {
        let level = self.level;
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        let level = level.as_avx2().map_or(level, Simd::level);
        dispatch!(level, simd => simd.vectorize(body))
    }
}

/// Running values that start on a cache line. A load is slow to follow a store that straddles two.
#[repr(align(64))]
pub(crate) struct Aligned<T>(pub T);

/// Keeps the compiler from running several turns of the enclosing loop in the lanes of a vector.
/// It emits no instruction, and the work within one turn is still vectorized.
///
/// A loop over blocks of a fixed length needs this. The loop within a block is unrolled first, which
/// leaves the loop over blocks as the innermost. With AVX-512 the compiler then gives each lane a
/// block of its own, and moves every element by a gather or a scatter, several times as slowly.
#[inline(always)]
pub(crate) fn keep_loop_scalar() {
    // SAFETY: there is no instruction. The compiler only has to assume that there is a side effect.
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// Sets `row[i] = f(row[i], values[i])`, as far as the shorter of them goes, in blocks of fixed lengths.
///
/// A plain loop is slow on short rows, and more so with wider vectors: it may take up to four
/// vectors' worth one element at a time, or with masked stores, which stall the next load.
#[inline(always)]
pub(crate) fn update_row<A: Copy, B: Copy>(row: &mut [A], values: &[B], f: impl Fn(A, B) -> A) {
    let len = row.len().min(values.len());
    let mut rest = (&mut row[..len], &values[..len]);
    if len >= 4 {
        rest = update_blocks::<A, B, 16>(rest, &f);
        if rest.0.is_empty() {
            return;
        }
        rest = update_blocks::<A, B, 8>(rest, &f);
        rest = update_blocks::<A, B, 4>(rest, &f);
    }
    update_blocks::<A, B, 1>(rest, &f);
}

/// Updates every whole block of `N` elements, and returns what is left.
#[inline(always)]
fn update_blocks<'a, A: Copy, B: Copy, const N: usize>(
    (row, values): (&'a mut [A], &'a [B]),
    f: &impl Fn(A, B) -> A,
) -> (&'a mut [A], &'a [B]) {
    let ((blocks, tail), (values, last)) = (row.as_chunks_mut::<N>(), values.as_chunks::<N>());
    for (block, values) in blocks.iter_mut().zip(values) {
        keep_loop_scalar();
        // A copy shows the compiler that the row does not overlap the values.
        let mut lanes = *block;
        for (lane, &value) in lanes.iter_mut().zip(values) {
            *lane = f(*lane, value);
        }
        *block = lanes;
    }
    (tail, last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_updates_each_element_once() {
        for isa in Isa::supported() {
            for len in 0..=160 {
                let values: Vec<u8> = (0..len).collect();
                let (mut bytes, mut words) = (vec![1u8; 150], vec![1u32; 150]);
                isa.vectorize(
                    #[inline(always)]
                    || {
                        update_row(&mut bytes, &values, |a, b| a + b);
                        update_row(&mut words, &values, |a, b| a + u32::from(b));
                    },
                );
                let expected = (0..150).map(|at| if at < len { 1 + at } else { 1 });
                assert!(bytes.into_iter().eq(expected.clone()), "{isa:?}, {len}");
                assert!(words.into_iter().eq(expected.map(u32::from)), "{isa:?}, {len}");
            }
        }
    }
}
