"""Splitting keys among shards, and undoing that.

A shard's size depends on the keys' values. So that the operator's shapes do not, it returns the
shards end to end, with their sizes, and its caller cuts them apart.
"""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

import demitasse as dt
from demitasse.torch._tensors import array, check_tensor, check_tensors


def partition(
    keys: Tensor, *extras: Tensor, shards: int, pack: bool = False
) -> list[tuple[Tensor, ...]]:
    """Split keys by `key % shards`, as `demitasse.partition` does. The extras have gradients.

    >>> partition(torch.tensor([7, 4, -1]), torch.tensor([70, 40, 10]), shards=2)
    [(tensor([4]), tensor([40])), (tensor([ 7, -1]), tensor([70, 10]))]
    """
    return _split(None, keys, extras, shards, pack)


def lengths_partition(
    lengths: Tensor, keys: Tensor, *extras: Tensor, shards: int, pack: bool = False
) -> list[tuple[Tensor, ...]]:
    """Like `partition`, for keys in bags. Gives `(lengths, keys, *extras)` for each shard.

    >>> even, odd = lengths_partition(torch.tensor([2, 1]), torch.tensor([7, 4, 9]), shards=2)
    >>> odd
    (tensor([1, 1], dtype=torch.int32), tensor([7, 9]))
    """
    check_tensors(lengths=lengths)
    return _split(lengths, keys, extras, shards, pack)


def _split(
    lengths: Tensor | None, keys: Tensor, extras: Sequence[Tensor], shards: int, pack: bool
) -> list[tuple[Tensor, ...]]:
    check_tensors(keys=keys)
    for index, extra in enumerate(extras):
        check_tensor(f"extra {index}", extra)
    *joined_extras, joined_keys, bags, counts = _partition(lengths, keys, [*extras], shards, pack)
    sizes = counts.tolist()
    by_bag = [] if lengths is None else [bags.unbind()]
    by_key = [joined.split(sizes) for joined in (joined_keys, *joined_extras)]
    return list(zip(*by_bag, *by_key, strict=True))


@torch.library.custom_op("demitasse::partition", mutates_args=(), device_types="cpu")
def _partition(
    lengths: Tensor | None, keys: Tensor, extras: list[Tensor], shards: int, pack: bool
) -> list[Tensor]:
    """Each extra's shards end to end, the keys' likewise, then each shard's lengths and size."""
    arrays = [array(tensor) for tensor in (keys, *extras)]
    if lengths is None:
        parts = dt.partition(*arrays, shards=shards, pack=pack)
        joined = [view.base for view in parts[0]]
        bags = np.empty((shards, 0), np.int32)
    else:
        parts = dt.lengths_partition(array(lengths), *arrays, shards=shards, pack=pack)
        bags, *joined = [cast(Any, view.base) for view in parts[0]]
    counts = np.array([len(part[-1]) for part in parts], np.int64)
    return [torch.from_numpy(result) for result in (*joined[1:], joined[0], bags, counts)]


@_partition.register_fake
def _(
    lengths: Tensor | None, keys: Tensor, extras: list[Tensor], shards: int, pack: bool
) -> list[Tensor]:
    joined = [x.new_empty((keys.numel(), *x.shape[keys.dim() :])) for x in (*extras, keys)]
    bags = keys.new_empty((shards, 0 if lengths is None else lengths.numel()), dtype=torch.int32)
    return [*joined, bags, keys.new_empty(shards, dtype=torch.int64)]


@torch.library.custom_op("demitasse::partition_grad", mutates_args=(), device_types="cpu")
def _partition_grad(keys: Tensor, counts: Tensor, grad: Tensor) -> Tensor:
    parts = np.split(array(grad), array(counts).cumsum()[:-1])
    gathered = dt.gather_by_key(array(keys).reshape(-1), parts)
    return torch.from_numpy(gathered.reshape(*keys.shape, *grad.shape[1:]))


@_partition_grad.register_fake
def _(keys: Tensor, counts: Tensor, grad: Tensor) -> Tensor:
    return grad.new_empty((*keys.shape, *grad.shape[1:]))


def _save_partition(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, keys, extras, _, _ = inputs
    ctx.save_for_backward(keys, output[-1])
    # Otherwise one extra with a gradient would give one to them all.
    pairs = zip(extras, output, strict=False)
    ctx.mark_non_differentiable(*(joined for extra, joined in pairs if not extra.requires_grad))


def _partition_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    extras = zip(grads, ctx.needs_input_grad[2], strict=False)
    of_extras = [
        _partition_grad(*ctx.saved_tensors, grad) if is_needed else None
        for grad, is_needed in extras
    ]
    return None, None, of_extras, None, None


_partition.register_autograd(_partition_backward, setup_context=_save_partition)


def gather_by_key(keys: Tensor, parts: Iterable[Tensor]) -> Tensor:
    """Undo `partition`, as `demitasse.gather_by_key` does. The parts have gradients.

    >>> gather_by_key(torch.tensor([7, 4, -1]), [torch.tensor([40]), torch.tensor([70, 10])])
    tensor([70, 40, 10])
    """
    parts = list(parts)
    if not parts:
        raise ValueError("parts is empty, but must have a tensor for each shard")
    check_tensors(keys=keys)
    for index, part in enumerate(parts):
        check_tensor(f"part {index}", part)
    return _gather_by_key(keys, parts)


@torch.library.custom_op("demitasse::gather_by_key", mutates_args=(), device_types="cpu")
def _gather_by_key(keys: Tensor, parts: list[Tensor]) -> Tensor:
    return torch.from_numpy(dt.gather_by_key(array(keys), [array(part) for part in parts]))


@_gather_by_key.register_fake
def _(keys: Tensor, parts: list[Tensor]) -> Tensor:
    return parts[0].new_empty((keys.numel(), *parts[0].shape[1:]))


@torch.library.custom_op("demitasse::gather_by_key_grad", mutates_args=(), device_types="cpu")
def _gather_by_key_grad(keys: Tensor, grad: Tensor, counts: Sequence[int]) -> list[Tensor]:
    parts = dt.gather_by_key_grad(array(keys), array(grad), shards=len(counts))
    return [torch.from_numpy(part) for part in parts]


@_gather_by_key_grad.register_fake
def _(keys: Tensor, grad: Tensor, counts: Sequence[int]) -> list[Tensor]:
    return [grad.new_empty((count, *grad.shape[1:])) for count in counts]


def _save_gather(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    keys, parts = inputs
    ctx.save_for_backward(keys)
    ctx.counts = [part.shape[0] for part in parts]


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[None, list[Tensor]]:
    return None, _gather_by_key_grad(*ctx.saved_tensors, grad, ctx.counts)


_gather_by_key.register_autograd(_gather_backward, setup_context=_save_gather)
