"""Splitting keys among shards and gathering by key, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from layouts import LAYOUTS

import demitasse as dt

KEY_TYPES = st.sampled_from(["i4", "i8"])
VALUE_TYPES = st.sampled_from(["?", "i1", "u2", "f2", "f4", "u8", "f8"])
ROW_SHAPES = array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=4)
SHARDS = st.integers(1, 9) | st.sampled_from([256, 257])
ANY_LAYOUT = st.sampled_from([np.asarray, *LAYOUTS])


@st.composite
def keys_and_values(draw, max_dims=1):
    shape = draw(array_shapes(max_dims=max_dims, min_side=0, max_side=12))
    values = draw(arrays(VALUE_TYPES, shape + draw(ROW_SHAPES)))
    return draw(arrays(KEY_TYPES, shape)), values


def assert_same(actual, expected):
    """Compares lists of arrays by type, shape and bits."""
    assert [(a.dtype, a.shape) for a in actual] == [(e.dtype, e.shape) for e in expected]
    assert all(a.tobytes() == e.tobytes() for a, e in zip(actual, expected, strict=True))


@given(keys_and_values(max_dims=2), SHARDS, st.booleans(), ANY_LAYOUT)
def test_partition_is_a_mask_for_each_shard(inputs, shards, pack, layout):
    keys, values = inputs
    parts = dt.partition(layout(keys), layout(values), shards=shards, pack=pack)
    assert len(parts) == shards
    for shard, part in enumerate(parts):
        mask = keys % shards == shard
        assert_same(part, [keys[mask] // shards if pack else keys[mask], values[mask]])


@given(keys_and_values(), SHARDS, KEY_TYPES, ANY_LAYOUT, st.data())
def test_lengths_partition_counts_each_bag(inputs, shards, dtype, layout, data):
    keys, values = inputs
    cuts = sorted(data.draw(st.lists(st.integers(0, len(keys)), max_size=5)))
    bags = np.split(keys, cuts)
    lengths = np.array([len(bag) for bag in bags], dtype)
    parts = dt.lengths_partition(layout(lengths), layout(keys), layout(values), shards=shards)
    assert len(parts) == shards
    for shard, part in enumerate(parts):
        counts = np.array([np.sum(bag % shards == shard) for bag in bags], "i4")
        mask = keys % shards == shard
        assert_same(part, [counts, keys[mask], values[mask]])


@given(keys_and_values(), SHARDS, ANY_LAYOUT)
def test_gather_by_key_and_its_gradient_undo_each_other(inputs, shards, layout):
    keys, values = inputs
    parts = [values[keys % shards == shard] for shard in range(shards)]
    assert_same([dt.gather_by_key(layout(keys), [layout(part) for part in parts])], [values])
    assert_same(dt.gather_by_key_grad(layout(keys), layout(values), shards=shards), parts)


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize("shards", [1, 8, 13, 300])
def test_many_keys_keep_their_order_on_any_number_of_threads(threads, shards):
    dt.set_num_threads(threads)
    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.01, 2000) - 1
    keys = rng.integers(-(2**63), 2**63, lengths.sum())
    rows = rng.standard_normal((len(keys), 3), "f4")
    parts = dt.lengths_partition(lengths, keys, rows, shards=shards, pack=True)
    order = np.argsort(keys % shards, kind="stable")
    cells = keys % shards * len(lengths) + np.repeat(np.arange(len(lengths)), lengths)
    counts = np.bincount(cells, minlength=shards * len(lengths)).astype("i4")
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    assert_same(columns, [counts, keys[order] // shards, rows[order]])
    assert_same([dt.gather_by_key(keys, [part[2] for part in parts])], [rows])


def test_the_shards_lie_end_to_end_in_one_array():
    (even,), (odd,) = dt.partition([1, 2, 3, 4], shards=2)
    assert even.base is odd.base
    assert even.base.tolist() == [2, 4, 1, 3]


def test_extreme_keys_follow_python_arithmetic():
    keys = [-1, -(2**63), 2**63 - 1]
    parts = dt.partition(keys, shards=13, pack=True)
    assert [parts[shard][0].tolist() for shard in (12, 5, 7)] == [[key // 13] for key in keys]


def test_a_list_takes_the_type_of_a_part_that_is_an_array():
    assert_same([dt.gather_by_key([0, 1], [[1], np.float32([2])])], [np.float32([1, 2])])


def test_an_empty_list_takes_the_type_of_the_other_parts():
    assert_same([dt.gather_by_key([1], [[], [5]])], [np.array([5])])


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    ("lengths", "keys", "message"),
    [
        ([2, -2], [], r"lengths\[1\] is -2"),
        ([], [0, 0], "add up to 0, but there are 2 keys"),
        ([3], [0, 0], "add up to 3, but there are 2 keys"),
        (np.array([2**31 - 1, 2**31 - 1, 2], "i4"), [], "add up to 4294967296"),
        ([2**32], [], "must fit in int32"),
    ],
)
def test_bad_lengths_are_refused(lengths, keys, message, shards):
    with pytest.raises(ValueError, match=message):
        dt.lengths_partition(lengths, keys, shards=shards)
    with pytest.raises(ValueError, match=message):
        dt.embedding_bag([[1.0]], keys, lengths)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dt.partition([0, 1], [1, 2, 3], shards=2), ValueError, "extra 0 has shape"),
        (lambda: dt.partition([0, 1], 1, shards=2), ValueError, "extra 0 has shape"),
        (lambda: dt.partition(0, shards=2), ValueError, "must have an axis"),
        (lambda: dt.partition([0.5], shards=2), TypeError, "keys is float64"),
        (lambda: dt.partition([0], shards=0), ValueError, "shards is 0"),
        (lambda: dt.partition([0], shards=-1), ValueError, "shards is -1"),
        (lambda: dt.partition([0], shards=2**40), ValueError, "must be from 1 to"),
        (lambda: dt.partition([0], shards=2.0), TypeError, "must be an integer"),
        (lambda: dt.lengths_partition([1], [[0]], shards=2), ValueError, "must have rank 1"),
        (lambda: dt.lengths_partition([1.0], [0], shards=2), TypeError, "lengths is float64"),
        (lambda: dt.gather_by_key([0, 0], [[1], [2]]), ValueError, "its shard has 2 keys"),
        (lambda: dt.gather_by_key([0], [[1], [2]]), ValueError, "2 rows in all"),
        (lambda: dt.gather_by_key([0, 1], [[1], [2.0]]), TypeError, "part 1 is float64"),
        (lambda: dt.gather_by_key([0, 1], [[1], [[2]]]), ValueError, "rows of shape"),
        (lambda: dt.gather_by_key([0], [1]), ValueError, "must have an axis"),
        (lambda: dt.gather_by_key([], []), ValueError, "parts is empty"),
        (lambda: dt.gather_by_key([], 3), TypeError, "a sequence of arrays"),
        (lambda: dt.gather_by_key_grad([0], [1, 2], shards=2), ValueError, "grad has shape"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
