"""Caffe2's transposed convolution and 1-D operators, against plain NumPy."""

import numpy as np
import pytest
from caffe2_nets import fill, net, op

import demitasse as dt

RANDOM = np.random.default_rng(0)
X, W = (np.float32(RANDOM.integers(-3, 4, shape)) for shape in [(2, 4, 3, 5), (4, 3, 2, 3)])


def transposed(strides=(1, 1), pads=(0, 0, 0, 0), adjs=(0, 0), group=1):
    spans = [(size - 1) * stride + 1 for size, stride in zip(X.shape[2:], strides, strict=True)]
    height, width = np.add(spans, W.shape[2:]) - 1 + adjs
    y = np.zeros((len(X), group, W.shape[1], height, width), np.float32)
    for channel, filter_, i, j in np.ndindex(W.shape):
        rows, columns = slice(i, i + spans[0], strides[0]), slice(j, j + spans[1], strides[1])
        term = X[:, channel] * W[channel, filter_, i, j]
        y[:, channel * group // len(W), filter_, rows, columns] += term
    y = y.reshape(len(X), -1, height, width)
    return y[:, :, pads[0] : height - pads[2], pads[1] : width - pads[3]]


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("settings", "meaning"),
    [
        ({"kernels": [2, 3]}, {}),
        ({"stride": 2, "pad": 1, "adj": 1}, {"strides": [2, 2], "pads": [1] * 4, "adjs": [1, 1]}),
        ({"strides": [3, 2], "pads": [0, 1, 2, 0], "adjs": [2, 0], "group": 2}, None),
        ({"stride": 2, "legacy_pad": 2}, {"strides": [2, 2]}),
    ],
)
def test_conv_transpose(order, settings, meaning):
    want = transposed(**settings if meaning is None else meaning)
    bias = np.arange(want.shape[1], dtype=np.float32)
    axes = [0, 2, 3, 1] if order == "NHWC" else [0, 1, 2, 3]
    init = net(fill("w", W.transpose(axes)), fill("b", bias))
    model = dt.load(net(op("ConvTranspose", "x w b", "y", order=order, **settings)), init)
    y = model.run({"x": X.transpose(axes)})["y"]
    np.testing.assert_array_equal(y, (want + bias[:, None, None]).transpose(axes), strict=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel": 2}, r"the kernel is \[2, 2\], but that of the weights is \[2, 3\]"),
        ({"adj": 2}, "must not exceed the stride"),
        ({"legacy_pad": 3}, "legacy_pad is 3"),
        ({"group": 3}, "split into 3 groups"),
        ({"group": 2}, "but there are 6 filters"),
    ],
)
def test_bad_conv_transpose(settings, message):
    inputs = {"x": X, "w": W, "b": np.zeros(3, np.float32)}
    with pytest.raises(ValueError, match=message):
        dt.load(net(op("ConvTranspose", "x w b", "y", **settings))).run(inputs)


def test_one_number_is_for_the_one_axis_of_a_1d_operator():
    x, w = np.float32([[[1, 5, 2, 4, 3]]]), np.ones((1, 1, 2), np.float32)
    settings = {"kernel": 2, "stride": 2, "pad": 1}
    operators = op("MaxPool1D", "x", "most", **settings), op("Conv1D", "x w", "sum", **settings)
    mean = op("AveragePool1D", "x", "mean", kernel=2, stride=2)
    centred = op("MaxPool1D", "x", "centred", kernel=1, stride=5, legacy_pad=2)
    outputs = dt.load(net(*operators, mean, centred)).run({"x": x, "w": w})
    assert (outputs["mean"].tolist(), outputs["centred"].tolist()) == ([[[3, 3]]], [[[2]]])
    assert outputs["most"].tolist() == [[[1, 5, 4]]]
    assert outputs["sum"].tolist() == [[[1, 7, 7]]]


@pytest.mark.parametrize("kind", ["MaxPool1D", "AveragePool1D", "Conv1D"])
def test_a_1d_operator_takes_a_2d_image_as_caffe2_does(kind):
    x = np.arange(16, dtype="f4").reshape(1, 1, 4, 4)
    inputs = {"x": x} | ({"w": np.ones((1, 1, 2, 2), "f4")} if kind == "Conv1D" else {})
    y = dt.load(net(op(kind, " ".join(inputs), "y", kernel=2, stride=2))).run(inputs)["y"]
    reduce = {"MaxPool1D": np.max, "AveragePool1D": np.mean, "Conv1D": np.sum}[kind]
    np.testing.assert_array_equal(y, reduce(x.reshape(1, 1, 2, 2, 2, 2), (3, 5)), strict=True)
