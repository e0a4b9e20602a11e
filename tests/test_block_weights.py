"""MatMulNBits, MatMulBnb4, GatherBlockQuantized, and rounding a layer's input to 8 bits."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import make_model, node
from quantized_models import MICROSOFT, blocks, one_node, pack, with_onnxruntime
from versions import TWO_BITS, needs

import demitasse as dt


def floats(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def run(model, inputs, **options):
    """The only output, and the steps."""
    loaded = dt.load(model.SerializeToString(), **options)
    (result,) = loaded.run(inputs).values()
    return result, loaded.steps()


def rounded(x):
    """With a scale for each 32 values of a row."""
    parts = np.split(x, range(32, x.shape[-1], 32), -1)
    scales = [np.abs(part).max(-1, keepdims=True) / 127 for part in parts]
    return np.concatenate([np.round(p / s) * s for p, s in zip(parts, scales, strict=True)], -1)


@pytest.mark.parametrize("zero_points", [None, "packed", "floats"])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("columns", "block"), [(96, 32), (41, 16), (200, 128), (7, 64)])
def test_a_product_in_float(columns, block, bits, zero_points):
    tensors, attributes, weights = blocks(37, columns, bits, block, zero_points)
    for x in floats(columns), floats(2, 5, columns):
        arrays = {"x": x, **tensors, "bias": floats(37)}
        for variables, optimize in (["x"], True), (["x"], False), (arrays, True):
            model, inputs = one_node("MatMulNBits", arrays, variables, **attributes)
            result, _ = run(model, inputs, optimize=optimize)
            np.testing.assert_allclose(result, x @ weights.T + floats(37), atol=3e-5)


@pytest.mark.parametrize("zero_points", [None, "packed"])
@pytest.mark.parametrize(
    "bits", [pytest.param(2, marks=needs("onnxruntime", "1.24", "has no 2-bit MatMulNBits")), 4, 8]
)
def test_the_layout_is_onnxruntimes(bits, zero_points):
    tensors, attributes, _ = blocks(5, 80, bits, 32, zero_points)
    model, inputs = one_node("MatMulNBits", {"x": floats(3, 80), **tensors}, "x", **attributes)
    np.testing.assert_allclose(run(model, inputs)[0], *with_onnxruntime(model, inputs), atol=3e-5)


@pytest.mark.parametrize("groups", [np.arange(96) // 32, np.arange(96) % 3, np.arange(96) % 2])
def test_columns_may_name_their_blocks(groups):
    tensors, attributes, weights = blocks(20, 96, zero_points="packed", groups=np.int32(groups))
    model, inputs = one_node("MatMulNBits", {"x": floats(3, 96), **tensors}, "x", **attributes)
    np.testing.assert_allclose(run(model, inputs)[0], inputs["x"] @ weights.T, atol=3e-5)


@pytest.mark.parametrize(("level", "activations"), [(0, None), (3, None), (4, None), (0, 8)])
@pytest.mark.parametrize("rows", [1, 7])
def test_an_input_is_rounded_only_if_the_file_or_the_caller_allows(rows, level, activations):
    tensors, attributes, weights = blocks(37, 100, zero_points="packed")
    x, rounds = floats(rows, 100), level == 4 or activations == 8
    model, inputs = one_node(
        "MatMulNBits", {"x": x, **tensors}, "x", accuracy_level=level, **attributes
    )
    result, [step] = run(model, inputs, activations=activations)
    np.testing.assert_allclose(result, (rounded(x) if rounds else x) @ weights.T, atol=3e-5)
    assert (step.weight_bits, step.activation_bits) == (4, 8 if rounds else None)


@pytest.mark.parametrize("rows", [1, 9])
def test_blocks_of_16_round_16_inputs_at_a_time(rows):
    (tensors, attributes, weights), x = blocks(37, 48, block=16), floats(rows, 48)
    model, inputs = one_node(
        "MatMulNBits", {"x": x, **tensors}, "x", accuracy_level=4, **attributes
    )
    result, [step] = run(model, inputs)
    parts = x.reshape(rows, -1, 16)
    steps = np.abs(parts).max(-1, keepdims=True) / 127
    np.testing.assert_allclose(
        result, (np.round(parts / steps) * steps).reshape(x.shape) @ weights.T, atol=3e-5
    )
    assert step.activation_bits == 8


def test_only_8_bit_activations_are_offered():
    model, _ = one_node("Relu", {"x": floats(1)}, "x", domain="")
    with pytest.raises(ValueError, match="activations is 4, but"):
        dt.load(model.SerializeToString(), activations=4)


def test_no_result_depends_on_the_threads():
    tensors, attributes, _ = blocks(1000, 512)
    for x in floats(1, 512), floats(3, 512), floats(50, 512):
        model, inputs = one_node("MatMulNBits", {"x": x, **tensors}, "x", **attributes)
        for bits in None, 8:
            one, many = (run(model, inputs, threads=n, activations=bits)[0] for n in (1, 5))
            np.testing.assert_array_equal(one, many)


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("columns", "block"), [(128, 64), (48, 32), (21, 16)])
def test_a_product_with_a_bitsandbytes_codebook(columns, block, kind):
    rng, count = np.random.default_rng(0), 19 * columns
    arrays = {
        "x": floats(3, columns),
        "codes": rng.integers(256, size=-(-count // 2), dtype=np.uint8),
        "scales": rng.random(-(-count // block), np.float32),
    }
    attributes = {"N": 19, "K": columns, "block_size": block, "quant_type": kind}
    model, inputs = one_node("MatMulBnb4", arrays, "x", **attributes)
    (expected,) = with_onnxruntime(model, inputs)
    for optimize in False, True:
        np.testing.assert_allclose(run(model, inputs, optimize=optimize)[0], expected, atol=1e-5)
    np.testing.assert_allclose(run(model, inputs, activations=8)[0], expected, atol=0.1)


@pytest.mark.parametrize("zero_points", [None, "packed"])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("outer", [(20,), (10, 2)])
def test_a_lookup_in_packed_bytes(outer, bits, zero_points):
    tensors, _, weights = blocks(20, 96, bits, 32, zero_points)
    codes, scales, zeros, _ = (t if t is None else t.reshape(*outer, -1) for t in tensors.values())
    arrays = {"codes": codes, "ids": np.int64([[9, -1], [0, 3]]), "scales": scales, "zeros": zeros}
    attributes = {"bits": bits, "block_size": 32, "quantize_axis": len(outer)}
    model, inputs = one_node("GatherBlockQuantized", arrays, ["ids"], **attributes)
    expected = np.float32(weights).reshape(*outer, -1)[arrays["ids"]]
    for optimize in False, True:
        np.testing.assert_array_equal(run(model, inputs, optimize=optimize)[0], expected)
    with pytest.raises(IndexError, match="is 20"):
        run(model, {"ids": np.int64([[0, 0], [20, 0]])})


@pytest.mark.parametrize("dtype", [TensorProto.INT4, TensorProto.UINT4])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (1, 0), (0, 0)])
def test_a_lookup_in_4_bit_tensors(gather_axis, quantize_axis, has_zeros, dtype):
    rng, shape = np.random.default_rng(0), [32, 32]
    shape[quantize_axis] = 2
    arrays = {"codes": None, "ids": np.int32([31, 0, 5]), "scales": floats(*shape), "zeros": None}
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    model, inputs = one_node("GatherBlockQuantized", arrays, ["ids"], block_size=16, **axes)
    for position, name, sizes in [(0, "codes", [32, 32]), (3, "zeros", shape)][: 1 + has_zeros]:
        stored = pack(rng.integers(16, size=np.prod(sizes)), 4).tobytes()
        model.graph.initializer.append(helper.make_tensor(name, dtype, sizes, stored, raw=True))
        model.graph.node[0].input[position] = name
    np.testing.assert_array_equal(run(model, inputs)[0], *with_onnxruntime(model, inputs))


def test_an_embedding_that_is_tied_to_a_layer_is_held_once():
    tensors, attributes, weights = blocks(8000, 1024)
    constants = {"codes": tensors["codes"], "scales": tensors["scales"], "shape": [8000, 512]}
    nodes = [
        node("Reshape", ["codes", "shape"], ["table"]),
        node(
            "GatherBlockQuantized",
            ["table", "ids", "scales"],
            ["x"],
            domain=MICROSOFT,
            block_size=32,
        ),
        node("MatMulNBits", ["x", "codes", "scales"], ["y"], domain=MICROSOFT, **attributes),
    ]
    inputs = {"ids": np.int64([7])}
    model = make_model(nodes, inputs, constants=constants)
    # The file's codes, one packed copy, and room to make another. The floats would take 33 MB.
    result, _ = run(model, inputs, max_memory=17_000_000)
    np.testing.assert_allclose(result, weights[[7]] @ weights.T, atol=1e-3)


@pytest.mark.parametrize("name", ["INT4", "UINT4", pytest.param("INT2", marks=TWO_BITS)])
@pytest.mark.parametrize("activations", [None, 8])
def test_narrow_tensors_with_block_scales_run_from_their_codes(name, activations):
    rng, dtype, bits = np.random.default_rng(0), getattr(TensorProto, name), int(name[-1])
    codes = rng.integers(2**bits, size=(256, 300)) - (dtype != TensorProto.UINT4) * 2 ** (bits - 1)
    nodes = [
        node("DequantizeLinear", ["codes", "scales"], ["w"], axis=0, block_size=32),
        node("MatMul", ["x", "w"], ["y"]),
    ]
    x, scales = floats(3, 256), floats(8, 300) / 16
    model = make_model(nodes, {"x": x}, constants={"scales": scales}, opset=25)
    stored = pack(codes.ravel() % 2**bits, bits).tobytes()
    model.graph.initializer.append(helper.make_tensor("codes", dtype, [256, 300], stored, raw=True))
    result, [step] = run(model, {"x": x}, activations=activations)
    weights = codes * np.float64(scales).repeat(32, 0)
    np.testing.assert_allclose(result, (rounded(x) if activations else x) @ weights, atol=1e-4)
    assert step.microkernel.startswith("rounded" if activations else "decoding")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_size": 24}, "block_size is 24, but must be a power of two"),
        ({"block_size": 0}, "block_size is 0"),
        ({"block_size": 2**62}, "tensor of codes has shape"),
        ({"bits": 3}, "bits is 3, but must be 2, 4 or 8"),
        ({"N": 6}, r"codes has shape \[5, 2, 16\], but 6 rows of 64 4-bit weights"),
        ({"N": 0}, "0 by 64, which is empty"),
        ({"K": 60}, "64 channels, but the weights take 60|cannot be multiplied"),
        ({"accuracy_level": 5}, "accuracy_level is 5"),
        ({"weight_prepacked": 1}, "weight_prepacked"),
        ({"scales": floats(9)}, r"scales has shape \[9\], .* need 10 elements"),
        ({"zeros": np.zeros(10, np.uint8)}, r"zero points has shape \[10\], .* need 5 elements"),
        ({"groups": np.full(64, 2, np.int32)}, r"g_idx\[0\] is 2, but a row has 2 blocks"),
        ({"bias": floats(1)}, r"bias has shape \[1\], but must have \[5\]"),
    ],
)
@pytest.mark.parametrize("optimize", [False, True])
def test_a_malformed_product_is_refused(change, message, optimize):
    tensors, attributes, _ = blocks(5, 64)
    arrays = {"x": floats(1, 64), **tensors, "bias": None}
    for name, value in change.items():
        (arrays if name in arrays else attributes)[name] = value
    with pytest.raises(ValueError, match=message):
        run(*one_node("MatMulNBits", arrays, "x", **attributes), optimize=optimize)


def test_the_command_rounds_on_request_and_verifies_that(command):
    tensors, attributes, weights = blocks(37, 100)
    model, inputs = one_node("MatMulNBits", {"x": floats(3, 100), **tensors}, "x", **attributes)
    onnx.save(model, "model.onnx")
    np.save("x.npy", inputs["x"])
    arguments = ["model.onnx", "--input", "x.npy", "--activations", "8"]
    command("run", *arguments, "--output", "y.npy")
    np.testing.assert_allclose(np.load("y.npy"), rounded(inputs["x"]) @ weights.T, atol=3e-5)
    assert "rounding layers' inputs to 8 bits" in command("verify", *arguments).stdout
