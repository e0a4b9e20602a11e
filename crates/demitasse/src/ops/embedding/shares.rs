//! Sharing the sums of several tables out among threads.
//!
//! The output has a cell for each bag of each table, and those of one bag lie side by side. A share is
//! a range of cells, so that even a single bag can use a thread for each table.

use std::ops::Range;

use super::table::Checked;
use crate::context::Context;

/// The bags of some tables. Each table has equally many.
#[derive(Clone, Copy)]
pub(super) struct Cells<'a> {
    pub tables: &'a [Checked<'a>],
    /// Table by table, where each bag's keys start, and then where the last one's end.
    pub offsets: &'a [usize],
}

/// The bags of one table that lie in one share.
pub(super) struct TableBags<'a> {
    pub table: &'a Checked<'a>,
    pub offsets: &'a [usize],
    /// Where the first bag's sums start in the share.
    pub start: usize,
}

impl<'a> Cells<'a> {
    /// The elements in a row of the output.
    pub(super) fn stride(self) -> usize {
        self.columns_before(self.tables.len())
    }

    /// Calls `work` with the cells of each share, and its part of `out`.
    pub(super) fn for_each_share<T: Send>(
        self,
        cx: Context,
        mut out: &mut [T],
        work: impl Fn(Range<usize>, &mut [T]) + Sync,
    ) {
        let count = self.offsets.len() - 1;
        let total = self.nanos_before(count);
        let (cx, mut start) = (cx.sized_for(total), 0);
        let shares = (1..cx.threads + 1).map_while(|share| {
            let is_last = share == cx.threads;
            let end = if is_last { count } else { self.cell_at(total / cx.threads * share) };
            let cells = std::mem::replace(&mut start, end)..end;
            let len = self.place(cells.end) - self.place(cells.start);
            Some((cells, out.split_off_mut(..len)?))
        });
        cx.for_each(shares, |(cells, out)| work(cells, out));
    }

    /// What each table has in `cells`, if anything.
    pub(super) fn bags_in(self, cells: Range<usize>) -> impl Iterator<Item = TableBags<'a>> {
        let (stride, origin, mut next_column) = (self.stride(), self.place(cells.start), 0);
        let bounds = self.bags_before(cells.start).zip(self.bags_before(cells.end));
        self.by_table().zip(bounds).filter_map(move |((table, offsets), (first, end))| {
            let column = next_column;
            next_column += table.width;
            (first < end && table.width > 0).then(|| TableBags {
                table,
                offsets: &offsets[first..=end],
                start: first * stride + column - origin,
            })
        })
    }

    /// Each table with its own offsets.
    pub(super) fn by_table(self) -> impl Iterator<Item = (&'a Checked<'a>, &'a [usize])> {
        let bags = (self.offsets.len() - 1) / self.tables.len();
        let offsets = move |index: usize| &self.offsets[index * bags..][..=bags];
        self.tables.iter().enumerate().map(move |(index, table)| (table, offsets(index)))
    }

    /// For each table, how many of its bags come before `cell`.
    fn bags_before(self, cell: usize) -> impl Iterator<Item = usize> + use<> {
        let (bag, table) = (cell / self.tables.len(), cell % self.tables.len());
        (0..self.tables.len()).map(move |index| bag + usize::from(index < table))
    }

    fn columns_before(self, table: usize) -> usize {
        self.tables[..table].iter().map(|table| table.width).sum()
    }

    /// Where `cell` starts in the output.
    fn place(self, cell: usize) -> usize {
        cell / self.tables.len() * self.stride() + self.columns_before(cell % self.tables.len())
    }

    /// About how long the cells before `cell` take. Much of that is waiting for rows, of any width.
    fn nanos_before(self, cell: usize) -> usize {
        let nanos = self.by_table().zip(self.bags_before(cell)).map(|((table, offsets), bags)| {
            (offsets[bags] - offsets[0] + bags).saturating_mul(4 + table.width / 8)
        });
        nanos.fold(0, usize::saturating_add)
    }

    /// The first cell that starts after at least `nanos` of work.
    fn cell_at(self, nanos: usize) -> usize {
        let (mut low, mut high) = (0, self.offsets.len() - 1);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) =
                if self.nanos_before(middle) < nanos { (middle + 1, high) } else { (low, middle) };
        }
        low
    }
}
