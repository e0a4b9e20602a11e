"""Pooled lookups and their gradients, against products with a matrix of coefficients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS

import demitasse as dt


@given(
    lengths=st.lists(st.integers(0, 20), max_size=6),
    row=st.sampled_from([(), (0,), (1,), (7,), (2, 3), (16,), (64,), (85,)]),
    dtype=st.sampled_from(["f4", "f8"]),
    index_type=st.sampled_from(["i4", "i8"]),
    kind=st.sampled_from(["sum", "mean", "weighted"]),
    layout=st.sampled_from([np.asarray, *LAYOUTS]),
)
def test_the_lookup_and_its_gradients(lengths, row, dtype, index_type, kind, layout):
    rng, lengths = np.random.default_rng(0), np.array(lengths, index_type)
    keys = rng.integers(0, 9, lengths.sum(), index_type)
    table = rng.standard_normal((9, *row), dtype)
    grad = rng.standard_normal((len(lengths), *row), dtype)
    bag_of_key = np.repeat(np.arange(len(lengths)), lengths)
    factors, options = np.ones(len(keys)), {}
    if kind == "mean":
        factors, options = 1 / lengths[bag_of_key], {"mode": "mean"}
    elif kind == "weighted":
        factors = rng.standard_normal(len(keys), dtype)
        options = {"weights": layout(factors)}
    by_key = (np.arange(len(lengths))[:, None] == bag_of_key) * factors
    by_row = by_key @ np.eye(9)[keys]

    def check(actual, expected):
        tolerance = 1e-4 if dtype == "f4" else 1e-12
        np.testing.assert_allclose(actual, expected.astype(dtype), atol=tolerance, strict=True)

    inputs = [layout(array) for array in (table, keys, lengths)]
    check(dt.embedding_bag(*inputs, **options), np.tensordot(by_row, table, 1))
    for sparse, matrix in [(False, by_row), (True, by_key)]:
        of_table, of_weights = dt.embedding_bag_grad(
            *inputs, layout(grad), sparse=sparse, **options
        )
        check(of_table, np.tensordot(matrix.T, grad, 1))
        if kind == "weighted":
            check(of_weights, (table[keys] * grad[bag_of_key]).sum(tuple(range(1, table.ndim))))
        else:
            assert of_weights is None


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_an_empty_bag_gives_zeros(mode):
    assert dt.embedding_bag([[1], [2]], [1], [0, 1, 0], mode=mode).tolist() == [[0], [2], [0]]


def test_results_have_the_same_bits_on_any_number_of_threads():
    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.05, 3000) - 1
    keys, weights = rng.integers(0, 500, lengths.sum()), rng.standard_normal(lengths.sum(), "f4")
    table, grad = rng.standard_normal((500, 24), "f4"), rng.standard_normal((3000, 24), "f4")
    results = set()
    for threads in (1, 2, 8):
        dt.set_num_threads(threads)
        arrays = [dt.embedding_bag(table, keys, lengths, weights)]
        for sparse in (False, True):
            arrays += dt.embedding_bag_grad(table, keys, lengths, grad, weights, sparse=sparse)
        results.add(b"".join(array.tobytes() for array in arrays))
    assert len(results) == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"keys": [0, 2]}, IndexError, r"keys\[1\] is 2, but the table has 2 rows"),
        ({"keys": [-1, 0]}, IndexError, r"keys\[0\] is -1"),
        ({"keys": [0, 2**32]}, IndexError, "is 4294967296"),
        ({"keys": [[0, 1]]}, ValueError, "must have rank 1"),
        ({"table": np.ones((2, 1), "i4")}, TypeError, "table is int32"),
        ({"table": 1.0}, ValueError, "must have an axis"),
        ({"weights": [1.0]}, ValueError, "weights has shape"),
        ({"weights": [1.0, 1.0], "mode": "mean"}, ValueError, "if there are weights"),
        ({"mode": "max"}, ValueError, 'mode is "max"'),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    arguments = {"table": [[1.0], [2.0]], "keys": [0, 1], "lengths": [2], **change}
    with pytest.raises(error, match=message):
        dt.embedding_bag(**arguments)
    with pytest.raises(error, match=message):
        dt.embedding_bag_grad(**arguments, grad=[[1.0]])


def test_grad_must_have_the_shape_of_the_result():
    with pytest.raises(ValueError, match=r"grad has shape \[2\], but the result has shape \[1\]"):
        dt.embedding_bag_grad([1.0], [0], [1], [1.0, 1.0])


@pytest.mark.huge
def test_an_int32_key_whose_row_starts_past_32_bits():
    table = np.zeros((2**21 + 2, 1024), "f4")
    table[-1] = 1
    assert (dt.embedding_bag(table, np.array([len(table) - 1], "i4"), [1]) == 1).all()
