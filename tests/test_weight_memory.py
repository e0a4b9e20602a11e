"""Weights take the memory that their file gave them, as the system counts it."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import make_model, node
from quantized_models import MICROSOFT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# A layer also holds about 40 bytes for each filter, which would show beside shorter rows of bits.
LAYERS, ROWS, SIZE = 8, 512, 4096

# The first model pays for the code and the threads, so the second shows what a model holds.
MEASURE = """
import sys, numpy as np, demitasse as dt

def resident():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) << 10

models = []
for _ in range(2):
    before = resident()
    models.append(dt.load(sys.argv[1]))
    [port] = models[-1].inputs
    models[-1].run({port.name: np.zeros(port.shape, port.dtype)})
print(resident() - before)
"""


def codes(rng, *shape):
    return rng.integers(256, size=shape, dtype=np.uint8)


def scales(rng, count, dtype):
    return rng.uniform(0.5, 1, count).astype(dtype)


def floats(dtype):
    def layer(rng, x, y):
        nodes = [
            node("Cast", [f"{y}w"], [f"{y}f"], to=TensorProto.FLOAT),
            node("MatMul", [x, f"{y}f"], [y]),
        ]
        return nodes, {f"{y}w": rng.random((SIZE, ROWS // 2), np.float32).astype(dtype)}

    return layer


def float16_throughout(rng, x, y):
    weights = rng.random((ROWS // 2, SIZE), np.float32).astype(np.float16)
    return [node("Gemm", [x, f"{y}w"], [y], transB=1)], {f"{y}w": weights}


def blocks(bits, dtype, has_zero_points=False, **attributes):
    def layer(rng, x, y):
        count = ROWS * SIZE // 32
        tensors = {f"{y}c": codes(rng, ROWS, SIZE // 32, 4 * bits)}
        tensors[f"{y}s"] = scales(rng, count, dtype)
        if has_zero_points:
            tensors[f"{y}z"] = codes(rng, count * bits // 8)
        sizes = {"N": ROWS, "K": SIZE, "bits": bits, "block_size": 32} | attributes
        return [node("MatMulNBits", [x, *tensors], [y], domain=MICROSOFT, **sizes)], tensors

    return layer


def dequantized(dtype):
    def layer(rng, x, y):
        tensors = {f"{y}c": codes(rng, SIZE, ROWS).astype(dtype)}
        tensors[f"{y}s"] = scales(rng, ROWS, np.float32)
        nodes = [
            node("DequantizeLinear", tensors, [f"{y}w"], axis=1),
            node("MatMul", [x, f"{y}w"], [y]),
        ]
        return nodes, tensors

    return layer


def signs(rng, x, y):
    """In the layout of docs/compression.md, with a float16 scale for each 128."""
    table = np.float32([-1, 1])[np.arange(256)[:, None] >> np.arange(8) & 1]
    rows = 2 * ROWS
    tensors = {
        f"{y}t": table,
        f"{y}c": codes(rng, rows, SIZE // 8),
        f"{y}s": scales(rng, (rows, SIZE // 128, 1), np.float16),
        f"{y}b": np.int64([rows, -1, 128]),
        f"{y}m": np.int64([rows, SIZE]),
    }
    nodes = [
        node("Cast", [f"{y}c"], [f"{y}i"], to=TensorProto.INT32),
        node("Cast", [f"{y}s"], [f"{y}f"], to=TensorProto.FLOAT),
        node("Gather", [f"{y}t", f"{y}i"], [f"{y}e"]),
        node("Reshape", [f"{y}e", f"{y}b"], [f"{y}r"]),
        node("Mul", [f"{y}r", f"{y}f"], [f"{y}p"]),
        node("Reshape", [f"{y}p", f"{y}m"], [f"{y}w"]),
        node("Gemm", [x, f"{y}w"], [y], transB=1),
    ]
    return nodes, tensors


FORMS = {
    "float16": (float16_throughout, np.float16),
    "float16 behind a cast": (floats(np.float16), np.float32),
    "bfloat16 behind a cast": (floats(ml_dtypes.bfloat16), np.float32),
    "1 bit": (signs, np.float32),
    "2-bit blocks": (blocks(2, np.float16), np.float16),
    "4-bit blocks": (blocks(4, np.float32, has_zero_points=True), np.float32),
    "4-bit blocks, rounding": (blocks(4, np.float16, accuracy_level=4), np.float16),
    "int4": (dequantized(ml_dtypes.int4), np.float32),
    "int8": (dequantized(np.int8), np.float32),
}


@pytest.mark.parametrize(("layer", "dtype"), FORMS.values(), ids=FORMS)
def test_a_model_holds_its_files_size_within_a_tenth(layer, dtype, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "model.onnx"
    nodes, constants, outputs = [], {}, [f"y{index}" for index in range(LAYERS)]
    for y in outputs:
        own, tensors = layer(rng, "x", y)
        nodes, constants = nodes + own, constants | tensors
    model = make_model(nodes, {"x": (dtype, [1, SIZE])}, outputs, constants, opset=21)
    path.write_bytes(model.SerializeToString())
    held = subprocess.run([sys.executable, "-c", MEASURE, path], capture_output=True, text=True)
    assert held.returncode == 0, held.stderr
    assert int(held.stdout) / path.stat().st_size == pytest.approx(1, abs=0.1)
