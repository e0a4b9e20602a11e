"""Measure the time and the memory that loading a network takes.

Usage: python benchmarks/loading.py MODELDIR [--json FILE]

The network is ResNet-18, from make_models.py. Memory is the growth of the resident set over the
imported package, so this needs a process of its own.
The first run is measured too, since it makes the plan.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from memory import resident_bytes

import demitasse as dt

NETWORK = "resnet18_w1a2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    dt.set_num_threads(1)
    path, x = args.models / f"{NETWORK}.qonnx.onnx", np.load(args.models / f"{NETWORK}.input.npy")

    baseline, start = resident_bytes(), time.perf_counter()
    model = dt.load(path)
    record = {"load_s": time.perf_counter() - start, "loaded_bytes": resident_bytes() - baseline}
    start = time.perf_counter()
    model.run({"x": x})
    record["first_run_s"] = time.perf_counter() - start
    record["running_bytes"] = resident_bytes() - baseline
    record["peak_bytes"] = resident_bytes(peak=True) - baseline
    record["file_bytes"] = path.stat().st_size
    print(record)
    if args.json:
        args.json.write_text(json.dumps(record))


if __name__ == "__main__":
    main()
