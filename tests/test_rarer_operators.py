"""The rarer activations, reductions, normalizations and masks, against ONNX Runtime or NumPy."""

import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import make_model, node
from plans import assert_passes_change_nothing

import demitasse as dt

X = np.random.default_rng(0).normal(0, 2, (2, 6, 5, 19)).astype("f4")
SPECIAL = np.float32([np.nan, -np.inf, np.inf, 0, -200, 200])


def build(operator, x, *parameters, opset=20, **attributes):
    constants = {f"p{index}": value for index, value in enumerate(parameters)}
    nodes = [node(operator, ["x", *constants], ["y"], **attributes)]
    return make_model(nodes, {"x": x}, constants=constants, opset=opset).SerializeToString()


def run(operator, x, *parameters, **options):
    return dt.load(build(operator, x, *parameters, **options)).run({"x": x})["y"]


def check(operator, x, *parameters, **options):
    file = build(operator, x, *parameters, **options)
    (expected,) = ort.InferenceSession(file).run(None, {"x": x})
    assert_allclose(dt.load(file).run({"x": x})["y"], expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        *(
            (name, {})
            for name in [
                "Acosh",
                "Asinh",
                "Atanh",
                "Celu",
                "Mish",
                "Selu",
                "Shrink",
                "Size",
                "Softplus",
            ]
        ),
        ("Celu", {"alpha": 0.3}),
        ("Selu", {"alpha": 2.0, "gamma": 3.0}),
        ("Shrink", {"lambd": 1.5, "bias": 0.25}),
        ("ThresholdedRelu", {"alpha": 0.5}),
    ],
)
def test_functions_of_one_operand(operator, attributes):
    check(operator, X, **attributes)


def test_functions_that_onnx_runtime_may_lack():
    assert_allclose(run("Expm1", X), np.expm1(X), rtol=1e-5)
    assert_allclose(run("Log1p", abs(X)), np.log1p(abs(X)), rtol=1e-5)
    for alpha in [1.0, 1.7]:
        assert_allclose(run("Swish", X, alpha=alpha), X / (1 + np.exp(-alpha * X)), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_special_values(dtype):
    x = SPECIAL.astype(dtype)
    assert_array_equal(run("IsNaN", x), np.isnan(x), strict=True)
    assert_array_equal(run("IsInf", x), np.isinf(x), strict=True)
    assert_array_equal(run("IsInf", x, detect_negative=0), np.isposinf(x))
    assert_array_equal(run("IsInf", x, detect_positive=0), np.isneginf(x))
    assert_allclose(run("Softplus", x), [np.nan, 0, np.inf, np.log(2), 0, 200], 1e-6, 1e-30)
    pairs = np.stack([x, x], 1)
    assert_allclose(run("ReduceLogSumExp", pairs, [1], keepdims=0), x + np.log(2), rtol=1e-6)
    assert np.isnan(run("ReduceMin", x[::-1])).all()
    assert run("ArgMin", x[::-1]) == np.argmin(x[::-1])


@pytest.mark.parametrize("kind", ["L1", "L2", "LogSum", "LogSumExp", "Min", "Prod", "SumSquare"])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_reductions(kind, keepdims):
    x = abs(X) if kind == "LogSum" else X
    check(f"Reduce{kind}", x, [0, -2], keepdims=keepdims)
    check(f"Reduce{kind}", x, axes=[3], keepdims=keepdims, opset=13)
    check(f"Reduce{kind}", x[0, 0, :2], keepdims=keepdims)


def test_reductions_of_integers_and_of_nothing():
    x = X.astype("i1")
    assert_array_equal(run("ReduceProd", x, [1], keepdims=0), x.prod(1, "i1"), strict=True)
    assert_array_equal(run("ReduceMin", x, [1], keepdims=0), x.min(1), strict=True)
    assert_array_equal(run("ReduceMin", x >= 0, [1], keepdims=0), (x >= 0).all(1), strict=True)
    assert run("ReduceMin", np.zeros(0, bool)).view("u1").tolist() == [1]
    for kind, neutral in {"Min": np.inf, "Prod": 1, "L2": 0, "LogSumExp": -np.inf}.items():
        assert run(f"Reduce{kind}", np.zeros(0, "f4")).tolist() == [neutral]


@pytest.mark.parametrize("kind", ["Min", "Prod"])
def test_a_reduction_of_levels_is_not_taken_for_a_sum(kind):
    nodes = [
        node("QuantizeLinear", ["x", "scale"], ["codes"]),
        node("DequantizeLinear", ["codes", "scale"], ["levels"]),
        node(f"Reduce{kind}", ["levels"], ["reduced"], axes=[0]),
        node("MatMul", ["reduced", "w"], ["y"]),
    ]
    constants = {"scale": np.float32(0.5), "w": np.sign(X[0, 0].T)}
    file = make_model(nodes, {"x": X}, constants=constants).SerializeToString()
    assert assert_passes_change_nothing(file, {"x": X}).any()


@pytest.mark.parametrize("last", [0, 1])
def test_arg_min_settles_ties(last):
    check("ArgMin", X.round(), axis=-2, keepdims=last, select_last_index=last)


@pytest.mark.parametrize("x", [X, X[:, :, 0]], ids=["2-D", "1-D"])
def test_normalizations_of_groups(x):
    scale, bias = X[0, :, 0, 0], X[1, :, 0, 0]
    check("InstanceNormalization", x, scale, bias, epsilon=0.1)
    check("GroupNormalization", x, scale, bias, num_groups=3, opset=21)
    # Before opset 21, the parameters are for each group.
    old = run("GroupNormalization", x, scale[:3], bias[:3], num_groups=3, opset=18)
    repeated = scale[:3].repeat(2), bias[:3].repeat(2)
    assert_array_equal(old, run("GroupNormalization", x, *repeated, num_groups=3, opset=21))


@pytest.mark.parametrize("dtype", ["?", "f4", "i8"])
def test_trilu(dtype):
    x = X.astype(dtype)
    assert_array_equal(run("Trilu", x), np.triu(x), strict=True)
    for k in [-(2**63), -5, -1, 0, 3, 19, 2**63 - 1]:
        near = np.clip(k, -99, 99)
        assert_array_equal(run("Trilu", x, np.int64(k)), np.triu(x, near))
        assert_array_equal(run("Trilu", x, np.int64(k), upper=0), np.tril(x, near))


@pytest.mark.parametrize(
    ("operator", "x", "parameters", "attributes", "message"),
    [
        ("Celu", X, [], {"alpha": 0.0}, "is 0, but the input is divided by it"),
        ("Trilu", SPECIAL, [], {}, r"shape \[6\], but needs two axes"),
        ("Trilu", X, [[1, 2]], {}, "must be one number"),
        ("GroupNormalization", X, [SPECIAL] * 2, {"num_groups": 4}, "6 channels cannot be split"),
        ("GroupNormalization", X, [SPECIAL] * 2, {"num_groups": 0}, "into 0 groups"),
        ("InstanceNormalization", SPECIAL, [SPECIAL] * 2, {}, "needs a batch and channels"),
        ("InstanceNormalization", X, [SPECIAL[:2]] * 2, {}, r"a parameter has shape \[2\]"),
    ],
)
def test_bad_nodes_are_refused(operator, x, parameters, attributes, message):
    with pytest.raises(ValueError, match=message):
        run(operator, x, *parameters, **attributes)
