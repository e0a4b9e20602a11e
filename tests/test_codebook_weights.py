"""Weights that stay as codes give what decoded ones do."""

import numpy as np
import pytest
from onnx import TensorProto
from random_networks import Network

import demitasse as dt

pytestmark = pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])


def coded(net, bits, shape, scale_axis):
    """Random weights in the stored layout of docs/compression.md."""
    table, count = net.rng.normal(size=2 ** min(bits, 10)), np.prod(shape)
    if bits >= 8:
        codes = net.rng.integers(len(table), size=shape).astype(f"uint{bits}")
    else:
        per_byte = 8 // bits
        unpack = np.arange(256)[:, None] >> bits * np.arange(per_byte) & 2**bits - 1
        table = net.add("Gather", table, unpack.astype(np.int32))
        codes = net.rng.integers(256, size=-(-count // per_byte)).astype(np.uint8)
    weights = net.add("Gather", table, net.add("Cast", codes, to=TensorProto.INT32))
    if bits < 8:
        flat = net.add("Reshape", weights, np.int64([-1]))
        flat = net.add("Slice", flat, np.int64([0]), np.int64([count]))
        weights = net.add("Reshape", flat, np.int64(shape))
    sizes = [size if axis == scale_axis else 1 for axis, size in enumerate(shape)]
    return net.add("Mul", weights, net.rng.random(sizes))


def steps_that_match_decoding_once(net, x):
    model = net.serialize({"x": x})
    once, kept = dt.load(model, optimize=False), dt.load(model)
    (expected,), (actual,) = (each.run({"x": x}).values() for each in (once, kept))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3, strict=True)
    return kept.steps()


def test_layers_decode_their_own_weights(bits):
    net = Network()
    x = net.add("Conv", "x", coded(net, bits, (70, 3, 3, 3), 0), pads=[1] * 4)
    x = net.add("Conv", net.add("Tanh", x), coded(net, bits, (35, 2, 3, 3), 0), group=35)
    x = net.add("Gemm", net.add("Flatten", x), coded(net, bits, (131, 35), 0), transB=1)
    net.add("MatMul", net.add("Tanh", x), coded(net, bits, (131, 67), 1))
    steps = steps_that_match_decoding_once(net, net.rng.random((2, 3, 3, 3), np.float32))
    first, _, *dense = (step for step in steps if step.kernel)
    assert all(step.microkernel.startswith("decoding") for step in (first, *dense))


def test_a_lookup_decodes_only_its_rows(bits):
    net = Network()
    net.add("Gather", coded(net, bits, (9, 5), 0), "x")
    steps = steps_that_match_decoding_once(net, np.int64([[0, -1], [8, 3]]))
    assert [step.operator for step in steps] == ["DecodeRows"]
    model = dt.load(net.serialize({"x": np.int64([0, 0])}))
    with pytest.raises(IndexError, match=r"indices\[1\] is 9, but axis 0 has size 9"):
        model.run({"x": np.int64([0, 9])})


def test_any_other_reader_gets_decoded_weights(bits):
    net = Network()
    net.add("Add", "x", coded(net, bits, (3, 5), 1))
    steps = steps_that_match_decoding_once(net, np.ones((3, 5), np.float32))
    assert [step.operator for step in steps] == ["Add"]


def test_other_constants_keep_their_names_without_optimizing(bits):
    net, x = Network(), np.ones((3, 5), np.float32)
    spare = net.add("DequantizeLinear", np.int8([[1, 2]]), 0.5)
    net.add("MatMul", "x", coded(net, bits, (5, 3), 1))
    model = dt.load(net.serialize({"x": x}), optimize=False)
    assert model.run({"x": x}, spare)[spare].tolist() == [[0.5, 1]]


def test_entries_that_span_more_than_a_byte_stay_exact(bits):
    net, x = Network(), np.ones((2, 4), np.float32)
    codes = net.add("Cast", np.uint8([[0], [1], [2], [2]]), to=TensorProto.INT32)
    net.add(
        "MatMul",
        net.quant("x", 1.0, min(bits + 1, 8)),
        net.add("Gather", np.float32([-128, 1, 128]), codes),
    )
    (y,) = dt.load(net.serialize({"x": x})).run({"x": x}).values()
    assert y.tolist() == [[129]] * 2


def test_a_batch_of_small_images_shares_the_decoded_weights(bits):
    net = Network()
    x = net.add("Conv", "x", coded(net, bits, (150, 5, 3), 0), pads=[1, 1])
    net.add("Conv", net.add("Tanh", x), coded(net, bits, (20, 150, 1), 0))
    steps_that_match_decoding_once(net, net.rng.random((6, 5, 4), np.float32))


def test_a_layer_that_cannot_round_says_why(bits):
    net = Network()
    net.add("Conv", "x", coded(net, bits, (20, 5, 3), 0))
    model = dt.load(net.serialize({"x": np.ones((1, 5, 4), np.float32)}), activations=8)
    [step] = (step for step in model.steps() if step.kernel)
    assert step.activation_bits is None
    assert "in multiples of 16" in step.note
