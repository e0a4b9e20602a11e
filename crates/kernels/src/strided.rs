//! Rows at even distances in a slice, whose bounds are checked once.
//!
//! The epilogue does so little with a row that a check for each would be a fifth of its time.

use std::marker::PhantomData;

use bytemuck::Pod;

/// The first `count` values of type `T` in `bytes`, `stride` bytes apart. `T` must need no alignment.
#[inline(always)]
pub(crate) fn rows<T: Pod>(bytes: &[u8], stride: usize, count: usize) -> impl Iterator<Item = &T> {
    const { assert!(align_of::<T>() == 1) };
    let end = count.saturating_sub(1).saturating_mul(stride).saturating_add(size_of::<T>());
    assert!(count == 0 || end <= bytes.len());
    // SAFETY: the last row ends inside `bytes`, and so does each one before it.
    (0..count).map(move |row| unsafe { &*bytes.as_ptr().add(row * stride).cast() })
}

/// The first `N` bytes, or fewer and then zeros.
#[inline(always)]
pub(crate) fn first_bytes<const N: usize>(bytes: &[u8]) -> [u8; N] {
    #[cold]
    fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
        std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
    }
    bytes.first_chunk().copied().unwrap_or_else(|| padded(bytes))
}

/// A rectangle of a row-major matrix of bytes. Unlike a slice, it can be split between two columns,
/// so that threads can write the same rows.
#[derive(Debug)]
pub(crate) struct BlockMut<'a> {
    start: *mut u8,
    rows: usize,
    /// At most `stride`, so no two rows overlap.
    width: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: a block is the only way to its bytes, as a `&mut [u8]` is.
unsafe impl Send for BlockMut<'_> {}

impl<'a> BlockMut<'a> {
    /// The whole rows of `width` bytes, which must not be 0.
    pub(crate) fn new(bytes: &'a mut [u8], width: usize) -> Self {
        let rows = bytes.len() / width;
        Self { start: bytes.as_mut_ptr(), rows, width, stride: width, borrow: PhantomData }
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    /// Takes the first rows away.
    #[inline(always)]
    pub(crate) fn split_off_rows(&mut self, rows: usize) -> Self {
        assert!(rows <= self.rows);
        let taken = Self { rows, ..*self };
        (self.start, self.rows) = (self.start.wrapping_add(rows * self.stride), self.rows - rows);
        taken
    }

    /// Takes the first bytes of each row away.
    pub(crate) fn split_off_columns(&mut self, width: usize) -> Self {
        assert!(width <= self.width);
        let taken = Self { width, ..*self };
        (self.start, self.width) = (self.start.wrapping_add(width), self.width - width);
        taken
    }

    /// Lends some rows, from byte `column` on.
    #[inline(always)]
    pub(crate) fn part(&mut self, first_row: usize, rows: usize, column: usize) -> BlockMut<'_> {
        assert!(first_row <= self.rows && rows <= self.rows - first_row && column <= self.width);
        let start = self.start.wrapping_add(first_row * self.stride + column);
        BlockMut { start, rows, width: self.width - column, ..*self }
    }

    /// The first `len` bytes of each row.
    #[inline(always)]
    pub(crate) fn iter_mut(&mut self, len: usize) -> impl Iterator<Item = &mut [u8]> {
        assert!(len <= self.width);
        let Self { start, stride, .. } = *self;
        // SAFETY: the rows are inside the block, which stays borrowed, and no two of them overlap.
        (0..self.rows)
            .map(move |row| unsafe { std::slice::from_raw_parts_mut(start.add(row * stride), len) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_row_needs_no_gap_after_it() {
        assert!(rows::<[u8; 2]>(&[0, 1, 2, 3, 4, 5, 6, 7], 3, 3).eq(&[[0, 1], [3, 4], [6, 7]]));
    }

    #[test]
    #[should_panic]
    fn a_row_past_the_end_is_refused() {
        let _ = rows::<[u8; 2]>(&[0; 7], 3, 3);
    }

    #[test]
    fn split_blocks_cover_the_matrix_once() {
        let mut bytes = [0; 9];
        let mut rest = BlockMut::new(&mut bytes, 3);
        let (mut top, mut left) = (rest.split_off_rows(1), rest.split_off_columns(1));
        top.iter_mut(3).flatten().for_each(|byte| *byte += 1);
        left.iter_mut(1).flatten().for_each(|byte| *byte += 2);
        rest.iter_mut(2).flatten().for_each(|byte| *byte += 3);
        rest.part(1, 1, 1).iter_mut(1).flatten().for_each(|byte| *byte += 4);
        assert_eq!(bytes, [1, 1, 1, 2, 3, 3, 2, 3, 7]);
    }

    #[test]
    #[should_panic]
    fn a_neighbours_columns_cannot_be_written() {
        let _ = BlockMut::new(&mut [0; 6], 3).split_off_columns(1).iter_mut(2);
    }
}
