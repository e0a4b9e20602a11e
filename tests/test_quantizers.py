"""The quantizers, against their formulas in NumPy or against ONNX Runtime. All match exactly."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal
from onnx_models import make_model, node

import demitasse as dt

QONNX = "qonnx.custom_op.general"

ROUNDINGS = {
    "ROUND": np.round,
    "half_even": np.round,
    "HALF_UP": lambda t: np.sign(t) * np.floor(abs(t) + 0.5),
    "HALF_DOWN": lambda t: np.sign(t) * np.ceil(abs(t) - 0.5),
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "UP": lambda t: np.sign(t) * np.ceil(abs(t)),
    "DOWN": np.trunc,
    "ROUND_TO_ZERO": np.trunc,
    "DPU": lambda t: np.where(t < 0, np.floor(t + 0.5), np.round(t)),
    "STOCHASTIC_ROUND": np.round,
}

# Eighths, so that ties are common.
X = np.random.default_rng(0).integers(-80, 80, (2, 3, 5, 41)).astype("f4") / 8
SCALE = np.float32([0.25, 0.3, 2]).reshape(3, 1, 1)
WIDE_SCALE = np.float64([0.25, 0.3, 2]).reshape(3, 1, 1)


def build(op, x, parameters, domain=QONNX, opset=17, **attributes):
    """A model of one node, whose input has an open shape."""
    constants = {f"p{index}": value for index, value in enumerate(parameters)}
    nodes = [node(op, ["x", *constants], ["y"], domain=domain, **attributes)]
    model = make_model(nodes, {"x": (x.dtype, None)}, constants=constants, opset=opset)
    return model.SerializeToString()


def run(op, x, *parameters, **options):
    return dt.load(build(op, x, parameters, **options)).run({"x": x})["y"]


def bounds(bits, signed, narrow):
    half = 2 ** (bits - 1)
    return (narrow - half, half - 1) if signed else (0, 2 * half - 1 - narrow)


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize(("signed", "narrow"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    ("scale", "zero_point"),
    # QKeras stores float64 and int64. As in NumPy, the first of those makes the rest float64.
    [(SCALE, np.float32(1)), (WIDE_SCALE, np.int64([1])), (SCALE, np.float64([1]))],
    ids=["float32", "wide scale", "wide zero point"],
)
def test_quant(mode, signed, narrow, scale, zero_point):
    for bits in [1, 2, 5, 32]:
        t = X / scale + np.full(X.shape, zero_point)
        codes = ROUNDINGS[mode](np.clip(t, *bounds(bits, signed, narrow)))
        if signed and bits == 1:
            codes = np.where(t >= 0, 1, -1).astype(t.dtype)
        options = {"signed": signed, "narrow": narrow, "rounding_mode": mode}
        y = run("Quant", X, scale, zero_point, bits, **options)
        assert_array_equal(y, np.float32((codes - 1) * scale), strict=True)


@pytest.mark.parametrize("shape", [(3, 1, 1), (41,), X.shape])
@pytest.mark.parametrize("scale", [SCALE, WIDE_SCALE], ids=["float32", "wide"])
@pytest.mark.parametrize(
    ("op", "before", "after"),
    [
        ("Quant", [1], []),
        ("Trunc", [1, 8], []),
        ("Trunc", [1, 8, 2], []),
        ("FloatQuant", [3], [3, 99]),
    ],
)
def test_each_element_may_have_its_own_width(shape, scale, op, before, after):
    bits = np.random.default_rng(1).integers(1, 5, shape)
    each = [run(op, X, scale, *np.float32(before), width, *after) for width in range(1, 5)]
    y = run(op, X, scale, *np.float32(before), bits, *after)
    assert_array_equal(y, np.choose(bits - 1, each), strict=True)


# Divided by 0.1, each is a tie in float32, and in float64 falls on the side of the odd code.
EDGES = np.float32([0.05, 0.35, 0.85])


@pytest.mark.parametrize(
    ("op", "parameters", "expected"),
    [
        ("Quant", [0, 8], [0.1, 0.3, 0.9]),
        ("Trunc", [0, 8, 8], [0.1, 0.3, 0.9]),
        ("Trunc", [0, 8, 0.1, 8], [0.1, 0.3, 0.9]),
        # Below 16, this format holds the whole numbers.
        ("FloatQuant", [2, 4, -3, 100], [0.1, 0.3, 0.9]),
    ],
)
def test_a_float64_scale_divides_in_float64(op, parameters, expected):
    assert_array_equal(run(op, EDGES, 0.1, *parameters), np.float32(expected), strict=True)


def test_a_scale_that_is_an_input_keeps_its_type():
    nodes = [node("Quant", ["x", "s", "z", "b"], ["y"], domain=QONNX)]
    inputs = {"x": EDGES, "s": np.float64([0.1])}
    model = make_model(nodes, inputs, constants={"z": np.float32(0), "b": np.float32(8)})
    y = dt.load(model.SerializeToString()).run(inputs)["y"]
    assert_array_equal(y, np.float32([0.1, 0.3, 0.9]), strict=True)


def test_float64_is_compared_before_it_is_rounded():
    # As float32, 0.7 is below itself and 0.1 above.
    x = np.float32([[0.1, 0.7]])
    assert run("MultiThreshold", x, [[0.1, 0.7]]).tolist() == [[1, 1]]
    assert run("BipolarQuant", np.float64([-1e-60, 0]), 2.0).tolist() == [-2, 2]


def test_a_float64_constant_reaches_the_thresholds_that_it_equals():
    nodes = [
        node("MultiThreshold", ["c", "t"], ["m"], domain=QONNX),
        node("Add", ["m", "x"], ["y"]),
    ]
    inputs = {"x": np.float32([0])}
    constants = {"c": np.float64([[0.7, 0.9, 0.1]]), "t": np.float64([[0.1, 0.7, 0.9]])}
    model = dt.load(make_model(nodes, inputs, constants=constants).SerializeToString())
    assert model.run(inputs)["y"].tolist() == [[2, 3, 1]]


@pytest.mark.parametrize(
    "domain", [QONNX, "onnx.brevitas", "brevitas.onnx", "finn.custom_op.general", "finn", ""]
)
def test_bipolar_quant(domain):
    y = run("BipolarQuant", -X, SCALE, domain=domain)
    assert_array_equal(y, np.where(-X >= 0, SCALE, -SCALE), strict=True)


def test_both_versions_of_trunc():
    n = np.round(X / SCALE + 2)
    assert_array_equal(run("Trunc", X, SCALE, 2, 8, 6), (np.floor(n / 4) - 2) * SCALE)
    y = run("Trunc", X, SCALE, 2, 8, 5 * SCALE, 3, rounding_mode="ROUND")
    assert_array_equal(y, (np.round(np.clip(n / 4, -4, 3)) - 0.5) * (5 * SCALE))


def test_float_quant_rounds_as_float16_does():
    x = np.float32(1.01) ** np.arange(-2000, 1200, dtype="f4")
    with np.errstate(over="ignore"):
        expected = x.astype("f2").astype("f4")
    assert_array_equal(run("FloatQuant", x, 1, 5, 10, 15, 65504, saturation=0, has_inf=1), expected)
    assert_array_equal(run("FloatQuant", -x, 1, 5, 10, 15, 65504), -np.minimum(expected, 65504))


@pytest.mark.parametrize(
    ("x", "layout", "axis"),
    [(X, "", 1), (X[0], "", 2), (X[0, 0], "", 1), (X, "NHWC", 3), (X[0], "NCW", 1)],
)
@pytest.mark.parametrize("is_shared", [False, True])
def test_multi_threshold(x, layout, axis, is_shared):
    rows = 1 if is_shared else x.shape[axis]
    table = np.random.default_rng(1).integers(-40, 40, (rows, 255)).astype("f4") / 4
    table[0, 7] = np.nan
    counts = np.moveaxis((np.moveaxis(x, axis, -1)[..., None] >= table).sum(-1), -1, axis)
    y = run("MultiThreshold", x, table, data_layout=layout, out_scale=2.0, out_bias=-1.0)
    assert_array_equal(y, 2 * counts - 1)


def test_quant_avg_pool_drops_the_low_bits_of_sums():
    x = np.random.default_rng(3).integers(-8, 8, (2, 3, 6, 9))
    # Nine 4-bit numbers need 8 bits, of which 5 stay.
    expected = x.reshape(2, 3, 2, 3, 3, 3).sum((3, 5)) >> 3
    y = run("QuantAvgPool2d", x.astype("f4"), kernel=3, stride=3, ibits=4, obits=5, signed=1)
    assert_array_equal(y, expected)


def assert_as_onnx_runtime(op, x, *parameters, opset=21, **attributes):
    model = build(op, x, parameters, domain="", opset=opset, **attributes)
    [expected] = onnxruntime.InferenceSession(model).run(None, {"x": x})
    assert_array_equal(dt.load(model).run({"x": x})["y"], expected, strict=True)
    return expected


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2"])
@pytest.mark.parametrize("axis", [1, -3])
def test_linear_quantization_along_an_axis(dtype, axis):
    parameters = np.float32([0.25, 0.03, 1e-4]), np.array([1, 0, 100], dtype)
    codes = assert_as_onnx_runtime("QuantizeLinear", X, *parameters, axis=axis)
    assert_as_onnx_runtime("DequantizeLinear", codes, *parameters, axis=axis)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("block", [1, 2, 99])
def test_linear_quantization_in_blocks(axis, block):
    rng, shape = np.random.default_rng(0), list(X.shape)
    shape[axis] = -(-shape[axis] // block)
    parameters = rng.uniform(0.1, 1, shape).astype("f4"), rng.integers(-9, 9, shape, "i1")
    codes = assert_as_onnx_runtime("QuantizeLinear", X, *parameters, axis=axis, block_size=block)
    assert_as_onnx_runtime("DequantizeLinear", codes, *parameters, axis=axis, block_size=block)
    with pytest.raises(ValueError, match=f"for blocks of {block}"):
        run("QuantizeLinear", X, SCALE, domain="", opset=21, axis=axis, block_size=block)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4"])
def test_linear_quantization_without_a_zero_point(dtype):
    codes = assert_as_onnx_runtime("QuantizeLinear", X, np.float32(0.25))
    assert_as_onnx_runtime("DequantizeLinear", (7 * codes).astype(dtype), np.float32(0.3))


def test_clip_takes_attributes_or_inputs():
    for attributes in [{"min": -1.0, "max": 2.0}, {"min": -1.0}, {"max": 2.0}, {}]:
        assert_as_onnx_runtime("Clip", X, opset=10, **attributes)
    assert_as_onnx_runtime("Clip", X.astype("i1"), np.int8(-2), np.int8(1))
    assert_as_onnx_runtime("Clip", X.astype("i1"), np.int8(-2))


def test_batch_normalization_rounds_as_onnx_runtime_does():
    scale, bias, mean, variance = np.random.default_rng(2).standard_normal((4, 3), "f4")
    parameters = scale, bias, mean, variance**2
    expected = assert_as_onnx_runtime("BatchNormalization", X, *parameters)
    domain = "qonnx.custom_op.channels_last"
    y = run("BatchNormalization", np.moveaxis(X, 1, -1), *parameters, domain=domain)
    assert_array_equal(np.moveaxis(y, -1, 1), expected)


@pytest.mark.parametrize(
    ("op", "parameters", "options", "message"),
    [
        ("Quant", [1, 0, 0], {}, "the bit width is 0"),
        ("Quant", [1, 0, 2.5], {}, "the bit width is 2.5"),
        ("Quant", [1, 0, [2, 0]], {}, "the bit width is 0 at element 1"),
        ("Quant", [1, 0], {}, "input 3 is missing"),
        ("Quant", [1, 0, 2], {"rounding_mode": "DITHER"}, "DITHER"),
        ("Trunc", [1, 0, 8, -1], {}, "the bit width is -1"),
        ("FloatQuant", [1, 4, 3, 7, 448], {"saturation": 0}, "has_inf or has_nan"),
        ("QuantizeLinear", [SCALE], {"domain": "", "block_size": -2}, "cannot be negative"),
        ("BatchNormalization", [SCALE] * 4, {"domain": "", "training_mode": 1}, "training"),
    ],
)
def test_bad_nodes_are_refused_at_load(op, parameters, options, message):
    with pytest.raises(ValueError, match=message):
        dt.load(build(op, X, parameters, **options))


@pytest.mark.parametrize(
    ("op", "parameters"), [("BipolarQuant", ["one"]), ("Quant", ["one", "zero", "one"])]
)
def test_the_sign_of_a_relu_draws_a_warning(op, parameters):
    nodes = [node("Relu", ["x"], ["r"]), node(op, ["r", *parameters], ["y"], domain=QONNX)]
    model = make_model(nodes, {"x": X}, constants={"one": 1.0, "zero": 0.0})
    with pytest.warns(UserWarning, match="the same result for every input"):
        dt.load(model.SerializeToString())
