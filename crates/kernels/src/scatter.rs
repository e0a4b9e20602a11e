//! Moving rows to and from a table, by row number.
//!
//! A scatter works on a [`Stripe`] of the table and passes over the updates to other rows. Threads that
//! take a stripe each never share a row, and each row gets its updates in their order.
//!
//! The updates that matter are first picked out in batches, without a branch. Their rows are then
//! known ahead, and are prefetched.

use crate::vectorizer::update_row;
use crate::{Isa, prefetch, prefetch_row};

/// How many updates are looked through at a time.
const BATCH: usize = 1024;

/// How many rows ahead of its use a row is prefetched.
const AHEAD: usize = 32;

/// How many updates of single elements ahead the updates and their row numbers are prefetched.
const INPUT_AHEAD: usize = 256;

/// Consecutive rows of a table, of `width` elements each, from row `first` on.
#[derive(Debug)]
pub struct Stripe<'a, T> {
    /// The elements of the rows.
    pub values: &'a mut [T],
    /// The table's number for the first row.
    pub first: usize,
    /// The elements in a row, which must not be 0.
    pub width: usize,
}

/// An update, and the row of the stripe that it goes to.
#[derive(Clone, Copy, Default)]
struct Move {
    row: usize,
    update: usize,
    clears: bool,
}

impl<T: Copy + Default> Stripe<'_, T> {
    /// Sets `table[rows[i]]` to `combine(table[rows[i]], updates[i])` for each `i` in turn. If
    /// `clears`, each of `rows` starts from zero.
    #[inline]
    pub fn accumulate(
        mut self,
        isa: Isa,
        (rows, updates): (&[u64], &[T]),
        clears: bool,
        combine: impl Fn(T, T) -> T,
    ) {
        let mut seen = (clears && self.width > 1).then(|| RowSet::new(self.len(), rows)).flatten();
        if clears && seen.is_none() {
            self.clear(rows);
        }
        if self.width == 1 {
            self.combine_elements(rows, updates, combine);
            return;
        }
        let (first, len, width) = (self.first, self.len(), self.width);
        for_each_batch(rows, first, len, false, &mut |moves| {
            if let Some(seen) = &mut seen {
                moves.iter_mut().for_each(|each| each.clears = seen.insert(each.row));
            }
            isa.vectorize_narrow(
                #[inline(always)]
                || {
                    for (at, each) in moves.iter().enumerate() {
                        self.prefetch(moves, at, updates);
                        let row = &mut self.values[each.row * width..][..width];
                        if each.clears {
                            row.fill(T::default());
                        }
                        update_row(row, &updates[each.update * width..][..width], &combine);
                    }
                },
            );
        });
    }

    /// Sets `table[rows[i]]` to `updates[i]`. The last update of a row wins.
    pub fn assign(self, rows: &[u64], updates: &[T]) {
        if self.width == 1 {
            self.combine_elements(rows, updates, |_, update| update);
            return;
        }
        let (first, len, width) = (self.first, self.len(), self.width);
        // Going backwards, only the first update that is met for each row has to be read.
        let mut seen = RowSet::new(len, rows);
        for_each_batch(rows, first, len, seen.is_some(), &mut |mut moves| {
            if let Some(seen) = &mut seen {
                let mut kept = 0;
                for at in 0..moves.len() {
                    moves[kept] = moves[at];
                    kept += usize::from(seen.insert(moves[at].row));
                }
                moves = &mut moves[..kept];
            }
            for (at, each) in moves.iter().enumerate() {
                self.prefetch(moves, at, updates);
                self.values[each.row * width..][..width]
                    .copy_from_slice(&updates[each.update * width..][..width]);
            }
        });
    }

    /// Sets each of `rows` to zero.
    pub fn clear(&mut self, rows: &[u64]) {
        self.for_each_row(rows, |row| row.fill(T::default()));
    }

    /// Calls `change` on each of `rows` that is in the stripe, as often as it is named.
    pub fn for_each_row(&mut self, rows: &[u64], change: impl Fn(&mut [T])) {
        let width = self.width;
        for_each_batch(rows, self.first, self.len(), false, &mut |moves| {
            for (at, each) in moves.iter().enumerate() {
                if let Some(later) = moves.get(at + AHEAD) {
                    prefetch_row(self.values, later.row, width);
                }
                change(&mut self.values[each.row * width..][..width]);
            }
        });
    }

    fn len(&self) -> usize {
        self.values.len() / self.width
    }

    /// Like [`Self::accumulate`], for rows of one element. Tells whether all of `rows` were in the stripe.
    pub fn combine_elements(
        self,
        rows: &[u64],
        updates: &[T],
        combine: impl Fn(T, T) -> T,
    ) -> bool {
        assert!(self.width == 1 && rows.len() == updates.len());
        let (Self { values, first, .. }, mut are_all_inside) = (self, true);
        let mut apply = |rows: &[u64], updates: &[T]| {
            for (&row, &update) in rows.iter().zip(updates) {
                match values
                    .get_mut(row.wrapping_sub(first as u64).try_into().unwrap_or(usize::MAX))
                {
                    Some(value) => *value = combine(*value, update),
                    None => are_all_inside = false,
                }
            }
        };
        // Single elements are independent enough for the CPU to overlap their loads by itself.
        let ((lines, last_rows), (blocks, last)) =
            (rows.as_chunks::<8>(), updates.as_chunks::<8>());
        for (rows, updates) in lines.iter().zip(blocks) {
            prefetch(rows, INPUT_AHEAD);
            prefetch(updates, INPUT_AHEAD);
            apply(rows, updates);
        }
        apply(last_rows, last);
        are_all_inside
    }

    #[inline(always)]
    fn prefetch(&self, moves: &[Move], at: usize, updates: &[T]) {
        if let Some(later) = moves.get(at + AHEAD) {
            prefetch_row(self.values, later.row, self.width);
            prefetch_row(updates, later.update, self.width);
        }
    }
}

