//! Running the kernels over the bags of one table or of many.

use std::ops::Range;

use bytemuck::Pod;
use demitasse_kernels::{Bags, Keys};

use super::shares::{Cells, TableBags};
use crate::context::Context;
use crate::error::{Result, bail};
use crate::tensor::{DType, TensorView, TensorViewMut, cast};

/// Refuses the first of the keys at `positions` that is not in `0..rows`.
pub(super) fn check_keys(
    cx: Context,
    keys: Keys,
    positions: Range<usize>,
    rows: usize,
) -> Result<()> {
    let outside = cx.sized_for(positions.len() / 4).find_least(positions.len(), |share| {
        let start = positions.start + share.start;
        let found = keys.part(start, share.len()).first_outside(cx.isa, rows);
        found.map(|(at, key)| (start + at, key))
    });
    if let Some((at, key)) = outside {
        bail!(Index, "keys[{at}] is {key}, but the table has {rows} rows");
    }
    Ok(())
}

/// A lookup whose keys are all in range. The weights have the type of the sums.
pub(super) struct Lookup<'a> {
    pub cells: Cells<'a>,
    pub keys: Keys<'a>,
    pub weights: Option<TensorView<'a>>,
    pub mean: bool,
}

impl<'a> Lookup<'a> {
    /// `out` has a row for each bag, in which the tables' sums lie side by side.
    pub(super) fn pool(&self, cx: Context, out: &mut TensorViewMut) {
        if out.view().is_empty() {
            return;
        }
        match out.dtype() {
            DType::F64 => self.pool_doubles(cx, out.values()),
            _ => self.pool_floats(cx, out.values()),
        }
    }

    fn pool_floats(&self, cx: Context, out: &mut [f32]) {
        let stride = self.cells.stride();
        let prefetch =
            |part: &TableBags<'a>| self.bags::<f32>(part).prefetch_rows(&part.table.table);
        self.cells.for_each_share(cx, out, |cells, out| {
            // Peeking asks for the next table's first rows, which arrive while this one is summed.
            let mut parts = self.cells.bags_in(cells).inspect(prefetch).peekable();
            cx.polling(|poll| {
                while let Some(part) = parts.next() {
                    parts.peek();
                    let out = &mut out[part.start..];
                    self.bags(&part).pool_rows(cx.isa, poll, &part.table.table, out, stride);
                }
            });
        });
    }

    fn pool_doubles(&self, cx: Context, out: &mut [f64]) {
        let stride = self.cells.stride();
        self.cells.for_each_share(cx, out, |cells, out| {
            cx.polling(|poll| {
                for part in self.cells.bags_in(cells) {
                    let table = (cast(part.table.table.bytes), part.table.table.padding);
                    self.bags(&part).pool_doubles(
                        cx.isa,
                        poll,
                        table,
                        &mut out[part.start..],
                        stride,
                    );
                }
            });
        });
    }

    fn bags<T: Pod>(&self, part: &TableBags<'a>) -> Bags<'a, T> {
        Bags {
            keys: self.keys,
            offsets: part.offsets,
            weights: self.weights.as_ref().map(TensorView::values),
            mean: self.mean,
            width: part.table.width,
        }
    }
}
