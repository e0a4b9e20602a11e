"""Inputs of an ONNX model that replace its initializers, against NumPy."""

import numpy as np
import onnx
import pytest
from onnx_models import make_model, node

import demitasse as dt

RANDOM = np.random.default_rng(0)
X, W, B = (np.float32(RANDOM.integers(-2, 3, shape)) for shape in [(2, 200), (200, 100), (100,)])


def layer(listed=True):
    inputs = {"x": X} | ({"w": W, "b": B} if listed else {})
    return make_model([node("Gemm", ["x", "w", "b"], ["y"])], inputs, constants={"w": W, "b": B})


def assert_gives(model, **given):
    values = {"w": W, "b": B} | given
    want = X @ values["w"] + values["b"]
    np.testing.assert_array_equal(model.run({"x": X} | given)["y"], want)


@pytest.mark.parametrize("source", ["bytes", "file", "external"])
def test_any_of_them_may_be_given_for_one_run(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "m.onnx", save_as_external_data=source == "external")
    model = dt.load(layer().SerializeToString() if source == "bytes" else "m.onnx")
    monkeypatch.chdir(tmp_path.parent)
    assert [port.name for port in model.inputs] == ["x"]
    assert [(port.name, port.dtype) for port in model.optional_inputs] == [("w", "f4"), ("b", "f4")]
    for given in {}, {"b": B + 1}, {"w": -W}, {"w": 2 * W, "b": np.float64(-B)}, {"b": B - 1}, {}:
        assert_gives(model, **given)
    with pytest.raises(ValueError, match=r'input "b" has shape \[3\]'):
        model.run({"x": X, "b": B[:3]})


def test_the_defaults_are_packed_as_constants_are():
    listed, plain = (dt.load(layer(each).SerializeToString()).steps() for each in (True, False))
    assert list(map(repr, listed)) == list(map(repr, plain))


def test_a_workspace_gives_them_too():
    workspace = dt.Workspace({"x": X, "b": B + 1})
    workspace.run(dt.load(layer().SerializeToString()))
    np.testing.assert_array_equal(workspace["y"], X @ W + B + 1)


@pytest.mark.parametrize("changed", ["m.onnx", "data"])
def test_a_file_that_has_changed_is_not_mixed_in(tmp_path, changed):
    path = tmp_path / "m.onnx"
    onnx.save(layer(), path, save_as_external_data=changed == "data", location="data")
    model = dt.load(path)
    assert_gives(model, w=-W)
    (tmp_path / changed).write_bytes(b"other")
    assert_gives(model)
    assert_gives(model, w=W + 1)
    with pytest.raises(ValueError, match=f'replacing .*"b".*{changed}" has changed'):
        model.run({"x": X, "b": B})


def test_other_initializers_are_constants():
    old = layer()
    old.ir_version = 3
    for model in old, layer(listed=False):
        with pytest.raises(ValueError, match='no input "b"'):
            dt.load(model.SerializeToString()).run({"x": X, "b": B})
