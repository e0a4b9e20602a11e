"""A sharded table of packed rows, for serving."""

from typing import Any, Literal

import torch
import torch.distributed as dist

import demitasse as dt
from demitasse.torch._serving import packed_bytes
from demitasse.torch._sharded import _onnx
from demitasse.torch._sharded._batch import Batch, read_bags
from demitasse.torch._sharded._modules import ShardedEmbeddingBag
from demitasse.torch._sharded._table import ShardedTable, require
from demitasse.torch._tensors import array


class FrozenShardedEmbeddingBag(ShardedTable):
    """A `ShardedEmbeddingBag` for inference, whose rows are packed as by `quantize_rows`.

    `from_trained` makes one from a trained table. The constructor makes one of zeros, for
    `load_checkpoint` or `load_state_dict` to fill, which refuse a table that was saved with other
    settings. Results are float32, and have no gradient.

    This rank's rows are the buffer `weight_8bit`, `weight_4bit` or `weight_2bit`. So a checkpoint
    cannot be loaded at other `bits` than it was saved at, even if the rows are equally long.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        bits: int,
        *,
        mode: Literal["sum", "mean"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        require(isinstance(bits, int) and bits in (8, 4, 2), "bits", bits, "be 8, 4 or 2")
        require(mode in ("sum", "mean"), "mode", mode, "be 'sum' or 'mean'")
        super().__init__(num_embeddings, embedding_dim, padding_idx, process_group)
        rule = f"be a multiple of {8 // bits} at {bits} bits"
        require(embedding_dim * bits % 8 == 0, "embedding_dim", embedding_dim, rule)
        self.bits, self.mode, self.include_last_offset = bits, mode, include_last_offset
        shape = self._layout.local_rows, packed_bytes(embedding_dim, bits)
        self.register_buffer(self._name, torch.zeros(shape, dtype=torch.uint8, device="cpu"))
        self._enroll()

    @classmethod
    def from_trained(cls, table: ShardedEmbeddingBag, bits: int) -> "FrozenShardedEmbeddingBag":
        """Packs a copy of `table`, with the same ranks and settings. Every rank calls it.

        Any `max_norm` is applied to all the rows first. If a rank has a row that cannot be packed,
        every rank raises ValueError.
        """
        if not isinstance(table, ShardedEmbeddingBag):
            kind = type(table).__name__
            raise TypeError(f"table is of type {kind}, but must be a ShardedEmbeddingBag")
        table._check_placement()
        frozen = cls(
            table.num_embeddings,
            table.embedding_dim,
            bits,
            mode=table.mode,
            include_last_offset=table.include_last_offset,
            padding_idx=table.padding_idx,
            process_group=table._group.handle,
        )
        rows, refusal = table.weight.detach(), None
        if table.max_norm is not None:
            rows = rows.renorm(table.norm_type, 0, table.max_norm)
        try:
            setattr(frozen, frozen._name, torch.from_numpy(dt.quantize_rows(array(rows), bits)))
        except ValueError as error:
            refusal = error
        table._group.raise_any(refusal)
        return frozen

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Gives a row for each of this rank's bags. A bad batch on any rank raises on all."""
        if _onnx.is_exporting(self._group.size):
            lookup = _onnx.packed_rows(getattr(self, self._name), self.bits, self.embedding_dim)
            return _onnx.pooled(self, lookup, input, offsets, per_sample_weights)
        batch = self._checked(lambda: self._read(input, offsets, per_sample_weights))
        sums = self._sums(batch, pooled=True)
        return sums if self.mode == "sum" else batch.means(sums)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}"

    @property
    def _name(self) -> str:
        return f"weight_{self.bits}bit"

    def _settings(self) -> dict[str, Any]:
        pooling = {"mode": self.mode, "include_last_offset": bool(self.include_last_offset)}
        return super()._settings() | pooling

    def _read(
        self, input: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> Batch:
        batch = read_bags(self, input, offsets, weights, torch.float32)
        if batch.weights is not None and batch.weights.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "per_sample_weights needs a gradient, but a frozen table gives none; "
                "detach it, or use torch.no_grad()"
            )
        return batch

    def _row_tensors(self) -> dict[str, torch.Tensor]:
        return {self._name: getattr(self, self._name)}

    def _row_type(self) -> tuple[torch.dtype, bool]:
        return torch.float32, False

    def _serve(self, batch: Batch) -> torch.Tensor:
        rows = array(getattr(self, self._name))
        weights = None if batch.weights is None else array(batch.weights)
        return torch.from_numpy(
            dt.embedding_bag(rows, batch.keys, batch.lengths, weights, bits=self.bits)
        )
