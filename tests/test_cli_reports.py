"""`demitasse inspect` and `demitasse bench`."""

import contextlib
import fcntl
import json
import os
import struct
import termios

import numpy as np
import pytest
from onnx_models import node
from random_networks import Network

NODES = [node("Add", ["x", "x"], ["twice"], "double"), node("Softmax", ["twice"], ["y"], "scale")]


def report(command, *arguments):
    return json.loads(command(*arguments, "model.onnx", "--json").stdout)


@pytest.mark.parametrize("batch", [1, None])
def test_inspect_lists_ports_and_steps(command, batch):
    command.model(NODES, {"x": ("f4", [batch, 3])})
    found = report(command, "inspect")
    port = {"name": "x", "dtype": "float32", "shape": [batch, 3], "size_names": [None, None]}
    assert found["inputs"] == [port]
    assert [output["name"] for output in found["outputs"]] == ["y"]
    steps = [(step["name"], step["operator"], step["shape"]) for step in found["steps"]]
    assert steps == [("double", "Add", [1, 3]), ("scale", "Softmax", [1, 3])]

    text = command("inspect", "model.onnx", "--threads", "1").stdout
    assert f"x: float32 [{batch or '?'}, 3]" in text
    assert "double  Add       float32 [1, 3]" in text


def test_open_sizes_need_an_example(command):
    command.model(NODES, {"x": ("f4", [1, None])})
    done = command("inspect", "model.onnx")
    assert "x: float32 [1, ?]" in done.stdout
    assert "--input" in done.stderr
    assert report(command, "inspect")["steps"] is None
    assert "--input" in command("bench", "model.onnx", status=1).stderr

    np.save("x.npy", np.zeros((1, 5), "f4"))
    assert report(command, "inspect", "--input", "x.npy")["steps"][0]["shape"] == [1, 5]
    assert report(command, "bench", "--input", "x.npy", "--runs", "1")["steps"][0]["shape"] == [
        1,
        5,
    ]


def test_bench_times_the_model_and_its_steps(command):
    command.model(NODES, {"x": ("f4", [None, 300])})
    found = report(command, "bench", "--threads", "3", "--runs", "7")
    assert (found["threads"], found["runs"]) == (3, 7)
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": [1, 300]}]
    assert 0 < found["min_seconds"] <= found["median_seconds"] < 1
    assert [step["name"] for step in found["steps"]] == ["double", "scale"]
    assert all(step["median_seconds"] > 0 for step in found["steps"])

    text = command("bench", "model.onnx", "--threads", "1").stdout
    assert f"threads  1, with {found['instruction_set']}" in text
    assert " ".join(found["cpu_features"]) in text
    for table in text.split("by kind"):
        shares = [float(word[:-1]) for word in table.split() if word.endswith("%")]
        assert sum(shares) == pytest.approx(100, abs=0.2)


@pytest.fixture
def long_names(command):
    """Two chains of 20 pointwise operators, each before a softmax."""
    operators = 2 * [*(10 * ["Sigmoid", "Tanh"]), "Softmax"]
    nodes = [
        node(kind, [f"v{at}"], [f"v{at + 1}"], 9 * "/a/long/path" + str(at))
        for at, kind in enumerate(operators)
    ]
    command.model(nodes, {"v0": ("f4", [1, 8])})
    return command


def test_bench_sums_the_steps_of_each_kind(long_names):
    found = report(long_names, "bench", "--runs=3")
    kinds = {kind["kind"]: (kind["steps"], kind["seconds"]) for kind in found["kinds"]}
    for kind, is_softmax in ("Softmax", True), ("fused pointwise", False):
        steps = [step for step in found["steps"] if (step["operator"] == "Softmax") == is_softmax]
        total = sum(step["median_seconds"] for step in steps)
        assert kinds.pop(kind) == (len(steps), pytest.approx(total))
    assert not kinds


@pytest.mark.parametrize("arguments", [["inspect"], ["bench", "--runs=1"]])
def test_reports_fit_a_terminal(long_names, arguments):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    long_names(*arguments, "model.onnx", stdout=terminal)
    text = b""
    os.set_blocking(screen, False)
    os.close(terminal)
    with contextlib.suppress(OSError):
        while part := os.read(screen, 4096):
            text += part
    os.close(screen)
    assert "Sigmoid+Tanh+Sigmoid" in text.decode()
    assert max(map(len, text.decode().splitlines())) <= 80


def test_bench_times_the_float_steps_that_a_nan_falls_back_on(command):
    net, x = Network(), np.float32([[1, np.nan]])
    net.add("MatMul", net.quant(net.add("Relu", "x"), 1, 2), np.eye(2))
    (command.folder / "model.onnx").write_bytes(net.serialize({"x": x}))
    np.save(command.folder / "x.npy", x)
    done = command("bench", "model.onnx", "--input=x.npy", "--runs=2", "--json")
    steps = json.loads(done.stdout)["steps"]
    assert [step["operator"] for step in steps] == ["Relu", "Quant", "MatMul"]
    assert all(step["median_seconds"] > 0 for step in steps)
