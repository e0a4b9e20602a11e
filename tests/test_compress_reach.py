"""`compress` finds weights wherever they are, and says what it leaves."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import make_model, node
from plans import kernels
from quantized_models import with_onnxruntime
from test_compress import dense, normal, relative_error

import demitasse as dt

MS = "com.microsoft"


@pytest.fixture
def compress(tmp_path):
    def compress(model, *arguments, **options):
        report = dt.compress(
            model.SerializeToString(), tmp_path / "out.onnx", *arguments, **options
        )
        return onnx.load(tmp_path / "out.onnx"), report

    return compress


def assert_shrinks(compress, model, inputs, share=0.2, **options):
    small, report = compress(model, 4, **options)
    assert report.sizes[0] == model.ByteSize()
    assert small.ByteSize() < share * model.ByteSize()
    expected, theirs = (with_onnxruntime(each, inputs)[0].astype("f4") for each in (model, small))
    ours = next(iter(dt.load(small.SerializeToString()).run(inputs).values()))
    assert relative_error(theirs, expected) < 0.2
    assert relative_error(ours.astype("f4"), theirs) < 0.02
    return small


def body(name, nodes, **constants):
    output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    stored = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    return helper.make_graph(nodes, name, [], [output], stored)


@pytest.mark.parametrize("flag", [True, False])
def test_branches_with_weights_of_their_own_under_one_name(compress, flag):
    branches = {
        f"{side}_branch": body(
            side, [node("MatMul", ["x", "w"], [side])], w=normal(256, 128, seed=seed + 1)
        )
        for seed, side in enumerate(["then", "else"])
    }
    inputs = {"x": normal(3, 256), "flag": np.array(flag)}
    assert_shrinks(compress, make_model([node("If", ["flag"], ["y"], **branches)], inputs), inputs)


def test_weights_that_a_loop_reads_from_outside(compress):
    step = body("step", [node("Identity", ["go"], ["on"]), node("MatMul", ["h", "w"], ["next"])])
    types = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "h": TensorProto.FLOAT}
    step.input.extend(
        helper.make_tensor_value_info(name, kind, None if name == "h" else [])
        for name, kind in types.items()
    )
    step.output.insert(0, helper.make_tensor_value_info("on", TensorProto.BOOL, []))
    inputs, constants = {"x": normal(3, 256)}, {"w": normal(256, 256) / 16, "n": np.int64(2)}
    loop = node("Loop", ["n", "", "x"], ["y"], body=step)
    assert_shrinks(compress, make_model([loop], inputs, None, constants), inputs)


@pytest.mark.parametrize("calibrates", [False, True])
def test_a_fused_attention(compress, calibrates):
    inputs = {"x": normal(2, 70, 128)}
    constants = {"w": normal(128, 384, seed=1) / 16, "b": normal(384)}
    attention = node("Attention", ["x", "w", "b"], ["y"], domain=MS, num_heads=4)
    options = {"activations": 8, "calibrate": inputs} if calibrates else {}
    assert_shrinks(compress, make_model([attention], inputs, None, constants), inputs, **options)


@pytest.mark.parametrize("calibrates", [False, True])
def test_float16_weights_stay_codes_in_memory(compress, calibrates):
    inputs = {"x": normal(300, 256).astype("f2")}
    constants = {"w": normal(256, 256, seed=1).astype("f2")}
    model = make_model([node("MatMul", ["x", "w"], ["y"])], inputs, None, constants)
    options = {"activations": 8, "calibrate": inputs} if calibrates else {}
    small = assert_shrinks(compress, model, inputs, 0.35, **options)
    steps = dt.load(small.SerializeToString()).steps(inputs)
    assert [step.weight_bits for step in steps if step.kernel] == [4]


def test_signs_with_a_magnitude_for_each_filter_are_packed_exactly(compress):
    nodes = [
        node("Sign", ["latent"], ["signs"]),
        node("Mul", ["signs", "size"], ["w"]),
        node("Conv", ["x", "w"], ["y"]),
    ]
    inputs = {"x": normal(1, 64, 5, 5)}
    constants = {"latent": normal(64, 64, 3, 3), "size": np.abs(normal(64, 1, 1, 1))}
    model = make_model(nodes, inputs, None, constants)
    small, [layer] = compress(model)
    assert (layer.bits, layer.error) == (1, 0)
    assert small.ByteSize() < model.ByteSize() / 8
    np.testing.assert_array_equal(with_onnxruntime(small, inputs), with_onnxruntime(model, inputs))


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
@pytest.mark.parametrize("shape", [(512, 512), (67, 33, 3, 3)])
def test_a_width_takes_that_many_bits_in_the_file_and_in_memory(compress, shape, bits):
    weights, is_dense = normal(*shape), len(shape) == 2
    inputs = {"x": normal(2, 512, seed=1) if is_dense else normal(1, 33, 4, 4)}
    layer = node("MatMul" if is_dense else "Conv", ["x", "w"], ["y"])
    model = make_model([layer], inputs, None, {"w": weights})
    small, [line] = compress(model, bits)
    codes = [tensor for tensor in small.graph.initializer if tensor.name.endswith(".codes")]
    assert line.bits == bits
    assert 0 <= sum(len(tensor.raw_data) for tensor in codes) - weights.size * bits / 8 < 3
    loaded = dt.load(small.SerializeToString())
    np.testing.assert_allclose(loaded.run(inputs)["y"], *with_onnxruntime(small, inputs), atol=1e-3)
    assert relative_error(loaded.run(inputs)["y"], *with_onnxruntime(model, inputs)) < 2.5 / 2**bits
    if is_dense:
        steps = dt.load(small.SerializeToString(), activations=8).steps(inputs)
        assert [step.weight_bits for step in steps if step.kernel] == [bits]
        assert "float" not in kernels(steps)


def test_the_report_leads_with_the_file_and_names_what_is_left(command):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Add", ["h", "places"], ["y"])]
    constants = {"w": normal(128, 128), "places": normal(128, 128, seed=1)}
    onnx.save(make_model(nodes, {"x": normal(128, 128)}, None, constants), "a.onnx")
    done = command("compress", "a.onnx", "--bits=4", "--output=b.onnx")
    sizes = [(command.folder / name).stat().st_size for name in ("a.onnx", "b.onnx")]
    assert f"{sizes[0] / sizes[1]:.2f}x smaller" in done.stdout
    assert done.stdout.count("x smaller") == 1
    assert 'tensor "places" is left at 65536 bytes' in done.stderr
    assert "only Add" in done.stderr


def test_an_input_that_could_replace_weights_is_named(compress):
    model = dense(normal(64, 64))
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [64, 64]))
    with pytest.warns(UserWarning, match=r'\["w"\] were inputs too'):
        compress(model, 4)
