"""Time pooled lookups in compressed tables beside PyTorch's and FBGEMM's, and check their answers.

Usage: python benchmarks/tables.py [--threads N] [--json FILE]

There are 16 tables of 100,000 rows of 64, and 20 keys in a bag. The packed tables are PyTorch's own
bytes. The ratio is the faster peer's time over demitasse's. Exits with 1 if demitasse packs other
bytes, or answers wrongly.
"""

import argparse
import importlib
import json
import statistics
import sys
import warnings
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from networks import race
from numpy.typing import NDArray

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


def measure(floats: torch.Tensor, bits: int, bags: int) -> dict[str, Any]:
    packed = floats.half() if bits == 16 else torch_operator(bits, "prepack")(floats)
    tables = [packed.roll(table, 0) for table in range(TABLES)]
    shape = max(8, 2048 // bags), TABLES * bags * BAG
    requests = np.random.default_rng(0).integers(0, ROWS, shape, np.int32)
    peers, own = {"torch": with_torch(tables, bits, bags)}, with_demitasse(tables, bits, bags)
    try:
        peers["fbgemm"] = with_fbgemm(bits, bags)
    except (ImportError, OSError, AttributeError) as error:
        print(f"note: FBGEMM skipped: {error}")

    row: dict[str, Any] = {}
    tolerance = 0.02 if bits == 16 else 1e-4  # PyTorch rounds its sums to float16.
    if bits != 16 and not np.array_equal(dt.quantize_rows(floats.numpy(), bits), packed):
        row["fault"] = "packs other bytes"
    elif not np.allclose(own(requests[0]), peers["torch"](requests[0]), tolerance, tolerance):
        row["fault"] = "wrong answers"

    lookups = {**peers, "demitasse": own}
    times = row["seconds"] = race({name: in_turn(each, requests) for name, each in lookups.items()})
    row["over_peers"] = min(times[name] for name in peers) / times["demitasse"]
    cells = "".join(f"{name:>12}{time * 1e6:9.0f} us" for name, time in times.items())
    verdict = row.get("fault") or f"{row['over_peers']:.2f}x"
    print(f"{bits:2} bits, {bags:3} bags{cells}  {verdict}", flush=True)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--json", type=Path, help="write every timing to this file")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    dt.set_num_threads(args.threads)
    torch.set_num_threads(args.threads)

    floats = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    results = {}
    for bags in (1, 256):
        rows = {f"bags{bags}_bits{bits}": measure(floats, bits, bags) for bits in BITS}
        mean = statistics.geometric_mean(row["over_peers"] for row in rows.values())
        print(f"geometric mean for {bags} bags: {mean:.2f}x")
        results.update(rows)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return int(any("fault" in row for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
