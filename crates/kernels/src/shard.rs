//! Sending rows to shards by key, and bringing them back.
//!
//! [`route`] divides each key once and records its shard, in a byte if that is enough. The other
//! kernels only follow those records. Rows are moved as bytes, whatever their type.

use bytemuck::Pod;
use fearless_simd::{dispatch, i8x64, prelude::*, u8x64};
use fearless_simd_macros::simd;

use crate::{Isa, Keys, prefetch};

/// How far ahead of a shard's cursor its memory is asked for, in bytes. The hardware follows only
/// a few streams by itself.
const AHEAD: usize = 256;

/// How far ahead memory that is read in order is asked for, in bytes.
const INPUT_AHEAD: usize = 2048;

/// The keys of one step of a loop. Those of 64 bits fill a cache line.
const STEP: usize = 8;

/// The keys that are divided in one way.
const BLOCK: usize = 128;

/// The bags whose lengths fill a cache line.
const BAGS: usize = 16;

/// The shard of each key.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant is named after its type")]
pub enum ShardIds<'a> {
    U8(&'a [u8]),
    U32(&'a [u32]),
}

/// Room for [`ShardIds`].
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant is named after its type")]
pub enum ShardIdsMut<'a> {
    U8(&'a mut [u8]),
    U32(&'a mut [u32]),
}

/// Evaluates `$body` with `$slice` as the contents of either variant.
macro_rules! either {
    ($value:expr, $enum:ident::{$first:ident, $second:ident}($slice:ident) => $body:expr) => {
        match $value {
            $enum::$first($slice) => $body,
            $enum::$second($slice) => $body,
        }
    };
}

/// Evaluates `$fixed` with `$Row` as an array of `$bytes` bytes if that is a common size, which
/// makes a copy a few moves in place of a call. Any other size evaluates `$other`.
macro_rules! match_row {
    ($bytes:expr, $Row:ident => $fixed:expr, _ => $other:expr) => {
        match_row!($bytes, $Row in [1, 2, 4, 8, 16, 32, 64] => $fixed, _ => $other)
    };
    ($bytes:expr, $Row:ident in [$($size:literal),+] => $fixed:expr, _ => $other:expr) => {
        match $bytes {
            $($size => {
                type $Row = [u8; $size];
                $fixed
            })+
            _ => $other,
        }
    };
}

/// Division that rounds down, as a product and a shift (Granlund and Montgomery, 1994).
#[derive(Clone, Copy)]
struct Divisor {
    value: i64,
    /// `2^(63 + shift) / value`, rounded up: exact for every dividend below `2^63`.
    reciprocal: u64,
    /// The same for 31 bits, whose products have vector instructions.
    small_reciprocal: u32,
    shift: u32,
}

impl Divisor {
    fn new(value: usize) -> Self {
        let shift = value.next_power_of_two().trailing_zeros();
        let reciprocal = (1u128 << (63 + shift)).div_ceil(value as u128) as u64;
        let small_reciprocal = (1u128 << (31 + shift)).div_ceil(value as u128) as u32;
        Self { value: value as i64, reciprocal, small_reciprocal, shift }
    }

    #[inline(always)]
    fn quotient(self, key: i64) -> i64 {
        // For a negative key, `floor(key / d) = !(!key / d)`, and `!key` is not negative.
        let sign = key >> 63;
        let doubled = ((key ^ sign) as u64) << 1;
        let high = ((u128::from(doubled) * u128::from(self.reciprocal)) >> 64) as u64;
        (high >> self.shift) as i64 ^ sign
    }

    #[inline(always)]
    fn remainder(self, key: i64) -> u32 {
        key.wrapping_sub(self.quotient(key).wrapping_mul(self.value)) as u32
    }

    /// Whether all of `keys` are in `0..2^31`.
    #[inline(always)]
    fn are_small<K: Copy + Into<i64>>(keys: &[K]) -> bool {
        keys.iter().fold(0, |bits, &key| bits | key.into()) >> 31 == 0
    }

    #[inline(always)]
    fn small_remainder(self, key: u32) -> u32 {
        let quotient = (u64::from(key) * u64::from(self.small_reciprocal)) >> (31 + self.shift);
        key - quotient as u32 * self.value as u32
    }
}

/// Writes each key's shard, which is its remainder by `counts.len()`, and each shard's number of keys.
pub fn route(isa: Isa, keys: Keys, ids: ShardIdsMut, counts: &mut [u64]) {
    counts.fill(0);
    either!(keys, Keys::{I32, I64}(keys) => match ids {
        ShardIdsMut::U8(ids) => {
            find_shards(isa, keys, ids, counts.len(), |shard| shard as u8);
            count_bytes(isa, ids, counts);
        }
        ShardIdsMut::U32(ids) => {
            find_shards(isa, keys, ids, counts.len(), |shard| shard);
            ids.iter().for_each(|&id| counts[shard(id)] += 1);
        }
    });
}

fn find_shards<K: Copy + Into<i64>, Id>(
    isa: Isa,
    keys: &[K],
    ids: &mut [Id],
    shards: usize,
    narrow: impl Fn(u32) -> Id,
) {
    assert_eq!(keys.len(), ids.len());
    let divisor = Divisor::new(shards);
    isa.vectorize(
        #[inline(always)]
        move || {
            for (keys, ids) in keys.chunks(BLOCK).zip(ids.chunks_mut(BLOCK)) {
                for line in (0..size_of::<[K; BLOCK]>()).step_by(64) {
                    prefetch(keys, (line + INPUT_AHEAD) / size_of::<K>());
                }
                let pairs = ids.iter_mut().zip(keys);
                if shards.is_power_of_two() {
                    pairs.for_each(|(id, &key)| {
                        *id = narrow(key.into() as u32 & (shards as u32 - 1))
                    });
                } else if Divisor::are_small(keys) {
                    pairs.for_each(|(id, &key)| {
                        *id = narrow(divisor.small_remainder(key.into() as u32))
                    });
                } else {
                    pairs.for_each(|(id, &key)| *id = narrow(divisor.remainder(key.into())));
                }
            }
        },
    );
}

fn count_bytes(isa: Isa, ids: &[u8], counts: &mut [u64]) {
    /// Up to here, a pass of vector comparisons for each shard is quicker than a store for each id.
    const FEW_SHARDS: usize = 32;

    if counts.len() > FEW_SHARDS {
        return ids.iter().for_each(|&id| counts[shard(id)] += 1);
    }
    dispatch!(isa.level, simd => compare_and_count(simd, ids, counts));
}

#[simd]
fn compare_and_count<S: Simd>(simd: S, ids: &[u8], counts: &mut [u64]) {
    let (lines, rest) = ids.as_chunks::<64>();
    rest.iter().for_each(|&id| counts[shard(id)] += 1);
    for lines in lines.chunks(i8::MAX as usize) {
        for (id, count) in (0..).zip(&mut *counts) {
            let mut found = i8x64::splat(simd, 0);
            for line in lines {
                found -= u8x64::load_array_ref(simd, line).simd_eq(id).to_vector();
            }
            *count += found.to_array().iter().map(|&lane| u64::from(lane as u8)).sum::<u64>();
        }
    }
}

impl ShardIds<'_> {
    /// The `len` ids from position `first` on.
    pub fn part(self, first: usize, len: usize) -> Self {
        match self {
            Self::U8(ids) => Self::U8(&ids[first..][..len]),
            Self::U32(ids) => Self::U32(&ids[first..][..len]),
        }
    }

    /// Appends each of `rows`, which is not empty, to its shard's part.
    pub fn split(self, rows: &[u8], parts: &mut [&mut [u8]]) {
        either!(self, Self::{U8, U32}(ids) => match_row!(rows.len() / ids.len(),
            Row => deal(ids, bytemuck::cast_slice(rows), |&row: &Row| row, parts),
            _ => deal_slices(ids, rows, parts)
        ));
    }

    /// Appends each key, divided by the number of shards and rounded down, to its shard's part.
    pub fn split_packed(self, keys: Keys, parts: &mut [&mut [u8]]) {
        let divisor = Divisor::new(parts.len());
        let narrow = move |&key: &i32| (divisor.quotient(key.into()) as i32).to_ne_bytes();
        let wide = move |&key: &i64| divisor.quotient(key).to_ne_bytes();
        either!(self, Self::{U8, U32}(ids) => match keys {
            Keys::I32(keys) => deal(ids, keys, narrow, parts),
            Keys::I64(keys) => deal(ids, keys, wide, parts),
        });
    }

    /// Fills each row of `out`, which is not empty, with the next row of its shard's part.
    pub fn merge(self, parts: &[&[u8]], out: &mut [u8]) {
        either!(self, Self::{U8, U32}(ids) => match_row!(out.len() / ids.len(),
            Row => collect::<_, Row>(ids, parts, bytemuck::cast_slice_mut(out)),
            _ => collect_slices(ids, parts, out)
        ));
    }

    /// Sets `lengths[shard][bag]` to the shard's number of keys in `offsets[bag]..offsets[bag + 1]`.
    pub fn count_by_bag(self, offsets: &[usize], lengths: &mut [&mut [i32]]) {
        // The shards' lengths may lie a power of two apart, and would evict each other from the cache.
        let mut counts = vec![[0; BAGS]; lengths.len()];
        for first in (0..offsets.len() - 1).step_by(BAGS) {
            let offsets = &offsets[first..offsets.len().min(first + BAGS + 1)];
            either!(self, Self::{U8, U32}(ids) => {
                for (bag, bounds) in (0..BAGS).zip(offsets.windows(2)) {
                    for &id in &ids[bounds[0]..bounds[1]] {
                        counts[shard(id)][bag] += 1;
                    }
                }
            });
            let bags = offsets.len() - 1;
            for (lengths, counts) in lengths.iter_mut().zip(&mut counts) {
                lengths[first..][..bags].copy_from_slice(&std::mem::take(counts)[..bags]);
            }
        }
    }
}

const PART_FITS: &str = "a part has a row for each of its keys";

#[inline(always)]
fn shard(id: impl Into<u32>) -> usize {
    id.into() as usize
}

/// Appends `row_of` each input to its shard's part.
///
/// A step claims all of its places before it writes to any. A cursor's load waits for the addresses
/// of all earlier stores, so with one row at a time, each row would wait for the one before.
fn deal<Id: Copy + Into<u32>, Input, Row: Pod>(
    ids: &[Id],
    inputs: &[Input],
    row_of: impl Fn(&Input) -> Row,
    parts: &mut [&mut [u8]],
) {
    let cursors = parts.iter_mut().map(|part| bytemuck::cast_slice_mut::<_, Row>(part).iter_mut());
    let mut cursors: Vec<_> = cursors.collect();
    let mut claim = |id: Id| cursors[shard(id)].next().expect(PART_FITS);
    let ((id_steps, last_ids), (steps, last)) =
        (ids.as_chunks::<STEP>(), inputs.as_chunks::<STEP>());
    for (&ids, inputs) in id_steps.iter().zip(steps) {
        prefetch(inputs, INPUT_AHEAD / size_of::<Input>());
        let places: [&mut Row; STEP] = std::array::from_fn(
            #[inline(always)]
            |at| claim(ids[at]),
        );
        for (place, input) in places.into_iter().zip(inputs) {
            prefetch(std::slice::from_ref(place), AHEAD / size_of::<Row>());
            *place = row_of(input);
        }
    }
    last_ids.iter().zip(last).for_each(|(&id, input)| *claim(id) = row_of(input));
}

fn deal_slices<Id: Copy + Into<u32>>(ids: &[Id], rows: &[u8], parts: &mut [&mut [u8]]) {
    for (&id, row) in ids.iter().zip(rows.chunks_exact(rows.len() / ids.len())) {
        let part = &mut parts[shard(id)];
        prefetch(part, AHEAD);
        part.split_off_mut(..row.len()).expect(PART_FITS).copy_from_slice(row);
    }
}

fn collect<Id: Copy + Into<u32>, Row: Pod>(ids: &[Id], parts: &[&[u8]], out: &mut [Row]) {
    let mut cursors: Vec<_> =
        parts.iter().map(|part| bytemuck::cast_slice::<_, Row>(part).iter()).collect();
    for (&id, out) in ids.iter().zip(out) {
        let cursor = &mut cursors[shard(id)];
        prefetch(cursor.as_slice(), AHEAD / size_of::<Row>());
        *out = *cursor.next().expect(PART_FITS);
    }
}

fn collect_slices<Id: Copy + Into<u32>>(ids: &[Id], parts: &[&[u8]], out: &mut [u8]) {
    let mut cursors = parts.to_vec();
    for (&id, out) in ids.iter().zip(out.chunks_exact_mut(out.len() / ids.len())) {
        let cursor = &mut cursors[shard(id)];
        prefetch(cursor, AHEAD);
        out.copy_from_slice(cursor.split_off(..out.len()).expect(PART_FITS));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn division_is_euclidean_up_to_the_extremes() {
        let mut random = Random(2);
        for shards in (1..70).chain([255, 256, 257, 65_537, (1 << 20) - 1, 1 << 20]) {
            let (divisor, d) = (Divisor::new(shards), shards as i64);
            let top = i64::MAX / d * d;
            let edges = [0, 1, d - 1, d, top - 1, top, i64::MAX];
            let others = [(); 20].map(|()| (random.below(1 << 31) as i64) << random.below(33));
            for key in edges.into_iter().chain(others).flat_map(|key| [key, -key, !key]) {
                assert_eq!(divisor.quotient(key), key.div_euclid(d), "{key} / {d}");
                assert_eq!(divisor.remainder(key) as i64, key.rem_euclid(d), "{key} % {d}");
            }
        }
    }

    #[test]
    fn small_and_large_keys_are_routed_and_counted_alike() {
        let mut random = Random(4);
        let small: Vec<i64> = (0..9000).map(|_| random.below(1 << 31) as i64).collect();
        let top: Vec<i64> = (1..600).map(|below| (1 << 31) - below).collect();
        let keys = [&small[..], &top, &[1 << 31], &top, &[-1], &[7; 9000]].concat();
        for isa in Isa::supported() {
            for shards in [1, 3, 8, 13, 32, 33, 255, 256, 257, 65_537] {
                let expected: Vec<u32> =
                    keys.iter().map(|key| key.rem_euclid(shards) as u32).collect();
                let mut expected_counts = vec![0; shards as usize];
                expected.iter().for_each(|&id| expected_counts[shard(id)] += 1);

                let (mut ids, mut counts) = (vec![0; keys.len()], vec![9; shards as usize]);
                if shards <= 256 {
                    let mut bytes = vec![0; keys.len()];
                    route(isa, Keys::I64(&keys), ShardIdsMut::U8(&mut bytes), &mut counts);
                    ids = bytes.into_iter().map(u32::from).collect();
                } else {
                    route(isa, Keys::I64(&keys), ShardIdsMut::U32(&mut ids), &mut counts);
                }
                assert!(ids == expected && counts == expected_counts, "{isa:?}, {shards}");
            }
        }
    }

    #[test]
    fn bags_are_counted_across_blocks() {
        let ids: Vec<u8> = (0..200u32).map(|at| (at * at % 7 % 3) as u8).collect();
        for bags in [0, 1, BAGS, 2 * BAGS + 1] {
            let offsets: Vec<usize> = (0..=bags).map(|bag| bag * bag / 6).collect();
            let mut lengths = [(); 3].map(|()| vec![9; bags]);
            ShardIds::U8(&ids)
                .count_by_bag(&offsets, &mut lengths.each_mut().map(|own| &mut own[..]));
            for (shard, lengths) in (0..).zip(lengths) {
                let count = |bag: &[usize]| {
                    ids[bag[0]..bag[1]].iter().filter(|&&id| id == shard).count() as i32
                };
                assert_eq!(lengths, offsets.windows(2).map(count).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn rows_of_every_size_go_to_their_shards_and_back() {
        let mut random = Random(3);
        let keys: Vec<i64> = (0..50).map(|_| random.below(99) as i64 - 50).collect();
        for (shards, size) in [1, 4, 7].into_iter().cycle().zip(1..=65) {
            let (mut ids, mut counts) = (vec![0; keys.len()], vec![9; shards]);
            route(
                Isa::best(None).unwrap(),
                Keys::I64(&keys),
                ShardIdsMut::U8(&mut ids),
                &mut counts,
            );
            let rows: Vec<u8> = (0..keys.len() * size).map(|_| random.below(256) as u8).collect();
            let mut parts: Vec<_> = counts.iter().map(|&n| vec![0; n as usize * size]).collect();
            let ids = ShardIds::U8(&ids);
            ids.split(&rows, &mut parts.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>());

            let mut expected = vec![Vec::<u8>::new(); shards];
            for (key, row) in keys.iter().zip(rows.chunks(size)) {
                expected[key.rem_euclid(shards as i64) as usize].extend(row);
            }
            assert_eq!(parts, expected);
            let mut merged = vec![0; rows.len()];
            ids.merge(&parts.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut merged);
            assert_eq!(merged, rows);
        }
    }
}
