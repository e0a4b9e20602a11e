"""3-D convolutions and pools against ONNX Runtime."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx_models import make_model, node
from plans import widths
from versions import is_older

import demitasse as dt


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def check(nodes, inputs, constants=None):
    file = make_model(nodes, inputs, constants=constants, opset=19).SerializeToString()
    (expected,) = ort.InferenceSession(file).run(None, inputs)
    actual = dt.load(file).run(inputs)["y"]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def window(rng, seed, kernel):
    strides = rng.integers(1, 4, 3)
    if seed % 3 == 0:
        mode = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        return {"strides": np.minimum(strides, kernel).tolist(), "auto_pad": mode}
    pads, dilations = rng.integers(0, np.tile(kernel, 2)).tolist(), rng.integers(1, 3, 3).tolist()
    return {"strides": strides.tolist(), "pads": pads, "dilations": dilations}


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_convolutions(operator, seed):
    rng = np.random.default_rng(seed)
    groups, channels, filters = (int(count) for count in rng.choice([1, 1, 2, 5], 3))
    kernel = rng.integers(1, 4, 3)
    x = normal(rng, 1 + seed % 2, groups * channels, *rng.integers(5, 8, 3))
    first = (groups * filters, channels) if operator == "Conv" else (groups * channels, filters)
    parameters = {"w": normal(rng, *first, *kernel), "b": normal(rng, groups * filters)}
    nodes = [node(operator, ["x", "w", "b"], ["y"], group=groups, **window(rng, seed, kernel))]
    check(nodes, {"x": x}, parameters)
    check(nodes, {"x": x, **parameters})


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_pools(operator, seed):
    rng = np.random.default_rng(seed)
    kernel = rng.integers(1, 4, 3)
    attributes = window(rng, seed, kernel) | {"kernel_shape": kernel.tolist()}
    attributes["ceil_mode"] = int(seed % 3 == 1)
    # Before 1.24, ONNX Runtime miscounts uneven pads.
    if operator == "AveragePool" and seed % 3 != 1 and not is_older("onnxruntime", "1.24"):
        attributes["count_include_pad"] = seed % 2
    x = normal(rng, 2, 3, *rng.integers(5, 9, 3))
    check([node(operator, ["x"], ["y"], **attributes)], {"x": x})


@pytest.mark.parametrize("padding", [{}, {"pads": [1] * 6}, {"auto_pad": "SAME_UPPER"}])
def test_a_quantized_network_of_any_size_runs_on_levels(padding):
    rng = np.random.default_rng(0)
    nodes = [
        node("Clip", ["x", "low", "high"], ["clipped"]),
        node("Round", ["clipped"], ["levels"]),
        node("MaxPool", ["levels"], ["pooled"], kernel_shape=[2] * 3),
        node("Conv", ["pooled", "w"], ["y"], strides=[2, 1, 1], **padding),
    ]
    signs = np.sign(normal(rng, 32, 16, 3, 3, 3))
    constants = {"w": signs, "low": np.float32(0), "high": np.float32(3)}
    declared = {"x": ("f4", ["batch", 16, "depth", "height", 5])}
    file = make_model(nodes, declared, constants=constants).SerializeToString()
    model, peer = dt.load(file), ort.InferenceSession(file)
    for batch, depth, height in [(1, 4, 4), (2, 7, 5), (3, 6, 6), (1, 9, 4)]:
        x = {"x": normal(rng, batch, 16, depth, height, 5)}
        np.testing.assert_array_equal(model.run(x)["y"], peer.run(None, x)[0], strict=True)
        assert widths(model.steps(x)) == ["W1A2"]


@pytest.mark.parametrize(
    ("image", "weights", "attributes", "message"),
    [
        ((1, 4, 3, 3), (2, 4, 2, 2, 2), {}, "the image is 2-D"),
        (
            (1, 5, 3, 3, 3),
            (2, 4, 2, 2, 2),
            {},
            "has 5 channels, but the weights take 1 groups of 4",
        ),
        ((1, 4, 3, 3, 3), (2, 4, 2, 2, 2), {"group": 0}, "0 groups"),
        ((1, 4, 3, 3, 3), (2, 4, 0, 2, 2), {}, r"kernel is \[0, 2, 2\]"),
        ((1, 4, 3, 3, 3), (2, 4, 2, 2, 4), {}, "spans 4 along spatial axis 2"),
        ((1, 4, 3, 3, 3), (2, 4, 2, 2, 2), {"pads": [1] * 4}, "must have 6 numbers"),
        ((1, 4, 3, 3, 3), (2, 4, 2, 2, 2), {"strides": [0, 1, 1]}, r"strides is \[0, 1, 1\]"),
        ((1, 4, 2, 2, 2, 2), (2, 4, 1, 1, 1, 1), {}, "the weights have rank 6"),
    ],
)
def test_a_bad_convolution_is_refused(image, weights, attributes, message):
    nodes, constants = (
        [node("Conv", ["x", "w"], ["y"], **attributes)],
        {"w": np.ones(weights, "f4")},
    )
    with pytest.raises(ValueError, match=message):
        dt.load(make_model(nodes, {"x": ("f4", image)}, constants=constants).SerializeToString())
