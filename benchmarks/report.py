"""Measure everything, and rewrite benchmarks/results and the figures in the README and the manual.

Usage: python benchmarks/report.py FOLDER [--only [SECTION ...]] [--runs N]

FOLDER keeps the models, which are made if it lacks them, and the raw results. So --only measures
some sections again, or with no names just writes the pages. Each instruction set has its own
page, and those of the others stay as they are. Run nothing else meanwhile.
Exits with 1 on a wrong answer, and then writes no page.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from reporting import pages
from reporting.results import THREADS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PEERS = re.compile(
    "llama.cpp.python|onnxruntime|openvino|torch|fbgemm.*|torchrec|numpy|numba|numexpr|qonnx"
)


class Section(NamedTuple):
    # The folder of models that its script reads, which make_NAME.py writes.
    models: str | None = None
    # A section without any numbers of threads is run once.
    threads: tuple[str, ...] = tuple(THREADS)


SECTIONS = {
    "language": Section("language"),
    "networks": Section("models"),
    "quantized": Section("quantized"),
    "everyday": Section(),
    "operators": Section(),
    "tables": Section(),
    "sharded": Section(threads=("1",)),
    "limits": Section("models", threads=()),
    "loading": Section("models", threads=()),
    "scaling": Section(threads=()),
    "agreement": Section("models", threads=()),
}


def demitasse(*arguments: object) -> bytes:
    return subprocess.check_output([sys.executable, "-m", "demitasse", *map(str, arguments)])


def machine() -> dict[str, Any]:
    fields = dict(re.findall(r"^(.+?)\t*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu = fields.get("model name", platform.machine())
    if "cpu family" in fields:  # a virtual machine's name for its CPU may not give the generation
        cpu += f" (family {fields['cpu family']}, model {fields['model']})"
    digits = ROOT / "examples" / "digits"
    installed = sorted((package.name, package.version) for package in metadata.distributions())
    timed = demitasse("bench", digits / "model.onnx", "--input", digits / "7.png", "--json")
    return {
        "cpu": cpu,
        "cpus": os.cpu_count(),
        "instruction_set": json.loads(timed)["instruction_set"],
        "has_int8_dot": bool(re.search("vnni|asimddp", " ".join(fields.values()))),
        "version": demitasse("--version").decode().strip(),
        "peers": {name: version for name, version in installed if PEERS.fullmatch(name)},
    }


def made(folder: Path) -> Path:
    """Makes the models under another name first, so that half of them never pass for all."""
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        subprocess.run([sys.executable, HERE / f"make_{folder.name}.py", unfinished], check=True)
        unfinished.rename(folder)
    return folder


def measure(name: str, folder: Path, runs: int) -> Any:
    """A section's results, as a list of runs for each number of threads if it has those."""
    section = SECTIONS[name]
    command: list[Any] = [sys.executable]
    if name == "sharded":
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command.append("--nproc-per-node=2")
    command.append(HERE / f"{name}.py")
    if section.models:
        command.append(made(folder / section.models))
    with tempfile.TemporaryDirectory() as work:
        path = Path(work, "results.json")
        if name == "quantized":
            command.append(f"--compressed={work}")

        def run(*flags: str) -> Any:
            print(f"\n$ {name}.py", *flags, flush=True)
            if status := subprocess.run([*command, *flags, f"--json={path}"]).returncode:
                sys.exit(f"{name}.py failed with status {status}")
            return json.loads(path.read_text())

        if not section.threads:
            return run()
        results: dict[str, list[Any]] = {threads: [] for threads in section.threads}
        # The numbers of threads alternate, in case the machine drifts.
        for threads in section.threads * runs:
            results[threads].append(run(f"--threads={threads}"))
        return results


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--runs", type=positive, default=3, help="default: %(default)s")
    args = parser.parse_args()

    current = machine()
    saved = args.folder / f"{current['instruction_set']}.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if results.get("machine") != current:
        results = {"machine": current}  # a page describes one machine, version and set of peers
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        start = time.perf_counter()
        results[name] = measure(name, args.folder, args.runs)
        saved.write_text(json.dumps(results, indent=1))
        print(f"{name} took {time.perf_counter() - start:.0f} s", flush=True)

    if missing := [name for name in SECTIONS if name not in results]:
        print("the pages wait until these have run:", *missing)
        return
    for path in pages.write(ROOT, results):
        print(f"wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
