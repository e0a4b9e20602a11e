"""A sharded table of floats, and the updates of its rows."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist

from demitasse.torch._sharded import _fused
from demitasse.torch._sharded._batch import Batch
from demitasse.torch._sharded._lookup import RowGradients, pool
from demitasse.torch._sharded._table import ShardedTable, require

Fused = Literal["sgd", "adagrad"]


class TrainableTable(ShardedTable):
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
        dtype = dtype or (torch.get_default_dtype() if whole is None else whole.dtype)
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(f"the table is {dtype}, but must be torch.float32 or torch.float64")
        super().__init__(num_embeddings, embedding_dim, padding_idx, process_group)
        require(not scale_grad_by_freq, "scale_grad_by_freq", scale_grad_by_freq, "be False")
        require(torch.device(device or "cpu").type == "cpu", "device", device, "be the CPU")
        require(fused in (None, "sgd", "adagrad"), "fused", fused, "be None, 'sgd' or 'adagrad'")
        require(lr >= 0, "lr", lr, "not be negative")
        require(eps >= 0, "eps", eps, "not be negative")
        if whole is not None:
            given, shape = list(whole.shape), [num_embeddings, embedding_dim]
            require(given == shape, "the shape of _weight", given, f"be {shape}")

        self.max_norm, self.norm_type, self.sparse = max_norm, norm_type, sparse
        self.fused, self.lr, self.eps = fused, lr, eps

        local = torch.empty(self._layout.local_rows, embedding_dim, dtype=dtype, device="cpu")
        self.weight = torch.nn.Parameter(local)
        self.register_buffer("adagrad_sum", torch.zeros_like(local) if fused == "adagrad" else None)
        if whole is None:
            self.reset_parameters()
        else:
            self._layout.take(whole, self.weight)
        self._enroll()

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
        fused = f", fused={self.fused!r}, lr={self.lr}" if self.fused else ""
        return super().extra_repr() + fused

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings() | {"max_norm": None, "fused": self.fused}
        if self.max_norm is not None:
            settings |= {"max_norm": float(self.max_norm), "norm_type": float(self.norm_type)}
        if self.fused is not None:
            settings |= {"lr": float(self.lr), "eps": float(self.eps)}
        return settings

    def _restore_settings(self, saved: Mapping[str, Any]) -> None:
        if self.fused is not None and saved.get("fused") == self.fused:
            self.lr, self.eps = saved["lr"], saved["eps"]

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

    def _row_type(self) -> tuple[torch.dtype, bool]:
        return self.weight.dtype, self.weight.requires_grad

    def _row_tensors(self) -> dict[str, torch.Tensor]:
        tensors = {"weight": self.weight, "adagrad_sum": self.adagrad_sum}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}
