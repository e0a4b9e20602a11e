"""Medians over the repeated runs."""

from statistics import median
from typing import Any, NamedTuple

THREADS = {"1": "one thread", "2": "two threads"}

Results = dict[str, Any]


class Comparison(NamedTuple):
    """`ratio` is the median of the runs' ratios, which drift affects less than their times."""

    seconds: float
    peer: str
    peer_seconds: float
    ratio: float


def kind(results: Results) -> str:
    """The kind of CPU, which is the instruction set that demitasse used."""
    return str(results["machine"]["instruction_set"])


def workloads(results: Results) -> list[str]:
    """The timed layers and networks."""
    return [name for name, row in results["networks"]["1"][0].items() if "seconds" in row]


def is_layer(name: str) -> bool:
    return name.startswith("qconv_")


def _network(results: Results, name: str, threads: str, form: str) -> Comparison | None:
    """demitasse against the fastest peer of one form, such as int8, if there is any."""
    runs = [run[name] for run in results["networks"][threads]]
    times = {who: median(run["seconds"][who] for run in runs) for who in runs[0]["seconds"]}
    peers = [who for who in times if who.startswith(form)]
    if not peers:
        return None
    peer = min(peers, key=times.__getitem__)
    ratio = median(run[f"over_{form}"] for run in runs)
    return Comparison(times["demitasse"], peer.split()[1], times[peer], ratio)


def over(results: Results, threads: str, form: str) -> dict[str, Comparison]:
    compared = {name: _network(results, name, threads, form) for name in workloads(results)}
    return {name: comparison for name, comparison in compared.items() if comparison}


def operators(results: Results, threads: str) -> dict[str, tuple[Comparison, float]]:
    """Each workload's comparison, and its share of the memory limit."""
    summary = {}
    for rows in zip(*(run["results"] for run in results["operators"][threads]), strict=True):
        own, peer, ratio = (
            median(row[key] for row in rows) for key in ("demitasse_s", "peer_s", "ratio")
        )
        names = ", ".join(sorted({row["peer"] for row in rows}))
        share = median(row["floor_s"] / row["demitasse_s"] for row in rows)
        summary[rows[0]["workload"]] = Comparison(own, names, peer, ratio), share
    return summary


def is_loss(ratio: float) -> bool:
    """Whether a ratio is below 1 as it is printed."""
    return round(ratio, 2) < 1
