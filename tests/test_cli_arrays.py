"""Array files as NumPy and safetensors write them, and how they reach a model's inputs."""

import io
import os
import pickle
import random
import struct
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from command import assert_same
from onnx_models import node

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
X = np.arange(6, dtype=np.float32).reshape(2, 3) / 4


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def npy_with_header(text):
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(text)) + text.encode() + bytes(24)


def float_header(shape):
    return f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}"


def difference(command):
    command.model([node("Sub", ["a", "b"], ["y"])], {"a": X, "b": X})


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_in_either_byte_order_and_either_layout(command, dtype):
    x = (np.arange(24).reshape(2, 3, 4) * 37 % 101).astype(dtype)
    command.identity(dtype, x.shape)
    for byte_order in "<>":
        for layout in "CF":
            np.save("x.npy", x.astype(x.dtype.newbyteorder(byte_order), order=layout))
            assert_same(command.outputs("--input", "x.npy")["y"], x)
            assert command.notes == ""


@pytest.mark.parametrize("dtype", DTYPES)
def test_safetensors_in_and_out(command, dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    command.identity(dtype, x.shape)
    safetensors.numpy.save_file({"x": x}, "x.safetensors", metadata={"format": "np"})
    command.run("--input", "x.safetensors", "--output", "y.safetensors")
    assert_same(safetensors.numpy.load_file("y.safetensors")["y"], x)


def test_bfloat16_is_widened(command):
    command.identity("f4", [2, 3])
    header = b'{"x":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]}}'
    data = (X.view("u4") >> 16).astype("<u2").tobytes()
    Path("x").write_bytes(struct.pack("<Q", len(header)) + header + data)
    assert_same(command.outputs("--input", "x")["y"], X)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_header_version(command, version):
    command.identity("f4", [2, 3])
    Path("x.npy").write_bytes(npy(X, version))
    assert_same(command.outputs("--input", "x.npy")["y"], X)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 3), (2, 0, 3)])
def test_scalars_and_empty_arrays(command, shape):
    x = np.full(shape, 2.5, np.float32)
    command.identity("f4", None)
    np.save("x.npy", x)
    assert_same(command.outputs("--input", "x.npy")["y"], x)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("zip64", [False, True])
def test_an_archive_binds_by_name(command, monkeypatch, save, zip64):
    difference(command)
    with monkeypatch.context() as patch:
        if zip64:
            patch.setattr(zipfile, "ZIP64_LIMIT", 0)
        save("in.npz", b=X, a=3 * X)
    assert (b"PK\x06\x06" in Path("in.npz").read_bytes()) == zip64
    assert_same(command.outputs("--input", "in.npz")["y"], 2 * X)


def test_files_are_recognized_by_content(command):
    command.identity("f4", [2, 3])
    np.savez("in.npz", x=X)
    for contents in [npy(X), Path("in.npz").read_bytes(), safetensors.numpy.save({"x": X})]:
        Path("in.png").write_bytes(contents)
        assert_same(command.outputs("--input", "in.png")["y"], X)


def test_an_input_may_be_a_pipe(command):
    command.identity("f4", [2, 3])
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(npy(X))
    with open(reader, "rb") as pipe:
        assert_same(command.outputs("--input", "/dev/stdin", stdin=pipe)["y"], X)


def test_a_lone_array_binds_to_a_lone_input(command):
    command.identity("f4", [2, 3])
    np.savez("in.npz", X)
    assert_same(command.outputs("--input", "in.npz")["y"], X)


def test_extra_arrays_are_skipped_unread_if_every_input_is_bound(command):
    command.identity("f4", [2, 3])
    np.savez("in.npz", x=X, labels=np.array(["cat", None]))
    assert_same(command.outputs("--input", "in.npz")["y"], X)
    assert 'note: skipped ["labels"]' in command.notes


def test_a_misspelt_name_is_refused(command):
    difference(command)
    np.savez("in.npz", a=X, c=X)
    message = command.refusal("--input", "in.npz")
    assert 'input "b" is missing' in message
    assert '["c"]' in message


def test_names_choose_among_inputs(command):
    difference(command)
    np.save("x.npy", X)
    np.savez("both.npz", a=3 * X, b=9 * X)
    np.savez("lone.npz", X)
    assert_same(command.outputs("--input", "b=x.npy", "--input", "a=both.npz")["y"], 2 * X)
    assert_same(command.outputs("--input", "a=lone.npz", "--input", "b=both.npz")["y"], -8 * X)
    assert "--input NAME=FILE" in command.refusal("--input", "x.npy")
    assert 'no input "c"' in command.refusal("--input", "c=x.npy")
    assert '"absent.npy"' in command.refusal("--input", "a=absent.npy")


@pytest.mark.parametrize("path", ["a b.npy", "lr=0.1.npy", "x=1.npy", "données 数字.npy"])
@pytest.mark.parametrize("prefix", ["", "x="])
def test_awkward_paths(command, path, prefix):
    command.identity("f4", [2, 3])
    np.save(path, X)
    command.run("--input", prefix + path, "--output", f"out {path}")
    assert_same(np.load(f"out {path}"), X)


