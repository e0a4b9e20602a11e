//! Splitting keys, and whatever goes with them, among shards.

use super::route::{Route, Routes};
use crate::context::Context;
use crate::error::{Result, ensure};
use crate::ops::keys::as_keys;
use crate::ops::lengths;
use crate::ops::{List, Operand, Operator, check_out, evaluate};
use crate::tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut};

/// Splits keys among shards, by their remainder in `0..shards`. Gives each shard's keys, in their
/// original order, followed by its rows of each extra.
///
/// `keys` is int32 or int64, has at least one axis, and is read flat. An extra is of any type, and
/// has the shape of `keys` followed by that of its rows. With `pack`, each key is divided by
/// `shards` and rounded down, which makes it a row of its shard's table.
///
/// ```
/// use demitasse::{Tensor, partition};
///
/// let keys = Tensor::new(&[3], vec![7i64, 4, -1])?;
/// let weights = Tensor::new(&[3], vec![0.1f32, 0.2, 0.3])?;
/// let shards = partition(keys.view(), &[weights.view()], 2, true)?;
/// assert_eq!(shards[1][0].as_slice::<i64>()?, [3, -1]);
/// assert_eq!(shards[1][1].as_slice::<f32>()?, [0.1, 0.3]);
/// # Ok::<(), demitasse::Error>(())
/// ```
pub fn partition(
    keys: TensorView,
    extras: &[TensorView],
    shards: usize,
    pack: bool,
) -> Result<Vec<Vec<Tensor>>> {
    Partition { has_lengths: false, pack }.by_shard(&[&[keys], extras].concat(), shards)
}

/// Like [`partition`], but lays the shards end to end, as an all-to-all exchange takes them.
/// Returns each shard's number of keys.
///
/// `out` has a tensor for the keys and one for each extra, whose first axis runs over all the keys.
pub fn partition_into(
    keys: TensorView,
    extras: &[TensorView],
    shards: usize,
    pack: bool,
    out: &mut [TensorViewMut],
) -> Result<Vec<usize>> {
    Partition { has_lengths: false, pack }.end_to_end(&[&[keys], extras].concat(), shards, out)
}

/// Like [`partition`], for 1-d keys that int32 `lengths` cut into consecutive bags. Each shard's
/// tensors start with its own lengths: how many keys of each bag it got.
pub fn lengths_partition(
    lengths: TensorView,
    keys: TensorView,
    extras: &[TensorView],
    shards: usize,
    pack: bool,
) -> Result<Vec<Vec<Tensor>>> {
    Partition { has_lengths: true, pack }.by_shard(&[&[lengths, keys], extras].concat(), shards)
}

/// Like [`partition_into`], for [`lengths_partition`]. `out` starts with a tensor of shape
/// `[shards, bags]` for the lengths.
pub fn lengths_partition_into(
    lengths: TensorView,
    keys: TensorView,
    extras: &[TensorView],
    shards: usize,
    pack: bool,
    out: &mut [TensorViewMut],
) -> Result<Vec<usize>> {
    let columns = [&[lengths, keys], extras].concat();
    Partition { has_lengths: true, pack }.end_to_end(&columns, shards, out)
}

/// Inputs: the outputs of [`Route`], and then the columns: lengths if there are any, keys, and
/// extras. Outputs: the first shard's part of each column, then the second's, and so on.
#[derive(Debug)]
pub(crate) struct Partition {
    pub has_lengths: bool,
    pub pack: bool,
}

impl Partition {
    /// The position of the keys among the columns.
    pub(crate) fn key_column(&self) -> usize {
        self.has_lengths.into()
    }

    fn by_shard(&self, columns: &[TensorView], shards: usize) -> Result<Vec<Vec<Tensor>>> {
        let cx = Context::current()?;
        let routes = Route::evaluate(cx, columns[self.key_column()], shards)?;
        let inputs = [&[routes[0].view(), routes[1].view()], columns].concat();
        let mut parts = evaluate(cx, self, &inputs)?.into_iter();
        Ok((0..shards).map(|_| parts.by_ref().take(columns.len()).collect()).collect())
    }

