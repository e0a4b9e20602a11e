"""Matrix products of two quantized activations."""

import numpy as np
import pytest
from onnx import TensorProto
from plans import assert_passes_change_nothing, image, kernels, operators
from random_networks import Network

import demitasse as dt

SHAPES = [[(2, 3, 7, 22), (2, 3, 22, 37)], [(4, 1, 9), (9, 70)], [(5, 64), (3, 64, 16)]]


def swapped(net, x, rank):
    return net.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("zero", [np.uint8(3), np.int8(0), np.int8(-20)])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_product_between_quantizers_runs_on_integers(shapes, zero, is_transposed, is_quantized):
    net, feeds = Network(), {"a": image(*shapes[0]), "b": image(*shapes[1])}
    left, right = net.qdq("a", 1 / 32, np.uint8(100)), net.qdq("b", 1 / 16, zero)
    if is_transposed:
        feeds["b"], right = feeds["b"].swapaxes(-1, -2).copy(), swapped(net, right, len(shapes[1]))
    product = net.add("MatMul", left, right)
    if is_quantized:
        net.qdq(product, 0.5, zero)
    model = net.serialize(feeds)
    assert_passes_change_nothing(model, feeds)
    steps = dt.load(model).steps()
    assert kernels(steps) == ["integer"]
    assert "Transpose" not in operators(steps)
    assert operators(steps)[operators(steps).index("MatMul") + 1 :] in ([], ["FromLevels"])


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_matmul_of_two_inputs(shapes, dtype):
    net, zero = Network(), dtype(9)
    a, b = (net.rng.integers(256, size=shape).astype(dtype) for shape in shapes)
    net.add("QLinearMatMul", "a", 0.5, zero, "b", 0.25, zero, 512, zero)
    model = dt.load(net.serialize({"a": a, "b": b}))
    exact = np.round((np.int64(a) - 9) @ (np.int64(b) - 9) / 4096) + 9
    expected = exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    np.testing.assert_array_equal(*model.run({"a": a, "b": b}).values(), expected)
    assert kernels(model.steps()) == ["integer"]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("channels", [0, 5, 300, 40_000])
def test_a_scale_joins_the_product_at_any_length(channels, threads):
    net, rows = Network(), 3 if channels > 300 else 70
    sums = net.add("MatMulInteger", "a", "b", np.uint8(7), np.uint8(2))
    net.add("Mul", net.add("Cast", sums, to=TensorProto.FLOAT), "scale")
    a, b = (net.rng.integers(9, size=(4, rows, channels), dtype=np.uint8) for _ in range(2))
    feeds = {"a": a, "b": b.swapaxes(1, 2).copy(), "scale": np.float32([0.25])}
    declared = {"a": (np.uint8, (4, rows, "k")), "b": (np.uint8, (4, "k", rows))}
    model = dt.load(net.serialize(feeds | declared), threads=threads)
    expected = (np.int64(a) - 7) @ (np.int64(feeds["b"]) - 2) / 4
    np.testing.assert_array_equal(*model.run(feeds).values(), expected)
    if channels == 300:
        assert operators(model.steps(feeds)) == ["MatMulInteger"]
