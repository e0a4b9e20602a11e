"""`demitasse verify`."""

from pathlib import Path

import numpy as np
import pytest
from onnx_models import node
from random_networks import Network

ROOT = Path(__file__).resolve().parent.parent
DIGITS, DATA = ROOT / "examples/digits", ROOT / "tests/data/digits"


def rows(done):
    return [line.split() for line in done.stdout.splitlines() if line.startswith("  ")][1:]


def test_every_layer_of_the_digits_model_is_checked_on_every_sample(command):
    images = [f"--input={DIGITS / name}" for name in ("3.png", "7.png")]
    done = command("verify", DIGITS / "model.onnx", *images)
    sizes = [784, 14 * 14 * 32, 14 * 14 * 64, 7 * 7 * 64, 576, 64, 10]
    assert [row[1:] for row in rows(done)] == [[str(2 * size), "0", "same"] for size in sizes]


def test_a_tie_shows_where_it_arises_and_nowhere_after(command):
    # Ten times 0.1 is 1 when it is one product, and just above 1 when it is added up in float32.
    net, x = Network(), np.zeros((400, 10), np.float32)
    x[0], x[1:200, :5] = 1, 1
    sums = net.add("MatMul", net.quant("x", 1, 1), np.full((10, 1), 0.1))
    net.add("MatMul", net.quant(sums, 1, 2, rounding_mode="CEIL"), [[5]])
    (command.folder / "model.onnx").write_bytes(net.serialize({"x": x}))
    np.save(command.folder / "x.npy", x)
    done = command("verify", "model.onnx", "--input", "x.npy")
    assert [(row[2], row[-1]) for row in rows(done)] == [
        ("0", "same"),
        ("1", "ties"),
        ("0", "same"),
    ]


@pytest.mark.parametrize(
    "follow",
    [
        lambda net, q: net.quant(q, 0.25, 4),
        lambda net, q: net.quant(net.add("Mul", q, net.add("Sigmoid", q)), 0.1, 6),
        lambda net, q: net.add("Exp", q),
    ],
    ids=["finer quantizer", "SiLU and a quantizer", "float"],
)
def test_a_tie_is_known_whatever_follows_its_quantizer(command, follow):
    net, x = Network(), np.zeros((400, 10), np.float32)
    x[0], x[1:200, :5] = 1, 1
    sums = net.add("MatMul", net.quant("x", 1, 1), np.full((10, 1), 0.1))
    tied = net.quant(sums, 1, 2, rounding_mode="CEIL")
    net.add("MatMul", follow(net, tied), [[5]])
    (command.folder / "model.onnx").write_bytes(net.serialize({"x": x}))
    np.save(command.folder / "x.npy", x)
    done = command("verify", "model.onnx", "--input", "x.npy")
    assert [(row[0], row[-1]) for row in rows(done) if row[-1] != "same"] == [(tied, "ties")]


@pytest.mark.parametrize("form", ["16 bits", "cast"])
def test_a_tie_is_known_in_a_wide_or_a_cast_quantizer(command, form):
    def pair(source, result, scale, zero="zero"):
        return [
            node("QuantizeLinear", [source, scale, zero], [f"{result}_codes"]),
            node("DequantizeLinear", [f"{result}_codes", scale, zero], [result]),
        ]

    # Sums are multiples of 0.0003, so one in a hundred lies between two levels of 0.03.
    rng = np.random.default_rng(0)
    x = rng.integers(-20, 21, (1, 32, 64, 64)).astype("f4") * np.float32(0.1)
    w = rng.integers(-127, 128, (32, 32, 1, 1)).astype("f4") * np.float32(0.003)
    tied = pair("sums", "tied", "coarse", "wide_zero" if form == "16 bits" else "zero")
    if form == "cast":
        cast = node("Cast", ["tied_codes"], ["floats"], to=1)
        tied[1:] = [cast, node("Mul", ["floats", "coarse"], ["tied"])]
    nodes = [*pair("x", "a", "step"), node("Conv", ["a", "w"], ["sums"]), *tied]
    nodes += [*pair("tied", "b", "fine"), node("Conv", ["b", "w"], ["y"])]
    constants = dict(zip(["step", "coarse", "fine"], np.float32([0.1, 0.03, 0.013]), strict=True))
    constants |= {"w": w, "zero": np.int8(0), "wide_zero": np.int16(0)}
    command.model(nodes, {"x": x}, opset=21, constants=constants)
    np.save(command.folder / "x.npy", x)
    verdicts = {row[-1] for row in rows(command("verify", "model.onnx", "--input", "x.npy"))}
    assert verdicts == {"same", "ties"}


def test_two_models_outputs_are_compared(command):
    np.save(command.folder / "x.npy", np.float32([[3, 4], [4, -3]]))
    command.model([node("Relu", ["x"], ["y"])], {"x": (np.float32, [1, 2])})
    (command.folder / "model.onnx").rename(command.folder / "other.onnx")
    command.identity(np.float32, [1, 2])
    done = command("verify", "model.onnx", "--input", "x.npy", "--against", "other.onnx")
    assert rows(done) == [["y", "4", "1", "3.000e0", f"{(41 / 50) ** 0.5:.6f}", "2", "of", "2"]]


def test_outputs_of_different_shapes_are_refused(command):
    np.save(command.folder / "x.npy", np.zeros((1, 1, 28, 28), np.float32))
    command.identity(np.float32, [1, 1, 28, 28])
    other = ["--against", DATA / "qcdq.onnx"]
    done = command("verify", "model.onnx", "--input", "x.npy", *other, status=1)
    assert "has shape [1, 1, 28, 28] in one model and [1, 10] in the other" in done.stderr


@pytest.mark.parametrize(
    "last",
    [
        node("Neg", ["x"], ["y"]),
        node("Mul", ["x", "k"], ["y"]),
        node("Add", ["x", "k"], ["y"]),
        node("Sqrt", ["x"], ["y"]),
    ],
    ids=["sign", "factor", "offset", "NaN"],
)
@pytest.mark.parametrize("width", [1, 4])
def test_a_gross_difference_is_a_failure(command, last, width):
    x = np.float32([[-1, 2, 3, 4]])[:, :width]
    np.save("x.npy", x)
    command.model([last], {"x": x}, constants={"k": np.float32(10)})
    Path("model.onnx").rename("other.onnx")
    command.identity(np.float32, [1, width])
    for one, other in ("model.onnx", "other.onnx"), ("other.onnx", "model.onnx"):
        arguments = ["verify", one, "--input=x.npy", "--against", other]
        done = command(*arguments, status=1)
        assert done.stderr.startswith('error: output "y"')
        assert done.stdout == command(*arguments, "--min-cosine=0").stdout
