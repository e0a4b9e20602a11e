"""Caffe2 nets with their init nets, and the operators that no recorded case covers."""

import json
from pathlib import Path

import numpy as np
import pytest
from caffe2_nets import fill, net, op
from command import assert_same
from onnx_models import make_model, node
from PIL import Image

import demitasse as dt

RNG = np.random.default_rng(0)
W, X = np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([[1, -1], [0, 2]])
PREDICT = net(op("FC", "data w b", "y"), inputs="data w b unread", outputs="y")
INIT = net(op("ConstantFill", "", "data", shape=[1]), fill("w", W), fill("b", [0, 0, 0]))


def run(*ops, **inputs):
    return dt.load(net(*ops)).run(inputs)


def names(ports):
    return [port.name for port in ports]


def test_the_inputs_are_what_the_init_net_leaves_to_the_user():
    assert names(dt.load(PREDICT).inputs) == ["data", "w", "b"]
    model = dt.load(PREDICT, INIT)
    assert names(model.inputs) == ["data"]
    assert names(model.optional_inputs) == ["data", "w", "b", "unread"]


def test_any_blob_of_the_init_net_may_be_replaced_for_one_run():
    model = dt.load(PREDICT, INIT)
    for extra in [{}, {"w": -W}, {"b": W[:, 0]}, {"unread": X}, {"w": 2 * W, "b": W[:, 1]}, {}]:
        expected = X @ extra.get("w", W).T + extra.get("b", 0)
        assert_same(model.run({"data": X, **extra})["y"], expected)


def test_a_missing_or_unknown_input_is_named():
    model = dt.load(PREDICT, INIT)
    with pytest.raises(ValueError, match='input "data" is missing, and the init net\'s place'):
        model.run({})
    with pytest.raises(ValueError, match=r'no input "x"; its inputs are \["data"\]'):
        model.run({"x": X})


def test_any_blob_can_be_fetched():
    predict = net(op("Sum", "w w", "doubled"), op("FC", "data doubled b", "y"), outputs="y")
    model = dt.load(predict, INIT + net(fill("spare", [7])))
    fetched = model.run({"data": X}, fetch=["doubled", "w", "spare", "data"])
    for got, want in zip(fetched.values(), [2 * W, W, np.float32([7]), X], strict=True):
        assert_same(got, want)
    model.run({}, fetch="w")["w"][:] = 0
    assert_same(model.run({}, fetch="w")["w"], W)


def test_a_net_without_outputs_gives_the_blobs_that_nothing_reads():
    outputs = run(op("Sum", "x x", "a"), op("Sum", "a x", "b"), op("Sum", "a a", "a"), x=X)
    assert list(outputs) == ["b", "a"]
    assert_same(outputs["a"], 4 * X)


