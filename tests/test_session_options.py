"""ONNX Runtime's options that change a result, with ONNX Runtime as the reference."""

import os
import pickle
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx_models import make_model, node
from versions import needs

import demitasse as dt

FEED = {"x": np.float32([1, 2])}
ONES, TENS = np.float32([1, 1]), np.float32([10, 20])
VALUE = ort.OrtValue.ortvalue_from_numpy(TENS)
NODES = [node("Mul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["y"])]
FILES_IN_MEMORY = needs("onnxruntime", "1.24", "cannot take external files from memory")


def affine(inputs=FEED):
    return make_model(NODES, inputs, constants={"w": ONES, "b": ONES})


def assert_both_give(expected, source, options=None, run_options=None):
    for make in ort.InferenceSession, dt.InferenceSession:
        assert make(source, options).run(None, FEED, run_options)[0].tolist() == expected


def external(folder):
    path = folder / "model.onnx"
    settings = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(affine(), path, save_as_external_data=True, **settings)
    return path


@pytest.mark.parametrize("form", ["initializer", "default", "constant", "path"])
def test_an_added_initializer_replaces_the_files(form, tmp_path):
    model = affine(FEED | {"w": ONES} if form == "default" else FEED)
    if form == "constant":
        model.graph.node.insert(0, node("Constant", [], ["w"], value=model.graph.initializer[0]))
        del model.graph.initializer[0]
    onnx.save(model, path := tmp_path / "model.onnx")
    options = ort.SessionOptions()
    options.add_initializer("w", VALUE)
    options.add_initializer("of another model", VALUE)
    assert_both_give([11, 41], path if form == "path" else path.read_bytes(), options)


def test_a_path_may_be_made_of_bytes(tmp_path):
    onnx.save(affine(), tmp_path / "model.onnx")
    [entry], options = os.scandir(bytes(tmp_path)), ort.SessionOptions()
    options.add_initializer("w", VALUE)
    assert dt.InferenceSession(entry, options).run(None, FEED)[0].tolist() == [11, 41]


def test_a_weight_of_another_type_is_refused():
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.int32([1, 2]))
    options.add_initializer("w", value)
    with pytest.raises(TypeError, match="int32 for the initializer 'w'"):
        dt.InferenceSession(affine(), options)


@FILES_IN_MEMORY
def test_external_data_comes_from_the_options_or_else_the_files(tmp_path):
    path, data = external(tmp_path), TENS.tobytes()
    plain, values, files = (ort.SessionOptions() for _ in range(3))
    values.add_external_initializers(["w", "b"], [VALUE, VALUE])
    files.add_external_initializers_from_files_in_memory(["w", "b"], [data, data], [8, 8])
    assert_both_give([2, 3], path, plain)
    for options in values, files:
        assert_both_give([20, 60], path, options)
        assert_both_give([20, 60], path.read_bytes(), options)


@FILES_IN_MEMORY
def test_replacing_only_some_external_data_is_refused(tmp_path):
    path, data = external(tmp_path), TENS.tobytes()
    added, values, files = (ort.SessionOptions() for _ in range(3))
    added.add_initializer("w", VALUE)
    values.add_external_initializers(["w"], [VALUE])
    files.add_external_initializers_from_files_in_memory(["w"], [data], [8])
    for options in added, values, files:
        with pytest.raises(ValueError, match=r"sess_options.* in the model"):
            dt.InferenceSession(path, options)


def test_reading_the_options_writes_nothing(tmp_path, monkeypatch, capfd):
    path, options = external(tmp_path), ort.SessionOptions()
    monkeypatch.chdir(tmp_path)
    options.optimized_model_filepath, options.enable_profiling = "optimized.onnx", True
    before = set(tmp_path.iterdir())
    dt.InferenceSession(path, options)
    assert (set(tmp_path.iterdir()), capfd.readouterr()) == (before, ("", ""))
    assert (options.optimized_model_filepath, options.enable_profiling) == ("optimized.onnx", True)


def test_an_active_adapter_is_applied(tmp_path):
    contents, adapter, options = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    contents.set_parameters({"w": VALUE})
    contents.export_adapter(path := str(tmp_path / "a.onnx_adapter"))
    adapter.Load(path)
    file = affine(FEED | {"w": ONES}).SerializeToString()
    assert_both_give([2, 3], file, run_options=options)
    options.add_active_adapter(adapter)
    assert_both_give([11, 41], file, run_options=options)
    session = dt.InferenceSession(file)
    with pytest.raises(ValueError, match="both by input_feed and by an adapter"):
        session.run(None, FEED | {"w": ONES}, options)
    assert pickle.loads(pickle.dumps(session)).run(None, FEED)[0].tolist() == [2, 3]
    with pytest.raises(ValueError, match="cannot apply run_options"):
        dt.InferenceSession(affine()).run(None, FEED, options)


def test_terminate_ends_a_run_before_or_after_it_starts():
    nodes = [node("MatMul", [f"v{at}", "v0"], [f"v{at + 1}"]) for at in range(1000)]
    session = dt.InferenceSession(make_model(nodes, {"v0": ("f4", ["n", "n"])}), threads=1)
    options, small = ort.RunOptions(), {"v0": np.eye(2, dtype="f4")}
    assert session.run(None, small, options)[0].tolist() == [[1, 0], [0, 1]]
    threading.Timer(0.3, setattr, (options, "terminate", True)).start()
    for feed in {"v0": np.eye(1024, dtype="f4")}, small:
        with pytest.raises(RuntimeError, match="terminate is set"):
            session.run(None, feed, options)
