"""`QConv` against a convolution in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS
from numpy.lib.stride_tricks import sliding_window_view

import demitasse as dt


def sums(
    x, weights, stride=(1, 1), padding=(0,) * 4, dilation=(1, 1), groups=1, offset=0.5, step=1
):
    """The convolution of levels with signs, in integers."""
    offset, step = np.float32(offset), np.float32(step)
    levels = np.select([x < offset, x < offset + step, x < offset + 2 * step], [0, 1, 2], 3)
    top, left, bottom, right = padding
    levels = np.pad(levels, [(0, 0), (top, bottom), (left, right), (0, 0)])
    reach = [(size - 1) * gap + 1 for size, gap in zip(weights.shape[1:3], dilation, strict=True)]
    windows = sliding_window_view(levels, reach, axis=(1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    signs = np.where(weights > 0, 1, -1)
    parts = zip(np.split(windows, groups, axis=3), np.split(signs, groups), strict=True)
    return np.concatenate([np.einsum("nhwcij,fijc->nhwf", *part) for part in parts], axis=3)


def operands(x_shape=(2, 5, 6, 7), weights_shape=(4, 3, 2, 7), seed=0):
    """Quarters, so that many values lie on a threshold and some weights are 0."""
    rng = np.random.default_rng(seed)
    x, weights = rng.integers(-4, 16, x_shape), rng.integers(-4, 6, weights_shape)
    bias = rng.standard_normal(weights_shape[0])
    return np.float32(x / 4), np.float32(weights / 4), np.float32(bias)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, np.float32(expected), strict=True)


@st.composite
def layers(draw):
    def sizes(count, low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(count))

    kernel, dilation, padding = sizes(2, 1, 4), sizes(2, 1, 3), sizes(4, 0, 3)
    groups, channels, filters = *sizes(1, 1, 3), *sizes(2, 1, 70)
    image = [
        max(1, (kernel[axis] - 1) * dilation[axis] + 1 - sum(padding[axis::2])) + spare
        for axis, spare in enumerate(sizes(2, 0, 6))
    ]
    x_shape = (*sizes(1, 1, 3), *image, groups * channels)
    arrays = operands(x_shape, (groups * filters, *kernel, channels), *sizes(1, 0, 1000))
    offset, step = draw(st.sampled_from([(0.5, 1.0), (-0.25, 0.75), (0.1, 0.3)]))
    geometry = {"stride": sizes(2, 1, 3), "padding": padding, "dilation": dilation}
    return arrays, {**geometry, "groups": groups, "offset": offset, "step": step}


@settings(max_examples=150)
@given(layers(), st.integers(1, 3))
def test_equals_the_definition(layer, threads):
    (x, weights, bias), options = layer
    dt.set_num_threads(threads)
    expected = np.float32(sums(x, weights, **options))
    assert_same(dt.QConv(weights, **options)(x), expected)
    assert_same(dt.QConv(weights, bias, **options)(x), expected + bias)


def test_special_values():
    below = np.nextafter(np.float32(0.5), np.float32(0))
    x = np.float32([-np.inf, below, 0.5, 1.5, 2.5, np.inf, np.nan]).reshape(1, 1, -1, 1)
    weights = np.float32([1e-45, np.inf, 0.0, -0.0, np.nan]).reshape(-1, 1, 1, 1)
    assert_same(dt.QConv(weights)(x)[0, 0], np.outer([0, 0, 1, 2, 3, 3, 3], [1, 1, -1, -1, -1]))


def test_a_sum_beyond_sixteen_bits():
    weights = np.ones((2, 3, 3, 4000), np.float32) * np.float32([1, -1]).reshape(2, 1, 1, 1)
    assert_same(dt.QConv(weights)(np.full((1, 3, 3, 4000), 3.0)), [[[[108_000, -108_000]]]])


def test_l1_scale_multiplies_by_the_mean_magnitude():
    x, weights, bias = operands()
    expected = sums(x, weights) * np.abs(weights).mean(axis=(1, 2, 3), dtype=np.float64) + bias
    np.testing.assert_allclose(dt.QConv(weights, bias, l1_scale=True)(x), expected, 1e-6, 1e-5)


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ({"stride": 2}, {"stride": (2, 2)}),
        ({"stride": np.array([1, 2])}, {"stride": (1, 2)}),
        ({"dilation": np.int32(2)}, {"dilation": (2, 2)}),
        ({"padding": 1}, {"padding": (1, 1, 1, 1)}),
        ({"padding": [2, 1]}, {"padding": (2, 1, 2, 1)}),
    ],
    ids=str,
)
def test_short_forms_of_the_geometry(short, full):
    x, weights, _ = operands()
    assert_same(dt.QConv(weights, **short)(x), sums(x, weights, **full))


@pytest.mark.parametrize("layout", [*LAYOUTS, np.float64, np.ndarray.tolist])
def test_any_layout(layout):
    x, weights, bias = operands()
    y = dt.QConv(layout(weights), layout(bias))(layout(x))
    assert_same(y, np.float32(sums(x, weights)) + bias)
    assert y.flags.writeable


def test_later_changes_to_the_weights_have_no_effect():
    x, weights, bias = operands()
    conv, expected = dt.QConv(weights, bias), np.float32(sums(x, weights)) + bias
    weights[...], bias[...] = -weights, 0
    assert_same(conv(x), expected)


def test_an_empty_batch_or_no_filters_give_an_empty_result():
    x, weights, _ = operands()
    assert dt.QConv(weights)(x[:0]).shape == (0, 3, 5, 4)
    assert dt.QConv(weights[:0])(x).shape == (2, 3, 5, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": np.ones((4, 3, 7))}, ValueError, "weights"),
        ({"weights": np.ones((4, 3, 2, 7), np.int8)}, TypeError, "int8"),
        ({"bias": np.ones(3)}, ValueError, "bias"),
        ({"stride": 0}, ValueError, "stride"),
        ({"stride": (1, 2, 1, 2)}, ValueError, "stride has length 4"),
        ({"stride": 1.5}, TypeError, "stride is of type float"),
        ({"dilation": (1, 0)}, ValueError, "dilation"),
        ({"padding": (0, -1)}, ValueError, r"padding\[1\] is -1, but must not be negative"),
        ({"padding": 1 << 70}, ValueError, "too large"),
        ({"padding": "same"}, TypeError, "padding is of type str"),
        ({"groups": 0}, ValueError, "group"),
        ({"groups": 3}, ValueError, "group"),
    ],
)
def test_a_bad_argument_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        dt.QConv(**{"weights": operands()[1], **options})


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.ones((5, 6, 7)), ValueError, r"\[5, 6, 7\]"),
        (np.ones((1, 5, 6, 5)), ValueError, "channels"),
        (np.ones((1, 2, 6, 7)), ValueError, "window|kernel"),
        (np.ones((1, 5, 6, 7), np.uint8), TypeError, "uint8"),
    ],
)
def test_a_bad_input_is_refused(x, error, message):
    with pytest.raises(error, match=message):
        dt.QConv(operands()[1])(x)


@pytest.mark.parametrize("padding", [1 << 24, 1 << 40, (1 << 63) - 1, (1 << 64) - 1])
def test_a_result_too_large_is_refused(padding):
    x, weights, _ = operands()
    with pytest.raises((ValueError, MemoryError)):
        dt.QConv(weights, padding=padding)(x)
