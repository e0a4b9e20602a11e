"""Packed and float16 tables, against PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS

import demitasse as dt
import demitasse.torch as dtt

ROWS = 9
NAMES = {8: "byte", 4: "4bit", 2: "2bit"}
WIDTHS = st.sampled_from([1, 4, 7, 8, 12, 15, 16, 17, 28, 32, 36, 48, 60, 63, 64, 65, 68, 128, 132])


def quantized(bits, name):
    return getattr(torch.ops.quantized, f"embedding_bag_{NAMES[bits]}_{name}")


def normal(rng, width, bits):
    """A table whose width is rounded up to whole bytes of codes."""
    return rng.standard_normal((ROWS, width + -width % max(8 // bits, 1)), "f4")


@pytest.mark.parametrize("bits", NAMES)
@settings(max_examples=40)
@given(
    width=WIDTHS,
    scale=st.sampled_from([0, 1e-9, 1e-6, 1e-3, 1, 5e3]),
    shift=st.sampled_from([0, 0.1, -3, 1000.3]),
    dtype=st.sampled_from(["f2", "f4", "f8"]),
)
def test_rows_are_packed_and_unpacked_as_pytorch_does(bits, width, scale, shift, dtype):
    table = normal(np.random.default_rng(width), width, bits) * scale + shift
    # Adding zero leaves none that is negative. Which of the two is less depends on PyTorch's CPU.
    table = table.astype(dtype) + 0
    expected = quantized(bits, "prepack")(torch.from_numpy(table).float())
    np.testing.assert_array_equal(dt.quantize_rows(table, bits), expected.numpy(), strict=True)
    values = quantized(bits, "unpack")(expected).numpy()
    np.testing.assert_allclose(
        dt.dequantize_rows(expected, bits), values, atol=2e-7 * np.abs(values).max(), strict=True
    )


@pytest.mark.parametrize("bits", NAMES)
def test_a_long_table_is_packed_and_unpacked_on_several_threads(bits):
    dt.set_num_threads(3)
    table = torch.randn(3001, 32, generator=torch.Generator().manual_seed(0))
    packed = dtt.quantize_rows(table, bits)
    assert torch.equal(packed, quantized(bits, "prepack")(table))
    torch.testing.assert_close(dtt.dequantize_rows(packed, bits), quantized(bits, "unpack")(packed))
    table[2900, 1] = table[1500, 3] = torch.nan
    with pytest.raises(ValueError, match="row 1500 of the table has NaN in column 3"):
        dtt.quantize_rows(table, bits)


def stored(table, bits):
    """The table at so many bits, the values that it stands for, and its `bits` argument."""
    if bits > 8:
        table = table.astype(f"f{bits // 8}")
        return table, torch.from_numpy(table).double(), None
    packed = quantized(bits, "prepack")(torch.from_numpy(table))
    return packed.numpy(), quantized(bits, "unpack")(packed).double(), bits


def pooled_by_torch(values, keys, lengths, weights, mode, padding_idx):
    return torch.nn.functional.embedding_bag(
        torch.from_numpy(keys).long(),
        values,
        torch.from_numpy(lengths.cumsum() - lengths).long(),
        mode=mode,
        per_sample_weights=None if weights is None else torch.from_numpy(weights).double(),
        padding_idx=padding_idx,
    ).numpy()


@pytest.mark.parametrize("bits", [64, 32, 16, 8, 4, 2])
@pytest.mark.parametrize("kind", ["sum", "mean", "weighted"])
@settings(max_examples=25)
@given(
    width=WIDTHS,
    lengths=st.lists(st.sampled_from([0, 1, 2, 20, 150]), min_size=1, max_size=5),
    index_type=st.sampled_from(["i4", "i8"]),
    padding_idx=st.sampled_from([None, None, 0, -1]),
    layout=st.sampled_from([np.asarray, *LAYOUTS]),
)
def test_a_lookup_matches_pytorch(bits, kind, width, lengths, index_type, padding_idx, layout):
    rng, lengths = np.random.default_rng(0), np.array(lengths, index_type)
    table, values, packing = stored(normal(rng, width, bits), bits)
    keys = rng.integers(0, ROWS, lengths.sum(), index_type)
    weights = rng.standard_normal(len(keys), "f4") if kind == "weighted" else None
    mode = "mean" if kind == "mean" else "sum"
    actual = dt.embedding_bag(
        layout(table), keys, lengths, weights, mode=mode, bits=packing, padding_idx=padding_idx
    )
    expected = pooled_by_torch(values, keys, lengths, weights, mode, padding_idx)
    expected = expected.astype("f8" if bits == 64 else "f4")
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4, strict=True)


@pytest.mark.parametrize("bags", [1, 40])
@pytest.mark.parametrize("kind", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("widths", [(32, 16, 8, 4, 2, 4), (64,) * 6])
def test_many_tables_match_pytorch_with_the_same_bits_on_any_threads(bags, kind, widths):
    rng = np.random.default_rng(1)
    sizes, paddings = [3, 64, 21, 130, 16, 8], [None, 2, None, -1, 0, None]
    tables, values, bits = zip(
        *(stored(normal(rng, size, own), own) for size, own in zip(sizes, widths, strict=True)),
        strict=True,
    )
    lengths = rng.integers(0, 2000 // bags, (6, bags))
    keys = [rng.integers(0, ROWS, own.sum()) for own in lengths]
    weights = [rng.standard_normal(len(own), "f4") if kind == "weighted" else None for own in keys]
    mode = "mean" if kind == "mean" else "sum"
    expected = np.hstack(
        list(map(pooled_by_torch, values, keys, lengths, weights, [mode] * 6, paddings))
    )

    factors = np.concatenate(weights) if kind == "weighted" else None
    results = set()
    for threads in (1, 2, 7):
        dt.set_num_threads(threads)
        request = np.concatenate(keys), lengths.ravel(), factors
        actual = dt.embedding_bags(tables, *request, mode=mode, bits=bits, padding_idx=paddings)
        results.add(actual.tobytes())
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)
    assert len(results) == 1


def test_rows_of_any_shape_and_empty_requests():
    table = np.arange(12, dtype="f2").reshape(2, 2, 3)
    for lookup, convert in [(dt.embedding_bag, np.array), (dtt.embedding_bag, torch.tensor)]:
        actual = lookup(convert(table), convert([0, 1]), convert([2]), padding_idx=0)
        assert actual.tolist() == [table[1].tolist()]
    assert dt.embedding_bags([table, table[:0]], [], []).shape == (0, 12)
    assert dt.embedding_bags([table[:0], table[:, :0]], [1], [0, 1]).tolist() == [[0] * 6]
    assert dt.dequantize_rows(dt.quantize_rows(table[:0], 8), 8).shape == (0, 2, 3)


def test_padding_hides_a_row_that_is_not_finite():
    table = np.float16([[np.nan], [2]])
    assert dt.embedding_bag(table, [0, 1, 0], [2, 1], mode="mean", padding_idx=0).tolist() == [
        [2],
        [0],
    ]


PACKED = np.zeros((3, 6), "u1")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"keys": [0, 1, 3]}, IndexError, r"tables\[1\]: keys\[2\] is 3, but the table has 3 rows"),
        ({"keys": [-1, 1, 3]}, IndexError, r"tables\[0\]: keys\[0\] is -1"),
        (
            {"tables": [PACKED, PACKED[:, :4]]},
            ValueError,
            r"tables\[1\]: .*longer than the 4 bytes",
        ),
        ({"bits": [4, 8]}, ValueError, r"tables\[1\]: .*longer than the 8 bytes"),
        ({"tables": [PACKED, PACKED[0]]}, ValueError, r"tables\[1\]: .*must have rank 2"),
        ({"lengths": [4, 1]}, ValueError, r"tables\[0\]: .* add up to 4, but there are 3 keys"),
        ({"lengths": [1, 1]}, ValueError, r"tables\[1\]: .* add up to 2, but there are 3 keys"),
        ({"lengths": [4, -1]}, ValueError, r"tables\[1\]: lengths\[1\] is -1"),
        ({"lengths": [1, 1, 1]}, ValueError, "3 lengths, but each of the 2 tables"),
        ({"bits": None}, TypeError, r"tables\[0\]: the table is uint8, .* bits"),
        ({"bits": 3}, ValueError, "bits is 3, but must be 8, 4 or 2"),
        ({"bits": 4.0}, TypeError, "bits is of type float"),
        ({"bits": [4]}, ValueError, "bits has length 1, but there are 2 tables"),
        ({"tables": [PACKED, np.ones((3, 6), "f2")]}, TypeError, "float16, but must be uint8"),
        ({"tables": [PACKED, np.ones((3, 6))], "bits": [4, None]}, TypeError, "all or none"),
        ({"tables": []}, ValueError, "there are no tables"),
        ({"tables": PACKED}, TypeError, "must be a sequence"),
        ({"padding_idx": [0, -4]}, IndexError, r"tables\[1\]: padding_idx is -4"),
        ({"weights": [1.0]}, ValueError, "weights has shape"),
    ],
)
def test_a_bad_lookup_is_refused(change, error, message):
    arguments = {"tables": [PACKED] * 2, "keys": [0, 1, 2], "lengths": [2, 1], "bits": 4, **change}
    with pytest.raises(error, match=message):
        dt.embedding_bags(**arguments)
    for name in {"tables", "keys", "lengths", "weights"} & set(arguments):
        value = arguments[name]
        is_several = name == "tables" and isinstance(value, list)
        arguments[name] = list(map(torch.tensor, value)) if is_several else torch.tensor(value)
    with pytest.raises(error, match=message):
        dtt.embedding_bags(**arguments)


@pytest.mark.parametrize(
    ("row", "bits", "message"),
    [
        ([0, np.nan], 8, "row 1 of the table has NaN in column 1, but must be finite"),
        ([-np.inf, 0], 4, "has -inf in column 0"),
        ([-3e38, 3e38], 8, "must fit in float32"),
        ([-7e4, 0], 4, r"row 1 of the table ranges from -70000.0 to 0.0, .* float16"),
        ([0, 1e6], 4, "must fit in float16"),
        ([0, 1], 2, "must be a multiple of 4"),
        ([0, 1], 16, "bits is 16"),
        ([], 8, "its rows must have values"),
    ],
)
def test_what_cannot_be_packed_is_refused(row, bits, message):
    with pytest.raises(ValueError, match=message):
        dt.quantize_rows([[0] * len(row), row], bits)


def test_lookups_for_inference_refuse_a_gradient():
    with pytest.raises(TypeError, match="the table is float16"):
        dt.embedding_bag_grad(np.ones((1, 1), "f2"), [0], [1], [[1.0]])
    table, one = torch.ones(2, 1, requires_grad=True), torch.tensor([1])
    with pytest.raises(RuntimeError, match="embedding_bags"):
        dtt.embedding_bag(table, one, one, padding_idx=0).sum().backward()


def test_the_pytorch_functions_compile_without_a_break():
    def serve(table, keys, lengths):
        packed = dtt.quantize_rows(table, 4)
        tables = [packed, dtt.dequantize_rows(packed, 4), table.half()]
        sums = dtt.embedding_bags(tables, keys, lengths, bits=[4, None, None], padding_idx=1)
        return sums, dtt.embedding_bag(packed, keys, lengths, bits=4)

    inputs = torch.arange(24.0).view(3, 8), torch.tensor([0, 1, 2, 2]), torch.tensor([2, 1, 1])
    compiled = torch.compile(serve, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), serve(*inputs))
    packed, operators = dtt.quantize_rows(inputs[0], 2), torch.ops.demitasse
    for operator, arguments in [
        (operators.quantize_rows, (inputs[0], 8)),
        (operators.dequantize_rows, (packed, 2)),
        (
            operators.embedding_bags,
            ([packed] * 3, *inputs[1:], None, "sum", [0, 2, 1, 4, 2, 2], []),
        ),
    ]:
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


MAPPED = """
import re, sys
import numpy as np
import demitasse as dt

