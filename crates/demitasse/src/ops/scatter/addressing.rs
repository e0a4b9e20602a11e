//! From an index to checked row numbers.

use std::fmt::Display;

use crate::context::Context;
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::ops::{Operand, UpdatedRows, resolve_axis};
use crate::tensor::{DType, Shape, Tensor, TensorView, match_dtype, strides};

/// How an index names parts of a tensor `x`. Negative entries count from the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Addressing {
    /// An index of shape `[n]`, `[n, 1]` or `[]` names slices along axis 0.
    Rows,
    /// The same with an index of any shape, and updates of any shape that has the right size.
    FlatRows,
    /// The index's last axis holds coordinates on the axes of `x` that follow the `batch_axes`
    /// leading ones, which the two have in common.
    Tuples { batch_axes: usize },
    /// Each entry names the element at its own position, but for the coordinate on `axis`.
    Elements { axis: i64 },
}

/// The rows that an index names, with `x` seen as a table whose rows have `width` elements.
pub(super) struct Rows<'a> {
    numbers: Numbers<'a>,
    pub width: usize,
}

enum Numbers<'a> {
    Borrowed(&'a [u64]),
    Computed(Tensor),
}

impl Rows<'_> {
    pub(super) fn numbers(&self) -> &[u64] {
        match &self.numbers {
            Numbers::Borrowed(numbers) => numbers,
            Numbers::Computed(numbers) => numbers.view().values(),
        }
    }
}

impl From<Rows<'_>> for UpdatedRows {
    fn from(rows: Rows) -> Self {
        Self { numbers: rows.numbers().to_vec(), width: rows.width }
    }
}

impl Addressing {
    pub(crate) const TUPLES: Self = Self::Tuples { batch_axes: 0 };

    /// Checks the index's type and shape, and gives the shape of all that it names in `x`.
    pub(super) fn named_shape(self, x: &[usize], index: Operand) -> Result<Shape> {
        let is_integer = !index.dtype.is_float() && index.dtype != DType::Bool;
        ensure!(is_integer, Type, "index is {}, but must be of an integer type", index.dtype);
        let (outer, indexed_axes) = self.split(x, index.shape)?;
        Ok(outer.iter().chain(&x[indexed_axes..]).copied().collect())
    }

    /// Checks every entry of an index that has passed [`Self::named_shape`].
    pub(super) fn rows<'a>(
        self,
        mut cx: Context,
        x: &[usize],
        index: TensorView<'a>,
    ) -> Result<Rows<'a>> {
        let (outer, indexed_axes) = self.split(x, index.shape())?;
        let (table, width) = (&x[..indexed_axes], x[indexed_axes..].iter().product());
        if let Some((numbers, len)) = self.unchecked_rows(x, index)
            && are_all_below(cx, numbers, len as u64)
        {
            return Ok(Rows { numbers: Numbers::Borrowed(numbers), width });
        }
        let mut numbers = cx.zeros(DType::U64, outer)?;
        let mut view = numbers.view_mut();
        match_dtype!(index.dtype(), I in integers => {
            let entries = Entries { values: index.values::<I>(), shape: index.shape() };
            match self {
                Self::Rows | Self::FlatRows => entries.tuples(table, 0, view.values()),
                Self::Tuples { batch_axes } => entries.tuples(table, batch_axes, view.values()),
                Self::Elements { axis } => entries.elements(x, resolve_axis(axis, x.len())?, view.values()),
            }
        })?;
        Ok(Rows { numbers: Numbers::Computed(numbers), width })
    }

    /// The entries and the number of rows, if each entry that is below that number is a row's own.
    pub(super) fn unchecked_rows<'a>(
        self,
        x: &[usize],
        index: TensorView<'a>,
    ) -> Option<(&'a [u64], usize)> {
        let is_plain = matches!(self.split(x, index.shape()), Ok((_, 1)))
            && matches!(index.dtype(), DType::I64 | DType::U64)
            && !matches!(self, Self::Tuples { batch_axes: 1.. });
        is_plain.then(|| (index.values(), x[0]))
    }

    /// The axes of the index that run over rows, and how many leading axes of `x` number the rows.
    fn split<'a>(self, x: &[usize], index: &'a [usize]) -> Result<(&'a [usize], usize)> {
        match self {
            Self::Rows | Self::FlatRows => {
                ensure!(!x.is_empty(), Value, "the indexed tensor is a scalar, but must have rows");
                match index {
                    _ if self == Self::FlatRows => Ok((index, 1)),
                    [] | [_] => Ok((index, 1)),
                    [_, 1] => Ok((&index[..1], 1)),
                    _ => bail!(Value, "index has shape {index:?}, but must be [n] or [n, 1]"),
                }
            }
            Self::Tuples { batch_axes } => {
                let Some((&depth, outer)) = index.split_last() else {
                    bail!(Value, "index is a scalar, but must have a last axis of coordinates");
                };
                ensure!(
                    outer.get(..batch_axes).is_some_and(|batch| x.starts_with(batch)),
                    Value,
                    "index has shape {index:?}, but must share {batch_axes} batch axes with shape {x:?}"
                );
                let axes = x.len() - batch_axes;
                ensure!(
                    depth <= axes,
                    Value,
                    "index holds tuples of {depth} coordinates, but shape {x:?} has {axes} axes to index"
                );
                Ok((outer, batch_axes + depth))
            }
            Self::Elements { axis } => {
                let axis = resolve_axis(axis, x.len())?;
                let fits = |other: usize| other == axis || index[other] <= x[other];
                ensure!(
                    index.len() == x.len() && (0..x.len()).all(fits),
                    Value,
                    "index has shape {index:?}, but must fit in shape {x:?} on all axes but {axis}"
                );
                Ok((index, x.len()))
            }
        }
    }
}

