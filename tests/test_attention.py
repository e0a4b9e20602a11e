"""Attention that a file spells out runs as one step, with the operators' own results."""

import numpy as np
import pytest
from plans import operators
from random_networks import Network

import demitasse as dt


def run(net, inputs, outputs=None):
    file = net.serialize(inputs, outputs)
    plain, fast = dt.load(file, optimize=False), dt.load(file)
    for actual, expected in zip(fast.run(inputs).values(), plain.run(inputs).values(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    return operators(fast.steps(inputs))


def normal(net, **shapes):
    return {name: net.rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("mask", [None, (70,), (2, 1, 1, 70), (101, 70), (2, 3, 101, 70)])
@pytest.mark.parametrize("key_heads", [1, 3])
def test_masks_and_shared_keys_broadcast(threads, mask, key_heads):
    dt.set_num_threads(threads)
    net = Network()
    inputs = normal(net, q=(2, 3, 101, 9), k=(2, 70, key_heads, 9), v=(key_heads, 70, 5))
    scores = net.add(
        "Mul", 0.3, net.add("MatMul", "q", net.add("Transpose", "k", perm=[0, 2, 3, 1]))
    )
    if mask:
        inputs["mask"] = net.rng.choice(np.float32([0, 0, -1, -np.inf, -3e38]), mask)
        scores = net.add("Add", "mask", scores)
    net.add("MatMul", net.add("Softmax", scores), "v")
    assert run(net, inputs) == ["Attention"]


@pytest.mark.parametrize("keys", [40, 600])
def test_quantizers_on_the_scores_and_the_weights_go_into_the_step(keys):
    net = Network()
    inputs = {
        name: np.float32(4 * x).round() / 4
        for name, x in normal(net, q=(2, 60, 8), k=(2, 8, keys), v=(2, keys, 3)).items()
    }
    scores = net.qdq(net.add("MatMul", "q", "k"), 0.1313, np.uint8(128))
    net.add("MatMul", net.qdq(net.add("Softmax", scores), 1 / 64, np.uint8(0)), "v")
    assert run(net, inputs) == ["Attention"]


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("tokens", [1, 130])
def test_heads_that_share_long_keys_and_values(threads, tokens):
    dt.set_num_threads(threads)
    net = Network()
    inputs = normal(net, q=(2, 3, tokens, 9), k=(2, 1, 9, 3000), v=(3000, 70))
    inputs |= normal(net, mask=(3, tokens, 3000))
    net.add("MatMul", net.add("Softmax", net.add("Add", net.add("MatMul", "q", "k"), "mask")), "v")
    assert run(net, inputs) == ["Attention"]


def test_a_row_that_is_all_masked_is_nan_and_spoils_no_other():
    net = Network()
    inputs = normal(net, q=(3, 4), k=(4, 20), v=(20, 2), mask=(3, 20))
    inputs["mask"][1] = -np.inf
    net.add("MatMul", net.add("Softmax", net.add("Add", net.add("MatMul", "q", "k"), "mask")), "v")
    assert run(net, inputs) == ["Attention"]


@pytest.mark.parametrize("fill", [-np.inf, -3e38, -1e4, 0.5])
@pytest.mark.parametrize("hidden_key", [np.nan, np.inf, 1e6, 1e37])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_fill_replaces_the_score_whatever_that_is(fill, hidden_key, has_bias):
    net = Network()
    inputs = normal(net, q=(2, 5, 4), k=(2, 4, 20), v=(2, 20, 3))
    inputs["k"][:, :, [3, 18]] = hidden_key
    inputs["seen"] = net.rng.random((5, 20)) > 0.3
    inputs["seen"][:, [3, 18]] = inputs["seen"][2] = False
    scores = net.add("Where", "seen", net.add("MatMul", "q", "k"), fill)
    if has_bias:
        inputs |= normal(net, bias=(2, 1, 20))
        scores = net.add("Add", scores, "bias")
    net.add("MatMul", net.add("Softmax", scores), "v")
    steps = run(net, inputs)
    assert "Attention" in steps
    assert "Softmax" not in steps


def test_a_fill_of_whole_queries_is_fused_beside_a_bias():
    net = Network()
    inputs = normal(net, q=(2, 5, 4), k=(2, 4, 20), v=(2, 20, 3), bias=(5, 20))
    inputs["seen"] = np.arange(10).reshape(2, 5, 1) % 3 > 0
    scores = net.add("Where", "seen", net.add("Add", net.add("MatMul", "q", "k"), "bias"), -1e4)
    net.add("MatMul", net.add("Softmax", scores), "v")
    assert "Softmax" not in run(net, inputs)


@pytest.mark.parametrize(
    "oddity", ["axis", "logarithm", "fetched", "larger mask", "mask of rows", "no keys"]
)
def test_anything_else_stays_as_it_is(oddity):
    net, keys = Network(), 0 if oddity == "no keys" else 6
    mask = {"larger mask": (2, 6, keys), "mask of rows": (6, 1)}.get(oddity, (keys,))
    scores = net.add("Add", net.add("MatMul", "q", "k"), "mask")
    weights = net.add(
        "LogSoftmax" if oddity == "logarithm" else "Softmax",
        scores,
        axis=0 if oddity == "axis" else -1,
    )
    outputs = [net.add("MatMul", weights, "v"), *[weights] * (oddity == "fetched")]
    inputs = normal(net, q=(6, 4), k=(4, keys), v=(keys, 2), mask=mask)
    assert "Attention" not in run(net, inputs, outputs)
