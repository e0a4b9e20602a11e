"""Measure `demitasse compress` on a pretrained ResNet-18: file size against fidelity.

Usage: python benchmarks/compression.py PROGRAM [--json FILE]

Fidelity is the mean cosine between the centred logits of the original and of the compressed
model, on 64 photo crops. ONNX Runtime runs both, which also shows that the result is plain ONNX.
Calibration uses crops of other photos.
"""

import argparse
import json
import subprocess
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import skimage.data
import timm
import torch

JUDGED = ("astronaut", "coffee", "chelsea", "rocket")
CALIBRATION = (
    "camera",
    "coins",
    "brick",
    "grass",
    "gravel",
    "hubble_deep_field",
    "immunohistochemistry",
)
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def crops(names: Sequence[str], count: int = 64) -> np.ndarray:
    random, photos = np.random.RandomState(0), [getattr(skimage.data, name)() for name in names]
    batch = []
    for index in range(count):
        photo = np.atleast_3d(photos[index % len(photos)])
        side = random.randint(240, min(photo.shape[:2]))
        top, left = (random.randint(extent - side + 1) for extent in photo.shape[:2])
        crop = (photo[top : top + side, left : left + side] / np.float32(255) - MEAN) / STD
        image = torch.tensor(crop).permute(2, 0, 1)[None]
        batch.append(torch.nn.functional.interpolate(image, 224, mode="area"))
    return np.ascontiguousarray(torch.cat(batch).numpy())


def directions(model: Path, batch: np.ndarray) -> np.ndarray:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    logits = np.concatenate([session.run(None, {"x": image[None]})[0] for image in batch])
    logits -= logits.mean(axis=1, keepdims=True)
    logits /= np.linalg.norm(logits, axis=1, keepdims=True)
    return logits


def export_resnet(path: Path) -> None:
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(net, example, path, dynamo=False, opset_version=17, input_names=["x"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        original, small = Path(folder, "original.onnx"), Path(folder, "small.onnx")
        samples, batch = Path(folder, "samples.npy"), crops(JUDGED)
        export_resnet(original)
        np.save(samples, crops(CALIBRATION))
        wanted = directions(original, batch)
        for bits, options in [(8, []), (6, []), (4, []), (4, ["--calibrate", str(samples)])]:
            command = [arguments.program, "compress", original, "--bits", str(bits), *options]
            command += ["--min-cosine", "0"]
            start = time.perf_counter()
            subprocess.run([*command, "--output", small], check=True, stdout=subprocess.DEVNULL)
            seconds = time.perf_counter() - start
            name = f"{bits} bits" + (", calibrated" if options else "")
            shrink = original.stat().st_size / small.stat().st_size
            cosine = float((directions(small, batch) * wanted).sum(axis=1).mean())
            results[name] = {"shrink": shrink, "cosine": cosine, "seconds": seconds}
            line = f"{name:20}{shrink:6.2f}x smaller   cosine {cosine:.4f}{seconds:8.1f} s"
            print(line, flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
