"""How ONNX files store tensors and graphs, and how bad ones are refused."""

import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto, helper, numpy_helper
from onnx_models import make_model, node

import demitasse as dt

X = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.array([10, 20, 30], np.float32)
DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]


def adder():
    return make_model([node("Add", ["x", "b"], ["y"])], {"x": X}, constants={"b": B})


def load(model):
    return dt.load(model.SerializeToString())


def read_back(tensor):
    """The tensor, by way of a model that only outputs it."""
    model = make_model([node("Identity", [tensor.name], ["y"])], {})
    model.graph.initializer.append(tensor)
    return load(model).run({})["y"]


@pytest.mark.parametrize("dtype", [np.dtype(code) for code in DTYPES], ids=str)
def test_raw_and_typed_fields(dtype):
    ends = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [-1.5, 0]
    array = np.array([ends, [1, 2]], dtype)
    typed = helper.make_tensor("t", helper.np_dtype_to_tensor_dtype(dtype), [2, 2], array.ravel())
    for tensor in typed, numpy_helper.from_array(array, "t"):
        np.testing.assert_array_equal(read_back(tensor), array, strict=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [3], "raw_data": b"ab"}, "takes 3 bytes, but 2 are stored"),
        ({"dims": [1 << 40], "int32_data": [1]}, "but 1 are stored"),
        ({"dims": [-1]}, "cannot be negative"),
        ({"dims": [1], "int32_data": [256]}, "256, which does not fit in uint8"),
        ({"data_type": TensorProto.COMPLEX64}, "complex"),
    ],
)
def test_bad_tensors(fields, message):
    with pytest.raises(ValueError, match=f'initializer "t": .*{message}'):
        read_back(TensorProto(**{"name": "t", "data_type": TensorProto.UINT8, **fields}))


def test_sparse_initializers():
    def run(indices):
        values, indices = numpy_helper.from_array(B[:2], "b"), np.array(indices, np.int64)
        model = make_model([node("Identity", ["b"], ["y"])], {})
        sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [2, 3])
        model.graph.sparse_initializer.append(sparse)
        return load(model).run({})["y"].tolist()

    assert run([1, 5]) == run([[0, 1], [1, 2]]) == [[0, 10, 0], [0, 0, 20]]
    with pytest.raises(ValueError, match="outside"):
        run([[0, 1], [0, 3]])


