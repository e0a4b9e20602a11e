"""Floats of 16 and 8 bits in ONNX models, against NumPy and ml_dtypes."""

import subprocess

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx_models import make_model, node
from plans import widths

import demitasse as dt

HALVES = [np.float16, ml_dtypes.bfloat16]
BYTES = [
    getattr(ml_dtypes, f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
]
halves, float8s = pytest.mark.parametrize("half", HALVES), pytest.mark.parametrize("small", BYTES)
FLOAT = 1


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def load(nodes, inputs, outputs=None, **constants):
    return dt.load(make_model(nodes, inputs, outputs, constants, opset=21).SerializeToString())


def normal(dtype, *shape):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def wide(array):
    return array.astype(np.float32)


def given(array):
    """An input of bfloat16 takes float32."""
    return wide(array) if array.dtype == ml_dtypes.bfloat16 else array


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def assert_same(got, want):
    """Equal in type and in value, with the sign of zero."""
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(wide(got), wide(want))
    np.testing.assert_array_equal(
        np.signbit(wide(got[got == 0])), np.signbit(wide(want[want == 0]))
    )


@halves
@pytest.mark.parametrize("rows", [3, "rows"])
def test_a_model_is_computed_in_float32_and_keeps_its_types(half, rows):
    x, w, b = normal(half, 3, 8), normal(half, 8, 5), normal(half, 5)
    nodes = [node("Gemm", ["x", "w", "b"], ["h"]), node("Softmax", ["h"], ["y"])]
    model = load(nodes, {"x": (half, [rows, 8])}, w=w, b=b)
    h = wide(x) @ wide(w) + wide(b)
    y = np.exp(h) / np.exp(h).sum(axis=1, keepdims=True)
    assert model.inputs[0].dtype == given(x).dtype
    for each in given(x), wide(x):
        assert_same(model.run({"x": each})["y"], y.astype(half))
    fetched = model.run({"x": given(x)}, ["x", "h", "y"]).values()
    for got, want in zip(fetched, (x, h, y), strict=True):
        assert_same(got, want.astype(half))


@halves
def test_types_follow_the_nodes(half):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("ConstantOfShape", ["shape"], ["zeros"]),
        node("Reshape", ["single", "shape"], ["reshaped"]),
        node("Less", ["x", "x"], ["less"]),
        node("Where", ["less", "x", "x"], ["chosen"]),
        node("Where", ["less", "zeros", "zeros"], ["other"]),
        node("CastLike", ["single", "x"], ["like"]),
        node("CastLike", ["single", "shape"], ["whole"]),
        node("Cast", ["x"], ["cast"], to=FLOAT),
    ]
    inputs = {"x": normal(half, 4), "single": normal(np.float32, 4)}
    outputs = load(nodes, inputs, [each.output[0] for each in nodes]).run(
        {name: given(array) for name, array in inputs.items()}
    )
    want = ["i8", "f4", "f4", "?", half, "f4", half, "i8", "f4"]
    assert [output.dtype for output in outputs.values()] == [np.dtype(each) for each in want]


