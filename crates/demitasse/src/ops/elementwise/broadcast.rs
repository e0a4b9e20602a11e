//! NumPy's broadcasting, one cache-sized tile at a time.
//!
//! An operand with the result's size lends its own memory. Any other is repeated into a buffer of
//! one tile, never to the full size. Where the tile is a multiple of the operand's period, as for
//! a scalar or a bias, that buffer is filled once.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::Zeroable;
use demitasse_kernels::{Isa, Stores, Stream, prefetch_row};
use smallvec::smallvec;

use super::stretch::StretchedOperand;
use super::tile::{Buffer, TILE, Tile, TileMut};
use crate::context::Context;
use crate::error::{Result, bail};
use crate::ops::List;
use crate::tensor::{DType, Shape, TensorView, TensorViewMut};

/// A result of this size is seldom in any cache. Prefetching slows a smaller one.
const UNCACHED_BYTES: usize = 16 << 20;

/// The elements that one step of a vectorized loop is likely to take.
const VECTOR: usize = 32;

/// The shape that all of `shapes` stretch to.
pub(crate) fn broadcast_shapes<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Shape> {
    let mut result = Shape::new();
    for shape in shapes {
        if result.is_empty() {
            result = Shape::from_slice(shape);
        }
        if result.iter().eq(shape) {
            continue;
        }
        let fits = |(&a, &b): (&usize, &usize)| a == b || a == 1 || b == 1;
        if !result.iter().rev().zip(shape.iter().rev()).all(fits) {
            bail!(
                Value,
                "shapes {result:?} and {shape:?} do not broadcast: from the right, sizes must be equal or 1"
            );
        }
        result.insert_many(0, std::iter::repeat_n(1, shape.len().saturating_sub(result.len())));
        for (size, &other) in result.iter_mut().rev().zip(shape.iter().rev()) {
            if *size == 1 {
                *size = other;
            }
        }
    }
    Ok(result)
}

/// Calls `apply` on each tile of `out` with the matching tile of each operand, which must broadcast
/// to it. `apply` gets stale values, and must write them all.
pub(crate) fn for_each_tile(
    cx: Context,
    operands: &[TensorView],
    out: &mut TensorViewMut,
    apply: &(dyn Fn(&[Tile], TileMut) + Sync),
) {
    let stores = Stores::for_bytes(out.as_bytes_mut().len());
    write_tiles(cx, operands, out, stores, apply);
}

/// Like [`for_each_tile`]. With [`Stores::Cached`], `apply` finds the values that `out` had.
pub(super) fn write_tiles(
    cx: Context,
    operands: &[TensorView],
    out: &mut TensorViewMut,
    stores: Stores,
    apply: &(dyn Fn(&[Tile], TileMut) + Sync),
) {
    let (dtype, shape) = (out.dtype(), out.shape());
    let (size, len) = (dtype.size(), shape.iter().product::<usize>());
    // For one tile of whole operands, lining them up would take longer than the work.
    if (1..=TILE).contains(&len) && operands.iter().all(|operand| operand.len() == len) {
        let tiles: List<Tile> = operands.iter().map(Tile::whole).collect();
        return apply(&tiles, TileMut { dtype, bytes: out.as_bytes_mut() });
    }
    let tiling = Tiling::new(cx.isa, operands, shape);
    let (tile_bytes, streams) = (tiling.tile_len * size, tiling.streams(stores, dtype));
    cx.sized_for(len / 4).for_each_share(out.as_bytes_mut(), tile_bytes, |first_tile, share| {
        let first = first_tile * tiling.tile_len;
        let positions = first..first + share.len() / size;
        if streams {
            return Stream::fill([share], |streams| {
                tiling.stream(positions, dtype, &mut streams[0], apply)
            });
        }
        tiling.walk(positions, &mut |range, tiles| {
            // The hardware stops fetching at the end of a page, which is about the end of a tile.
            if len * size >= UNCACHED_BYTES {
                let [a, b] = tiling.upcoming(range.end);
                for upcoming in [a, b, &share[(range.end - first) * size..]] {
                    prefetch_row(upcoming, 0, upcoming.len());
                }
            }
            let bytes = &mut share[(range.start - first) * size..][..range.len() * size];
            apply(tiles, TileMut { dtype, bytes });
        });
    });
}

/// Operands, lined up with the shape that they broadcast to.
pub(crate) struct Tiling<'a> {
    isa: Isa,
    sources: List<StretchedOperand<'a>>,
    tile_len: usize,
}

