"""A lookup across ranks, by the cheaper of two routes.

By sums, each owner gets its keys of every bag, and returns a partial sum for every bag. By rows,
each owner gets its distinct keys and returns their rows, which the asking rank pools.

Ranks first swap a header of fixed size. It carries each rank's verdict on its own batch, so that
all of them raise or none does; the cost of each route, so that all choose alike; and the size of
every later message, since Gloo aborts the process on one that is longer than expected.

The batches here hold addresses (see `Layout.addresses`) in place of keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from demitasse import lengths_partition, partition
from demitasse.torch._partition import gather_by_key
from demitasse.torch._sharded._batch import Batch
from demitasse.torch._sharded._group import Counts, Group
from demitasse.torch._sharded._lookup import pool

# What must be the same on every rank, for their messages to match.
_AGREED = (
    "num_embeddings",
    "embedding_dim",
    "the size of an element",
    "whether rows are pooled",
    "whether the table needs a gradient",
    "whether there are per_sample_weights",
    "whether per_sample_weights needs a gradient",
)
_HEADER = np.dtype(
    [
        (field, np.int64)
        for field in ("failed", "bags", "keys", "distinct", "cost_by_sums", "cost_by_rows")
    ]
    + [("agreed", np.int64, len(_AGREED))]
)


@dataclass(frozen=True)
class Owner:
    """This rank's part of a table. `serve` pools a batch of local rows, as `dtype`."""

    rows: int
    width: int
    dtype: torch.dtype
    needs_gradient: bool
    serve: Callable[[Batch], torch.Tensor]


def refuse(group: Group, error: Exception) -> Exception:
    """Stands in for `look_up` on a rank with a bad batch. Gives the error that all ranks raise."""
    header = np.zeros(group.size, _HEADER)
    header["failed"] = True
    _swap(group, header)
    return group.first_error(error)


def look_up(group: Group, owner: Owner, batch: Batch, *, pooled: bool) -> torch.Tensor:
    """The sum of each bag. Unless `pooled`, the bags have one key each, and go by rows."""
    by_sums, by_rows = _BySums(group, batch), _ByRows(group, batch)
    weights = batch.weights
    trains = owner.needs_gradient and torch.is_grad_enabled()
    learns_weights = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    width, element = owner.width, owner.dtype.itemsize
    row_bytes = width * element * (1 + trains)
    key_bytes = batch.keys.itemsize
    weight_bytes = element * ((weights is not None) + learns_weights)

    sent = np.zeros(group.size, _HEADER)
    sent["agreed"] = owner.rows, width, element, pooled, trains, weights is not None, learns_weights
    sent["bags"] = len(batch.lengths)
    sent["keys"], sent["distinct"] = by_sums.counts, by_rows.counts
    remote = np.delete(sent, group.rank)
    bag_bytes = batch.lengths.itemsize + row_bytes
    sent["cost_by_sums"] = np.sum(
        remote["bags"] * bag_bytes + remote["keys"] * (key_bytes + weight_bytes)
    )
    sent["cost_by_rows"] = np.sum(remote["distinct"] * (key_bytes + row_bytes))

    received = _swap(group, sent)
    if received["failed"].any():
        raise group.first_error(None)
    _check_agreement(received["agreed"])

    def counts(field: str) -> Counts:
        return Counts(sent[field].tolist(), received[field].tolist())

    if pooled and received["cost_by_sums"].sum() <= received["cost_by_rows"].sum():
        return by_sums.run(owner, counts("bags"), counts("keys"))
    return by_rows.run(owner, counts("distinct"))


def _swap(group: Group, header: NDArray[Any]) -> NDArray[Any]:
    words = header.view(np.int64).reshape(group.size, -1)
    return group.exchange_one_each(words).reshape(-1).view(_HEADER)


def _check_agreement(agreed: NDArray[np.int64]) -> None:
    for rank, at in np.argwhere(agreed != agreed[0]):
        kind = bool if _AGREED[at].startswith("whether") else int
        raise ValueError(
            f"{_AGREED[at]} is {kind(agreed[0, at])} on rank 0 and {kind(agreed[rank, at])} on "
            f"rank {rank}, but must be the same on every rank"
        )


def _joined(parts: Sequence[tuple[NDArray[Any], ...]], field: int) -> NDArray[Any]:
    return np.concatenate([part[field] for part in parts])


class _BySums:
    def __init__(self, group: Group, batch: Batch) -> None:
        self.group, self.batch = group, batch
        # Weights follow their keys by position, which autograd can trace.
        positions = [] if batch.weights is None else [np.arange(len(batch.keys))]
        self.parts = lengths_partition(
            batch.lengths, batch.keys, *positions, shards=group.size, pack=True
        )
        self.counts = [len(part[1]) for part in self.parts]

    def run(self, owner: Owner, bags: Counts, keys: Counts) -> torch.Tensor:
        group, weights = self.group, self.batch.weights
        lengths = group.exchange_array(_joined(self.parts, 0), bags)
        rows = group.exchange_array(_joined(self.parts, 1), keys)
        if weights is not None:
            positions = torch.from_numpy(_joined(self.parts, 2))
            weights = group.exchange(weights.index_select(0, positions), keys)
        sums = group.exchange(owner.serve(Batch(rows, lengths, weights)), bags.reversed())
        return sums.view(group.size, len(self.batch.lengths), sums.shape[1]).sum(0)


class _ByRows:
    def __init__(self, group: Group, batch: Batch) -> None:
        self.group, self.batch = group, batch
        # This runs on every call, for its counts, and is much faster than `np.unique`.
        ordered = np.sort(batch.keys)
        self.distinct = np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])
        self.parts = partition(self.distinct, shards=group.size, pack=True)
        self.counts = [len(part[0]) for part in self.parts]

    def run(self, owner: Owner, keys: Counts) -> torch.Tensor:
        group, batch = self.group, self.batch
        wanted = group.exchange_array(_joined(self.parts, 0), keys)
        by_owner = group.exchange(owner.serve(Batch.of_single_keys(wanted)), keys.reversed())
        rows = gather_by_key(torch.from_numpy(self.distinct), by_owner.split(self.counts))
        _, places = np.unique(batch.keys, return_inverse=True)
        return pool(rows, Batch(places, batch.lengths, batch.weights))
