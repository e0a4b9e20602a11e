"""Measure time and peak memory at one and at ten times the data, for each operator family.

Usage: python benchmarks/scaling.py [--json FILE]

Each size runs on one thread in a fresh process. Memory is the peak growth of the resident set, with
the inputs and the outputs. The smaller size is already tens of megabytes, so that it gains little
from the caches.
"""

import argparse
import json
import multiprocessing
import statistics
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from memory import keep_freed_memory, resident_bytes
from numpy.random import Generator

import demitasse as dt

FACTORS, RUNS = (1, 10), 5

Call = Callable[[], object]


def convolution(rng: Generator, factor: int) -> Call:
    layer = dt.QConv(rng.standard_normal((64, 3, 3, 64), np.float32), padding=1)
    x = rng.random((32 * factor, 56, 56, 64), np.float32)
    x *= 3
    return lambda: layer(x)


def codebook(rng: Generator, factor: int) -> Call:
    entries = rng.random(256, np.float32)
    codes = rng.integers(0, 256, 10_000_000 * factor, np.uint8)
    return lambda: dt.decode(entries, codes)


def sharding(rng: Generator, factor: int) -> Call:
    keys = rng.integers(0, 2**40, 2_000_000 * factor)
    weights = rng.random(len(keys), np.float32)
    return lambda: dt.partition(keys, weights, shards=8)


def scatter(rng: Generator, factor: int) -> Call:
    table = rng.random((100_000 * factor, 64), np.float32)
    updates = rng.random(table.shape, np.float32)
    index = rng.integers(0, len(table), (len(updates), 1))
    return lambda: dt.scatter_nd_add(table, index, updates, out=table)


def elementwise(rng: Generator, factor: int) -> Call:
    x = rng.random((32 * factor, 64, 56, 56), np.float32)
    bias = rng.random((64, 1, 1), np.float32)
    return lambda: dt.add(x, bias)


FAMILIES = {
    "QConv 3x3, 32 images of 56x56x64": convolution,
    "decode, 10M codes": codebook,
    "partition, 2M keys": sharding,
    "scatter_nd_add, 100k x 64 into as many rows": scatter,
    "add bias, 32 images of 64x56x56": elementwise,
}


def measure(name: str, factor: int) -> dict[str, float]:
    dt.set_num_threads(1)
    keep_freed_memory()
    rng = np.random.default_rng(0)
    baseline = resident_bytes()
    call = FAMILIES[name](rng, factor)
    call()
    peak = resident_bytes(peak=True) - baseline
    seconds = statistics.median(timeit.repeat(call, number=1, repeat=RUNS))
    return {"seconds": seconds, "peak_bytes": peak}


def in_fresh_process(name: str, factor: int) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, name, factor).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    results = {}
    print(f"{'workload':44}" + "".join(f"{f'{factor}x the data':>24}" for factor in FACTORS))
    for name in FAMILIES:
        results[name] = sizes = [in_fresh_process(name, factor) for factor in FACTORS]
        cells = (f"{s['seconds'] * 1e3:11.1f} ms{s['peak_bytes'] / 1e6:7.0f} MB" for s in sizes)
        print(f"{name:44}" + "".join(cells), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
