"""The page that has every row for one kind of CPU."""

import math

from . import chart
from .markdown import NONE, duration, factor, megabytes, table, times
from .results import THREADS, Results, Rows, hardware, kind

LAYER_TAPS = 9  # of the layers in networks.py


def speeds(results: Results, rows: Rows) -> str:
    parts = []
    for threads, runs in results[rows.section].items():
        compared = rows.compared(results, threads)
        header = ["Row", "demitasse", "Best peer", "Its time", "Ratio"]
        lines = {
            name: [
                name,
                duration(row.seconds),
                row.peer,
                duration(row.peer_seconds),
                times(row.ratio),
            ]
            for name, row in compared.items()
        }
        if any(row.share_of_limit for row in compared.values()):
            header.append("Of the limit")
            for name, row in compared.items():
                lines[name].append(f"{row.share_of_limit:.0%}" if row.share_of_limit else NONE)
        for form in ["fp32", "binary"] if rows.section == "networks" else []:
            header.append(f"Over {form}")
            ratios = rows._replace(peers=form).ratios(results, threads)
            for name, cells in lines.items():
                cells.append(times(ratios[name]) if name in ratios else NONE)
        basis = "one run" if len(runs) == 1 else f"median of {len(runs)} runs"
        parts += [f"On {THREADS[threads]}, {basis}:", table(header, lines.values(), text=[2])]
    return "\n\n".join(parts)


def files(results: Results, key: str) -> dict[str, dict[str, float]]:
    """One row for each of quantized.py's files that has this figure, which no job changes."""
    rows = results["quantized"]["1"][0]
    return {name.partition(",")[0]: row for name, row in rows.items() if key in row}


def fidelity(results: Results) -> str:
    rows = [
        [name, f"{row['fidelity']:.4f}", f"{row['peer_fidelity']:.4f}"]
        for name, row in files(results, "fidelity").items()
        if "shrink" not in row
    ]
    return table(["File", "Fidelity", "In ONNX Runtime"], rows)


def compression(results: Results) -> str:
    keys = ["fidelity", "fidelity_in_onnxruntime", "peer_fidelity"]
    rows = [
        [
            name,
            factor(row["shrink"]),
            *(f"{row[key]:.4f}" for key in keys),
            f"{row['cpu_seconds']:.0f} s",
        ]
        for name, row in files(results, "shrink").items()
    ]
    header = ["File", "Smaller by", "Fidelity", "In ONNX Runtime", "Of the peer's file"]
    return table([*header, "CPU time to compress"], rows)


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
    for name, timed in Rows("networks").compared(results).items():
        if name.startswith("qconv_"):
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
    header = ["Row", "Kernel", "Of the time", "GMAC/s", "Limit", "Of the limit"]
    return table(header, rows, text=[1])


def loading(results: Results) -> str:
    cost = results["loading"]
    rows = [
        ["Loading", duration(cost["load_s"]), megabytes(cost["loaded_bytes"])],
        ["The first run", duration(cost["first_run_s"]), megabytes(cost["running_bytes"])],
        ["Peak", "", megabytes(cost["peak_bytes"])],
    ]
    subject = f"resnet18_w1a2, a file of {megabytes(cost['file_bytes'])}"
    return table([subject, "Time", "Resident memory"], rows)


def scaling(results: Results) -> str:
    rows = []
    for name, (small, large) in results["scaling"].items():
        row = [name]
        for key, show in [("seconds", duration), ("peak_bytes", megabytes)]:
            row += [show(small[key]), show(large[key]), f"{large[key] / small[key]:.1f}"]
        rows.append(row)
    growth = ["At ten times", "Factor"]
    return table(["Row", "Time", *growth, "Peak memory", *growth], rows)


def agreement(results: Results) -> str:
    rows = [
        [
            name,
            *(row[key] for key in ("crops", "close", "same_class")),
            f"{row['error']:.1e}",
            f"{row['cosine']:.6f}",
        ]
        for name, row in results["agreement"].items()
    ]
    header = ["Network", "Crops", "Within 1e-4", "Same top class", "Largest error", "Least cosine"]
    return table(header, rows)


def page(results: Results) -> str:
    host = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in host["peers"].items())
    sections = {
        "Language models": ["Times are for one token.", speeds(results, Rows("language"))],
        "Low-bit networks": [
            "The best peer is the fastest int8 one.",
            speeds(results, Rows("networks", peers="int8")),
        ],
        "Kernels against their limits": [limits(results), kernels(results)],
        "Quantized files": [
            speeds(results, Rows("quantized", r"\.(?!compress)")),
            fidelity(results),
        ],
        "Compression": [compression(results), speeds(results, Rows("quantized", "compress"))],
        "Everyday shapes": [speeds(results, Rows("everyday"))],
        "Operators": [speeds(results, Rows("operators"))],
        "Embedding tables": [speeds(results, Rows("tables"))],
        "Sharded tables": ["There are two ranks.", speeds(results, Rows("sharded"))],
        "Loading": [loading(results)],
        "Scaling": [scaling(results)],
        "Agreement": [agreement(results)],
    }
    parts = [
        f"# {kind(results).upper()}",
        f"{host['version']}, on {hardware(results)}. The peers are {versions}.",
        "[Performance](../../docs/performance.md) gives the method. Losses are in bold.",
        f"![{chart.title(results)}]({chart.file_name(results)})",
    ]
    for heading, own in sections.items():
        parts += [f"## {heading}", *own]
    return "\n\n".join(parts) + "\n"
