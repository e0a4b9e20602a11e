"""Nothing writes over a file that it reads."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from caffe2_nets import net, op
from onnx_models import make_model, node

import demitasse as dt

X = np.random.default_rng(0).random((4, 64), "f4")


@pytest.fixture
def files(command):
    """Every name ends as an output's may. No file may have changed afterwards."""
    weights = {"w": np.random.default_rng(1).random((64, 64), "f4")}
    model = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": X[:1]}, None, weights)
    onnx.save(model, "model.npz", "protobuf", save_as_external_data=True, location="data.npz")
    Path("in/deep").mkdir(parents=True)
    np.savez("x.npz", x=X)
    np.save("in/deep/x.npy", X)
    Path("soft.npz").symlink_to("x.npz")
    Path("alias").symlink_to("in")
    os.link("x.npz", "hard.npz")
    before = {path: path.read_bytes() for path in Path().rglob("*.np?")}
    yield
    assert {path: path.read_bytes() for path in Path().rglob("*.np?")} == before


@pytest.mark.parametrize(
    "verb", [["run", "--input"], ["compress", "--bits=8", "--calibrate"]], ids=["run", "compress"]
)
@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("x.npz", "model.npz"),
        ("x.npz", "data.npz"),
        ("x.npz", "x.npz"),
        ("x=x.npz", "in/../x.npz"),
        ("x.npz", "soft.npz"),
        ("soft.npz", "x.npz"),
        ("x.npz", "hard.npz"),
        ("in", "alias/deep/x.npy"),
    ],
)
def test_a_command_keeps_what_it_reads(command, files, verb, source, output):
    done = command(verb[0], "model.npz", *verb[1:], source, "--output", output, status=1)
    assert "would replace" in done.stderr


def test_run_keeps_the_init_net(command, files):
    init = net(op("ConstantFill", "", "b", shape=[64]))
    Path("init.png").write_bytes(init)
    Path("net").write_bytes(net(op("Mul", "x x", "y")))
    done = command("run", "net", "--init=init.png", "--input=x.npz", "--output=init.png", status=1)
    assert "would replace" in done.stderr
    assert Path("init.png").read_bytes() == init


def test_python_keeps_the_files_of_open_samples(files):
    mapped = np.load("in/deep/x.npy", mmap_mode="r")
    with np.load("x.npz") as archive:
        for samples, output in [
            (archive, "soft.npz"),
            (mapped, "in/deep/x.npy"),
            (list(mapped), "in/deep/x.npy"),
            ([(mapped,)], "in/deep/x.npy"),
            ({"x": np.asarray(mapped)[:2]}, "in/deep/x.npy"),
        ]:
            with pytest.raises(ValueError, match="a file of the samples"):
                dt.compress("model.npz", output, 8, samples)
