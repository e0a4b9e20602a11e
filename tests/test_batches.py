"""What is cut into samples, where a model fixes a batch size at 1."""

import numpy as np
import pytest
from command import assert_same
from onnx_models import make_model, node

import demitasse as dt

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(12, dtype=np.float32).reshape(4, 3)
INPUTS = {"x": X, "m": X[::-1] + 1}
PAIRED, SHARED = X * INPUTS["m"], X * INPUTS["m"].sum(axis=0)
NODES = [node("Mul", ["x", "m"], ["p"]), node("ReduceSum", ["p"], ["y"], axes=[0])]


def product(shape):
    """The sum of `x * m` over the rows of `m`, which has the given shape."""
    return make_model(NODES, {"m": ("f4", shape), "x": ("f4", [1, 3])}, opset=11)


def load(shape, **options):
    return dt.load(product(shape).SerializeToString(), **options)


@pytest.mark.parametrize("symbol", ["batch", "batch_size", "BatchSize", "n_batch"])
def test_an_axis_that_is_called_a_batch_is_paired(symbol):
    assert_same(load([symbol, 3]).run(INPUTS)["y"], PAIRED)


def test_a_denotation_counts_too():
    model = product(["n", 3])
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    assert_same(dt.load(model.SerializeToString()).run(INPUTS)["y"], PAIRED)


def test_a_batch_has_one_row_or_one_for_each_sample():
    model = load(["batch", 3])
    assert_same(model.run({"x": X, "m": X[:1]})["y"], X * X[0])
    assert model.run({"x": X[:0], "m": X[:0]})["y"].shape == (0, 3)
    with pytest.raises(ValueError, match='"m" has 3 samples, but must have 1 or the batch\'s 4'):
        model.run({"x": X, "m": X[:3]})


def test_one_sample_runs_as_the_file_says():
    assert_same(load(["batch", 3]).run({**INPUTS, "x": X[:1]})["y"], SHARED[:1])


@pytest.mark.parametrize("shape", [["n", 3], [None, 3], ["batch*heads", 3], None], ids=str)
def test_any_other_axis_is_refused_if_the_sizes_match(shape):
    model = load(shape)
    for run in model.run, model.steps, lambda inputs: dt.Workspace(inputs).run(model):
        with pytest.raises(ValueError, match=r'4 samples.* "m" has 4 rows.*per_sample.*shared'):
            run(INPUTS)
    assert_same(model.run({**INPUTS, "x": X[:3]})["y"], SHARED[:3])


def test_several_rows_for_each_sample_are_not_taken_for_shared():
    inputs = {**INPUTS, "x": X[:2]}
    with pytest.raises(ValueError, match=r'4 rows of input "m" are called "batch\*heads"'):
        load(["batch*heads", 3]).run(inputs)
    assert_same(load(["batch*heads", 3], shared="m").run(inputs)["y"], SHARED[:2])


def test_an_input_that_replaces_an_initializer_is_declared_too():
    ports = {"m": ("f4", ["n", 3]), "x": ("f4", [1, 3])}
    file = make_model(NODES, ports, constants={"m": X[:2]}, opset=11).SerializeToString()
    with pytest.raises(ValueError, match='"m" has 4 rows'):
        dt.load(file).run(INPUTS)
    assert_same(dt.load(file, per_sample="m").run(INPUTS)["y"], PAIRED)


def test_a_fixed_axis_leaves_no_doubt():
    assert_same(load([4, 3]).run(INPUTS)["y"], SHARED)


@pytest.mark.parametrize("symbol", ["n", "batch"])
def test_the_caller_has_the_last_word(symbol):
    assert_same(load([symbol, 3], per_sample="m").run(INPUTS)["y"], PAIRED)
    assert_same(load([symbol, 3], shared=["m"]).run(INPUTS)["y"], SHARED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": "mask"}, 'no input "mask"'),
        ({"shared": "m", "per_sample": "m"}, "both per-sample and shared"),
        ({"shared": "x"}, r"has shape \[1, 3\], but needs an open first axis to be shared"),
        ({"per_sample": "m"}, r"has shape \[4, 3\], but needs an open first axis"),
    ],
)
def test_a_declaration_that_cannot_hold_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        load([4, 3], **options)


def test_a_caffe2_net_takes_no_declaration():
    with pytest.raises(ValueError, match="never runs samples one by one"):
        dt.load(b'op { type: "Relu" input: "x" output: "y" }', per_sample="x")