    fn end_to_end(
        &self,
        columns: &[TensorView],
        shards: usize,
        out: &mut [TensorViewMut],
    ) -> Result<Vec<usize>> {
        let (cx, keys) = (Context::current()?, columns[self.key_column()]);
        let routes = Route::evaluate(cx, keys, shards)?;
        let inputs = [&[routes[0].view(), routes[1].view()], columns].concat();
        let types = self.infer(&inputs.iter().map(|&input| input.into()).collect::<List<_>>())?;

        let (given, needed) = (out.len(), columns.len());
        ensure!(given == needed, Value, "out has {given} tensors, but must have {needed}");
        for (column, out) in out.iter().enumerate() {
            let mut whole = types[column].clone();
            if column < self.key_column() {
                whole.shape = [shards, columns[column].len()][..].into();
            } else {
                whole.shape[0] = keys.len();
            }
            check_out(out, &whole)?;
        }

        let mut unused: List<&mut [u8]> = out.iter_mut().map(|out| out.as_bytes_mut()).collect();
        let parts = types.iter().enumerate().map(|(index, part)| {
            let size = part.shape.iter().product::<usize>() * part.dtype.size();
            let bytes = unused[index % needed].split_off_mut(..size).expect("out was checked");
            TensorViewMut::from_bytes(part.dtype, &part.shape, bytes)
        });
        self.run(cx, &inputs, &mut parts.collect::<Result<Vec<_>>>()?)?;
        Ok(types.chunks(needed).map(|shard| shard[self.key_column()].shape[0]).collect())
    }
}

impl Operator for Partition {
    fn infer(&self, inputs: &[Operand]) -> Result<List<TensorType>> {
        let (lengths, by_key) = inputs[2..].split_at(self.key_column());
        let keys = by_key[0];
        ensure!(keys.rank() > 0, Value, "keys has shape [], but must have an axis");
        if let [lengths] = lengths {
            lengths.require_dtype("lengths", &[DType::I32])?;
            keys.dims::<1>("keys")?;
        }
        for (index, extra) in by_key[1..].iter().enumerate() {
            ensure!(
                extra.shape.starts_with(keys.shape),
                Value,
                "extra {index} has shape {:?}, but must start with the keys' shape {:?}",
                extra.shape,
                keys.shape
            );
        }

        let routes = Routes::new(inputs[0].values()?, inputs[1].values()?);
        let mut types = List::with_capacity(routes.shards * (inputs.len() - 2));
        for shard in 0..routes.shards {
            types.extend(lengths.iter().map(|lengths| match routes.shards {
                1 => lengths.with_shape(lengths.shape),
                _ => lengths.with_shape(&[lengths.len()]),
            }));
            let count = routes.count(shard);
            types.extend(by_key.iter().map(|column| {
                let mut part = column.with_shape(&column.shape[keys.rank() - 1..]);
                part.shape[0] = count;
                part
            }));
        }
        Ok(types)
    }

    fn run(&self, cx: Context, inputs: &[TensorView], outputs: &mut [TensorViewMut]) -> Result<()> {
        let (routes, columns) = (Routes::new(inputs[0], inputs[1]), &inputs[2..]);
        for (index, &column) in columns.iter().enumerate() {
            let parts = outputs[index..].iter_mut().step_by(columns.len());
            if index < self.key_column() {
                split_lengths(
                    cx,
                    routes,
                    column.values(),
                    parts.map(|part| part.values()).collect(),
                )?;
            } else {
                let pack = self.pack && index == self.key_column();
                split_rows(
                    cx,
                    routes,
                    column,
                    pack,
                    parts.map(|part| part.as_bytes_mut()).collect(),
                );
            }
        }
        Ok(())
    }
}

