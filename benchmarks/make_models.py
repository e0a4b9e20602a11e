"""Generate the low-bit speed benchmarks and their ONNX Runtime counterparts.

Usage: python benchmarks/make_models.py OUTDIR [--only NAME ...] [--exporter dynamo|torchscript]

For each NAME, at batch size 1 with input "x" and output "y":
  NAME.qonnx.onnx  the low-bit network as Brevitas exports it
  NAME.fp32.onnx   same topology: dequantized weights, batch norm folded, plain ReLU
  NAME.int8.onnx   ONNX Runtime's static quantization of the fp32 file
  NAME.input.npy   one photo to feed them

The weights are random and seeded. Batch norm is calibrated on photos, so activations use
all their levels. The fp32 and int8 files compute a different function from the low-bit
one: they are for comparing speed only.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import brevitas.nn as qnn
import numpy as np
import onnx
import skimage.data
import torch
from brevitas.export import export_qonnx
from brevitas.inject.enum import QuantType, StatsOp
from brevitas.quant import (
    Int8ActPerTensorFloatMinMaxInit,
    Int8WeightPerChannelFloat,
    Uint8ActPerTensorFloatMaxInit,
)
from brevitas_examples.bnn_pynq.models.common import CommonActQuant, CommonWeightQuant
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static
from onnxruntime.quantization import QuantType as OrtType
from peers import onnxruntime_session
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

SEED = 0
FLOAT_OPS = {"Conv", "FusedConv", "NhwcFusedConv", "Gemm", "FusedGemm", "MatMul", "Add"}

Quantizer = dict[str, object]  # a Brevitas layer's arguments for its weights


# Building blocks


class BinaryPerChannel(Int8WeightPerChannelFloat):
    """sign(w) times the mean magnitude of its output channel."""

    quant_type = QuantType.BINARY
    bit_width = 1
    narrow_range = True
    scaling_stats_op = StatsOp.AVE


def per_channel(bits: int) -> Quantizer:
    if bits == 1:
        return {"weight_quant": BinaryPerChannel}
    return {"weight_quant": Int8WeightPerChannelFloat, "weight_bit_width": bits}


class Unit(nn.Sequential):
    """A quantized convolution or dense layer, then its batch norm if it has one."""


class InputQuant(nn.Sequential):
    """A quantizer that is not a nonlinearity; the fp32 form drops it."""


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


class Skip(nn.Sequential):
    """Its input, joined with what its layers make of it."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, super().forward(x)], 1)


def conv(cin: int, cout: int, kernel: int, weights: Quantizer, **geometry: int) -> Unit:
    layer = qnn.QuantConv2d(cin, cout, kernel, bias=False, **geometry, **weights)
    return Unit(layer, nn.BatchNorm2d(cout))


def dense(cin: int, cout: int, weights: Quantizer) -> Unit:
    return Unit(qnn.QuantLinear(cin, cout, bias=False, **weights), nn.BatchNorm1d(cout))


def relu(bits: int, top: float = 2.0) -> nn.Module:
    return qnn.QuantReLU(act_quant=Uint8ActPerTensorFloatMaxInit, bit_width=bits, max_val=top)


def image_input() -> nn.Module:
    quant = Int8ActPerTensorFloatMinMaxInit
    return InputQuant(qnn.QuantIdentity(act_quant=quant, min_val=-1.0, max_val=1.0))


def classifier(channels: int, top: float) -> list[nn.Module]:
    quant = qnn.QuantIdentity(act_quant=Uint8ActPerTensorFloatMaxInit, max_val=top)
    layer = qnn.QuantLinear(channels, 1000, bias=True, **per_channel(8))
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), InputQuant(quant), Unit(layer)]


# Topologies


def cnv(weight_bits: int, act_bits: int) -> nn.Module:
    """FINN's CNV: no padding, unit scales; 1 bit means {-1, 1} and 2 bits {-1, 0, 1}."""
    weights = {"weight_quant": CommonWeightQuant, "weight_bit_width": weight_bits}

    def act() -> nn.Module:
        return qnn.QuantIdentity(act_quant=CommonActQuant, bit_width=act_bits)

    layers, cin = [image_input()], 3
    for index, cout in enumerate([64, 64, 128, 128, 256, 256]):
        layers += [conv(cin, cout, 3, weights), act()]
        if index in (1, 3):
            layers.append(nn.MaxPool2d(2))
        cin = cout
    net = nn.Sequential(
        *layers,
        nn.Flatten(),
        dense(256, 512, weights),
        act(),
        dense(512, 512, weights),
        act(),
        dense(512, 10, weights),
    )
    for module in net.modules():
        if isinstance(module, (qnn.QuantConv2d, qnn.QuantLinear)):
            nn.init.uniform_(module.weight, -1, 1)
    return net


