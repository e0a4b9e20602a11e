"""However large or small a scale or an input is, levels give what plain float execution does."""

import numpy as np
import pytest
from onnx_models import make_model, node
from random_networks import QONNX, Network

import demitasse as dt

SCALES = [0, 1e-44, 1e-38, 1e-25, 0.5, 1e25, 1e29, 1e31, 1e37, np.inf]


def linear(net, x, scale):
    codes = net.add("QuantizeLinear", x, scale, np.uint8(3))
    return net.add("DequantizeLinear", codes, scale, np.uint8(3))


def overflow_times_zero(net, x, scale):
    # The Relu keeps a layer from folding the two products into one.
    return net.add("Mul", net.add("Relu", net.add("Mul", x, scale)), 0)


QUANTIZERS = {
    "unsigned": lambda net, x, scale: net.quant(x, scale, 2),
    "signed": lambda net, x, scale: net.quant(x, -scale, 4, signed=1),
    "bipolar": lambda net, x, scale: net.add("BipolarQuant", x, scale, domain=QONNX),
    "float": lambda net, x, scale: net.add("FloatQuant", x, scale, 2, 1, 1, 6, domain=QONNX),
    "linear": linear,
    "product": lambda net, x, scale: net.quant(net.add("Mul", x, scale), 1, 2),
    "quotient": lambda net, x, scale: linear(net, net.add("Div", x, scale), 1),
    "overflow": lambda net, x, scale: linear(net, overflow_times_zero(net, x, scale), 1),
    "thresholds": lambda net, x, scale: net.add("MultiThreshold", x, [[scale]], domain=QONNX),
}


@pytest.mark.parametrize("is_after_a_layer", [False, True])
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_any_scale_on_any_input(quantizer, scale, is_after_a_layer):
    net = Network()
    x = net.add("MatMul", "x", [[1]]) if is_after_a_layer else "x"
    y = net.add("MatMul", QUANTIZERS[quantizer](net, x, scale), [[1, -1]])
    file = net.serialize({"x": ("f4", [1, 1])})
    plain, fast = (dt.load(file, optimize=optimize) for optimize in (False, True))
    magnitudes = [0, 1, 2.2 * scale, 2e30, 3e38, np.inf, np.nan]
    # One at a time, since a value that falls back on float takes its whole sample along.
    for value in [*magnitudes, *np.negative(magnitudes)]:
        inputs = {"x": np.float32([[value]])}
        np.testing.assert_allclose(fast.run(inputs)[y], plain.run(inputs)[y], 1e-6, 0, True, value)


def test_two_scales_whose_product_overflows_leave_a_zero_alone():
    net = Network()
    y = net.add("MatMul", net.quant("x", 1e25, 2), [[1e25]])
    x = np.float32([[0], [1e25]])
    assert dt.load(net.serialize({"x": x})).run({"x": x})[y].tolist() == [[0], [np.inf]]


def test_a_dead_channel_still_fuses_into_an_integer_layer():
    net, x = Network(), np.float32([[1, 2]])
    sums = net.add("MatMul", net.quant("x", 1, 2), np.eye(2))
    y = net.add("MatMul", net.quant(net.add("Mul", sums, [0, 1]), 1, 2), np.eye(2))
    model = dt.load(net.serialize({"x": x}))
    assert model.run({"x": x})[y].tolist() == [[0, 2]]
    assert [step.operator for step in model.steps()] == ["ToLevels", "MatMul", "MatMul"]


@pytest.mark.parametrize("weights", [np.eye(2), [[np.pi, 1], [0.1, np.e]]], ids=["codes", "floats"])
def test_a_dead_channel_still_fuses_into_a_float_layer(weights):
    net = Network()
    scaled = net.add("Mul", net.add("MatMul", "x", weights), [1e-36, 1])
    y = net.add("MatMul", net.quant(scaled, 1, 2), np.eye(2))
    model = dt.load(net.serialize({"x": ("f4", [1, 2])}))
    assert [step.operator for step in model.steps()] == ["MatMul", "MatMul"]
    assert model.run({"x": [[0, 9], [1e37, 0]]})[y][:, 0].tolist() == [0, 3]


def test_an_image_with_a_huge_scale():
    net, x = Network(), np.full((1, 3, 1, 2), 2e31, np.float32)
    y = net.add("Conv", net.quant("x", 1e31, 2), np.ones((1, 3, 1, 1)))
    np.testing.assert_allclose(dt.load(net.serialize({"x": x})).run({"x": x})[y], 6e31, 1e-6)


def test_a_float64_scale_keeps_the_integer_kernel():
    nodes = [node("Quant", [*"xszb"], ["q"], domain=QONNX), node("MatMul", ["q", "w"], ["y"])]
    x = np.float32([[0.05, 0.35, 0.85]])
    constants = {"s": 0.1, "z": 0, "b": 5, "w": np.eye(3, dtype="f4")}
    model = dt.load(make_model(nodes, {"x": x}, constants=constants).SerializeToString())
    np.testing.assert_allclose(model.run({"x": x})["y"], [[0.1, 0.3, 0.9]], 1e-6)
    assert model.steps()[-1].activation_bits == 5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("bounds", [[], ["zero"], ["", "zero"]], ids=str)
def test_a_missing_bound_of_clip_is_the_end_of_the_type(dtype, bounds):
    x, largest = dtype([-np.inf, np.inf]), np.finfo(dtype).max
    nodes = [node("Clip", ["x", *bounds], ["y"])]
    model = make_model(nodes, {"x": (dtype, None)}, constants={"zero": dtype(0)})
    expected = [[-largest, largest], [0, largest], [-largest, 0]][len(bounds)]
    assert dt.load(model.SerializeToString()).run({"x": x})["y"].tolist() == expected
