"""A model is optimized once, and is right for inputs of every shape."""

import itertools

import numpy as np
import pytest
from plans import image, kernels, operators, signs, widths
from random_networks import Network, RandomNetwork

import demitasse as dt


def assert_right_for_each(net, declared, inputs, atol=0.0):
    """One model takes all `inputs` in turn. Each has a plain model of its shapes to match."""
    model = dt.load(net.serialize(declared))
    for given in inputs:
        expected = dt.load(net.serialize(given), optimize=False).run(given)
        for name, actual in model.run(given).items():
            np.testing.assert_allclose(actual, expected[name], rtol=0, atol=atol, strict=True)
    return model


@pytest.mark.parametrize("seed", range(150))
def test_a_random_network_takes_any_batch_and_any_image(seed):
    net = RandomNetwork(seed)
    # The classifier would fix the image's size.
    flatten = [each.op_type for each in net.nodes].index("Flatten")
    features, net.nodes = net.nodes[flatten].input[0], net.nodes[:flatten]
    net.add("Conv", features, signs(net, 3, net.channels, *[1] * net.rank))
    channels = net.input.shape[1]
    sizes = [
        (net.pick(1, 2, 3, channels), channels, *net.rng.integers(9, 14, net.rank))
        for _ in range(4)
    ]
    declared = {
        "x": (
            np.float32,
            net.pick([None] * (2 + net.rank), ["n", channels, *"hw"[: net.rank]], None),
        )
    }
    assert_right_for_each(net, declared, [{"x": image(*size)} for size in sizes])


def encoder(net, width=12, heads=3):
    """A transformer's block, as PyTorch spells it before opset 17."""

    def dense(x):
        return net.add(
            "Add",
            net.add("MatMul", x, net.rng.normal(0, 0.3, (width, width))),
            net.rng.normal(size=width),
        )

    def norm(x):
        centred = net.add("Sub", x, net.add("ReduceMean", x, axes=[-1]))
        variance = net.add("ReduceMean", net.add("Pow", centred, 2), axes=[-1])
        x = net.add("Div", centred, net.add("Sqrt", net.add("Add", variance, 1e-5)))
        return net.add(
            "Add", net.add("Mul", x, net.rng.normal(size=width)), net.rng.normal(size=width)
        )

    def reshape(x, *inner):
        batch = net.add("Gather", net.add("Shape", "x"), np.int64([0]))
        length = net.add("Gather", net.add("Shape", x), np.int64(-2 if len(inner) == 2 else 1))
        sizes = batch, net.add("Unsqueeze", length, np.int64([0])), np.int64(inner)
        return net.add("Reshape", x, net.add("Concat", *sizes, axis=0))

    length = net.add("Gather", net.add("Shape", "x"), np.int64([1]))
    x = norm(
        net.add(
            "Add", "x", net.add("Slice", net.rng.normal(size=(80, width)), np.int64([0]), length)
        )
    )
    query, key, value = (
        net.add("Transpose", reshape(dense(x), heads, width // heads), perm=perm)
        for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    weights = net.add("Softmax", net.add("Div", net.add("MatMul", query, key), 2))
    mixed = net.add("Transpose", net.add("MatMul", weights, value), perm=[0, 2, 1, 3])
    x = dense(norm(net.add("Add", dense(reshape(mixed, width)), x)))
    gate = net.add("Add", net.add("Erf", net.add("Div", x, np.sqrt(2))), 1)
    net.add("Mul", net.add("Mul", x, gate), 0.5)


@pytest.mark.parametrize("first", [(1, 1), (3, 12), (37, 41), (2, 80)])
def test_a_transformer_takes_sizes_that_equal_each_other_and_its_own(first):
    net = Network()
    encoder(net)
    sizes = [first, *itertools.product([1, 3, 4], [1, 2, 3, 4, 12, 37, 70])]
    inputs = [{"x": image(*size, 12)} for size in sizes]
    model = assert_right_for_each(
        net, {"x": (np.float32, ["batch", "length", 12])}, inputs, atol=1e-4
    )
    plans = [operators(model.steps(given)) for given in inputs]
    assert all(plan == plans[0] for plan in plans)
    names = "LayerNorm", "GeluByErf", "Attention", "Transpose"
    assert [plans[0].count(name) for name in names] == [2, 1, 1, 2]


def test_a_residual_that_starts_to_broadcast_leaves_the_epilogue():
    net = Network()
    net.add("Add", net.add("MatMul", net.quant("x", 1, 2), signs(net, 4, 4)), "other")
    declared = dict.fromkeys(["x", "other"], (np.float32, ["rows", 4]))
    rows = [(3, 3), (5, 5), (5, 1), (1, 5), (1, 1), (0, 0), (0, 1), (2, 2)]
    assert_right_for_each(
        net, declared, [{"x": image(a, 4), "other": -image(b, 4)} for a, b in rows]
    )


def test_no_pass_builds_in_a_number_that_follows_from_a_size():
    net = Network()
    rows = net.add("Cast", net.add("Gather", net.add("Shape", "x"), np.int64(0)), to=1)
    scaled = net.add("Mul", net.add("MatMul", net.quant("x", 1, 2), signs(net, 4, 4)), rows)
    mean = net.add("ReduceMean", net.quant(scaled, 4, 2), axes=[0])
    net.add("MatMul", mean, signs(net, 4, 2))
    inputs = [{"x": image(rows, 4)} for rows in (2, 1, 4, 8)]
    model = assert_right_for_each(net, {"x": (np.float32, [None, 4])}, inputs)
    assert widths(model.steps(inputs[0])) == ["W1A2"]


def test_a_shape_that_is_refused_leaves_the_others_alone():
    net = Network()
    net.add("MatMul", net.add("Reshape", net.quant("x", 1, 2), np.int64([-1, 4])), signs(net, 4, 2))
    declared = {"x": (np.float32, [None])}
    model = assert_right_for_each(net, declared, [{"x": image(size)} for size in (8, 4, 148)])
    with pytest.raises(ValueError, match=r"shape \[6\] cannot become \[-1, 4\]"):
        model.run({"x": image(6)})
    assert kernels(model.steps({"x": image(12)})) != ["float"]


def test_planning_a_shape_holds_no_tensor_of_that_shape():
    net = Network()
    net.add("Max", "x", net.add("ConstantOfShape", net.add("Shape", "x")))
    model = dt.load(net.serialize({"x": (np.float32, [None])}))
    assert len(model.steps({"x": image(1000)})) == 2


def test_a_large_constant_that_follows_from_fixed_sizes_is_folded():
    net = Network()
    scale = net.add("Add", net.add("ConstantOfShape", net.add("Shape", "x", start=1)), 0.5)
    net.add("MatMul", net.quant("x", scale, 2), signs(net, 128, 4))
    inputs = [{"x": image(rows, 128)} for rows in (1, 3)]
    model = assert_right_for_each(net, {"x": (np.float32, [None, 128])}, inputs)
    assert widths(model.steps(inputs[0])) == ["W1A2"]


def test_a_short_greatest_length_is_still_open():
    """If it were taken as fixed, the positions would be folded into a constant for each length."""
    net = Network()
    net.add(
        "Add", "x", net.add("Slice", image(20, 80), np.int64([0]), net.add("Shape", "x", end=1))
    )
    inputs = [{"x": image(length, 80)} for length in (1, 2, 20)]
    model = assert_right_for_each(net, {"x": (np.float32, [None, 80])}, inputs)
    assert [operators(model.steps(given)) for given in inputs] == [["Slice", "Add"]] * 3
