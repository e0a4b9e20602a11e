"""How arrays get in and out of any function: DLPack, and the `out` argument."""

import numpy as np
import pytest
from layouts import LAYOUTS, read_only
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from versions import needs

import demitasse as dt


class Foreign:
    """An array of another library, which offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_misaligned_and_big_endian_arrays_are_read_by_value():
    memory = bytes(1) + np.float32([1.5, -2]).tobytes()
    assert dt.negative(np.frombuffer(memory, "f4", offset=1)).tolist() == [-1.5, 2]
    assert dt.negative(np.frombuffer(memory, "f4", offset=1)[:0]).shape == (0,)
    parts = dt.partition(np.array([1, 256], ">i4"), np.array([1, 256], ">f4"), shards=2)
    assert [[array.tolist() for array in part] for part in parts] == [[[256], [256]], [[1], [1]]]


@pytest.mark.parametrize("bad", [[0, 2**40], [0, 2**63], [-1, 2**63], [0, 2**70], [0, -(2**70)]])
def test_a_list_of_indices_of_any_size_is_out_of_range(bad):
    with pytest.raises(IndexError):
        dt.decode([1.0], bad)
    with pytest.raises(IndexError):
        dt.scatter([1.0], bad, [1, 1])
    with pytest.raises(IndexError):
        dt.embedding_bag([1.0], bad, [2])


def test_inputs_arrive_through_dlpack():
    x = np.arange(6.0).reshape(2, 3).T
    y = dt.scatter(Foreign(x), Foreign(np.array([1])), Foreign(np.zeros((1, 2))))
    assert y.tolist() == [[0, 3], [0, 0], [2, 5]]


@needs("numpy", "2.2.5", "makes an array from DLPack read-only")
def test_out_arrives_through_dlpack():
    x = Foreign(np.zeros(2))
    assert dt.scatter(x, [1], [5], out=x) is x
    assert x.array.tolist() == [0, 5]


def test_an_array_that_dlpack_cannot_share_is_refused():
    with pytest.raises(TypeError, match="x cannot be read by DLPack"):
        dt.scatter(Foreign(np.zeros(2, ">f4")), [1], [5])


@pytest.mark.parametrize("layout", [np.copy, *(each for each in LAYOUTS if each is not read_only)])
def test_out_may_have_any_layout(layout):
    x = np.arange(6, dtype="f4").reshape(3, 2)
    out = layout(np.full_like(x, 9))
    with pytest.raises(IndexError):
        dt.scatter_nd_add(x, [[0], [3]], np.ones((2, 2)), out=out)
    assert (out == 9).all()
    assert dt.scatter_nd_add(x, [[0]], [[1, 1]], out=out) is out
    assert dt.scatter_nd_add(out, [[2]], [[1, 1]], out=out) is out
    assert out.tolist() == [[1, 2], [2, 3], [5, 6]]


@pytest.mark.parametrize(
    "pick",
    [
        lambda a: (a[1:], [0], [9], a[:-1]),
        lambda a: (a[:-1], [0], [9], a[1:]),
        lambda a: (a, [1, 2, 3, 0], a, a),
        lambda a: (a, a, a, a),
        lambda a: (a, [2, 3], a[1:3], a),
        lambda a: (a, [0], [9], a[::-1]),
        lambda a: (a.reshape(2, 2).T, [0], [[8, 9]], a.reshape(2, 2)),
    ],
)
def test_out_may_overlap_the_inputs(pick):
    *inputs, out = pick(np.array([1, 2, 3, 0]))
    expected = dt.scatter(*map(np.array, inputs))
    assert_array_equal(dt.scatter(*inputs, out=out), expected)


def test_out_may_interleave_its_axes():
    out = as_strided(np.zeros(8), (3, 2), (16, 24))
    x = np.arange(6.0).reshape(3, 2)
    assert_array_equal(dt.scatter(x, [0], x[:1], out=out), x)


@pytest.mark.parametrize(
    ("shape", "strides"), [((3,), (0,)), ((3,), (4,)), ((2, 2), (8, 8)), ((3, 2), (32, 64))]
)
def test_an_out_that_overlaps_itself_is_refused(shape, strides):
    out, x = as_strided(np.zeros(32), shape, strides), np.ones(shape)
    with pytest.raises(ValueError, match="share memory"):
        dt.scatter(x, [0], x[:1], out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (read_only(np.zeros(2)), ValueError, "read-only"),
        (np.zeros(3), ValueError, r"out has shape \[3\]"),
        (np.zeros(2, "i8"), TypeError, "out is int64"),
        (np.zeros(2, object), TypeError, "out has dtype object"),
        ([0.0, 0.0], TypeError, "out is of type list"),
    ],
)
def test_a_bad_out_is_refused(out, error, message):
    with pytest.raises(error, match=message):
        dt.scatter(np.ones(2), [0], [1], out=out)
