"""Standing in for ONNX Runtime and qonnx, and the Python forms of a model."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from caffe2_nets import fill, net, op
from onnx_models import make_model, node

import demitasse as dt
import demitasse.qonnx
from demitasse.qonnx import execute_onnx

ROOT = Path(__file__).resolve().parent.parent
X = np.float32([[1, -2, 3], [-4, 5, 6]])
W = np.float32([[1, 2], [3, -4], [5, 6]])


def dense():
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Relu", ["h"], ["r"]),
        node("ArgMax", ["r"], ["y"], axis=1),
    ]
    model = make_model(nodes, {"x": ("f4", ["batch", 3])}, constants={"w": W})
    del model.graph.output[:]
    model.graph.output.extend(
        [
            onnx.helper.make_tensor_value_info("r", onnx.TensorProto.FLOAT, ["batch", 2]),
            onnx.helper.make_tensor_value_info("y", onnx.TensorProto.INT64, ["batch", 1]),
        ]
    )
    return model


def script(make_session, path):
    """What a user of ONNX Runtime would write."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = make_session(
        path, sess_options=options, providers=["CPUExecutionProvider"], disabled_optimizers=[]
    )
    session.set_providers(["CPUExecutionProvider"], provider_options=[{}])
    ports = [
        (each.name, each.type, each.shape) for each in session.get_inputs() + session.get_outputs()
    ]
    feed = {session.get_inputs()[0].name: X}
    results = [*session.run(None, feed), *session.run([], feed), *session.run(["y", "r"], feed)]
    results += session.run(output_names=["y"], input_feed={"x": X.tolist()}, run_options=None)
    return ports, session.get_providers(), [(each.dtype, each.tolist()) for each in results]


def test_one_script_runs_on_both_engines(tmp_path):
    onnx.save(dense(), path := tmp_path / "model.onnx")
    for source in path, str(path), path.read_bytes():
        assert script(dt.InferenceSession, source) == script(onnxruntime.InferenceSession, source)


def test_a_session_refuses_what_it_cannot_do():
    with pytest.raises(TypeError, match="provider"):
        dt.InferenceSession(dense(), provider="CPU")
    with pytest.raises(ValueError, match="threads is 5000"):
        dt.InferenceSession(dense(), SimpleNamespace(intra_op_num_threads=5000))
    with pytest.raises(ValueError, match='"absent"'):
        dt.InferenceSession(dense()).run(["absent"], {"x": X})
    with pytest.raises(TypeError, match="must be a list"):
        dt.InferenceSession(dense()).run("y", {"x": X})


