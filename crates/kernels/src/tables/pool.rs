//! Sums of decoded rows over bags of keys.
//!
//! A bag is summed in registers, a few vectors of columns at a time, in the order of its keys. So a
//! result does not depend on how the bags are shared out. Every key must be in range.

use std::ops::Range;

use super::decoder::{Affine, Codebook, Decoder, Floats, Fused, Halves};
use super::format::{RowFormat, Table};
use super::widen::Widen;
use super::window::{FAR_AHEAD, Window};
use crate::bags::Bags;
use crate::prefetch::{prefetch, prefetch_far, prefetch_row};
use crate::simd::{self, LANES, Target, Vector};
use crate::{Isa, Poll};

/// The most vectors of sums that are held at once.
const MAX_VECTORS: usize = 4;

/// How many bags ahead the memory for their sums is asked for.
const BAGS_AHEAD: usize = 4;

/// The bytes of a cache line.
const LINE: usize = 64;

impl Bags<'_, f32> {
    /// Asks for the first rows, which [`Self::pool_rows`] would otherwise have to wait for.
    pub fn prefetch_rows(&self, table: &Table) {
        let (keys, row_bytes) = (self.span(), table.format.row_bytes(self.width));
        for key in keys.take(FAR_AHEAD).filter_map(|at| self.key(at)) {
            prefetch_row(table.bytes, key, row_bytes);
        }
    }

    /// Writes a row for each bag, at distances of `stride` in `out`. An empty bag gives zeros. The
    /// rest is left stale once `poll` says to stop.
    pub fn pool_rows(&self, isa: Isa, poll: &Poll, table: &Table, out: &mut [f32], stride: usize) {
        let job = Job { bags: *self, poll, table: *table, stride };
        macro_rules! try_each {
            ($($target:ty),*) => {$(
                if let Some(target) = <$target>::new(isa) {
                    return job.run(target, out);
                }
            )*};
        }
        #[cfg(target_arch = "x86_64")]
        try_each!(simd::avx512::Avx512, simd::avx2::Avx2, simd::sse::Sse2);
        #[cfg(target_arch = "aarch64")]
        try_each!(simd::aarch64::Neon);
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        try_each!(simd::other::Plain);
        unreachable!("every CPU has its architecture's baseline")
    }
}

#[derive(Clone, Copy)]
struct Job<'a, 'p> {
    bags: Bags<'a, f32>,
    poll: &'a Poll<'p>,
    table: Table<'a>,
    stride: usize,
}

/// Some columns of one block, in the rows of one bag.
struct Part {
    keys: Range<usize>,
    block: usize,
    column: usize,
}

/// What the innermost loop reads, other than the table.
struct Reader<'a> {
    window: Window<'a>,
    /// Only for rows that end within a vector.
    end: Option<&'a End>,
}

/// The last bytes of a table, followed by zeros, so that whole vectors can be read there.
struct End {
    start: usize,
    bytes: [u8; 2 * MAX_VECTORS * LINE],
}

impl End {
    fn of(table: &[u8]) -> Self {
        let start = table.len().saturating_sub(MAX_VECTORS * LINE);
        let mut end = Self { start, bytes: [0; _] };
        end.bytes[..table.len() - start].copy_from_slice(&table[start..]);
        end
    }
}

impl Job<'_, '_> {
    fn run<T: Widen>(self, target: T, out: &mut [f32]) {
        let width = self.bags.width;
        match self.table.format {
            RowFormat::F32 => self.pool(target, Floats, width, out),
            RowFormat::F16 => self.pool(target, Halves, width, out),
            RowFormat::Fused { bits: 2 } => self.pool(target, Fused::<2>, width, out),
            RowFormat::Fused { bits: 4 } => self.pool(target, Fused::<4>, width, out),
            RowFormat::Fused { .. } => self.pool(target, Fused::<8>, width, out),
            RowFormat::Affine { bits, is_signed, zero_points, scales } => {
                let (block, offset) = (scales.block, if is_signed { 128 } else { 0 });
                match bits {
                    1 => self.pool(target, Affine::<1> { offset, zero_points, scales }, block, out),
                    2 => self.pool(target, Affine::<2> { offset, zero_points, scales }, block, out),
                    4 => self.pool(target, Affine::<4> { offset, zero_points, scales }, block, out),
                    _ => self.pool(target, Affine::<8> { offset, zero_points, scales }, block, out),
                }
            }
            RowFormat::Codebook { bits, entries, scales } => {
                let block = scales.block;
                match bits {
                    1 => self.pool(target, Codebook::<1>::new(entries, scales), block, out),
                    2 => self.pool(target, Codebook::<2>::new(entries, scales), block, out),
                    4 => self.pool(target, Codebook::<4>::new(entries, scales), block, out),
                    _ => self.pool(target, Codebook::<8>::new(entries, scales), block, out),
                }
            }
            RowFormat::Computed(write_row) => self.pool_computed(write_row, out),
        }
    }