def test_the_command_refuses_until_it_is_told(command):
    (command.folder / "model.onnx").write_bytes(product(["n", 3]).SerializeToString())
    np.savez("in.npz", **INPUTS)
    assert "--per-sample" in command.refusal("--input=in.npz")
    for flag, expected in [("--per-sample=m", PAIRED), ("--shared=m", SHARED)]:
        assert_same(command.outputs("--input=in.npz", flag)["y"], expected)
        assert command.notes == ""
        assert "agrees" in command("verify", "model.onnx", "--input=in.npz", flag).stdout


SWAP = node("Transpose", ["a"], ["s"], perm=[1, 0, 2])
SAME = node("Identity", ["x"], ["a"])


def recurrent(nodes, shape, operator="LSTM", others=None, **attributes):
    """A layer over `s`, which `nodes` make of the input `x`."""
    rows = 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    random = np.random.default_rng(0)
    shapes = {"w": (1, rows, 3), "r": (1, rows, 2), "k": (3, 3), "past": (2, 1, 3)}
    constants = {name: random.normal(size=size).astype("f4") for name, size in shapes.items()}
    lists = {"zero": [0], "one": [1], "step": [1, 1, 3], "steps": [-1, 1, 3], "rows": [-1, 3]}
    constants |= {
        name: np.int64(sizes) for name, sizes in (lists | {"sequence": [1, -1, 3]}).items()
    }
    layer = node(operator, ["s", "w", "r"], ["y"], hidden_size=2, **attributes)
    ports = {"x": ("f4", shape), **(others or {})}
    return make_model([*nodes, layer], ports, constants=constants).SerializeToString()


def four_of(shape):
    return np.random.default_rng(1).normal(size=[4, *shape[1:]]).astype("f4")


TIME_FIRST = {
    "direct": ([node("Identity", ["x"], ["s"])], [1, 1, 3], {}),
    "two sequences": ([node("Relu", ["x"], ["s"])], [1, 2, 3], {}),
    "transposed": ([SAME, SWAP], [1, 1, 3], {"layout": 1}),
    "projected": ([node("MatMul", ["x", "k"], ["s"])], [1, 1, 3], {}),
    "unsqueezed": ([node("Unsqueeze", ["x", "one"], ["s"])], [1, 3], {}),
    "reshaped": ([node("Reshape", ["x", "step"], ["s"])], [1, 3], {}),
    "in chunks": ([node("Reshape", ["x", "steps"], ["s"])], [1, 6], {}),
    "after a context": ([node("Concat", ["past", "x"], ["s"], axis=0)], [1, 1, 3], {}),
    "reshaped after a context": (
        [node("Concat", ["past", "x"], ["a"], axis=0), node("Reshape", ["a", "sequence"], ["s"])],
        [1, 1, 3],
        {"layout": 1},
    ),
    "squeezed": (
        [node("Squeeze", ["x", "zero"], ["a"]), node("Unsqueeze", ["a", "zero"], ["s"])],
        [1, 1, 3],
        {},
    ),
}
BATCH_FIRST = {
    "layout": ([node("Identity", ["x"], ["s"])], [1, 1, 3], {"layout": 1}),
    "one step": ([SAME, SWAP], [1, 1, 3], {}),
    "five steps": ([SAME, SWAP], [1, 5, 3], {}),
    "unsqueezed": ([node("Unsqueeze", ["x", "zero"], ["s"])], [1, 3], {}),
    "through a matrix": (
        [
            node("Reshape", ["x", "rows"], ["flat"]),
            node("Gemm", ["flat", "k"], ["product"]),
            node("Reshape", ["product", "sequence"], ["a"]),
            SWAP,
        ],
        [1, 5, 3],
        {},
    ),
}