def test_importing_the_package_imports_no_other_engine():
    code = (
        "import sys, demitasse; print({'onnx', 'onnxruntime', 'qonnx', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("full", [False, True])
def test_execute_onnx_gives_what_qonnx_recorded(full):
    wrapper = SimpleNamespace(model=onnx.load(ROOT / "examples/digits/model.onnx"))
    x, y = (
        np.load(ROOT / f"tests/data/digits/{file}.npz")[name][:1]
        for file, name in [("inputs", "x"), ("expected", "y")]
    )
    context = execute_onnx(wrapper, {"x": x, "unknown": x}, full)
    np.testing.assert_allclose(context["y"], y, atol=1e-4)
    graph = wrapper.model.graph
    everything = {
        "",
        "x",
        *(each.name for each in graph.initializer),
        *(name for each in graph.node for name in each.output),
    }
    assert set(context) >= (everything if full else {"y"})
    assert "unknown" not in context


def test_execute_onnx_runs_part_of_a_graph_and_replaces_weights():
    model = dense()
    first, second, _ = model.graph.node
    context = execute_onnx(model, {"x": X, "w": -W}, return_full_exec_context=True)
    assert [context[name].tolist() for name in "xwh"] == [
        X.tolist(),
        (-W).tolist(),
        (X @ -W).tolist(),
    ]
    assert execute_onnx(model, {"h": X[:, :2]}, start_node=second)["r"].tolist() == [[1, 0], [0, 5]]
    context = execute_onnx(model, {"x": X}, True, end_node=first)
    assert (context["h"].tolist(), context["w"].tolist()) == ((X @ W).tolist(), W.tolist())
    assert not execute_onnx(model, {"x": X}, end_node=first)["r"].any()
    with pytest.raises(ValueError, match="input_dict lacks 'h'"):
        execute_onnx(model, {"x": X}, start_node=second)
    with pytest.raises(ValueError, match="must be a node of the model"):
        execute_onnx(model, {"x": X}, start_node=node("Abs", ["x"], ["z"]))


def test_execute_onnx_loads_again_only_after_an_edit(monkeypatch):
    loads, model = [], dense()
    model.doc_string = "a model that no other test has loaded"
    monkeypatch.setattr(
        demitasse.qonnx, "load", lambda *a, **k: loads.append(1) or dt.load(*a, **k)
    )
    for count, weights in enumerate([W, 2 * W], 1):
        model.graph.initializer[0].raw_data = weights.tobytes()
        for x in X, -X:
            assert (
                execute_onnx(model, {"x": x})["r"].tolist() == np.maximum(x @ weights, 0).tolist()
            )
        assert len(loads) == count


def test_a_model_is_pickled_with_its_file_and_its_options(tmp_path):
    onnx.save(dense(), path := tmp_path / "model.onnx")
    sources = [path, dense(), SimpleNamespace(model=dense()), bytearray(path.read_bytes())]
    pickles = [
        pickle.dumps(dt.load(each, max_memory=1 << 20, shared=iter(["x"]))) for each in sources
    ]
    path.unlink()
    for model in map(copy.deepcopy, map(pickle.loads, pickles)):
        assert model.run({"x": X})["r"].tolist() == np.maximum(X @ W, 0).tolist()
        with pytest.raises(MemoryError):
            model.run({"x": np.zeros((1 << 18, 3), "f4")})
    caffe2 = dt.load(net(op("Add", "x b", "y")), net(fill("b", X)))
    assert pickle.loads(pickle.dumps(caffe2)).run({"x": X})["y"].tolist() == (2 * X).tolist()


def test_a_name_does_not_pass_for_external_data(tmp_path):
    proto = make_model([node("Relu", ["location"], ["y"])], {"location": X})
    onnx.save(proto, path := tmp_path / "model.onnx")
    pickled = pickle.dumps(dt.load(path))
    path.unlink()
    assert pickle.loads(pickled).run({"location": X})["y"].tolist() == np.maximum(X, 0).tolist()


def test_a_pickle_never_stands_for_a_file_that_has_changed(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    onnx.save(dense(), path, save_as_external_data=True, size_threshold=0)
    monkeypatch.chdir(tmp_path)
    model = dt.load("model.onnx")
    os.chdir(ROOT)
    pickled = pickle.dumps(model)
    assert pickle.loads(pickled).run({"x": X})["r"].tolist() == np.maximum(X @ W, 0).tolist()
    onnx.save(dense(), path)
    with pytest.raises(pickle.PicklingError, match="has changed"):
        pickle.dumps(model)
    with pytest.raises(pickle.UnpicklingError, match="has changed"):
        pickle.loads(pickled)


def test_a_warning_at_load_points_to_the_caller():
    sign = node("BipolarQuant", ["r", "s"], ["y"], domain="qonnx.custom_op.general")
    model = make_model([node("Relu", ["x"], ["r"]), sign], {"x": X}, constants={"s": np.float32(1)})
    with pytest.warns(UserWarning, match="BipolarQuant") as caught:
        dt.load(model)
    assert caught[0].filename == __file__


def test_compress_takes_a_proto_and_names_a_wrong_form_of_samples(tmp_path):
    weights = np.random.default_rng(0).normal(size=(64, 64)).astype("f4")
    proto = make_model(
        [node("MatMul", ["x", "w"], ["y"])], {"x": ("f4", [None, 64])}, constants={"w": weights}
    )
    report = dt.compress(proto, tmp_path / "a.onnx", bits=4)
    dt.compress(proto.SerializeToString(), tmp_path / "b.onnx", bits=4)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert f"cosine={report.cosine}" in str(report)
    for samples in "x.npy", tmp_path / "x.npy":
        with pytest.raises(TypeError, match=r"calibrate .* a dict of arrays"):
            dt.compress(proto, tmp_path / "c.onnx", bits=4, calibrate=samples)
    with pytest.raises(TypeError, match="input_dict is of type ndarray"):
        execute_onnx(proto, weights)


def test_profile_times_each_step():
    model = dt.load(dense())
    steps, timed = model.steps(), model.profile({"x": X})
    assert [step.operator for step in timed] == [step.operator for step in steps]
    assert all(0 < step.seconds < 10 for step in timed)
    assert {step.seconds for step in steps} == {None}


def test_the_full_context_has_codes_of_4_bits():
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["codes"]),
        node("DequantizeLinear", ["codes", "scale", "zero"], ["y"]),
    ]
    model = make_model(nodes, {"x": X}, None, {"scale": np.float32(0.5)}, opset=21)
    model.graph.initializer.append(onnx.helper.make_tensor("zero", onnx.TensorProto.INT4, [], [0]))
    codes = np.clip(2 * X, -8, 7)
    context = execute_onnx(model, {"x": X}, True)
    assert (context["codes"].tolist(), context["y"].tolist()) == (
        codes.tolist(),
        (codes / 2).tolist(),
    )
    context = execute_onnx(model, {"x": X}, True, end_node=nodes[0])
    assert context["codes"].tolist() == codes.tolist()
