//! Maps positions in a broadcast result to an operand's elements.

use std::ops::Range;

use bytemuck::Pod;
use demitasse_kernels::Isa;
use smallvec::SmallVec;

use super::tile::{Buffer, Tile, TileMut};
use crate::tensor::{DType, TensorView, match_width};

/// How an operand's shape stretches to the result's.
pub(super) struct Stretch {
    /// The result's axes from the innermost. Neighbours that are both stretched, or both not, are
    /// merged, so the two kinds alternate.
    axes: SmallVec<[Axis; 4]>,
    /// The operand's elements repeat after this many of the result's.
    period: usize,
}

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    /// In the operand. It is 0 where the operand is stretched.
    stride: usize,
}

/// Consecutive rows of the result, and the operand's elements that they read.
pub(super) struct RowGroup {
    /// The rows' place among the positions that were asked for.
    pub positions: Range<usize>,
    pub elements: Range<usize>,
    /// Whether each row reads a single element. Otherwise each row reads all of them.
    pub is_one_per_row: bool,
}

impl Stretch {
    /// `None` if the operand has an element for each of the result's.
    pub(super) fn new(operand: &[usize], result: &[usize]) -> Option<Self> {
        if operand.iter().product::<usize>() == result.iter().product() {
            return None;
        }
        let mut axes = SmallVec::<[Axis; 4]>::new();
        let (mut stride, mut covered, mut period) = (1, 1, 1);
        let own_sizes = operand.iter().rev().chain(std::iter::repeat(&1));
        for (&size, &own) in result.iter().rev().zip(own_sizes).filter(|&(&size, _)| size != 1) {
            match axes.last_mut() {
                Some(inner) if (inner.stride == 0) == (own == 1) => inner.size *= size,
                _ => axes.push(Axis { size, stride: if own == 1 { 0 } else { stride } }),
            }
            stride *= own;
            covered *= size;
            if own != 1 {
                period = covered;
            }
        }
        Some(Self { axes, period })
    }

    /// Cuts `positions` into as few groups as the two innermost axes allow.
    pub(super) fn row_groups(&self, positions: Range<usize>) -> impl Iterator<Item = RowGroup> {
        let (row_len, is_one_per_row) = (self.axes[0].size, self.axes[0].stride == 0);
        let row_count = self.axes.get(1).map_or(1, |axis| axis.size);
        let mut done = 0;
        std::iter::from_fn(move || {
            let (position, left) = (positions.start + done, positions.len() - done);
            if left == 0 {
                return None;
            }
            let width = left.min(row_len - position % row_len);
            let rows_left = row_count - position / row_len % row_count;
            let rows = if width == row_len { rows_left.min(left / row_len) } else { 1 };
            let (first, offset) = (done, self.offset(position));
            done += rows * width;
            let elements = offset..offset + if is_one_per_row { rows } else { width };
            Some(RowGroup { positions: first..done, elements, is_one_per_row })
        })
    }

    fn offset(&self, mut position: usize) -> usize {
        let mut offset = 0;
        for &Axis { size, stride } in &self.axes {
            offset += position % size * stride;
            position /= size;
        }
        offset
    }

    /// The elements for `positions`, if they are consecutive.
    fn run(&self, positions: &Range<usize>) -> Option<Range<usize>> {
        let Axis { size: row_len, stride } = self.axes[0];
        let is_in_one_row = stride == 1 && positions.start % row_len + positions.len() <= row_len;
        is_in_one_row.then(|| self.offset(positions.start)).map(|at| at..at + positions.len())
    }

    fn fill<T: Pod>(&self, isa: Isa, values: &[T], positions: Range<usize>, out: &mut [T]) {
        for group in self.row_groups(positions) {
            let (values, out) = (&values[group.elements], &mut out[group.positions]);
            if group.is_one_per_row {
                let rows = out.chunks_exact_mut(out.len() / values.len());
                isa.vectorize(
                    #[inline(always)]
                    move || {
                        for (row, &value) in rows.zip(values) {
                            row.fill(value);
                        }
                    },
                );
            } else {
                out.chunks_exact_mut(values.len()).for_each(|row| row.copy_from_slice(values));
            }
        }
    }
}

/// An operand, as a function of the position in the result.
pub(super) struct StretchedOperand<'a> {
    operand: TensorView<'a>,
    stretch: Option<Stretch>,
}

impl<'a> StretchedOperand<'a> {
    pub(super) fn new(operand: TensorView<'a>, result: &[usize]) -> Self {
        Self { operand, stretch: Stretch::new(operand.shape(), result) }
    }

    /// The distance at which a stretched operand's elements repeat.
    pub(super) fn period(&self) -> Option<usize> {
        self.stretch.as_ref().map(|stretch| stretch.period)
    }

    /// The memory from `position` on, unless the operand is stretched.
    pub(super) fn rest(&self, position: usize) -> Option<&'a [u8]> {
        let start = position * self.operand.dtype().size();
        self.stretch.is_none().then(|| &self.operand.as_bytes()[start..])
    }

    /// The elements for `positions`, if the operand has them side by side.
    #[inline]
    pub(super) fn lend(&self, positions: Range<usize>) -> Option<Tile<'a>> {
        let run = match &self.stretch {
            Some(stretch) => stretch.run(&positions)?,
            None => positions,
        };
        let dtype = self.operand.dtype();
        let bytes = &self.operand.as_bytes()[run.start * dtype.size()..run.end * dtype.size()];
        Some(Tile { dtype, bytes })
    }

    /// Writes the elements for `positions`, which the operand could not lend.
    pub(super) fn fill(&self, isa: Isa, positions: Range<usize>, buffer: &mut Buffer) {
        let stretch = self.stretch.as_ref().expect("a whole operand is always lent");
        let out = TileMut::in_buffer(buffer, self.dtype(), positions.len());
        match_width!(self.dtype(), T => stretch.fill::<T>(isa, self.operand.values(), positions, out.values()));
    }

    pub(super) fn dtype(&self) -> DType {
        self.operand.dtype()
    }
}
