"""Workspaces."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from caffe2_nets import fill, net, op
from command import assert_same
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import make_model, node

import demitasse as dt

ADD_ROWS = op("ScatterNdAdd", "table ids rows", "table")


def test_it_is_a_mapping_that_owns_its_arrays():
    array = np.arange(6).reshape(2, 3).T
    workspace = dt.Workspace({"b": array})
    workspace["a"] = np.float32(2)
    array[0] = workspace["b"][1] = -1
    assert_same(workspace["b"], np.arange(6).reshape(2, 3).T)
    assert (list(workspace), len(workspace), "a" in workspace) == (["a", "b"], 2, True)
    for other in copy.copy(workspace), pickle.loads(pickle.dumps(workspace)):
        assert other.pop("a") == workspace["a"]
    del workspace["a"]
    assert workspace.get("a") is workspace.get(0) is None
    with pytest.raises(KeyError):
        del workspace["a"]
    with pytest.raises(TypeError, match="must be a str"):
        workspace[0] = array


def test_nets_and_onnx_models_read_what_earlier_ones_wrote():
    workspace = dt.Workspace()
    double = dt.load(net(op("Sum", "x x", "inner"), op("Copy", "inner", "x"), outputs="x"))
    with pytest.raises(ValueError, match='reads "x", which is not in the workspace'):
        workspace.run(double)
    relu = make_model([node("Relu", ["x"], ["y"])], {"x": (np.float32, [2])})
    for model in dt.load(net(fill("x", [1, -1]))), double, dt.load(relu.SerializeToString()):
        workspace.run(model)
    stored = {name: array.tolist() for name, array in workspace.items()}
    assert stored == {"inner": [2, -2], "x": [2, -2], "y": [2, 0]}


def test_a_table_from_the_init_net_is_carried_on_but_never_changed():
    step = dt.load(net(ADD_ROWS), init=net(fill("table", [1, 2])))
    for _ in range(2):
        workspace = dt.Workspace({"ids": [[0]], "rows": np.float32([10])})
        for total in 11, 21, 31:
            workspace.run(step)
            assert workspace["table"].tolist() == [total, 2]


def test_threads_take_turns():
    workspace = dt.Workspace({"table": [0], "ids": [[0]], "rows": [1]})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(workspace.run, [dt.load(net(ADD_ROWS))] * 200))
    assert workspace["table"] == 200


TABLES = st.sampled_from("abc")
KINDS = st.sampled_from(["ScatterNdAdd", "ScatterRows", "Copy", "Flatten", "Sum"])


@given(st.lists(st.tuples(KINDS, TABLES, TABLES, TABLES), min_size=1, max_size=6), st.booleans())
def test_working_in_place_gives_what_separate_blobs_would(steps, ends_badly):
    arrays = {name: np.arange(6).reshape(3, 2) * ord(name) for name in "abc"}
    arrays |= {"ids": np.array([[2], [0], [2]]), "beyond": np.array([3])}
    workspace, expected, ops = dt.Workspace(arrays), dict(arrays), []
    for kind, table, other, output in steps:
        result = expected[table].copy()
        if kind == "ScatterNdAdd":
            np.add.at(result, [2, 0, 2], expected[other])
        elif kind == "ScatterRows":
            result[[0, 2]] = expected[other][1:]
        elif kind == "Sum":
            result += expected[other]
        expected[output] = result
        inputs = {"Copy": table, "Flatten": table, "Sum": f"{table} {other}"}
        ops.append(op(kind, inputs.get(kind, f"{table} ids {other}"), output))

    if ends_badly:
        with pytest.raises(IndexError):
            workspace.run(dt.load(net(*ops, op("Gather", f"{output} beyond", "found"))))
    else:
        workspace.run(dt.load(net(*ops)))
        for name, array in dt.load(net(*ops, inputs=" ".join(arrays))).run(arrays).items():
            assert_same(array, expected[name])
    assert workspace.keys() == arrays.keys()
    for name, array in (arrays if ends_badly else expected).items():
        assert_same(workspace[name], array)
