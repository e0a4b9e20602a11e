"""Time pooled lookups in compressed tables beside PyTorch's and FBGEMM's, and check their answers.

Usage: python benchmarks/tables.py [--threads N] [--only PREFIX ...] [--json FILE]

There are 16 tables of 100,000 rows of 64, and 20 keys in a bag. The packed tables are PyTorch's own
bytes. Exits with 1 if demitasse packs other bytes, or answers wrongly.
"""

import importlib
import sys
from collections.abc import Callable
from itertools import cycle
from typing import Any

import harness
import numpy as np
import torch
from numpy.typing import NDArray
from peers import optional

import demitasse as dt

Lookup = Callable[[NDArray[np.int32]], Any]

TABLES, ROWS, WIDTH, BAG = 16, 100_000, 64, 20
BITS = (16, 8, 4, 2)
TORCH_NAMES = {8: "byte", 4: "4bit", 2: "2bit"}


def torch_operator(bits: int, name: str) -> Any:
    return getattr(torch.ops.quantized, f"embedding_bag_{TORCH_NAMES[bits]}_{name}")


def with_torch(tables: list[torch.Tensor], bits: int, bags: int) -> Lookup:
    offsets = torch.arange(0, bags * BAG, BAG, dtype=torch.int32)
    packed_lookup = None if bits == 16 else torch_operator(bits, "rowwise_offsets")

    def pool(table: torch.Tensor, keys: torch.Tensor) -> Any:
        if packed_lookup is None:
            return torch.nn.functional.embedding_bag(keys, table, offsets, mode="sum")
        return packed_lookup(table, keys, offsets)

    def look_up(keys: NDArray[np.int32]) -> torch.Tensor:
        return torch.cat(list(map(pool, tables, torch.from_numpy(keys).view(TABLES, -1))), dim=1)

    return look_up


def with_fbgemm(bits: int, bags: int) -> Lookup:
    """FBGEMM's table-batched lookup, which has a layout of its own and so gets random rows."""
    module = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    kind = module.SparseType("fp16" if bits == 16 else f"int{bits}")
    specs = [("", ROWS, WIDTH, kind, module.EmbeddingLocation.HOST)] * TABLES
    lookup = module.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", output_dtype=module.SparseType.FP32
    )
    lookup.fill_random_weights()
    offsets = torch.arange(0, TABLES * bags * BAG + 1, BAG, dtype=torch.int32)
    return lambda keys: lookup(torch.from_numpy(keys), offsets)


def with_demitasse(tables: list[torch.Tensor], bits: int, bags: int) -> Lookup:
    arrays, lengths = [table.numpy() for table in tables], np.full(TABLES * bags, BAG, np.int32)
    return lambda keys: dt.embedding_bags(arrays, keys, lengths, bits=None if bits == 16 else bits)


def in_turn(lookup: Lookup, requests: NDArray[np.int32]) -> Callable[[], Any]:
    """Each call gets the next request, so that its rows are not left in the nearest caches."""
    keys = cycle(requests)
    return lambda: lookup(next(keys))


def measure(floats: torch.Tensor, bits: int, bags: int) -> harness.Row:
    packed = floats.half() if bits == 16 else torch_operator(bits, "prepack")(floats)
    tables = [packed.roll(table, 0) for table in range(TABLES)]
    shape = max(8, 2048 // bags), TABLES * bags * BAG
    requests = np.random.default_rng(0).integers(0, ROWS, shape, np.int32)
    peers, own = {"torch": with_torch(tables, bits, bags)}, with_demitasse(tables, bits, bags)
    if optional("fbgemm_gpu"):
        peers["fbgemm"] = with_fbgemm(bits, bags)

    row: harness.Row = {}
    tolerance = 0.02 if bits == 16 else 1e-4  # PyTorch rounds its sums to float16.
    if bits != 16 and not np.array_equal(dt.quantize_rows(floats.numpy(), bits), packed):
        row["fault"] = "packs other bytes"
    elif not np.allclose(own(requests[0]), peers["torch"](requests[0]), tolerance, tolerance):
        row["fault"] = "wrong answers"

    lookups = {**peers, "demitasse": own}
    row["seconds"] = harness.race({who: in_turn(each, requests) for who, each in lookups.items()})
    return row


def main() -> int:
    args = harness.parser(__doc__).parse_args()
    dt.set_num_threads(args.threads)
    torch.set_num_threads(args.threads)
    floats = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    sizes = {
        f"{label}, {bits} bits": (bits, bags)
        for bags, label in [(1, "one bag"), (256, "256 bags")]
        for bits in BITS
    }
    names = harness.chosen(sizes, args)
    return harness.record(((name, measure(floats, *sizes[name])) for name in names), args)


if __name__ == "__main__":
    sys.exit(main())