impl<'a> Tiling<'a> {
    pub(crate) fn new(isa: Isa, operands: &[TensorView<'a>], shape: &[usize]) -> Self {
        let sources: List<StretchedOperand> =
            operands.iter().map(|&operand| StretchedOperand::new(operand, shape)).collect();
        let periods = sources.iter().filter_map(StretchedOperand::period);
        let period = periods.filter(|period| (1..=TILE).contains(period)).max().unwrap_or(1);
        // Where there is room, a tile is whole vectors too, which leaves no scalar tail.
        let in_vectors = period << VECTOR.ilog2().saturating_sub(period.trailing_zeros());
        let unit = if in_vectors <= TILE { in_vectors } else { period };
        Self { isa, sources, tile_len: TILE / unit * unit }
    }

    /// Cuts `positions` of the result into tiles, and calls `visit` with each one's positions and
    /// the operands' elements there.
    pub(crate) fn walk(
        &self,
        positions: Range<usize>,
        visit: &mut dyn FnMut(Range<usize>, &[Tile]),
    ) {
        // Whether each source's buffer holds what every tile needs.
        let mut are_filled: List<bool> = smallvec![false; self.sources.len()];
        with_buffers(self.sources.len(), |buffers| {
            for start in positions.clone().step_by(self.tile_len) {
                let range = start..positions.end.min(start + self.tile_len);
                let mut tiles = List::new();
                for ((source, buffer), is_filled) in
                    self.sources.iter().zip(&mut *buffers).zip(&mut are_filled)
                {
                    if !*is_filled {
                        if let Some(tile) = source.lend(range.clone()) {
                            tiles.push(tile);
                            continue;
                        }
                        source.fill(self.isa, range.clone(), buffer);
                        *is_filled = source
                            .period()
                            .is_some_and(|period| self.tile_len.is_multiple_of(period));
                    }
                    tiles.push(Tile::in_buffer(buffer, source.dtype(), range.len()));
                }
                visit(range, &tiles);
            }
        });
    }

    /// Whether a result that is best written with `stores` goes through a [`Stream`].
    pub(super) fn streams(&self, stores: Stores, dtype: DType) -> bool {
        stores == Stores::Streaming && (self.tile_len * dtype.size()).is_multiple_of(Stream::STORE)
    }

    /// Has `apply` compute each tile of `positions` in a buffer, and appends that to `stream`.
    fn stream(
        &self,
        positions: Range<usize>,
        dtype: DType,
        stream: &mut Stream,
        apply: &dyn Fn(&[Tile], TileMut),
    ) {
        with_buffers(1, |buffers| {
            self.walk(positions, &mut |range, tiles| {
                apply(tiles, TileMut::in_buffer(&mut buffers[0], dtype, range.len()));
                let result = Tile::in_buffer(&buffers[0], dtype, range.len());
                stream.append(result.bytes, self.upcoming(range.end));
            });
        });
    }

    /// The memory from `position` on of the first two operands that are not stretched. The hardware is
    /// left to fetch any others.
    pub(super) fn upcoming(&self, position: usize) -> [&'a [u8]; 2] {
        let mut whole = self.sources.iter().filter_map(|source| source.rest(position));
        let first = whole.next().unwrap_or_default();
        [first, whole.next().unwrap_or(first)]
    }
}

/// Lends `count` buffers, which hold stale values. Calls may nest.
pub(super) fn with_buffers<R>(count: usize, work: impl FnOnce(&mut [Buffer]) -> R) -> R {
    /// More than all but the widest chains need.
    const MAX_IDLE: usize = 16;
    thread_local!(static SPARE: RefCell<Vec<Vec<Buffer>>> = const { RefCell::new(Vec::new()) });

    let mut buffers = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
    if buffers.len() < count {
        buffers.resize(count, Buffer::zeroed());
    } else if buffers.len() > count.max(MAX_IDLE) {
        buffers.truncate(count.max(MAX_IDLE));
        buffers.shrink_to_fit();
    }
    let result = work(&mut buffers[..count]);
    SPARE.with_borrow_mut(|spare| spare.push(buffers));
    result
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::elementwise::testing::{broadcast_index, counting, shape_pairs};
    use crate::ops::elementwise::{Function, Sub};
    use crate::ops::evaluate_one;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn tiles_match_a_naive_loop((a, b) in shape_pairs()) {
            let cx = Context { threads: 3, ..Context::current().unwrap() };
            let result = evaluate_one(cx, &Sub, &[counting(&a, 1 << 20).view(), counting(&b, 1).view()]).unwrap();
            for (at, &value) in result.as_slice::<i64>().unwrap().iter().enumerate() {
                let (i, j) = (broadcast_index(&a, result.shape(), at), broadcast_index(&b, result.shape(), at));
                prop_assert_eq!(value, ((i as i64) << 20) - j as i64);
            }
        }
    }

    #[test]
    fn streamed_tiles_land_where_cached_ones_do() {
        for (cx, width) in Context::all().flat_map(|cx| [(cx, 3), (cx, 333), (cx, 2000)]) {
            let inputs = [counting(&[101, width], 1 << 20), counting(&[width], 1)];
            let inputs = inputs.each_ref().map(|input| input.view());
            let mut out = counting(&[101, width], 0);
            let apply = |tiles: &[Tile], out: TileMut| Sub.apply(cx.isa, tiles, out);
            write_tiles(cx, &inputs, &mut out.view_mut(), Stores::Streaming, &apply);
            assert!(out.as_bytes() == evaluate_one(cx, &Sub, &inputs).unwrap().as_bytes());
        }
    }

    #[test]
    fn one_against_zero_gives_zero() {
        assert_eq!(broadcast_shapes([&[3, 0][..], &[1]]).unwrap().as_slice(), [3, 0]);
        assert!(broadcast_shapes([&[0][..], &[2]]).is_err());
    }
}
