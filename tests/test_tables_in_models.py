"""Pooled lookups in compressed tables, in ONNX models and Caffe2 nets."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
from caffe2_nets import net, op
from onnx import TensorProto, numpy_helper
from onnx_models import make_model, node
from plans import operators

import demitasse as dt

ROWS = 300
RNG = np.random.default_rng


def gather(table="table", output="rows"):
    return node("Gather", [table, "keys"], [output])


def dequantized(width, dtype, scale_shape, **attributes):
    limits = np.iinfo(dtype)
    constants = {
        "codes": RNG(0).integers(limits.min, limits.max + 1, (ROWS, width), dtype),
        "scale": RNG(1).uniform(0.005, 0.01, scale_shape).astype("f4"),
        "zero": RNG(2).integers(0, 100, scale_shape, dtype),
    }
    return [node("DequantizeLinear", list(constants), ["table"], **attributes), gather()], constants


def dequantized_later(dtype):
    last = node("DequantizeLinear", ["picked", "scale", "zero"], ["rows"])
    return [gather("codes", "picked"), last], dequantized(40, dtype, ())[1]


def halves(casts_first):
    constants = {"halves": RNG(0).standard_normal((ROWS, 3, 7)).astype("f2")}
    if casts_first:
        return [node("Cast", ["halves"], ["table"], to=TensorProto.FLOAT), gather()], constants
    cast = node("Cast", ["picked"], ["rows"], to=TensorProto.FLOAT)
    return [gather("halves", "picked"), cast], constants


def halves_in_a_node():
    nodes, constants = halves(False)
    value = numpy_helper.from_array(constants["halves"])
    return [node("Constant", [], ["halves"], value=value), *nodes], {}


def blocks():
    constants = {
        "codes": RNG(0).integers(0, 256, (ROWS, 32), "u1"),
        "scales": RNG(1).uniform(0.05, 0.1, (ROWS, 2)).astype("f4"),
    }
    inputs, attributes = ["codes", "keys", "scales"], {"block_size": 32, "domain": "com.microsoft"}
    return [node("GatherBlockQuantized", inputs, ["rows"], **attributes)], constants


TABLES = {
    "one scale": dequantized(64, "u1", ()),
    "a scale for each row": dequantized(21, "i1", ROWS, axis=0),
    "a scale for each column": dequantized(21, "i1", 21, axis=1),
    "a scale for each block": dequantized(48, "u1", (ROWS, 2), axis=1, block_size=24),
    "unsigned, decoded later": dequantized_later("u1"),
    "signed, decoded later": dequantized_later("i1"),
    "float16, cast first": halves(True),
    "float16, cast later": halves(False),
    "float16, in a node": halves_in_a_node(),
    "blocks": blocks(),
}


def pooled(table, reduction="ReduceSum", axes=(1,), rank=2, outputs=None, keepdims=0):
    nodes, constants = table
    nodes = [*nodes, node(reduction, ["rows", "axes"], ["y"], keepdims=keepdims)]
    inputs, constants = {"keys": ("i8", [None] * rank)}, {**constants, "axes": np.int64(axes)}
    return make_model(nodes, inputs, outputs, constants, opset=21).SerializeToString()


def check(model, *shapes, tolerance=1e-4):
    """Compares with ONNX Runtime, and gives the steps for the last shape of the keys."""
    loaded, reference = dt.load(model), ort.InferenceSession(model)
    for shape, least in zip(shapes, [-ROWS, 0], strict=False):
        inputs = {"keys": RNG(3).integers(least, ROWS, shape)}
        results = loaded.run(inputs).values()
        for actual, expected in zip(results, reference.run(None, inputs), strict=True):
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
    return operators(loaded.steps(inputs))


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean"])
@pytest.mark.parametrize("table", TABLES)
def test_a_gather_and_its_reduction_become_one_step(table, reduction):
    assert check(pooled(TABLES[table], reduction), (5, 20), (1, 3)) == ["PooledGather"]


@pytest.mark.parametrize(("bits", "width"), [(1, 64), (2, 36), (4, 50), (4, 33), (8, 40), (10, 64)])
def test_so_do_those_of_a_compressed_table(bits, width, tmp_path):
    table = [gather()], {"table": RNG(0).standard_normal((ROWS, width), "f4")}
    dt.compress(pooled(table), tmp_path / "small.onnx", bits=bits, min_cosine=0)
    assert check((tmp_path / "small.onnx").read_bytes(), (5, 20)) == ["PooledGather"]


def test_a_float16_result():
    table = [gather("halves")], halves(False)[1]
    assert "PooledGather" in check(pooled(table, "ReduceMean"), (5, 20), tolerance=2e-3)


@pytest.mark.parametrize(
    ("shape", "axes", "is_joined"),
    [
        ((7,), [0], True),
        ((2, 3, 4), [-2, 1], True),
        ((2, 3, 4), [1], False),
        ((2, 3), [0], False),
        ((2, 3), [2], False),
        ((2, 3), [1, 2], False),
    ],
)
@pytest.mark.parametrize("keepdims", [0, 1])
def test_only_the_last_axes_of_the_keys_make_a_bag(shape, axes, is_joined, keepdims):
    model = pooled(TABLES["one scale"], axes=axes, rank=len(shape), keepdims=keepdims)
    assert ("PooledGather" in check(model, shape)) == is_joined


def test_a_maximum_or_rows_that_are_read_again_are_left_alone():
    table = TABLES["one scale"]
    assert "PooledGather" not in check(pooled(table, "ReduceMax"), (2, 3))
    assert "PooledGather" not in check(pooled(table, outputs=["y", "rows"]), (2, 3))


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean"])
def test_empty_and_bad_keys_fare_as_without_the_pass(reduction):
    model = pooled(TABLES["one scale"], reduction)
    plain, fast = (dt.load(model, optimize=optimize) for optimize in (False, True))
    for shape in [(2, 0), (0, 2)]:
        inputs = {"keys": np.zeros(shape, "i8")}
        np.testing.assert_array_equal(fast.run(inputs)["y"], plain.run(inputs)["y"], strict=True)
    for each in (plain, fast):
        with pytest.raises(
            IndexError, match=r"Gather.*indices\[1\] is 300, but axis 0 has size 300"
        ):
            each.run({"keys": np.int64([[0, ROWS]])})


def test_a_float16_table_is_cast_as_a_whole_only_if_it_is_fetched():
    nodes, _ = halves(True)
    table, inputs = RNG(0).standard_normal((2**14, 32)).astype("f2"), {"keys": np.int64([[1, 2]])}
    model = pooled((nodes, {"halves": table}))
    dt.load(model, max_memory=int(2.5 * table.nbytes)).run(inputs)
    np.testing.assert_array_equal(dt.load(model).run(inputs, ["table"])["table"], table)


@pytest.mark.parametrize(("bits", "name"), [(8, "byte"), (4, "4bit"), (2, "2bit")])
def test_the_fused_operators_of_caffe2(bits, name):
    ops = [
        op(f"FloatToFused{bits}BitRowwiseQuantized", "table", "packed"),
        op(f"Fused{bits}BitRowwiseQuantizedToFloat", "packed", "values"),
        op(f"SparseLengthsSumFused{bits}BitRowwise", "packed keys lengths", "sum"),
        op(f"SparseLengthsMeanFused{bits}BitRowwise", "packed keys lengths", "mean"),
        op(f"SparseLengthsWeightedSumFused{bits}BitRowwise", "packed w keys lengths", "weighted"),
    ]
    table, keys, w = RNG(0).standard_normal((6, 20), "f4"), [5, 0, 5], np.float32([2, -1, 0.5])
    inputs = {"table": table, "keys": np.int64(keys), "lengths": np.int32([3]), "w": w}
    model = net(*ops, inputs=" ".join(inputs), outputs="packed values sum mean weighted")
    results = dt.load(model).run(inputs)

    packed = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(torch.from_numpy(table))
    values = getattr(torch.ops.quantized, f"embedding_bag_{name}_unpack")(packed).numpy()
    rows = values[None, keys]
    expected = [packed.numpy(), values, rows.sum(1), rows.mean(1), w @ rows]
    for actual, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5, strict=True)
