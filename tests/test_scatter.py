"""The scatters and their gradients, against NumPy."""

import os
import signal
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from layouts import LAYOUTS
from numpy.testing import assert_array_equal

import demitasse as dt

NUMBERS = ["f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
INDEX_TYPES = st.sampled_from(["i1", "i2", "i4", "i8"])
SHAPES = array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=5)


def same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_array_equal(actual, expected)


def noise(shape, dtype="f4", seed=0):
    values = np.random.default_rng(seed).normal(0, 100, shape)
    return np.asarray(values if np.dtype(dtype).kind == "f" else np.int64(values)).astype(dtype)


def laid_out(data, *arrays):
    layouts = st.sampled_from([np.asarray, *LAYOUTS])
    return [data.draw(layouts)(array) if array.ndim else array for array in arrays]


def coordinates(data, outer, sizes):
    """Tuples of valid coordinates, of which there are none if an indexed axis is empty."""
    outer = (0, *outer) if 0 in sizes else outer
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    bounds = np.maximum(np.array(sizes, int), 1)
    return random.integers(-bounds, bounds, (*outer, len(sizes))).astype(data.draw(INDEX_TYPES))


def scatter_reference(x, index, updates, overwrite):
    y = x.copy()
    if overwrite:
        for row, update in zip(index, updates, strict=True):
            y[row] = update
    else:
        y[index] = 0
        np.add.at(y, index, updates)
    return y


@given(st.data(), SHAPES, st.integers(0, 9), st.booleans())
def test_scatter_matches_numpy(data, shape, count, overwrite):
    dtype = data.draw(st.sampled_from(NUMBERS + ["?", "f2"] * overwrite))
    index = coordinates(data, (count,), shape[:1]).ravel()
    x, updates = noise(shape, dtype), noise((len(index), *shape[1:]), dtype, 1)
    expected = scatter_reference(x, index, updates, overwrite)
    given_index = data.draw(st.sampled_from([index, index[:, None]]))
    same(dt.scatter(*laid_out(data, x, given_index, updates), overwrite), expected)

    dx, dupdates = dt.scatter_grad(*laid_out(data, given_index, x))
    same(dx, scatter_reference(x, index, np.zeros_like(updates), True))
    same(dupdates, x[index])

    assert dt.scatter(x, index, updates, overwrite, out=x) is x
    same(x, expected)


@given(st.data(), SHAPES, array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=4))
def test_scatter_nd_add_matches_numpy(data, shape, outer):
    dtype, depth = data.draw(st.sampled_from(NUMBERS)), data.draw(st.integers(0, len(shape)))
    index = coordinates(data, outer, shape[:depth])
    x, updates = noise(shape, dtype), noise(index.shape[:-1] + shape[depth:], dtype, 1)
    expected, gathered = x.copy(), np.empty_like(updates)
    for at in np.ndindex(index.shape[:-1]):
        expected[(*index[at], ...)] += updates[(*at, ...)]
        gathered[at] = x[tuple(index[at])]
    same(dt.scatter_nd_add(*laid_out(data, x, index, updates)), expected)

    dx, dupdates = dt.scatter_nd_add_grad(*laid_out(data, index, x))
    same(dx, x)
    same(dupdates, gathered)
    assert not np.shares_memory(dx, x)

    dt.scatter_nd_add(x, index, updates, out=x)
    same(x, expected)


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_no_update_is_lost(threads):
    dt.set_num_threads(threads)
    y = dt.scatter_nd_add([0], np.zeros((10**6, 1), int), np.ones(10**6, "f4"))
    same(y, np.array([10**6], "f4"))


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_the_last_update_wins_whole(threads):
    dt.set_num_threads(threads)
    assert dt.scatter(np.zeros(2), [1, 1], [5, 7]).tolist() == [0, 7]
    numbers = np.arange(200_000)
    updates = np.repeat(numbers.astype("f4")[:, None], 64, axis=1)
    same(dt.scatter(np.zeros((1000, 64), "f4"), numbers % 1000, updates), updates[-1000:])


@pytest.mark.parametrize("width", [1, 3, 16, 40])
@pytest.mark.parametrize("first", [0, -300])
def test_sums_are_taken_in_order_on_any_number_of_threads(width, first):
    index = np.random.default_rng(0).integers(first, 300, 20_000)
    x, updates, before = noise((300, width)), noise((len(index), width), seed=1), index.copy()
    added, replaced = x.copy(), scatter_reference(x, index, updates, False)
    np.add.at(added, index, updates)
    for threads in [1, 2, 8]:
        dt.set_num_threads(threads)
        same(dt.scatter_nd_add(x, index[:, None], updates), added)
        same(dt.scatter(x, index, updates, overwrite=False), replaced)
    same(index, before)


def test_zero_then_add_clears_once():
    assert dt.scatter([9, 9], [0, 0], [1, 2], overwrite=False).tolist() == [3, 9]
    assert dt.scatter([[np.nan] * 2], [0], [[1, 2]], overwrite=False).tolist() == [[1, 2]]