def test_the_wrong_file_for_an_init_net_is_explained():
    onnx = make_model([node("Relu", ["x"], ["y"])], {"x": (np.float32, [1])}).SerializeToString()
    for model, init, message in [
        (INIT, PREDICT, "the nets seem to be swapped"),
        (PREDICT, PREDICT, "an init net must need no input"),
        (PREDICT, onnx, "the init net is an ONNX model"),
        (onnx, INIT, "the model is ONNX"),
        (PREDICT, b"", "the init net: the file is empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            dt.load(model, init)


def test_the_command_binds_an_array_to_the_placeholder_and_weights_by_name(command):
    Path("model.onnx").write_bytes(PREDICT)
    Path("init.pb").write_bytes(INIT)
    np.save("x.npy", X)
    np.savez("w.npz", w=-W)
    start = ["--init", "init.pb", "--input", "x.npy"]
    assert_same(command.outputs(*start)["y"], X @ W.T)
    assert_same(command.outputs(*start, "--input", "w.npz")["y"], X @ -W.T)
    assert_same(command.outputs("--init", "init.pb", "--fetch", "w")["w"], W)
    assert 'input "data" is missing' in command.refusal("--init", "init.pb")


@pytest.mark.parametrize(
    ("placeholder", "shape"),
    [([1], (1, 3, 6, 8)), ([1, 1, 5, 5], (1, 1, 5, 5)), ([1, 4, 2, 3], (1, 4, 2, 3))],
)
def test_an_image_takes_the_shape_of_the_placeholder_or_keeps_its_own(command, placeholder, shape):
    Path("model.onnx").write_bytes(net(op("Copy", "data", "y")))
    Path("init.pb").write_bytes(net(op("ConstantFill", "", "data", shape=placeholder)))
    Image.new("RGB", (8, 6), (51, 51, 51)).save("grey.png")
    y = command.outputs("--init", "init.pb", "--input", "grey.png")["y"]
    np.testing.assert_allclose(y, np.full(shape, 0.2, np.float32), rtol=1e-5, strict=True)


@pytest.mark.parametrize("weights", [["--init", "init.pb"], ["--input", "w=w.npy"]])
def test_qconv_runs_on_the_low_bit_kernel(command, weights):
    w = RNG.normal(size=(64, 64, 3, 3)).astype(np.float32)
    Path("net.pb").write_bytes(net(op("QConv", "x w", "y")))
    Path("init.pb").write_bytes(net(fill("w", w)))
    np.save("w.npy", w)
    np.save("x.npy", np.zeros((1, 64, 5, 5), np.float32))
    report = json.loads(command("inspect", "net.pb", *weights, "--input=x=x.npy", "--json").stdout)
    [layer] = [step for step in report["steps"] if step["operator"] == "QConv"]
    assert layer["kernel"].startswith("low-bit")
    assert (layer["weight_bits"], layer["activation_bits"]) == (1, 2)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_qconv_is_a_convolution_of_levels_with_signs(order):
    def arranged(array):
        return np.float32(array if order == "NCHW" else array.transpose(0, 2, 3, 1))

    settings = {"order": order, "group": 2, "dilation": 2, "pad": 1, "strides": [1, 2]}
    predict = net(op("QConv", "x w b", "x", **settings))
    model, x = dt.load(predict), arranged(RNG.uniform(-1, 4, (2, 6, 7, 8)))
    x.flat[:3] = np.nan, 0.5, 2.5
    levels = np.float32(3 - sum(x < edge for edge in (0.5, 1.5, 2.5)))
    for _ in range(2):
        w, b = arranged(RNG.normal(size=(4, 3, 2, 3))), np.float32(RNG.integers(-9, 9, 4))
        expected = run(op("Conv", "x w b", "x", **settings), x=levels, w=np.sign(w), b=b)["x"]
        assert_same(model.run({"x": x, "w": w, "b": b})["x"], expected)
        assert_same(dt.load(predict, net(fill("w", w), fill("b", b))).run({"x": x})["x"], expected)


IMAGE = np.float32(RNG.normal(size=(2, 6, 1, 3)))
SLOPES = np.float32(RNG.normal(size=6))


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (op("LeakyRelu", "x", "y", alpha=0.5), np.maximum(IMAGE, IMAGE / 2)),
        (op("PRelu", "x s", "y"), np.where(IMAGE < 0, IMAGE * SLOPES[:, None, None], IMAGE)),
        (op("ChannelShuffle", "x", "y", group=2), IMAGE[:, [0, 3, 1, 4, 2, 5]]),
        (op("BatchGather", "x i", "y"), IMAGE[:, [4, 0]]),
        (op("Squeeze", "x", "y", dims=[2, 2]), IMAGE[:, :, 0]),
        (op("ExpandDims", "x", "y", dims=[5, 0]), IMAGE[None, ..., None]),
        (op("FlattenToVec", "x", "y"), IMAGE.ravel()),
        (op("StopGradient", "x", "y"), IMAGE),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_an_operator_matches_numpy(operator, expected):
    model = dt.load(net(operator, inputs="x s i"))
    assert_same(model.run({"x": IMAGE, "s": SLOPES, "i": [4, 0]})["y"], expected)


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (op("Dropout", "x", "y"), "is_test must be 1"),
        (op("MaxPool", "x", "y"), '"kernel" is missing'),
        (op("MaxPool", "x", "y", kernel=1, order="CHWN"), "must be NCHW or NHWC"),
        (op("MaxPool", "x", "y", kernel=1, stride=-1), "cannot be negative"),
        (op("MaxPool", "x", "y", kernel=1.5), "must be an integer"),
        (op("LRN", "x", "y", size=2, alpha=1.0, beta=1.0), "must be odd"),
        (op("Cast", "x", "y", to=4), "not a type of numbers"),
        (op("ConstantFill", "", "y", dtype=6, value=256), "256 does not fit in uint8"),
        (op("GivenTensorFill", "", "y", shape=[-1], values=[1.0]), "do not fill the shape"),
        (op("Softmax", "x x", "y"), "the number of inputs is 2"),
    ],
)
def test_a_bad_operator_is_refused(operator, message):
    with pytest.raises(ValueError, match=message):
        dt.load(net(operator, inputs="x")).run({"x": IMAGE})