/// Whether each entry is in `0..len`, for a `len` below 2^63.
fn are_all_below(cx: Context, entries: &[u64], len: u64) -> bool {
    let last = len.wrapping_sub(1);
    let bad_share = cx.sized_for(entries.len() / 4).find_least(entries.len(), |share| {
        let entries = &entries[share];
        // The top bit is set in a negative entry, and in `last - entry` for one that is too large.
        let flags = cx.isa.vectorize(
            #[inline(always)]
            || entries.iter().fold(0, |flags, &entry| flags | entry | last.wrapping_sub(entry)),
        );
        (flags >> 63 != 0).then_some(())
    });
    bad_share.is_none()
}

struct Entries<'a, I> {
    values: &'a [I],
    shape: &'a [usize],
}

impl<I: Copy + TryInto<i64> + Display> Entries<'_, I> {
    /// `table` is the shape of the axes that number the rows.
    fn tuples(&self, table: &[usize], batch_axes: usize, rows: &mut [u64]) -> Result<()> {
        let batches: usize = table[..batch_axes].iter().product();
        if rows.is_empty() || table.is_empty() {
            return Ok(());
        }
        let mut at = 0;
        for (batch, rows) in rows.chunks_mut(rows.len() / batches).enumerate() {
            for row in rows {
                *row = batch as u64;
                for (axis, &size) in table.iter().enumerate().skip(batch_axes) {
                    *row = *row * size as u64 + self.coordinate(at, axis, size)?;
                    at += 1;
                }
            }
        }
        Ok(())
    }

    fn elements(&self, x: &[usize], axis: usize, rows: &mut [u64]) -> Result<()> {
        let mut steps = strides(x);
        let stride = std::mem::take(&mut steps[axis]) as u64;
        let (mut position, mut offset) = (Shape::from_elem(0, x.len()), 0);
        for (at, row) in rows.iter_mut().enumerate() {
            *row = offset as u64 + self.coordinate(at, axis, x[axis])? * stride;
            for other in (0..x.len()).rev() {
                if position[other] + 1 < self.shape[other] {
                    position[other] += 1;
                    offset += steps[other];
                    break;
                }
                offset -= std::mem::take(&mut position[other]) * steps[other];
            }
        }
        Ok(())
    }

    /// Entry `at`, as a position on an axis of the given size.
    #[inline]
    fn coordinate(&self, at: usize, axis: usize, size: usize) -> Result<u64> {
        let entry = self.values[at].try_into().unwrap_or(i64::MAX);
        let position = (if entry < 0 { entry + size as i64 } else { entry }).cast_unsigned();
        if position < size as u64 {
            return Ok(position);
        }
        Err(out_of_range(self.shape, at, &self.values[at], axis, size))
    }
}

#[cold]
fn out_of_range(
    shape: &[usize],
    at: usize,
    entry: &dyn Display,
    axis: usize,
    size: usize,
) -> Error {
    let place: Vec<usize> =
        strides(shape).iter().zip(shape).map(|(stride, size)| at / stride % size).collect();
    let place = if place.is_empty() { String::new() } else { format!("{place:?}") };
    Error::new(
        ErrorKind::Index,
        format!("index{place} is {entry}, but axis {axis} has size {size}"),
    )
}
