//! Rows of a fixed length at even distances in a slice, whose bounds are checked once.
//!
//! The output stage does so little with a row that a check for each would be a fifth of its time.

/// The first `count` rows of `N` values, `stride` apart.
#[inline(always)]
pub(crate) fn rows<T, const N: usize>(
    values: &[T],
    stride: usize,
    count: usize,
) -> impl Iterator<Item = &[T; N]> {
    assert!(fits(values.len(), N, stride, count));
    // SAFETY: the last row ends inside `values`, and so does each one before it.
    (0..count).map(move |row| unsafe { &*values.as_ptr().add(row * stride).cast() })
}

/// Like [`rows`], for rows that do not overlap.
#[inline(always)]
pub(crate) fn rows_mut<T, const N: usize>(
    values: &mut [T],
    stride: usize,
    count: usize,
) -> impl Iterator<Item = &mut [T; N]> {
    assert!(stride >= N && fits(values.len(), N, stride, count));
    let start = values.as_mut_ptr();
    // SAFETY: the rows are inside `values`, which stays borrowed, and no two of them share a value.
    (0..count).map(move |row| unsafe { &mut *start.add(row * stride).cast() })
}

#[inline(always)]
fn fits(len: usize, row_len: usize, stride: usize, count: usize) -> bool {
    count == 0 || (count - 1).saturating_mul(stride).saturating_add(row_len) <= len
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_row_needs_no_gap_after_it() {
        let mut values = [0, 1, 2, 3, 4, 5, 6, 7];
        assert!(rows(&values, 3, 3).eq(&[[0, 1], [3, 4], [6, 7]]));
        rows_mut(&mut values, 3, 3).for_each(|row| *row = [9, 9]);
        assert_eq!(values, [9, 9, 2, 9, 9, 5, 9, 9]);
    }

    #[test]
    #[should_panic]
    fn a_row_past_the_end_is_refused() {
        let _ = rows::<_, 2>(&[0; 7], 3, 3);
    }

    #[test]
    #[should_panic]
    fn overlapping_rows_cannot_be_written() {
        let _ = rows_mut::<_, 2>(&mut [0; 7], 1, 2);
    }
}
