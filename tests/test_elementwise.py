"""The elementwise functions and their gradients, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from layouts import LAYOUTS
from numpy.testing import assert_allclose, assert_array_equal

import demitasse as dt

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = ["float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = FLOATS + INTEGERS
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
EXACT = {
    **dict.fromkeys(["add", "subtract", "multiply"], NUMBERS),
    "divide": FLOATS,
    **dict.fromkeys(COMPARISONS, (*NUMBERS, "bool")),
    **dict.fromkeys(["logical_and", "logical_or", "logical_xor"], ("bool",)),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], (*INTEGERS, "bool")),
}
NUMPY_HAS = ["abs", "negative", "square", "sqrt", "cbrt", "reciprocal", "exp", "log", "log1p"]
NUMPY_HAS += ["sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh"]
UNARY = {
    **{name: getattr(np, name) for name in NUMPY_HAS},
    "cube": lambda x: x**3,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "relu_n": lambda x: np.clip(x, 0, 6),
    "elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "hard_sigmoid": lambda x: np.clip(np.float32(0.2) * x + 0.5, 0, 1),
}
TERMS = {
    "add": lambda g, a, b: (g, g),
    "subtract": lambda g, a, b: (g, -g),
    "multiply": lambda g, a, b: (g * b, g * a),
    "divide": lambda g, a, b: (g / b, -g * a / b**2),
    "power": lambda g, a, b: (g * b * a ** (b - 1), g * a**b * np.log(a)),
}

quickly = settings(max_examples=30)
shape_pairs = hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=5)


def arrays(dtype, shape, elements=None):
    """Arrays in any layout. Some of the layouts would turn a 0-d array into another thing."""
    layouts = st.sampled_from([np.asarray, *LAYOUTS])
    plain = hnp.arrays(dtype, shape, elements=elements)
    return st.builds(lambda array, layout: layout(array) if array.ndim else array, plain, layouts)


def f32(values):
    return np.array(values, np.float32)


def summed(terms, shape):
    terms = terms.sum(tuple(range(terms.ndim - len(shape))))
    return terms.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


@pytest.mark.parametrize("name", EXACT)
@quickly
@given(data=st.data(), shapes=shape_pairs)
def test_binary_functions_equal_numpy(name, data, shapes):
    dtype = data.draw(st.sampled_from(EXACT[name]))
    a, b = (data.draw(arrays(dtype, shape)) for shape in shapes.input_shapes)
    expected = np.asarray(getattr(np, name)(a, b))
    assert_array_equal(getattr(dt, name)(a, b), expected, strict=True)
    out = data.draw(arrays(expected.dtype, expected.shape))
    if out.flags.writeable:
        assert getattr(dt, name)(a, b, out=out) is out
        assert_array_equal(out, expected)


@pytest.mark.parametrize("name", UNARY)
@quickly
@given(
    data=st.data(), dtype=st.sampled_from(FLOATS), shape=hnp.array_shapes(min_dims=0, min_side=0)
)
def test_unary_functions_are_close_to_numpy(name, data, dtype, shape):
    x = data.draw(arrays(dtype, shape))
    expected = np.asarray(UNARY[name](x.astype(np.float64))).astype(dtype)
    eps, tiny = np.finfo(dtype).eps, np.finfo(dtype).tiny
    atol = eps if name == "hard_sigmoid" else 128 * tiny
    assert_allclose(getattr(dt, name)(x), expected, 4 * eps, atol, strict=True)


@pytest.mark.parametrize("name", ["abs", "negative", "sign", "square"])
@quickly
@given(x=st.sampled_from(INTEGERS).flatmap(lambda dtype: arrays(dtype, (3, 5))))
def test_unary_functions_of_integers_equal_numpy(name, x):
    assert_array_equal(getattr(dt, name)(x), getattr(np, name)(x), strict=True)


@pytest.mark.parametrize("name", UNARY)
def test_unary_gradients_match_finite_differences(name):
    x, step = np.array([-7.0, -0.8, -0.3, 0.2, 0.7, 7.0]), 1e-6
    x = x[~np.isnan(UNARY[name](x))]
    expected = 3 * (UNARY[name](x + step) - UNARY[name](x - step)) / (2 * step)
    for dtype in FLOATS:
        actual = getattr(dt, f"{name}_grad")(np.full(x.shape, 3, dtype), x.astype(dtype))
        assert_allclose(actual, expected, 1e-5, 1e-6)


@pytest.mark.parametrize("alpha", [-1, 0, 2])
def test_the_gradient_of_elu_for_any_alpha(alpha):
    assert_allclose(dt.elu_grad([3, 3], [-1, 1], alpha=alpha), [3 * alpha / math.e, 3])


@pytest.mark.parametrize("name", TERMS)
@quickly
@given(data=st.data(), dtype=st.sampled_from(FLOATS), shapes=shape_pairs)
def test_binary_gradients_are_summed_terms(name, data, dtype, shapes):
    elements = st.floats(0.5, 2, width=32)
    all_shapes = (shapes.result_shape, *shapes.input_shapes)
    inputs = [data.draw(arrays(dtype, shape, elements)) for shape in all_shapes]
    terms = TERMS[name](*(array.astype(np.float64) for array in inputs))
    gradients = getattr(dt, f"{name}_grad")(*inputs)
    for actual, term, shape in zip(gradients, terms, shapes.input_shapes, strict=True):
        expected = np.asarray(summed(np.asarray(term), shape), dtype)
        assert_allclose(actual, expected, 1e-5, 1e-4, strict=True)
    assert not np.shares_memory(*gradients)


@quickly
@given(data=st.data(), shapes=shape_pairs)
def test_sum_like_undoes_a_broadcast(data, shapes):
    x, shape = data.draw(arrays("int64", shapes.result_shape)), shapes.input_shapes[0]
    assert_array_equal(dt.sum_like(x, np.empty(shape)), summed(x, shape), strict=True)


def test_numbers_and_lists_take_the_type_of_the_array():
    assert_array_equal(dt.subtract(1, f32([0.5])), f32([0.5]), strict=True)
    assert_array_equal(dt.add(np.uint8([255]), [1]), np.uint8([0]), strict=True)
    assert_array_equal(dt.add([1], 0.5), np.array([1.5]), strict=True)
    assert_array_equal(dt.exp([0]), np.array([1.0]), strict=True)
    with pytest.raises(ValueError, match="b has a value that uint8 cannot hold"):
        dt.add(np.uint8([1]), 256)


def test_numbers_and_lists_alone_agree_on_a_type():
    assert_array_equal(dt.add([True], [2]), np.array([3]), strict=True)
    assert_array_equal(dt.add([2**63], 1), np.uint64([2**63 + 1]), strict=True)
    assert_array_equal(dt.logical_and([1, 0], [True]), np.array([True, False]), strict=True)
    assert_array_equal(dt.logical_not([]), np.zeros(0, bool), strict=True)


def test_numbers_and_lists_alone_take_the_type_of_out():
    assert dt.divide([1], 2, out=f32([0])).tolist() == [0.5]
    assert dt.sqrt([4], out=f32([0])).tolist() == [2]
    assert dt.negative([4], out=np.int8([0])).tolist() == [-4]
    assert dt.less([2], 3, out=np.array([False])).tolist() == [True]
    assert dt.scatter([1, 2], [0], [5], out=f32([0, 0])).tolist() == [5, 2]
    with pytest.raises(TypeError, match="out is int8"):
        dt.sqrt([4], out=np.int8([0]))


def test_integers_beyond_int64_are_taken_if_they_fit():
    assert dt.multiply(f32([1]), 2**70).tolist() == [2**70]
    assert dt.bitwise_or(np.uint64([0, 0]), [2**64 - 1, 1]).tolist() == [2**64 - 1, 1]
    for array, value in [(np.int64([1]), 2**70), (np.uint64([1]), [-1, 2**63])]:
        with pytest.raises(ValueError, match=f"b has a value that {array.dtype} cannot hold"):
            dt.add(array, value)


@pytest.mark.parametrize("function", [dt.add, dt.power, dt.less])
def test_nothing_is_promoted(function):
    with pytest.raises(TypeError, match="float32 and float64, but must be of one type"):
        function(f32([1]), np.ones(1))
    with pytest.raises(TypeError, match="int32 and float64, but must be of one type"):
        function(np.int32([1]), 0.5)


def test_integer_division_rounds_toward_zero_or_is_refused():
    x = np.int32([-7, 7, -(2**31)])
    assert_array_equal(dt.divide(x, 2), np.int32([-3, 3, -(2**30)]), strict=True)
    for divisor, message in [([1, 1, 0], "element 2 of the divisor is 0"), (-1, "overflows int32")]:
        with pytest.raises(ValueError, match=message):
            dt.divide(x, divisor, out=x)
    assert x.tolist() == [-7, 7, -(2**31)]


def test_one_against_zero_gives_zero():
    assert dt.add(np.ones(0), np.ones(1)).shape == (0,)
    with pytest.raises(ValueError, match="do not broadcast"):
        dt.add(np.ones(0), np.ones(2))


def test_a_sum_over_nothing_is_zero():
    a_grad, b_grad = dt.add_grad(np.ones((0, 3)), np.ones((0, 3)), np.ones(3))
    assert (a_grad.shape, b_grad.tolist()) == ((0, 3), [0, 0, 0])


def test_each_gradient_has_its_operands_shape():
    a_grad, b_grad = dt.add_grad(np.ones((2, 3)), np.ones((2, 1)), np.ones(3))
    assert (a_grad.tolist(), b_grad.tolist()) == ([[3], [3]], [2, 2, 2])
    with pytest.raises(ValueError, match=r"grad has shape \[3, 2\], but"):
        dt.add_grad(np.ones((3, 2)), np.ones((2, 1)), np.ones(3))


def test_a_long_sum_does_not_stall():
    ones = np.ones((20_000_000, 3), np.float32)
    assert dt.add_grad(ones, ones, f32([0, 0, 0]))[1].tolist() == [20_000_000] * 3


@pytest.mark.parametrize("shape", [(), (257,), (40, 1), (30, 1, 1), (30, 1, 257), (40, 257)])
def test_gradients_are_the_same_on_any_threads(shape):
    rng = np.random.default_rng(0)
    grad, a, b = (rng.standard_normal(s) for s in [(30, 40, 257), (30, 40, 257), shape])
    results = set()
    for threads in (1, 2, 8):
        dt.set_num_threads(threads)
        gradients = (*dt.add_grad(grad, a, b), *dt.multiply_grad(grad, a, b))
        results.add(b"".join(gradient.tobytes() for gradient in gradients))
    assert len(results) == 1
    assert_allclose(gradients[3], summed(grad * a, shape), atol=1e-9)


def test_a_gradient_may_have_stride_zero():
    grad = np.broadcast_to(f32(2), (2, 3))
    assert (
        dt.multiply_grad(grad, np.ones((2, 3), np.float32), f32([1, 2, 3]))[1].tolist() == [4] * 3
    )


def test_out_may_overlap_an_input():
    a = f32([1, 2, 3, 4])
    dt.add(a[1:], a[:-1], out=a[1:])
    assert a.tolist() == [1, 3, 5, 7]
    a = f32([[0, 1], [2, 3]])
    assert dt.add(a, a.T, out=a).tolist() == [[0, 3], [3, 6]]
    assert dt.subtract(a, a[0], out=a).tolist() == [[0, 0], [3, 3]]
    x = np.linspace(-3, 3, 5000, dtype=np.float32)
    expected = dt.tanh(x)
    assert_array_equal(dt.tanh(x, out=x), expected)


@pytest.mark.parametrize(
    ("out", "error"),
    [
        (np.lib.stride_tricks.as_strided(f32([0]), (3,), (0,)), ValueError),
        (np.zeros((1, 3), np.float32), ValueError),
        (np.zeros(3), TypeError),
    ],
)
def test_a_wrong_out_is_refused_and_left_alone(out, error):
    with pytest.raises(error, match="out "):
        dt.add(f32([1, 2, 3]), 1, out=out)
    assert not out.any()


def test_sigmoid_does_not_flatten_too_soon():
    assert_allclose(dt.sigmoid(f32([-18, -18.25, -80])), [1.523e-8, 1.186e-8, 1.805e-35], 1e-3)
    x = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    y = dt.sigmoid(x[~np.isnan(x)])
    assert (y.min(), y.max()) == (0, 1)


@pytest.mark.parametrize(
    ("function", "limits"), [(dt.sigmoid, [1, 0]), (dt.tanh, [1, -1]), (dt.exp, [np.inf, 0])]
)
def test_nan_and_infinities_survive_in_the_body_and_the_tail(function, limits):
    for copies in (1, 5, 45):
        x = f32([np.nan, np.inf, -np.inf] * copies)
        assert_array_equal(function(x), [np.nan, *limits] * copies)


@pytest.mark.huge
def test_sigmoid_of_every_float32_is_from_zero_to_one():
    low_bits = np.arange(2**24, dtype=np.uint32)
    for high_bits in range(256):
        x = (low_bits | np.uint32(high_bits << 24)).view(np.float32)
        y = dt.sigmoid(x)
        assert ((y >= 0) & (y <= 1) | np.isnan(x)).all()


@pytest.mark.huge
def test_more_elements_than_32_bits_can_count():
    x = np.zeros((2**28 + 1, 8), np.uint8)
    dt.add(x, np.arange(8, dtype=np.uint8), out=x)
    assert x[0].tolist() == x[-1].tolist() == list(range(8))


def test_results_too_large_for_the_cache_are_whole():
    a = np.arange(1501 * 1499, dtype=np.int64).reshape(1501, 1499)
    row, grad = a[1], a[::-1].copy()
    assert (dt.subtract(a, row) == a - row).all()
    for b, b_grad in [(row, (grad * a).sum(axis=0)), (grad, grad * a)]:
        actual = dt.multiply_grad(grad, a, b)
        assert (actual[0] == grad * b).all()
        assert (actual[1] == b_grad).all()