def resnet18(weight_bits: int, act_bits: int) -> nn.Module:
    """8-bit first and last layer; every shortcut starts from a quantized activation."""
    low = per_channel(weight_bits)
    layers = [
        image_input(),
        conv(3, 64, 7, per_channel(8), stride=2, padding=3),
        relu(act_bits),
        nn.MaxPool2d(3, stride=2, padding=1),
    ]
    cin = 64
    for cout in [64, 64, 128, 128, 256, 256, 512, 512]:
        stride = cout // cin
        body = nn.Sequential(
            conv(cin, cout, 3, low, stride=stride, padding=1),
            relu(act_bits),
            conv(cout, cout, 3, low, padding=1),
        )
        shortcut = conv(cin, cout, 1, low, stride=2) if stride == 2 else nn.Identity()
        layers += [Residual(body, shortcut), relu(act_bits, top=3.0)]
        cin = cout
    return nn.Sequential(*layers, *classifier(512, top=3.0))


def mobilenet_w4a4() -> nn.Module:
    """MobileNet-v1 at width 1.0, with an 8-bit first and last layer."""
    w4 = per_channel(4)
    layers, cin = [image_input(), conv(3, 32, 3, per_channel(8), stride=2, padding=1), relu(4)], 32
    for cout in [64, 128, 128, 256, 256, 512, 512, 512, 512, 512, 512, 1024, 1024]:
        stride = 2 if cout > cin > 32 else 1
        layers += [
            conv(cin, cin, 3, w4, stride=stride, padding=1, groups=cin),
            relu(4),
            conv(cin, cout, 1, w4),
            relu(4),
        ]
        cin = cout
    return nn.Sequential(*layers, *classifier(1024, top=2.0))


def unet_w2a2() -> nn.Module:
    """Three levels, with bilinear upsampling, and an 8-bit first and last layer."""

    def unit(cin: int, cout: int) -> list[nn.Module]:
        return [conv(cin, cout, 3, per_channel(2), padding=1), relu(2)]

    def level(width: int) -> Skip:
        inner = (
            [level(2 * width), *unit(4 * width, width)] if width < 128 else unit(2 * width, width)
        )
        up = nn.Upsample(scale_factor=2, mode="bilinear")
        return Skip(nn.MaxPool2d(2), *unit(width, 2 * width), *inner, up)

    first = [image_input(), conv(3, 32, 3, per_channel(8), padding=1), relu(2)]
    return nn.Sequential(*first, level(32), *unit(64, 32), conv(32, 2, 1, per_channel(8)))


# name: (constructor, image side, calibration crops)
MODELS: dict[str, tuple[Callable[[], nn.Module], int, int]] = {
    "cnv_w1a1": (lambda: cnv(1, 1), 32, 64),
    "cnv_w1a2": (lambda: cnv(1, 2), 32, 64),
    "cnv_w2a2": (lambda: cnv(2, 2), 32, 64),
    "resnet18_w1a2": (lambda: resnet18(1, 2), 224, 8),
    "resnet18_w4a4": (lambda: resnet18(4, 4), 224, 8),
    "unet_w2a2": (unet_w2a2, 128, 8),
    "mobilenet_w4a4": (mobilenet_w4a4, 224, 8),
}


# Calibration


def photos(side: int, count: int, seed: int = SEED) -> torch.Tensor:
    """Random square crops of scikit-image's bundled photos, as 8-bit pixels scaled to [-1, 1]."""
    rng = np.random.RandomState(seed)
    images = [
        skimage.data.astronaut(),
        skimage.data.coffee(),
        skimage.data.chelsea(),
        skimage.data.rocket(),
    ]
    crops = []
    for index in range(count):
        image = images[index % len(images)]
        size = rng.randint(150, min(image.shape[:2]))
        top, left = (rng.randint(extent - size) for extent in image.shape[:2])
        crop = torch.tensor(image[top : top + size, left : left + size]).permute(2, 0, 1)[None]
        crops.append(nn.functional.interpolate(crop.float(), side, mode="area").round())
    return torch.cat(crops) / 127.5 - 1


def calibrate(net: nn.Module, batch: torch.Tensor) -> None:
    """Set batch-norm statistics from the batch; as in trained nets, a few scales are negative."""
    net.eval()
    for module in net.modules():
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
            module.weight.uniform_(0.8, 1.2)
            module.weight[torch.rand(module.num_features) < 0.03] *= -1
            module.bias.normal_(0.1, 0.2)
            module.momentum = 1.0
            module.train()
    net(batch)
    net.eval()


