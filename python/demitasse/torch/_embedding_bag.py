"""`embedding_bag`."""

from typing import Any, cast

import torch
from torch import Tensor

import demitasse as dt
from demitasse.torch._serving import Mode, embedding_bags
from demitasse.torch._tensors import array, check_tensors


def embedding_bag(
    table: Tensor,
    keys: Tensor,
    lengths: Tensor,
    weights: Tensor | None = None,
    *,
    mode: Mode = "sum",
    sparse: bool = False,
    bits: int | None = None,
    padding_idx: int | None = None,
) -> Tensor:
    """Pool the rows of each bag of keys, as `demitasse.embedding_bag` does.

    `table` and `weights` have gradients. With `sparse`, the table's is a sparse tensor, whose cost
    does not depend on the table's size, but which `torch.compile` cannot trace.

    A lookup in float16 or packed rows, or with `padding_idx`, is for inference: a backward pass
    through it raises RuntimeError.

    >>> table = torch.tensor([1.0, 10.0, 100.0])
    >>> embedding_bag(table, keys=torch.tensor([2, 0, 1]), lengths=torch.tensor([2, 0, 1]))
    tensor([101.,   0.,  10.])
    """
    check_tensors(table=table, keys=keys, lengths=lengths)
    if bits is not None or padding_idx is not None or table.dtype == torch.float16:
        sums = embedding_bags(
            [table], keys, lengths, weights, mode=mode, bits=[bits], padding_idx=[padding_idx]
        )
        return sums if bits is not None else sums.view(sums.shape[0], *table.shape[1:])
    if weights is not None:
        check_tensors(weights=weights)
    return _embedding_bag(table, keys, lengths, weights, mode, sparse)


@torch.library.custom_op("demitasse::embedding_bag", mutates_args=(), device_types="cpu")
def _embedding_bag(
    table: Tensor, keys: Tensor, lengths: Tensor, weights: Tensor | None, mode: str, sparse: bool
) -> Tensor:
    factors = None if weights is None else array(weights)
    return torch.from_numpy(
        dt.embedding_bag(array(table), array(keys), array(lengths), factors, mode=cast(Mode, mode))
    )


@_embedding_bag.register_fake
def _(
    table: Tensor, keys: Tensor, lengths: Tensor, weights: Tensor | None, mode: str, sparse: bool
) -> Tensor:
    return table.new_empty((lengths.numel(), *table.shape[1:]))


@torch.library.custom_op("demitasse::embedding_bag_grad", mutates_args=(), device_types="cpu")
def _embedding_bag_grad(
    table: Tensor,
    keys: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    grad: Tensor,
    mode: str,
    by_key: bool,
) -> list[Tensor]:
    """The table's gradient, with a row for each key if `by_key`, then that of any weights."""
    factors = None if weights is None else array(weights)
    arrays = (array(table), array(keys), array(lengths), array(grad), factors)
    gradients = dt.embedding_bag_grad(*arrays, mode=cast(Mode, mode), sparse=by_key)
    return [torch.from_numpy(gradient) for gradient in gradients if gradient is not None]


@_embedding_bag_grad.register_fake
def _(
    table: Tensor,
    keys: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    grad: Tensor,
    mode: str,
    by_key: bool,
) -> list[Tensor]:
    of_table = table.new_empty((keys.numel(), *table.shape[1:]) if by_key else table.shape)
    return [of_table] if weights is None else [of_table, weights.new_empty(weights.shape)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.mode, ctx.sparse = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    table, keys, lengths, weights = ctx.saved_tensors
    # A frozen table may be far too large for a dense gradient that nobody reads.
    is_frozen = not ctx.needs_input_grad[0]
    by_key = ctx.sparse or is_frozen
    gradients = _embedding_bag_grad(table, keys, lengths, weights, grad, ctx.mode, by_key)
    of_table = None if is_frozen else gradients[0]
    if of_table is not None and ctx.sparse:
        of_table = torch.sparse_coo_tensor(
            keys.long()[None], of_table, table.shape, check_invariants=False
        )
    return of_table, None, None, None if weights is None else gradients[1], None, None


_embedding_bag.register_autograd(_backward, setup_context=_save)
