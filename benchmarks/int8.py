"""Time networks that ONNX Runtime has quantized to int8, beside ONNX Runtime itself.

Usage: python benchmarks/int8.py MODELDIR [--threads N]

A network that MODELDIR lacks is made from torchvision's, with seeded random weights. Its quantizers
are Q/DQ pairs, with unsigned activations and a scale for each filter. Agreement is the cosine with
what ONNX Runtime gives when it runs the file's operators one by one.
"""

import argparse
import logging
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
import torchvision
from networks import onnxruntime_call, race
from onnxruntime import quantization

import demitasse as dt

IMAGES = np.random.default_rng(0).standard_normal((4, 3, 224, 224), np.float32)


def small_vit() -> Any:
    """Six layers of three heads, 192 wide."""
    net = torchvision.models.VisionTransformer(224, 16, 6, 3, 192, 768)
    torch.nn.init.normal_(net.heads.head.weight, std=0.02)
    return net


NETWORKS: dict[str, Callable[[], Any]] = {
    "resnet18": torchvision.models.resnet18,
    "mobilenet_v3": torchvision.models.mobilenet_v3_large,
    "efficientnet_b0": torchvision.models.efficientnet_b0,
    "small_vit": small_vit,
}


def export(make: Callable[[], Any], floats: Path, quantized: Path) -> None:
    torch.manual_seed(0)
    net, images = make(), torch.tensor(IMAGES)
    # Batch norm takes the images' statistics, so that activations neither vanish nor explode.
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    net.train()(images)
    torch.backends.mha.set_fastpath_enabled(False)
    torch.onnx.export(net.eval(), (images[:1],), floats, dynamo=False, input_names=["x"])
    samples = ({"x": image[None]} for image in IMAGES)
    reader = SimpleNamespace(get_next=partial(next, samples, None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        floats, quantized, reader, per_channel=True, activation_type=unsigned
    )


def agreement(model: dt.Model, path: Path) -> float:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    (theirs,) = ort.InferenceSession(path, options).run(None, {"x": IMAGES[:1]})
    (ours,) = model.run({"x": IMAGES[:1]}).values()
    return float(np.vdot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    print(f"{'network':18}{'demitasse':>12}{'over ort':>10}{'over float':>12}{'agreement':>11}")
    for name, make in NETWORKS.items():
        floats, quantized = (args.models / f"{name}.{form}.onnx" for form in ("float", "qdq"))
        if not quantized.exists():
            export(make, floats, quantized)
        model, float_model = (dt.load(path, threads=args.threads) for path in (quantized, floats))
        times = race(
            {
                "own": partial(model.run, {"x": IMAGES[:1]}),
                "float": partial(float_model.run, {"x": IMAGES[:1]}),
                "ort": onnxruntime_call(quantized, IMAGES[:1], args.threads),
            }
        )
        own = times["own"]
        print(
            f"{name:18}{own * 1e3:9.2f} ms{times['ort'] / own:9.2f}x{times['float'] / own:11.2f}x"
            f"{agreement(model, quantized):11.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
