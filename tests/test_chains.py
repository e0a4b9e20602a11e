"""Pointwise nodes that run as one step give the bits that they give apart."""

import json
import subprocess

import numpy as np
import pytest
from onnx_models import make_model, node

import demitasse as dt

UNARY = ["Abs", "Neg", "Tanh", "Sigmoid", "Erf", "Relu", "Softsign", "Sin"]
BINARY = ["Add", "Sub", "Mul", "Max"]


@pytest.fixture
def steps(cli, tmp_path):
    """The operators in a model's plan, after comparing its results with those of the plain one."""

    def run(nodes, inputs, outputs=None):
        path = tmp_path / "model.onnx"
        path.write_bytes(make_model(nodes, inputs, outputs).SerializeToString())
        plain, fused = (dt.load(path, optimize=optimize).run(inputs) for optimize in (False, True))
        assert [y.tobytes() for y in fused.values()] == [y.tobytes() for y in plain.values()]
        report = subprocess.run([cli, "inspect", path, "--json"], check=True, capture_output=True)
        return [step["operator"] for step in json.loads(report.stdout)["steps"]]

    return run


def normal(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def program(text):
    """Nodes from statements such as `y Add a b`."""
    statements = map(str.split, text.split(";"))
    return [node(operator, inputs, [output]) for output, operator, *inputs in statements]


def test_a_gate_is_one_step(steps):
    nodes = program("m Mul x scale; n Add m bias; t Tanh n; s Sigmoid gate; y Mul t s")
    inputs = normal(x=(70, 33), gate=(70, 33), scale=33, bias=33)
    assert steps(nodes, inputs) == ["Mul+Add+Tanh+Sigmoid+Mul"]


def test_a_value_that_is_needed_elsewhere_ends_a_step(steps):
    nodes = program("a Neg x; b Exp a; c Abs b; y Add c b")
    assert steps(nodes, normal(x=9), ["b", "y"]) == ["Neg+Exp", "Abs+Add"]


def test_a_small_operand_is_not_computed_for_every_element(steps):
    assert steps(program("e Exp bias; y Add x e"), normal(x=(4, 3), bias=3)) == ["Exp", "Add"]


def test_integer_division_is_still_checked(steps):
    nodes, x = program("n Neg x; d Div x n; y Abs d"), np.int32([1, 2])
    assert steps(nodes, {"x": x}) == ["Neg", "Div", "Abs"]
    with pytest.raises(ValueError, match="divisor is 0"):
        dt.load(make_model(nodes, {"x": x}).SerializeToString()).run({"x": x - 1})


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_gives_the_same_bits(steps, seed):
    rng, inputs = np.random.default_rng(seed), normal(x=(5, 41, 7), row=7, column=(41, 1))
    values, nodes = [*inputs, "x"], []
    for index in range(rng.integers(2, 40)):
        a, b, name = values[-1], str(rng.choice(values)), f"v{index}"
        unary, binary = rng.choice(UNARY), rng.choice(BINARY)
        choose = f"is_{name} Less {a} {b}; {name} Where is_{name} {a} {rng.choice(values)}"
        nodes += program(rng.choice([f"{name} {unary} {a}", f"{name} {binary} {a} {b}", choose]))
        values.append(name)
    outputs = sorted({values[-1], values[len(values) // 2 + 2]})
    assert len(steps(nodes, inputs, outputs)) <= len(nodes)
