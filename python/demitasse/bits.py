"""A convolution of 2-bit activations with 1-bit weights, one bit-plane step at a time.

These are plain loops on one thread. Use them to look inside a low-bit layer or to check another
implementation; `demitasse.QConv` gives the results of `conv` much faster.

Images are [N, H, W, C] and filters [F, KH, KW, C]. A *packed* array is uint8, with a bit for each
channel, as from `numpy.packbits(..., axis=-1, bitorder="little")`.

A kernel, a stride or a dilation is one number, or (down, across). Padding is one number,
(top and bottom, left and right), or (top, left, bottom, right).
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demitasse import _native

__all__ = [
    "binary_conv",
    "conv",
    "im2col",
    "mean_magnitudes",
    "pad",
    "quantize_sign",
    "quantize_uniform",
    "sign_sums",
    "unify",
]

_Sizes = int | Sequence[int]


def quantize_uniform(
    x: ArrayLike, offset: float = 0.5, step: float = 1.0
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Quantize `x`, of rank 2 or more, to levels 0 to 3, and pack their low and high bits.

    The thresholds are `offset`, `offset + step` and `offset + 2 * step`. A value's level is the
    position of the first one that it is below, or else 3, as for NaN.
    """
    return _native._bits_quantize_uniform(x, offset, step)


def quantize_sign(weights: ArrayLike) -> NDArray[np.uint8]:
    """Pack a bit that is set where `weights`, of rank 2 or more, are above 0."""
    return _native._bits_quantize_sign(weights)


def sign_sums(filters: ArrayLike) -> NDArray[np.float32]:
    """For each packed filter, sum its bits read as -1 and +1, spare ones included."""
    return _native._bits_sign_sums(filters)


def mean_magnitudes(weights: ArrayLike) -> NDArray[np.float32]:
    """For each filter, return its L1 norm divided by its size."""
    return _native._bits_mean_magnitudes(weights)


def pad(x: ArrayLike, padding: _Sizes) -> NDArray[np.uint8]:
    """Surround each packed image with zero bytes."""
    return _native._bits_pad(x, padding)


def im2col(
    x: ArrayLike, kernel: _Sizes, stride: _Sizes = 1, padding: _Sizes = 0, *, dilation: _Sizes = 1
) -> NDArray[np.uint8]:
    """Lay out each window of a packed image as a row, by kernel row, kernel column and byte.

    The result is [N, OH, OW, KH * KW * bytes], with zero bytes for padding.
    """
    return _native._bits_im2col(x, kernel, (stride, padding, dilation))


def binary_conv(
    x: ArrayLike,
    filters: ArrayLike,
    bias: ArrayLike | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    *,
    dilation: _Sizes = 1,
) -> NDArray[np.float32]:
    """Convolve a packed image with packed filters, reading each bit as -1 or +1, and add `bias`.

    Padding is zero bytes, so it stands for -1, and each spare bit adds 1.
    """
    return _native._bits_binary_conv(x, filters, bias, (stride, padding, dilation))


def unify(
    low: ArrayLike, high: ArrayLike, sign_sums: ArrayLike, bias: ArrayLike | None = None
) -> NDArray[np.float32]:
    """Turn the `binary_conv` of each plane, made without a bias, into that of the levels.

    The result is `1.5 * sign_sums + 0.5 * low + high + bias`. Spare bits and padding cancel.
    """
    return _native._bits_unify(low, high, sign_sums, bias)


def conv(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    *,
    dilation: _Sizes = 1,
    groups: int = 1,
) -> NDArray[np.float32]:
    """Convolve the levels of `x` with the signs of `weights`, and add `bias`.

    Levels are those of `quantize_uniform` by default, and padding is level 0. `weights` is
    [F, KH, KW, C / groups], and the result [N, OH, OW, F].
    """
    return _native._bits_conv(x, weights, bias, (stride, padding, dilation), groups)