    /// A block has `block_len` columns.
    fn pool<T: Widen, D: Decoder<T>>(
        self,
        target: T,
        decoder: D,
        block_len: usize,
        out: &mut [f32],
    ) {
        let has_part_vector = !block_len.is_multiple_of(LANES);
        let end = has_part_vector.then(|| End::of(self.table.bytes));
        let reader = &mut Reader { window: Window::new(self.bags), end: end.as_ref() };
        target.vectorize(
            #[inline(always)]
            move || {
                for (bag, keys) in self.bags.ranges().enumerate() {
                    // A store that misses the cache would hold up all those after it.
                    for column in (0..self.bags.width).step_by(LANES) {
                        let at = (bag + BAGS_AHEAD) * self.stride + column;
                        prefetch_far(out.as_ptr().wrapping_add(at).cast());
                    }
                    let out = &mut out[bag * self.stride..][..self.bags.width];
                    let mut part = Part { keys, block: 0, column: 0 };
                    while part.column < out.len() {
                        // A bag may have any number of keys, and its rows any width.
                        if self.poll.stops(part.keys.len() * MAX_VECTORS) {
                            return;
                        }
                        let end = (part.block + 1) * block_len;
                        let rest = &mut out[part.column..end];
                        part.column += match rest.len().div_ceil(LANES) {
                            1 => self.sum::<T, D, 1>(target, &decoder, reader, &part, rest),
                            2 | 3 => self.sum::<T, D, 2>(target, &decoder, reader, &part, rest),
                            _ => {
                                self.sum::<T, D, MAX_VECTORS>(target, &decoder, reader, &part, rest)
                            }
                        };
                        part.block += usize::from(part.column == end);
                    }
                    self.bags.average(part.keys, self.table.padding, out);
                }
            },
        );
    }

    /// Writes `N` vectors of sums, or as much of them as `out` holds. Returns how many sums that is.
    #[inline(always)]
    fn sum<T: Widen, D: Decoder<T>, const N: usize>(
        &self,
        target: T,
        decoder: &D,
        Reader { window, end }: &mut Reader,
        part: &Part,
        out: &mut [f32],
    ) -> usize {
        let (Self { bags, table, .. }, vector_bytes) = (*self, LANES * D::BITS / 8);
        let row_bytes = bags.width * D::BITS / 8 + D::TRAILER;
        let (offset, len) = (part.column * D::BITS / 8, N * vector_bytes);
        // The last byte that matters, which with a trailer is the last of the row.
        let last = if D::TRAILER > 0 { row_bytes } else { row_bytes.min(offset + len) } - 1;
        let padding = table.padding.unwrap_or(usize::MAX);
        let from = |first: usize| table.bytes.get(first..).unwrap_or_default();
        let (columns, trailers) = (from(offset), from(row_bytes - D::TRAILER));
        let (mut sums, mut at) = ([target.zero(); N], part.keys.start);
        while at < part.keys.end {
            let ([keys, later_keys, far_keys], weights) = window.view(at..part.keys.end);
            at += keys.len();
            for (((&key, &later), &far), &weight) in
                keys.iter().zip(later_keys).zip(far_keys).zip(weights)
            {
                prefetch(columns, far * row_bytes);
                for line in 1..len.div_ceil(LINE) {
                    prefetch(columns, later * row_bytes + line * LINE);
                }
                prefetch(columns, later * row_bytes + (last - offset));
                decoder.prefetch(later, part.block);
                if key == padding {
                    continue;
                }
                let start = key * row_bytes;
                let trailer = if D::TRAILER > 0 { &trailers[start..][..D::TRAILER] } else { &[] };
                let shared = decoder.shared(target, trailer, key, part.block);
                // Lanes past the block's end get whatever follows it, and are not stored.
                let bytes = match columns[start..].get(..len) {
                    Some(bytes) => bytes,
                    None => {
                        let end = end.expect("whole vectors lie within the table");
                        &end.bytes[start + offset - end.start..][..len]
                    }
                };
                let weight = target.splat(weight);
                for (index, sum) in sums.iter_mut().enumerate() {
                    let values = decoder.decode(target, shared, &bytes[index * vector_bytes..]);
                    *sum = match D::MAY_FUSE {
                        true => values.mul_add_f32(weight, *sum),
                        false if bags.weights.is_none() => sum.add_f32(values),
                        false => sum.add_f32(values.mul_f32(weight)),
                    };
                }
            }
        }
        if let Some(out) = out.as_chunks_mut::<LANES>().0.first_chunk_mut::<N>() {
            for (out, sum) in out.iter_mut().zip(sums) {
                *out = sum.cast();
            }
            return N * LANES;
        }
        let mut lanes = [[0f32; LANES]; N];
        for (lanes, sum) in lanes.iter_mut().zip(sums) {
            *lanes = sum.cast();
        }
        out.copy_from_slice(&lanes.as_flattened()[..out.len()]);
        out.len()
    }

    fn pool_computed(self, write_row: &dyn Fn(usize, &mut [f32]), out: &mut [f32]) {
        let (Self { bags, table, .. }, mut row) = (self, vec![0.0; self.bags.width]);
        for (bag, keys) in bags.ranges().enumerate() {
            let out = &mut out[bag * self.stride..][..bags.width];
            out.fill(0.0);
            for at in keys.clone() {
                if self.poll.stops(bags.width) {
                    return;
                }
                let Some(key) = bags.key(at).filter(|&key| Some(key) != table.padding) else {
                    continue;
                };
                write_row(key, &mut row);
                let weight = bags.weights.map_or(1.0, |weights| weights[at]);
                out.iter_mut().zip(&row).for_each(|(sum, value)| *sum += weight * value);
            }
            bags.average(keys, table.padding, out);
        }
    }
}
