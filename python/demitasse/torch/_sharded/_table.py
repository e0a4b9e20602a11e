"""What the two sharded modules share: the rows, their updates, and their state dict."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal
from weakref import WeakSet

import numpy as np
import torch
import torch.distributed as dist

from demitasse.torch._sharded import _fused, _routes
from demitasse.torch._sharded._batch import Batch
from demitasse.torch._sharded._group import Group
from demitasse.torch._sharded._layout import Layout
from demitasse.torch._sharded._lookup import RowGradients, pool
from demitasse.torch._sharded._replication import forbid_replication

Fused = Literal["sgd", "adagrad"]

_TABLES: "WeakSet[ShardedTable]" = WeakSet()


class ShardedTable(torch.nn.Module):
    """One rank's rows of a table. `whole`, if given, has the rows of all ranks."""

    adagrad_sum: torch.Tensor | None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        sparse: bool,
        whole: torch.Tensor | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        process_group: "dist.ProcessGroup | None",
        fused: Fused | None,
        lr: float,
        eps: float,
    ) -> None:
        super().__init__()
        dtype = dtype or (torch.get_default_dtype() if whole is None else whole.dtype)
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(f"the table is {dtype}, but must be torch.float32 or torch.float64")
        rows, shape = num_embeddings, [num_embeddings, embedding_dim]
        _require(rows >= 0, "num_embeddings", rows, "not be negative")
        _require(embedding_dim > 0, "embedding_dim", embedding_dim, "be positive")
        is_key = padding_idx is None or -rows <= padding_idx < rows
        _require(is_key, "padding_idx", padding_idx, f"be from {-rows} to {rows - 1}")
        _require(not scale_grad_by_freq, "scale_grad_by_freq", scale_grad_by_freq, "be False")
        _require(torch.device(device or "cpu").type == "cpu", "device", device, "be the CPU")
        _require(fused in (None, "sgd", "adagrad"), "fused", fused, "be None, 'sgd' or 'adagrad'")
        _require(lr >= 0, "lr", lr, "not be negative")
        _require(eps >= 0, "eps", eps, "not be negative")
        if whole is not None:
            given = list(whole.shape)
            _require(given == shape, "the shape of _weight", given, f"be {shape}")

        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % rows
        self.max_norm, self.norm_type, self.sparse = max_norm, norm_type, sparse
        self.fused, self.lr, self.eps = fused, lr, eps
        self._group = Group(process_group)
        self._layout = Layout(rows, self._group.rank, self._group.size)

        local = torch.empty(self._layout.local_rows, embedding_dim, dtype=dtype, device="cpu")
        self.weight = torch.nn.Parameter(local)
        self.register_buffer("adagrad_sum", torch.zeros_like(local) if fused == "adagrad" else None)
        if whole is None:
            self.reset_parameters()
        else:
            self._layout.take(whole, self.weight)
        self._add_hooks()
        _TABLES.add(self)

    def __copy__(self) -> "ShardedTable":
        # A shallow copy shares the hooks, which hold only a weak reference to this table.
        copied = object.__new__(type(self))
        copied.__dict__.update(self.__dict__, _original=self)
        return copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _TABLES.add(self)
        # A table that version 0.1.0 pickled has none.
        if "_has_hooks" not in state:
            self._add_hooks()

    def _add_hooks(self) -> None:
        self.register_state_dict_post_hook(_store_shards)
        self.register_load_state_dict_pre_hook(_take_rows)
        self._has_hooks = True

    def reset_parameters(self) -> None:
        """Draws rows from N(0, 1). A seed gives the same table on any number of ranks."""
        # Ranks are often seeded alike, and would draw the same rows from the global generator.
        seed = int(torch.randint(2**62, ()))
        for shard, view in self._layout.views(self.weight).items():
            generator = torch.Generator().manual_seed(seed + shard)
            view.copy_(torch.randn(view.shape, dtype=view.dtype, generator=generator))
        if self.padding_idx is not None:
            [address] = self._layout.addresses(np.array([self.padding_idx])).tolist()
            row, owner = divmod(address, self._group.size)
            if owner == self._group.rank:
                self.weight.detach()[row] = 0

    def extra_repr(self) -> str:
        place = f"rank {self._group.rank} of {self._group.size}"
        fused = f", fused={self.fused!r}, lr={self.lr}" if self.fused else ""
        return f"{self.num_embeddings}, {self.embedding_dim}, {place}{fused}"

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
        owner = _routes.Owner(self.num_embeddings, self.weight, self._serve)
        return _routes.look_up(self._group, owner, batch, pooled=pooled)

    def _serve(self, batch: Batch) -> torch.Tensor:
        if self.max_norm is not None:
            rows = torch.from_numpy(batch.keys)
            torch.embedding_renorm_(self.weight.detach(), rows, self.max_norm, self.norm_type)
        return pool(self.weight, batch, self._absorb if self.fused or self.sparse else None)

    def _absorb(self, gradients: RowGradients) -> torch.Tensor | None:
        if self.fused is None:
            return gradients.to_sparse(self.weight.shape)
        if self.adagrad_sum is None:
            _fused.sgd(self.weight, gradients, self.lr)
        else:
            _fused.adagrad(self.weight, self.adagrad_sum, gradients, self.lr, self.eps)
        return None

    def _row_tensors(self) -> dict[str, torch.Tensor]:
        tensors = {"weight": self.weight, "adagrad_sum": self.adagrad_sum}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _store_shards(table: ShardedTable, state_dict: Any, prefix: str, *_: Any) -> None:
    for name, local in table._row_tensors().items():
        state_dict[prefix + name] = table._layout.stored(local)


def _take_rows(table: ShardedTable, state_dict: Any, prefix: str, *_: Any) -> None:
    """Takes shards, or a whole table such as `torch.nn.Embedding` saves."""
    shape = [table.num_embeddings, table.embedding_dim]
    for name, local in table._row_tensors().items():
        key = prefix + name
        if key not in state_dict:
            continue
        if isinstance(given := state_dict[key], Mapping):
            table._layout.restore(key, given, local)
        else:
            found = list(given.shape)
            _require(found == shape, f"the shape of {key}", found, f"be {shape}")
            table._layout.take(given, local)
        # PyTorch then does the bookkeeping, and finds nothing left to copy.
        state_dict[key] = local


def _own_tensors() -> list[torch.Tensor]:
    """The tensors of all tables that differ from rank to rank."""
    split = (table for table in _TABLES if table._group.size > 1)
    return [tensor for table in split for tensor in table._row_tensors().values()]


forbid_replication(_own_tensors)


def _require(holds: bool, name: str, value: object, rule: str) -> None:
    if not holds:
        raise ValueError(f"{name} is {value!r}, but must {rule}")
