"""`compress` writes no ruined model, and copies no file that the outputs do not need."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import make_model, node
from test_compress import normal

import demitasse as dt

PRIVATE = b"a private note.."
BIAS = np.float32([1, 2, 3, 4]).tobytes()


def deep(*last, dtype=np.float32):
    """Eight layers, which 8 bits keep and 1 bit ruins."""
    nodes = [node("Cast", ["x"], ["v0"], to=TensorProto.FLOAT)]
    nodes += [node("MatMul", [f"v{at}", f"w{at}"], [f"v{at + 1}"]) for at in range(8)]
    constants = {f"w{at}": normal(64, 64, seed=at) / 8 for at in range(8)}
    constants |= {"step": np.float32(0.05), "zero": np.int8(0)}
    nodes += last or [node("Identity", ["v8"], ["y"])]
    return make_model(nodes, {"x": (dtype, [1, 64])}, ["y"], constants).SerializeToString()


@pytest.mark.parametrize(
    "model",
    [
        deep(),
        deep(node("Cast", ["v8"], ["y"], to=TensorProto.FLOAT16), dtype=np.float16),
        deep(node("Cast", ["v8"], ["y"], to=TensorProto.DOUBLE), dtype=np.float64),
        deep(node("QuantizeLinear", ["v8", "step", "zero"], ["y"])),
        deep(node("ArgMax", ["v8"], ["y"], axis=1)),
        deep(node("Greater", ["v8", "step"], ["y"])),
        deep(node("Div", ["v8", "step"], ["q"]), node("Cast", ["q"], ["y"], to=TensorProto.INT32)),
    ],
    ids=["float32", "float16", "float64", "int8", "class", "bool", "int32"],
)
def test_a_ruined_result_of_any_type_is_not_written(tmp_path, model):
    output = tmp_path / "out.onnx"
    assert dt.compress(model, output, 8).cosine > 0.9
    good = output.read_bytes()
    with pytest.raises(ValueError, match=r"too poor.* random inputs.* real samples"):
        dt.compress(model, output, 1)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [good]
    assert dt.compress(model, output, 1, min_cosine=0).cosine < 0.9


@pytest.mark.parametrize("count", [1, 2, 8, 64])
def test_fitting_the_samples_does_not_hide_a_ruined_result(tmp_path, count):
    with pytest.raises(ValueError, match="too poor"):
        dt.compress(deep(), tmp_path / "out.onnx", 1, normal(count, 64, seed=9))
    assert dt.compress(deep(), tmp_path / "out.onnx", 8, normal(count, 64, seed=9)).cosine > 0.99


def test_the_cosine_from_few_samples_holds_for_others(tmp_path):
    report = dt.compress(deep(), tmp_path / "out.onnx", 3, normal(16, 64, seed=9), min_cosine=0)
    x = {"x": normal(100, 64, seed=10)}
    a, b = (dt.load(model).run(x)["y"] for model in (deep(), tmp_path / "out.onnx"))
    cosine = np.mean([np.corrcoef(*rows)[0, 1] for rows in zip(a, b, strict=True)])
    assert (report.cosine, report.remark) == (
        pytest.approx(cosine, abs=0.05),
        "on held-out samples",
    )


def test_the_command_takes_the_least_cosine(command):
    Path("model.onnx").write_bytes(deep())
    arguments = ["compress", "model.onnx", "--bits=4", "--output=out.onnx"]
    assert "--min-cosine" in command(*arguments, "--min-cosine=0.999", status=1).stderr
    assert not Path("out.onnx").exists()
    command(*arguments, "--min-cosine=0.5")
    for bad in "-0.1", "1.1", "nan":
        command(*arguments, "--min-cosine", bad, status=2)
        with pytest.raises(ValueError, match="must be from 0 to 1"):
            dt.compress("model.onnx", "out.onnx", 4, min_cosine=float(bad))


@pytest.mark.parametrize("operator", ["Frobnicate", "Shape"])
def test_a_result_that_cannot_be_compared_is_called_unchecked(command, operator):
    Path("model.onnx").write_bytes(deep(node(operator, ["v8"], ["y"])))
    done = command("compress", "model.onnx", "--bits=1", "--output=out.onnx")
    assert "outputs: the result is unchecked" in done.stdout
    with pytest.warns(UserWarning, match="the result is unchecked"):
        assert dt.compress("model.onnx", "out.onnx", 1).cosine is None


def external(name, location):
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[len(PRIVATE) // 4])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


def dense():
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    return make_model(nodes, {"x": normal(1, 64)}, ["y"], {"w": normal(64, 4)})


def add_function(model, inputs, nodes):
    opsets = list(model.opset_import)
    model.functions.append(helper.make_function("own", "F", inputs, ["b"], nodes, opsets))
    model.opset_import.add(domain="own", version=1)


def hide(model, tensor, place):
    """Put a tensor where no output depends on it."""
    graph, constant = model.graph, node("Constant", [], ["extra"], value=tensor)
    if place in ("initializer", "default", "dead node", "argument"):
        graph.initializer.append(tensor)
    if place == "default":
        graph.input.append(helper.make_tensor_value_info("extra", tensor.data_type, tensor.dims))
    elif place == "dead node":
        graph.node.append(node("Neg", ["extra"], ["dead"]))
    elif place == "constant":
        graph.node.append(constant)
    elif place == "sparse":
        indices = onnx.numpy_helper.from_array(np.arange(4))
        graph.sparse_initializer.append(helper.make_sparse_tensor(tensor, indices, [4]))
    elif place == "attribute":
        graph.node[0].attribute.append(helper.make_attribute("value", tensor))
    elif place == "training":
        model.training_info.add().algorithm.initializer.append(tensor)
    elif place == "function":
        add_function(model, ["a"], [constant, node("Add", ["a", "extra"], ["b"])])
    elif place == "argument":
        add_function(model, ["a", "unread"], [node("Neg", ["a"], ["b"])])
        graph.node[0].output[0] = "product"
        graph.node.append(node("F", ["product", "extra"], ["y"], domain="own"))


def save_with_unused_notes(place):
    model = dense()
    hide(model, external("extra", "notes"), place)
    Path("notes").write_bytes(PRIVATE)
    Path("model.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize("place", ["initializer", "default", "dead node", "constant", "sparse"])
def test_the_file_of_an_unused_tensor_is_left_out(command, place):
    save_with_unused_notes(place)
    with pytest.warns(UserWarning, match='left out.*"notes"'):
        dt.compress("model.onnx", "out.onnx", 8)
    dt.compress(dense().SerializeToString(), "plain.onnx", 8)
    assert onnx.load("out.onnx") == onnx.load("plain.onnx")
    with pytest.raises(ValueError, match="a file of the model"):
        dt.compress("model.onnx", "notes", 8)


@pytest.mark.parametrize("place", ["attribute", "training", "function", "argument"])
def test_an_unused_tensor_that_cannot_be_left_out_is_refused(command, place):
    save_with_unused_notes(place)
    with pytest.raises(ValueError, match='no output depends on names the file "notes"'):
        dt.compress("model.onnx", "out.onnx", 8)


@pytest.mark.parametrize("location", ["bias", ".env", ".git/config", "link"])
def test_a_used_file_is_copied_and_named_unless_it_is_hidden(command, location):
    Path(".git").mkdir()
    for name in "bias", ".env", ".git/config":
        Path(name).write_bytes(BIAS)
    Path("link").symlink_to(".env")
    # Only a branch reads the tensor.
    result = [helper.make_tensor_value_info("sum", TensorProto.FLOAT, None)]
    branch = helper.make_graph([node("Add", ["x", "extra"], ["sum"])], "branch", [], result)
    nodes = [node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch)]
    model = make_model(nodes, {"x": normal(4), "flag": np.array(True)}, ["y"])
    model.graph.initializer.append(external("extra", location))
    Path("model.onnx").write_bytes(model.SerializeToString())
    done = command("compress", "model.onnx", "--output=out.onnx", status=int(location != "bias"))
    if location == "bias":
        assert 'holds data from ["bias"]' in done.stderr
        assert BIAS in Path("out.onnx").read_bytes()
    else:
        assert "hidden file" in done.stderr


@pytest.mark.parametrize(
    ("location", "contents", "fault"),
    [
        ("token", PRIVATE, "which is text"),
        ("notes.bin", "ein Geheimnis: \u00e4".encode() * 400, "which is text"),
        ("wallet.data", BIAS * 2, "ends at byte 16 of 32"),
        ("weights.bin", BIAS, None),
        ("model.data", BIAS * 2, None),
        ("shared.onnx_data", BIAS * 2, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_used_file_must_look_like_the_models_own(command, location, contents, fault):
    Path(location).write_bytes(contents)
    model = make_model([node("Add", ["x", "extra"], ["y"])], {"x": normal(4)})
    model.graph.initializer.append(external("extra", location))
    Path("model.onnx").write_bytes(model.SerializeToString())
    done = command("compress", "model.onnx", "--output=out.onnx", status=int(bool(fault)))
    if fault:
        assert fault in done.stderr
        assert not Path("out.onnx").exists()
    else:
        assert BIAS in Path("out.onnx").read_bytes()


def test_external_data_of_four_bits_is_copied(tmp_path):
    nodes = [
        node("DequantizeLinear", ["codes", "step"], ["first"]),
        node("MatMul", ["x", "first"], ["hidden"]),
        node("MatMul", ["hidden", "second"], ["y"]),
    ]
    constants = {"step": np.float32(0.1), "second": normal(63, 64)}
    model = make_model(nodes, {"x": normal(1, 63)}, constants=constants, opset=21)
    packed = np.random.default_rng(0).bytes(63 * 63 // 2 + 1)
    codes = helper.make_tensor("codes", TensorProto.INT4, [63, 63], packed, raw=True)
    model.graph.initializer.append(codes)
    source, output = tmp_path / "model.onnx", tmp_path / "out.onnx"
    onnx.save(model, source, save_as_external_data=True, location="weights.bin")
    assert packed not in source.read_bytes()
    with pytest.warns(UserWarning, match="integers already"):
        assert dt.compress(source, output, 8).cosine > 0.99
    assert packed in output.read_bytes()


def test_compressing_twice_leaves_each_key_of_the_metadata_once(tmp_path):
    # The second layer is too small for codes, so both calls choose how it rounds.
    nodes = [node("MatMul", ["x", "w"], ["hidden"]), node("MatMul", ["hidden", "v"], ["y"])]
    constants = {"w": normal(256, 64), "v": normal(64, 1)}
    model = make_model(nodes, {"x": normal(1, 256)}, constants=constants).SerializeToString()
    once, twice, samples = tmp_path / "once.onnx", tmp_path / "twice.onnx", normal(300, 256, seed=9)
    dt.compress(model, once, 8, samples, activations=8)
    with pytest.warns(UserWarning, match="codes already"):
        dt.compress(once, twice, 8, samples, activations=8)
    keys = sorted(entry.key for entry in onnx.load(twice).metadata_props)
    assert keys == ["demitasse.activations", "demitasse.activations.span"]
