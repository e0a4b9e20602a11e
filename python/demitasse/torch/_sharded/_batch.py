"""Checking the arguments of a forward call, and putting them in one form."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from demitasse.torch._tensors import array, check_tensor

_INDEX_TYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Batch:
    """1-d keys, the int32 lengths that cut them into bags, and perhaps a weight for each key."""

    keys: NDArray[Any]
    lengths: NDArray[np.int32]
    weights: torch.Tensor | None = None

    @classmethod
    def of_single_keys(cls, keys: NDArray[Any]) -> "Batch":
        return cls(keys, np.ones(len(keys), np.int32))

    def bag_of_each_key(self) -> NDArray[np.intp]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def without(self, key: int) -> "Batch":
        kept = self.keys != key
        lengths = np.bincount(self.bag_of_each_key()[kept], minlength=len(self.lengths))
        weights = None if self.weights is None else self.weights[torch.from_numpy(kept)]
        return Batch(self.keys[kept], lengths.astype(np.int32), weights)

    def means(self, sums: torch.Tensor) -> torch.Tensor:
        return sums / torch.from_numpy(np.maximum(self.lengths, 1)).unsqueeze(1)


class BagSettings(Protocol):
    """The attributes of `torch.nn.EmbeddingBag` that say how to read a batch."""

    num_embeddings: int
    include_last_offset: bool
    padding_idx: int | None

    @property
    def mode(self) -> str: ...


def read_keys(input: torch.Tensor, rows: int) -> NDArray[Any]:
    """The keys, flat."""
    _check_tensor("input", input, _INDEX_TYPES)
    keys = array(input)
    if keys.size and (keys.min() < 0 or int(keys.max()) >= rows):
        at = np.argwhere((keys < 0) | (keys.astype(np.int64) >= rows))[0].tolist()
        raise IndexError(f"input{at or ''} is {keys[tuple(at)]}, but the table has {rows} rows")
    return keys.reshape(-1)


def read_bags(
    table: BagSettings,
    input: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    dtype: torch.dtype,
) -> Batch:
    """Reads the arguments of `torch.nn.EmbeddingBag.forward`, and leaves out any padding."""
    if weights is not None and table.mode != "sum":
        raise ValueError(f"mode is {table.mode!r}, but must be 'sum' with per_sample_weights")
    keys = read_keys(input, table.num_embeddings)
    if input.dim() == 2 and offsets is None:
        lengths = np.full(input.shape[0], input.shape[1])
    elif input.dim() == 1 and offsets is not None:
        lengths = _read_lengths(offsets, len(keys), table.include_last_offset)
    else:
        raise ValueError(
            f"input has shape {list(input.shape)}, but must be 1-d with offsets or 2-d without"
        )
    if lengths.max(initial=0) >= 2**31:
        raise ValueError(f"a bag has {lengths.max()} keys, but must have fewer than 2^31")
    used = int(lengths.sum())
    if weights is not None:
        _check_tensor("per_sample_weights", weights, (dtype,))
        if weights.shape != input.shape:
            raise ValueError(
                f"per_sample_weights has shape {list(weights.shape)}, "
                f"but input has shape {list(input.shape)}"
            )
        weights = weights.reshape(-1)[:used]
    batch = Batch(keys[:used], lengths.astype(np.int32), weights)
    return batch if table.padding_idx is None else batch.without(table.padding_idx)


def _read_lengths(offsets: torch.Tensor, keys: int, include_last_offset: bool) -> NDArray[Any]:
    _check_tensor("offsets", offsets, _INDEX_TYPES)
    if offsets.dim() != 1:
        raise ValueError(f"offsets has shape {list(offsets.shape)}, but must be 1-d")
    starts = array(offsets).astype(np.int64)
    if len(starts) == 0:
        if keys or include_last_offset:
            raise ValueError("offsets is empty, but must start with 0")
        return starts
    if starts[0] != 0:
        raise ValueError(f"offsets[0] is {starts[0]}, but must be 0")
    wrong = np.flatnonzero((starts[1:] < starts[:-1]) | (starts[1:] > keys))
    if len(wrong):
        at = wrong[0] + 1
        raise ValueError(
            f"offsets[{at}] is {starts[at]}, but must be from {starts[at - 1]} to {keys}"
        )
    return np.diff(starts) if include_last_offset else np.diff(starts, append=keys)


def _check_tensor(name: str, value: torch.Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, value)
    if value.is_nested:
        raise TypeError(f"{name} is nested, but must be a plain tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} is {value.dtype}, but must be {' or '.join(map(str, dtypes))}")
