"""Time GGUF language models beside llama.cpp, and against this machine's limits.

Usage: python benchmarks/language.py FOLDER [--threads N] [--only PREFIX ...] [--json FILE]

FOLDER holds the output of make_language.py. llama.cpp is built for this CPU by pip, and is credited
with the better of its two attention paths. The engines take turns, and each figure is the best of
three.

  prompt   the time for each token of a whole prompt, from an empty cache
  tokens   the time for a single token, after that prompt
  deep     the same after 4,096 tokens

A prompt's limit is arithmetic: its layers' products, at the rate of the quickest bare loop that
could make them. A token's limit is memory: the file and the cache, at the rate of a plain read.
Exits with 1 if the two engines' logits have a correlation under 0.98.
"""

import sys
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import limits
import llama_cpp
import llvmlite.binding as llvm
import numba
import numpy as np
from numpy.typing import NDArray

import demitasse as dt


class Workload(NamedTuple):
    prompt: int
    # How many weights a table's entry stands for, if tables can multiply this type.
    table_weights: float = 0
    is_deep: bool = False


WORKLOADS = {
    "smollm2.Q8_0": Workload(512),
    "smollm2.Q4_0": Workload(512, is_deep=True),
    "smollm2.Q4_K_M": Workload(512),
    "shape1.7b.Q4_K": Workload(128),
    "shape1.7b.Q1_0": Workload(128, table_weights=32 / 5),
    "shape1.7b.Q2_0": Workload(128, table_weights=4),
    "shape1.7b.TQ2_0": Workload(128, table_weights=4),
}
STEPS, DEPTH, ROUNDS = 16, 4096, 3


class Llama:
    """llama.cpp, with the methods of a demitasse session."""

    def __init__(self, path: Path, threads: int, context: int, flash: bool) -> None:
        self.model = llama_cpp.Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
        )

    def feed(self, tokens: list[int]) -> NDArray[np.float32]:
        self.model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
        return np.ctypeslib.as_array(logits, (self.model.n_vocab(),)).copy()

    def rewind(self, length: int) -> None:
        self.model.n_tokens = length


def read_streams(first: Any, second: Any, third: Any) -> Any:
    total = np.uint64(0)
    for at in range(len(first)):
        total ^= first[at] ^ second[at] ^ third[at]
    return total


@cache
def bytes_per_second(threads: int) -> float:
    """Each thread reads three streams, which is quicker than one, from far more than any cache."""
    parts = np.ones((threads, 3, 30_000_200 // threads), np.uint64)
    read = numba.njit(nogil=True)(read_streams)
    with ThreadPoolExecutor(threads) as pool:
        each = partial(pool.map, read, *parts.swapaxes(0, 1))
        return parts.nbytes / min(timeit.repeat(lambda: list(each()), number=1, repeat=12))


@cache
def products_per_second(table_weights: float) -> float | None:
    """On one thread. There are bare loops only for AVX2 and AVX-512."""
    features = [name for name, has in llvm.get_host_cpu_features().items() if has]
    if "avx2" not in features:
        return None
    size = 64 if "avx512bw" in features else 32
    instructions, _ = limits.STEPS["dot" if any("vnni" in name for name in features) else "int8"]
    rates = [size * limits.steps_per_second(limits.Kernel(instructions, size, size))]
    if table_weights:
        loads = limits.steps_per_second(limits.Kernel(("add-entry",), 1, size))
        rates.append(size / 2 * table_weights * loads)
    return max(rates)


def sizes(settings: dict[str, str]) -> tuple[int, int]:
    """The products that a prompt's token needs, and the bytes that it adds to the cache."""
    names = ["block_count", "embedding_length", "feed_forward_length"]
    names += ["attention.head_count", "attention.head_count_kv"]
    keys = [f"{settings['general.architecture']}.{name}" for name in names]
    layers, width, hidden, heads, key_heads = (int(settings[key]) for key in keys)
    shared = width // heads * key_heads
    return layers * width * (2 * width + 2 * shared + 3 * hidden), layers * 2 * 2 * shared


def race(sessions: dict[str, Any], keep: int, feeds: list[list[int]]) -> dict[str, float]:
    """The least seconds for each token. A turn is too long for the usual bursts."""
    times: dict[str, list[float]] = {who: [] for who in sessions}
    for _ in range(ROUNDS):
        for who, session in sessions.items():
            session.rewind(keep)
            start = time.perf_counter()
            for tokens in feeds:
                session.feed(tokens)
            times[who].append((time.perf_counter() - start) / sum(map(len, feeds)))
    return {who: min(each) for who, each in times.items()}


def measure(path: Path, work: Workload, threads: int) -> Iterator[tuple[str, harness.Row]]:
    context = (DEPTH if work.is_deep else work.prompt) + 128
    tokens = np.random.default_rng(0).integers(1000, 40_000, context).tolist()
    sessions: dict[str, Any] = {
        "demitasse": dt.LanguageModel(path, threads=threads, context=context).session(),
        "llama.cpp flash": Llama(path, threads, context, flash=True),
        "llama.cpp": Llama(path, threads, context, flash=False),
    }
    logits = [sessions[who].feed(tokens[:8]) for who in ("demitasse", "llama.cpp flash")]
    verdict = {} if np.corrcoef(logits)[0, 1] >= 0.98 else {"fault": "wrong answers"}
    products, cached = sizes(sessions["llama.cpp"].model.metadata)
    steps = [[token] for token in tokens[-STEPS:]]
    jobs = [("prompt", 0, [tokens[: work.prompt]]), ("tokens", work.prompt, steps)]
    for job, keep, feeds in jobs + [("deep", DEPTH, steps)] * work.is_deep:
        for session in sessions.values() if job == "deep" else ():
            session.rewind(0)
            session.feed(tokens[:DEPTH])
        row: harness.Row = {"seconds": race(sessions, keep, feeds), **verdict}
        if job != "prompt":
            row["limit_seconds"] = (path.stat().st_size + keep * cached) / bytes_per_second(threads)
        elif rate := products_per_second(work.table_weights):
            row["limit_seconds"] = products / (threads * rate)
        yield f"{path.stem}, {job}", row


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    rows = (
        row
        for name in harness.chosen(WORKLOADS, args)
        for row in measure(args.folder / f"{name}.gguf", WORKLOADS[name], args.threads)
    )
    return harness.record(rows, args)


if __name__ == "__main__":
    sys.exit(main())
