"""`compress` on matrices: blocks, error feedback, rounded inputs and the report."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import make_model, node
from plans import kernels
from quantized_models import with_onnxruntime
from test_compress import dense, normal, relative_error

import demitasse as dt


@pytest.fixture
def compress(tmp_path):
    def compress(model, *arguments, **options):
        path = tmp_path / "out.onnx"
        report = dt.compress(model.SerializeToString(), path, *arguments, **options)
        return onnx.load(path), dt.load(path), report

    return compress


def correlated(count, columns, seed):
    return (
        normal(count, 12, seed=seed) @ normal(12, columns)
        + normal(count, columns, seed=seed + 9) / 4
    )


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 6, 8])
@pytest.mark.parametrize("columns", [256, 48, 80])
def test_any_runtime_decodes_blocks_to_the_reported_error(compress, columns, bits):
    weights, x = normal(columns, 70), normal(3, columns)
    small, loaded, [layer] = compress(dense(weights), bits, min_cosine=0)
    [decoded] = ReferenceEvaluator(small).run(["w"], {"x": x})
    assert relative_error(decoded, weights) == pytest.approx(layer.error, rel=1e-3)
    assert layer.error < 1.7 / 2**bits
    np.testing.assert_allclose(loaded.run({"x": x})["y"], x @ decoded, atol=1e-4)
    np.testing.assert_allclose(*with_onnxruntime(small, {"x": x}), x @ decoded, atol=1e-4)


def test_an_outlier_spoils_only_its_own_block():
    weights = normal(8, 256)
    weights[:, 5] = 1000
    codebook, codes, scales = dt.encode_blocks(weights, 4)
    decoded = codebook[codes] * scales.repeat(32, 1)
    assert relative_error(decoded[:, 32:], weights[:, 32:]) < 0.11
    np.testing.assert_allclose(decoded[:, 5], 1000, rtol=0.01)


@pytest.mark.parametrize("factor", [1e-30, 1, 1e30])
def test_scales_take_16_bits_at_any_magnitude(compress, factor):
    _, _, [layer] = compress(dense(normal(128, 64) * np.float32(factor)), 4)
    assert (layer.bytes, layer.error < 0.1) == (128 * 64 * 4.5 / 8 + 16 * 4, True)


def test_error_feedback_helps_on_inputs_that_it_has_not_seen(compress):
    weights, x = normal(128, 40), correlated(200, 128, seed=1)
    plain, fed = (
        relative_error(compress(dense(weights), 4, samples)[1].run({"x": x})["y"], x @ weights)
        for samples in (None, correlated(600, 128, seed=2))
    )
    assert fed < plain / 2


def test_the_file_does_not_depend_on_the_threads(compress):
    files = set()
    for threads in 1, 3:
        dt.set_num_threads(threads)
        small, _, _ = compress(dense(normal(128, 300)), 4, correlated(50, 128, seed=1))
        files.add(small.SerializeToString())
    assert len(files) == 1


@pytest.mark.parametrize("is_transposed", [False, True])
def test_tied_weights_are_stored_once(compress, is_transposed):
    table, ids = normal(200, 64), np.int64([3, 199])
    head = node("Gemm", ["rows", "head"], ["y"], transB=int(not is_transposed))
    constants = {"table": table, "head": table.T.copy() if is_transposed else table}
    nodes = [node("Gather", ["table", "ids"], ["rows"]), head]
    small, loaded, report = compress(make_model(nodes, {"ids": ids}, None, constants), 4)
    assert [(layer.name, layer.bytes > 0) for layer in report] == [("table", True), ("head", False)]
    assert small.ByteSize() < table.nbytes / 4
    assert relative_error(loaded.run({"ids": ids})["y"], table[ids] @ table.T) < 0.15
    assert [step.operator for step in loaded.steps()] == ["DecodeRows", "Gemm"]


def test_the_file_records_that_inputs_may_be_rounded(compress):
    weights, x = normal(128, 40), normal(5, 128)
    for activations, kernel in (None, "float"), (8, "integer"):
        _, loaded, _ = compress(dense(weights), 4, activations=activations)
        assert relative_error(loaded.run({"x": x})["y"], x @ weights) < 0.12
        assert kernels(loaded.steps()) == [kernel]


@pytest.mark.parametrize("bits", [4, 8])
def test_calibrated_convolutions_pass_bytes_to_each_other(compress, bits):
    constants = {"a": normal(24, 3, 3, 3) / 5, "b": normal(24, 24, 3, 3) / 15}
    nodes = [
        node("Conv", ["x", "a"], ["first"], pads=[1] * 4),
        node("Relu", ["first"], ["positive"]),
        node("MaxPool", ["positive"], ["h"], kernel_shape=[2, 2]),
        node("Conv", ["h", "b"], ["second"], pads=[1] * 4),
        node("Add", ["second", "h"], ["y"]),
    ]
    x = normal(8, 3, 9, 9)
    model, inputs = make_model(nodes, {"x": x[:1]}, None, constants), {"x": x[:1]}
    small, loaded, _ = compress(model, bits, x, activations=8)
    y = loaded.run(inputs)["y"]
    assert relative_error(y, *with_onnxruntime(model, inputs)) < 0.13
    # With its optimizer, which must not take the layers for its own int8 ones.
    session = onnxruntime.InferenceSession(small.SerializeToString())
    assert relative_error(y, *session.run(None, inputs)) < 0.002
    assert kernels(loaded.steps()) == ["integer"] * 2
    assert "ToLevels" not in [step.operator for step in loaded.steps()]
    with pytest.warns(UserWarning, match="convolutions need samples to calibrate on"):
        compress(model, bits, activations=8)


def test_the_report_compares_the_models(compress, tmp_path):
    weights, x = normal(64, 40), normal(64, 64, seed=1)
    _, loaded, report = compress(dense(weights), 4, x)
    x = x[::8]
    a, b = (y - y.mean(1, keepdims=True) for y in (x @ weights, loaded.run({"x": x})["y"]))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert report.cosine == pytest.approx(cosines.mean(), abs=1e-5)
    assert report.sizes == (dense(weights).ByteSize(), (tmp_path / "out.onnx").stat().st_size)
    assert (min(report.seconds) > 0, report.remark) == (True, "on held-out samples")
    assert compress(dense(weights), 4)[2].remark == "on random inputs"


def test_a_model_of_integer_weights_is_told_so(compress):
    constants = {"w": np.ones((40, 40), np.int8), "scale": np.float32(2), "other": normal(40, 40)}
    nodes = [
        node("DequantizeLinear", ["w", "scale"], ["v"]),
        node("MatMul", ["x", "v"], ["h"]),
        node("MatMul", ["h", "other"], ["y"]),
    ]
    with pytest.raises(
        ValueError, match="integers already: run it as it is, or compress the float"
    ):
        compress(make_model(nodes, {"x": normal(1, 40)}, None, constants))


def test_work_that_exceeds_the_memory_limit_is_refused(compress):
    model = dense(normal(512, 512))
    with pytest.warns(UserWarning, match="unchecked: .* memory limit"):
        compress(model, 4, max_memory=5_000_000)
    with pytest.raises(MemoryError, match='tensor "w"'):
        compress(model, 4, max_memory=1_500_000)


def test_a_filters_errors_cancel_on_a_smooth_image(compress):
    weights, x = normal(16, 8, 3, 3), normal(1, 8, 1, 1) * np.ones((3, 3), np.float32)
    model = make_model([node("Conv", ["x", "w"], ["y"])], {"x": x}, None, {"w": weights})
    _, loaded, [layer] = compress(model, 4)
    error = relative_error(loaded.run({"x": x})["y"], *with_onnxruntime(model, {"x": x}))
    assert error < 0.7 * layer.error


def test_a_lone_output_is_compared_across_the_samples(compress):
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("ReduceMax", ["h"], ["top"], axes=[1]),
        node("Softplus", ["top"], ["y"]),
    ]
    x = normal(64, 64, seed=1)
    model = make_model(nodes, {"x": x[:1]}, None, {"w": normal(64, 40)})
    _, loaded, report = compress(model, 1, x, min_cosine=0)
    x = x[::8]
    outputs = (each.run({"x": x})["y"].ravel() for each in (dt.load(model), loaded))
    assert report.cosine == pytest.approx(np.corrcoef(*outputs)[0, 1], abs=1e-4)


def test_an_input_may_feed_a_convolution_and_a_dense_layer(compress):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Conv", ["x", "v"], ["b"])]
    x, constants = normal(4, 8, 32), {"w": normal(32, 40), "v": normal(40, 8, 3)}
    model = make_model(nodes, {"x": x[:1]}, ["a", "b"], constants)
    assert compress(model, 4, x, activations=8)[2].cosine > 0.98


@pytest.mark.parametrize("source", ["x", "pooled"])
def test_only_layers_read_a_rounded_image(compress, source):
    nodes = [
        node("Relu", ["x"], ["positive"]),
        node("MaxPool", ["positive"], ["pooled"], kernel_shape=[2, 2]),
        node("Conv", [source, "w"], ["y"]),
        node("Cast", [source], ["ids"], to=onnx.TensorProto.INT64),
        node("Add", [source, "one"], ["more"]),
        node("MaxPool", [source], ["most"], kernel_shape=[2, 2]),
    ]
    x, constants = 300 * normal(4, 8, 6, 6), {"w": normal(16, 8, 3, 3), "one": np.float32(1)}
    outputs, inputs = ["y", "ids", "more", "most", "pooled"], {"x": x[:1]}
    model = make_model(nodes, inputs, outputs, constants)
    loaded = compress(model, 8, x, activations=8)[1]
    (y, *others), (exact, *expected) = loaded.run(inputs).values(), with_onnxruntime(model, inputs)
    assert relative_error(y, exact) < 0.03
    assert kernels(loaded.steps()) == ["integer"]
    for actual, wanted in zip(others, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(
    ("kind", "image", "filters"),
    [("MatMul", (1, 64), (64, 64)), ("Conv", (1, 8, 5, 5), (16, 8, 3, 3))],
)
def test_a_layer_whose_input_is_constant_goes_uncalibrated(compress, kind, image, filters):
    nodes = [
        node(kind, ["queries", "v"], ["learned"]),
        node(kind, ["x", "w"], ["h"]),
        node("Add", ["learned", "h"], ["y"]),
    ]
    constants = {"queries": normal(*image), "v": normal(*filters, seed=1), "w": normal(*filters)}
    x = normal(8, *image[1:], seed=2)
    model, inputs = make_model(nodes, {"x": x[:1]}, None, constants), {"x": x[:1]}
    _, loaded, report = compress(model, 8, x, activations=8)
    assert {"v", "w"} <= {layer.name for layer in report if layer.bits == 8}
    assert relative_error(loaded.run(inputs)["y"], *with_onnxruntime(model, inputs)) < 0.03


def test_weights_are_followed_into_functions(compress):
    body = [
        node("Constant", [], ["own"], value=onnx.numpy_helper.from_array(normal(64, 8))),
        node("MatMul", ["input", "weights"], ["h"]),
        node("MatMul", ["h", "own"], ["output"]),
    ]
    x, call = normal(8, 64, seed=1), node("Block", ["x", "w"], ["y"], domain="local")
    model = make_model([call], {"x": x}, None, {"w": normal(64, 64)})
    model.ir_version = 8
    model.functions.append(
        onnx.helper.make_function(
            "local", "Block", ["input", "weights"], ["output"], body, model.opset_import[:1]
        )
    )
    with pytest.warns(UserWarning, match=r'own"\] are not compressed'):
        small, loaded, [layer] = compress(model, 6, x)
    assert (layer.name, layer.bits) == ("w", 6)
    [expected] = with_onnxruntime(model, {"x": x})
    for y in loaded.run({"x": x})["y"], *with_onnxruntime(small, {"x": x}):
        assert 0 < relative_error(y, expected) < 0.05


def test_a_quantizer_is_found_within_a_function(compress):
    body = [
        node("QuantizeLinear", ["w", "scale", "zero"], ["codes"]),
        node("DequantizeLinear", ["codes", "scale", "zero"], ["rounded"]),
        node("MatMul", ["x", "rounded"], ["y"]),
    ]
    constants = {"w": normal(64, 64), "scale": np.float32(0.7), "zero": np.int8(0)}
    names, inputs = ["x", *constants], {"x": normal(2, 64, seed=1)}
    model = make_model([node("Block", names, ["y"], domain="local")], inputs, None, constants)
    model.ir_version = 8
    model.functions.append(
        onnx.helper.make_function("local", "Block", names, ["y"], body, model.opset_import[:1])
    )
    _, loaded, [layer] = compress(model)
    assert (layer.bits, layer.error) == (4, 0)
    expected = inputs["x"] @ (np.round(constants["w"] / constants["scale"]) * constants["scale"])
    np.testing.assert_allclose(loaded.run(inputs)["y"], expected, atol=1e-4)


def test_weights_that_a_functions_branch_reads_are_not_quantized(command):
    floats = onnx.helper.make_tensor_value_info("raw", onnx.TensorProto.FLOAT, None)
    branch = onnx.helper.make_graph([node("Identity", ["w"], ["raw"])], "branch", [], [floats])
    body = [
        node("QuantizeLinear", ["w", "scale", "zero"], ["codes"]),
        node("DequantizeLinear", ["codes", "scale", "zero"], ["rounded"]),
        node("If", ["flag"], ["exact"], then_branch=branch, else_branch=branch),
        node("Sub", ["exact", "rounded"], ["y"]),
    ]
    constants = {"w": normal(64, 64), "scale": np.float32(0.7), "zero": np.int8(0)}
    names, inputs = ["flag", *constants], {"flag": np.array(True)}
    model = make_model([node("Block", names, ["y"], domain="local")], inputs, None, constants)
    model.ir_version = 8
    model.functions.append(
        onnx.helper.make_function("local", "Block", names, ["y"], body, model.opset_import[:1])
    )
    onnx.save(model, "model.onnx")
    command("compress", "model.onnx", "--output=small.onnx")
    [expected], [y] = (with_onnxruntime(m, inputs) for m in (model, onnx.load("small.onnx")))
    assert expected.any()
    np.testing.assert_array_equal(y, expected)
