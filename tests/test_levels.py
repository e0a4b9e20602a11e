"""Levels flow through whatever keeps them few, so that quantized layers stay on integer kernels."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import make_model
from plans import assert_passes_change_nothing, check, image, kernels, operators, signs, widths
from random_networks import QONNX, Network

import demitasse as dt

ZERO = np.uint8(128)


def work(steps):
    """The steps that compute something, and do not only move it."""
    return [name for name in operators(steps) if name not in ("ReshapeTo", "Transpose")]


def test_both_parts_of_a_split_stay_levels():
    net = Network()
    parts = net.split(net.quant("x", 0.5, 4), [3, 5], axis=1)
    net.add(
        "Add",
        *(
            net.add("Conv", part, signs(net, 2, size, 1, 1))
            for part, size in zip(parts, (3, 5), strict=True)
        ),
    )
    assert work(check(net, image(1, 8, 4, 4))[1]) == ["ToLevels", "Split", "Conv", "Conv"]


@pytest.mark.parametrize(
    ("operator", "attributes", "bits"),
    [
        ("AveragePool", {"kernel_shape": [2, 2]}, 4),
        ("AveragePool", {"kernel_shape": [2, 2], "pads": [1] * 4, "count_include_pad": 1}, 4),
        ("GlobalAveragePool", {}, 6),
        ("GlobalMaxPool", {}, 2),
        ("ReduceMean", {"axes": [2]}, 4),
        ("ReduceMax", {"axes": [2, 3]}, 2),
    ],
)
def test_a_pool_or_a_reduction_gives_levels(operator, attributes, bits):
    net = Network()
    net.add(
        "Conv",
        net.add(operator, net.quant("x", 0.5, 2, signed=1), **attributes),
        signs(net, 3, 8, 1, 1),
    )
    assert widths(check(net, image(2, 8, 4, 4))[1]) == [f"W1A{bits}"]


def test_an_average_whose_divisor_varies_is_not_taken_for_levels():
    net = Network()
    mean = net.add("AveragePool", net.quant("x", 3, 2), kernel_shape=[2, 3], pads=[0, 1, 0, 1])
    net.add("Conv", mean, signs(net, 3, 8, 1, 1))
    assert kernels(check(net, 4 * image(1, 8, 4, 4))[1]) == ["float"]


@pytest.mark.parametrize("side", [2, 7])
@pytest.mark.parametrize("operator", ["AveragePool", "GlobalAveragePool"])
def test_a_trunc_that_does_not_clamp_is_bounded_by_its_input(side, operator):
    net, window = Network(), {"kernel_shape": [side] * 2} if operator == "AveragePool" else {}
    total = net.add("Mul", net.add(operator, net.quant("x", 0.25, 4), **window), side * side)
    truncated = net.add(
        "Trunc", total, 0.25, 0, 4 + (side * side - 1).bit_length(), 4, domain=QONNX
    )
    net.add("Conv", truncated, signs(net, 3, 8, 1, 1))
    x = np.concatenate([image(2, 8, side, side), np.full((1, 8, side, side), 9, np.float32)])
    assert widths(check(net, x)[1]) == ["W1A4"]


@pytest.mark.parametrize(("form", "bits"), [("floats", 4), ("bytes", 4), ("bytes", 8)])
def test_a_quantized_embedding_gives_levels(form, bits):
    net = Network()
    codes = net.rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (50, 16), np.int8)
    table = (
        net.quant(codes / 4, 0.25, 4, signed=1)
        if form == "floats"
        else net.add("DequantizeLinear", codes, 0.25)
    )
    net.add("MatMul", net.add("Gather", table, "x"), signs(net, 16, 3))
    steps = check(net, np.int64([[3, -1, 49]]))[1]
    assert widths(steps) == [f"W1A{bits}"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("spelling", ["DequantizeLinear", "Cast"])
def test_an_input_of_bytes_is_levels(dtype, spelling):
    net, x = Network(), np.arange(256).reshape(16, 16).astype(dtype)
    if spelling == "Cast":
        floats = net.add("Div", net.add("Sub", net.add("Cast", "x", to=TensorProto.FLOAT), 7), 64)
    else:
        floats = net.add("DequantizeLinear", "x", 1 / 64, dtype(7))
    net.add("MatMul", floats, signs(net, 16, 3))
    assert work(check(net, x)[1]) == ["Table"] * (dtype is np.int8) + ["MatMul"]


@pytest.mark.parametrize(
    ("datatype", "values", "bits"),
    [
        ("BIPOLAR", [-1, 1], 1),
        ("BINARY", [0, 1], 1),
        ("TERNARY", [-1, 0, 1], 2),
        ("INT4", range(-8, 8), 4),
        ("UINT8", range(256), 8),
    ],
)
def test_an_annotated_input_is_levels_as_long_as_its_values_are_so(datatype, values, bits):
    net = Network()
    net.add("MatMul", "x", signs(net, 64, 3))
    x = net.rng.choice(values, (4, 64)).astype(np.float32)
    model = make_model(net.nodes, {"x": x}, constants=net.constants)
    note = model.graph.quantization_annotation.add(tensor_name="x")
    note.quant_parameter_tensor_names.add(key="finn_datatype", value=datatype)
    assert widths(dt.load(model.SerializeToString()).steps()) == [f"W1A{bits}"]
    for odd in (x[2, 5], 0, 0.5, min(values) - 1, max(values) + 1, 512, np.nan, np.inf):
        x[2, 5] = odd
        assert_passes_change_nothing(model.SerializeToString(), {"x": x})


@pytest.mark.parametrize("join", ["Add", "Concat"])
def test_branches_with_unrelated_scales_each_get_an_integer_layer(join):
    net, x = Network(), image(1, 32, 5, 5)
    branches = net.quant("x", 0.3137, 4), net.quant(net.add("Neg", "x"), np.pi / 9, 4)
    joined = net.add("Add", *branches) if join == "Add" else net.add("Concat", *branches, axis=1)
    net.add(
        "Conv",
        joined,
        signs(net, 64, 32 if join == "Add" else 64, 3, 3),
        np.arange(64.0),
        pads=[1] * 4,
    )
    plain, fast = (dt.load(net.serialize({"x": x}), optimize=on) for on in (False, True))
    np.testing.assert_allclose(*(model.run({"x": x})["v4"] for model in (fast, plain)), atol=1e-3)
    if "sse2" not in fast.steps()[-2].microkernel:
        assert widths(fast.steps()) == ["W1A4"] * 2
        assert "Add" not in operators(fast.steps())


def byte_layer(net, x, channels=8):
    weights = net.rng.integers(-127, 128, (channels, channels, 1, 1), np.int8)
    sums = net.add(
        "Conv", x, net.add("DequantizeLinear", weights, 1 / 256), np.arange(channels) / 8
    )
    return net.qdq(sums, 1 / 16, ZERO)


def gelu(net, x):
    gate = net.add("Add", net.add("Erf", net.add("Div", x, np.sqrt(2))), 1)
    return net.add("Mul", net.add("Mul", x, gate), 0.5)


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.add("Mul", x, net.qdq(net.add("Sigmoid", x), 1 / 256, np.uint8(0))),
        lambda net, x: net.add("HardSwish", x),
        lambda net, x: net.add("LeakyRelu", x, alpha=0.1),
        gelu,
    ],
)
def test_a_function_between_two_quantizers_is_one_table(function):
    net = Network()
    x = byte_layer(net, net.qdq("x", 1 / 32, ZERO))
    byte_layer(net, net.qdq(function(net, x), 1 / 32, np.uint8(30)))
    assert work(check(net, image(2, 8, 6, 6))[1]) == [
        "ToLevels",
        "Conv",
        "Table",
        "Conv",
        "FromLevels",
    ]


def test_a_residual_and_a_gate_stay_in_levels():
    net = Network()
    shortcut = net.qdq("x", 1 / 32, ZERO)
    x = net.qdq(net.add("Add", byte_layer(net, shortcut), shortcut), 1 / 8, ZERO)
    gate = byte_layer(net, net.qdq(net.add("GlobalAveragePool", x), 1 / 64, ZERO))
    byte_layer(net, net.qdq(net.add("Mul", x, gate), 1 / 8, ZERO))
    assert work(check(net, image(2, 8, 6, 6))[1]) == [
        *("ToLevels", "Conv", "AddLevels"),
        *("SumLevels", "ToLevels", "Conv", "FromLevels", "MulLevels"),
        *("Conv", "FromLevels"),
    ]


def test_a_bend_before_many_levels_is_left_out_of_their_thresholds():
    net = Network()
    net.add(
        "MatMul",
        net.quant(net.add("LeakyRelu", "x", alpha=0.1), 1 / 32, 8, signed=1),
        signs(net, 8, 3),
    )
    assert work(check(net, image(9, 8))[1]) == ["LeakyRelu", "ToLevels", "MatMul"]


def test_a_clamp_by_where_keeps_its_treatment_of_nan():
    net = Network()
    codes = net.add("Round", "x")
    codes = net.add("Where", net.add("Less", codes, 3), codes, 3)
    codes = net.add("Where", net.add("Greater", -1, codes), -1, codes)
    net.add("MatMul", codes, np.eye(4))
    assert widths(check(net, image(5, 4))[1]) == ["W1A3"]
    assert check(net, np.float32([[np.nan, -np.inf, 2.5, 9]]))[0].tolist() == [[3, -1, 2, 3]]


def test_empty_axes_have_no_levels():
    net, x = Network(), image(2, 0)
    floats = net.qdq(net.add("Add", "x", np.zeros(0)), 0.5, ZERO)
    outputs = [net.add(name, floats, axes=[1]) for name in ("ReduceMax", "ReduceMean")]
    assert np.isnan(assert_passes_change_nothing(net.serialize({"x": x}, outputs), {"x": x})).all()
