"""`--input` with a folder or a glob, and ONNX's tensor files."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors
from command import assert_same
from onnx_models import node
from PIL import Image

X = np.arange(6, dtype="f4").reshape(3, 2)


@pytest.fixture
def folder(command):
    command.identity("f4", [None, 2])
    Path("in/c").mkdir(parents=True)
    for name, row in zip(["a", "b", "c/a"], X, strict=True):
        np.save(f"in/{name}.npy", row)
    for stray in ".DS_Store", "._a.npy", "notes.txt":
        Path("in", stray).write_text("BM is how a bitmap starts")
    return command


def test_a_folder_gives_its_files_in_order(folder):
    for argument in "in", "x=in":
        assert_same(folder.outputs("--input", argument)["y"], X)
        assert 'skipped "in/.DS_Store", "in/._a.npy", "in/notes.txt"' in folder.notes


def test_a_glob_gives_many_files_to_one_flag(folder):
    assert_same(folder.outputs("--input", *sorted(Path("in").iterdir()))["y"], X)
    assert '"in/notes.txt"' in folder.notes


def test_saved_results_say_which_file_each_row_is(folder):
    np.save("in/é.npy", X[:2])
    files = ["in/a.npy", "in/b.npy", "in/c/a.npy", "in/é.npy[0]", "in/é.npy[1]"]
    assert folder.outputs("--input=in")["files"].tolist() == files
    assert folder.run("--input=in", "--output=y.npy").stdout.splitlines() == files
    folder.run("--input=in", "--output=y.safetensors")
    with safetensors.safe_open("y.safetensors", "np") as saved:
        assert json.loads(saved.metadata()["files"]) == files
    # The names do not keep the results from feeding another model.
    folder.run("--input=out.npz", "--output=again.npy")
    assert_same(np.load("again.npy"), np.load("y.npy"))
    folder.model([node("Identity", ["x"], ["files"])], {"x": ("f4", [None, 2])}, ["files"])
    assert folder.outputs("--input=in")["_files"].tolist() == files


def test_every_unreadable_image_is_named_or_left_out(folder):
    Image.new("L", (2, 1)).save("in/d.png")
    Path("in/0.jpg").touch()
    Path("in/e.png").write_bytes(Path("in/d.png").read_bytes()[:40])
    told = folder.refusal("--input=in")
    saved = folder.outputs("--input=in", "--skip-unreadable")
    assert saved["files"].tolist() == ["in/a.npy", "in/b.npy", "in/c/a.npy", "in/d.png"]
    assert all(name in told and name in folder.notes for name in ["0.jpg", "e.png"])
    # The later images of two inputs would no longer pair up.
    folder.model([node("Add", ["a", "b"], ["y"])], dict.fromkeys("ab", ("f4", [None, 2])))
    assert "0.jpg" in folder.refusal("--input=a=in", "--input=b=in", "--skip-unreadable")


def test_the_model_may_follow_the_flag(folder):
    folder("run", "--input", "in/a.npy", "--input", "in/b.npy", "model.onnx", "--output", "y.npy")
    assert_same(np.load("y.npy"), X[:2])
    assert "<MODEL>" in folder("run", "--input", "in/a.npy", status=2).stderr


def test_a_model_after_a_glob_gets_a_tip(folder):
    done = folder("run", "--input", "in/a.npy", "in/b.npy", "model.onnx", status=2)
    assert "put MODEL before --input" in done.stderr


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("x.csv", b"1,2", "is not a .npy"),
        ("x.pkl", b"\x80\x04N.", "pickled"),
        ("x.bin", b"", "empty"),
        ("output_0.pb", b"other", "is not a .npy"),
        ("x.txt", b"P1\nP2\nP3\n", "is not a .npy"),
    ],
)
def test_a_file_with_a_flag_to_itself_is_never_skipped(folder, name, contents, cause):
    Path(name).write_bytes(contents)
    assert cause in folder.refusal("--input", "in/a.npy", "in/b.npy", "--input", name)
    assert_same(folder.outputs("--input", "in/a.npy", "--input", name, "in/b.npy")["y"], X[:2])
    flags = ["--bits=4", "--output=small.onnx", "--calibrate=in/a.npy", "--calibrate", name]
    assert cause in folder("compress", "model.onnx", *flags, status=1).stderr


def test_a_hidden_link_that_leads_nowhere_is_skipped(folder):
    Path("in/.#a.npy").symlink_to("nowhere")
    for files in ["in"], sorted(Path("in").iterdir()):
        assert_same(folder.outputs("--input", *files)["y"], X)
        assert ".#a.npy" in folder.notes
    Path("in/d.npy").symlink_to("nowhere")
    assert "d.npy" in folder.refusal("--input", "in")


def test_no_sample_is_dropped_in_silence(folder):
    Path("empty").mkdir()
    assert "holds no image" in folder.refusal("--input", "empty")
    assert "no file of --input" in folder.refusal("--input", "in/notes.txt", "in/.DS_Store")
    Path("in/photo.HEIC").write_text("not supported")
    assert "photo.HEIC" in folder.refusal("--input", "in")
    Path("in/photo.HEIC").unlink()
    Path("in/c/loop").symlink_to("..")
    assert "loop" in folder.refusal("--input", "in")


@pytest.mark.parametrize(
    "tensor",
    [
        onnx.numpy_helper.from_array(X, "other"),
        onnx.numpy_helper.from_array(np.ones((200, 1), bool)),
        onnx.numpy_helper.from_array(np.array(-5, "i8")),
        onnx.helper.make_tensor("x", onnx.TensorProto.INT8, [2], [-3, 4]),
    ],
)
def test_an_onnx_tensor(command, tensor):
    expected = onnx.numpy_helper.to_array(tensor)
    command.identity(expected.dtype, None)
    onnx.save_tensor(tensor, "x.pb")
    assert_same(command.outputs("--input", "x.pb")["y"], expected)
    Path("x.pb").write_bytes(Path("x.pb").read_bytes()[:-1])
    assert "cut off" in command.refusal("--input", "x.pb")
    assert "is not a .npy" in command.refusal("--input", "model.onnx")


@pytest.mark.parametrize("names", [["b", "a", "y"], [None] * 3])
def test_a_folder_of_onnx_test_data(command, names):
    command.model([node("Sub", ["a", "b"], ["y"])], {"a": X, "b": X})
    Path("set").mkdir()
    for file, name, array in zip(
        ["input_0", "input_1", "output_0"], names, [X, 3 * X, X], strict=True
    ):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), f"set/{file}.pb")
    assert_same(command.outputs("--input", "set")["y"], 2 * X if names[0] else X - 3 * X)