def rarest_level(net: nn.Module, batch: torch.Tensor) -> float:
    """Over all activations of 4 bits or fewer, the smallest share of values on any one level."""
    shares: list[float] = []

    def record(module: nn.Module, _: object, output: torch.Tensor) -> None:
        bits = int(module.act_quant.bit_width())
        if bits <= 4:
            levels = 2 if bits == 1 else 2**bits - int(module.act_quant.is_narrow_range)
            counts = np.unique(output.numpy(), return_counts=True)[1]
            shares.append(counts.min() / counts.sum() if len(counts) == levels else 0.0)

    hooks = [
        module.register_forward_hook(record)
        for module in net.modules()
        if isinstance(module, (qnn.QuantReLU, qnn.QuantIdentity))
    ]
    net(batch)
    for hook in hooks:
        hook.remove()
    return min(shares)


# The three forms


def to_float(module: nn.Module) -> nn.Module:
    if isinstance(module, InputQuant):
        return nn.Identity()
    if isinstance(module, (qnn.QuantReLU, qnn.QuantIdentity)):
        return nn.ReLU()
    if isinstance(module, Unit):
        q = module[0]
        if isinstance(q, qnn.QuantConv2d):
            fuse = fuse_conv_bn_eval
            layer = nn.Conv2d(
                q.in_channels, q.out_channels, q.kernel_size, q.stride, q.padding, groups=q.groups
            )
        else:
            fuse, layer = fuse_linear_bn_eval, nn.Linear(q.in_features, q.out_features)
        layer.weight, layer.bias = nn.Parameter(q.quant_weight().value), q.bias
        return fuse(layer.eval(), module[1]) if len(module) == 2 else layer
    if isinstance(module, Residual):
        return Residual(to_float(module.body), to_float(module.shortcut))
    if isinstance(module, nn.Sequential):
        return type(module)(*map(to_float, module))
    return module


def write_qonnx(net: nn.Module, example: torch.Tensor, path: str, dynamo: bool) -> None:
    """Export, then rewrite as one self-contained file without the exporter's stack traces."""
    with tempfile.TemporaryDirectory() as scratch:
        raw = f"{scratch}/raw.onnx"
        export_qonnx(net, example, raw, dynamo=dynamo, input_names=["x"], output_names=["y"])
        model = onnx.load(raw)
    for node in model.graph.node:
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    onnx.save(model, path)


def write_fp32(net: nn.Module, example: torch.Tensor, path: str) -> None:
    torch.onnx.export(
        to_float(net).eval(),
        (example,),
        path,
        dynamo=False,
        opset_version=17,
        input_names=["x"],
        output_names=["y"],
    )


class Crops(CalibrationDataReader):
    def __init__(self, batch: torch.Tensor) -> None:
        self.feeds = ({"x": image[None].numpy()} for image in batch)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def write_int8(fp32_path: str, batch: torch.Tensor, path: str) -> None:
    """uint8 activations and int8 weights: the pairing with ONNX Runtime's fastest x86 kernels."""
    quantize_static(
        fp32_path,
        path,
        Crops(batch),
        quant_format=QuantFormat.QDQ,
        per_channel=True,
        activation_type=OrtType.QUInt8,
        weight_type=OrtType.QInt8,
    )


def executed_ops(path: str) -> Counter[str]:
    """The operators that ONNX Runtime runs after its own graph optimization."""
    with tempfile.TemporaryDirectory() as scratch:
        optimized = f"{scratch}/optimized.onnx"
        onnxruntime_session(Path(path), 1, optimized_file=optimized)
        return Counter(node.op_type for node in onnx.load(optimized).graph.node)


def build(name: str) -> tuple[nn.Module, torch.Tensor]:
    """Return the calibrated Brevitas network and its calibration photos."""
    constructor, side, count = MODELS[name]
    torch.manual_seed(SEED)
    net, batch = constructor(), photos(side, count)
    with torch.no_grad():
        calibrate(net, batch)
    return net, batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("outdir", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--exporter", choices=["dynamo", "torchscript"], default="torchscript")
    args = parser.parse_args()
    args.outdir.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    for name in args.only:
        net, batch = build(name)
        stem, example = str(args.outdir / name), batch[:1]
        rarest = rarest_level(net, batch[:4])
        assert rarest > 0, f"{name}: some activation level is never used"
        np.save(f"{stem}.input.npy", example.contiguous().numpy())
        write_fp32(net, example, f"{stem}.fp32.onnx")
        write_int8(f"{stem}.fp32.onnx", batch, f"{stem}.int8.onnx")
        write_qonnx(net, example, f"{stem}.qonnx.onnx", args.exporter == "dynamo")
        ops = executed_ops(f"{stem}.int8.onnx")
        in_float = FLOAT_OPS & set(ops)
        assert not in_float, f"{name}: ONNX Runtime runs {in_float} in floating point"
        print(f"{name}: rarest activation level {rarest:.1%}; int8 runs as {dict(ops)}", flush=True)


if __name__ == "__main__":
    main()
