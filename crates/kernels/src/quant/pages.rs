//! The memory of a matrix.

use bytemuck::cast_slice;

use crate::heap::ask_for_huge_pages;
use crate::simd::Line;

/// Lines that start as zeros. The system makes their pages when they are first written, so several threads
/// can share that work, which is much of a load. A `Vec<Line>` would be filled at once.
#[derive(Debug)]
pub(super) struct Pages {
    bytes: Vec<u8>,
    /// Where the first line starts.
    start: usize,
    len: usize,
}

impl Pages {
    /// At least so many `bytes`.
    pub(super) fn zeros(bytes: usize) -> Self {
        let len = bytes.next_multiple_of(size_of::<Line>());
        let mut bytes = vec![0; len + size_of::<Line>()];
        ask_for_huge_pages(&mut bytes);
        Self { start: bytes.as_ptr().addr().wrapping_neg() % size_of::<Line>(), bytes, len }
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[self.start..self.start + self.len]
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..self.start + self.len]
    }

    #[inline(always)]
    pub(super) fn lines(&self) -> &[Line] {
        cast_slice(self.bytes())
    }
}

impl Clone for Pages {
    fn clone(&self) -> Self {
        let mut copy = Self::zeros(self.len);
        copy.bytes_mut().copy_from_slice(self.bytes());
        copy
    }
}

impl PartialEq for Pages {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}
