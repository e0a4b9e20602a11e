"""Time small, ordinary models beside ONNX Runtime and OpenVINO, to find cliffs.

Usage: python benchmarks/everyday.py [--threads N] [--only PREFIX ...] [--json FILE]

Weights are random. The peers run the same file, unless a row says otherwise. Exits with 1 if an
answer's cosine with ONNX Runtime's is under 0.97.
"""

import io
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import onnx
import torch
import torchvision
from onnx import helper, numpy_helper
from onnxruntime import quantization
from peers import Arrays, with_both
from torch import nn

import demitasse as dt


class Case(NamedTuple):
    model: bytes
    feeds: Arrays
    own: bytes | None = None  # what demitasse runs, if that is another file


def normal(*shape: int, deviation: float = 1.0) -> np.ndarray:
    return np.random.default_rng(sum(shape)).normal(0, deviation, shape).astype(np.float32)


def exported(net: nn.Module, x: torch.Tensor) -> Case:
    with torch.no_grad():
        for _ in range(3):  # for batch norm's statistics
            net(x)
    file: Any = io.BytesIO()
    torch.onnx.export(net.eval(), (x,), file, dynamo=False, opset_version=18, input_names=["x"])
    return Case(file.getvalue(), {"x": x.numpy()})


def one_node(kind: str, names: str, feeds: Arrays, constants: Arrays, **attributes: Any) -> Case:
    floats = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    graph = helper.make_graph(
        [helper.make_node(kind, names.split(","), ["y"], **attributes)],
        kind,
        [floats(name, shape=array.shape) for name, array in feeds.items()],
        [floats("y", shape=None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return Case(onnx.shape_inference.infer_shapes(model).SerializeToString(), feeds)


def rewritten(case: Case, rewrite: Callable[[Path, Path], object]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "source.onnx"), Path(folder, "result.onnx")
        source.write_bytes(case.model)
        rewrite(source, result)
        return result.read_bytes()


class Once(quantization.CalibrationDataReader):
    def __init__(self, feeds: Arrays) -> None:
        self.left = iter([feeds])

    def get_next(self) -> Arrays | None:
        return next(self.left, None)


def int8(case: Case) -> Case:
    """With 7-bit weights, so that the peers' sums saturate on no CPU."""
    quantize = partial(
        quantization.quantize_static,
        calibration_data_reader=Once(case.feeds),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
    )
    return Case(rewritten(case, quantize), case.feeds)


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)

    def forward(self, x: torch.Tensor) -> Any:
        return self.net(x)["out"]


class UNet(nn.Module):
    def __init__(self, is_bilinear: bool) -> None:
        super().__init__()
        widths = (3, 16), (16, 32), (32, 64), (96, 32), (48, 16)
        self.units = nn.ModuleList(
            nn.Sequential(nn.Conv2d(*pair, 3, padding=1), nn.ReLU()) for pair in widths
        )
        self.ups = nn.ModuleList(
            nn.Upsample(scale_factor=2, mode="bilinear")
            if is_bilinear
            else nn.ConvTranspose2d(width, width, 2, 2)
            for width in (64, 32)
        )

    def forward(self, x: torch.Tensor) -> Any:
        top = self.units[0](x)
        middle = self.units[1](nn.functional.max_pool2d(top, 2))
        low = self.units[2](nn.functional.max_pool2d(middle, 2))
        middle = self.units[3](torch.cat([middle, self.ups[0](low)], 1))
        return self.units[4](torch.cat([top, self.ups[1](middle)], 1))


def recurrent(kind: str, units: int, steps: int) -> Case:
    gates, options = (4, {}) if kind == "LSTM" else (3, {"linear_before_reset": 1})
    feeds = {"x": normal(steps, 1, units), "state": normal(1, 1, units, deviation=0.3)}
    weights = normal(1, gates * units, units, deviation=units**-0.5)
    constants = {"w": weights, "r": -weights, "b": normal(1, 2 * gates * units, deviation=0.1)}
    return one_node(kind, "x,w,r,b,,state", feeds, constants, hidden_size=units, **options)


def product_of_activations() -> Case:
    case = one_node("MatMul", "a,b", {"a": normal(1, 12, 128, 64), "b": normal(1, 12, 64, 128)}, {})
    quantize = partial(quantization.quantize_dynamic, extra_options={"MatMulConstBOnly": False})
    return Case(rewritten(case, quantize), case.feeds)


def blocks_of_16() -> Case:
    rng = np.random.default_rng(0)
    constants: Arrays = {
        "codes": rng.integers(0, 256, (2048, 64, 8), np.uint8),
        "scales": rng.uniform(0.01, 0.02, 2048 * 64).astype(np.float32),
    }
    settings = {"K": 1024, "N": 2048, "bits": 4, "block_size": 16, "accuracy_level": 4}
    feeds = {"x": normal(1, 1, 1024)}
    return one_node(
        "MatMulNBits", "x,codes,scales", feeds, constants, domain="com.microsoft", **settings
    )


def fixed_batch() -> Case:
    """demitasse gets the export with a batch of 1, and the peers one with 10,000."""
    net = nn.Sequential(
        nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 5)
    )
    rows = torch.randn(10_000, 16)
    return exported(net, rows)._replace(own=exported(net, rows[:1]).model)


def compressed(shape: tuple[int, ...], window: list[int]) -> Case:
    """demitasse gets its own file of 8-bit codebooks, and the peers the float one."""
    weights = {"w": normal(shape[1], shape[1], *window, deviation=0.05)}
    case = one_node("Conv", "x,w", {"x": normal(*shape)}, weights, pads=[1, 1] * len(window))
    return case._replace(own=rewritten(case, partial(dt.compress, bits=8)))


ROWS: dict[str, Callable[[], Case]] = {
    "lr_aspp.float": lambda: exported(Segmenter(), torch.rand(1, 3, 512, 512)),
    "lr_aspp.int8": lambda: int8(exported(Segmenter(), torch.rand(1, 3, 512, 512))),
    "unet_bilinear.int8": lambda: int8(exported(UNet(True), torch.rand(1, 3, 256, 256))),
    "unet_transposed.int8": lambda: int8(exported(UNet(False), torch.rand(1, 3, 256, 256))),
    "mobilenet_batch.float": lambda: exported(
        torchvision.models.mobilenet_v3_small(), torch.rand(16, 3, 224, 224)
    ),
    "lstm_one_frame": partial(recurrent, "LSTM", 640, 1),
    "gru_narrow": partial(recurrent, "GRU", 16, 400),
    "product_of_activations": product_of_activations,
    "blocks_of_16": blocks_of_16,
    "fixed_batch": fixed_batch,
    "compressed_frames": partial(compressed, (8, 128, 4), [3]),
    "compressed_7x7": partial(compressed, (1, 256, 7, 7), [3, 3]),
}


def measure(name: str, threads: int) -> harness.Row:
    torch.manual_seed(0)
    model, feeds, own = ROWS[name]()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(model)
        engines = with_both(path, threads)
    engines["demitasse"] = dt.load(own or model, threads=threads).run
    ours, theirs = (
        next(iter(engines[who](feeds).values())).ravel().astype(float)
        for who in ("demitasse", "onnxruntime")
    )
    row: harness.Row = {}
    if not ours @ theirs >= 0.97 * np.linalg.norm(ours) * np.linalg.norm(theirs):
        row["fault"] = "wrong answers"
    row["seconds"] = harness.race({who: partial(run, feeds) for who, run in engines.items()})
    return row


def main() -> int:
    args = harness.parser(__doc__).parse_args()
    names = harness.chosen(ROWS, args)
    return harness.record(((name, measure(name, args.threads)) for name in names), args)


if __name__ == "__main__":
    sys.exit(main())