def test_an_input_name_may_hold_an_equals_sign(command):
    command.model([node("Identity", ["k=v"], ["y"])], {"k=v": X})
    np.save("x.npy", X)
    assert_same(command.outputs("--input", "k=v=x.npy")["y"], X)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("float64", "float32"), ("float16", "float32"), ("int32", "int64"), ("int64", "int32")],
)
def test_other_widths_are_converted_with_a_note(command, given, wanted):
    x = np.array([[-7.3, 0.1, 100.7]]).astype(given)
    command.identity(wanted, x.shape)
    np.save("x.npy", x)
    assert_same(command.outputs("--input", "x.npy")["y"], x.astype(wanted))
    assert command.notes == f'note: converted input "x" from {given} to {wanted}\n'


@pytest.mark.parametrize(
    ("x", "wanted", "message"),
    [
        (np.array([1, 2**40]), "i4", "element 1 is 1099511627776, which does not fit in int32"),
        (np.array([1e300, 0]), "f4", "does not fit in float32"),
        (np.array([1, 2], "u1"), "f4", "is uint8, but the model takes float32"),
        (np.array([1, 2], "f4"), "i8", "is float32, but the model takes int64"),
    ],
)
def test_conversions_that_could_change_the_meaning_are_refused(command, x, wanted, message):
    command.identity(wanted, [2])
    np.save("x.npy", x)
    assert message in command.refusal("--input", "x.npy")


@pytest.mark.parametrize("batch", [1, None])
def test_arrays_form_a_batch_with_or_without_their_batch_axis(command, batch):
    command.identity("f4", [batch, 3])
    np.save("row.npy", X[1])
    np.save("rows.npy", X)
    assert_same(command.outputs("--input", "row.npy")["y"], X[1:])
    assert_same(command.outputs("--input", "row.npy", "--input", "rows.npy")["y"], X[[1, 0, 1]])


def test_arrays_of_different_shapes_form_no_batch(command):
    command.identity("f4", [None, None])
    np.save("a.npy", X)
    np.save("b.npy", X.T)
    assert "cannot form a batch" in command.refusal("--input", "a.npy", "--input", "b.npy")


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ([1, 3, 4, 5], (2, 4, 5, 3), "channels last (NHWC)"),
        ([1, 3, 4, 5], (4, 5, 3), "channels last (NHWC)"),
        ([None, 4, 5, 3], (1, 3, 4, 5), "channels first (NCHW)"),
    ],
)
def test_the_other_channel_order_is_named(command, declared, given, message):
    command.identity("f4", declared)
    np.save("x.npy", np.zeros(given, "f4"))
    assert message in command.refusal("--input", "x.npy")


BAD_FILES = {
    "empty": (b"", "is empty"),
    "text": (b"1,2,3\n", "is not a .npy"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "pickle": (pickle.dumps(X), "pickled"),
    "objects": (npy(np.array([None])), "pickled"),
    "strings": (npy(np.array(["a"])), '"<U1"'),
    "complex": (npy(X.astype("c8")), '"<c8"'),
    "records": (npy(np.zeros(2, "f4,i4")), "records"),
    "short data": (npy(X)[:-1], "takes 24 bytes, but only 23"),
    "short header": (npy(X)[:40], "cut off"),
    "two arrays": (npy(X) * 2, "more data follows"),
    "huge": (npy_with_header(float_header((2**40, 3))), "cut off"),
    "overflow": (npy_with_header(float_header((2**63,) * 4)), "cut off"),
    "empty overflow": (npy_with_header(float_header((2**63, 2**63, 0))), "too large"),
    "negative": (npy_with_header(float_header((-1, 3))), "damaged"),
    "nested": (npy_with_header(float_header("(" * 100_000)), "damaged"),
    "short safetensors": (safetensors.numpy.save({"x": X})[:-1], "cut off"),
}


@pytest.mark.parametrize(("contents", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_files_are_refused(command, contents, message):
    command.identity("f4", [2, 3])
    Path("bad").write_bytes(contents)
    refusal = command.refusal("--input", "bad")
    assert '"bad"' in refusal
    assert message in refusal


def test_an_archive_is_checked_against_its_checksum(command):
    command.identity("f4", [2, 3])
    np.savez("in.npz", x=X)
    Path("in.npz").write_bytes(Path("in.npz").read_bytes().replace(X.tobytes(), (-X).tobytes()))
    assert "checksum" in command.refusal("--input", "in.npz")


def test_an_archive_cannot_declare_more_than_it_could_hold(command):
    command.identity("f4", [None])
    with zipfile.ZipFile("in.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_with_header(float_header((2**38,))))
        archive.getinfo("x.npy").file_size = 2**41
    assert "cannot expand" in command.refusal("--input", "in.npz")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
def test_random_damage_never_crashes(command, name):
    command.identity("f4", None)
    np.save("x.npy", np.asfortranarray(X))
    np.savez_compressed("x.npz", x=X)
    safetensors.numpy.save_file({"x": X}, "x.safetensors")
    whole, rng = Path(name).read_bytes(), random.Random(0)
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice(b"\x00\xff019,()")
        Path(name).write_bytes(damaged[: rng.choice([None, None, rng.randrange(len(whole))])])
        arguments = [command.program, "run", "model.onnx", "--input", name]
        done = subprocess.run(arguments, capture_output=True, timeout=60)
        assert done.returncode in (0, 1), done.stderr
