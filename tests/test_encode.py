"""`encode`, against an exhaustive search and against the known limits of quantization."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demitasse as dt


def squared_error(weights, bits):
    return np.square(dt.decode(*dt.encode(weights, bits)) - weights.astype(float)).sum()


def least_error(weights, count):
    """Try every start for every cluster."""
    values = np.sort(weights).astype(float)
    sums, squares = np.r_[0, values.cumsum()], np.r_[0, np.square(values).cumsum()]
    start, end = np.ogrid[: len(sums), : len(sums)]
    spread = (sums[end] - sums[start]) ** 2 / np.maximum(end - start, 1)
    costs = np.where(start <= end, squares[end] - squares[start] - spread, np.inf)
    least = costs[0]
    for _ in range(count - 1):
        least = (least[:, None] + costs).min(axis=0)
    return least[-1]


@pytest.mark.parametrize("bits", [1, 3, 5])
@pytest.mark.parametrize("draw", ["standard_normal", "standard_cauchy", "random", "lognormal"])
def test_the_error_is_very_near_the_least(draw, bits):
    weights = np.float32(getattr(np.random.default_rng(bits), draw)(size=1500))
    assert squared_error(weights, bits) <= 1.005 * least_error(weights, 2**bits)


@given(st.lists(st.integers(-12, 12), min_size=1, max_size=40), st.integers(1, 4))
def test_ties_do_not_spoil_the_optimum(values, bits):
    weights = np.float32(values)
    assert squared_error(weights, bits) <= least_error(weights, 2**bits) + 1e-6


@pytest.mark.parametrize("bits", [8, 11])
def test_a_large_codebook_reaches_the_limit_for_a_normal_distribution(bits):
    weights = np.random.default_rng(0).standard_normal(200_000, np.float32)
    assert squared_error(weights, bits) / weights.size < np.sqrt(3) * np.pi / 2 / 4**bits


@pytest.mark.parametrize("bits", [1, 2, 7, 8, 9, 16])
def test_few_distinct_values_come_back_exactly(bits):
    neighbours = np.arange(0x3F800000, 0x3F800000 + 2**bits, dtype=np.uint32).view(np.float32)
    neighbours[0] = -np.finfo(np.float32).max
    weights = np.random.default_rng(0).permutation(np.tile(neighbours, 2)).reshape(2, -1)
    codebook, codes = dt.encode(weights, bits)
    np.testing.assert_array_equal(codebook, neighbours, strict=True)
    assert codes.dtype == (np.uint8 if bits <= 8 else np.uint16)
    np.testing.assert_array_equal(codebook[codes], weights, strict=True)


def test_both_zeros_share_an_entry():
    assert dt.encode([0.0, -0.0, 1.0], 1)[1].tolist() == [0, 0, 1]


def test_no_weights_need_no_entries():
    codebook, codes = dt.encode(np.zeros((0, 3), np.float32), 4)
    assert (codebook.shape, codes.shape) == ((0,), (0, 3))


@pytest.mark.parametrize(
    ("weights", "bits", "message"),
    [
        ([1.0, np.nan], 4, r"weights\[1\] is NaN, but must be finite"),
        ([-np.inf], 4, r"weights\[0\] is -inf"),
        ([1.0], 0, "bits is 0, but must be from 1 to 16"),
        ([1.0], 17, "bits is 17"),
        ([1.0], -1, "bits is -1"),
    ],
)
def test_refusals(weights, bits, message):
    with pytest.raises(ValueError, match=message):
        dt.encode(weights, bits)
