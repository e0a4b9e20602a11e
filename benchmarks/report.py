"""Run the benchmarks, and rewrite benchmarks/results and the README's figures.

Usage: python benchmarks/report.py MODELDIR [--only [SECTION ...]] [--runs N] [--minutes N]

MODELDIR holds the output of make_models.py. Each instruction set has its own tables and chart,
which take the sections networks, limits and operators. Those of other instruction sets stay as they
are. Raw results are kept in target/performance/, so --only measures some sections again, or with no
names just writes the pages. Run nothing else meanwhile. The operators come last, and get fewer runs
if another would not end within --minutes.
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

from reporting import pages
from reporting.results import THREADS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
RESULTS = ROOT / "target" / "performance"
PEERS = ["onnxruntime", "openvino", "torch", "fbgemm_gpu", "numpy", "numba", "numexpr", "qonnx"]


def instruction_set() -> str:
    digits = ROOT / "examples" / "digits"
    command = ["bench", str(digits / "model.onnx"), f"--input={digits / '7.png'}", "--json"]
    timed = json.loads(subprocess.check_output([sys.executable, "-m", "demitasse", *command]))
    return str(timed["instruction_set"])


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
        "instruction_set": instruction_set(),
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

    current = machine()
    saved = RESULTS / f"{current['instruction_set']}.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if args.only and results.get("machine") != current:
        results = {"machine": current}  # a kind's tables describe one machine and one set of peers
    RESULTS.mkdir(parents=True, exist_ok=True)
    for section in args.only:
        start = time.perf_counter()
        results[section] = SECTIONS[section](args)
        saved.write_text(json.dumps(results, indent=1))
        print(f"{section} took {time.perf_counter() - start:.0f} s", flush=True)

    for path in pages.write(ROOT, results, measured=args.only or results.keys()):
        print(f"wrote {path.relative_to(ROOT)}")
    if missing := [section for section in pages.PER_KIND if section not in results]:
        print(f"the tables of {current['instruction_set']} wait until these have run:", *missing)
    return 0 if all(row["passed"] for row in results.get("agreement", {}).values()) else 1


if __name__ == "__main__":
    sys.exit(main())
