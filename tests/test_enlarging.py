"""Resizes and transposed convolutions between quantized layers stay on levels."""

import numpy as np
import onnxruntime as ort
import pytest
from plans import assert_passes_change_nothing, check, image, kernels, operators, signs, widths
from random_networks import Network

import demitasse as dt

NONE = np.zeros(0, "f4")


def enlarged(net, x, factors=(2, 2), alignment="half_pixel"):
    scales = [1, 1, *factors]
    return net.add(
        "Resize", x, NONE, scales, mode="linear", coordinate_transformation_mode=alignment
    )


def by_ort(model, x):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("factors", "alignment", "bits"),
    [((2, 2), "half_pixel", 6), ((4, 2), "asymmetric", 5), ((1, 8), "pytorch_half_pixel", 6)],
)
@pytest.mark.parametrize("signed", [0, 1])
def test_a_linear_enlargement_of_few_levels_has_more_levels(factors, alignment, bits, signed):
    net = Network()
    x = enlarged(net, net.quant("x", 0.5, 2, signed), factors, alignment)
    net.add("Conv", x, signs(net, 3, 8, 3, 3), pads=[1] * 4)
    assert widths(check(net, image(2, 8, 5, 7))[1]) == [f"W1A{bits}"]
    model = net.serialize({"x": ("f4", (1, 8, "height", "width"))})
    for sides in (3, 4), (1, 1):
        assert_passes_change_nothing(model, {"x": image(1, 8, *sides)})


@pytest.mark.parametrize(("factor", "alignment"), [(3, "half_pixel"), (2, "align_corners")])
def test_other_enlargements_stay_in_float(factor, alignment):
    net = Network()
    x = enlarged(net, net.quant("x", 0.5, 2), (factor, factor), alignment)
    net.add("Conv", x, signs(net, 3, 8, 1, 1))
    assert kernels(check(net, image(1, 8, 5, 7))[1]) == ["float"]


def test_a_factor_that_depends_on_open_sizes_is_not_built_in():
    net = Network()
    x = net.quant("x", 0.5, 2)
    x = net.add("Resize", x, NONE, NONE, net.add("Shape", "like"), mode="linear")
    net.add("Conv", x, signs(net, 3, 8, 1, 1))
    shapes = {"x": ("f4", (1, 8, "a", "b")), "like": ("f4", (1, 8, "c", "d"))}
    plain, fast = (dt.load(net.serialize(shapes), optimize=flag) for flag in (False, True))
    for side in 8, 9:
        feeds = {"x": image(1, 8, 4, 4), "like": image(1, 8, side, side)}
        np.testing.assert_allclose(*(list(m.run(feeds).values()) for m in (fast, plain)), atol=1e-5)


@pytest.mark.parametrize("skip_scale", [0.5, 0.375])
def test_a_decoder_joins_its_skip_on_levels(skip_scale):
    net = Network()
    skip = net.quant("x", skip_scale, 2)
    low = net.add("MaxPool", skip, kernel_shape=[2, 2], strides=[2, 2])
    low = net.quant(net.add("Conv", low, signs(net, 64, 64, 1, 1) / 8), 0.5, 2)
    joined = net.add("Concat", skip, enlarged(net, low), axis=1)
    net.add("Conv", joined, signs(net, 64, 128, 3, 3), pads=[1] * 4)
    assert "float" not in kernels(check(net, image(1, 64, 6, 8))[1])


@pytest.mark.parametrize("threads", [1, 3])
def test_an_int8_decoder_has_no_floats_between_its_layers(threads):
    dt.set_num_threads(threads)
    net = Network()
    skip = net.qdq("x", 1 / 32, np.uint8(128))
    low = net.add("MaxPool", skip, kernel_shape=[2, 2], strides=[2, 2])
    up = net.qdq(enlarged(net, low), 1 / 32, np.uint8(100))
    joined = net.qdq(net.add("Concat", up, skip, axis=1), 1 / 16, np.uint8(7))
    net.add("Conv", joined, net.rng.integers(-127, 128, (4, 10, 1, 1)) / 128)
    x = np.random.default_rng(0).normal(size=(2, 5, 62, 40)).astype("f4")
    y, steps = check(net, x)
    np.testing.assert_array_equal(y, by_ort(net.serialize({"x": x}), x))
    assert not any("FromLevels" in operator for operator in operators(steps))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(2, 3, 30, 50), (1, 2, 1, 2500)])
def test_a_resize_alone_needs_no_transposes(shape, threads):
    dt.set_num_threads(threads)
    net, x = Network(), image(*shape)
    net.add("Relu", enlarged(net, "x", (1.5, 2)))
    y, steps = check(net, x)
    np.testing.assert_allclose(y, by_ort(net.serialize({"x": x}), x), atol=1e-4)
    assert operators(steps) == ["Resize", "Relu"]


@pytest.mark.parametrize(
    ("kernel", "pad", "spreads"), [(2, 0, "DepthToSpace"), (4, 1, "OverlapAdd")]
)
def test_a_transposed_convolution_runs_on_levels(kernel, pad, spreads):
    net = Network()
    weights, bias = signs(net, 8, 5, kernel, kernel) / 4, np.arange(5) / 4
    x = net.add(
        "ConvTranspose", net.quant("x", 0.5, 2), weights, bias, strides=[2, 2], pads=[pad] * 4
    )
    net.add("Conv", net.quant(net.add("Relu", x), 0.5, 2), signs(net, 1, 5, 1, 1))
    _, steps = check(net, image(2, 8, 3, 4))
    assert widths(steps) == ["W1A2"] * 2
    after = operators(steps)[operators(steps).index("ConvTranspose") + 1 :]
    assert after[0] == spreads
    assert (after[1] == "Conv") == (kernel == 2)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_a_function_of_each_channel_moves_above_a_pixel_shuffle(mode):
    net, x = Network(), image(1, 4, 3, 2)
    deep = net.add("Conv", "x", signs(net, 12, 4, 1, 1))
    spread = net.add("DepthToSpace", deep, blocksize=2, mode=mode)
    net.add("Relu", net.add("Add", spread, np.float32([1, -2, 3]).reshape(3, 1, 1)))
    y, steps = check(net, x)
    np.testing.assert_array_equal(y, by_ort(net.serialize({"x": x}), x))
    assert not any("Relu" in operator for operator in operators(steps))