def test_python_numbers_take_the_type_of_the_other_operand():
    same(dt.scatter_nd_add([1], [[-1]], [1]), np.array([2]))
    same(dt.scatter([0, 0], 1, 0.5), np.array([0, 0.5]))
    same(dt.scatter(np.zeros(2, "u1"), [], []), np.zeros(2, "u1"))
    assert dt.scatter_nd_add(np.zeros((2, 3)), [[1, 2]], [5]).tolist() == [[0, 0, 0], [0, 0, 5]]


@pytest.mark.parametrize("dtype", ["i2", "i4", "u1", "u8"])
def test_narrow_indices_stay_in_step(dtype):
    updates = np.append(np.zeros(8192), 100)
    assert dt.scatter_nd_add([0], np.zeros((8193, 1), dtype), updates).tolist() == [100]


def test_gradients_have_the_shapes_of_their_operands():
    assert [each.tolist() for each in dt.scatter_grad([1], [3, 4])] == [[3, 0], [4]]
    assert [each.tolist() for each in dt.scatter_nd_add_grad([[1]], [3, 4])] == [[3, 4], [4]]
    same(dt.scatter_grad([1], np.broadcast_to(2.0, (3, 2)))[1], np.full((1, 2), 2.0))


@pytest.mark.parametrize("bad", [3, -4, -(2**63), 2**63 - 1, 2**64 - 1])
def test_an_index_out_of_range_changes_nothing(bad):
    x, other = np.zeros(3), np.full(3, 7.0)
    index = np.array([0, bad], "u8" if bad >= 2**63 else "i8")
    message = rf"index\[1\] is {bad}, but axis 0 has size 3"
    for out in [x, other, None]:
        with pytest.raises(IndexError, match=message):
            dt.scatter(x, index, [1, 1], out=out)
    with pytest.raises(IndexError, match=message):
        dt.scatter_grad(index, x)
    assert (x.tolist(), other.tolist()) == ([0] * 3, [7] * 3)


@pytest.mark.parametrize(
    ("function", "shape", "index", "updates", "error", "message"),
    [
        (dt.scatter_nd_add, (2, 3), [[0, 3]], [1], IndexError, "axis 1 has size 3"),
        (dt.scatter_nd_add, (2, 3), [[0, 0, 0]], [1], ValueError, "3 coordinates"),
        (dt.scatter_nd_add, (2,), 0, 1, ValueError, "index is a scalar"),
        (dt.scatter, (0,), [0], [1], IndexError, "size 0"),
        (dt.scatter, (2, 0), [2], [[]], IndexError, "size 2"),
        (dt.scatter, (), [0], [1], ValueError, "scalar"),
        (dt.scatter, (2,), [[0, 1]], [1], ValueError, r"\[n, 1\]"),
        (dt.scatter, (2,), [0], [1, 2], ValueError, r"must have shape \[1\]"),
        (dt.scatter, (2,), [0.0], [1], TypeError, "index is float64"),
        (dt.scatter, (2,), [True, False], [1, 2], TypeError, "index is bool"),
        (dt.scatter, (2,), [0], np.ones(1, "i4"), TypeError, "updates is int32"),
    ],
)
def test_bad_arguments_are_refused(function, shape, index, updates, error, message):
    with pytest.raises(error, match=message):
        function(np.zeros(shape), index, updates)


def test_a_table_is_not_copied_when_updated_in_place():
    """A copy by NumPy would show in the peak, and one by the library in the time."""
    table = np.zeros((2**22, 64), "f4")
    table[5] = 1
    tracemalloc.start()
    start = time.process_time()
    for _ in range(50):
        dt.scatter_nd_add(table, [[-1]], table[5:6], out=table)
        dt.scatter(table, [0, 0], np.ones((2, 64), "f4"), overwrite=False, out=table)
    seconds, (_, peak) = time.process_time() - start, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (table[0, 0], table[-1, -1]) == (2, 50)
    assert peak < 2**20
    assert seconds < 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own():
    dt.set_num_threads(2)
    arguments = np.zeros((100, 64)), np.arange(20_000)[:, None] % 100, np.ones((20_000, 64))
    assert (dt.scatter_nd_add(*arguments) == 200).all()
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(60)
            os._exit(0 if (dt.scatter_nd_add(*arguments) == 200).all() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.huge
def test_a_narrow_index_reaches_a_row_past_two_to_the_31():
    table = np.zeros((2**21 + 2, 1024), "u1")
    dt.scatter_nd_add(table, np.array([[2**21 + 1]], "i4"), np.ones((1, 1024), "u1"), out=table)
    dt.scatter_nd_add(table, np.array([[2**21 + 1, 5]], "i4"), [2], out=table)
    assert table[-1, 4:7].tolist() == [1, 3, 1]
    assert not table[:2].any()


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_many_updates_of_few_elements_are_checked_too(dtype):
    x, index, updates = np.ones(3, dtype), np.arange(43)[:, None] % 3, np.arange(43, dtype=dtype)
    for last in (1, -1):
        index[-1], expected = last, x.copy()
        np.add.at(expected, index[:, 0], updates)
        assert dt.scatter_nd_add(x, index, updates, out=x).tolist() == expected.tolist()
    index[20] = 3
    with pytest.raises(IndexError, match=r"index\[20, 0\] is 3"):
        dt.scatter_nd_add(x, index, updates, out=x)
    assert x.tolist() == expected.tolist()