@pytest.mark.parametrize("operator", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("form", TIME_FIRST)
def test_time_steps_are_not_taken_for_samples(form, operator):
    nodes, shape, attributes = TIME_FIRST[form]
    file, x = recurrent(nodes, shape, operator, **attributes), four_of(shape)
    with pytest.raises(ValueError, match=rf'"x" has 4 rows, .* time steps of .*\({operator}\)'):
        dt.load(file).run({"x": x})
    alone = [dt.load(file).run({"x": row[None]})["y"].ravel() for row in x]
    declared = dt.load(file, per_sample="x").run({"x": x})["y"]
    assert_same(declared.reshape(4, -1), np.stack(alone))


@pytest.mark.parametrize("form", BATCH_FIRST)
def test_sequences_are_samples(form):
    nodes, shape, attributes = BATCH_FIRST[form]
    model, x = dt.load(recurrent(nodes, shape, **attributes)), four_of(shape)
    alone = [model.run({"x": row[None]})["y"].ravel() for row in x]
    assert_same(model.run({"x": x})["y"].reshape(4, -1), np.stack(alone))


def test_time_that_the_file_calls_a_batch_is_not_cut():
    nodes, others = [node("Relu", ["x"], ["s"])], {"gain": ("f4", [1])}
    model = dt.load(recurrent(nodes, ["batch", 1, 3], others=others))
    with pytest.raises(ValueError, match="time steps"):
        model.run({"x": four_of([1, 1, 3]), "gain": np.ones(4, "f4")})


def calibrated(tmp_path, file, samples, **options):
    dt.compress(file, tmp_path / "out.onnx", 4, samples, min_cosine=0, **options)
    return (tmp_path / "out.onnx").read_bytes()


def mean_error(file, new, samples):
    """Calibration takes this out, if the layer saw what it sees in a run."""
    shared = [name for name in samples if name == "gallery"]
    before, after = (dt.load(model, shared=shared).run(samples)["y"] for model in (file, new))
    return np.abs((after - before).reshape(-1, before.shape[-1]).mean(0)).max()


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def search(rows):
    nodes = [
        node("ReduceMax", ["gallery"], ["best"], axes=[0]),
        node("Add", ["x", "best"], ["sum"]),
        node("MatMul", ["sum", "w"], ["y"]),
    ]
    ports = {"x": ("f4", [rows, 32]), "gallery": ("f4", ["m", 32])}
    return make_model(nodes, ports, constants={"w": floats(32, 64)}, opset=13).SerializeToString()


@pytest.mark.parametrize(("rows", "count"), [(1, 2), (1, 5), ("batch", 5), ("n", 5), ("n", 8)])
def test_calibration_keeps_a_gallery_whole(tmp_path, rows, count):
    file, samples = search(rows), {"x": floats(count, 32), "gallery": floats(8, 32)}
    assert mean_error(file, calibrated(tmp_path, file, samples), samples) < 1e-3


@pytest.mark.parametrize("rows", [1, "batch"])
def test_calibration_refuses_until_it_is_told(command, tmp_path, rows):
    file, samples = search(rows), {"x": floats(9, 32)[1:], "gallery": floats(8, 32)}
    with pytest.raises(ValueError, match=r'"gallery" has 8 rows.*per_sample.*shared'):
        calibrated(tmp_path, file, samples)
    whole = calibrated(tmp_path, file, samples, shared="gallery")
    paired = calibrated(tmp_path, file, samples, per_sample="gallery")
    assert mean_error(file, whole, samples) < 1e-3 < mean_error(file, paired, samples)
    (command.folder / "model.onnx").write_bytes(file)
    np.savez("in.npz", **samples)
    flags = "--bits=4 --min-cosine=0 --calibrate=in.npz --shared=gallery --output=new.onnx"
    command("compress", "model.onnx", *flags.split())
    assert (command.folder / "new.onnx").read_bytes() == whole


def tagger(steps):
    nodes = [
        node("RNN", ["x", "w", "r"], ["states"], hidden_size=32),
        node("Flatten", ["states"], ["rows"]),
        node("MatMul", ["rows", "head"], ["y"]),
    ]
    # The layer's own weights have few values, so only the head loses anything.
    constants = {"w": np.sign(floats(1, 32, 3)), "r": np.sign(floats(1, 32, 32)) / 8}
    constants["head"] = floats(32, 64)
    return make_model(nodes, {"x": ("f4", [steps, 1, 3])}, constants=constants).SerializeToString()


@pytest.mark.parametrize("steps", ["time", "batch", None])
def test_calibration_keeps_a_sequence_whole(tmp_path, steps):
    file, samples = tagger(steps), {"x": floats(40, 1, 3) + 1}
    assert mean_error(file, calibrated(tmp_path, file, samples), samples) < 1e-3


def test_calibration_takes_no_steps_for_samples(tmp_path):
    file, samples = tagger(1), {"x": floats(40, 1, 3)}
    with pytest.raises(ValueError, match="time steps"):
        calibrated(tmp_path, file, samples)
    assert calibrated(tmp_path, file, samples, per_sample="x")


@pytest.mark.parametrize("steps", [1, "time", "batch"])
def test_eval_takes_no_steps_for_samples(command, steps):
    file, x = tagger(steps), floats(40, 1, 3)
    (command.folder / "model.onnx").write_bytes(file)
    model = dt.load(file)
    np.savez("in.npz", x=x, labels=[model.run({"x": row[None]})["y"].argmax() for row in x])
    assert "time steps" in command("eval", "model.onnx", "--input=in.npz", status=1).stderr
    assert (
        "100.00%  100.00%"
        in command("eval", "model.onnx", "--input=in.npz", "--per-sample=x").stdout
    )
