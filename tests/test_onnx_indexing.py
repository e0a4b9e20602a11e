"""ONNX's gathers and scatters by coordinates."""

import numpy as np
import pytest
from onnx_models import make_model, node
from test_onnx_operators import check, ints, onnx_reference, sample
from versions import needs

import demitasse as dt

REDUCTIONS = ["add", "mul", "max", "min"]
LATE = needs("onnx", "1.24", "gets this reduction of ScatterND wrong")
MAX, MIN, MEAN = (pytest.param(name, marks=LATE) for name in ["max", "min", "mean"])


def positions(sizes, shape):
    return np.random.default_rng(1).integers(np.negative(sizes), sizes, shape)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_elements(axis):
    x = sample(4, 5, 6)
    shape = [3, 5, 2]
    shape[axis] = 9
    index = positions(x.shape[axis], shape)
    check("GatherElements", x, index.astype(np.int32), axis=axis)
    for reduction in ["none", *REDUCTIONS]:
        check("ScatterElements", x, index, sample(*shape) / 8, axis=axis, reduction=reduction)


@pytest.mark.parametrize(("batch", "depth"), [(0, 1), (0, 4), (1, 1), (1, 2), (2, 1), (2, 2)])
def test_gather_nd(batch, depth):
    x = sample(2, 3, 4, 5, dtype=np.int16)
    index = positions(x.shape[batch : batch + depth], (2, 3, 2, depth))
    check("GatherND", x, index, batch_dims=batch)


@pytest.mark.parametrize("reduction", ["add", "mul", MAX, MIN, MEAN])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint64])
@pytest.mark.parametrize("depth", [1, 3])
def test_scatter_nd(reduction, dtype, depth):
    x, index = sample(3, 2, 2, dtype=dtype), positions((3, 2, 2)[:depth], (2, 4, depth))
    updates = sample(2, 4, *x.shape[depth:], dtype=dtype)
    with np.errstate(over="ignore"):
        check("ScatterND", x, index, updates, reduction=reduction, opset=29, oracle=onnx_reference)


@pytest.mark.parametrize("reduction", ["max", "min", MEAN])
def test_a_nan_spreads(reduction):
    x, updates = np.array([np.nan, 1, 2]), np.array([1, np.nan, 3])
    options = {"reduction": reduction, "opset": 29, "oracle": onnx_reference}
    with np.errstate(invalid="ignore"):
        check("ScatterND", x, ints(0, 1, 1)[:, None], updates, **options)


@pytest.mark.parametrize(
    ("op", "index", "attributes", "error", "message"),
    [
        ("GatherElements", [[0, 2]], {}, IndexError, r"index\[0, 1\] is 2"),
        ("GatherElements", [[0] * 4], {}, ValueError, "must fit"),
        ("GatherElements", [0], {}, ValueError, "must fit"),
        ("GatherND", [[0], [3]], {"batch_dims": 1}, IndexError, "axis 1 has size 3"),
        ("GatherND", [[0]], {"batch_dims": 1}, ValueError, "batch axes"),
        ("GatherND", [[0], [0]], {"batch_dims": 2**62}, ValueError, "batch axes"),
    ],
)
def test_a_bad_index_is_refused(op, index, attributes, error, message):
    feeds = {"x": sample(2, 3), "index": np.array(index)}
    model = make_model([node(op, list(feeds), ["y"], **attributes)], feeds)
    with pytest.raises(error, match=message):
        dt.load(model.SerializeToString()).run(feeds)
