"""The lookups of a table on one rank, in operators that `torch.onnx.export` can follow."""

from collections.abc import Callable

import torch
from torch.nn import functional

from demitasse.torch._sharded._batch import BagSettings

# Gives terms that add up to the keys' rows. A term may have one column that stands for all.
Lookup = Callable[[torch.Tensor], list[torch.Tensor]]


def is_exporting(ranks: int) -> bool:
    """Whether a table that is split over so many ranks is being exported, which needs one."""
    if not torch.onnx.is_in_onnx_export():
        return False
    if ranks > 1:
        raise ValueError(
            f"the table is split over {ranks} ranks, but must be on one to be exported"
        )
    return True


def float_rows(weight: torch.Tensor, max_norm: float | None, norm_type: float) -> Lookup:
    def lookup(keys: torch.Tensor) -> list[torch.Tensor]:
        rows = functional.embedding(keys, weight)
        if max_norm is None:
            return [rows]
        norms = torch.linalg.vector_norm(rows, norm_type, dim=-1, keepdim=True)
        return [torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)]

    return lookup


def packed_rows(packed: torch.Tensor, bits: int, width: int) -> Lookup:
    """The file holds the packed rows as they are. A runtime splits them once, as constants."""
    length = width * bits // 8
    size = (packed.shape[1] - length) // 2
    scale, bias = (_float(packed[:, at : at + size]) for at in (length, length + size))

    def lookup(keys: torch.Tensor) -> list[torch.Tensor]:
        centred = torch.onnx.ops.symbolic(
            "com.microsoft::GatherBlockQuantized",
            (packed[:, :length], keys, scale),
            {"bits": bits, "block_size": max(16, 1 << (width - 1).bit_length())},
            dtype=torch.float32,
            shape=(*keys.shape, width),
            version=1,
        )
        # That operator has no bias, and subtracts the middle code.
        return [centred, functional.embedding(keys, bias + scale * 2 ** (bits - 1))]

    return lookup


def pooled(
    table: BagSettings,
    lookup: Lookup,
    keys: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    """What `torch.nn.EmbeddingBag.forward` gives."""
    if weights is not None and table.mode != "sum":
        raise ValueError(f"mode is {table.mode!r}, but must be 'sum' with per_sample_weights")
    if keys.dim() != (2 if offsets is None else 1):
        raise ValueError(
            f"input has shape {list(keys.shape)}, but must be 1-d with offsets or 2-d without"
        )

    def sums(rows: torch.Tensor) -> torch.Tensor:
        if offsets is None:
            return rows.sum(1)
        each, is_closed = torch.arange(keys.shape[0]), table.include_last_offset
        return functional.embedding_bag(
            each, rows, offsets, mode="sum", include_last_offset=is_closed
        )

    terms = lookup(keys)
    counted = torch.ones_like(keys, dtype=terms[0].dtype)
    if table.padding_idx is not None:
        counted = (keys != table.padding_idx).to(counted.dtype)
        weights = counted if weights is None else weights * counted
    if weights is not None:
        terms = [term * weights.unsqueeze(-1) for term in terms]
    total = sum(map(sums, terms[1:]), sums(terms[0]))
    return total if table.mode == "sum" else total / sums(counted.unsqueeze(-1)).clamp(min=1)


def _float(columns: torch.Tensor) -> torch.Tensor:
    """The finite float16 or float32 in each row of bytes, as a column, by arithmetic alone."""
    fraction_bits, exponent_bits = {2: (10, 5), 4: (23, 8)}[columns.shape[1]]
    word = (columns.long() * torch.tensor([1, 2**8, 2**16, 2**24][: columns.shape[1]])).sum(1, True)
    is_negative = word >= 2 ** (fraction_bits + exponent_bits)
    exponent = word // 2**fraction_bits % 2**exponent_bits
    digits = word % 2**fraction_bits + exponent.clamp(max=1) * 2**fraction_bits
    shift = 2 ** (exponent_bits - 1) - 1 + fraction_bits
    units = [2.0 ** (max(each, 1) - shift) for each in range(2**exponent_bits)]
    size = (digits.double() * torch.tensor(units, dtype=torch.float64)[exponent]).float()
    return torch.where(is_negative, -size, size)
