"""Packing tables, and the lookups that are only for inference. None of them has a gradient."""

import math
import operator
from collections.abc import Sequence
from typing import Literal, cast

import torch
from torch import Tensor

import demitasse as dt
from demitasse.torch._tensors import array, check_tensor, check_tensors

# An operator's schema has no type narrower than `str`. The engine checks the value.
Mode = Literal["sum", "mean"]

_ForEachTable = int | Sequence[int | None] | None


def quantize_rows(table: Tensor, bits: int) -> Tensor:
    """Pack each row as codes of 8, 4 or 2 bits, as `demitasse.quantize_rows` does.

    >>> quantize_rows(torch.tensor([[1.0, 2.1, 2.9, 4.0]]), bits=2)
    tensor([[228,   0,  60,   0,  60]], dtype=torch.uint8)
    """
    check_tensors(table=table)
    return _quantize_rows(table.detach(), _integer("bits", bits))


def dequantize_rows(packed: Tensor, bits: int) -> Tensor:
    """The float32 values of packed rows, as `demitasse.dequantize_rows` gives them.

    >>> dequantize_rows(torch.tensor([[228, 0, 60, 0, 60]], dtype=torch.uint8), bits=2)
    tensor([[1., 2., 3., 4.]])
    """
    check_tensors(packed=packed)
    return _dequantize_rows(packed, _integer("bits", bits))


def embedding_bags(
    tables: Sequence[Tensor],
    keys: Tensor,
    lengths: Tensor,
    weights: Tensor | None = None,
    *,
    mode: Mode = "sum",
    bits: _ForEachTable = None,
    padding_idx: _ForEachTable = None,
) -> Tensor:
    """Pool bags of keys from several tables, as `demitasse.embedding_bags` does.

    It is for inference: a backward pass through it raises RuntimeError.

    >>> tables = [torch.tensor([[1.0], [10.0]]), torch.tensor([[2.0, 3.0]]).half()]
    >>> embedding_bags(tables, keys=torch.tensor([0, 1, 0]), lengths=torch.tensor([2, 1]))
    tensor([[11.,  2.,  3.]])
    """
    if isinstance(tables, Tensor):
        raise TypeError("tables is a tensor, but must be a sequence of tensors")
    tables = list(tables)
    for index, table in enumerate(tables):
        check_tensor(f"tables[{index}]", table)
    check_tensors(keys=keys, lengths=lengths)
    if weights is not None:
        check_tensors(weights=weights)
    widths = _given("bits", bits, len(tables))
    paddings = _given("padding_idx", padding_idx, len(tables))
    return _embedding_bags(tables, keys, lengths, weights, mode, widths, paddings)


def packed_bytes(width: int, bits: int) -> int:
    """The length of a packed row of `width` values."""
    return width * bits // 8 + (8 if bits == 8 else 4)


def _packed_width(row_bytes: int, bits: int) -> int:
    """Bad arguments give some size too, and the engine refuses them when the graph is run."""
    return max(row_bytes - packed_bytes(0, bits), 0) * (8 // max(bits, 1))


def _integer(name: str, value: object) -> int:
    try:
        number = value if isinstance(value, int) else operator.index(cast(int, value))
    except TypeError:
        message = f"{name} is of type {type(value).__name__}, but must be an integer"
        raise TypeError(message) from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} is {number}, but must fit in int64")
    return number


def _given(name: str, setting: _ForEachTable, tables: int) -> list[int]:
    """The index and the value of each table that has one, in turn. A schema's list has no None."""
    is_list = isinstance(setting, Sequence) or getattr(setting, "ndim", 0) > 0
    values = list(cast(Sequence[object], setting)) if is_list else [setting] * tables
    if len(values) != tables:
        raise ValueError(f"{name} has length {len(values)}, but there are {tables} tables")
    given = [(at, _integer(name, value)) for at, value in enumerate(values) if value is not None]
    return [number for pair in given for number in pair]


def _for_each_table(given: Sequence[int], tables: int) -> list[int | None]:
    """Undoes `_given`."""
    values = dict(zip(given[::2], given[1::2], strict=True))
    return [values.get(index) for index in range(tables)]


@torch.library.custom_op("demitasse::quantize_rows", mutates_args=(), device_types="cpu")
def _quantize_rows(table: Tensor, bits: int) -> Tensor:
    return torch.from_numpy(dt.quantize_rows(array(table), bits))


@_quantize_rows.register_fake
def _(table: Tensor, bits: int) -> Tensor:
    shape = (*table.shape[:-1], packed_bytes(table.shape[-1], bits))
    return table.new_empty(shape, dtype=torch.uint8)


@torch.library.custom_op("demitasse::dequantize_rows", mutates_args=(), device_types="cpu")
def _dequantize_rows(packed: Tensor, bits: int) -> Tensor:
    return torch.from_numpy(dt.dequantize_rows(array(packed), bits))


@_dequantize_rows.register_fake
def _(packed: Tensor, bits: int) -> Tensor:
    shape = (*packed.shape[:-1], _packed_width(packed.shape[-1], bits))
    return packed.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("demitasse::embedding_bags", mutates_args=(), device_types="cpu")
def _embedding_bags(
    tables: list[Tensor],
    keys: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    mode: str,
    bits: list[int],
    padding_idx: list[int],
) -> Tensor:
    sums = dt.embedding_bags(
        [array(table) for table in tables],
        array(keys),
        array(lengths),
        None if weights is None else array(weights),
        mode=cast(Mode, mode),
        bits=_for_each_table(bits, len(tables)),
        padding_idx=_for_each_table(padding_idx, len(tables)),
    )
    return torch.from_numpy(sums)


@_embedding_bags.register_fake
def _(
    tables: list[Tensor],
    keys: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    mode: str,
    bits: list[int],
    padding_idx: list[int],
) -> Tensor:
    width = sum(
        math.prod(table.shape[1:]) if own is None else _packed_width(table.shape[-1], own)
        for table, own in zip(tables, _for_each_table(bits, len(tables)), strict=True)
    )
    dtype = torch.float64 if tables[0].dtype == torch.float64 else torch.float32
    return keys.new_empty((lengths.numel() // len(tables), width), dtype=dtype)


def _refuse_backward(*_: object) -> None:
    raise RuntimeError(
        "embedding_bags has no gradient: a lookup in several tables, in packed or float16 rows, "
        "or with padding_idx is for inference"
    )


_embedding_bags.register_autograd(_refuse_backward)
