"""The generated Markdown of benchmarks/results and the README."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean, median

from .results import THREADS, Results, is_layer, is_loss, kind, operators, over

FOLDER = "benchmarks/results"

NONE = "n/a"
LAYER_TAPS = 9  # of the layers in networks.py


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text: Sequence[int] = ()) -> str:
    """The first column and those in `text` are aligned left, and the others right."""
    rule = ["---" if column in (0, *text) else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, rule, *rows])


def duration(seconds: float) -> str:
    unit, value = ("ms", seconds * 1e3) if seconds >= 1e-3 else ("µs", seconds * 1e6)
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.{1 if size < 1e8 else 0}f} MB"


def times(ratio: float) -> str:
    text = f"{ratio:.2f}\N{MULTIPLICATION SIGN}"
    return f"**{text}, slower**" if is_loss(ratio) else text


def basis(runs: Sequence[object]) -> str:
    return "one run" if len(runs) == 1 else f"median of {len(runs)} runs"


def machine(results: Results) -> str:
    host = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in host["peers"].items())
    return f"Measured on {hardware(results)}.\n\nPython {host['python']}, {versions}."


def hardware(results: Results) -> str:
    host, instructions = results["machine"], kind(results).upper()
    dot = "with" if host["has_int8_dot"] else "without"
    return f"{host['cpu']}, {host['cpus']} CPUs, {instructions} {dot} int8 dot products"


def networks(results: Results) -> str:
    parts = []
    for threads, label in THREADS.items():
        int8, fp32, binary = (over(results, threads, form) for form in ("int8", "fp32", "binary"))
        rows = [
            [
                name,
                duration(best.seconds),
                best.peer,
                duration(best.peer_seconds),
                *(times(by[name].ratio) if name in by else NONE for by in (int8, fp32, binary)),
            ]
            for name, best in int8.items()
        ]
        layers = list(filter(is_layer, int8))
        means = [
            times(geometric_mean(by[name].ratio for name in layers)) if by else NONE
            for by in (int8, fp32, binary)
        ]
        rows.insert(len(layers), ["the layers' geometric mean", "", "", "", *means])
        header = ["Workload", "demitasse", "Best int8 peer", "Its time"]
        header += ["Over int8", "Over float32", "Over binary"]
        parts.append(f"On {label}, {basis(results['networks'][threads])}:")
        parts.append(table(header, rows, text=[2]))
    return "\n\n".join(parts)


def float_network(results: Results) -> str:
    compared = {label: over(results, n, "fp32")["resnet18_float"] for n, label in THREADS.items()}
    rows = [
        [label, duration(row.seconds), duration(row.peer_seconds), times(row.ratio)]
        for label, row in compared.items()
    ]
    return table(["Float ResNet-18", "demitasse", "ONNX Runtime", "Ratio"], rows)


def loading(results: Results) -> str:
    runs = [run["resnet18_loading"] for runs in results["networks"].values() for run in runs]
    cost = {key: median(run[key] for run in runs) for key in runs[0]}
    rows = [
        ["Loading", duration(cost["load_s"]), megabytes(cost["loaded_bytes"])],
        ["The first run", duration(cost["first_run_s"]), megabytes(cost["running_bytes"])],
        ["Peak", "", megabytes(cost["peak_bytes"])],
    ]
    subject = f"resnet18_w1a2, a file of {megabytes(cost['file_bytes'])}"
    return table([subject, "Time", "Resident memory"], rows)


def limits(results: Results) -> str:
    rows = [
        [
            name,
            ", ".join(f"`{word}`" for word in kernel["instructions"]),
            kernel["products"],
            f"{kernel['products_per_s'] / kernel['products'] / 1e9:.2f}",
            f"{kernel['products_per_s'] / 1e9:.0f}",
        ]
        for name, kernel in results["limits"]["limits"].items()
    ]
    header = ["Kernel", "A step", "Products in a step", "Steps per ns", "Limit, GMAC/s"]
    return table(header, rows, text=[1]) if rows else "No limits were measured on this CPU."


def against_limit(results: Results, products: dict[str, float], seconds: float) -> list[str]:
    """The rate, the limit and the share, for work that is given in products by kernel."""
    kernels, total = results["limits"]["limits"], sum(products.values())
    rate = f"{total / seconds / 1e9:.1f}"
    if not products.keys() <= kernels.keys():
        return [rate, NONE, NONE]
    least = sum(count / kernels[name]["products_per_s"] for name, count in products.items())
    return [rate, f"{total / least / 1e9:.0f}", f"{least / seconds:.0%}"]


def kernels(results: Results) -> str:
    rows, layer_kernel = [], results["limits"]["layer_kernel"]
    for name, timed in over(results, "1", "fp32").items():
        if is_layer(name):
            height, width, channels = map(int, name.partition("_")[2].split("x"))
            count = math.prod([height, width, channels, channels, LAYER_TAPS])
            rates = against_limit(results, {layer_kernel: count}, timed.seconds)
            rows.append([name, layer_kernel, "", *rates])
            continue
        network = results["limits"]["networks"][name]
        products = {kernel: work["products"] for kernel, work in network["kernels"].items()}
        rows.append([name, "whole network", "", *against_limit(results, products, timed.seconds)])
        for kernel, work in network["kernels"].items():
            rates = against_limit(results, {kernel: work["products"]}, work["seconds"])
            rows.append(["", kernel, f"{work['seconds'] / network['seconds']:.0%}", *rates])
    header = ["Workload", "Kernel", "Of the time", "GMAC/s", "Limit", "Share of the limit"]
    return table(header, rows, text=[1])


def operator_summary(results: Results, threads: str) -> str:
    ratios = [row.ratio for row, _ in operators(results, threads).values()]
    losses = list(filter(is_loss, ratios))
    mean = f"a geometric mean of {times(geometric_mean(ratios))}"
    if not losses:
        return f"{mean}, and no loss among the {len(ratios)} workloads"
    worst = f"{min(losses):.2f}\N{MULTIPLICATION SIGN}"
    return f"{mean}, and slower on {len(losses)} of {len(ratios)} workloads (at worst {worst})"


def operator_tables(results: Results) -> str:
    parts = []
    for threads, label in THREADS.items():
        rows = [
            [
                name,
                duration(row.seconds),
                row.peer,
                duration(row.peer_seconds),
                times(row.ratio),
                f"{share:.0%}",
            ]
            for name, (row, share) in operators(results, threads).items()
        ]
        header = ["Workload", "demitasse", "Fastest peer", "Its time", "Ratio"]
        runs = basis(results["operators"][threads])
        parts.append(f"On {label}, {runs}: {operator_summary(results, threads)}.")
        parts.append(table([*header, "Share of the limit"], rows, text=[2]))
    return "\n\n".join(parts)


def scaling(results: Results) -> str:
    rows = []
    for name, (small, large) in results["scaling"].items():
        row = [name]
        for key, show in [("seconds", duration), ("peak_bytes", megabytes)]:
            row += [show(small[key]), show(large[key]), f"{large[key] / small[key]:.1f}"]
        rows.append(row)
    growth = ["At ten times", "Factor"]
    return table(["Workload", "Time", *growth, "Peak memory", *growth], rows)


def agreement(results: Results) -> str:
    rows = [
        [
            name,
            *(row[key] for key in ("crops", "close", "same_class")),
            f"{row['error']:.1e}",
            f"{row['cosine']:.6f}",
            "agrees" if row["passed"] else "**disagrees**",
        ]
        for name, row in results["agreement"].items()
    ]
    header = ["Network", "Crops", "Within 1e-4", "Same top class", "Largest error", "Least cosine"]
    return table([*header, "Verdict"], rows, text=[6])


def page(results: Results, chart: str) -> str:
    """All that depends on the kind of CPU."""
    parts = [
        f"# {kind(results).upper()}",
        "[Performance](../../docs/performance.md#method) gives the method.",
        chart,
        machine(results),
        "## Low-bit layers and networks",
        networks(results),
        "## A float network",
        float_network(results),
        "## Kernels against their limits",
        limits(results),
        kernels(results),
        "## Operators",
        operator_tables(results),
    ]
    return "\n\n".join(parts) + "\n"


def page_link(results: Results) -> str:
    """From the README."""
    return f"[{kind(results).upper()}]({FOLDER}/{kind(results)}.md)"


def headline_row(results: Results) -> str:
    ratios = {name: row.ratio for name, row in over(results, "1", "int8").items()}
    cells = [
        page_link(results),
        times(geometric_mean(ratio for name, ratio in ratios.items() if is_layer(name))),
        ", ".join(f"{name} {times(ratios[name])}" for name in ratios if not is_layer(name)),
        times(over(results, "1", "fp32")["resnet18_float"].ratio),
        operator_summary(results, "1"),
        hardware(results),
    ]
    return f"| {' | '.join(cells)} |"


# The tables that all kinds of CPU share, and the measurement that each comes from.
SHARED: dict[str, tuple[str, Callable[[Results], str]]] = {
    "loading": ("networks", loading),
    "scaling": ("scaling", scaling),
    "agreement": ("agreement", agreement),
}
