"""The sharded namesakes of `torch.nn.EmbeddingBag` and `torch.nn.Embedding`."""

from typing import Any, Literal

import torch
import torch.distributed as dist

from demitasse.torch._sharded import _onnx
from demitasse.torch._sharded._batch import Batch, read_bags, read_keys
from demitasse.torch._sharded._trainable import Fused, TrainableTable


class ShardedEmbeddingBag(TrainableTable):
    """A `torch.nn.EmbeddingBag` whose rows are split over the ranks of a process group.

    Every rank calls it, each with its own batch, and every rank calls `backward`. A row's gradient
    is the sum over all ranks. `weight` holds this rank's rows, in the order of their keys.

    The arguments are those of its namesake, but `mode` is "sum" or "mean", `scale_grad_by_freq` is
    False, and the table is float32 or float64 on the CPU.

    Args:
        process_group: a Gloo group. None is the default group, or this process if there is none.
        fused: "sgd" or "adagrad", to have `backward` update the rows itself and leave no gradient.
        lr: the fused step's learning rate. The attribute may be changed between steps.
        eps: what fused Adagrad adds to its denominator.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: Literal["sum", "mean"] = "mean",
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
        fused: Fused | None = None,
        lr: float = 0.01,
        eps: float = 1e-10,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ValueError(f"mode is {mode!r}, but must be 'sum' or 'mean'")
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
            whole=_weight,
            device=device,
            dtype=dtype,
            process_group=process_group,
            fused=fused,
            lr=lr,
            eps=eps,
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(
        cls,
        weight: torch.Tensor,
        freeze: bool = True,
        mode: Literal["sum", "mean"] = "mean",
        process_group: "dist.ProcessGroup | None" = None,
        **options: Any,
    ) -> "ShardedEmbeddingBag":
        """Copies this rank's rows from the whole table, which may be mapped from a file.

        `options` are the constructor's other arguments.
        """
        table = cls(
            *_shape(weight), mode=mode, _weight=weight, process_group=process_group, **options
        )
        return table.requires_grad_(not freeze)

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Gives a row for each of this rank's bags. A bad batch on any rank raises on all."""
        if _onnx.is_exporting(self._group.size):
            lookup = _onnx.float_rows(self.weight, self.max_norm, self.norm_type)
            return _onnx.pooled(self, lookup, input, offsets, per_sample_weights)
        batch = self._checked(
            lambda: read_bags(self, input, offsets, per_sample_weights, self.weight.dtype)
        )
        sums = self._sums(batch, pooled=True)
        return sums if self.mode == "sum" else batch.means(sums)

    def _settings(self) -> dict[str, Any]:
        pooling = {"mode": self.mode, "include_last_offset": bool(self.include_last_offset)}
        return super()._settings() | pooling


class ShardedEmbedding(TrainableTable):
    """A `torch.nn.Embedding` whose rows are split over the ranks of a process group.

    `ShardedEmbeddingBag` describes the rules and the keyword-only arguments.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
        fused: Fused | None = None,
        lr: float = 0.01,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
            whole=_weight,
            device=device,
            dtype=dtype,
            process_group=process_group,
            fused=fused,
            lr=lr,
            eps=eps,
        )
        self.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls,
        weight: torch.Tensor,
        freeze: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
        **options: Any,
    ) -> "ShardedEmbedding":
        """Copies this rank's rows from the whole table, which may be mapped from a file.

        `options` are the constructor's other arguments.
        """
        return cls(
            *_shape(weight), _weight=weight, _freeze=freeze, process_group=process_group, **options
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Gives a row for each of this rank's keys. A bad key on any rank raises on all."""
        if _onnx.is_exporting(self._group.size):
            return _onnx.float_rows(self.weight, self.max_norm, self.norm_type)(input)[0]
        batch = self._checked(lambda: Batch.of_single_keys(read_keys(input, self.num_embeddings)))
        rows = self._sums(batch, pooled=False).view(*input.shape, self.embedding_dim)
        if self.padding_idx is None:
            return rows
        return torch.where((input == self.padding_idx).unsqueeze(-1), rows.detach(), rows)


def _shape(weight: torch.Tensor) -> tuple[int, int]:
    if not isinstance(weight, torch.Tensor):
        raise TypeError(f"weight is of type {type(weight).__name__}, but must be a tensor")
    if weight.dim() != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}, but must be 2-d")
    return weight.shape[0], weight.shape[1]
