"""Medians over the repeated runs."""

import re
from operator import truediv
from statistics import median
from typing import Any, NamedTuple

from harness import fastest_peer

THREADS = {"1": "one thread", "2": "two threads"}

Results = dict[str, Any]


class Comparison(NamedTuple):
    seconds: float
    peer: str
    peer_seconds: float
    # The median of the runs' ratios, which drift affects less than their times.
    ratio: float
    share_of_limit: float | None


class Rows(NamedTuple):
    """The rows of a section whose names contain a pattern, against the peers that have a prefix."""

    section: str
    pattern: str = ""
    peers: str = ""

    def compared(self, results: Results, threads: str = "1") -> dict[str, Comparison]:
        runs = results[self.section].get(threads, [{}])
        return {
            name: compare([run[name] for run in runs], self.peers)
            for name, row in runs[0].items()
            if re.search(self.pattern, name) and fastest_peer(row, self.peers)
        }

    def ratios(self, results: Results, threads: str = "1") -> dict[str, float]:
        return {name: row.ratio for name, row in self.compared(results, threads).items()}


def compare(runs: list[dict[str, Any]], prefix: str) -> Comparison:
    peers = [str(fastest_peer(run, prefix)) for run in runs]
    own = [run["seconds"]["demitasse"] for run in runs]
    theirs = [run["seconds"][peer] for run, peer in zip(runs, peers, strict=True)]
    limits = [run["limit_seconds"] for run in runs if "limit_seconds" in run]
    return Comparison(
        median(own),
        ", ".join(sorted({peer.removeprefix(prefix).strip() for peer in peers})),
        median(theirs),
        median(map(truediv, theirs, own)),
        median(map(truediv, limits, own)) if limits else None,
    )


def kind(results: Results) -> str:
    """The kind of CPU, which is the instruction set that demitasse used."""
    return str(results["machine"]["instruction_set"])


def hardware(results: Results) -> str:
    host = results["machine"]
    dot = "with" if host["has_int8_dot"] else "without"
    return f"{host['cpu']}, {host['cpus']} CPUs, {kind(results).upper()} {dot} int8 dot products"
