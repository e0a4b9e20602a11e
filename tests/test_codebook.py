"""`decode` and `decode_grad`, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from layouts import LAYOUTS

import demitasse as dt

BOOK = np.arange(16, dtype="f4") - 7.5
CODE_TYPES = ["u1", "u2", "i4"]


@st.composite
def cases(draw):
    """A codebook's size, codes, a source of more values, and a layout."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    dtype = np.dtype(draw(st.sampled_from(CODE_TYPES)))
    entries = draw(st.sampled_from([1, 2, 16, 17, 256, 1000]))
    shape = draw(array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=40))
    codes = rng.integers(0, min(entries, np.iinfo(dtype).max + 1), shape).astype(dtype)
    return entries, codes, rng, draw(st.sampled_from([np.asarray, *LAYOUTS]))


@given(cases())
def test_decode_copies_entries_bit_for_bit(case):
    entries, codes, rng, layout = case
    bits = rng.integers(0, 2**32, entries, dtype="u4")
    decoded = dt.decode(layout(bits.view("f4")), layout(codes))
    assert decoded.dtype == np.float32
    np.testing.assert_array_equal(decoded.view("u4"), bits[codes], strict=True)


@given(cases())
def test_decode_grad_is_a_weighted_count(case):
    entries, codes, rng, layout = case
    grad = rng.standard_normal(codes.shape, "f4")
    sums = dt.decode_grad(np.zeros(entries, "f4"), layout(codes), layout(grad))
    expected = np.bincount(codes.ravel(), grad.ravel(), entries).astype("f4")
    np.testing.assert_allclose(sums, expected, rtol=1e-6, strict=True)


def test_a_codebook_is_read_flat_and_a_code_may_be_a_scalar():
    assert dt.decode(BOOK.reshape(4, 4), 5).tolist() == BOOK[5]
    assert dt.decode_grad(BOOK.reshape(4, 4), 5, 2).tolist()[1] == [0, 2, 0, 0]


@pytest.mark.parametrize("entries", [16, 256])
def test_an_output_too_large_for_the_cache(entries):
    book = np.arange(entries, dtype="f4")
    codes = np.random.default_rng(0).integers(0, entries, 4_200_003, dtype="u1")
    out = np.full(len(codes) + 2, -1, "f4")
    dt.decode(book, codes, out=out[1:-1])
    assert (out[1:-1] == codes).all()
    assert out[0] == out[-1] == -1


def test_out_may_be_strided_or_share_memory_with_an_input():
    out = np.zeros(4, "f4")[::2]
    assert dt.decode(BOOK, [0, 15], out=out) is out
    assert out.tolist() == [-7.5, 7.5]
    book, codes = BOOK.copy(), np.arange(16, dtype="i4")[::-1].copy()
    assert (dt.decode(book, codes, out=book) == BOOK[::-1]).all()
    assert (dt.decode(BOOK, codes, out=codes.view("f4")) == BOOK[::-1]).all()


@pytest.mark.parametrize(("dtype", "code"), [("u1", 16), ("u1", 128), ("u2", 256), ("i4", -1)])
@pytest.mark.parametrize("count", [1, 1000, 300_000])
def test_a_code_outside_the_codebook_is_refused(dtype, code, count):
    codes, out = np.zeros(count, dtype), np.ones(count, "f4")
    codes[-1] = code
    message = rf"codes\[{count - 1}\] is {code}, but the codebook has 16 entries"
    with pytest.raises(IndexError, match=message):
        dt.decode(BOOK, codes, out=out)
    assert (out == 1).all()
    with pytest.raises(IndexError, match=message):
        dt.decode_grad(BOOK, codes, out)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dt.decode(BOOK, np.zeros(1, "i8")), TypeError, "codes is int64"),
        (lambda: dt.decode(BOOK, [0.5]), TypeError, "codes is float64"),
        (lambda: dt.decode(np.arange(2), [0]), TypeError, "codebook is int64"),
        (lambda: dt.decode(BOOK, [0], out=np.zeros(1)), TypeError, "out is float64"),
        (lambda: dt.decode(BOOK, [0], out=np.zeros(2, "f4")), ValueError, "out has shape"),
        (lambda: dt.decode([], [0]), IndexError, "has 0 entries"),
        (lambda: dt.decode_grad(BOOK, [0], [1, 2]), ValueError, "grad has shape"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_sums_have_the_same_bits_on_any_number_of_threads(dtype):
    rng = np.random.default_rng(0)
    codes, grad = rng.integers(0, 16, 500_000).astype(dtype), rng.standard_normal(500_000, "f4")
    results = set()
    for threads in (1, 2, 8):
        dt.set_num_threads(threads)
        results.add(dt.decode_grad(BOOK, codes, grad).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_long_sum_does_not_stall(dtype):
    count = 20_000_000
    assert dt.decode_grad([0], np.zeros(count, dtype), np.ones(count, "f4")).tolist() == [count]


@pytest.mark.parametrize(("kind", "second"), [("QuantDecode", 1), ("MPSCNNQuantDecode", 0)])
def test_only_the_run_once_decoder_keeps_its_first_result(kind, second):
    net = dt.load(f'op {{ input: "book" input: "codes" output: "y" type: "{kind}" }}'.encode())
    workspace = dt.Workspace()
    workspace["book"] = BOOK
    for codes, decoded in [([0], [0]), ([1], [second]), ([2, 3], [2, 3])]:
        workspace["codes"] = np.array(codes, "u1")
        workspace.run(net)
        assert workspace["y"].tolist() == BOOK[decoded].tolist()


@pytest.mark.huge
def test_more_codes_than_32_bits_can_count():
    codes = np.zeros(2**31 + 8, "u1")
    codes[-1] = 1
    decoded = dt.decode([1, 2], codes)
    assert (decoded[:-1].min(), decoded[:-1].max(), decoded[-1]) == (1, 1, 2)
    assert dt.decode_grad([1, 2], codes, decoded).tolist() == [2**31, 2]
