"""`compress`: what it writes is checked by the onnx package's own checker and evaluator."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_models import make_model, node

import demitasse as dt

QONNX = "qonnx.custom_op.general"

pytestmark = pytest.mark.filterwarnings(
    "ignore:the result is unchecked", "ignore:.* integers already", "ignore:.* were inputs too"
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(weights, **options):
    x = (np.float32, [None, len(weights)])
    return make_model(
        [node("MatMul", ["x", "w"], ["y"])], {"x": x}, None, {"w": weights}, **options
    )


def evaluate(model, name, **inputs):
    return ReferenceEvaluator(model).run([name], inputs)[0]


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture
def compress(tmp_path):
    def compress(model, *arguments, **options):
        report = dt.compress(
            model.SerializeToString(), tmp_path / "out.onnx", *arguments, min_cosine=0, **options
        )
        return onnx.load(tmp_path / "out.onnx"), report

    return compress


@pytest.mark.parametrize(
    ("bits", "stored"), [(1, 1), (2, 2), (3, 4), (4, 4), (6, 8), (8, 8), (9, 16)]
)
def test_few_codes_take_a_power_of_two_and_decode_to_the_reported_error(compress, bits, stored):
    weights, x = normal(301, 47), normal(2, 301)
    small, [layer] = compress(dense(weights), bits)
    [codes] = [tensor for tensor in small.graph.initializer if tensor.name == "w.codes"]
    assert len(codes.raw_data) == -(-weights.size * stored // 8)
    assert (layer.name, layer.shape, layer.bits) == ("w", weights.shape, bits)
    decoded = evaluate(small, "w", x=x)
    assert relative_error(decoded, weights) == pytest.approx(layer.error, rel=1e-3)
    assert layer.error < 1.7 / 2**bits
    for optimize in (False, True):
        y = dt.load(small.SerializeToString(), optimize=optimize).run({"x": x})["y"]
        np.testing.assert_allclose(y, x @ decoded, atol=1e-3)


@pytest.mark.parametrize(("bits", "distinct"), [(1, 2), (4, 3), (8, 256), (None, 300)])
def test_few_distinct_values_lose_nothing(compress, bits, distinct):
    weights = np.random.default_rng(0).choice(normal(distinct), (99, 51))
    small, [layer] = compress(dense(weights), bits)
    assert (layer.bits, layer.error) == ((distinct - 1).bit_length(), 0)
    np.testing.assert_array_equal(evaluate(small, "w", x=normal(1, 99)), weights)


@pytest.mark.parametrize(
    ("nodes", "x", "shape", "axis"),
    [
        ([node("Conv", ["x", "w"], ["y"])], normal(1, 8, 3, 3), (24, 8, 3, 3), 0),
        ([node("ConvTranspose", ["x", "w"], ["y"])], normal(1, 8, 3, 3), (8, 24, 3, 3), 1),
        ([node("Gemm", ["x", "w"], ["y"])], normal(1, 64), (64, 24), 1),
        ([node("Gemm", ["x", "w"], ["y"], transB=1)], normal(1, 64), (24, 64), 0),
        ([node("MatMul", ["w", "x"], ["y"])], normal(64, 1), (24, 64), 0),
        ([node("MatMul", ["x", "w"], ["y"])], normal(1, 32), (2, 32, 24), 2),
        ([node("Gather", ["w", "x"], ["y"])], np.int64([3]), (24, 64), 0),
        (
            [node("Transpose", ["w"], ["t"]), node("MatMul", ["x", "t"], ["y"])],
            normal(1, 64),
            (24, 64),
            0,
        ),
    ],
)
def test_each_channel_keeps_its_own_scale(compress, nodes, x, shape, axis):
    scales = np.float32([0, *10.0 ** np.arange(-11, 12)])
    weights = np.moveaxis(np.moveaxis(normal(*shape), axis, -1) * scales, -1, axis)
    small, _ = compress(make_model(nodes, {"x": x}, None, {"w": weights}), 4)
    decoded = evaluate(small, "w", x=x)
    assert not decoded.take(0, axis).any()
    for channel in range(1, 24):
        assert relative_error(decoded.take(channel, axis), weights.take(channel, axis)) < 0.2


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (9, 4), (10, 5), (21, 10)])
def test_the_result_is_valid_at_the_files_own_opset(compress, opset, ir_version):
    model, x = dense(normal(33, 35), opset=opset), normal(1, 33)
    model.ir_version = ir_version
    model.graph.input.append(helper.make_tensor_value_info("w", 1, [33, 35]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [None, 35]))
    small, _ = compress(model, 2)
    onnx.checker.check_model(small, full_check=True)
    assert (small.ir_version, small.opset_import) == (ir_version, model.opset_import)
    y = dt.load(small.SerializeToString()).run({"x": x})["y"]
    np.testing.assert_allclose(y, evaluate(small, "y", x=x), atol=1e-4)


def test_all_else_survives(compress):
    nodes = [
        node("Constant", [], ["w"], value=numpy_helper.from_array(normal(40, 40))),
        node("MatMul", ["x", "w"], ["w.codes"], name="first", doc_string="of a node"),
        node("MatMul", ["w.codes", "w"], ["h"]),
        node("Unheard", ["h", "k"], ["y"], domain="elsewhere", taste="bitter"),
    ]
    model = make_model(nodes, {"x": normal(1, 40)}, None, {"k": normal(50, 50)})
    helper.set_model_props(model, {"labels": "cat,dog"})
    unknown_field = b"\xfa\x7f\x05later"
    for message in (model, model.graph, model.graph.node[1], model.graph.initializer[0]):
        message.MergeFromString(unknown_field)
    small, report = compress(model, 8)
    assert [layer.name for layer in report] == ["w"]
    outputs = [name for each in small.graph.node for name in each.output]
    names = outputs + [tensor.name for tensor in small.graph.initializer]
    assert len(names) == len(set(names))
    del small.graph.node[:-3], small.graph.initializer[1:], model.graph.node[0]
    assert small.SerializeToString() == model.SerializeToString()


def test_external_data_moves_inside_and_is_never_replaced(tmp_path):
    nodes = [node("Gemm", ["x", "w", "b"], ["y"])]
    x, constants = normal(1, 64), {"w": normal(64, 32), "b": normal(32)}
    source, data, output = (tmp_path / name for name in ("model.onnx", "data", "out.onnx"))
    model = make_model(nodes, {"x": x}, None, constants)
    onnx.save(model, source, save_as_external_data=True, location="data", size_threshold=0)
    (tmp_path / "link").symlink_to(source)
    for taken in (source, data, tmp_path / "link"):
        with pytest.raises(ValueError, match="a file of the model"):
            dt.compress(source, taken, 8)
    dt.compress(source, output, 8)
    data.unlink()
    y = dt.load(output).run({"x": x})["y"]
    assert relative_error(y, x @ constants["w"] + constants["b"]) < 0.02


@pytest.mark.parametrize(
    ("quantizer", "bits"),
    [
        (node("BipolarQuant", ["w", "s"], ["q"], domain=QONNX), 1),
        *(
            (node("Quant", ["w", "s", "z", "b"], ["q"], domain=QONNX, rounding_mode=mode), 3)
            for mode in ("ROUND", "FLOOR", "CEIL", "DOWN")
        ),
        (node("QuantizeLinear", ["w", "flat", "zeros"], ["i"], axis=0), 8),
    ],
)
def test_latent_weights_pack_with_the_same_outputs_and_kernels(compress, quantizer, bits):
    scales, x = np.abs(normal(16)) / 10 + np.float32(0.01), normal(1, 32, 5, 5)
    constants = {"w": normal(16, 32, 3, 3), "s": scales.reshape(-1, 1, 1, 1), "flat": scales}
    constants |= {"z": np.float32(0), "b": np.float32(3), "one": np.float32(1)}
    constants |= {"zeros": np.zeros(16, np.int8)}
    nodes = [
        quantizer,
        *[node("DequantizeLinear", ["i", "flat", "zeros"], ["q"], axis=0)] * (bits == 8),
        node("Quant", ["x", "one", "z", "b"], ["a"], domain=QONNX),
        node("Conv", ["a", "q"], ["y"]),
    ]
    model = make_model(nodes, {"x": x}, None, constants)
    small, [layer] = compress(model)
    assert (layer.bits, layer.error) == (bits, 0)
    before, after = (dt.load(each.SerializeToString()) for each in (model, small))
    np.testing.assert_array_equal(after.run({"x": x})["y"], before.run({"x": x})["y"])
    assert [step.kernel for step in after.steps()] == [step.kernel for step in before.steps()]


@pytest.mark.parametrize(
    ("layer", "shape", "sample"),
    [
        (node("Conv", ["x", "w", "b"], ["y"], pads=[1] * 4), (16, 8, 3, 3), (8, 4, 4)),
        (node("Conv", ["x", "w"], ["y"]), (16, 8, 3), (8, 5)),
        (node("Gemm", ["x", "w", "b"], ["y"], alpha=2.0, beta=0.5, transB=1), (16, 64), (64,)),
        (node("MatMul", ["x", "w"], ["y"]), (64, 16), (3, 64)),
    ],
)
def test_calibration_restores_the_mean_of_each_channel(compress, layer, shape, sample):
    x = normal(6, *sample) + 3
    model = make_model([layer], {"x": x[:1]}, None, {"w": normal(*shape), "b": normal(16)})

    def drift(**options):
        change = evaluate(compress(model, 2, **options)[0], "y", x=x) - evaluate(model, "y", x=x)
        channels = np.moveaxis(change, 1 if layer.op_type == "Conv" else -1, 0)
        return np.abs(channels.reshape(16, -1).mean(axis=1)).max()

    assert drift(calibrate=x) < 1e-3 < 1 < drift()


def test_calibration_gives_the_spare_bits_to_the_layer_that_matters(compress):
    constants = {
        "large": normal(32, 300) / 99,
        "faint": normal(32, 31) / 99,
        "loud": normal(32, 31),
    }
    nodes = [node("MatMul", ["x", name], [f"{name}.y"]) for name in ("large", "loud", "faint")]
    nodes.append(node("Concat", [each.output[0] for each in nodes], ["y"], axis=1))
    x = normal(8, 32, seed=1)
    model = make_model(nodes, {"x": (np.float32, [None, 32])}, None, constants)
    assert [layer.bits for layer in compress(model, 4)[1]] == [4, 4, 8]
    assert [layer.bits for layer in compress(model, 4, {"x": x})[1]] == [4, 8, 4]


def test_the_file_does_not_depend_on_the_threads(compress):
    model, files = dense(normal(200, 200)), set()
    for threads in (1, 3):
        dt.set_num_threads(threads)
        files.add(compress(model, 4, normal(3, 200))[0].SerializeToString())
    assert len(files) == 1


@pytest.mark.parametrize(
    ("first", "arguments", "message"),
    [
        (np.nan, [4], r'tensor "w": weights\[0\] is NaN'),
        (0, [17], "bits is 17, but must be from 1 to 16"),
        (0, [], "no weights can be packed without loss"),
        (0, [None, normal(1, 40)], "a number of bits must be too"),
        (0, [4, normal(0, 40)], 'input "x" has no samples'),
        (0, [4, normal(2, 39)], r'input "x" has shape \[2, 39\]'),
        (0, [4, normal(2, 40) * np.nan], "the samples lead to NaN"),
    ],
)
def test_a_refusal_leaves_the_output_as_it_was(tmp_path, first, arguments, message):
    weights, output = normal(40, 40), tmp_path / "out.onnx"
    weights[0, 0] = first
    output.write_text("earlier")
    with pytest.raises(ValueError, match=message):
        dt.compress(dense(weights).SerializeToString(), output, *arguments)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("first", "weights", "widths"),
    [
        (node("DequantizeLinear", ["w", "scale"], ["v"]), np.ones((40, 40), np.int8), []),
        (node("Identity", ["w"], ["v"]), normal(40, 1), [32]),
    ],
)
def test_a_width_is_not_asked_for_where_none_would_help(compress, first, weights, widths):
    nodes = [first, node("MatMul", ["x", "v"], ["y"])]
    model = make_model(nodes, {"x": normal(1, 40)}, None, {"w": weights, "scale": np.float32(2)})
    copy, report = compress(model)
    assert (copy, [layer.bits for layer in report]) == (model, widths)


def test_the_command_prints_a_table(command):
    onnx.save(dense(normal(100, 100)), "model.onnx")
    np.save("samples.npy", normal(4, 100))
    arguments = ["compress", "model.onnx", "--bits", "4", "--calibrate", "samples.npy"]
    lines = command(*arguments, "--output", "out.onnx").stdout.splitlines()
    assert lines[1].split()[:-1] == ["w", "[100,", "100]", "4", "40.0", "kB", "5.5", "kB"]
    assert lines[-4].startswith("file:    40.1 kB to 7.")
    assert lines[-3] == "weights: 40.0 kB to 5.5 kB"
    assert [line.split()[0] for line in lines[-2:]] == ["outputs:", "time:"]
    dt.compress("model.onnx", "same.onnx", 4, normal(4, 100))
    assert onnx.load("out.onnx") == onnx.load("same.onnx")
    assert "cannot write" in command(*arguments, "--output", "absent/out.onnx", status=1).stderr
    command("compress", "model.onnx", "--bits", "0", "--output", "out.onnx", status=2)
