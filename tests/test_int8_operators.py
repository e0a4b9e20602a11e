"""ONNX Runtime's operators on 8-bit codes, and codes of fewer bits, against their definitions."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx_models import make_model, node
from plans import kernels, widths
from random_networks import Network
from versions import TWO_BITS

import demitasse as dt

MICROSOFT = "com.microsoft"


class Codes:
    """Random codes, a scale and a zero point. `inputs` has them as an operator takes them."""

    def __init__(self, net, dtype, *shape, axis=None):
        sizes = [size if index == axis else 1 for index, size in enumerate(shape)]
        self.codes = net.rng.integers(256, size=shape).astype(dtype)
        scale, zero_point = (
            2.0 ** -net.rng.integers(5, 8, sizes),
            net.rng.integers(100, 120, sizes).astype(dtype),
        )
        self.floats = np.float32((self.codes - np.float64(zero_point)) * scale)
        self.scale = scale.squeeze()
        self.inputs = [self.codes, self.scale, zero_point.squeeze()]


def check(net, x, floats, scale, zero_point):
    """The last node gives `floats`, quantized. Gives the steps."""
    bounds = np.iinfo(x.dtype)
    expected = np.clip(np.round(np.float32(floats) / scale) + zero_point, bounds.min, bounds.max)
    for optimize in (False, True):
        model = dt.load(net.serialize({"x": x}), optimize=optimize)
        np.testing.assert_array_equal(
            *model.run({"x": x}).values(), expected.astype(x.dtype), strict=True
        )
    return model.steps()


@pytest.fixture(params=[np.uint8, np.int8])
def dtype(request):
    return request.param


@pytest.mark.parametrize("axis", [None, 0])
def test_a_convolution(dtype, axis):
    net = Network()
    x, weights = Codes(net, dtype, 2, 3, 5, 5), Codes(net, np.int8, 4, 3, 2, 2, axis=axis)
    bias = net.rng.integers(-9999, 9999, 4, np.int32)
    net.add("QLinearConv", "x", *x.inputs[1:], *weights.inputs, 0.5, dtype(9), bias, pads=[1] * 4)
    padded = np.pad(x.floats, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (2, 3))
    sums = (
        np.einsum("nchwij,fcij->nfhw", windows, weights.floats)
        + (bias * x.scale * weights.scale)[:, None, None]
    )
    assert kernels(check(net, x.codes, sums, 0.5, 9)) == ["integer"]


@pytest.mark.parametrize(("left_axis", "right_axis"), [(None, None), (None, 1), (0, 1)])
def test_a_matrix_product(dtype, left_axis, right_axis):
    net = Network()
    x, weights = Codes(net, dtype, 5, 5, axis=left_axis), Codes(net, dtype, 5, 5, axis=right_axis)
    net.add("QLinearMatMul", "x", *x.inputs[1:], *weights.inputs, 0.25, dtype(9))
    steps = check(net, x.codes, x.floats @ weights.floats, 0.25, 9)
    assert kernels(steps) == ["integer" if left_axis is None else "float"]


@pytest.mark.parametrize("transposes", [0, 1])
def test_gemm_scales_its_bias_too_and_may_give_floats(transposes):
    net = Network()
    x, weights = Codes(net, np.uint8, 2, 5), Codes(net, np.int8, 5, 5, axis=1 - transposes)
    bias = net.rng.integers(-9999, 9999, 5, np.int32)
    inputs, attributes = (
        ["x", *x.inputs[1:], *weights.inputs, bias],
        {"alpha": 0.5, "transB": transposes},
    )
    expected = 0.5 * (
        x.floats @ (weights.floats.T if transposes else weights.floats)
        + bias * x.scale * weights.scale
    )
    net.add("QGemm", *inputs, domain=MICROSOFT, **attributes)
    np.testing.assert_array_equal(
        dt.load(net.serialize({"x": x.codes})).run({"x": x.codes})["v0"], expected
    )
    net.add("QGemm", *inputs, 0.25, np.uint8(99), domain=MICROSOFT, **attributes)
    check(net, x.codes, expected, 0.25, 99)


@pytest.mark.parametrize("name", ["Add", "Mul", "Concat", "Where"])
def test_operators_with_two_operands(dtype, name):
    net = Network()
    x, other = Codes(net, dtype, 3, 70), Codes(net, dtype, 1, 70)
    operands, result, mask = ["x", *x.inputs[1:], *other.inputs], [1 / 16, dtype(9)], x.floats > 0
    inputs, attributes, floats = {
        "Add": (operands + result, {}, x.floats + other.floats),
        "Mul": (operands + result, {}, x.floats * other.floats),
        "Concat": (result + operands, {"axis": 0}, np.concatenate([x.floats, other.floats])),
        "Where": ([mask, *operands, *result], {}, np.where(mask, x.floats, other.floats)),
    }[name]
    net.add(f"QLinear{name}", *inputs, domain=MICROSOFT, **attributes)
    check(net, x.codes, floats, 1 / 16, 9)


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


@pytest.mark.parametrize(
    ("name", "attributes", "function"),
    [
        ("Sigmoid", {}, lambda x: 1 / (1 + np.exp(-x))),
        ("LeakyRelu", {"alpha": 0.25}, lambda x: np.maximum(x, x / 4)),
        ("Softmax", {"opset": 13}, lambda x: softmax(x, 3)),
        ("Softmax", {"opset": 11, "axis": 2}, lambda x: softmax(x, (2, 3))),
        ("GlobalAveragePool", {}, lambda x: x.mean((2, 3), keepdims=True)),
        ("GlobalAveragePool", {"channels_last": 1}, lambda x: x.mean((1, 2), keepdims=True)),
        ("AveragePool", {"kernel_shape": [1, 2]}, lambda x: (x[..., 1:] + x[..., :-1]) / 2),
    ],
)
def test_operators_with_one_operand_and_no_zero_points(dtype, name, attributes, function):
    net = Network()
    x = net.rng.integers(256, size=(1, 2, 4, 4)).astype(dtype)
    net.add(f"QLinear{name}", "x", 1 / 32, "", 1 / 16, domain=MICROSOFT, **attributes)
    check(net, x, function(x / 32), 1 / 16, 0)


def test_an_activation_may_have_only_one_scale():
    net, x = Network(), np.zeros((2, 2), np.uint8)
    net.add("QLinearSigmoid", "x", [1, 2], "", 1, domain=MICROSOFT)
    with pytest.raises(ValueError, match=r"shape \[2\], but must have one value"):
        dt.load(net.serialize({"x": x}))


def with_narrow_constants(nodes, x, dtype, **constants):
    model = make_model(nodes, {"x": x}, constants={"s": np.float32(0.5)}, opset=25)
    for name, values in constants.items():
        values = np.asarray(values)
        model.graph.initializer.append(
            helper.make_tensor(name, dtype, values.shape, values.ravel())
        )
    return model


@pytest.mark.parametrize(
    ("name", "least", "count"),
    [
        ("INT4", -8, 16),
        ("UINT4", 0, 16),
        pytest.param("INT2", -2, 4, marks=TWO_BITS),
        pytest.param("UINT2", 0, 4, marks=TWO_BITS),
    ],
)
@pytest.mark.parametrize("is_declared", [False, True])
def test_codes_of_four_and_two_bits(name, least, count, is_declared):
    dtype, x = getattr(TensorProto, name), np.float32(np.arange(-20, 19).reshape(3, 13) / 2)
    zero_point = [] if is_declared else ["z"]
    nodes = [
        node(
            "QuantizeLinear",
            ["x", "s", *zero_point],
            ["q"],
            output_dtype=dtype if is_declared else 0,
        ),
        node("DequantizeLinear", ["q", "s", *zero_point], ["a"]),
        node("DequantizeLinear", ["w", "s", "z"], ["b"]),
        node("MatMul", ["a", "b"], ["y"]),
    ]
    model = with_narrow_constants(
        nodes, x, dtype, z=1, w=least + np.arange(13 * 3).reshape(13, 3) % count
    )
    loaded, bits = dt.load(model.SerializeToString()), count.bit_length() - 1
    np.testing.assert_array_equal(
        loaded.run({"x": x})["y"], *ReferenceEvaluator(model).run(None, {"x": x})
    )
    assert widths(loaded.steps()) == [f"W{bits}A{bits}"]


@pytest.mark.parametrize(
    "nodes", [[node("Cast", ["w"], ["y"], to=1)], [node("QuantizeLinear", ["x", "s", "w"], ["y"])]]
)
def test_narrow_codes_go_nowhere_else(nodes):
    model = with_narrow_constants(nodes, np.float32([1]), TensorProto.INT4, w=1)
    with pytest.raises(ValueError, match="is int4, which is supported only as the codes"):
        dt.load(model.SerializeToString())


def test_narrow_codes_of_the_wrong_length_are_refused():
    nodes = [node("DequantizeLinear", ["w", "s"], ["y"])]
    model = with_narrow_constants(nodes, np.float32([1]), TensorProto.INT4, w=[1, 2, 3])
    model.graph.initializer[-1].dims[0] = 5
    with pytest.raises(ValueError, match=r"int4 \[5\], as bytes: .* takes 3 bytes, but 2 are"):
        dt.load(model.SerializeToString())