/// Sets `out[i]` to `table[rows[i]]`, where rows have `width` elements, which must not be 0.
pub fn gather_rows<T: Copy>(table: &[T], width: usize, rows: &[u64], out: &mut [T]) {
    if width == 1 {
        return out.iter_mut().zip(rows).for_each(|(out, &row)| *out = table[row as usize]);
    }
    for (at, (out, &row)) in out.chunks_exact_mut(width).zip(rows).enumerate() {
        if let Some(&later) = rows.get(at + AHEAD) {
            prefetch_row(table, later as usize, width);
        }
        out.copy_from_slice(&table[row as usize * width..][..width]);
    }
}

/// Hands `apply` the updates to the `len` rows from `first` on, in order or else backwards.
fn for_each_batch(
    rows: &[u64],
    first: usize,
    len: usize,
    goes_backwards: bool,
    apply: &mut dyn FnMut(&mut [Move]),
) {
    let mut moves = vec![Move::default(); BATCH.min(rows.len())];
    let batches = rows.len().div_ceil(BATCH);
    for batch in 0..batches {
        let start = BATCH * if goes_backwards { batches - 1 - batch } else { batch };
        let mut count = 0;
        for (update, &row) in (start..).zip(&rows[start..rows.len().min(start + BATCH)]) {
            let row = (row as usize).wrapping_sub(first);
            moves[count] = Move { row, update, clears: false };
            count += usize::from(row < len);
        }
        if goes_backwards {
            moves[..count].reverse();
        }
        apply(&mut moves[..count]);
    }
}

/// One bit for each row.
struct RowSet(Vec<u64>);

impl RowSet {
    /// `None` if it would be larger than `rows`, since cost must follow the updates, not the table.
    fn new(len: usize, rows: &[u64]) -> Option<Self> {
        let words = len.div_ceil(64);
        (words <= rows.len()).then(|| Self(vec![0; words]))
    }

    /// Whether the row is new.
    #[inline]
    fn insert(&mut self, row: usize) -> bool {
        let (word, bit) = (&mut self.0[row / 64], 1 << (row % 64));
        let is_new = *word & bit == 0;
        *word |= bit;
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Depends on the order of the updates.
    fn mix(old: u32, update: u32) -> u32 {
        old.wrapping_mul(31).wrapping_add(update)
    }

    #[test]
    fn stripes_match_the_reference() {
        // Tables on both sides of the size up to which rows are tracked, and several batches.
        for (len, count) in [(5, 0), (5, 40), (700, 3), (700, 2 * BATCH + 7)] {
            for width in [1, 2, 16, 35, 144] {
                let rows: Vec<u64> =
                    (0..count).map(|i| ((i / 2).pow(2) * 7 % len) as u64).collect();
                let updates: Vec<u32> = (1..=(count * width) as u32).collect();
                let in_stripes = |scatter: &dyn Fn(Stripe<u32>)| {
                    let mut table = vec![9; len * width];
                    let (low, high) = table.split_at_mut(2 * width);
                    scatter(Stripe { values: low, first: 0, width });
                    scatter(Stripe { values: high, first: 2, width });
                    table
                };
                let reference = |clears: bool, combine: fn(u32, u32) -> u32| {
                    let mut table = vec![9; len * width];
                    let place = |at: usize| rows[at / width] as usize * width + at % width;
                    (0..updates.len()).filter(|_| clears).for_each(|at| table[place(at)] = 0);
                    for (at, &update) in updates.iter().enumerate() {
                        table[place(at)] = combine(table[place(at)], update);
                    }
                    table
                };
                let assigned = in_stripes(&|stripe| stripe.assign(&rows, &updates));
                assert_eq!(assigned, reference(false, |_, update| update));
                for (isa, clears) in
                    Isa::supported().into_iter().flat_map(|isa| [(isa, false), (isa, true)])
                {
                    let mixed = in_stripes(&|stripe| {
                        stripe.accumulate(isa, (&rows, &updates), clears, mix)
                    });
                    assert_eq!(mixed, reference(clears, mix), "{isa:?}, {count} x {width}");
                }
            }
        }
    }
}
