"""Splitting keys among shards, putting their rows back in order, and pooling them."""

from typing import Any

import numpy as np

from .case import Array, Call, Case, normal, tensors, zipf
from .libraries import dt, jit, torch


@jit()
def partition_loop(
    lengths: Array, keys: Array, weights: Array, shards: int, pack: bool
) -> tuple[Array, ...]:
    counts, start = np.zeros((shards, len(lengths)), np.int32), 0
    cursor = np.zeros(shards + 1, np.int64)
    for bag, length in enumerate(lengths):
        for key in keys[start : start + length]:
            counts[key % shards, bag] += 1
        start += length
    for shard in range(shards):
        cursor[shard + 1] = cursor[shard]
        for count in counts[shard]:
            cursor[shard + 1] += count
    new_keys, new_weights = np.empty_like(keys), np.empty_like(weights)
    for i, key in enumerate(keys):
        quotient, shard = divmod(key, shards)
        new_keys[cursor[shard]], new_weights[cursor[shard]] = quotient if pack else key, weights[i]
        cursor[shard] += 1
    return counts, new_keys, new_weights


def partition(shards: int, pack: bool, bags: int = 0) -> Case:
    sizes = np.random.default_rng(2).geometric(1 / 21, bags) - 1 if bags else [1_000_000]
    lengths = np.array(sizes, np.int32)
    keys, weights = zipf(int(lengths.sum()), 1_000_000, 1.05), normal((int(lengths.sum()),))
    t_lengths, t_keys, t_weights = tensors(lengths.astype("i8"), keys, weights)
    (t_zero,) = tensors(np.zeros(1, "i8"))

    def by_sorting() -> tuple[Array, ...]:
        quotient = keys // shards  # NumPy vectorises the division, but not the remainder
        shard = keys - quotient * shards
        order = shard.astype("u1").argsort(kind="stable")
        cell = shard * bags + np.repeat(np.arange(bags), lengths) if bags else shard
        counts = np.bincount(cell, None, shards * len(lengths))
        return counts, (quotient if pack else keys)[order], weights[order]

    def bucketize() -> Any:
        fbgemm = torch.ops.fbgemm
        if pack:  # the plain form is quicker, but always packs
            return fbgemm.bucketize_sparse_features(t_lengths, t_keys, False, shards, t_weights)[:3]
        return fbgemm.block_bucketize_sparse_features(  # a block size of 0 means modulo
            t_lengths, t_keys, False, False, t_zero, shards, t_weights, keep_orig_idx=True
        )[:3]

    name = "lengths_partition" if bags else "partition"
    inputs = (lengths, keys, weights) if bags else (keys, weights)
    contenders: dict[str, Call] = {
        "numpy argsort": by_sorting,
        "fbgemm bucketize": bucketize,
        "loop": lambda: partition_loop(lengths, keys, weights, shards, pack),
        "demitasse": lambda: getattr(dt, name)(*inputs, shards=shards, pack=pack),
    }
    return Case(contenders, 24 * len(keys) + (1 + shards) * lengths.nbytes)


def gather_by_key(count: int, width: int, shards: int) -> Case:
    keys, rows = zipf(count, 1_000_000, 1.05), normal((count, width))
    inverse = np.empty(count, "i8")
    # The parts share one buffer, as an all-to-all delivers them.
    parts = np.split(rows, np.bincount(keys % shards).cumsum()[:-1])

    def source() -> Array:
        order = (keys - keys // shards * shards).astype("u1").argsort(kind="stable")
        inverse[order] = np.arange(count)
        return inverse

    contenders: dict[str, Call] = {
        "numpy take": lambda: rows.take(source(), axis=0),
        "torch index_select": lambda: torch.from_numpy(rows).index_select(0, *tensors(source())),
        "demitasse": lambda: dt.gather_by_key(keys, parts),
    }
    return Case(contenders, keys.nbytes + 2 * rows.nbytes)


def embedding_bag(rows: int, width: int, bags: int) -> Case:
    table = normal((rows, width))
    lengths = np.random.default_rng(2).geometric(1 / 20, bags).astype("i4")
    keys, offsets = zipf(int(lengths.sum()), rows, 1.05), np.append(0, lengths.cumsum())
    inputs = tensors(table, keys, offsets)
    contenders: dict[str, Call] = {
        "numpy reduceat": lambda: np.add.reduceat(table.take(keys, axis=0), offsets[:-1]),
        "torch embedding_bag": lambda: torch.embedding_bag(*inputs, include_last_offset=True)[0],
        "demitasse": lambda: dt.embedding_bag(table, keys, lengths),
    }
    return Case(contenders, keys.nbytes + 4 * width * (len(np.unique(keys)) + bags), tolerance=1e-5)
