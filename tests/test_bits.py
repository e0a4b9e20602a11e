"""The bit-plane routines, against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from demitasse import bits

WINDOWS = [
    {"stride": (1, 1), "padding": (0, 0, 0, 0), "dilation": (1, 1)},
    {"stride": (2, 1), "padding": (1, 0, 2, 3), "dilation": (1, 2)},
]


def pack(flags):
    return np.packbits(flags, axis=-1, bitorder="little")


def signs(packed):
    return 2.0 * np.unpackbits(packed, axis=-1, bitorder="little") - 1


def windows(x, kernel, stride, padding, dilation, fill=0):
    """[N, OH, OW, KH, KW, C]."""
    x = np.pad(x, [(0, 0), padding[::2], padding[1::2], (0, 0)], constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    every = np.moveaxis(sliding_window_view(x, spans, axis=(1, 2)), 3, -1)
    return every[:, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def convolve(x, w, **window):
    return np.tensordot(windows(x, w.shape[1:3], **window), w, ([3, 4, 5], [1, 2, 3]))


@pytest.fixture(params=[1, 8, 13])
def layer(request):
    rng = np.random.default_rng(0)
    x = rng.integers(-2, 8, (2, 5, 6, request.param)).astype("f4") / 2
    return x, rng.standard_normal((4, 3, 2, request.param), "f4"), rng.standard_normal(4, "f4")


def test_quantizers_pack_from_the_lowest_bit(layer):
    x, w, _ = layer
    levels = np.digitize(x, [0, 1.5, 3])
    assert_array_equal(bits.quantize_uniform(x, 0, 1.5), [pack(levels & 1), pack(levels >> 1)])
    assert_array_equal(bits.quantize_sign(w), pack(w > 0), strict=True)


def test_filter_norms(layer):
    _, w, _ = layer
    assert_array_equal(bits.sign_sums(pack(w > 0)), signs(pack(w > 0)).sum((1, 2, 3)))
    assert_allclose(bits.mean_magnitudes(w), abs(w).mean((1, 2, 3), "f8"), rtol=1e-7)


@pytest.mark.parametrize("window", WINDOWS)
def test_packed_routines(layer, window):
    x, w, bias = pack(layer[0] > 1), pack(layer[1] > 0), layer[2]
    rows = windows(x, (3, 2), **window)
    assert_array_equal(bits.im2col(x, (3, 2), **window), rows.reshape(*rows.shape[:3], -1))
    assert_array_equal(bits.pad(x, (1, 2)), np.pad(x, [(0, 0), (1, 1), (2, 2), (0, 0)]))
    expected = convolve(signs(x), signs(w), fill=-1, **window).astype("f4") + bias
    assert_array_equal(bits.binary_conv(x, w, bias, **window), expected, strict=True)


@pytest.mark.parametrize("window", WINDOWS)
def test_the_steps_make_a_convolution_of_levels_with_signs(layer, window):
    x, w, bias = layer
    expected = convolve(np.digitize(x, [0.5, 1.5, 2.5]), np.sign(w), **window).astype("f4") + bias
    assert_array_equal(bits.conv(x, w, bias, **window), expected, strict=True)

    filters = bits.quantize_sign(w)
    planes = [bits.binary_conv(plane, filters, **window) for plane in bits.quantize_uniform(x)]
    assert_array_equal(bits.unify(*planes, bits.sign_sums(filters), bias), expected, strict=True)


def test_groups_are_separate_convolutions(layer):
    x, w, _ = layer
    apart = np.concatenate([bits.conv(x, w[:2]), bits.conv(3 - x, w[2:])], -1)
    assert_array_equal(bits.conv(np.concatenate([x, 3 - x], -1), w, groups=2), apart)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stride": 0}, ValueError, "cannot hold a 0"),
        ({"stride": 1.5}, TypeError, "stride is of type float"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": 2**70}, ValueError, "padding is"),
        ({"padding": 2**40}, MemoryError, "too large"),
        ({"padding": (1, 2, 3)}, ValueError, "padding has length 3"),
        ({"groups": 3}, ValueError, "divide the 2 filters"),
        ({"bias": [1.0]}, ValueError, "there are 2 filters"),
        ({"bias": np.ones(2, "i4")}, TypeError, "bias is int32"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        bits.conv(np.ones((1, 2, 2, 3)), np.ones((2, 1, 1, 3)), **options)
