"""What all sharded modules share: the place of their rows, lookups, and their state dict."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from demitasse.torch._sharded import _routes
from demitasse.torch._sharded._batch import Batch
from demitasse.torch._sharded._group import Group
from demitasse.torch._sharded._layout import Layout
from demitasse.torch._sharded._replication import guard_table

# Where a table's settings are in a state dict: beside the shards of its first tensor.
SETTINGS = "settings"


class ShardedTable(torch.nn.Module):
    """One rank's part of a table. A subclass holds the rows, and pools them."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None,
        process_group: "dist.ProcessGroup | None",
    ) -> None:
        super().__init__()
        rows = num_embeddings
        require(rows >= 0, "num_embeddings", rows, "not be negative")
        require(embedding_dim > 0, "embedding_dim", embedding_dim, "be positive")
        is_key = padding_idx is None or -rows <= padding_idx < rows
        require(is_key, "padding_idx", padding_idx, f"be from {-rows} to {rows - 1}")

        self.num_embeddings, self.embedding_dim = rows, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % rows
        self._group = Group(process_group)
        self._layout = Layout(rows, self._group.rank, self._group.size)

    def _enroll(self) -> None:
        """A subclass calls this once it has its rows, so that no half-built table is listed."""
        self.register_state_dict_post_hook(_store_shards)
        self.register_load_state_dict_pre_hook(_take_rows)
        if self._group.size > 1:
            guard_table(self)

    def __copy__(self) -> "ShardedTable":
        # A shallow copy shares the hooks, which hold only a weak reference to this table.
        copied = object.__new__(type(self))
        copied.__dict__.update(self.__dict__, _original=self)
        return copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._group.size > 1:
            guard_table(self)

    def extra_repr(self) -> str:
        place = f"rank {self._group.rank} of {self._group.size}"
        return f"{self.num_embeddings}, {self.embedding_dim}, {place}"

    def _checked(self, read: Callable[[], Batch]) -> Batch:
        """Calls `read`. If it refuses the batch, the other ranks raise too, from `_sums`."""
        self._check_placement()
        try:
            return read()
        except (IndexError, TypeError, ValueError) as error:
            if self._group.size == 1:
                raise
            raise _routes.refuse(self._group, error) from None

    def _check_placement(self) -> None:
        """Refuses a set-up that would train the wrong table without a sign."""
        if self._group.handle is None and (ranks := Group(None).size) != self._group.size:
            raise RuntimeError(
                f"the table was built for a group of {self._group.size}, but the default group "
                f"now has {ranks}; build it after init_process_group"
            )

    def _sums(self, batch: Batch, *, pooled: bool) -> torch.Tensor:
        batch = replace(batch, keys=self._layout.addresses(batch.keys))
        if self._group.size == 1:
            return self._serve(batch)
        owner = _routes.Owner(
            self.num_embeddings, self.embedding_dim, *self._row_type(), self._serve
        )
        return _routes.look_up(self._group, owner, batch, pooled=pooled)

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments that change results, other than the table's shape."""
        return {"padding_idx": None if self.padding_idx is None else int(self.padding_idx)}

    def _check_settings(self, name: str, saved: Mapping[str, Any]) -> None:
        """Refuses rows that were trained for another lookup than this table's."""
        own = self._settings()
        for setting in "mode", "include_last_offset", "padding_idx", "max_norm", "norm_type":
            if setting in own and setting in saved and own[setting] != saved[setting]:
                raise ValueError(
                    f"{name} was saved with {setting}={saved[setting]!r}, but the table has "
                    f"{setting}={own[setting]!r}; build it as it was saved, and to change that, "
                    "set the attribute after loading"
                )

    def _restore_settings(self, saved: Mapping[str, Any]) -> None:
        """Takes the settings that change in training."""

    def _serve(self, batch: Batch) -> torch.Tensor:
        """The sum of each bag of this rank's rows."""
        raise NotImplementedError

    def _row_type(self) -> tuple[torch.dtype, bool]:
        """The type of the sums, and whether the rows need a gradient."""
        raise NotImplementedError

    def _row_tensors(self) -> dict[str, torch.Tensor]:
        """By name, the tensors that have a row for each of this rank's keys."""
        raise NotImplementedError


def _store_shards(table: ShardedTable, state_dict: Any, prefix: str, *_: Any) -> None:
    tensors = table._row_tensors()
    for name, local in tensors.items():
        state_dict[prefix + name] = table._layout.stored(local)
    # As a string it is one entry, which every loader takes whole.
    state_dict[prefix + next(iter(tensors))][SETTINGS] = json.dumps(table._settings())


def _take_rows(table: ShardedTable, state_dict: Any, prefix: str, *_: Any) -> None:
    """Takes shards, or a whole table such as `torch.nn.Embedding` saves."""
    for name, local in table._row_tensors().items():
        key = prefix + name
        if key not in state_dict:
            continue
        if isinstance(given := state_dict[key], Mapping):
            saved = json.loads(given.get(SETTINGS, "{}"))
            table._check_settings(key, saved)
            table._layout.restore(key, given, local)
            table._restore_settings(saved)
        else:
            found, shape = list(given.shape), [table.num_embeddings, local.shape[1]]
            require(found == shape, f"the shape of {key}", found, f"be {shape}")
            # Copying converts floats of one width to another, but cannot pack them.
            fits = local.is_floating_point() or given.dtype == local.dtype
            require(fits, f"the type of {key}", given.dtype, f"be {local.dtype}")
            table._layout.take(given, local)
        # PyTorch then does the bookkeeping, and finds nothing left to copy.
        state_dict[key] = local


def require(holds: bool, name: str, value: object, rule: str) -> None:
    if not holds:
        raise ValueError(f"{name} is {value!r}, but must {rule}")
