//! Runs of elements, which are all that a function sees of its operands and its result.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::tensor::{DType, TensorView, cast, cast_mut};

/// Elements in a tile. The tiles of several operands fit in the first-level cache together.
pub(super) const TILE: usize = 1024;

/// Room for one tile of any type. It is aligned so that no vector straddles two cache lines.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Buffer([u64; TILE]);

/// A run of one operand's elements, lined up with the result's.
#[derive(Clone, Copy)]
pub(crate) struct Tile<'a> {
    pub dtype: DType,
    pub(super) bytes: &'a [u8],
}

/// A run of the result's elements.
pub(crate) struct TileMut<'a> {
    pub dtype: DType,
    pub(super) bytes: &'a mut [u8],
}

impl<'a> Tile<'a> {
    pub(super) fn whole(operand: &TensorView<'a>) -> Self {
        Self { dtype: operand.dtype(), bytes: operand.as_bytes() }
    }

    /// The first `len` elements of a buffer.
    pub(super) fn in_buffer(buffer: &'a Buffer, dtype: DType, len: usize) -> Self {
        Self { dtype, bytes: &bytemuck::bytes_of(buffer)[..len * dtype.size()] }
    }

    pub(crate) fn part(self, range: Range<usize>) -> Self {
        let size = self.dtype.size();
        Self { bytes: &self.bytes[range.start * size..range.end * size], ..self }
    }

    /// The elements as a type that matches `dtype`. Bools are `u8`, and true is anything but 0.
    pub(crate) fn values<T: Pod>(self) -> &'a [T] {
        debug_assert_eq!(size_of::<T>(), self.dtype.size());
        cast(self.bytes)
    }
}

impl<'a> TileMut<'a> {
    /// The first `len` elements of a buffer.
    pub(super) fn in_buffer(buffer: &'a mut Buffer, dtype: DType, len: usize) -> Self {
        Self { dtype, bytes: &mut bytemuck::bytes_of_mut(buffer)[..len * dtype.size()] }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub(crate) fn part(&mut self, range: Range<usize>) -> TileMut<'_> {
        let size = self.dtype.size();
        TileMut { dtype: self.dtype, bytes: &mut self.bytes[range.start * size..range.end * size] }
    }

    pub(crate) fn values<T: Pod>(self) -> &'a mut [T] {
        debug_assert_eq!(size_of::<T>(), self.dtype.size());
        cast_mut(self.bytes)
    }
}
