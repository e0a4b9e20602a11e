"""Check demitasse against the qonnx executor on the benchmark networks.

Usage: python benchmarks/agreement.py MODELDIR [--crops N] [--only NAME ...]

MODELDIR holds the output of make_models.py. The inputs are photo crops other than those that the
networks were calibrated on. Exits with 1 unless every network agrees.

The executor sums in float32, so an activation very near a boundary may round the other way in exact
arithmetic, and untrained layers amplify each such flip. A small network must therefore have 99% of
its samples within 1e-4, and a large one a cosine of 0.98 on every sample.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
from make_models import MODELS, SEED, photos
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.util.cleanup import cleanup_model

import demitasse as dt

TOLERANCE, MIN_CLOSE_SHARE, MIN_COSINE = 1e-4, 0.99, 0.98
LARGE = {"resnet18_w1a2", "mobilenet_w4a4"}
SMALL_CROPS, LARGE_CROPS = 100, 8


def reference(path: Path, batch: np.ndarray) -> np.ndarray:
    """The executor's scores. It takes one sample at a time, and only a cleaned model."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = cleanup_model(ModelWrapper(str(path)))
        source, target = model.graph.input[0].name, model.graph.output[0].name
        return np.concatenate([execute_onnx(model, {source: x[None]})[target] for x in batch])


def agrees(name: str, ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Print one row of the table, from scores of shape [samples, classes]."""
    close = np.isclose(ours, theirs, TOLERANCE, TOLERANCE).all(axis=1)
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    cosine = ((ours * theirs).sum(axis=1) / norms).min()
    # Equal top scores occur, so any class that the reference ranks first will do.
    chosen = theirs[np.arange(len(ours)), ours.argmax(axis=1)]
    same_class = chosen >= theirs.max(axis=1) - TOLERANCE
    passed = bool(cosine >= MIN_COSINE if name in LARGE else close.mean() >= MIN_CLOSE_SHARE)
    print(
        f"{name:16}{len(ours):7}{close.sum():13}{same_class.sum():12}"
        f"{np.abs(ours - theirs).max():15.1e}{cosine:14.6f}  {'ok' if passed else 'FAILED'}",
        flush=True,
    )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument(
        "--crops", type=int, help=f"default: {SMALL_CROPS}, or {LARGE_CROPS} for a large network"
    )
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()

    print(
        f"{'network':16}{'crops':>7}{'within 1e-4':>13}{'same top-1':>12}"
        f"{'largest error':>15}{'least cosine':>14}"
    )
    verdicts = []
    for name in args.only:
        path, (_, side, _) = args.models / f"{name}.qonnx.onnx", MODELS[name]
        count = args.crops or (LARGE_CROPS if name in LARGE else SMALL_CROPS)
        batch = photos(side, count, SEED + 1).contiguous().numpy()
        verdicts.append(agrees(name, dt.load(path).run({"x": batch})["y"], reference(path, batch)))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