fn split_lengths(
    cx: Context,
    routes: Routes,
    lengths: &[i32],
    mut parts: Vec<&mut [i32]>,
) -> Result<()> {
    let offsets = lengths::offsets(lengths, routes.keys)?;
    let cx = cx.sized_for(routes.keys);
    let tasks = lengths::runs(&offsets, cx.threads).map(|(_, offsets)| {
        let parts = parts.iter_mut().map_while(|part| part.split_off_mut(..offsets.len() - 1));
        (offsets, parts.collect::<Vec<_>>())
    });
    cx.for_each(tasks, |(offsets, mut parts)| routes.ids.count_by_bag(offsets, &mut parts));
    Ok(())
}

fn split_rows(
    cx: Context,
    routes: Routes,
    rows: TensorView,
    pack: bool,
    mut parts: Vec<&mut [u8]>,
) {
    let bytes = rows.as_bytes();
    if bytes.is_empty() {
        return;
    }
    let row = bytes.len() / routes.keys;
    let tasks = routes.chunks().map(|chunk| {
        let sized = parts.iter_mut().zip(chunk.part_sizes(row));
        let parts: Vec<_> = sized.map_while(|(part, size)| part.split_off_mut(..size)).collect();
        (chunk, parts)
    });
    cx.sized_for(routes.keys / 2 + bytes.len() / 16).for_each(tasks, |(chunk, mut parts)| {
        if pack {
            chunk.ids.split_packed(as_keys(rows).part(chunk.first, chunk.len), &mut parts);
        } else {
            chunk.ids.split(&bytes[chunk.first * row..][..chunk.len * row], &mut parts);
        }
    });
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::gather_by_key;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn shards_match_a_filter_and_gather_undoes_them(
            bags in vec(vec(any::<i64>(), 0..5), 0..9),
            shards in prop_oneof![1..9usize, 255..259usize],
            width in 0..4usize,
        ) {
            let lengths = Tensor::vector(bags.iter().map(|bag| bag.len() as i32).collect());
            let keys = Tensor::vector(bags.concat());
            let rows = Tensor::new(&[keys.len(), width], (0..(keys.len() * width) as u16).collect())?;
            let parts = lengths_partition(lengths.view(), keys.view(), &[rows.view()], shards, true)?;
            let divisor = shards as i64;
            for (shard, part) in (0..).zip(&parts) {
                let is_own = |key: &&i64| key.rem_euclid(divisor) == shard;
                let counts = bags.iter().map(|bag| bag.iter().filter(is_own).count() as i32);
                let packed = bags.iter().flatten().filter(is_own).map(|key| key.div_euclid(divisor));
                prop_assert_eq!(part[0].as_slice::<i32>()?, counts.collect::<Vec<_>>());
                prop_assert_eq!(part[1].as_slice::<i64>()?, packed.collect::<Vec<_>>());
            }
            let parts: Vec<_> = parts.iter().map(|part| part[2].view()).collect();
            let gathered = gather_by_key(keys.view(), &parts)?;
            prop_assert_eq!((gathered.shape(), gathered.as_bytes()), (rows.shape(), rows.as_bytes()));
        }
    }

    #[test]
    fn many_chunks_keep_their_order_end_to_end() {
        let mut keys: Vec<i32> = (0..100_003i32).map(|i| i.wrapping_mul(0x3779_b1e3)).collect();
        let (input, mut out) = (Tensor::vector(keys.clone()), Tensor::vector(vec![0; keys.len()]));
        let counts = partition_into(input.view(), &[], 3, false, &mut [out.view_mut()]).unwrap();
        keys.sort_by_key(|key| key.rem_euclid(3));
        assert!(out.as_slice::<i32>().unwrap() == keys);
        let runs = keys.chunk_by(|a, b| a.rem_euclid(3) == b.rem_euclid(3));
        assert_eq!(counts, runs.map(<[i32]>::len).collect::<Vec<_>>());
    }
}