@pytest.mark.parametrize("dtype", HALVES + BYTES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_stored_value_is_read(dtype):
    stored = every_value(dtype)
    y = load([node("Cast", ["w"], ["y"], to=FLOAT)], {}, w=stored).run({})["y"]
    assert_same(y, wide(stored))


@pytest.mark.parametrize("dtype", HALVES + BYTES)
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_cast_rounds_on_and_around_every_tie(dtype, saturate):
    values = np.unique(wide(every_value(dtype)).astype(np.float64))
    values = values[np.isfinite(values)]
    beyond = 2 * values[-1] - values[-2]
    edges = np.concatenate([[-beyond], values, [beyond]])
    ties = wide((edges[1:] + edges[:-1]) / 2)
    around = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    x = wide(np.concatenate([values, ties, *around, [np.nan, np.inf, -np.inf, 3e38, -0.0]]))
    nodes = [
        node("Cast", ["x"], ["small"], to=code(dtype), saturate=saturate),
        node("Cast", ["small"], ["y"], to=FLOAT),
    ]
    want = wide(x.clip(values[0], values[-1])) if saturate and dtype in BYTES else x
    assert_same(load(nodes, {"x": x}).run({"x": x})["y"], wide(want.astype(dtype)))


@halves
@pytest.mark.parametrize("by_cast", [False, True])
def test_quantized_layers_stay_on_integers(half, by_cast):
    x = normal(half, 4, 32)
    w = np.random.default_rng(0).integers(-127, 128, (32, 16), np.int8)
    s, t = np.array(0.03, half), np.linspace(0.01, 0.02, 16).astype(half)
    nodes = [
        node("Cast", ["x"], ["input"], to=FLOAT if by_cast else code(half)),
        node("QuantizeLinear", ["input", "s", "z"], ["q"]),
        node("DequantizeLinear", ["q", "s", "z"], ["a"]),
        node("DequantizeLinear", ["w", "t"], ["b"], axis=1),
        node("Cast", ["a"], ["left"], to=code(half)),
        node("Cast", ["b"], ["right"], to=code(half)),
        node("MatMul", ["left", "right"] if by_cast else ["a", "b"], ["y"]),
    ]
    scales = {"s": wide(s), "t": wide(t)} if by_cast else {"s": s, "t": t}
    model = load(nodes, {"x": x}, w=w, z=np.int8(0), **scales)
    want = (np.rint(wide(x) / wide(s)).clip(-128, 127) * wide(s)) @ (w * wide(t))
    y = model.run({"x": given(x)})["y"]
    assert y.dtype == half
    np.testing.assert_allclose(wide(y), want, rtol=float(ml_dtypes.finfo(half).eps), atol=1e-4)
    assert widths(model.steps()) == ["W8A8"]


@float8s
@pytest.mark.parametrize("has_zero_point", [False, True])
def test_float8_quantizers(small, has_zero_point):
    x, w = normal(np.float32, 4, 8), normal(small, 8, 3)
    s, t = np.float32(0.002), np.float32([0.5, 0.3, 2])
    zero = ["z"] * has_zero_point
    stated = {} if has_zero_point else {"output_dtype": code(small)}
    nodes = [
        node("QuantizeLinear", ["x", "s", *zero], ["q"], **stated),
        node("DequantizeLinear", ["q", "s", *zero], ["a"]),
        node("Transpose", ["w"], ["moved"]),
        node("DequantizeLinear", ["moved", "t"], ["b"], axis=0),
        node("Gemm", ["a", "b"], ["y"], transB=1),
    ]
    y = load(nodes, {"x": x}, w=w, s=s, t=t, z=np.zeros((), small)).run({"x": x})["y"]
    largest = float(ml_dtypes.finfo(small).max)
    a = wide((x / s).clip(-largest, largest).astype(small)) * s
    np.testing.assert_allclose(y, a @ (wide(w) * t), atol=1e-5, strict=True)


def test_float8_is_refused_where_it_cannot_be():
    w = normal(BYTES[0], 4)
    with pytest.raises(ValueError, match=r'input "w": .*float8.* only inside a graph'):
        load([node("Cast", ["w"], ["y"], to=FLOAT)], {"w": w})
    nodes = [node("DequantizeLinear", ["w", "s", "z"], ["y"])]
    with pytest.raises((TypeError, ValueError), match="the zero point must be float8e4m3fn too"):
        load(nodes, {}, w=w, s=np.float32(1), z=np.int8(0))


@halves
def test_the_command_runs_and_verifies(cli, tmp_path, half):
    x, w = normal(half, 2, 4), normal(half, 4, 4)
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    model = make_model(nodes, {"x": x}, constants={"w": w})
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "x.npy", wide(x))
    for verb, *rest in ["run", "--output", "y.npy"], ["verify"]:
        subprocess.run([cli, verb, "m.onnx", "--input", "x.npy", *rest], cwd=tmp_path, check=True)
    want = (wide(x) @ wide(w) @ wide(w)).astype(half)
    assert_same(np.load(tmp_path / "y.npy"), want if half is np.float16 else wide(want))