rows, bits = 2**29, 4
keys = np.linspace(0, rows - 1, 12).astype("i4")
packed = dt.quantize_rows(np.arange(12 * 60).reshape(12, 60) / 8, bits)
with open(sys.argv[1], "wb") as file:
    for key, row in zip(keys.tolist(), packed):
        file.seek(key * len(row))
        file.write(row.tobytes())
table = np.memmap(sys.argv[1], "u1", "r", shape=(rows, packed.shape[1]))
assert table.nbytes > 16 * 2**30
expected = dt.dequantize_rows(packed, bits)
assert (dt.embedding_bag(table, keys, [1] * 12, bits=bits) == expected).all()
sums = dt.embedding_bags([table, table], keys, [6, 6], bits=bits)
assert np.allclose(sums, expected.reshape(2, 6, 60).sum(1).ravel())
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and needs sparse files")
def test_a_mapped_table_of_many_gigabytes_leaves_the_process_small(tmp_path):
    path = tmp_path / "table"
    try:
        done = subprocess.run([sys.executable, "-c", MAPPED, path], capture_output=True, text=True)
    finally:
        path.unlink(missing_ok=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 200 * 1024


def test_a_length_beyond_int32_is_blamed_on_its_table():
    tables = [np.ones((2, 3), "f4")] * 2
    with pytest.raises(ValueError, match=r"tables\[1\]: lengths\[2\] is 1099511627776"):
        dt.embedding_bags(tables, [0, 1], [1, 1, 2**40, 0])
