"""Which rank holds each row, and how rows are named in a checkpoint.

Key `k` belongs to shard `k % SHARDS`, and shard `s` to rank `s % ranks`. Shards do not depend on
the number of ranks, so a checkpoint stores them. A rank keeps its rows in the order of their keys,
which interleaves its shards.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# Part of the stored format. Most small numbers of ranks divide it, and so get equal shares.
SHARDS = 240
VERSION = "v1"


@dataclass(frozen=True)
class Layout:
    """One rank's view of a table of `rows` rows."""

    rows: int
    rank: int
    ranks: int

    def __post_init__(self) -> None:
        if self.ranks > SHARDS:
            raise ValueError(f"the group has {self.ranks} ranks, but may have at most {SHARDS}")

    @property
    def shards(self) -> range:
        """This rank's shards, whether or not they have any rows."""
        return range(self.rank, SHARDS, self.ranks)

    @property
    def local_rows(self) -> int:
        return sum(len(range(shard, self.rows, SHARDS)) for shard in self.shards)

    def addresses(self, keys: NDArray[Any]) -> NDArray[Any]:
        """A new array of `local row * ranks + owner` for each key, which `partition` takes apart.

        It is int32 if the table allows, to halve the bytes that keys take on the wire.
        """
        # An address is less than twice the number of rows, rounded up to a multiple of SHARDS.
        dtype = np.int32 if self.rows + SHARDS < 2**30 else np.int64
        if SHARDS % self.ranks == 0:
            return keys.astype(dtype)
        row_in_shard, shard = np.divmod(keys.astype(dtype), SHARDS)
        owners_shards = (SHARDS - 1 - shard % self.ranks) // self.ranks + 1
        addresses: NDArray[Any] = row_in_shard * owners_shards * self.ranks + shard
        return addresses

    def views(self, local: torch.Tensor) -> dict[int, torch.Tensor]:
        """The shards that have rows, as views of a tensor that has one for each local row."""
        local, step = local.detach(), len(self.shards)
        return {shard: local[at::step] for at, shard in enumerate(self.shards) if shard < self.rows}

    def take(self, whole: torch.Tensor, local: torch.Tensor) -> None:
        """Copies this rank's rows of the whole table into `local`."""
        for shard, view in self.views(local).items():
            view.copy_(whole.detach()[shard::SHARDS])

    def stored(self, local: torch.Tensor) -> dict[str, dict[str, torch.Tensor]]:
        """The form that `local` has in a state dict. It shares `local`'s memory."""
        shards = {str(shard): view for shard, view in self.views(local).items()}
        # A loader compares names and shapes before it writes anything, but never values. So the
        # version is a name, and the number of rows is a shape.
        return {VERSION: {"rows": local.new_empty(self.rows, 0), **shards}}

    def restore(self, name: str, stored: Mapping[str, Any], local: torch.Tensor) -> None:
        """Undoes `stored`, after checking all of it. Other ranks' shards are passed over."""
        if VERSION not in stored:
            raise ValueError(f"{name} has the layout {list(stored)}, but must have {VERSION!r}")
        given, views = stored[VERSION], self.stored(local)[VERSION]
        for part, view in views.items():
            if part not in given:
                raise ValueError(f"{name}.{VERSION}.{part} is missing, but this rank needs it")
            if given[part].shape != view.shape:
                raise ValueError(
                    f"{name}.{VERSION}.{part} has shape {list(given[part].shape)}, "
                    f"but must have shape {list(view.shape)}"
                )
        for part, view in views.items():
            view.copy_(given[part].detach())
