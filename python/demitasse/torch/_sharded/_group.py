"""The collectives that a table uses. Every rank must make the same calls in the same order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray


@dataclass(frozen=True)
class Counts:
    """How many rows of an exchange go to each rank, and how many come from each."""

    sent: Sequence[int]
    received: Sequence[int]

    def reversed(self) -> "Counts":
        return Counts(self.received, self.sent)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Group:
    """A process group. None means the default group, or this process alone if there is none."""

    def __init__(self, handle: "dist.ProcessGroup | None") -> None:
        self.handle = handle
        self.rank = dist.get_rank(handle) if is_distributed() else 0
        self.size = dist.get_world_size(handle) if is_distributed() else 1
        if self.rank < 0:
            raise ValueError("this process is not a member of process_group")

    def __deepcopy__(self, memo: object) -> "Group":
        """A copy of a table uses the same connections."""
        return self

    def members(self) -> set[int]:
        """The ranks, as the default group numbers them."""
        if not is_distributed():
            return {0}
        return set(dist.get_process_group_ranks(self.handle or dist.group.WORLD))

    def exchange(self, rows: torch.Tensor, counts: Counts) -> torch.Tensor:
        """Sends each rank its run of `rows`, and joins what they send. Gradients go back."""
        return _Exchange.apply(rows, counts, self)

    def exchange_array(self, rows: NDArray[Any], counts: Counts) -> NDArray[Any]:
        return self.all_to_all(torch.from_numpy(rows), counts).numpy()

    def exchange_one_each(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.exchange_array(rows, Counts([1] * self.size, [1] * self.size))

    def all_to_all(self, rows: torch.Tensor, counts: Counts) -> torch.Tensor:
        received = rows.new_empty(sum(counts.received), *rows.shape[1:])
        sent = rows.resolve_neg().contiguous()
        dist.all_to_all_single(
            received, sent, list(counts.received), list(counts.sent), self.handle
        )
        return received

    def raise_any(self, own: Exception | None) -> None:
        """Raises on every rank if any of them has an error."""
        if self.size > 1:
            failed = self.exchange_one_each(np.full(self.size, own is not None, np.int64))
            own = self.first_error(own) if failed.any() else None
        if own is not None:
            raise own

    def first_error(self, own: Exception | None) -> Exception:
        """The error of the lowest rank that has one, with that rank's number in its message."""
        errors: list[Exception | None] = [None] * self.size
        dist.all_gather_object(errors, own, self.handle)
        rank, error = next((at, error) for at, error in enumerate(errors) if error is not None)
        return type(error)(f"rank {rank}: {error}")


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, counts: Counts, group: Group) -> torch.Tensor:
        ctx.counts, ctx.group = counts, group
        return group.all_to_all(rows, counts)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.group.exchange(grad, ctx.counts.reversed()), None, None
