"""What the timed benchmarks share: their flags, the race, and the form of their results.

A benchmark's results are named rows. A row has `seconds` for demitasse and for each peer, a
`fault` if demitasse answered wrongly, and any figures of the benchmark's own.
"""

import argparse
import json
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

Row = dict[str, Any]

ROUNDS, BURST_SECONDS, PAUSE_SECONDS = 7, 0.03, 0.003


def parser(doc: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=(doc or "").partition("\n")[0])
    flags.add_argument("--threads", type=int, default=1)
    flags.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="of rows' names")
    flags.add_argument("--json", type=Path, help="write every timing to this file")
    return flags


def chosen(names: Iterable[str], args: argparse.Namespace) -> list[str]:
    if not (kept := [name for name in names if name.startswith(tuple(args.only))]):
        raise SystemExit(f"no row starts with any of {args.only}")
    return kept


def race(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Median seconds per call. The first call of each burst only warms the caches."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            call()
            deadline, now = time.perf_counter() + BURST_SECONDS, 0.0
            while now < deadline:
                start = time.perf_counter()
                call()
                now = time.perf_counter()
                samples[name].append(now - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def fastest_peer(row: Row, prefix: str = "") -> str | None:
    peers = (who for who in row["seconds"] if who != "demitasse" and who.startswith(prefix))
    return min(peers, key=row["seconds"].__getitem__, default=None)


def record(rows: Iterable[tuple[str, Row]], args: argparse.Namespace) -> int:
    """Prints each row as it is measured, and saves them all. The status is 1 after any fault."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = {}
    for name, row in rows:
        results[name], peer = row, fastest_peer(row)
        own, theirs = row["seconds"]["demitasse"], row["seconds"][peer]
        line = (
            f"{name:36}{own * 1e3:11.4f} ms   {peer:21}{theirs * 1e3:11.4f} ms{theirs / own:7.2f}x"
        )
        if "limit_seconds" in row:
            line += f"{row['limit_seconds'] / own:6.0%} of the limit"
        if "fidelity" in row:
            line += f"   fidelity {row['fidelity']:.4f} against {row['peer_fidelity']:.4f}"
        print(line, row.get("fault", ""), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return int(any("fault" in row for row in results.values()))
