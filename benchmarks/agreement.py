"""Check demitasse against the qonnx executor on the benchmark networks.

Usage: python benchmarks/agreement.py MODELDIR [--crops N] [--only NAME ...] [--json FILE]

MODELDIR holds the output of make_models.py. The inputs are photo crops other than those that the
networks were calibrated on. Exits with 1 unless every network agrees.

The executor sums in float32, so an activation very near a boundary may round the other way in exact
arithmetic, and untrained layers amplify each such flip. A small network must therefore have 99% of
its samples within 1e-4, and a large one a cosine of 0.98 on every sample.
"""

import argparse
import json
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
LARGE = {name for name in MODELS if not name.startswith("cnv")}
SMALL_CROPS, LARGE_CROPS = 100, 8


def reference(path: Path, batch: np.ndarray) -> np.ndarray:
    """The executor's scores. It takes only a cleaned model, of a fixed batch size."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = cleanup_model(ModelWrapper(str(path)), override_inpsize=len(batch))
        source, target = model.graph.input[0].name, model.graph.output[0].name
        return np.asarray(execute_onnx(model, {source: batch})[target])


def compare(name: str, ours: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    """One row of the table, from scores of shape [samples, classes, ...]."""
    # Equal top scores occur, so any class that the reference ranks first will do.
    chosen = np.take_along_axis(theirs, ours.argmax(axis=1, keepdims=True), axis=1)
    is_top = chosen >= theirs.max(axis=1, keepdims=True) - TOLERANCE
    ours, theirs, is_top = (array.reshape(len(ours), -1) for array in (ours, theirs, is_top))
    close = np.isclose(ours, theirs, TOLERANCE, TOLERANCE).all(axis=1)
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    cosine = ((ours * theirs).sum(axis=1) / norms).min()
    return {
        "crops": len(ours),
        "close": int(close.sum()),
        "same_class": int(is_top.all(axis=1).sum()),
        "error": float(np.abs(ours - theirs).max()),
        "cosine": float(cosine),
        "passed": bool(cosine >= MIN_COSINE if name in LARGE else close.mean() >= MIN_CLOSE_SHARE),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument(
        "--crops", type=int, help=f"default: {SMALL_CROPS}, or {LARGE_CROPS} for a large network"
    )
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    print(
        f"{'network':16}{'crops':>7}{'within 1e-4':>13}{'same top-1':>12}"
        f"{'largest error':>15}{'least cosine':>14}"
    )
    results = {}
    for name in args.only:
        path, (_, side, _) = args.models / f"{name}.qonnx.onnx", MODELS[name]
        count = args.crops or (LARGE_CROPS if name in LARGE else SMALL_CROPS)
        batch = photos(side, count, SEED + 1).contiguous().numpy()
        ours = dt.load(path).run({"x": batch})["y"]
        results[name] = row = compare(name, ours, reference(path, batch))
        print(
            f"{name:16}{row['crops']:7}{row['close']:13}{row['same_class']:12}"
            f"{row['error']:15.1e}{row['cosine']:14.6f}  {'ok' if row['passed'] else 'FAILED'}",
            flush=True,
        )
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return 0 if all(row["passed"] for row in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
