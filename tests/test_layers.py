"""Float convolutions and matrix products against ONNX Runtime and NumPy."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx_models import make_model, node
from versions import needs

import demitasse as dt


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def check(operator, x, parameters, **attributes):
    """The parameters as constants, which get packed, and as inputs, which do not."""
    layer = [node(operator, ["x", *parameters], ["y"], **attributes)]
    for inputs, constants in [({"x": x}, parameters), ({"x": x, **parameters}, {})]:
        model = make_model(layer, inputs, constants=constants).SerializeToString()
        (expected,) = ort.InferenceSession(model).run(None, inputs)
        actual = dt.load(model).run(inputs)["y"]
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_conv(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 3), int(rng.choice([1, 1, 2, 19]))
    channels, filters = rng.choice([1, 1, 3, 20], 2)
    attributes = {"group": groups, "strides": rng.integers(1, 4, rank).tolist()}
    if seed % 4:
        attributes["pads"] = rng.integers(0, 3, 2 * rank).tolist()
        attributes["dilations"] = rng.integers(1, 3, rank).tolist()
    else:
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    x = normal(rng, 2, groups * channels, *rng.integers(7, 12, rank))
    weights = normal(rng, groups * filters, channels, *rng.integers(1, 5, rank))
    check("Conv", x, {"w": weights, "b": normal(rng, groups * filters)}, **attributes)


@pytest.mark.parametrize("seed", range(60))
def test_conv_transpose(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 3), int(rng.choice([1, 1, 2, 19]))
    channels, filters = rng.choice([1, 1, 3, 20], 2)
    sizes, strides = rng.integers(5, 9, rank), rng.integers(1, 4, rank)
    kernel, attributes = rng.integers(1, 5, rank), {"group": groups, "strides": strides.tolist()}
    if seed % 3 == 0:
        attributes["pads"] = rng.integers(0, 3, 2 * rank).tolist()
        attributes["dilations"] = rng.integers(1, 3, rank).tolist()
        attributes["output_padding"] = rng.integers(0, strides).tolist()
    elif seed % 3 == 1:
        kernel = np.maximum(kernel, strides)
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        uncropped = (sizes - 1) * strides + kernel
        attributes["output_shape"] = (uncropped - rng.integers(0, 4, rank)).tolist()
    x = normal(rng, 2, groups * channels, *sizes)
    weights = normal(rng, groups * channels, filters, *kernel)
    check("ConvTranspose", x, {"w": weights, "b": normal(rng, groups * filters)}, **attributes)


def test_a_quantized_conv_transpose_runs_on_a_low_bit_kernel():
    rng = np.random.default_rng(0)
    x, signs = normal(rng, 1, 32, 6, 6), np.sign(normal(rng, 32, 16, 4, 4))
    nodes = [
        node("Clip", ["x", "low", "high"], ["clipped"]),
        node("Round", ["clipped"], ["levels"]),
        node("ConvTranspose", ["levels", "w"], ["y"], strides=[2, 2], pads=[1] * 4),
    ]
    constants = {"w": signs, "low": np.float32(0), "high": np.float32(3)}
    file = make_model(nodes, {"x": x}, constants=constants).SerializeToString()
    model = dt.load(file)
    assert [step.kernel.split()[0] for step in model.steps() if step.kernel] == ["low-bit"]
    (expected,) = ort.InferenceSession(file).run(None, {"x": x})
    np.testing.assert_array_equal(model.run({"x": x})["y"], expected)


@pytest.mark.parametrize(
    ("image", "weights", "attributes", "message"),
    [
        ((1, 4, 3), (4, 2, 2), {"group": 3}, "split into 3 groups"),
        ((1, 4, 3), (4, 2, 2), {"group": 0}, "split into 0 groups"),
        ((1, 4, 3), (4,), {}, r"the weights have shape \[4\]"),
        ((1, 4, 3), (4, 2, 0), {}, "kernel is"),
        ((1, 4, 3), (5, 2, 2), {}, "has 4 channels, but the weights take 5"),
        ((1, 4, 3), (4, 2, 2), {"strides": [0]}, "strides is"),
        ((1, 4, 3), (4, 2, 2), {"pads": [3, 2]}, "only 4 positions to crop"),
        ((1, 4, 3), (4, 2, 2), {"output_shape": [4, 4]}, "output_shape is"),
        ((1, 4, 3, 3, 3, 3), (4, 2, 2, 2, 2, 2), {}, "have rank 6"),
    ],
)
def test_a_bad_conv_transpose_is_refused(image, weights, attributes, message):
    layer, constants = node("ConvTranspose", ["x", "w"], ["y"], **attributes), np.ones(weights, "f")
    model = make_model([layer], {"x": (np.float32, image)}, constants={"w": constants})
    with pytest.raises(ValueError, match=message):
        dt.load(model.SerializeToString())


@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("bias", [None, (), (70,), (5, 1), (5, 70)])
def test_gemm(transposed, bias):
    rng = np.random.default_rng(0)
    a, b = normal(rng, 5, 9), normal(rng, 9, 70)
    a, b = (m.T.copy() if flag else m for m, flag in zip((a, b), transposed, strict=True))
    parameters = {"w": b} | ({} if bias is None else {"c": normal(rng, *bias)})
    check("Gemm", a, parameters, transA=transposed[0], transB=transposed[1], alpha=0.3, beta=-2.0)


@pytest.mark.parametrize("shape", [(9,), (2, 9, 9), (2, 0, 9, 9)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm_of_any_rank(shape, transposed):
    rng = np.random.default_rng(0)
    a, b, c = normal(rng, *shape), normal(rng, 7, 9), normal(rng, 7)
    layer = [node("Gemm", ["a", "b", "c"], ["y"], transA=transposed, transB=1)]
    model = make_model(layer, {"a": a}, constants={"b": b, "c": c}, opset=29)
    left = a.swapaxes(-1, -2) if transposed and a.ndim > 1 else a
    actual = dt.load(model.SerializeToString()).run({"a": a})["y"]
    np.testing.assert_allclose(actual, left @ b.T + c, atol=1e-5, strict=True)


BROADCASTS = needs("onnxruntime", "1.24", "does not broadcast these parameters")


@pytest.mark.parametrize(
    ("axis", "scale", "bias"),
    [
        (-1, (37,), (37,)),
        (-1, (37,), None),
        pytest.param(1, (50, 37), (37,), marks=BROADCASTS),
        pytest.param(2, (40, 1, 37), (1,), marks=BROADCASTS),
    ],
)
def test_layer_normalization(axis, scale, bias):
    rng = np.random.default_rng(0)
    parameters = {"s": normal(rng, *scale)} | ({"b": normal(rng, *bias)} if bias else {})
    check("LayerNormalization", normal(rng, 40, 50, 37) + 3, parameters, axis=axis, epsilon=0.01)


@pytest.mark.parametrize(
    "shapes",
    [
        [(4,), (4,)],
        [(4,), (2, 4, 3)],
        [(2, 3, 4), (4,)],
        [(2, 3, 4), (4, 17)],
        [(2, 1, 50, 40), (3, 40, 70)],
        [(3, 0), (0, 2)],
        [(0, 3), (3, 2)],
    ],
)
def test_matmul(shapes):
    rng = np.random.default_rng(0)
    check("MatMul", normal(rng, *shapes[0]), {"w": normal(rng, *shapes[1])})


@pytest.mark.parametrize(
    ("shape", "attributes", "message"),
    [
        ((2, 4, 3, 3), {}, "the input has 3 channels, but the weights take 4"),
        ((2, 1, 3, 3), {"group": 3}, "2 filters cannot be split into 3 groups"),
        ((2, 3, 9, 9), {}, "the kernel spans 9 along spatial axis 0"),
        ((2, 3, 3, 3), {"strides": [0, 1]}, r"strides is \[0, 1\]"),
        ((2, 3, 3, 3, 3), {}, r"the kernel is \[3, 3, 3\], but the image is 2-D"),
    ],
)
def test_a_bad_convolution_is_refused_at_load(shape, attributes, message):
    layer = [node("Conv", ["x", "w"], ["y"], name="first", **attributes)]
    weights = {"w": np.ones(shape, np.float32)}
    model = make_model(layer, {"x": (np.float32, [1, 3, 5, 5])}, constants=weights)
    with pytest.raises(ValueError, match=rf'node "first" \(Conv\): {message}'):
        dt.load(model.SerializeToString())


@pytest.mark.parametrize("beta", [0.75, 0.4])
@pytest.mark.parametrize("size", [1, 2, 5, 40, 2**62])
def test_lrn(size, beta):
    x = normal(np.random.default_rng(0), 2, 19, 3, 2)
    windows = [x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(19)]
    sums = np.stack([np.square(window).sum(axis=1) for window in windows], axis=1)
    layer = node("LRN", ["x"], ["y"], size=size, alpha=0.5, beta=beta, bias=2.0)
    actual = dt.load(make_model([layer], {"x": x}).SerializeToString()).run({"x": x})["y"]
    np.testing.assert_allclose(actual, x / (2 + 0.5 / size * sums) ** beta, rtol=1e-5)


@pytest.mark.parametrize(
    "shape", [(1, 2**20, 2**20, 0), (0, 2**20, 2**20, 1), (0, 1, 1, 2**40), (2**40, 1, 1, 0)]
)
def test_empty_weights_cannot_demand_time_and_memory(shape):
    empty = np.zeros(shape, np.float32)
    with pytest.raises(ValueError, match="the weights are empty"):
        dt.QConv(empty)
    conv = b'op { type: "Conv" input: ["x", "w"] output: "y" arg { name: "order" s: "NHWC" } }'
    with pytest.raises(ValueError, match=r"empty, and .* other axes span"):
        dt.load(conv).run({"x": empty, "w": empty})


def test_a_product_over_nothing_is_zero():
    product = dt.load(b'op { type: "MatMul" input: ["a", "b"] output: "c" }')
    operands = {"a": np.zeros((2, 0), np.float32), "b": np.zeros((0, 3), np.float32)}
    assert product.run(operands)["c"].tolist() == [[0, 0, 0]] * 2


@pytest.mark.parametrize("entries", [17, 32, 50, 64, 65, 256])
@pytest.mark.parametrize(("rows", "channels"), [(1, 70), (7, 70), (61, 72)])
def test_a_long_codebook_gives_its_entries(entries, rows, channels):
    rng = np.random.default_rng(entries)
    book, x = (rng.normal(size=size).astype("f4") for size in (entries, (rows, channels)))
    codes = rng.integers(entries, size=(channels, 37), dtype=np.uint8)
    nodes = [
        node("Cast", ["codes"], ["places"], to=6),
        node("Gather", ["book", "places"], ["w"]),
        node("MatMul", ["x", "w"], ["y"]),
    ]
    model = make_model(nodes, {"x": x}, constants={"codes": codes, "book": book})
    model = dt.load(model.SerializeToString())
    np.testing.assert_allclose(model.run({"x": x})["y"], x @ book[codes], atol=1e-4)
    assert model.steps()[0].microkernel.startswith("decoding")
