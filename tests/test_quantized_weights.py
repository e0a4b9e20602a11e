"""Weights go from the file to the kernel as codes, in whatever form the file has them."""

import numpy as np
import pytest
from onnx import TensorProto
from plans import assert_passes_change_nothing, image, kernels, operators, widths
from random_networks import QONNX, Network

import demitasse as dt

MIB = 1 << 20


def check(net, x):
    model = net.serialize({"x": x}, opset=21)
    assert_passes_change_nothing(model, {"x": x})
    return dt.load(model).steps()


def powers_of_two(net, *shape):
    return 2.0 ** -net.rng.integers(1, 5, shape)


@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_bytes_with_a_zero_point_for_each_filter(groups, dtype):
    net = Network()
    codes, zero_points = (
        net.rng.integers(256, size=size).astype(dtype) for size in [(6, 6 // groups, 3, 3), 6]
    )
    weights = net.add("DequantizeLinear", codes, powers_of_two(net, 6), zero_points, axis=0)
    net.add("Conv", net.qdq("x", 1 / 32, np.uint8(100)), weights, group=groups, pads=[1] * 4)
    assert widths(check(net, image(2, 6, 5, 7))) == ["W8A8"]


@pytest.mark.parametrize("block", [16, 32, 64])
@pytest.mark.parametrize("transposes", [False, True])
def test_codes_with_a_scale_for_each_block(block, transposes):
    net = Network()
    codes, scales = (
        net.rng.integers(16, size=(128, 20), dtype=np.uint8),
        powers_of_two(net, 128 // block, 20),
    )
    parts = codes, scales, net.rng.integers(16, size=scales.shape, dtype=np.uint8)
    weights = net.add(
        "DequantizeLinear",
        *(part.T if transposes else part for part in parts),
        axis=int(transposes),
        block_size=block,
    )
    net.add(
        "Gemm",
        net.quant("x", 1 / 32, 8, signed=1),
        weights,
        np.arange(20.0),
        transB=int(transposes),
    )
    layer = check(net, image(11, 128))[-1]
    assert layer.kernel == "integer"
    assert layer.microkernel.startswith("block-scaled-")


def test_blocks_are_found_in_floats():
    net, x = Network(), image(3, 96)
    scales = net.rng.uniform(0.1, 0.2, (8, 3, 1))
    weights = net.quant(
        net.rng.normal(size=(8, 3, 32)), scales, 4, zero_point=net.rng.integers(6, 10, scales.shape)
    )
    net.add(
        "Gemm", net.quant("x", 0.25, 4), net.add("Reshape", weights, np.int64([8, 96])), transB=1
    )
    plain, fast = (dt.load(net.serialize({"x": x}), optimize=on) for on in (False, True))
    np.testing.assert_allclose(*(model.run({"x": x})["v3"] for model in (fast, plain)), atol=1e-4)
    assert widths(fast.steps()) == ["W4A4"]


@pytest.mark.parametrize("seed", range(150))
def test_any_rearrangement_of_codes_gives_the_same_weights(seed):
    """Whether or not the layer can follow it."""
    net = Network(seed)
    shapes = [(24, 16), (4, 6, 16), (8, 3, 2, 8), (384,), (2, 192), (24, 4, 4), (3, 128)]
    shape = net.pick(*shapes)
    codes = net.rng.integers(4, size=shape).astype(np.uint8)
    if net.pick(0, 1):
        weights = net.add("Cast", codes, to=TensorProto.FLOAT)
    else:
        weights = net.add("Gather", [-1.5, 0.5, 1, 4], net.add("Cast", codes, to=TensorProto.INT32))
    for _ in range(net.rng.integers(6)):
        sizes = [net.pick(1, 1, size) for size in shape][net.rng.integers(len(shape)) :]
        step = net.rng.integers(6)
        if step == 0:
            axes = net.rng.permutation(len(shape))
            weights, shape = (
                net.add("Transpose", weights, perm=axes.tolist()),
                [shape[axis] for axis in axes],
            )
        elif step == 1:
            weights = net.add("Reshape", weights, np.int64(shape := net.pick(*shapes)))
        elif step == 2:
            weights = net.add("Sub", weights, net.rng.integers(3, size=sizes) / net.pick(1, 1, 2))
        elif step == 3:
            weights = net.quant(weights, powers_of_two(net, *sizes), 3, signed=1)
        else:
            weights = net.add(
                "Mul",
                *net.rng.permutation(
                    np.array([weights, net.add("Identity", 4 * powers_of_two(net, *sizes))])
                ).tolist(),
            )
    net.add(
        "MatMul",
        net.pick("x", net.quant("x", 1, 2)),
        net.add("Reshape", weights, np.int64([32, 12])),
    )
    check(net, np.eye(32, dtype=np.float32))


def packed_signs(net, rows, columns):
    """In the layout of docs/compression.md, with the quantizer that follows latent weights."""
    table = net.add("Gather", [-0.3, 0.2], np.int32(np.arange(256)[:, None] >> np.arange(8) & 1))
    codes = net.rng.integers(256, size=rows * columns // 8, dtype=np.uint8)
    entries = net.add("Gather", table, net.add("Cast", codes, to=TensorProto.INT32))
    latent = net.add("Reshape", entries, np.int64([rows, columns]))
    return net.add("BipolarQuant", latent, powers_of_two(net, columns), domain=QONNX)


def test_packed_weights_run_in_less_memory_than_their_floats_even_after_a_nan():
    """The floats are 16 MiB."""
    net, x = Network(), image(2, 2048)
    net.add("MatMul", net.quant("x", 1, 2), packed_signs(net, 2048, 2048))
    file = net.serialize({"x": x})
    model, plain = dt.load(file, max_memory=6 * MIB), dt.load(file, optimize=False)
    for value in (1, np.nan, 2):
        x[1, 7] = value
        np.testing.assert_equal(model.run({"x": x}), plain.run({"x": x}))
    assert widths(model.steps()) == ["W1A2"]


def test_a_layer_in_float_holds_no_floats_and_counts_what_it_does_hold():
    net, x = Network(), image(2, 2048)
    net.add("MatMul", "x", packed_signs(net, 2048, 2048))
    assert kernels(dt.load(net.serialize({"x": x}), max_memory=2 * MIB).steps()) == ["float"]
    with pytest.raises(MemoryError, match="packing the weights"):
        dt.load(net.serialize({"x": x}), max_memory=MIB)


def test_a_table_stays_quantized_and_can_still_be_fetched():
    net, x = Network(), np.int64([5, -1])
    codes, scales = (
        net.rng.integers(-128, 128, (4096, 256), np.int8),
        net.rng.random(4096, np.float32),
    )
    table = net.add("DequantizeLinear", codes, scales, axis=0)
    net.add("Gather", table, "x")
    model, expected = dt.load(net.serialize({"x": x}), max_memory=3 * MIB), codes * scales[:, None]
    assert operators(model.steps()) == ["DecodeRows"]
    np.testing.assert_array_equal(model.run({"x": x})["v1"], expected[x])
    np.testing.assert_array_equal(
        dt.load(net.serialize({"x": x})).run({"x": x}, table)[table], expected
    )
