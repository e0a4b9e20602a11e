"""DynamicQuantizeLinear and the exact integer products that follow it."""

import numpy as np
import onnx
import pytest
from onnx_models import make_model, node
from onnxruntime.quantization import QuantType, quantize_dynamic
from plans import operators
from quantized_models import one_node, with_onnxruntime

import demitasse as dt

RNG = np.random.default_rng(0)
TYPES = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8), (np.int8, np.uint8)]


def codes(dtype, shape):
    return None if shape is None else RNG.integers(256, size=shape).astype(dtype)


def less(array, zero_point):
    return np.int64(array) - (0 if zero_point is None else zero_point)


def check(kind, arrays, expected, **attributes):
    for variables in ["a", "az"], arrays:
        model, inputs = one_node(kind, arrays, variables, domain="", **attributes)
        (result,) = dt.load(model.SerializeToString()).run(inputs).values()
        np.testing.assert_array_equal(result, np.int32(expected), strict=True)


@pytest.mark.parametrize(("left", "right"), TYPES)
@pytest.mark.parametrize(
    "shapes",
    [
        [(7, 700), (700, 35), (), ()],
        [(2, 3, 9), (9, 5), None, None],
        [(3, 9), (9, 5), (1,), (5,)],
        [(2, 3, 9), (9, 5), (3,), None],
        [(2, 1, 3, 9), (4, 9, 5), (2, 1, 3, 1), (4, 1, 5)],
        [(9,), (2, 9, 5), (), (5,)],
        [(3, 9), (9,), (), ()],
        [(3, 0), (0, 5), (), ()],
        [(0, 9), (9, 5), (), ()],
    ],
)
def test_a_matrix_product_is_exact(shapes, left, right):
    a, b, az, bz = map(codes, [left, right] * 2, shapes)
    by_row = az[:, None] if shapes[2] == (3,) else az
    check("MatMulInteger", {"a": a, "b": b, "az": az, "bz": bz}, less(a, by_row) @ less(b, bz))


def test_sums_beyond_a_floats_precision_are_exact():
    a, b = np.full((2, 3001), 255, np.uint8), np.full((3001, 17), 255, np.uint8)
    check("MatMulInteger", {"a": a, "b": b}, np.full((2, 17), 255 * 255 * 3001))


@pytest.mark.parametrize(("left", "right"), TYPES)
@pytest.mark.parametrize(("groups", "zeros"), [(1, ()), (2, (6,)), (6, (6,))])
def test_a_convolution_is_padded_with_its_zero_point(groups, zeros, left, right):
    shapes = [(2, 6, 7, 8), (6, 6 // groups, 3, 2), (), zeros]
    a, b, az, bz = map(codes, [left, right] * 2, shapes)
    padded = np.pad(less(a, az), [(0, 0), (0, 0), (1, 2), (0, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::2]
    weights = less(b, bz.reshape(-1, 1, 1, 1)).reshape(groups, -1, *b.shape[1:])
    sums = np.einsum("ngchwij,gfcij->ngfhw", windows.reshape(2, groups, -1, 4, 8, 3, 2), weights)
    arrays, expected = {"a": a, "b": b, "az": az, "bz": bz}, sums.reshape(2, 6, 4, 8)
    check("ConvInteger", arrays, expected, pads=[1, 0, 2, 1], strides=[2, 1], group=groups)


@pytest.mark.parametrize("x", [RNG.normal(size=999), RNG.random(40), -RNG.random(3), np.zeros(5)])
def test_a_tensor_is_quantized_by_its_own_range(x):
    outputs = ["y", "scale", "zero"]
    model, inputs = one_node("DynamicQuantizeLinear", {"x": np.float32(x)}, "x", outputs, domain="")
    results = dt.load(model.SerializeToString()).run(inputs).values()
    for result, expected in zip(results, with_onnxruntime(model, inputs), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_layer_takes_its_scale_its_bias_and_a_residual(tmp_path):
    inputs = {"x": RNG.standard_normal((2, 5, 40), np.float32)}
    constants = {"w": RNG.standard_normal((40, 40), np.float32), "b": np.arange(40, dtype="f4")}
    nodes = [
        node("MatMul", ["x", "w"], ["p"]),
        node("Add", ["b", "p"], ["q"]),
        node("Add", ["q", "x"], ["y"]),
    ]
    path, model = tmp_path / "int8.onnx", make_model(nodes, inputs, constants=constants)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    quantize_dynamic(model, path, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
    loaded = dt.load(path)
    (expected,) = with_onnxruntime(onnx.load(path), inputs)
    np.testing.assert_array_equal(loaded.run(inputs)["y"], expected)
    assert operators(loaded.steps())[-1] == "MatMulInteger"


@pytest.mark.parametrize("kind", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"])
def test_the_joined_forms(kind):
    weights, scales = codes(np.int8, (20, 6)) // 2, RNG.random(6, np.float32)
    arrays = {"a": RNG.standard_normal((3, 20), np.float32), "b": weights, "bs": scales, "bz": None}
    if kind == "MatMulIntegerToFloat":
        arrays = {"a": codes(np.uint8, (3, 20)), "b": weights, "as": np.float32(0.01)}
        arrays |= {"bs": scales, "az": np.uint8(99), "bz": None}
    model, inputs = one_node(kind, arrays | {"bias": scales + 1}, "a")
    result = dt.load(model.SerializeToString()).run(inputs)["y"]
    np.testing.assert_allclose(result, *with_onnxruntime(model, inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"az": np.zeros(4, np.uint8)}, ValueError, r"input's zero point has shape \[4\]"),
        ({"bz": np.zeros(4, np.int8)}, ValueError, r"weights' zero point has shape \[4\]"),
        ({"az": np.int8(0)}, TypeError, "zero point is int8, but must be uint8"),
        ({"a": np.zeros((3, 9), np.float32)}, TypeError, "input is float32"),
    ],
)
def test_a_malformed_product_is_refused(change, error, message):
    arrays = {"a": codes(np.uint8, (3, 9)), "b": codes(np.int8, (9, 5)), "az": None, "bz": None}
    model, inputs = one_node("MatMulInteger", arrays | change, "a", domain="")
    with pytest.raises(error, match=message):
        dt.load(model.SerializeToString()).run(inputs)
