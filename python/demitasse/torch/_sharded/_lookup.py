"""A pooled lookup in rows that this rank holds, and what becomes of its gradient."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.function import once_differentiable

from demitasse import embedding_bag, embedding_bag_grad
from demitasse.torch._sharded._batch import Batch
from demitasse.torch._tensors import array

# Updates go in pieces of this size, which stay in the cache from one pass to the next.
_PIECE_BYTES = 1 << 18


class RowGradients:
    """The gradient of each distinct row that a batch names, in the order of the rows.

    It is a pooled lookup with the roles swapped: each row sums the gradients of its bags.
    """

    def __init__(self, batch: Batch, grad: NDArray[Any]) -> None:
        rows, order = _sort(batch.keys)
        is_first = np.ones(len(rows), bool)
        np.not_equal(rows[1:], rows[:-1], out=is_first[1:])
        starts = np.flatnonzero(is_first)
        self.rows = rows[starts]
        self._offsets = np.append(starts, len(rows))
        self._lengths = np.diff(self._offsets).astype(np.int32)
        self._bags = batch.bag_of_each_key()[order]
        self._weights = None if batch.weights is None else array(batch.weights)[order]
        self._grad = grad

    def sums(self, start: int, stop: int) -> NDArray[Any]:
        """A new array with the gradients of `rows[start:stop]`."""
        keys = slice(self._offsets[start], self._offsets[stop])
        weights = None if self._weights is None else self._weights[keys]
        return embedding_bag(self._grad, self._bags[keys], self._lengths[start:stop], weights)

    def pieces(self) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
        """Runs of rows, each with its gradients."""
        step = max(1, _PIECE_BYTES // (self._grad.shape[1] * self._grad.itemsize))
        for start in range(0, len(self.rows), step):
            stop = min(start + step, len(self.rows))
            yield self.rows[start:stop], self.sums(start, stop)

    def to_sparse(self, shape: torch.Size) -> torch.Tensor:
        indices = torch.from_numpy(self.rows).unsqueeze(0)
        values = torch.from_numpy(self.sums(0, len(self.rows)))
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=True, check_invariants=False
        )


def _sort(keys: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The sorted keys, and where each came from. Equal keys keep their order."""
    bits = len(keys).bit_length()
    packed = keys.astype(np.int64)
    if int(packed.max(initial=0)).bit_length() + bits > 63:
        order = np.argsort(packed, kind="stable")
        return packed[order], order
    # Sorting keys with their positions in the low bits is several times as fast as an argsort.
    packed <<= bits
    packed |= np.arange(len(keys))
    packed.sort()
    return packed >> bits, packed & ((1 << bits) - 1)


# Takes the table's gradient, and gives what autograd should accumulate, if anything.
Sink = Callable[[RowGradients], torch.Tensor | None]


def pool(table: torch.Tensor, batch: Batch, sink: Sink | None = None) -> torch.Tensor:
    """The weighted sum of each bag's rows. Without a sink, the table's gradient is dense."""
    return _Pool.apply(table, batch.weights, batch, sink)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: torch.Tensor, weights: torch.Tensor | None, batch: Batch, sink: Sink | None
    ) -> torch.Tensor:
        ctx.table, ctx.keys, ctx.lengths, ctx.sink = table.detach(), batch.keys, batch.lengths, sink
        # Only the weights' gradient depends on the table's values, so only it forbids a change.
        ctx.save_for_backward(weights, table if ctx.needs_input_grad[1] else None)
        factors = None if weights is None else array(weights)
        return torch.from_numpy(
            embedding_bag(ctx.table.numpy(), batch.keys, batch.lengths, factors)
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weights, _ = ctx.saved_tensors
        for_table, for_weights = ctx.needs_input_grad[:2]
        bag_grads = array(grad.contiguous())
        dense = for_table and ctx.sink is None
        table_grad = weights_grad = None
        if dense or for_weights:
            factors = None if weights is None else array(weights)
            by_row, by_key = embedding_bag_grad(
                ctx.table.numpy(), ctx.keys, ctx.lengths, bag_grads, factors, sparse=not dense
            )
            table_grad = torch.from_numpy(by_row) if dense else None
            weights_grad = torch.from_numpy(by_key) if for_weights else None
        if for_table and not dense:
            table_grad = ctx.sink(RowGradients(Batch(ctx.keys, ctx.lengths, weights), bag_grads))
        return table_grad, weights_grad, None, None
