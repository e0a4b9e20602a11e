"""Run the benchmarks, and rewrite docs/performance.md's tables and the README's figures and chart.

Usage: python benchmarks/report.py MODELDIR [--only [SECTION ...]] [--runs N] [--minutes N]

MODELDIR holds the output of make_models.py. Raw results are kept in target/performance.json, so
--only measures some sections again, or with no names just writes the pages. Run nothing else
meanwhile. The operators come last, and get fewer runs if another would not end within --minutes.
Exits with 1 if a network disagrees with the qonnx executor.
"""

import argparse
import json
import math
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from reporting import chart, tables
from reporting.results import THREADS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
RESULTS = ROOT / "target" / "performance.json"
PEERS = ["onnxruntime", "openvino", "torch", "fbgemm_gpu", "numpy", "numba", "numexpr", "qonnx"]


def machine() -> dict[str, Any]:
    cpu = platform.machine()
    fields = dict(re.findall(r"^(.+?)\t*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" in fields:
        cpu = fields["model name"]
    if "cpu family" in fields:  # a virtual machine's name for its CPU may not give the generation
        cpu += f" (family {fields['cpu family']}, model {fields['model']})"
    distributions = metadata.packages_distributions()
    return {
        "cpu": cpu,
        "cpus": os.cpu_count(),
        "has_int8_dot": bool(re.search("vnni|asimddp", " ".join(fields.values()))),
        "python": platform.python_version(),
        "peers": {p: metadata.version(distributions[p][0]) for p in PEERS if p in distributions},
    }


def run(script: str, *arguments: object, check: bool = True) -> Any:
    """A script's results, from a process of its own."""
    words = [str(argument) for argument in arguments]
    print(f"\n$ {script}", *words, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = [sys.executable, str(HERE / script), *words, f"--json={path}"]
        status = subprocess.run(command).returncode
        if (check and status) or not path.exists():
            sys.exit(f"{script} failed with status {status}")
        return json.loads(path.read_text())


def repeated(
    runs: int, script: str, *arguments: object, deadline: float = math.inf
) -> dict[str, list[Any]]:
    """Every run's results, by number of threads. These alternate, in case the machine drifts."""
    results: dict[str, list[Any]] = {threads: [] for threads in THREADS}
    for _ in range(runs):
        start = time.perf_counter()
        for threads in THREADS:
            results[threads].append(run(script, *arguments, f"--threads={threads}"))
        end = time.perf_counter()
        if end + (end - start) > deadline:
            break
    return results


SECTIONS: dict[str, Callable[[argparse.Namespace], Any]] = {
    "networks": lambda args: repeated(args.runs, "networks.py", args.models),
    "limits": lambda args: run("limits.py", args.models),
    "scaling": lambda _: run("scaling.py"),
    "agreement": lambda args: run("agreement.py", args.models, check=False),
    "operators": lambda args: repeated(args.runs, "operators.py", deadline=args.deadline),
}


def filled(path: Path, blocks: dict[str, str]) -> str:
    """The page, with new text between each `<!-- begin NAME -->` and `<!-- end NAME -->`."""
    text = path.read_text("utf-8")
    for name, block in blocks.items():
        before, begin, rest = text.partition(f"<!-- begin {name} -->")
        _, end, after = rest.partition(f"<!-- end {name} -->")
        if not end:
            sys.exit(f"{path} lacks the markers of {name!r}")
        text = f"{before}{begin}\n\n{block}\n\n{end}{after}"
    return text


def write_pages(results: dict[str, Any]) -> None:
    page, readme = ROOT / "docs" / "performance.md", ROOT / "README.md"
    texts = {
        page: filled(page, {name: render(results) for name, render in tables.BLOCKS.items()}),
        readme: filled(readme, {"headline": tables.headline(results)}),
        ROOT / "docs" / "speed.svg": chart.speedups(results),
    }
    for path, text in texts.items():
        path.write_text(text, "utf-8")
        print(f"wrote {path.relative_to(ROOT)}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--runs", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=6.5, help="default: %(default)s")
    args = parser.parse_args()
    args.deadline = time.perf_counter() + 60 * args.minutes
    if args.only and not any(args.models.glob("*.qonnx.onnx")):
        parser.error(f"{args.models} holds no networks; make_models.py writes them")

    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    if args.only and results.get("machine") != (current := machine()):
        results = {"machine": current}  # a page describes one machine and one set of peers
    RESULTS.parent.mkdir(exist_ok=True)
    for section in args.only:
        start = time.perf_counter()
        results[section] = SECTIONS[section](args)
        RESULTS.write_text(json.dumps(results, indent=1))
        print(f"{section} took {time.perf_counter() - start:.0f} s", flush=True)

    if missing := [section for section in SECTIONS if section not in results]:
        print("the pages stay as they are until these have run too:", *missing)
    else:
        write_pages(results)
    return 0 if all(row["passed"] for row in results.get("agreement", {}).values()) else 1


if __name__ == "__main__":
    sys.exit(main())
