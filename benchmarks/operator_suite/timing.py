"""Checking the contenders of one workload, and timing them in turns."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from harness import Row

from .case import Array, Call, Case, tensors
from .libraries import loaded, torch, use_threads

ROUNDS, TURN_SECONDS = 5, 0.005
TOO_SLOW = 3.0  # a peer this many times behind the best one is timed only once

Entry = tuple[str, int]  # a contender, and its number of threads


def columns(result: Any) -> list[Array]:
    """Flatten an answer. A list of shards becomes (counts, keys, extras), as the peers give it."""
    if isinstance(result, list):
        sizes = [np.array([len(shard[0]) for shard in result])] if len(result[0]) == 2 else []
        return sizes + [np.concatenate(column) for column in zip(*result, strict=True)]
    parts = result if isinstance(result, tuple) else [result]
    return [np.asarray(part).ravel() for part in parts]


def matches(actual: list[Array], expected: list[Array], tolerance: float) -> bool:
    return [a.shape for a in actual] == [e.shape for e in expected] and all(
        (a == e).all() or abs(a - e).max() <= tolerance * abs(e).max()
        for a, e in zip(actual, expected, strict=True)
    )


def wait_for_idle_pools() -> None:
    for _ in range(40):
        busy = time.process_time()
        time.sleep(0.005)
        if time.process_time() - busy < 0.001:
            return


def turn(
    call: Call, library: str, threads: int, seconds: float, inspect: Callable[[Any], object] = id
) -> float:
    """Warm up, show that answer to `inspect`, and return the seconds per call."""
    use_threads(library, threads)
    inspect(call())
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        for _ in range(batch := 1 + calls // 2):
            call()
        calls += batch
    if threads > 1:
        wait_for_idle_pools()
    return elapsed / calls


def copiers(footprint: int) -> dict[str, Call]:
    """Plain copies that touch `footprint` bytes, whole pages apart to avoid 4K aliasing."""
    source, copy = np.ones((2, footprint // 8192 * 1024 or 16), np.float32)
    t_source, t_copy = tensors(source, copy)
    return {
        "numpy copy": lambda: np.copyto(copy, source),
        "torch copy": lambda: torch.neg(t_source, out=t_copy),
    }


def measure(name: str, case: Case, max_threads: int) -> Row:
    footprint = case.footprint or case.moved
    copies = copiers(footprint)
    counts = sorted({max_threads, *(2**i for i in range(max_threads.bit_length()))})
    turns = {
        (who, threads): partial(turn, call, library, threads)
        for who, call in (case.contenders | copies).items()
        if loaded.get(library := who.split()[0])
        for threads in ([1] if library == "numpy" or who == "loop" else counts)
    }
    expected: list[Array] = []
    row: Row = {}

    def check(entry: Entry, answer: Any) -> None:
        (who, threads), actual = entry, columns(answer)
        expected[:] = expected or [column.copy() for column in actual]
        if who not in copies and not matches(actual, expected, case.tolerance):
            if who == "demitasse":
                row["fault"] = "wrong answers"
            else:
                print(
                    f"note: in {name}, {who} is left out for a wrong answer on {threads} thread(s)"
                )
                del turns[entry]

    first = {}
    for entry in list(turns):
        case.target.fill(1)
        first[entry] = turns[entry](TURN_SECONDS / 4, partial(check, entry))

    peers = {who for who, _ in turns} - {"demitasse", *copies}
    cutoff = TOO_SLOW * min(first[entry] for entry in turns if entry[0] in peers)
    racing = [entry for entry in turns if entry[0] not in peers or first[entry] < cutoff]
    samples: dict[Entry, list[float]] = {entry: [] for entry in turns}
    for i in range(ROUNDS):
        for entry in racing[i:] + racing[:i]:
            samples[entry].append(turns[entry](TURN_SECONDS))

    medians = {entry: float(np.median(samples[entry] or first[entry])) for entry in turns}
    best = {who: min(t for (other, _), t in medians.items() if other == who) for who, _ in medians}
    copy = min(best.pop(who) for who in copies if who in best)
    return row | {"seconds": best, "limit_seconds": copy * case.moved / footprint}
