"""Inputs with an open first axis, beside one whose batch size is fixed at 1."""

import numpy as np
import pytest
from command import assert_same
from onnx_models import make_model, node

import demitasse as dt

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(12, dtype=np.float32).reshape(4, 3)
INPUTS = {"x": X, "m": X[::-1] + 1}
PAIRED, SHARED = X * INPUTS["m"], X * INPUTS["m"].sum(axis=0)
NODES = [node("Mul", ["x", "m"], ["p"]), node("ReduceSum", ["p"], ["y"], axes=[0])]


def product(shape):
    """The sum of `x * m` over the rows of `m`, which has the given shape."""
    return make_model(NODES, {"m": ("f4", shape), "x": ("f4", [1, 3])}, opset=11)


def load(shape, **options):
    return dt.load(product(shape).SerializeToString(), **options)


@pytest.mark.parametrize("symbol", ["batch", "batch_size", "BatchSize", "n_batch"])
def test_an_axis_that_is_called_a_batch_is_paired(symbol):
    assert_same(load([symbol, 3]).run(INPUTS)["y"], PAIRED)


def test_a_denotation_counts_too():
    model = product(["n", 3])
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    assert_same(dt.load(model.SerializeToString()).run(INPUTS)["y"], PAIRED)


def test_a_batch_has_one_row_or_one_for_each_sample():
    model = load(["batch", 3])
    assert_same(model.run({"x": X, "m": X[:1]})["y"], X * X[0])
    assert model.run({"x": X[:0], "m": X[:0]})["y"].shape == (0, 3)
    with pytest.raises(ValueError, match='"m" has 3 samples, but must have 1 or the batch\'s 4'):
        model.run({"x": X, "m": X[:3]})


def test_one_sample_runs_as_the_file_says():
    assert_same(load(["batch", 3]).run({**INPUTS, "x": X[:1]})["y"], SHARED[:1])


@pytest.mark.parametrize("shape", [["n", 3], [None, 3], ["batch*heads", 3], None], ids=str)
def test_any_other_axis_is_shared_with_a_warning_if_the_sizes_match(shape):
    model, workspace = load(shape), dt.Workspace(INPUTS)
    with pytest.warns(UserWarning, match='"x" has 4 samples.* all 4 rows of input "m"'):
        assert_same(model.run(INPUTS)["y"], SHARED)
    with pytest.warns(UserWarning, match='input "m"'):
        workspace.run(model)
    assert_same(model.run({**INPUTS, "x": X[:3]})["y"], SHARED[:3])


def test_a_fixed_axis_leaves_no_doubt():
    assert_same(load([4, 3]).run(INPUTS)["y"], SHARED)


@pytest.mark.parametrize("symbol", ["n", "batch"])
def test_the_caller_has_the_last_word(symbol):
    assert_same(load([symbol, 3], per_sample="m").run(INPUTS)["y"], PAIRED)
    assert_same(load([symbol, 3], shared=["m"]).run(INPUTS)["y"], SHARED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": "mask"}, 'no input "mask"'),
        ({"shared": "m", "per_sample": "m"}, "both per-sample and shared"),
        ({"shared": "x"}, r"has shape \[1, 3\], but needs an open first axis to be shared"),
        ({"per_sample": "m"}, r"has shape \[4, 3\], but needs an open first axis"),
    ],
)
def test_a_declaration_that_cannot_hold_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        load([4, 3], **options)


def test_a_caffe2_net_takes_no_declaration():
    with pytest.raises(ValueError, match="never runs samples one by one"):
        dt.load(b'op { type: "Relu" input: "x" output: "y" }', per_sample="x")


def test_the_command_warns_until_it_is_told(command):
    (command.folder / "model.onnx").write_bytes(product(["n", 3]).SerializeToString())
    np.savez("in.npz", **INPUTS)
    assert_same(command.outputs("--input=in.npz")["y"], SHARED)
    assert command.notes.startswith('warning: input "x" has 4 samples')
    for flag, expected in [("--per-sample=m", PAIRED), ("--shared=m", SHARED)]:
        assert_same(command.outputs("--input=in.npz", flag)["y"], expected)
        assert command.notes == ""
        assert "agrees" in command("verify", "model.onnx", "--input=in.npz", flag).stdout