def test_external_data(tmp_path, monkeypatch):
    model = adder()
    model.graph.initializer.insert(0, numpy_helper.from_array(X, "unused"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    monkeypatch.chdir(tmp_path)
    for path in tmp_path / "m.onnx", "m.onnx":
        np.testing.assert_array_equal(dt.load(path).run({"x": X})["y"], X + B)
    with pytest.raises(ValueError, match="loaded by its path"):
        dt.load((tmp_path / "m.onnx").read_bytes())


@pytest.mark.parametrize(
    ("entries", "error", "message"),
    [
        ({"location": "../outside"}, ValueError, "inside the model's folder"),
        ({"location": "{root}/outside"}, ValueError, "inside the model's folder"),
        ({"location": "link"}, ValueError, "leads out of the model's folder"),
        ({"location": "up/outside"}, ValueError, "leads out of the model's folder"),
        ({"location": "."}, ValueError, "not a file"),
        ({"location": "missing"}, FileNotFoundError, "missing"),
        ({"location": "data", "offset": "1"}, ValueError, "has only 12 bytes"),
        ({"location": "data", "offset": str(2**64 - 1)}, ValueError, "has only 12 bytes"),
        ({"location": "data", "offset": "-4"}, ValueError, "count of bytes"),
        ({"location": "data", "length": "8"}, ValueError, "takes 12 bytes"),
        ({}, ValueError, "no location"),
    ],
)
def test_bad_external_data(tmp_path, entries, error, message):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in folder / "data", tmp_path / "outside":
        path.write_bytes(B.tobytes())
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to("..")
    model = adder()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value.format(root=tmp_path))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(error, match=message):
        dt.load(folder / "m.onnx")
    if entries:
        with pytest.raises(error, match=message):
            dt.compress(folder / "m.onnx", folder / "small.onnx", bits=4)


def cache_model(repository):
    """Save a model as the Hugging Face cache does, and give the folder of its two links."""
    folder = repository / "snapshots/main/onnx"
    folder.mkdir(parents=True)
    (repository / "blobs").mkdir()
    onnx.save(
        adder(), folder / "m.onnx", save_as_external_data=True, location="data", size_threshold=0
    )
    for name in "m.onnx", "data":
        move_behind_link(folder / name, repository / "blobs" / name)
    return folder


def move_behind_link(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


@pytest.mark.parametrize("shared", [[], ["data"], ["data", "m.onnx"]])
def test_external_data_in_a_hub_cache(tmp_path, monkeypatch, shared):
    folder = cache_model(tmp_path / "models--a--b")
    for name in shared:
        move_behind_link(
            tmp_path / "models--a--b/blobs" / name, tmp_path / "blobs" / name[0] / name
        )
        (tmp_path / "blobs/.huggingface-shared-blobs").touch()
    dt.compress(folder / "m.onnx", tmp_path / "small.onnx", bits=4)
    monkeypatch.chdir(folder)
    for path in folder / "m.onnx", "m.onnx", tmp_path / "small.onnx":
        np.testing.assert_array_equal(dt.load(path).run({"x": X})["y"], X + B)


@pytest.mark.parametrize(
    ("moved", "target"),
    [
        ("a/blobs/data", "outside"),
        ("a/blobs/data", "b/blobs/data"),
        ("a/blobs/data", "blobs/unmarked/data"),
        ("a/blobs/m.onnx", "outside"),
    ],
)
def test_a_hub_cache_is_no_way_out(tmp_path, moved, target):
    folder = cache_model(tmp_path / "a")
    move_behind_link(tmp_path / moved, tmp_path / target)
    with pytest.raises(ValueError, match="leads out of the model's folder"):
        dt.load(folder / "m.onnx")


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    folder, store = tmp_path / "links", tmp_path / "store"
    folder.mkdir()
    model = folder / "m.onnx"
    onnx.save(adder(), model, save_as_external_data=True, location="data", size_threshold=0)
    move_behind_link(folder / "data", store / ".hidden")
    with pytest.raises(ValueError, match="leads out of the model's folder"):
        dt.load(model)
    move_behind_link(model, store / "model")
    np.testing.assert_array_equal(dt.load(model).run({"x": X})["y"], X + B)
    with pytest.raises(ValueError, match="hidden file"):
        dt.compress(model, tmp_path / "small.onnx", bits=4)


def test_only_a_model_that_is_a_blob_may_read_blobs(tmp_path):
    folder = cache_model(tmp_path)
    (folder / "copy.onnx").write_bytes((folder / "m.onnx").read_bytes())
    with pytest.raises(ValueError, match="leads out of the model's folder"):
        dt.load(folder / "copy.onnx")


def test_a_file_cut_anywhere_is_refused():
    whole = adder().SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(ValueError, match=r"cut off|empty"):
            dt.load(whole[:length])


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
    return file.getvalue()


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (b"GGUF\3\0\0\0", "a GGUF model"),
        (b"\x1c\0\0\0TFL3\x14\0", "a TFLite model"),
        (b"\x89HDF\r\n\x1a\n", "HDF5, as Keras"),
        (zipped("metadata.json", "config.json"), "a Keras model"),
        (zipped("archive/data.pkl"), "a PyTorch file"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a PyTorch file"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 4), "a PyTorch file"),
        (zipped("m/data/weights/model_weights_config.json"), "a PyTorch file"),
        (b"\x80\x02ctorch.nn.modules.linear\nLinear\n", "a PyTorch file"),
        (b"\x80\x02ckeras.src.models.sequential\nSequential\n", "a Keras model"),
        (pickle.dumps([1, 2]), "a Python pickle"),
        (b'{"module": "keras", "class_name": "Sequential"}', "the JSON of a Keras model"),
        (b"\x08\x01\x12\x04\n\x02\x12\0", "a TensorFlow SavedModel"),
        (b"\n\x10\n\x01x\x12\x0bPlaceholder", "a TensorFlow graph"),
        (zipped("model.onnx"), "a zip archive"),
        (safetensors.numpy.save({"w": np.zeros(3)}), "a safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_programs_file_is_named(file, name):
    with pytest.raises(ValueError, match=f"the file is {name}"):
        dt.load(file)


def test_a_git_lfs_pointer_is_named():
    with pytest.raises(ValueError, match="Git LFS pointer"):
        dt.load(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


def test_exporters_quirks():
    nodes = [node("Mul", ["sum", "b"], ["y"]), node("Add", ["x", "b"], ["sum"])]
    model = make_model(nodes, {"x": X, "b": B}, outputs=["y"], constants={"b": B}, opset=9)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [7]))
    outputs = load(model).run({"x": X}, fetch=["y", "sum"])
    np.testing.assert_array_equal(outputs["sum"], X + B)
    np.testing.assert_array_equal(outputs["y"], (X + B) * B)


def test_every_unsupported_operator_is_listed_once():
    nodes = [
        node("Det", ["x"], ["a"]),
        node("Add", ["a", "a"], ["b"], domain="com.example"),
        node("Det", ["b"], ["y"]),
    ]
    with pytest.raises(ValueError, match=r"not supported: Det, com\.example\.Add$"):
        load(make_model(nodes, {"x": X}))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", ["x", "z"], ["y"])], 'nothing defines its input "z"'),
        ([node("Add", ["x", "y"], ["z"]), node("Add", ["x", "z"], ["y"])], "cycle"),
        ([node("Identity", ["x"], ["y"])] * 2, '"y" is defined twice'),
        ([node("Identity", ["x"], ["x"])], '"x" is defined twice'),
        ([node("Identity", ["x"], ["z"])], 'nothing defines the output "y"'),
        ([node("Add", ["", "x"], ["y"])], "input 0 is missing"),
        ([node("Identity", ["x", "x"], ["y"])], "at most 1"),
        ([node("Identity", ["x"], ["y", "z"])], 'output 1, "z", is not supported'),
        ([node("Add", ["x", "x"], ["y"], broadcast=1)], '"broadcast" is not supported'),
        ([node("Flatten", ["x"], ["y"], axis="one")], '"axis" must be an integer'),
        ([node("Pad", ["x"], ["y"], mode="odd")], '"odd", but must be one of'),
    ],
)
def test_bad_graphs(nodes, message):
    with pytest.raises(ValueError, match=message):
        load(make_model(nodes, {"x": X}, outputs=["y"]))


def test_an_old_opset_is_refused_where_its_rules_differ():
    transpose = make_model([node("Transpose", ["x"], ["y"])], {"x": X}, opset=6)
    np.testing.assert_array_equal(load(transpose).run({"x": X})["y"], X.T)
    with pytest.raises(ValueError, match="opset 6, but Add needs 7"):
        load(make_model([node("Add", ["x", "x"], ["y"])], {"x": X}, opset=6))
